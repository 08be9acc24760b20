"""TensorBoard: a folder of event files for each run."""

from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from makelm.planning.runs import file_name
from makelm.training.tracking.tracker import Point, TrackedRun, Tracker

_FLUSH_SECONDS = 5


class EventFiles(Tracker):
    def __init__(self, settings: dict[str, Any], workdir: Path) -> None:
        self._root = workdir / Path(settings["folder"]).expanduser()

    def start(self, run: TrackedRun) -> None:
        folder = self._root / f"{file_name(run.name, {}).strip('_')}-{run.key[:8]}"
        # An earlier attempt ran on past its checkpoint, so the curve is written anew.
        for earlier in folder.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._writer = EventFileWriter(str(folder), flush_secs=_FLUSH_SECONDS)
        for point in run.history:
            self.record(point, run.time - run.history[-1]["seconds"] + point["seconds"])

    def record(self, point: Point, time: float) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in point.items()
            if name != "step"
        ]
        summary = Summary(value=values)
        self._writer.add_event(Event(wall_time=time, step=int(point["step"]), summary=summary))

    def finish(self, outcome: str, time: float) -> None:
        self._writer.close()
