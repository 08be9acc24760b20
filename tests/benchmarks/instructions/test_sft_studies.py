import json
import shutil
from unittest import mock

import pytest
from support.instructions import DATASETS, read_jsonl, results_of, scored_sft, tiny_sft, write_jsonl
from support.interruptions import run_with_a_break, weight_files
from support.studies import Project

from makelm.cli.main import main
from makelm.data.instructions.chat_templates import PLAIN_CHAT_TEMPLATE
from makelm.errors import UserError
from makelm.training.instructions import validation

FACTS = {"baker": "garden", "pilot": "station", "doctor": "the office"}
METRIC = """
import datasets
import evaluate


class Lengths(evaluate.Metric):
    def _info(self):
        texts = {name: datasets.Value("string") for name in ("predictions", "references")}
        return evaluate.MetricInfo("", "", datasets.Features(texts))

    def _compute(self, predictions, references, times=1):
        return {"wanted": times * sum(map(len, references)), "given": len(predictions)}
"""


def project_of(folder, **sections):
    folder.mkdir(exist_ok=True)
    return Project(folder, datasets=DATASETS, **sections)


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]}


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, model_folder):
    """Three facts, learnt by heart from prompts and from conversations."""
    folder = tmp_path_factory.mktemp("sft")
    write_jsonl(folder / "pairs.jsonl", [{"Who": k, "Where": v} for k, v in FACTS.items()])
    write_jsonl(folder / "chats.jsonl", [chat(*fact) for fact in FACTS.items()])
    shared = {
        "models": [model_folder("llama")],
        "dataset": None,
        "steps": 60,
        "early_stopping": False,
        "learning_rate": 2e-2,
    }
    project = project_of(
        folder,
        finetune={
            "pairs": tiny_sft(
                train="pairs.jsonl",
                validation="pairs.jsonl",
                prompt_template="Q: {who}\nA: {where}",
                **shared,
            ),
            "chats": tiny_sft(
                train="chats.jsonl", validation="chats.jsonl", pack_size=64, **shared
            ),
        },
    )
    project.run()
    return project


@pytest.mark.parametrize("entry", ["pairs", "chats"])
def test_a_tuned_model_gives_its_answers_and_stops(learnt, entry, capsys):
    assert learnt.rows(entry=entry, metric="exact_match")[0]["value"] == "100.0"
    lines = read_jsonl(learnt.workdir / "results" / "predictions" / f"{entry}.predictions.jsonl")
    assert [line["prediction"] for line in lines] == list(FACTS.values())
    assert (
        "3 of 3 validation prompts are training prompts"
        in (learnt.workdir / "results" / f"{entry}.md").read_text()
    )
    assert main(["generate", entry, "--workdir", str(learnt.workdir), *FACTS]) == 0
    assert capsys.readouterr().out.splitlines() == list(FACTS.values())


def test_generate_completes_raw_text_and_samples_by_its_seed(learnt, model_folder, capsys):
    def printed(model, *flags):
        assert main(["generate", str(model), "Q: pilot\nA: ", "--max-new-tokens=5", *flags]) == 0
        return capsys.readouterr().out

    assert printed(learnt.model("pairs"), "--format=raw") == "Q: pilot\nA: station\n"
    assert (
        json.loads(printed(learnt.model("pairs"), "--format=raw", "--json"))["prediction"]
        == "station"
    )
    for kind in ("gpt2", "t5"):
        draws = [
            printed(model_folder(kind), "--temperature=9", f"--seed={seed}") for seed in (1, 1, 2)
        ]
        assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pair", "x"], "Did you mean 'pairs'"),
        (["pairs", "x", "--top-p=2"], "at most 1"),
        (["pairs", "x", "--mode=sample"], "is for a VAE"),
        (["pairs", "x", "--max-new-tokens=999"], "takes 256 tokens"),
        (["pairs", "x", "--system=s", "--format=raw"], "--system goes with"),
    ],
)
def test_generate_refuses(learnt, arguments, message, capsys):
    assert main(["generate", *arguments, "--workdir", str(learnt.workdir)]) == 2
    assert message in capsys.readouterr().err


def test_a_packed_run_equals_an_unpacked_one(tmp_path, model_folder):
    entry = tiny_sft(
        models=[model_folder("t5"), model_folder("gpt2")], dropout=0, optimizer="sgd",
        matrix={"pack_size": [None, 64]},
    )  # fmt: skip
    project = project_of(tmp_path, finetune={"own": entry})
    project.run(micro_batch_size=1)
    for model in entry["models"]:
        plain, packed = (float(row["value"]) for row in project.rows(model=model, metric="loss"))
        assert packed == pytest.approx(plain, rel=1e-5)
    assert not any(result["warnings"] for result in results_of(project, "sft_trial").values())


def test_early_stopping_keeps_the_best_weights_also_across_a_break(tmp_path, model_folder):
    """The step decides the loss. That of step 3 is the best, but too small a gain to count."""
    losses = {1: 3.0, 2: 2.0, 3: 1.95, 4: 2.5, 5: 2.6, 6: 0.1}
    fixed = {"models": [model_folder("gpt2")], "schedule": {"kind": "constant", "warmup_steps": 0}}
    stopping = {"patience": 3, "min_delta": 0.1}
    entry = tiny_sft(
        steps=9, eval_interval=1, checkpoint_interval=1, early_stopping=stopping, **fixed
    )
    stopped = project_of(tmp_path / "a", finetune={"own": entry})
    short = project_of(tmp_path / "b", finetune={"own": tiny_sft(early_stopping=False, **fixed)})
    short.run()

    def scripted(self):
        return {"loss": [losses[self._loop.state.step]] * 4, "targets": [1] * 4}

    with mock.patch.object(validation.Validation, "_measure", scripted):
        assert run_with_a_break(stopped, after=4) == 1
    (result,) = results_of(stopped, "sft_trial").values()
    assert (result["steps"], result["kept_step"], result["stopped_early"]) == (5, 3, True)
    assert stopped.rows(metric="loss")[0]["value"] == "1.95"
    assert weight_files(stopped.model("own")) == weight_files(short.model("own"))


def test_rows_without_room_for_their_answer_are_counted_and_left_out(tmp_path, model_folder):
    long = "word " * 60
    rows = [
        chat("a", "b"),
        chat(long, "lost"),
        chat("cut", long),
        {"prompt": "x", "completion": long},
    ]
    write_jsonl(tmp_path / "own.jsonl", [*rows, {"prompt": long, "completion": "kept"}])
    entry = tiny_sft(models=[model_folder("gpt2")], train="own.jsonl", steps=None, batch_size=8)
    project = project_of(tmp_path, finetune={"own": entry})
    project.run()
    (result,) = results_of(project, "sft_trial").values()
    counts = [result[f"{name}_examples"] for name in ("train", "dropped", "truncated")]
    assert counts == [3, 2, 2]
    assert "(own.jsonl, line 2), (own.jsonl, line 4)" in result["warnings"][0]


def test_test_prompts_that_a_model_was_tuned_on_are_counted(tmp_path, model_folder):
    rows = [{"prompt": who, "completion": where} for who, where in FACTS.items()]
    write_jsonl(tmp_path / "first.jsonl", [rows[0] | {"completion": "another answer"}])
    write_jsonl(tmp_path / "second.jsonl", [rows[1]])
    write_jsonl(tmp_path / "asked.jsonl", rows)
    base, shared = model_folder("gpt2"), {"test": "asked.jsonl", "max_new_tokens": 1}
    project = project_of(
        tmp_path,
        finetune={
            "first": tiny_sft(models=[base], train="first.jsonl", steps=1, **shared),
            "second": tiny_sft(models=["first"], train="second.jsonl", steps=1, **shared),
        },
        evaluate={"later": scored_sft(models=[base, "first"], **shared)},
    )
    project.run()
    tables = {path.stem: path.read_text() for path in project.workdir.glob("results/*.md")}
    assert "- The model was tuned on 1 of 3 answered prompts" in tables["first"]
    assert "- The model was tuned on 2 of 3 answered prompts" in tables["second"]
    (note,) = (line for line in tables["later"].splitlines() if "was tuned on" in line)
    assert note.startswith("- first, ") and "tuned on 1 of 3" in note


def test_bare_prompts_to_a_chat_model_are_warned_of(tmp_path, model_folder):
    folder = shutil.copytree(model_folder("gpt2"), tmp_path / "chatty")
    (folder / "chat_template.jinja").write_text(PLAIN_CHAT_TEMPLATE)
    write_jsonl(tmp_path / "chats.jsonl", [chat("a", "b")])
    shared = {"models": [str(folder)], "max_new_tokens": 1}
    entries = {"bare": scored_sft(**shared), "chats": scored_sft(test="chats.jsonl", **shared)}
    chats = {"train": "chats.jsonl", "validation": "chats.jsonl"}
    tuned = {
        "on_chats": tiny_sft(steps=1, **chats, **shared),
        "on_bare": tiny_sft(steps=1, **shared),
    }
    project = project_of(tmp_path, evaluate=entries, finetune=tuned)
    project.run()
    tables = project.workdir.glob("results/*.md")
    warned = {path.stem for path in tables if "chat template" in path.read_text()}
    assert warned == {"bare", "on_chats"}


def test_a_diverged_trial_shows_as_such(tmp_path, model_folder):
    entry = tiny_sft(models=[model_folder("gpt2")], learning_rate=1e30, early_stopping=False)
    project = project_of(tmp_path, finetune={"own": entry})
    project.run()
    assert {row["status"] for row in project.rows()} == {"diverged"}


def test_a_metric_from_a_file_repeats_only_the_scoring(tmp_path, model_folder, monkeypatch):
    (tmp_path / "lengths.py").write_text(METRIC)
    write_jsonl(tmp_path / "own.jsonl", [chat(*fact) for fact in FACTS.items()])
    entry = scored_sft(models=[model_folder("t5")], dataset=None, test="own.jsonl")
    project = project_of(tmp_path, evaluate={"own": entry})
    project.run()
    monkeypatch.setattr(
        "evaluate.loading.init_dynamic_modules.__defaults__",
        ("evaluate_modules", str(tmp_path / "modules")),
    )
    entry["metrics"] = [{"name": "lengths.py", "key": "wanted", "options": {"times": 2}}]
    assert [step.kind.name for step in project.run()] == ["sft_score", "report"]
    assert project.rows(metric="lengths_wanted", split="test")[0]["value"] == "46.0"
    entry["metrics"] = "lengths.py"
    with pytest.raises(UserError, match=r"set 'key'.*given, wanted"):
        project.run()
