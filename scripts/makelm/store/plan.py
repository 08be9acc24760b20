"""Compares a study's graph with the store: what is done, and what would run and why."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from makelm.errors import UserError
from makelm.planning.graph import Graph
from makelm.planning.model_checks import enforce
from makelm.planning.steps import Step, Stored
from makelm.planning.subset import named_steps, with_ancestors
from makelm.planning.sweep import SELECT
from makelm.planning.trunks import order_branches
from makelm.store import unusable as marks
from makelm.store.lock_file import check_revisions
from makelm.store.manifest import Manifest, code_version
from makelm.store.reasons import Explainer
from makelm.store.store import SCRATCH, Store
from makelm.store.studies import is_published
from makelm.store.unusable import Doubt, find_damage, find_doubts, recorded_damage, set_aside


@dataclass
class Plan:
    graph: Graph
    store: Store
    manifests: dict[str, Manifest]
    """Of the steps that are stored."""
    todo: dict[str, Step] = field(default_factory=dict)
    """Parents first."""
    waits: dict[str, str] = field(default_factory=dict)
    """For a run that can go on from another's trunk, that one. It can also do without it."""
    outdated: dict[str, str] = field(default_factory=dict)
    """Steps whose stored output must make way, each with the reason."""
    doubts: dict[str, Doubt] = field(default_factory=dict)
    """Steps that a correction affects, or that rest on one that it does."""
    redone: set[str] = field(default_factory=set)
    """The outdated steps that must really run, even if they have a twin."""
    waiting: set[str] = field(default_factory=set)
    """The outdated steps that come back as they are, unless a correction changes their inputs."""
    left_out: set[str] = field(default_factory=set)
    """The steps that are yet to run, and that `--only` doesn't need."""
    is_partial: bool = False
    """Under `--only`. The report then shows what there is, and is not stored."""

    def reasons(self) -> dict[str, str]:
        """For every step, why it would run or why it wouldn't."""
        explainer = Explainer(self.graph, self.store, self.manifests)
        return {key: self._reason(step, explainer) for key, step in self.graph.steps.items()}

    def _reason(self, step: Step, explainer: Explainer) -> str:
        manifest = self.manifests.get(step.key)
        if step.key in self.left_out:
            return "left out by --only"
        if step.key not in self.todo:
            if manifest and step.key in self.doubts:
                return f"stored, but {self.doubts[step.key].of(step)}"
            if manifest is None or step.key in self.outdated:
                return "not stored, and nothing that would run needs it"
            diverged = ", diverged" if manifest.status == "diverged" else ""
            if manifest.code != code_version():
                return f"stored{diverged}, by other code (makelm {manifest.code['version']})"
            return f"stored{diverged}"
        if step is self.graph.report:
            return "the results folder doesn't show this study as it is now"
        if step.key in self.outdated:
            return self.outdated[step.key]
        if damage := recorded_damage(self.store, step.output()):
            return f"damaged: {damage}"
        folder = self.store.folder(step.output())
        if any((folder / SCRATCH).glob("*/")):
            return "unfinished; continues from what it saved"
        if redo := marks.read_mark(folder, marks.REDO):
            return redo
        if step.key in self.doubts:
            return self.doubts[step.key].of(step)
        return explainer.why_new(step)


def make_plan(
    graph: Graph, store: Store, redo: Collection[str] = (), only: Collection[str] = ()
) -> Plan:
    plan = Plan(graph, store, stored_manifests(graph, store), is_partial=bool(only))
    check_revisions(graph, plan.manifests)
    plan.doubts = find_doubts(graph, store, plan.manifests)
    wanted = named_steps(graph, only) if only else None
    reach = set(graph.steps) if wanted is None else with_ancestors(graph, wanted)
    _find_outdated(plan, redo, reach)
    _find_needed(plan, _report_of(plan, wanted, reach))
    _check_requirements(plan)
    return plan


def stored_manifests(graph: Graph, store: Store) -> dict[str, Manifest]:
    found = ((key, store.manifest(step.output())) for key, step in graph.steps.items())
    return {key: manifest for key, manifest in found if manifest}


def is_stale(manifest: Manifest, role: str, parent: Manifest) -> bool:
    """Whether the step was made from another output of `parent` than the one stored now."""
    return bool(manifest.inputs[role]["digest"] != parent.digest)


def _find_outdated(plan: Plan, redo: Collection[str], reach: set[str]) -> None:
    """Steps beyond `reach` stay in the store, since this launch wouldn't replace them."""
    causes: dict[str, str] = {}
    for key, step in plan.graph.steps.items():
        doubt = plan.doubts.get(key)
        if key in plan.graph.disabled:
            # It can't run, so that is only an error where it is needed.
            if doubt and doubt.certain and key in plan.manifests:
                plan.outdated[key] = doubt.of(step)
            continue
        if key not in reach:
            if stale := _why_stale(plan, step, causes):
                causes[key] = stale
            if stale or doubt or key not in plan.manifests:
                plan.left_out.add(key)
            continue
        redone = [causes[parent.key] for parent in step.parents if parent.key in plan.redone]
        # Redoing a selection alone would change nothing, and retrain all that starts from it.
        if step.kind.stage in redo and step.kind != SELECT:
            redone.insert(0, f"--redo {step.kind.stage}")
        if redone:
            # Unfinished work goes too: its checkpoints came from the code being redone.
            plan.outdated[key] = causes[key] = redone[0]
            plan.redone.add(key)
            continue
        if stale := _why_stale(plan, step, causes):
            causes[key] = stale
        if key not in plan.manifests:
            continue
        if doubt and doubt.origin is step:
            plan.outdated[key] = str(doubt)
        elif stale:
            plan.outdated[key] = stale
        elif doubt and (doubt.certain or doubt.origin.key not in plan.graph.disabled):
            plan.outdated[key] = doubt.of(step)
            plan.waiting.add(key)


def _why_stale(plan: Plan, step: Step, causes: dict[str, str]) -> str | None:
    manifest = plan.manifests.get(step.key)
    for role, source in step.inputs.items():
        if not isinstance(source, Stored):
            continue
        if source.key in causes:
            return causes[source.key]
        parent = plan.manifests.get(source.key)
        if manifest and parent and is_stale(manifest, role, parent):
            name = plan.graph.steps[source.key].name
            return f"stale: {source.stage} '{name}' was rebuilt with different output"
    return None


def _report_of(plan: Plan, wanted: set[str] | None, reach: set[str]) -> Step:
    """A launch runs only what the report waits for, so its inputs change; its key stays."""
    graph = plan.graph
    # What `verify` set aside is rebuilt even if no result needs it.
    damaged = (key for key in set_aside(graph, plan.store, plan.manifests) if key in reach)
    rebuilt = {key: graph.steps[key].output() for key in damaged}
    inputs = {
        key: source
        for key, source in graph.report.inputs.items()
        if wanted is None or key in wanted
    }
    return replace(graph.report, inputs=rebuilt | inputs)


def _find_needed(plan: Plan, report: Step) -> None:
    graph, store = plan.graph, plan.store
    needed = {source.key: report for source in report.parents}
    files_needed = {source.key for source in graph.outline.models.values()}
    todo = []
    for key, step in reversed(graph.steps.items()):
        if key not in needed:
            continue
        manifest = plan.manifests.get(key)
        checked = manifest if key in files_needed else None
        if checked and (damage := find_damage(store, step.output(), checked, thorough=False)):
            if key in plan.waiting:
                plan.waiting.remove(key)
                del plan.outdated[key]
            plan.outdated.setdefault(key, f"damaged: {damage}")
        if manifest and key not in plan.outdated:
            if step.kind == SELECT and key in files_needed:
                # Its folder only links to the chosen trials.
                for chosen in manifest.result["chosen"].values():
                    needed.setdefault(chosen, step)
                    files_needed.add(chosen)
            continue
        if key in graph.disabled:
            entry = graph.disabled[key]
            lack = f"there is no stored result in {store.workdir}"
            if key in plan.outdated:
                lack = f"its stored result can't be used ({plan.outdated[key]})"
            raise UserError(
                f"'{needed[key].name}' needs '{step.name}', but its entry '{entry}' has "
                f"enabled: false and {lack}. Enable it."
            )
        todo.append(step)
        for source in step.parents:
            needed.setdefault(source.key, step)
        if key not in plan.waiting:
            files_needed.update(source.key for source in step.parents)
        elif key in files_needed and manifest:
            # It may well come back as it is, which is no reason to train a deleted model again.
            files_needed.update(manifest.result.get("chosen", {}).values())
    manifest = plan.manifests.get(report.key)
    if todo or report.key in plan.outdated or not (manifest and is_published(store, manifest)):
        todo.insert(0, report)
    plan.left_out.discard(report.key)
    plan.todo, plan.waits = order_branches({step.key: step for step in reversed(todo)})


def _check_requirements(plan: Plan) -> None:
    checked = set()
    for step in plan.todo.values():
        for requirement in step.requirements:
            source = step.inputs[requirement.role]
            request = (requirement.function, source, repr(requirement.arguments))
            if (
                isinstance(source, Stored)
                and source.key not in plan.todo
                and request not in checked
            ):
                checked.add(request)
                if plan.store.path(source).exists():
                    enforce(requirement, plan.store.path(source))
