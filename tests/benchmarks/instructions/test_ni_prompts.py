import hashlib
import json
from collections import Counter, defaultdict

import pytest
from support.instructions import NI_SAMPLES

from makelm.benchmarks.ni.instances import Task, read_tasks
from makelm.benchmarks.ni.prompts import drawn_encoding, make_prompt
from makelm.benchmarks.ni.settings import Encoding
from makelm.cli.main import main
from makelm.errors import UserError

ABOUT = {
    "Definition": [" Add one ", "unused"],
    "Positive Examples": [
        {"input": "1", "output": "2", "explanation": "Easy!"},
        {"input": "", "output": "one thousand and one"},
    ],
    "Negative Examples": [{"input": "3", "output": "3", "explanation": "no"}],
}
TASK = Task("task1_add", ABOUT, [])
DEFINITION = "Definition: Add one.\n\n"
FIRST = " Positive Example 1 -\nInput: 1.\n Output: 2.\n\n"
SECOND = " Positive Example 2 -\nInput: .\n Output: one thousand and one.\n\n"
NEGATIVE = " Negative Example 1 -\nInput: 3.\n Output: 3.\n\n"
QUERY = "Now complete the following example -\nInput: 5?\nOutput: "


class Characters:
    """A tokenizer with a token for each character, and an end token."""

    def encode(self, text):
        return [*text, ""]

    def decode(self, tokens, skip_special_tokens):
        return "".join(tokens)


def prompt(limit=999, **flags):
    return make_prompt(TASK, "5? ", Encoding(**flags), Characters(), limit)


def test_every_part_of_a_prompt():
    assert prompt(num_pos_examples=1).text == DEFINITION + FIRST + QUERY
    assert prompt(add_task_definition=False).text == QUERY
    everything = prompt(
        add_task_name=True, num_pos_examples=9, num_neg_examples=9, add_explanation=True
    )
    explained = f"{FIRST[:-1]} Explanation: Easy!\n\n{SECOND}{NEGATIVE[:-1]} Explanation: no.\n\n"
    assert everything.text == f"task1_add. {DEFINITION}{explained}{QUERY}"


def test_examples_are_kept_as_far_as_they_fit():
    flags = {"num_pos_examples": 2, "num_neg_examples": 1}
    with_negative = DEFINITION + FIRST + NEGATIVE + QUERY
    assert prompt(len(with_negative) + 1, **flags).text == with_negative
    assert prompt(len(with_negative), **flags).text == DEFINITION + FIRST + QUERY
    # The original counts a space between the positives, which the prompt doesn't have.
    whole = DEFINITION + FIRST + SECOND + NEGATIVE + QUERY
    assert prompt(len(whole) + 1, **flags).text == whole.replace(NEGATIVE, "")
    assert prompt(len(whole) + 2, **flags).text == whole


def test_a_long_prompt_loses_its_end_and_says_so():
    assert vars(prompt(30)) == {"text": (DEFINITION + QUERY)[:30], "is_cut": True}
    assert not prompt(len(DEFINITION + QUERY) + 1).is_cut


def test_the_mix_draws_five_encodings_evenly():
    mix = Encoding(tk_instruct=True, add_task_name=True)
    counts = Counter(drawn_encoding(mix, use) for use in range(2000))
    assert len(counts) == 5 and min(counts.values()) > 350
    assert not any(encoding.add_task_name for encoding in counts)


def test_keys_within_examples_and_instances_in_another_case(tmp_path):
    example = {"Input": "a", "output": "b", "Explanation": "c"}
    content = {"Positive Examples": [example], "Instances": [{"ID": "x", **example}]}
    (path := tmp_path / "task1_add.json").write_text(json.dumps(ABOUT | content))
    (task,) = read_tasks([path], first=None)
    assert task.examples("Positive") == [{"input": "a", "output": "b", "explanation": "c"}]
    assert task.instances[0]["id"] == "x"


def test_a_cap_draws_from_the_first_instances_and_nests(tmp_path):
    instances = [{"input": str(number), "output": "x"} for number in range(300)]
    (path := tmp_path / "task1_add.json").write_text(json.dumps(ABOUT | {"Instances": instances}))

    def inputs(cap, seed=0):
        (task,) = read_tasks([path], first=100, cap=cap, seed=seed)
        return {int(instance["input"]) for instance in task.instances}

    assert inputs(5) < inputs(20) < inputs(500) == set(range(100))
    assert inputs(5) != inputs(5, seed=1) and len(inputs(5)) == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"Definition": ', "line 2: broken JSON"),
        ("[]", "is no task"),
        (ABOUT | {"Instances": [{"input": "a", "output": []}]}, "instance 1: it needs"),
        (ABOUT | {"Instances": [{"input": "a", "output": [1]}]}, "numbers in quotes"),
        (ABOUT | {"Instances": [{"id": "a", "input": "", "output": "b"}] * 2}, "the id a is in"),
        ({"Instances": [{"input": "a", "output": "b"}]}, "add 'Definition'"),
        (ABOUT | {"Instances": [{"input": "a\ud83d", "output": "b"}]}, "half a character"),
        (ABOUT | {"Instances": [{}], "instances": []}, "two spellings"),
        (
            ABOUT | {"Instances": [{"input": "a", "output": "b"}], "Positive Examples": 2},
            "must be a list",
        ),
    ],
)
def test_bad_task_files(tmp_path, content, message):
    path = tmp_path / "task1_add.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UserError, match=f"task1_add.json.*{message}"):
        list(read_tasks([path], first=None))


def test_a_task_files_keys_may_be_spelled_otherwise(tmp_path):
    content = ABOUT | {"Instances": [{"input": "a", "output": "b"}]}
    path = tmp_path / "task1_add.json"
    path.write_text(json.dumps({key.lower().replace(" ", "_"): content[key] for key in content}))
    (task,) = read_tasks([path], first=None)
    assert task.about == ABOUT


def printed_prompts(capsys, root, *flags):
    where = ["--tasks", str(root / "tasks"), "--split", str(root / "splits/default/test_tasks.txt")]
    assert main(["prompts", *where, *flags]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_the_command_takes_tk_instructs_flags(model_folder, capsys):
    flags = ["--tokenizer", model_folder("t5"), "--add_task_name", "--add_task_definition", "False"]
    lines = printed_prompts(capsys, NI_SAMPLES, *flags)
    assert [line["id"] for line in lines[:2]] == ["task9006-1", "task9006-2"] and len(lines) == 60
    assert all(line["prompt"].startswith(f"{line['task']}. Now complete") for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["def_pos2", "all_on"])
def test_prompts_are_the_official_ones(shared, capsys, name):
    expected = json.loads((shared / "expected" / "ni.json").read_text())["prompts"]
    flags = ["--tokenizer", "google-t5/t5-small", *expected["flags"][name].split()]
    by_task = defaultdict(list)
    for line in printed_prompts(capsys, shared / "data" / "natural-instructions", *flags):
        by_task[line["task"]].append(line["prompt"])
    hashes = {
        task: hashlib.sha256("\0".join(prompts[:10]).encode()).hexdigest()[:16]
        for task, prompts in by_task.items()
    }
    assert hashes == expected["hashes"][name]
