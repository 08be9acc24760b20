"""Tells which steps of a plan may turn out to have a twin, and so not need to run."""

from makelm.planning.decisions import DECIDING_ROLES, PRUNED, possible_forms
from makelm.planning.steps import Local, Step
from makelm.planning.sweep import SELECT
from makelm.store import unusable as marks
from makelm.store.builds import Build
from makelm.store.plan import Plan
from makelm.store.reuse import can_be_linked, same_settings
from makelm.store.twins import Twins, likeness_of, may_have_twin, place_of

# Keeps the search linear in a large study.
_MAX_CANDIDATES = 256


def perhaps_not_needed(plan: Plan) -> set[str]:
    """Only running the steps before them tells for sure."""
    store, twins = plan.store, Twins(plan.store)
    steps = [
        step
        for step in plan.todo.values()
        if may_have_twin(step)
        and step.key not in plan.redone
        and not marks.read_mark(store.folder(step.output()), marks.REDO)
    ]
    # A model that the study uses as it is was trained on something else, or it would be this one.
    in_use = {
        store.root / manifest.stage / key
        for key, manifest in plan.manifests.items()
        if key not in plan.outdated and manifest.stage != "preprocess"
    }
    alike = {
        name: [build for build in builds if build.folder not in in_use][:_MAX_CANDIDATES]
        for name, builds in twins.alike(steps, plan.manifests).items()
    }
    found = plan.waiting & plan.todo.keys() - {plan.graph.report.key}
    new: set[str] = set()
    keys = {step.key for step in steps}
    for key, step in plan.todo.items() if alike else ():
        forms = possible_forms(step) if key in keys else ()
        builds = [build for form in forms for build in alike.get(likeness_of(form), ())]
        if any(_may_be_twin(plan, twins, step, build, new) for build in builds):
            found.add(key)
        elif key not in found and key not in plan.doubts and _gives_new_model(step, new):
            new.add(key)
    return found


def _gives_new_model(step: Step, new: set[str]) -> bool:
    """For a step that will run. `new` has the earlier ones that do."""
    follows = (parent.key in new for parent in step.parents)
    if step.kind.stage == "evaluate":
        return all(follows) if step.kind == SELECT else any(follows)
    return step.kind.stage in ("pretrain", "finetune")


def _may_be_twin(plan: Plan, twins: Twins, step: Step, build: Build, new: set[str]) -> bool:
    twin, model = build.manifest, step.inputs.get("model")
    if twin.inputs.keys() - {*step.inputs, *DECIDING_ROLES} or twin.status == PRUNED:
        return False
    for role, source in step.inputs.items():
        if role in DECIDING_ROLES:
            continue
        if isinstance(source, Local) or source.key not in plan.todo:
            parent = None if isinstance(source, Local) else plan.manifests[source.key]
            if not twins.identities(step, role, twins.record(step, role, parent), twin):
                return False
        elif source.key in new and not role.endswith("tokenizer"):
            return False
    is_at_hand = isinstance(model, Local) or (model and model.key not in plan.todo)
    start = place_of(plan.store, model) if is_at_hand else None
    return same_settings(step, twin, start) and can_be_linked(build) and twins.is_sound(step, build)
