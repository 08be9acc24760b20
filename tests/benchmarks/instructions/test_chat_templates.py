"""Under templates of the shapes that real models have, every answer is trained, and ends."""

import pytest
from support.instructions import (
    END,
    read_jsonl,
    results_of,
    scored_sft,
    tiny_model,
    tiny_sft,
    tiny_tokenizer,
    write_jsonl,
)
from support.older_release import corrected
from support.studies import Project
from transformers import pipeline

from makelm.benchmarks.sft.conversations import ABRIDGED, BEYOND_LIMIT, UNMATCHED, encode_rows
from makelm.data.instructions.chat_templates import question_ids, turn_end_ids
from makelm.data.instructions.codec import Codec
from makelm.data.instructions.rows import InstructionRow

TURNS = [
    {"role": role, "content": text}
    for role, text in zip(
        ["system", *["user", "assistant"] * 3],
        ["S", "Q1", "A1", "Q2", "A2", "Q3", "A3"],
        strict=True,
    )
]
ROW = InstructionRow("", "A3", messages=TURNS)


def template(turn, cue="<assistant>\\n", otherwise=""):
    return (
        "{% for m in messages %}" + turn + "{% endfor %}"
        "{% if add_generation_prompt %}{{ '" + cue + "' }}{% else %}" + otherwise + "{% endif %}"
    )


TURN = "{{ '<' + m.role + '>\\n' + m.content + '<end>\\n' }}"
PHI3 = template(TURN, otherwise="{{ eos_token }}")
QWEN3 = template(
    "{{ '<' + m.role + '>\\n' }}{% if m.role == 'assistant' and loop.last %}"
    "{{ '<think></think>' }}{% endif %}{{ m.content + '<end>\\n' }}"
)
MISTRAL = template(
    "{% if m.role == 'user' %}[INST] {% if loop.last %}{{ messages[0].content + ' ' }}{% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% endif %}",
    cue="",
)
UNENDING = template("{{ m.role + ':\\n' + m.content + '\\n--\\n' }}", cue="assistant:\\n")
SHAPES = {
    "chatml": (template(TURN), ["A1<end>A2<end>A3<end>"]),
    "phi3": (PHI3, ["A1<end>A2<end>A3<end>\n</s>"]),
    "llama3, whose first version always ends on the cue": (
        template(TURN.replace("<end>\\n", "<end>"), otherwise="{{ '<assistant>\\n' }}"),
        ["A1<end>A2<end>A3<end><assistant>"],
    ),
    "gemma": (
        template(TURN.replace("m.role", "m.role.replace('assistant', 'model')"), "<model>\\n"),
        ["A1<end>A2<end>A3<end>"],
    ),
    "qwen3": (QWEN3, [f"<think></think>A{n}<end>" for n in (1, 2, 3)]),
    "mistral": (MISTRAL, [f" A{n}</s>" for n in (1, 2, 3)]),
    "no end token": (UNENDING, [f"A{n}</s>" for n in (1, 2, 3)]),
}


def codec_with(chat_template):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<end>", "<assistant>", "\n"], special_tokens=True)
    tokenizer.chat_template = chat_template
    return Codec(tokenizer, None)


@pytest.mark.parametrize(("chat_template", "expected"), SHAPES.values(), ids=SHAPES)
def test_each_answer_is_trained_after_its_own_prompt_up_to_a_stop(chat_template, expected):
    codec = codec_with(chat_template)
    (examples,), omissions = encode_rows(codec, [ROW], 400)
    assert [codec.tokenizer.decode(one.tokens[one.scored]) for one in examples] == expected
    assert not omissions
    stops = {END, *turn_end_ids(codec)}
    for place in (2, 4, 6):
        prompt = question_ids(codec, InstructionRow("", "", messages=TURNS[: place + 1]))
        size = len(prompt)
        (found,) = (
            one for one in examples if one.tokens[:size].tolist() == prompt and one.scored[size]
        )
        end = next(at for at in range(size, len(found.tokens)) if found.tokens[at] in stops)
        assert found.scored[size : end + 1].all()
        assert codec.tokenizer.decode(found.tokens[size:end]).endswith(TURNS[place]["content"])


def test_what_cannot_be_trained_is_counted():
    def omitted(chat_template, limit=400, turns=TURNS):
        return encode_rows(
            codec_with(chat_template), [InstructionRow("", "", messages=turns)], limit
        )[1]

    opening = "{% if add_generation_prompt and messages | length == 2 %}<think>{% endif %}"
    assert omitted(template(TURN) + opening) == {UNMATCHED: 1}
    assert omitted(template(TURN.replace("m.content", "m.content[:1]"))) == {ABRIDGED: 3}
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look"}}]}
    assert omitted(template(TURN), turns=[*TURNS[:2], call]) == {ABRIDGED: 1}
    asked = len(question_ids(codec_with(PHI3), InstructionRow("", "", messages=TURNS[:5])))
    assert omitted(PHI3, limit=asked + 1) == {BEYOND_LIMIT: 2}
    _, by_encoder = encode_rows(Codec(tiny_tokenizer(ends_texts=True), 0), [ROW], 400)
    assert list(by_encoder.values()) == [2]


def chat_model(folder, chat_template):
    tiny_model(folder, "llama", vocab_size=512)
    codec_with(chat_template).tokenizer.save_pretrained(folder)
    return str(folder)


def test_a_tuned_model_stops_at_the_end_of_its_turn_here_and_in_plain_transformers(tmp_path):
    write_jsonl(tmp_path / "talks.jsonl", [{"messages": TURNS}, {"messages": TURNS[:5]}])
    rows = {"dataset": None, "train": "talks.jsonl", "validation": "talks.jsonl", "max_length": 200}
    model = chat_model(tmp_path / "model", PHI3)
    entry = tiny_sft(
        models=[model], method="all_weights", steps=70, **rows | {"max_new_tokens": 12}
    )
    project = Project(tmp_path, finetune={"chat": entry})
    project.run()
    assert float(project.rows(metric="exact_match")[0]["value"]) == 100
    write = pipeline("text-generation", str(project.model("chat")))
    (output,) = write(TURNS[:2], do_sample=False, max_new_tokens=20)
    assert output["generated_text"][-1]["content"] == "A1"


def test_only_results_under_a_template_that_lost_answers_are_redone(tmp_path):
    write_jsonl(tmp_path / "long.jsonl", [{"messages": TURNS[1:3]}, {"messages": TURNS[1:]}])
    write_jsonl(tmp_path / "short.jsonl", [{"messages": TURNS[1:3]}])
    templates = {"chatml": template(TURN), "qwen": QWEN3, "phi": PHI3, "unending": UNENDING}
    entries = {
        f"{name}_{rows}": scored_sft(
            models=[chat_model(tmp_path / name, written)],
            dataset=None,
            validation=f"{rows}.jsonl",
            max_length=40,
        )
        for name, written in templates.items()
        for rows in ("long", "short")
    }
    tuned = tiny_sft(**entries["qwen_long"], train="long.jsonl", steps=1)
    project = Project(tmp_path, evaluate=entries, finetune={"tuned": tuned})
    project.run()
    assert corrected(project) == {
        *(
            (name, "sft_loss")
            for name in ("qwen_long", "phi_long", "unending_long", "unending_short")
        ),
        ("phi_long", "sft_answers"),
        ("phi_short", "sft_answers"),
        ("tuned", "sft_trial"),
    }
    (loss,) = (r for name, r in results_of(project, "sft_loss").items() if "qwen_long" in name)
    assert any(BEYOND_LIMIT in warning for warning in loss["warnings"])
    assert len(read_jsonl(next(project.workdir.glob("results/runs/qwen_long*/examples-*")))) == 2
