"""A tracker's process: reads the relay's events from stdin, and hands them to the tracker."""

import json
import os
import signal
import sys
from collections.abc import Iterable
from pathlib import Path

from makelm.plugins import load_function
from makelm.training.tracking.tracker import TrackedRun, Tracker

_TRACKERS = {
    "tensorboard": "makelm.training.tracking.event_files:EventFiles",
    "wandb": "makelm.training.tracking.wandb_runs:WandbRuns",
    "opentelemetry": "makelm.training.tracking.telemetry:Telemetry",
}
# The alarm ends a client that hangs, also where no parent is left to do it.
_SECONDS_PER_EVENT = 90


def serve(tracker: Tracker, lines: Iterable[bytes]) -> None:
    """A run lasts until the next starts, since its last scores come after its training ends."""
    outcome, last = None, 0.0
    for line in lines:
        if not line.endswith(b"\n"):
            break  # Training was killed while it wrote.
        signal.alarm(_SECONDS_PER_EVENT)
        event = json.loads(line)
        match event.pop("kind"):
            case "start":
                if outcome:
                    tracker.finish(outcome, last)
                outcome = "failed"
                tracker.start(TrackedRun(**event))
            case "point":
                tracker.record(event["point"], event["time"])
            case "log":
                tracker.log(event["level"], event["text"], event["time"])
            case "close":
                outcome = event["outcome"]
        last = event["time"]
        signal.alarm(0)
    signal.alarm(_SECONDS_PER_EVENT)
    if outcome:
        tracker.finish(outcome, last)
    tracker.shut_down()


def warn(message: str) -> None:
    """To the job's log, without any secret that a client may have quoted."""
    for name, value in os.environ.items():
        if value and (name == "WANDB_API_KEY" or (name.startswith("OTEL_") and "HEADERS" in name)):
            message = message.replace(value, f"${name}")
    print(f"Warning: {message}", file=sys.stderr, flush=True)


def main() -> None:
    name, settings, workdir = json.loads(sys.argv[1])
    try:
        serve(load_function(_TRACKERS[name])(settings, Path(workdir)), sys.stdin.buffer)
    except ImportError as error:
        warn(f"nothing goes to {name} ({error}). Install makelm's extra '{name}' where jobs run.")
    except Exception as error:
        warn(f"{name} failed ({type(error).__name__}: {error}). Training goes on without it.")


if __name__ == "__main__":
    main()
