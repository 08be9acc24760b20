"""A correction reruns what it affects, and what rests on that only if it comes out different."""

import json
import shutil

import pytest
from support.interruptions import count_updates, fail_after
from support.reruns import Killed, computed, say, scores
from support.studies import Project, tiny_bert

from makelm.data.corpus import shards
from makelm.errors import UserError
from makelm.planning.steps import Stored
from makelm.store.corrections import Correction


@pytest.fixture
def correct(monkeypatch):
    """From now on, the code has this correction."""

    def add(kind, affects=lambda *_: True, *, certain=True):
        correction = Correction("slip", (kind,), "it slipped", affects, certain)
        for module in ("corrections", "scratch"):
            monkeypatch.setattr(
                f"makelm.store.{module}.corrections_of", lambda own: (correction,) * (own == kind)
            )

    return add


def test_dependants_come_back_untouched_if_the_output_stays(adapted, correct):
    before, rows = adapted.manifests("finetune"), adapted.rows()
    # Models that lost a selection are often deleted for their space.
    (lost,) = (row["key"] for row in adapted.rows(entry="glue", selected=False))
    shutil.rmtree(adapted.workdir / "store" / "finetune" / lost / "model")
    correct("shards", certain=False)
    assert computed(adapted) == ["shards"]
    assert (adapted.manifests("finetune"), adapted.rows()) == (before, rows)
    assert len(list(adapted.workdir.glob("retired/*"))) == 1
    assert not adapted.plan().todo


def _mend_shards(monkeypatch):
    merge = shards.merge_shards

    def fixed(context):
        context.settings["holdout_fraction"] = 0.3
        return merge(context)

    monkeypatch.setattr(shards, "merge_shards", fixed)


def test_dependants_rerun_in_the_same_run_if_the_output_changes(
    adapted, correct, monkeypatch, caplog
):
    correct("shards", certain=False)
    _mend_shards(monkeypatch)
    wanted = ["shards", "mlm", "glue_trial", "glue_trial", "select", "glue_score"]
    assert computed(adapted) == wanted
    assert "redone (perhaps wrong: it slipped): text" in caplog.text
    assert {row["status"] for row in adapted.rows()} == {"ok"}


def test_a_kill_and_a_cleanup_in_between_lose_nothing(adapted, correct, capsys):
    before = scores(adapted)
    correct("shards", certain=False)
    with pytest.raises(Killed):
        computed(adapted, killed_at="shards")
    say(adapted, capsys, "gc", "--delete")
    assert computed(adapted) == ["shards"]
    assert scores(adapted) == before


def test_after_a_kill_another_study_still_doubts_what_it_made_from_the_step(adapted, correct):
    correct("shards")
    finetune, evaluate = adapted.study.pop("finetune"), adapted.study.pop("evaluate")
    bert, adapted.study["pretrain"] = adapted.study["pretrain"], {"other": tiny_bert(steps=2)}
    with pytest.raises(Killed):
        computed(adapted, killed_at="shards")
    adapted.study |= {"pretrain": bert, "finetune": finetune, "evaluate": evaluate}
    assert "mlm" in [step.kind.name for step in adapted.plan().todo.values()]


def test_only_the_affected_step_of_a_kind_reruns_and_no_twin_stands_in(adapted, correct):
    adapted.corpus.write_bytes(adapted.corpus.read_bytes().replace(b"\n", b"\r\n"))
    correct("glue_trial", lambda step, *_: step.settings["learning_rate"] == 1e-3)
    assert computed(adapted).count("glue_trial") == 1


def test_plan_names_every_wrong_result_and_the_report_leaves_them_out(adapted, correct, capsys):
    correct("mlm")
    steps = json.loads(say(adapted, capsys, "plan", "--json"))["steps"]
    wrong = {step["name"]: step["wrong"] for step in steps if step["wrong"]}
    assert wrong.pop("bert (pretrain_seed=0)") == "wrong: it slipped"
    assert (
        list(wrong.values()) == ["rests on pretrain 'bert (pretrain_seed=0)', which was wrong"] * 4
    )
    listed = say(adapted, capsys, "plan").partition("this makelm corrects:")[2]
    assert all(name in listed for name in wrong)
    assert "Wrong, and left out: 4 runs" in say(adapted, capsys, "report")
    assert {(row["status"], row["value"]) for row in adapted.rows()} == {("stale", "")}
    assert not list(adapted.workdir.glob("results/models/*"))


def test_a_twin_is_judged_by_what_lies_upstream_now_if_its_own_parents_are_gone(adapted, correct):
    def has_small_parent(_, manifest, store):
        parent = store.manifest(Stored("pretrain", manifest.inputs["model"]["key"]))
        return bool(parent) and parent.settings["model"]["layers"] == 1

    (old,) = adapted.manifests("pretrain")
    adapted.corpus.write_bytes(adapted.corpus.read_bytes().replace(b"\n", b"\r\n"))
    finetune, evaluate = adapted.study.pop("finetune"), adapted.study.pop("evaluate")
    adapted.run()
    shutil.rmtree(adapted.workdir / "store" / "pretrain" / old)
    adapted.study |= {"finetune": finetune, "evaluate": evaluate}
    correct("glue_trial", has_small_parent)
    assert computed(adapted).count("glue_trial") == 2


def test_the_report_shows_what_is_only_perhaps_wrong_and_says_so(adapted, correct, capsys):
    before = adapted.rows()
    correct("task", certain=False)
    assert "Perhaps wrong: 3 runs from an earlier makelm (it slipped)" in say(
        adapted, capsys, "report"
    )
    assert adapted.rows() == before


def test_a_disabled_entry_lends_no_wrong_model(adapted, correct):
    adapted.study["pretrain"]["bert"]["enabled"] = False
    correct("mlm")
    with pytest.raises(UserError, match=r"can't be used \(wrong: it slipped\). Enable it"):
        adapted.plan()


@pytest.mark.parametrize(
    ("affects", "updates", "recorded"),
    [
        (lambda step, *_: step.settings["steps"] == 6, 6, ["slip"]),
        (lambda step, *_: step.settings["steps"] == 7, 2, []),
        (lambda _, manifest, __: manifest.result["steps"] == 6, 2 + 6, ["slip"]),
        (lambda _, manifest, __: "steps" not in manifest.result, 2, []),
    ],
    ids=["known", "unaffected", "shown by the result", "cleared by the result"],
)
def test_a_checkpoint_of_uncorrected_code_counts_as_uncorrected(
    tmp_path, correct, affects, updates, recorded
):
    project = Project(tmp_path, pretrain={"bert": tiny_bert(checkpoint_interval=4)})
    fail_after(project, 5)
    correct("mlm", affects)
    assert count_updates(project) == updates
    (manifest,) = project.manifests("pretrain").values()
    assert manifest["corrections"] == recorded
    assert not project.plan().todo
