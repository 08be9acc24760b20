"""Makes a store look as if code without any correction had filled it."""

import json


def forget_corrections(project):
    for path in project.workdir.glob("store/*/*/manifest.json"):
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps(manifest | {"corrections": []}))


def corrected(project):
    """The entry and kind of each step that such a store would have wrong, but for the report."""
    from makelm.store.corrections import missed_correction

    forget_corrections(project)
    plan = project.plan()
    return {
        (step.entry, step.kind.name)
        for key, step in plan.graph.steps.items()
        if step.kind.stage in ("pretrain", "finetune", "evaluate")
        and missed_correction(step, plan.manifests[key], plan.store)
    }
