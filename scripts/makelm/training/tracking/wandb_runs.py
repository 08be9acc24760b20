"""Weights & Biases. What can't be sent is kept as an offline run, for `wandb sync`."""

import os
from pathlib import Path
from typing import Any

from makelm.training.tracking.serve import warn
from makelm.training.tracking.tracker import Point, TrackedRun, Tracker

_WAIT_SECONDS = 15


class WandbRuns(Tracker):
    def __init__(self, settings: dict[str, Any], workdir: Path) -> None:
        # Read on import: without it the client reports its own errors and use to its makers.
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        self._wandb, self._settings, self._folder = wandb, settings, workdir / "tracking"
        self._folder.mkdir(exist_ok=True)
        # Compute nodes and containers often have no home folder to write to.
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            os.environ.setdefault(name, str(self._folder / "wandb" / "client"))
        self._mode = settings["mode"]
        if os.environ.get("WANDB_MODE") in ("offline", "disabled"):
            self._mode = os.environ["WANDB_MODE"]
        if self._mode == "online" and not os.environ.get("WANDB_API_KEY"):
            self._go_offline("WANDB_API_KEY is not set")

    def start(self, run: TrackedRun) -> None:
        try:
            self._run = self._init(run)
        except Exception as error:
            if self._mode != "online":
                raise
            self._go_offline(f"W&B didn't take the run ({error})")
            self._run = self._init(run)
        self._run.define_metric("*", step_metric="step")
        for point in run.history:
            self._run.log(point)

    def record(self, point: Point, time: float) -> None:
        self._run.log(point)

    def finish(self, outcome: str, time: float) -> None:
        self._run.summary["outcome"] = outcome
        self._run.finish(exit_code=int(outcome == "failed"))

    def _init(self, run: TrackedRun) -> Any:
        # This process is not the one that trains, so its console, code and load say nothing.
        settings = self._wandb.Settings(
            console="off", silent=True, disable_git=True, save_code=False, x_disable_meta=True,
            x_disable_stats=True, x_save_requirements=False, init_timeout=_WAIT_SECONDS,
            finish_timeout=_WAIT_SECONDS,
        )  # fmt: skip
        return self._wandb.init(
            **{name: self._settings[name] for name in ("project", "entity", "group", "tags")},
            name=run.name,
            config={**run.settings, "makelm_key": run.key},
            dir=self._folder,
            mode=self._mode,
            settings=settings,
        )

    def _go_offline(self, reason: str) -> None:
        self._mode = "offline"
        hint = f"Send them later with: wandb sync {self._folder / 'wandb'}/offline-run-*"
        warn(f"{reason}, so this job's runs are kept offline. {hint}")
