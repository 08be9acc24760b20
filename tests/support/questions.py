"""Made-up rows of the built-in likelihood tasks: as the hub has them, and as publishers do."""

import csv
import json
import random

import yaml

PARADIGMS, SUBJECTS = ("causative", "wh_island"), ("anatomy", "us_foreign_policy")
_WORDS = ["the", "cat", "a", "dog", "likes", "finds", "green", "apples", "old", "river", "song"]
_ROWS = 5


def hub_rows(task, split, seed=0):
    """With the columns that the harness's task files read. `task` may be a paradigm or subject."""
    rng = random.Random(f"{task} {split} {seed}")

    def text(low=1, high=5):
        return " ".join(rng.choices(_WORDS, k=rng.randint(low, high)))

    def row(index):
        four, two = rng.randrange(4), rng.randrange(2)
        lettered = {"text": [f"{text()} {n}" for n in range(4)], "label": list("ABCD")}
        if task == "hellaswag":
            endings = [f"[step] {text()} [title] {text()}  {n} " for n in range(4)]
            return {
                "ind": index, "activity_label": text(), "ctx_a": f"[header] {text()} [title] It.",
                "ctx_b": "the OLD" * two, "endings": endings, "label": str(four),
            }  # fmt: skip
        if task == "piqa":
            return {"goal": text(), "sol1": f"{text()} ", "sol2": f"{text()}.", "label": two}
        if task.startswith("arc") or task == "openbookqa":
            choices = {"text": lettered["text"][:3], "label": list("123")} if two else lettered
            name = "question_stem" if task == "openbookqa" else "question"
            key = choices["label"][four % 3]
            return {"id": f"q{index}", name: text(), "choices": choices, "answerKey": key}
        if task == "sciq":
            names = ("distractor1", "distractor2", "distractor3", "correct_answer")
            choices = dict(zip(names, lettered["text"], strict=True))
            return {"question": text(), **choices, "support": f" {text()}" * two}
        if task == "winogrande":
            options = {"option1": "Ann", "option2": "the dog", "answer": str(two + 1)}
            return {"sentence": f"{text()} so _ {text()}.", **options}
        if task == "boolq":
            return {"question": text(), "passage": text(9, 14), "idx": index, "label": two}
        if task == "copa":
            choices = {"choice1": f"The {text()}.", "choice2": f"A {text()}."}
            question = ("cause", "effect")[four % 2]
            return {"premise": f"{text()}. ", **choices, "question": question, "label": two}
        if task == "lambada_openai":
            return {"text": f"{text(4, 9)}\n\n{text(2)}"}
        if task in SUBJECTS:
            choices = lettered["text"]
            return {
                "question": f" {text()}\n{text()}",
                "subject": task,
                "choices": choices,
                "answer": four,
            }
        return {"sentence_good": f"The {text()}.", "sentence_bad": f"The {text()}!"}

    return [row(index) for index in range(_ROWS)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_tasks(root, seed=0):
    """The same rows in the publishers' formats, under their files' names."""

    def with_labels(path, rows, column):
        labels = [row.pop(column) for row in rows]
        write_rows(path, rows).with_name(f"{path.stem}-labels.lst").write_text(
            "".join(f"{label}\n" for label in labels)
        )

    def nested(row):
        pairs = zip(row["choices"]["text"], row["choices"]["label"], strict=True)
        choices = [{"text": text, "label": label} for text, label in pairs]
        stem = row.get("question") or row["question_stem"]
        return {
            "id": row["id"],
            "question": {"stem": stem, "choices": choices},
            "answerKey": row["answerKey"],
        }

    for split, short in (("train", "train"), ("validation", "val")):
        rows = {
            task: hub_rows(task, split, seed) for task in ("hellaswag", "boolq", "copa", "piqa")
        }
        numbered = [row | {"label": int(row["label"])} for row in rows["hellaswag"]]
        write_rows(root / "hellaswag" / f"hellaswag_{short}.jsonl", numbered)
        as_truths = [row | {"label": bool(row["label"])} for row in rows["boolq"]]
        write_rows(root / "BoolQ" / f"{short}.jsonl", as_truths)
        write_rows(root / "copa" / f"{short}.jsonl", rows["copa"])
        name = {"train": "train", "val": "valid"}[short]
        with_labels(root / "piqa" / f"{name}.jsonl", rows["piqa"], "label")
        name = {"train": "train_xl", "val": "dev"}[short]
        with_labels(
            root / "winogrande" / f"{name}.jsonl", hub_rows("winogrande", split, seed), "answer"
        )
    for split in ("train", "test"):
        for task, name in (
            ("arc_easy", f"ARC-Easy/ARC-Easy-{split.title()}"),
            ("arc_challenge", f"ARC-Challenge/ARC-Challenge-{split.title()}"),
            ("openbookqa", f"openbookqa/Data/Main/{split}"),
        ):
            write_rows(root / f"{name}.jsonl", map(nested, hub_rows(task, split, seed)))
        (root / "sciq").mkdir(exist_ok=True)
        (root / "sciq" / f"{split}.json").write_text(
            json.dumps(hub_rows("sciq", split, seed), indent=4)
        )
    write_rows(root / "lambada_openai/lambada_test.jsonl", hub_rows("lambada_openai", "test", seed))
    for paradigm in PARADIGMS:
        write_rows(root / "blimp" / f"{paradigm}.jsonl", hub_rows(paradigm, "train", seed))
    for split in ("dev", "test"):
        (root / "mmlu" / split).mkdir(parents=True)
        for subject in SUBJECTS:
            with (root / "mmlu" / split / f"{subject}_{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows(
                    [row["question"], *row["choices"], "ABCD"[row["answer"]]]
                    for row in hub_rows(subject, split, seed)
                )
    return root


def write_harness_tasks(root, seed=0):
    """Task files for the harness that read local rows, and a group of two of them."""
    mean = {"aggregation": "mean", "higher_is_better": True}
    tasks = {
        "own_piqa": ("piqa", {
            "output_type": "multiple_choice", "doc_to_text": "Question: {{goal}}\nAnswer:",
            "doc_to_choice": "{{[sol1, sol2]}}", "doc_to_target": "label",
        }),
        "own_boolq": ("boolq", {
            "output_type": "multiple_choice", "doc_to_text": "{{passage}}?",
            "doc_to_choice": ["no", "yes"], "doc_to_target": "label",
        }),
        "own_lambada": ("lambada_openai", {
            "output_type": "loglikelihood", "doc_to_text": "{{text.rpartition(' ')[0]}}",
            "doc_to_target": " {{text.rpartition(' ')[2]}}",
        }),
        "own_text": ("lambada_openai", {
            "output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text",
        }),
        "own_answers": ("piqa", {
            "output_type": "generate_until", "doc_to_text": "goal", "doc_to_target": "sol1",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 3},
            "metric_list": [{"metric": "exact_match", **mean}],
            "filter_list": [{"name": "first", "filter": [{"function": "take_first"}]}],
        }),
    }  # fmt: skip
    for name, (rows, fields) in tasks.items():
        files = {split: f"{rows}-{split}.jsonl" for split in ("train", "test")}
        for split, file in files.items():
            write_rows(root / file, hub_rows(rows, split, seed))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
        splits = {"training_split": "train", "test_split": "test"}
        (root / f"{name}.yaml").write_text(
            yaml.safe_dump({"task": name} | source | splits | fields)
        )
    group = {
        "group": "own",
        "task": ["own_piqa", "own_boolq"],
        "aggregate_metric_list": [{"metric": "acc"}],
    }
    (root / "own.yaml").write_text(yaml.safe_dump(group))
    return root
