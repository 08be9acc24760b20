"""`results/study.yaml` gives the same numbers in an empty workdir, or says what differs."""

import shutil

import pytest
import yaml
from support.hub_client import client_process
from support.hub_server import HubServer
from support.instructions import DATASETS, scored_ni
from support.studies import SAMPLES, Project, tiny_bert, tiny_glue, write_corpus

from makelm.errors import UserError
from makelm.files import write_json
from makelm.planning.graph import build_graph
from makelm.report.write import pinned_study
from makelm.store.execute import Executor
from makelm.store.plan import make_plan
from makelm.store.store import Store


def plan_of(config, workdir):
    return make_plan(build_graph(config, workdir), Store(workdir))


def pin(project):
    plan, path = project.plan(), project.workdir / "results" / "study.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(pinned_study(plan.graph.outline, plan.store))
    return path


def test_a_copy_of_it_rebuilds_every_step_bit_for_bit(finished_workdir, project, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.copy(finished_workdir / "results" / "study.yaml", elsewhere)
    plan = plan_of(elsewhere / "study.yaml", elsewhere)
    *steps, _ = plan.todo.values()
    for step in steps:
        Executor(plan.store).run(step)
    digests = {key: m["digest"] for key, m in project.manifests().items() if m["stage"] != "report"}
    assert {step.key: plan.store.manifest(step.output()).digest for step in steps} == digests


@pytest.fixture
def unrun(tmp_path):
    """Its corpus is a folder, and all its paths are relative."""
    shutil.copytree(SAMPLES, tmp_path / "old" / "glue")
    write_corpus(tmp_path / "old" / "texts" / "1e5.txt")
    return Project(
        tmp_path / "old",
        datasets={"text": {"path": "texts", "note": "NOTE"}, "glue": {"path": "glue"}},
        pretrain={"bert": tiny_bert()},
        finetune={"glue": tiny_glue(learning_rate=1e-5)},
        tracking={"tensorboard": True},
    )


def test_it_holds_after_the_project_has_moved(unrun, tmp_path):
    keys = list(unrun.plan().todo)[:-1]
    unrun.study["pretrain"]["bert"]["enabled"] = False
    unrun.config.write_text(unrun.save().read_text().replace("NOTE", "'1e5'"))
    graph = build_graph(unrun.config, unrun.workdir)
    (unrun.workdir / "results").mkdir(parents=True)
    (unrun.workdir / "results/study.yaml").write_text(
        pinned_study(graph.outline, Store(unrun.workdir))
    )
    moved = unrun.folder.rename(tmp_path / "new")
    plan = plan_of(moved / "work/results/study.yaml", tmp_path / "empty")
    assert list(plan.todo)[:-1] == keys
    assert plan.graph.study.datasets["text"].note == "1e5"
    assert plan.graph.study.tracking.tensorboard is None


@pytest.mark.parametrize("named_files", [2000, 0])
@pytest.mark.parametrize(
    ("name", "problem"), [("1e5.txt", "has changed|have changed"), ("b.txt", "is new|have changed")]
)
def test_other_data_is_refused(unrun, tmp_path, monkeypatch, named_files, name, problem):
    monkeypatch.setattr("makelm.planning.pins._MAX_NAMED_FILES", named_files)
    pinned = pin(unrun)
    assert plan_of(pinned, tmp_path / "empty").todo
    write_corpus(unrun.folder / "texts" / name, seed=1)
    with pytest.raises(
        UserError, match=f"not the files that the results came from:\n.*({problem})"
    ):
        plan_of(pinned, tmp_path / "empty")


def test_ngc_versions_and_metrics_are_pinned_too(tmp_path):
    entry = scored_ni(models=["ngc://acme/gpt"], metrics=["sacrebleu"])
    project = Project(tmp_path, datasets=DATASETS, evaluate={"ni": entry})
    revisions = {"ngc:acme/gpt": "1.10", "space:evaluate-metric/sacrebleu@main": "a" * 40}
    write_json(project.workdir / "makelm.lock", {"revisions": revisions})
    plan = plan_of(pin(project), tmp_path / "empty")
    fetched = {step.kind.name: step.settings for step in plan.todo.values()}
    assert fetched["ngc_model"]["version"] == "1.10"
    assert fetched["hub_metric"]["revision"] == "a" * 40
    project.study["pins"] = {"revisions": {"model:acme/bert@main": "v1"}}
    with pytest.raises(UserError, match="'v1' pins nothing"):
        project.plan()


def test_the_pinned_commit_is_fetched_after_the_branch_has_moved(project, tmp_path):
    files = {path.name: path.read_bytes() for path in project.model("bert").iterdir()}
    project.study |= {"pretrain": {}, "finetune": {"glue": tiny_glue(models=["hf://acme/bert"])}}

    def download(config, workdir):
        plan = plan_of(config, workdir)
        (step,) = (step for step in plan.todo.values() if step.kind.stage == "download")
        call("support.launches:run_step", workdir, step)
        return plan.store.manifest(step.output())

    with HubServer() as hub, client_process(hub.environment(tmp_path / "hf")) as call:
        commit = hub.add_model("acme/bert", files)
        first = download(project.save(), project.workdir)
        pinned = pin(project)
        assert yaml.safe_load(pinned.read_text())["pins"]["revisions"] == {
            "model:acme/bert@main": commit
        }
        hub.add_model("acme/bert", files | {"config.json": files["config.json"] + b" "})
        again = download(pinned, tmp_path / "empty")
        assert (again.key, again.digest) == (first.key, first.digest)
        assert download(project.config, tmp_path / "later").digest != first.digest
    with pytest.raises(UserError, match="this workdir holds commit"):
        plan_of(pinned, tmp_path / "later")


def edit(pinned, change):
    study = yaml.safe_load(pinned.read_text())
    change(study)
    pinned.write_text(yaml.safe_dump(study, sort_keys=False))


@pytest.mark.parametrize("named_files", [2000, 0])
@pytest.mark.parametrize("seed", [0, 1], ids=["a faithful copy", "other text"])
def test_data_from_another_path_is_held_against_the_pins(
    unrun, tmp_path, monkeypatch, caplog, named_files, seed
):
    monkeypatch.setattr("makelm.planning.pins._MAX_NAMED_FILES", named_files)
    pinned, copy = pin(unrun), write_corpus(tmp_path / "copy" / "1e5.txt", seed=seed).parent
    edit(pinned, lambda study: study["datasets"]["text"].update(path=str(copy)))
    plan_of(pinned, tmp_path / "empty")
    said = [f"pinned, but not read: {unrun.folder / 'texts'}", f"no pin holds {copy}"]
    assert [words in caplog.text for words in said] == [bool(seed)] * 2


def test_a_hub_source_that_lost_its_pin_is_named(tmp_path, caplog):
    project = Project(tmp_path, finetune={"glue": tiny_glue(models="hf://acme/bert@v2")})
    project.study["pins"] = {"revisions": {"model:acme/bert@main": "a" * 40}}
    project.plan()
    assert "pinned, but not fetched: model:acme/bert@main" in caplog.text
    assert "no pin holds model:acme/bert@v2" in caplog.text


def test_a_plug_ins_modules_are_pinned_and_move_with_it(unrun, tmp_path):
    (unrun.folder / "mine.py").write_text("from shape import rate\n")
    (unrun.folder / "shape.py").write_text("rate = abs\n")
    unrun.study["pretrain"]["bert"]["schedule"] = "mine.py:rate"
    pin(unrun)
    moved = unrun.folder.rename(tmp_path / "new")
    assert plan_of(moved / "work/results/study.yaml", tmp_path / "empty").todo
    (moved / "shape.py").write_text("rate = float\n")
    with pytest.raises(UserError, match=r"shape.py has changed"):
        plan_of(moved / "work/results/study.yaml", tmp_path / "empty")
