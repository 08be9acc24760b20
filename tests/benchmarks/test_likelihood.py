"""`benchmark: likelihood`, against the real harness and against plain forward passes."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest
import torch
from support.gpt import tiny_gpt
from support.hub_server import HubServer, parquet_bytes
from support.instructions import DATASETS, tiny_model, tiny_sft
from support.own_models import write_own_models
from support.questions import PARADIGMS, SUBJECTS, hub_rows, write_rows, write_tasks
from support.step_contexts import attempt_context
from support.studies import Project, tiny_bert

import makelm
from makelm.benchmarks.likelihood.examples import load_examples
from makelm.benchmarks.likelihood.passes import encode
from makelm.benchmarks.likelihood.scorers import load_scorer
from makelm.benchmarks.likelihood.settings import Prompt
from makelm.benchmarks.likelihood.steps import answer
from makelm.benchmarks.likelihood.tasks import ALL_TASKS, TASKS
from makelm.errors import UserError
from makelm.models.text_models import model_input
from makelm.store.execute import Executor
from makelm.training.engines import make_engine

SINGLE = [name for name, task in TASKS.items() if not task.members]
SINGLE += ["blimp_wh_island", "mmlu_us_foreign_policy"]
OWN = {"test": "own.csv", "doc_to_text": "q", "doc_to_choice": "{{[a, b]}}", "doc_to_target": "y"}
PAIRS = [
    *(("the cat likes", rest) for rest in (" a dog", " a dog too", " a", " a", " the old river")),
    ("the cat likes a ", "song"),
    ("the cat finds green apples and the dog finds a good story\n", "today"),
    ("", " The dog."),
    ("", " The dogs."),
]


def project_with(folder, **entry):
    if not (folder / "model").exists():
        write_tasks(folder / "tasks")
        tiny_model(folder / "model", "gpt2")
    source = {} if "custom_tasks" in entry else {"dataset": "tasks"}
    entry = {"benchmark": "likelihood", "models": "./model", **source, **entry}
    return Project(folder, datasets={"tasks": {"path": "tasks"}}, evaluate={"asked": entry})


def prepared(project):
    """Each task's examples, without running a model."""
    plan, found = project.plan(), {}
    for step in plan.graph.steps.values():
        if step.kind.name == "likelihood_task":
            Executor(plan.store).run(step)
            found[step.name] = load_examples(plan.store.path(step.output()))
    return found


def own_examples(folder, text, name="own.csv", **changes):
    (folder / name).write_text(text)
    return prepared(project_with(folder, custom_tasks={"own": OWN | {"test": name} | changes}))[
        "own"
    ]


def answers_of(scorer, folder, pairs=PAIRS):
    return answer(make_engine(attempt_context(folder, {}), scorer, "fp32"), scorer, pairs)


def harness_task(name, monkeypatch):
    """The harness's own task file, on made-up rows in the hub's columns."""
    import datasets
    import lm_eval.tasks

    task, asked = ALL_TASKS[name], []

    def load_dataset(path, name, **_):
        asked.append((path, name))
        splits = ("train", "validation", "test", "dev")
        rows = {
            split: hub_rows(task.subset if task.group else task.name, split) for split in splits
        }
        return datasets.DatasetDict({s: datasets.Dataset.from_list(own) for s, own in rows.items()})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    root = Path(lm_eval.tasks.__file__).parent
    file = {
        "arc_easy": "arc/arc_easy", "arc_challenge": "arc/arc_challenge",
        "winogrande": "winogrande/default", "boolq": "super_glue/boolq/default",
        "copa": "super_glue/copa/default", "lambada_openai": "lambada/lambada_openai",
        "blimp_wh_island": "blimp/wh_island",
        "mmlu_us_foreign_policy": "mmlu/default/mmlu_us_foreign_policy",
    }.get(name, f"{name}/{name}")  # fmt: skip
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    built = manager.load([str(root / f"{file}.yaml")])["tasks"][name]
    assert asked == [(task.repo, task.subset)]
    config = built.config
    assert (config.test_split or config.validation_split) == (task.hub_split or task.split)
    assert {metric["metric"] for metric in config.metric_list} == set(task.metrics)
    return built


@pytest.fixture(scope="module")
def by_shots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    return {shots: prepared(project_with(folder, tasks=SINGLE, shots=shots)) for shots in (0, 2)}


@pytest.mark.parametrize("name", SINGLE)
def test_prompts_and_answers_equal_the_harnesss_given_the_same_shots(name, by_shots, monkeypatch):
    from itertools import permutations

    task, prompt = harness_task(name, monkeypatch), Prompt(**ALL_TASKS[name].prompt)
    pool, sampler = list(task.fewshot_docs()), task.sampler

    def requests(doc, shots):
        asked = task.construct_requests(doc, task.fewshot_context(doc, shots))
        return [one.arguments for one in (asked if isinstance(asked, list) else [asked])]

    for doc, bare, shown in zip(task.eval_docs, by_shots[0][name], by_shots[2][name], strict=True):
        assert bare.requests(prompt) == requests(doc, 0)
        if prompt.doc_to_choice:
            responses = [(-1.0 - (n != bare.answer), False) for n in range(len(bare.choices))]
            assert task.process_results(doc, responses)["acc"] == 1
        if ALL_TASKS[name].sampler != "random":
            assert shown.requests(prompt) == requests(doc, 0 if task.config.num_fewshot == 0 else 2)
            continue
        possible = []
        for pair in permutations([one for one in pool if one != doc], 2):
            sampler.sample = lambda pair=pair, **_: pair
            possible.append(requests(doc, 2))
        assert shown.requests(prompt) in possible


@pytest.mark.parametrize(("kind", "length"), [("gpt2", 64), ("gpt2", 12), ("llama", 64), ("t5", 9)])
def test_log_likelihoods_equal_the_harnesss(tmp_path, kind, length):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    folder = tiny_model(tmp_path / "model", kind)
    ours = answers_of(load_scorer(Path(folder), None, length), tmp_path)
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in PAIRS]
    theirs = HFLM(folder, device="cpu", max_length=length).loglikelihood(requests, True)
    assert [one.loglikelihood for one in ours] == pytest.approx([ll for ll, _ in theirs], abs=1e-4)
    assert any(one.is_truncated for one in ours) == (length < 64)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Models of every sort that a study makes, each scored on one task."""
    folder = tmp_path_factory.mktemp("trained")
    write_own_models(folder)
    shape = {"init_std": 0.3}
    models = ["gpt/snapshots", "sine", "bert", "roberta", "adapted", "prompted"]
    project = project_with(folder, models=models, tasks="piqa")
    project.study["datasets"] |= DATASETS
    bert = {"layers": 1, "hidden_size": 16, "heads": 2, "max_positions": 128} | shape
    project.study["pretrain"] = {
        "gpt": tiny_gpt(shape, sequence_length=64, steps=2, snapshots=[1]),
        "sine": tiny_gpt(shape | {"type": "derived.py:Sine"}, sequence_length=64, steps=1),
        "bert": tiny_bert(model=bert, sequence_length=128, steps=1),
        "roberta": tiny_bert(model=bert | {"type": "roberta"}, sequence_length=128, steps=1),
    }
    project.study["finetune"] = {
        name: tiny_sft(models="gpt", method=method, steps=3, learning_rate=0.1)
        for name, method in (("adapted", "lora"), ("prompted", "p_tuning"))
    }
    project.run()
    return makelm.load_results(project.workdir)


@pytest.mark.studies
@pytest.mark.parametrize("name", ["gpt", "sine", "adapted", "prompted", "bert", "roberta"])
def test_each_sort_of_model_scores_as_its_own_forward_pass_does(trained, name):
    from makelm.planning.model_code import trusting

    with trusting([trained.models[name]]):
        scorer = load_scorer(trained.models[name], None, 128)
    model, tokenizer = scorer.model.eval(), scorer.tokenizer
    labels = {"pretrain_step": "final"} if name == "gpt" else {}
    rows = trained.examples("asked", model=name, **labels)
    rows = rows[rows.truncated == 0]
    assert len(rows)
    for row in rows.itertuples():
        for choice, found in zip(row.choices, row.loglikelihoods, strict=True):
            # A GPT pretrained here has never seen the start token that its tokenizer adds.
            texts, is_masked = [row.text, f"{row.text} {choice}"], name in ("bert", "roberta")
            context, whole = tokenizer(texts, add_special_tokens=is_masked)["input_ids"]
            expected = 0.0
            if is_masked:
                for place in range(len(context) - 1, len(whole) - 1):
                    ids = [*whole[:place], tokenizer.mask_token_id, *whole[place + 1 :]]
                    logits = model(input_ids=torch.tensor([ids])).logits[0, place]
                    expected += logits.log_softmax(0)[whole[place]].item()
            else:
                ids = torch.tensor([scorer.virtual + whole])
                logits = model(**model_input(model, ids)).logits[0, len(scorer.virtual) :]
                for place in range(len(context), len(whole)):
                    expected += logits[place - 1].log_softmax(0)[whole[place]].item()
            assert found == pytest.approx(expected, abs=1e-3)
        size = len(row.choices[row.label].encode()) + 1
        assert row.bits_per_byte == pytest.approx(
            -row.loglikelihoods[row.label] / math.log(2) / size
        )


def test_the_tables_count_truncated_contexts(tmp_path):
    project = project_with(tmp_path, tasks="own", max_length=12, custom_tasks={"own": OWN})
    (tmp_path / "own.csv").write_text(f"q,a,b,y\nSo,a,b,a\n{'the cat ' * 9},a,b,a\nNo,a,b,a\n")
    project.run()
    (entry,) = makelm.load_results(project.workdir).entries
    told = "own: 1 of 3 examples lost the beginning of their context, at 12 tokens."
    assert told in [note.text for note in entry.notes]


def test_a_masked_lm_reads_no_more_than_it_was_pretrained_on(tmp_path):
    project = project_with(tmp_path, models="bert/snapshots", tasks="boolq")
    project.study["pretrain"] = {"bert": tiny_bert(sequence_length=8, steps=2, snapshots=[1])}
    project.run()
    notes = [note.text for note in makelm.load_results(project.workdir).entries[-1].notes]
    assert any("lost the beginning of their context, at 8 tokens" in note for note in notes)
    assert [one["result"]["truncated"] for one in project.manifests("evaluate").values()] == [5, 5]


@pytest.mark.parametrize(
    ("text", "target", "request_"),
    [
        ("{{q}}:", "y", ("Capital:", " Rome")),
        ("{{q}}:", " {{y}}", ("Capital:", " Rome")),
        ("{{q}}:\n", "y", ("Capital:\n", "Rome")),
        ("", "y", ("", "Rome")),
    ],
)
def test_an_answer_without_choices_is_set_apart_once(tmp_path, text, target, request_):
    prompt = {"doc_to_text": text, "doc_to_choice": None, "doc_to_target": target}
    (example,) = own_examples(tmp_path, "q,y\nCapital,Rome\n", **prompt)
    assert example.requests(Prompt(**prompt)) == [request_]


def test_bits_per_byte_count_a_joining_space_on_either_side(tmp_path):
    (tmp_path / "own.csv").write_text("q,y\nCapital,Rome\n")
    own = {"test": "own.csv", "doc_to_target": "y"}
    tasks = {"bare": own | {"doc_to_text": "{{q}}:"}, "spaced": own | {"doc_to_text": "{{q}}: "}}
    project = project_with(tmp_path, custom_tasks=tasks)
    project.run()
    rows = makelm.load_results(project.workdir).examples("asked")
    expected = -rows.loglikelihoods[0][0] / math.log(2) / len(" Rome")
    assert list(rows.bits_per_byte) == pytest.approx([expected, expected])


@pytest.mark.parametrize("kind", ["sentencepiece", "wordpiece"])
def test_a_choice_that_would_merge_with_its_context_begins_no_new_word(kind):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    if kind == "sentencepiece":
        pieces, expected = ["<unk>", "▁cat", "▁cats", "▁s", "▁", "0", "s"], "s"
        backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        pieces, expected = ["[UNK]", "cat", "cats", "s", "0", "##s"], "##s"
        backend = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}))
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    (request,) = encode(PreTrainedTokenizerFast(tokenizer_object=backend), [("cat", "s")])
    assert [pieces[one] for one in request.continuation] == [expected]


def test_a_continuation_longer_than_the_window_has_every_token_scored_once(tmp_path):
    scorer = load_scorer(Path(tiny_model(tmp_path / "model", "gpt2")), None, 6)
    torch.nn.init.zeros_(scorer.model.get_output_embeddings().weight)
    pair = ("the cat", " finds green apples and the dog finds a good story")
    (found,), (request,) = answers_of(scorer, tmp_path, [pair]), scorer.requests([pair])
    each = -math.log(scorer.model.config.vocab_size)
    assert len(request.continuation) > 6 and found.is_truncated
    assert found.loglikelihood == pytest.approx(len(request.continuation) * each)


def test_a_context_is_read_once_and_chunks_of_logits_change_nothing(tmp_path, monkeypatch):
    scorer = load_scorer(Path(tiny_model(tmp_path / "model", "gpt2")), None, None)
    requests = scorer.requests([("the cat likes " * 5, rest) for rest in ("a dog", "the song")])
    (tree,) = scorer.passes(requests)
    assert len(tree) == len(requests[0].context) + sum(len(r.continuation) - 1 for r in requests)
    whole = [one.loglikelihood for one in answers_of(scorer, tmp_path)]
    monkeypatch.setattr("makelm.benchmarks.likelihood.scorers._LOGITS_AT_ONCE", {"cpu": 1000})
    monkeypatch.setattr("makelm.benchmarks.likelihood.passes._SMALLEST_TREE", 2)
    monkeypatch.setattr("makelm.benchmarks.likelihood.passes._TREE_TO_SHARED", 1)
    assert [one.loglikelihood for one in answers_of(scorer, tmp_path)] == pytest.approx(whole)


def test_only_the_most_likely_tokens_are_greedy(tmp_path):
    scorer = load_scorer(Path(tiny_model(tmp_path / "model", "gpt2")), None, None)
    (token,) = scorer.tokenizer.encode("a", add_special_tokens=False)
    scorer.model.lm_head = torch.nn.Linear(*scorer.model.lm_head.weight.shape[::-1])
    scorer.model.lm_head.bias.data[token] = 99
    found = answers_of(scorer, tmp_path, [("?", "a"), ("?", "a!"), ("?", "!a")])
    assert [one.is_greedy for one in found] == [True, False, False]


def test_a_collapsed_model_is_at_chance_and_groups_take_their_own_means(tmp_path):
    from safetensors.torch import load_file, save_file

    project = project_with(tmp_path, tasks=["blimp", "mmlu"])
    weights = load_file(file := tmp_path / "model" / "model.safetensors")
    save_file({name: 0 * value for name, value in weights.items()}, file, {"format": "pt"})
    tied = [{"sentence_good": "the cat", "sentence_bad": "cat the"}]
    write_rows(tmp_path / "tasks/blimp/causative.jsonl", tied)
    won = [{"sentence_good": "a", "sentence_bad": "a a"}] * 3
    write_rows(tmp_path / "tasks/blimp/wh_island.jsonl", won)
    project.run()
    found = {row["task"]: float(row["value"]) for row in project.rows(metric="acc")}
    blimp = [found[f"blimp{end}"] for end in ("_causative", "_wh_island", "")]
    assert blimp == pytest.approx([50, 100, 75])
    table = makelm.load_results(project.workdir).tables["asked"]
    means = table[table.metric.isin(["acc", "average"])].groupby("model")["mean"].apply(list)
    centred = (50 + 100 * (found["mmlu"] - 25) / 75) / 2
    assert means["./model"] == pytest.approx([75, found["mmlu"], centred])
    assert means["chance"] == pytest.approx([50, 25, 0])
    assert table.remarks[0] == "at chance"


def test_models_and_shots_are_compared_by_example_and_corpora_searched(tmp_path):
    project = project_with(tmp_path, tasks=["boolq", "arc_easy"], matrix={"shots": [0, 1]})
    project.corpus.write_text(hub_rows("boolq", "validation")[2]["passage"])
    project.study["evaluate"]["leaks"] = {"benchmark": "contamination", "corpus": "text"}
    project.study["report"]["baseline"] = {"shots": 0}
    project.run()
    results = makelm.load_results(project.workdir)
    compared = results.comparisons["asked"]
    assert compared[compared.metric == "bits_per_byte"].p.between(0, 1).tolist() == [True, True]
    assert float(project.rows(task="boolq", metric="contaminated")[0]["value"]) == 20
    rows = results.examples("asked", task="arc_easy", shots=0)
    assert list(rows.id) == [f"q{n}" for n in range(5)]
    assert [len(one) for one in rows.probabilities] == [len(one) for one in rows.choices]
    assert [one.index(max(one)) for one in rows.probabilities] == list(rows.prediction)


def test_a_short_question_is_found_without_the_words_of_its_prompt(tmp_path):
    (tmp_path / "own.csv").write_text(
        "q,a,b,y\nWho wrote the old river song?,a,b,a\nWho is it?,a,b,a"
    )
    own = {"own": OWN | {"doc_to_text": "Question: {{q}}\nAnswer:"}}
    project = project_with(tmp_path, tasks=["own", "hellaswag"], custom_tasks=own, dataset="tasks")
    caption = {"ctx_a": "A crowd is cheering in front of a stage.", "ctx_b": "dancers"}
    row = caption | {"activity_label": "Cheerleading", "endings": ["bow.", "melt."], "label": 0}
    write_rows(tmp_path / "tasks/hellaswag/hellaswag_val.jsonl", [row])
    leaks = ["So who wrote the old river song? Ann.", f"{caption['ctx_a']} Dancers bow."]
    project.corpus.write_text("\n\n".join(leaks))
    project.study["evaluate"]["leaks"] = {"benchmark": "contamination", "corpus": "text"}
    project.run()
    found = {
        (one["task"], one["metric"]): float(one["value"]) for one in project.rows(entry="leaks")
    }
    assert found["hellaswag", "contaminated"] == 100
    assert (found["own", "contaminated"], found["own", "too_short"]) == (50, 50)


def test_shots_follow_their_seed_and_not_the_number_of_examples(tmp_path):
    def openings(**entry):
        found = prepared(project_with(tmp_path, tasks="piqa", shots=2, **entry))["piqa"]
        return [one.opening for one in found]

    assert openings(max_examples=2) == openings()[:2] != openings(shot_seed=1)[:2]
    with pytest.raises(UserError, match="has only 5 rows for shots"):
        prepared(project_with(tmp_path, tasks="piqa", shots=6))


def test_no_shot_has_the_answer_to_its_question(tmp_path):
    rows = "q,a,b,y\nOne?,c,d,c\nOne?,d,c,c\nOne?,e,c,c\nTwo?,f,g,g\n"
    (tmp_path / "own.csv").write_text(rows)
    examples = prepared(project_with(tmp_path, custom_tasks={"own": OWN}, shots=1))["own"]
    assert [one.opening for one in examples] == [*["Two? g\n\n"] * 3, "One? c\n\n"]


@pytest.mark.parametrize("written", [("cat", "dog"), ("A", "B"), ("0", "1")])
def test_an_answer_is_a_text_a_letter_or_a_position(tmp_path, written):
    text = "id,q,a,b,y\n7,One?,cat,cow,{}\n8,Two?,hen,dog,{}\n".format(*written)
    assert [(one.id, one.answer) for one in own_examples(tmp_path, text)] == [("7", 0), ("8", 1)]


@pytest.mark.parametrize("choices", [["True", "False"], ["yes", "no"]])
def test_true_is_never_taken_for_the_choice_that_says_no(tmp_path, choices):
    rows = '{"q": "Is ice cold?", "y": true}\n{"q": "Is it hot?", "y": false}\n'
    examples = own_examples(tmp_path, rows, "own.jsonl", doc_to_choice=choices[::-1])
    assert [one.choices[one.answer] for one in examples] == choices
    with pytest.raises(UserError, match="line 1: true would mean the second choice"):
        own_examples(tmp_path, rows, "own.jsonl", doc_to_choice=choices)


def test_a_title_above_the_header_or_bare_carriage_returns_lose_no_row(tmp_path):
    titled = own_examples(tmp_path, "My quiz,,,\nq,a,b,y\nOne?,c,d,c\nTwo?,e,f,f\n")
    lines = (json.dumps(dict(zip("qaby", row, strict=True))) for row in ("1cdc", "2eff"))
    ended = own_examples(tmp_path, "\r".join(lines), "own.jsonl")
    assert [one.answer for one in titled] == [one.answer for one in ended] == [0, 1]


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        ("One?,a,b,a\nTwo?,c,d,e", {}, "line 3: the answer 'e' is not among the choices"),
        ("One?,a,b,1\nTwo?,c,d,2", {}, "line 3: the answer '2' is not among"),
        ("One?,1,0,1\nTwo?,0,1,1", {}, "line 2: the answers could be the choices' texts or"),
        ("One?,a,b,a\nTwo?,c,,c", {}, "line 3: doc_to_choice: 'b' is empty"),
        ("One?,a,b,a\n,c,d,c", {"doc_to_text": "Q: {{q}}"}, "line 3: doc_to_text: 'q' is empty"),
        ("One?,a,b,a\nTwo?,c,d,", {}, "line 3: 'y' is empty"),
        ("One?,a,b,0\nTwo?,c,d,x", {"doc_to_target": "{{y|int}}"}, "line 3: doc_to_target: inv"),
        ("One?,a,b,a", {"doc_to_text": "qq"}, "no row has 'qq'. Did you mean 'q'"),
        ("One?,a,b,a", {"doc_to_choice": "a"}, "line 2: doc_to_choice: expected a list"),
        ("One?,a,b,a", {"doc_to_text": "{{q"}, "study.yaml.*no Jinja template"),
    ],
)
def test_a_broken_row_of_ones_own_is_refused_with_its_line(tmp_path, rows, changes, message):
    with pytest.raises(UserError, match=message):
        own_examples(tmp_path, f"q,a,b,y\n{rows}\n", **changes)


@pytest.mark.parametrize(
    ("task", "file", "old", "new", "message"),
    [
        ("arc_easy", "ARC-Easy/ARC-Easy-Test.jsonl", 'Key": "', 'Key": "Z', "line 5: .*not among"),
        ("arc_easy", "ARC-Easy/ARC-Easy-Test.jsonl", '"stem"', '"s"', "line 5: 'question' is inc"),
        ("hellaswag", "hellaswag/hellaswag_val.jsonl", '"label": ', '"label": -1', "line 5"),
        ("winogrande", "winogrande/dev.jsonl", " _ ", " ", "line 5 .*has no blank"),
        ("piqa", "piqa/valid-labels.lst", "\n", "\n1\n", "has 6 labels for 5 rows"),
        ("piqa", "piqa/valid-labels.lst", "\n", "7\n", "line 5 of valid-labels.lst.*not among"),
        ("copa", "copa/val.jsonl", '"premise":', '"premise"', "line 5: broken JSON"),
        ("mmlu", "mmlu/test/anatomy_test.csv", ",", ",,", "line 9: it has 7 cells"),
    ],
)
def test_a_broken_row_of_a_publishers_is_refused_with_its_line(
    tmp_path, task, file, old, new, message
):
    project, path = project_with(tmp_path, tasks=task), tmp_path / "tasks" / file
    path.write_text(new.join(path.read_text().rsplit(old, 1)))
    with pytest.raises(UserError, match=message):
        prepared(project)


def test_one_tasks_files_never_serve_another(tmp_path):
    project = project_with(tmp_path, tasks="arc_challenge")
    for folder in (tmp_path / "tasks").iterdir():
        if folder.name != "ARC-Easy":
            shutil.rmtree(folder)
    for path in ("tasks", "tasks/ARC-Easy", "tasks/ARC-Easy/ARC-Easy-Test.jsonl"):
        project.study["datasets"]["tasks"] = {"path": path}
        project.study["evaluate"]["asked"]["tasks"] = "arc_easy"
        assert len(prepared(project)["arc_easy"]) == 5
        project.study["evaluate"]["asked"]["tasks"] = "arc_challenge"
        with pytest.raises(UserError, match="there is no test file for arc_challenge"):
            project.plan()


@pytest.mark.studies
def test_the_hubs_rows_on_two_ranks_score_as_the_publishers_files_on_one(tmp_path):
    tasks = ["hellaswag", "arc_easy", "mmlu", *(f"blimp_{name}" for name in PARADIGMS)]
    local = project_with(tmp_path / "local", tasks=tasks, shots=1)
    local.run()
    project = project_with(tmp_path / "hub", tasks=tasks, shots=1, dataset=None)

    def splits(*sources):
        rows = {
            s: [r for one in sources for r in hub_rows(one, s)]
            for s in ("train", "validation", "test", "dev")
        }
        return {
            s: [parquet_bytes({k: [r[k] for r in own] for k in own[0]})] for s, own in rows.items()
        }

    (profile := tmp_path / "profile").mkdir()
    (profile / "config.yaml").write_text("cores: 2\n")
    (profile / "makelm.yaml").write_text("resources: {evaluate: {ranks_per_node: 2, threads: 1}}\n")
    with HubServer() as hub:
        commit = hub.add_dataset("Rowan/hellaswag", {"default": splits("hellaswag")})
        hub.add_dataset("allenai/ai2_arc", {"ARC-Easy": splits("arc_easy")})
        hub.add_dataset("cais/mmlu", {"all": splits(*SUBJECTS)})
        hub.add_dataset("nyu-mll/blimp", {name: splits(name) for name in PARADIGMS})
        project.makelm(
            "run", "--profile", profile, env=os.environ | hub.environment(tmp_path / "hf")
        )
    assert commit in (project.workdir / "makelm.lock").read_text()
    assert {
        one["resources"]["ranks_per_node"] for one in project.manifests("evaluate").values()
    } == {2}
    ours, theirs = ([float(row["value"]) for row in one.rows()] for one in (project, local))
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.slow
def test_distilgpt2_scores_as_the_harness_scored_it(shared, tmp_path):
    project = Project(tmp_path)
    project.save = lambda: shared / "studies" / "likelihood.yaml"
    project.run()
    rows = makelm.load_results(project.workdir).examples("causal")
    for task, expected in json.loads((shared / "expected" / "likelihood.json").read_text()).items():
        own = rows[rows.task == task]
        assert list(own.acc) == expected["correct"]
        for found, wanted in zip(own.loglikelihoods, expected["loglikelihoods"], strict=True):
            assert found == pytest.approx(wanted, abs=1e-3, rel=0)
        for metric in (name for name in ("acc", "acc_norm") if expected[name]):
            (row,) = project.rows(entry="causal", task=task, metric=metric)
            assert float(row["value"]) == pytest.approx(100 * expected[metric])
