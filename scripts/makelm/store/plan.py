"""Compares a study's graph with the store: what is done, and what would run and why."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from makelm.errors import UserError
from makelm.store.damage import find_damage, recorded_damage, set_aside
from makelm.store.manifest import Manifest, code_version
from makelm.store.pinned_revisions import check_revisions
from makelm.store.published import is_published
from makelm.store.reasons import Explainer
from makelm.store.store import SCRATCH, Store
from makelm.study.builder import Graph
from makelm.study.checks import enforce
from makelm.study.steps import Step, Stored
from makelm.study.sweep import SELECT


@dataclass
class Plan:
    graph: Graph
    store: Store
    manifests: dict[str, Manifest]
    """Of the steps that are stored."""
    todo: dict[str, Step] = field(default_factory=dict)
    """Parents first."""
    outdated: dict[str, str] = field(default_factory=dict)
    """Steps whose stored output must make way, each with the reason."""

    def reasons(self) -> dict[str, str]:
        """For every step, why it would run or why it wouldn't."""
        explainer = Explainer(self.graph, self.store, self.manifests)
        return {key: self._reason(step, explainer) for key, step in self.graph.steps.items()}

    def _reason(self, step: Step, explainer: Explainer) -> str:
        manifest = self.manifests.get(step.key)
        if step.key not in self.todo:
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
        if (self.store.folder(step.output()) / SCRATCH).exists():
            return "unfinished; continues from what it saved"
        return explainer.why_new(step)


def make_plan(graph: Graph, store: Store, redo: Collection[str] = ()) -> Plan:
    found = ((key, store.manifest(step.output())) for key, step in graph.steps.items())
    plan = Plan(graph, store, {key: manifest for key, manifest in found if manifest})
    check_revisions(graph, plan.manifests)
    _find_outdated(plan, redo)
    _find_needed(plan)
    _check_requirements(plan)
    return plan


def is_stale(manifest: Manifest, role: str, parent: Manifest) -> bool:
    """Whether the step was made from another output of `parent` than the one stored now."""
    return bool(manifest.inputs[role]["digest"] != parent.digest)


def _find_outdated(plan: Plan, redo: Collection[str]) -> None:
    causes: dict[str, str] = {}
    for key, step in plan.graph.steps.items():
        manifest = plan.manifests.get(key)
        if key in plan.graph.disabled:
            continue
        # Redoing a selection alone would change nothing, and retrain all that starts from it.
        if step.kind.stage in redo and step.kind != SELECT:
            causes[key] = f"--redo {step.kind.stage}"
        for role, source in step.inputs.items():
            if not isinstance(source, Stored) or key in causes:
                continue
            parent = plan.manifests.get(source.key)
            if source.key in causes:
                causes[key] = causes[source.key]
            elif manifest and parent and is_stale(manifest, role, parent):
                name = plan.graph.steps[source.key].name
                causes[key] = f"stale: {source.stage} '{name}' was rebuilt with different output"
    plan.outdated = {
        key: cause
        for key, cause in causes.items()
        # Unfinished work goes too on request: its checkpoints came from the code being redone.
        if key in plan.manifests or cause.startswith("--redo")
    }


def _find_needed(plan: Plan) -> None:
    graph, store = plan.graph, plan.store
    report = graph.report
    # What `verify` set aside is rebuilt even if no result needs it. A launch runs only what the
    # report waits for, so these join its inputs; its key stays.
    mending = {key: graph.steps[key].output() for key in set_aside(graph, store, plan.manifests)}
    report = replace(report, inputs=mending | report.inputs)
    needed = {source.key: report for source in report.parents}
    files_needed = {source.key for source in graph.outline.models.values()}
    todo = []
    for key, step in reversed(graph.steps.items()):
        if key not in needed:
            continue
        manifest = plan.manifests.get(key)
        checked = manifest if key in files_needed else None
        if checked and (damage := find_damage(store, step.output(), checked, thorough=False)):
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
            raise UserError(
                f"'{needed[key].name}' needs '{step.name}', but its entry '{entry}' has "
                f"enabled: false and there is no stored result in {store.workdir}. Enable it."
            )
        todo.append(step)
        for source in step.parents:
            needed.setdefault(source.key, step)
            files_needed.add(source.key)
    manifest = plan.manifests.get(report.key)
    if todo or report.key in plan.outdated or not (manifest and is_published(store, manifest)):
        todo.insert(0, report)
    plan.todo = {step.key: step for step in reversed(todo)}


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
