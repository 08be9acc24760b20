"""The n-gram search against a plain one, and its steps in a study."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.instructions import DATASETS, NI_SAMPLES, scored_ni, scored_sft, write_jsonl
from support.studies import SAMPLES, Project, tiny_bert, tiny_glue

from makelm.data.corpus import overlap as ngrams
from makelm.data.corpus.overlap import NgramIndex, words_of
from makelm.errors import UserError
from makelm.store.execute import Executor

TEXTS = st.lists(st.sampled_from(["a", "b", "ab"]), max_size=9).map(" ".join)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(TEXTS, min_size=1, max_size=2), max_size=5),
    st.lists(TEXTS, max_size=3),
    st.sampled_from([(1, 1), (3, 2), (4, 2), (4, 4)]),
    st.sampled_from([1, 5, 1000]),
)
def test_it_finds_what_a_substring_search_finds(examples, documents, lengths, chunk):
    n, min_words = lengths

    def occurs(words):
        runs = [words[start : start + n] for start in range(max(1, len(words) - n + 1))]
        found = (f" {' '.join(run)} " in f" {text} " for run in runs for text in documents)
        return len(words) >= min_words and any(found)

    index = NgramIndex(examples, n, min_words)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngrams, "_CHUNK_CHARACTERS", chunk)
        found = {number for text in documents for number, _ in index.matches(text)}
    assert found == {
        number for number, texts in enumerate(examples) if any(occurs(t.split()) for t in texts)
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("It's snake_case , OK?", "it s snake case ok"),
        (
            "It\u2019s snake_case \ufb01ne Stra\u00dfe cafe\u0301",
            "it s snake case fine strasse café",
        ),
        ("東京へ go", "東 京 へ go"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
    ],
)
def test_words(text, words):
    assert words_of(text) == words.split()


def study(tmp_path, **entry):
    return Project(
        tmp_path,
        pretrain={"bert": tiny_bert()},
        finetune={"glue": tiny_glue(tasks=["sst2", "mrpc"])},
        evaluate={"overlap": {"benchmark": "contamination", **entry}},
    )


def search(project, parts=1, split="validation"):
    """Runs the contamination steps, which need no model. Returns each task's scores and rows."""
    plan, found = project.plan(), {}
    executor = Executor(plan.store)
    for step in plan.todo.values():
        if step.kind.name == "contamination_search":
            for part in reversed(range(parts)):
                executor.run_part(step, part, parts)
        if step.kind.rule in ("prepare_task", "find_contamination"):
            executor.run(step)
    for run in plan.graph.outline.runs:
        if run.entry == "overlap":
            lines = (plan.store.folder(run.step) / f"examples-{split}.jsonl").read_text()
            scores = plan.store.manifest(run.step).result["scores"]
            values = {score["metric"]: score["value"] for score in scores}
            found[run.task] = values, list(map(json.loads, lines.splitlines()))
    return found


def test_planted_examples_are_found_by_any_number_of_jobs(tmp_path, monkeypatch):
    rows = [line.split("\t") for line in (SAMPLES / "MRPC/dev.tsv").read_text().splitlines()[1:]]
    whole, halved = rows[0][4], rows[1][3].split()
    monkeypatch.setattr("makelm.data.corpus.reader._MIN_PIECE_BYTES", 4000)
    results = []
    for parts in (1, 3):
        project = study(tmp_path / str(parts))
        planted = [f"So {whole.upper()} they say", " ".join(halved[:4]), " ".join(halved[4:])]
        project.corpus.write_text("\n\n".join([project.corpus.read_text(), *planted]))
        results.append(search(project, parts))
    assert results[0] == results[1]
    values, examples = results[0]["mrpc"]
    holding = [index for index, row in enumerate(rows) if whole in row]
    assert [row["index"] for row in examples if row["contaminated"]] == holding
    assert examples[0]["match"] == "the college released its report in march"
    assert values["contaminated"] == pytest.approx(100 * len(holding) / len(rows))
    sentences = (SAMPLES / "SST-2/dev.tsv").read_text().splitlines()[1:]
    short = sum(len(words_of(line.split("\t")[0])) < 5 for line in sentences)
    expected = {"contaminated": 0, "too_short": 100 * short / len(sentences)}
    assert short and results[0]["sst2"][0] == pytest.approx(expected)


def test_instructions_count_by_their_inputs_and_answers_but_not_their_definition(tmp_path):
    name = (NI_SAMPLES / "splits/default/test_tasks.txt").read_text().split()[0]
    task = json.loads((NI_SAMPLES / "tasks" / f"{name}.json").read_text())
    system = {"role": "system", "content": task["Definition"][0]}
    rows = [
        {
            "messages": [
                system,
                {"role": "user", "content": text},
                {"role": "assistant", "content": "No"},
            ]
        }
        for text in ("This one is nowhere in the corpus", task["Instances"][1]["input"])
    ]
    write_jsonl(tmp_path / "test.jsonl", rows)
    evaluate = {
        "ni": scored_ni(models=["copy_input"], tasks=[name], max_eval_instances_per_task=100),
        "own": scored_sft(models=["hf://acme/gpt"], dataset=None, test="test.jsonl"),
        "overlap": {"benchmark": "contamination", "corpus": "text", "min_words": 3},
    }
    project = Project(tmp_path, datasets=DATASETS, evaluate=evaluate)
    project.corpus.write_text(f"{task['Definition'][0]}\n\n{task['Instances'][1]['input']}")
    found = search(project, split="test")
    for entry in ("ni", "own"):
        assert [row["index"] for row in found[entry][1] if row["contaminated"]] == [1]


def test_adding_it_changes_no_other_key_and_new_seeds_do_not_repeat_it(tmp_path):
    project = study(tmp_path)
    with_it = list(project.plan().todo.values())[:-1]
    project.study["pretrain"]["bert"]["seeds"] = [0, 1]
    assert {step.key for step in with_it} < set(project.plan().todo)
    del project.study["evaluate"]
    others = {step.key for step in with_it if step.entry != "overlap"}
    assert len(others) == len(with_it) - 3 and others < set(project.plan().todo)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"entries": ["bert"]}, "'bert' is not an entry with examples"),
        ({"corpus": ["txet"]}, "Did you mean 'text'"),
        ({"seeds": [0, 1]}, "nothing to select and draws nothing"),
    ],
)
def test_refusals(tmp_path, entry, message):
    with pytest.raises(UserError, match=message):
        study(tmp_path, **entry).plan()
