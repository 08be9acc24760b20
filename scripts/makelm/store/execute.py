"""Runs one step: takes its lock, calls its function, and writes its manifest last."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.files import locked, write_text
from makelm.plugins import load_function
from makelm.store.context import StepContext
from makelm.store.manifest import Manifest, code_version, hardware, output_digest, package_versions
from makelm.store.store import DIVERGED, FAILURE, LOG, SCRATCH, Store, remove
from makelm.store.time_limits import LIMITS
from makelm.study.checks import enforce
from makelm.study.content import ContentCache
from makelm.study.resources import Resources
from makelm.study.steps import Local, Step, Stored, digest_of

log = logging.getLogger(__name__)


@dataclass
class Executor:
    store: Store
    resources: Resources = field(default_factory=Resources)
    tracking: dict[str, Any] = field(default_factory=dict)
    image_digest: str | None = None
    rank: int = 0
    """Rank 0 alone takes locks, decides what is done, and writes manifests."""
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    """Waits for every rank, and returns their values in order."""

    def __post_init__(self) -> None:
        self._content = ContentCache(self.store.workdir)

    def run(self, step: Step) -> None:
        """Do the step, unless it is done. The report is always written anew."""
        if self.rank:
            self._follow(step)
            return
        output = step.output()
        with self._lock(step, shared=False):
            if step.kind.stage == "report":
                remove(self.store.folder(output))
            if self.store.manifest(output):
                self.gather(False)
                return
            self.store.folder(output).mkdir(parents=True, exist_ok=True)
            self.store.clear_outputs(output)
            started, clock = datetime.now(UTC), time.monotonic()
            with self._recording(step):
                context, inputs = self.prepare(step)
                with LIMITS.capped(self.resources.timeout, context.scratch.parent / "seconds"):
                    self.gather(True)
                    result = self._call(step, step.kind.function, context)
                self.gather(None)
                outputs = self.store.seal_outputs(output)
                manifest = Manifest(
                    step.key, step.kind.stage, step.kind.name, step.kind.version, step.name,
                    step.settings, step.keyed_settings, inputs, outputs, result,
                    output_digest(outputs, result), code_version(), package_versions(), hardware(),
                    self.resources.model_dump(exclude_none=True), started.isoformat(),
                    round(time.monotonic() - clock, 3), context.measurements, self.image_digest,
                )  # fmt: skip
                self.store.commit(output, manifest)

    def run_part(self, step: Step, part: int, num_parts: int) -> None:
        assert step.kind.part_function
        with self._lock(step, shared=True):
            if self.store.manifest(step.output()) is None:
                with self._recording(step):
                    context = replace(self.prepare(step)[0], part=part, num_parts=num_parts)
                    ledger = context.scratch.parent / f"seconds-{part}-of-{num_parts}"
                    with LIMITS.capped(self.resources.timeout, ledger):
                        self._call(step, step.kind.part_function, context)

    def prepare(self, step: Step) -> tuple[StepContext, dict[str, dict[str, Any]]]:
        """The step's context, and its inputs as the manifest records them."""
        folder = self.store.folder(step.output())
        context = StepContext(
            step.name, step.settings, self.store.path(step.output()), folder / SCRATCH,
            resources=self.resources, workdir=self.store.workdir, key=step.key,
            tracking=self.tracking,
        )  # fmt: skip
        inputs: dict[str, dict[str, Any]] = {}
        for role, source in step.inputs.items():
            if isinstance(source, Local):
                self._content.check_unchanged(source)
                context.paths[role] = Path(source.root)
                context.local_files[role] = [Path(source.root, name) for name in source.files]
                files = dict(zip(source.files, source.checksums, strict=True))
                inputs[role] = {"path": source.root, "files": files, "digest": source.digest}
            else:
                parent = self._parent(source)
                context.paths[role] = self.store.path(source)
                context.input_results[role] = parent.result
                inputs[role] = {"stage": source.stage, "key": source.key, "digest": parent.digest}
        # Work saved from another build of an input must not be continued.
        scratch = context.scratch / digest_of(
            {role: item["digest"] for role, item in inputs.items()}
        )
        scratch.mkdir(parents=True, exist_ok=True)
        context.folder.mkdir(exist_ok=True)
        return replace(context, scratch=scratch), inputs

    def _follow(self, step: Step) -> None:
        if self.gather(None)[0]:
            self._call(step, step.kind.function, self.prepare(step)[0])
            self.gather(None)

    def _parent(self, source: Stored) -> Manifest:
        manifest = self.store.manifest(source)
        if manifest is None:
            folder = self.store.folder(source)
            raise UserError(f"{folder} was removed during the run. Run the study again.")
        return manifest

    def _call(self, step: Step, function: str, context: StepContext) -> dict[str, Any]:
        if starts_from_diverged(context):
            reason = "the model that it starts from diverged"
            return {} if self.rank else mark_diverged(context, reason)
        for requirement in step.requirements:
            enforce(requirement, context.paths[requirement.role])
        result: dict[str, Any] = load_function(function)(context)
        if step.kind.stage == "preprocess":
            self._refuse_if_edited(step, context)
        return result

    def _refuse_if_edited(self, step: Step, context: StepContext) -> None:
        """Preprocessing reads its files for as long as it runs, so an edit would leak in."""
        try:
            for source in step.inputs.values():
                if isinstance(source, Local):
                    self._content.check_unchanged(source)
        except UserError:
            remove(context.scratch)
            raise

    def _lock(self, step: Step, *, shared: bool) -> AbstractContextManager[None]:
        return locked(
            self.store.lock_path(step.output()),
            shared=shared,
            when_busy=lambda: log.info("%s: waiting for the process that is running it", step.name),
        )

    @contextmanager
    def _recording(self, step: Step) -> Iterator[None]:
        """Copy the log to the step's folder, and leave the reason there if the step fails."""
        folder = self.store.folder(step.output())
        folder.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(folder / LOG, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logger = logging.getLogger("makelm")
        logger.addHandler(handler)
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, UserError) else traceback.format_exc()
            with suppress(OSError):  # A full disk must not hide the error itself.
                write_text(folder / FAILURE, reason)
            raise
        finally:
            logger.removeHandler(handler)
            with suppress(OSError):
                handler.close()


def starts_from_diverged(context: StepContext) -> bool:
    missing = (path for path in context.paths.values() if not path.exists())
    return any((folder / DIVERGED).exists() for path in missing for folder in path.parents[:2])


def mark_diverged(context: StepContext, reason: str) -> dict[str, Any]:
    """The result of a step that ended without a model. It counts as done, and shows as diverged."""
    log.warning("%s: diverged: %s", context.name, reason)
    (context.folder / DIVERGED).write_text(f"{reason}\n")
    return {"status": "diverged", "reason": reason, "scores": []}
