"""Runs one step: takes its lock, calls its function, and writes its manifest last."""

import logging
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

from makelm.config.resources import Resources
from makelm.errors import UserError
from makelm.files import guarded, refresh, write_text
from makelm.locks import fence, locked
from makelm.planning.content import ContentCache
from makelm.planning.decisions import DECIDING_ROLES, GATE, PRUNED, RUNG, SELECTION, resolved
from makelm.planning.model_checks import enforce
from makelm.planning.model_code import trusting
from makelm.planning.steps import Local, Step, Stored, digest_of
from makelm.planning.trunks import rungs_trunk_of
from makelm.plugins import blaming, load_function
from makelm.store.builds import Build
from makelm.store.context import StepContext
from makelm.store.corrections import missed_correction
from makelm.store.manifest import Manifest, code_version, hardware, output_digest, package_versions
from makelm.store.reuse import (
    Inputs,
    amendment,
    can_be_linked,
    link_outputs,
    point_adapters_at_base,
)
from makelm.store.scratch import adopt_checkpoints, open_scratch
from makelm.store.store import DIVERGED, FAILURE, LOG, SCRATCH, Store, remove
from makelm.store.time_limits import LIMITS
from makelm.store.trunks import copy_points, step_of, trunks_folder, trunks_on
from makelm.store.twins import Twins, may_have_twin
from makelm.store.watch import Disturbed, Watch

log = logging.getLogger(__name__)

# With more, looking at every file before each piece of work is saved would take too long.
_MAX_GUARDED_FILES = 1000


@dataclass(frozen=True)
class _Attempt:
    context: StepContext
    inputs: Inputs
    watch: Watch
    corrections: list[str]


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
    reuses: bool = False
    """Take the files of a step's twin, where it has one, in place of running it."""

    def __post_init__(self) -> None:
        self._content, self._twins = ContentCache(self.store.workdir), Twins(self.store)
        self._disturbed: dict[str, Disturbed] = {}

    def run(self, step: Step) -> None:
        """Do the step, unless it is done. The report is always written anew."""
        step = self._resolved(step)
        if self.rank:
            self._follow(step)
            return
        output = step.output()
        with self._lock(step, self.store.lock_path(output)):
            if step.kind.stage == "report":
                remove(self.store.folder(output))
            while not (self.store.manifest(output) or self._restore(step)):
                self.store.folder(output).mkdir(parents=True, exist_ok=True)
                self.store.clear_outputs(output)
                with self._recording(step):
                    attempt = self._begin(step)
                    if manifest := self._reuse(step, attempt) or self._compute(step, attempt):
                        self._commit(step, manifest)
                        break
            self.gather(False)

    def run_part(self, step: Step, part: int, num_parts: int) -> None:
        assert step.kind.part_function
        whole = self.store.lock_path(step.output())
        own = whole.with_name(f"{whole.name}-{part}-of-{num_parts}")
        with self._lock(step, whole, shared=True), self._lock(step, own):
            if self.store.manifest(step.output()) is None:
                with self._recording(step):
                    attempt = self._begin(step)
                    if next(self._linkable(step, attempt.inputs), None):
                        return  # If the twin proves damaged, the step's own job does all parts.
                    context = replace(attempt.context, part=part, num_parts=num_parts)
                    ledger = context.scratch.parent / f"seconds-{part}-of-{num_parts}"
                    with LIMITS.capped(self.resources.timeout, ledger), self._watching(attempt):
                        self._call(step, step.kind.part_function, context)

    def prepare(self, step: Step) -> tuple[StepContext, Inputs]:
        """The step's context, and its inputs as the manifest records them."""
        attempt = self._begin(step)
        return attempt.context, attempt.inputs

    def _resolved(self, step: Step) -> Step:
        source = step.inputs.get(SELECTION)
        selection = self.store.manifest(source) if isinstance(source, Stored) else None
        return resolved(step, selection.result) if selection else step

    def _begin(self, step: Step) -> _Attempt:
        folder = self.store.folder(step.output())
        context = StepContext(
            step.name, step.settings, self.store.path(step.output()), folder / SCRATCH,
            resources=self.resources, workdir=self.store.workdir, key=step.key,
            tracking=self.tracking,
        )  # fmt: skip
        inputs, watch = {}, Watch(self.store, self._content)
        for role, source in step.inputs.items():
            parent = None
            if isinstance(source, Local):
                if source.root in self._disturbed:
                    raise self._disturbed[source.root]
                watch.add_local(source)
                context.paths[role] = Path(source.root)
                context.local_files[role] = [Path(source.root, name) for name in source.files]
            else:
                parent = self._parent(source)
                if may_have_twin(step):  # The others go by their inputs' manifests.
                    watch.add_stored(source, parent)
                context.paths[role] = self.store.path(source)
                context.input_results[role] = parent.result
            inputs[role] = self._twins.record(step, role, parent)
        name = digest_of({role: item["digest"] for role, item in inputs.items() if role != GATE})
        read = _digests_read(inputs)
        if watch.num_local_files > _MAX_GUARDED_FILES:
            name, read[""] = digest_of([name, watch.digest()]), watch.digest()
        if self.reuses and not self.rank and step.kind.stage in ("pretrain", "finetune"):
            adopt_checkpoints(self.store, step, name, self._content)
        scratch = open_scratch(self.store, step, inputs, name)
        context.folder.mkdir(exist_ok=True)
        context = replace(context, scratch=scratch.folder)
        if self.reuses:
            trunk, rungs = trunks_on(self.store, step, read, scratch.corrections)
            context = replace(context, trunk=trunk, rungs=rungs)
        return _Attempt(context, inputs, watch, scratch.corrections)

    def _compute(self, step: Step, attempt: _Attempt) -> Manifest | None:
        """None if it continued work that a correction turns out to affect."""
        context, started, clock = attempt.context, datetime.now(UTC), time.monotonic()
        with self._watching(attempt):
            with LIMITS.capped(self.resources.timeout, context.scratch.parent / "seconds"):
                self.gather(True)
                result = self._call(step, step.kind.function, context)
            self.gather(None)
        if RUNG in step.settings:
            remove(context.folder / "model")  # Its checkpoint has the weights.
        outputs = self.store.seal_outputs(step.output())
        manifest = Manifest(
            step.key, step.kind.stage, step.kind.name, step.kind.version, step.name,
            step.settings, step.keyed_settings, attempt.inputs, outputs, result,
            output_digest(outputs, result), code_version(), package_versions(), hardware(),
            self.resources.model_dump(exclude_none=True), started.isoformat(),
            round(time.monotonic() - clock, 3), context.measurements, self.image_digest,
            attempt.corrections,
        )  # fmt: skip
        if missed := missed_correction(step, manifest, self.store):
            log.warning(
                "%s: starts over. It continued work from an earlier makelm, in which %s",
                step.name, missed.reason,
            )  # fmt: skip
            remove(context.scratch)
            return None
        return manifest

    def _restore(self, step: Step) -> bool:
        """Bring back a step that waited for a correction which changed none of its inputs."""
        waiting = self._twins.waiting(step) if self.reuses else []
        for build in waiting:
            digests = {
                role: (source if isinstance(source, Local) else self._parent(source)).digest
                for role, source in step.inputs.items()
            }
            if digests == {role: had["digest"] for role, had in build.manifest.inputs.items()}:
                self.store.restore(step.output(), build.folder)
                log.info("%s: kept, since its inputs came out the same", step.name)
                return True
        return False

    def _linkable(self, step: Step, inputs: Inputs) -> Iterator[Build]:
        return filter(can_be_linked, self._twins.of(step, inputs) if self.reuses else ())

    def _reuse(self, step: Step, attempt: _Attempt) -> Manifest | None:
        context, output = attempt.context, step.output()
        for twin in () if _pruned(step, context) else self._linkable(step, attempt.inputs):
            had, result = twin.manifest, twin.manifest.result
            link_outputs(twin, context.folder)
            if (outputs := self.store.seal_outputs(output)) != had.outputs:
                log.warning("Warning: %s is damaged. Run 'makelm verify'.", twin.folder)
                self.store.clear_outputs(output)
                continue
            if not starts_from_diverged(context):
                self._enforce_requirements(step, context)
            outputs |= point_adapters_at_base(had, context)
            measurements = dict(had.measurements)
            if function := amendment(step, context, attempt.inputs, had):
                with self._watching(attempt):
                    amend = load_function(function)
                    amended = replace(context, measurements=measurements)
                    # A rung has no model to score on other inputs.
                    lacks_model = RUNG in step.settings and step.kind.reuse.roles
                    new_result = None if lacks_model else amend(amended, result)
                if new_result is None:
                    self.store.clear_outputs(output)
                    continue
                result, outputs = new_result, self.store.seal_outputs(output)
            self._take_trunks(attempt, had, is_amended=bool(function))
            log.info("%s: reused %s, which had the same settings and inputs", step.name, had.key)
            return replace(
                had, key=step.key, name=step.name, settings=step.settings,
                keyed_settings=step.keyed_settings, inputs=attempt.inputs, outputs=outputs,
                result=result, digest=output_digest(outputs, result), measurements=measurements,
                reused_from=had.run[0],
            )  # fmt: skip
        return None

    def _take_trunks(self, attempt: _Attempt, twin: Manifest, *, is_amended: bool) -> None:
        """The twin's checkpoints, for longer runs and later rungs."""
        context, read = attempt.context, _digests_read(twin.inputs)
        theirs = trunks_on(self.store, step_of(twin), read, attempt.corrections)
        # Theirs may have another chat template, which a diverged twin doesn't tell.
        with_snapshots = not is_amended and twin.status == "ok"
        for source, trunk in zip(theirs, (context.trunk, context.rungs), strict=True):
            if source and trunk:
                with suppress(OSError):  # They only save time.
                    copy_points(source, trunk, context.key, with_snapshots=with_snapshots)

    def _commit(self, step: Step, manifest: Manifest) -> None:
        fence.confirm()
        self.store.commit(step.output(), manifest)
        is_at_its_end = RUNG not in step.settings and manifest.status != PRUNED
        if is_at_its_end and (rungs := rungs_trunk_of(step)):
            shutil.rmtree(trunks_folder(self.store) / rungs, ignore_errors=True)
        if self.reuses and may_have_twin(step):
            with suppress(OSError):  # The step is done. At worst a twin of it runs too.
                self._twins.add(Build(self.store.folder(step.output()), manifest))

    def _follow(self, step: Step) -> None:
        while self.gather(None)[0]:
            self._call(step, step.kind.function, self.prepare(step)[0])
            self.gather(None)

    @contextmanager
    def _watching(self, attempt: _Attempt) -> Iterator[None]:
        """Nothing made from a disturbed input is kept: neither the result nor a checkpoint."""
        watch, context = attempt.watch, attempt.context
        is_guarded = watch.num_local_files <= _MAX_GUARDED_FILES
        try:
            try:
                with guarded(context.scratch, watch.check) if is_guarded else nullcontext():
                    yield
            except Exception:
                watch.check()  # A file that is half written fails in ways that don't say so.
                raise
            watch.check()
        except Disturbed as error:
            # This process may have cached what it read, so its later steps can't have them either.
            self._disturbed |= {str(context.paths[role]): error for role in context.local_files}
            raise

    def _parent(self, source: Stored) -> Manifest:
        manifest = self.store.manifest(source)
        if manifest is None:
            folder = self.store.folder(source)
            raise UserError(f"{folder} was removed during the run. Run the study again.")
        return manifest

    def _call(self, step: Step, function: str, context: StepContext) -> dict[str, Any]:
        if result := _pruned(step, context):
            return result
        if starts_from_diverged(context):
            reason = "the model that it starts from diverged"
            return {} if self.rank else mark_diverged(context, reason)
        _require_a_winner(context)
        self._enforce_requirements(step, context)
        own_files = chain.from_iterable(context.local_files.values())
        with blaming(own_files), trusting(_with_keyed_code(step, context)):
            made: dict[str, Any] = load_function(function)(context)
        return made

    def _enforce_requirements(self, step: Step, context: StepContext) -> None:
        for requirement in step.requirements:
            enforce(requirement, context.paths[requirement.role])

    @contextmanager
    def _lock(self, step: Step, path: Path, *, shared: bool = False) -> Iterator[None]:
        def say() -> None:
            log.info("%s: waiting for the process that is running it", step.name)

        with locked(path, shared=shared, when_busy=say):
            refresh(self.store.folder(step.output()))  # The last holder may have finished it.
            yield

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


def _digests_read(inputs: Inputs) -> dict[str, str]:
    return {role: one["digest"] for role, one in inputs.items() if role not in DECIDING_ROLES}


def _pruned(step: Step, context: StepContext) -> dict[str, Any] | None:
    """The result of a trial that its gate stops, or of a step that would score that."""
    results = context.input_results
    if isinstance(gate := step.inputs.get(GATE), Stored):
        after = results[GATE][PRUNED].get(gate.subpath)
    elif step.kind.stage == "evaluate" and may_have_twin(step):
        models = (results[role] for role in ("model", "tuning", "answers") if role in results)
        after = next((one["after"] for one in models if one.get("status") == PRUNED), None)
    else:
        return None
    return {"status": PRUNED, "after": after, "scores": []} if after else None


def _require_a_winner(context: StepContext) -> None:
    trials = context.input_results.get(SELECTION, {}).get("chosen")
    if trials and all((context.paths[SELECTION] / name / DIVERGED).exists() for name in trials):
        raise UserError(
            f"{context.name}: every configuration of the grid that 'hyperparameters_from' names "
            "diverged, so there is nothing to take. Add lower learning rates to that grid."
        )


def starts_from_diverged(context: StepContext) -> bool:
    missing = (path for path in context.paths.values() if not path.exists())
    return any((folder / DIVERGED).exists() for path in missing for folder in path.parents[:2])


def mark_diverged(context: StepContext, reason: str) -> dict[str, Any]:
    """The result of a step that ended without a model. It counts as done, and shows as diverged."""
    log.warning("%s: diverged: %s", context.name, reason)
    (context.folder / DIVERGED).write_text(f"{reason}\n")
    return {"status": "diverged", "reason": reason, "scores": []}


def _with_keyed_code(step: Step, context: StepContext) -> Iterator[Path]:
    """The inputs whose code, if they have any, is in the step's key."""
    for role, source in step.inputs.items():
        if isinstance(source, Local):
            is_keyed = source.listing == "code"
        else:
            is_keyed = source.stage != "download" or "with_code" in context.input_results[role]
        if is_keyed:
            yield context.paths[role]
