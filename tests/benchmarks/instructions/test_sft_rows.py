import json

import pyarrow
import pyarrow.parquet
import pytest
from support.instructions import END, tiny_sft, tiny_tokenizer, write_jsonl
from support.step_contexts import attempt_context
from support.studies import Project

from makelm.benchmarks.sft.conversations import encode_rows
from makelm.config.instructions import DEFAULT_TEMPLATE
from makelm.data.instructions.chat_templates import question_ids
from makelm.data.instructions.codec import Codec
from makelm.data.instructions.rows import InstructionRow, load_rows, prepare_rows, read_rows
from makelm.errors import UserError
from makelm.planning.steps import digest_of
from makelm.store.execute import Executor

ROWS = [{"prompt": 'Café, "here"?', "completion": "n/a"}, {"prompt": "2+2", "completion": 4}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TURNS = [
    {"role": role, "content": text}
    for role, text in zip(
        ["system", *["user", "assistant"] * 2], ["S", "Q1", "A1", "Q2", "A2"], strict=True
    )
]
CHATML = (
    "{% for m in messages %}{{ '<' + m.role + '>\\n' + m.content + '</s>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<assistant>\\n' }}{% endif %}"
)


def read(tmp_path, content, name="rows.jsonl", template=DEFAULT_TEMPLATE):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_rows(tmp_path / name, template)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", JSONL.encode("utf-8-sig")),
        ("rows.jsonl", JSONL.encode("utf-16")),
        ("rows.jsonl", JSONL.encode("cp1252")),
        ("rows.jsonl", "\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("rows.jsonl", JSONL.replace("prompt", "Prompt", 1)),
        ("rows.json", json.dumps(ROWS, indent=2)),
        ("rows.csv", 'My rows\n\nCompletion;PROMPT\nn/a;"Café, ""here""?"\n;\n4;2+2\n'),
        ("rows.csv", 'prompt; completion\nCafé, "here"?; n/a\n2+2; 4\n'),
        ("rows.tsv", 'prompt\tcompletion\nCafé, "here"?\tn/a\n2+2\t4'),
    ],
)
def test_files_as_people_have_them(tmp_path, name, content):
    rows = read(tmp_path, content, name)
    assert [(row.prompt, row.answer) for row in rows] == [('Café, "here"? ', "n/a"), ("2+2 ", "4")]


def test_conversations_alone_in_parquet_and_with_a_last_question(tmp_path):
    line = {"messages": [*TURNS, {"role": "user", "content": "unanswered"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([line]), tmp_path / "rows.parquet")
    for (row,) in (
        read(tmp_path, json.dumps(line)),
        read_rows(tmp_path / "rows.parquet", DEFAULT_TEMPLATE),
    ):
        assert (row.messages, row.answer) == (TURNS, "A2")


def test_a_template_of_several_fields(tmp_path):
    line = json.dumps({"instruction": "Say {input}", "input": "", "output": "x"})
    (row,) = read(tmp_path, line, template='{instruction}|{input}|{"a": {output}')
    assert (row.prompt, row.answer) == ('Say {input}||{"a": ', "x")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a", "completion": ', "broken JSON"),
        ('{"prompt": "a", "completion": " "}', "'completion' is empty"),
        ('{"prompt": "a", "completion": ["b"]}', "is not text"),
        ('{"question": "a", "answer": "b"}', "it has question, answer.*prompt_template"),
        ('{"prompt": "\\ud83d", "completion": "b"}', "half a character"),
        (json.dumps({"messages": TURNS[:2]}), "no 'assistant' message"),
        (json.dumps({"messages": [{"role": "bot", "content": "a"}]}), "message 1 needs a 'role'"),
        (json.dumps({"messages": [TURNS[1], {"role": "assistant"}]}), "message 2 has no 'content'"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, line, message):
    with pytest.raises(UserError, match=f"rows.jsonl, (from )?line 4: .*{message}"):
        read(tmp_path, f"{JSONL}\n{line}\n")


def test_an_unquoted_comma_is_not_misread(tmp_path):
    with pytest.raises(UserError, match="line 3: it has 3 cells"):
        read(tmp_path, "prompt,completion\na,b\nWell, then,c\nd,e\n", "rows.csv")


def encode_row(codec, row, limit):
    ((example,),), _ = encode_rows(codec, [row], limit)
    return example


def parts(codec, example):
    decode = codec.tokenizer.decode
    return decode(example.tokens[~example.scored]), decode(example.tokens[example.scored])


def test_only_answers_are_scored():
    codec, chat = Codec(tiny_tokenizer(), None), InstructionRow("", "A2", messages=TURNS)
    assert parts(codec, encode_row(codec, InstructionRow("", "baker", "Who? "), 99)) == (
        "Who?",
        " baker</s>",
    )
    asked = "System: S\nUser: Q1\nAssistant:\nUser: Q2\nAssistant:"
    assert parts(codec, encode_row(codec, chat, 99)) == (asked, " A1</s> A2</s>")
    codec.tokenizer.chat_template = CHATML
    example, question = encode_row(codec, chat, 99), question_ids(codec, chat)
    assert parts(codec, example)[1] == "A1</s>A2</s>"
    assert example.tokens.tolist() == [*question, *codec.plain_ids("A2"), END]


def test_a_prompt_is_the_same_on_any_day():
    codec = Codec(tiny_tokenizer(), None)
    codec.tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}" + CHATML
    prompt = codec.tokenizer.decode(question_ids(codec, InstructionRow("", "A2", messages=TURNS)))
    assert prompt.startswith("2024-07-26<system>")


def test_an_encoder_reads_the_conversation_up_to_its_last_answer():
    codec = Codec(tiny_tokenizer(ends_texts=True), 0)
    example = encode_row(codec, InstructionRow("", "A2", messages=TURNS), 99)
    assert codec.tokenizer.decode(example.source).endswith("User: Q2\nAssistant:</s>")
    assert parts(codec, example) == ("<pad>", "A2</s>")


def test_a_long_prompt_loses_its_start_and_keeps_the_question():
    codec = Codec(tiny_tokenizer(), None)
    example = encode_row(codec, InstructionRow("", "baker", "filler " * 50 + "Who? "), 12)
    assert len(example.tokens) == 12 and example.is_cut
    assert parts(codec, example)[0].endswith("Who?") and parts(codec, example)[1] == " baker</s>"


def prepared(tmp_path, model_folder, **entry):
    study = {"own": tiny_sft(models=[model_folder("gpt2")], max_eval_examples=None, **entry)}
    plan = Project(tmp_path, datasets={"rows": {"path": "my rows"}}, finetune=study).plan()
    found = {}
    for step in (step for step in plan.todo.values() if step.kind.stage == "preprocess"):
        Executor(plan.store).run(step)
        found[step.name.split()[0]] = [
            row.prompt for row in load_rows(plan.store.path(step.output()))
        ]
    return found


def test_a_folder_in_customizers_layout(tmp_path, model_folder):
    for name in (
        "training/a.jsonl",
        "training/test-b.jsonl",
        "validation/a.jsonl",
        "latest.jsonl",
        ".x/train.jsonl",
    ):
        write_jsonl(tmp_path / "my rows" / name, [{"prompt": name, "completion": "x"}])
    assert prepared(tmp_path, model_folder) == {
        "train": ["training/a.jsonl ", "training/test-b.jsonl "],
        "validation": ["validation/a.jsonl "],
    }


def test_rows_set_aside_share_no_prompt_with_training(tmp_path, model_folder):
    rows = [{"prompt": f"q{number % 20}", "completion": f"a{number}"} for number in range(60)]
    write_jsonl(tmp_path / "my rows" / "train.jsonl", rows)
    found = prepared(tmp_path, model_folder)
    assert (len(found["train"]), len(found["validation"])) == (54, 6)
    assert not set(found["train"]) & set(found["validation"])


def test_a_quoted_cell_with_a_comma_and_a_line_break_is_one_cell(tmp_path):
    (path := tmp_path / "rows.csv").write_text('prompt,completion\n"Halve 2,400\nplease",1200\n')
    (row,) = read_rows(path, DEFAULT_TEMPLATE)
    assert (row.prompt, row.answer) == ("Halve 2,400\nplease ", "1200")


def test_the_fingerprint_is_the_digest_of_all_rows_and_an_idle_template_is_named(tmp_path):
    talk = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Oui"}]
    tools = [{"type": "function", "function": {"name": "brew", "most": 2.0, "least": 0.5}}]
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": talk, "tools": tools}, {"messages": talk}]
    )
    settings = {"template": "{q} {a}", "encoding": None, "holdout": None, "cap": None, "seed": 0}
    context = attempt_context(tmp_path, settings)
    context.local_files["rows"] = [path]
    fingerprint = prepare_rows(context)["fingerprint"]
    rows = load_rows(context.folder)
    assert fingerprint == digest_of([[row.question, row.answer, row.tools] for row in rows])
    assert "'prompt_template' has no effect" in context.measurements["warnings"][0]
