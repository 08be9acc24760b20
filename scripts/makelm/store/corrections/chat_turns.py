"""Under some chat templates, earlier answers were left out of the loss, or no answer had an end.

Planning can't import `transformers`, so the template is rendered here as that would render it.
"""

import functools
import json
import re
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from makelm.files import read_json
from makelm.planning.steps import Step
from makelm.store.corrections import Correction
from makelm.store.manifest import Manifest
from makelm.store.store import Store

# Of each file. A template's treatment of earlier turns shows in the first few.
_CONVERSATIONS_TRIED = 20
_MARKER = "<marker>"

Render = Callable[..., str]


def _template(model: Path) -> str | None:
    if (model / "chat_template.jinja").is_file():
        return (model / "chat_template.jinja").read_text("utf-8")
    settings = model / "tokenizer_config.json"
    written = read_json(settings).get("chat_template") if settings.is_file() else None
    if isinstance(written, list):
        return next((one["template"] for one in written if one["name"] == "default"), None)
    return written if isinstance(written, str) else None


@functools.cache
def _renderer(template: str) -> Render:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **options)
    plain = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", template)
    plain = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", plain)
    tokens = {f"{role}_token": _MARKER for role in ("bos", "eos", "sep", "pad", "unk")}
    compiled = environment.from_string(plain, {**tokens, "strftime_now": lambda _: "today"})
    return lambda messages, tools=None, cue=False: compiled.render(
        messages=messages, tools=tools, add_generation_prompt=cue
    )


def _loses_a_turn(render: Render, messages: list[dict[str, Any]], tools: Any) -> bool:
    """The old rule: a turn counted only if the whole conversation began with it, to the letter."""
    text = render(messages, tools)
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and place:
            through = render(messages[: place + 1], tools).rstrip()
            if not (
                through.startswith(render(messages[:place], tools, True))
                and text.startswith(through)
            ):
                return True
    return False


def _closing_markers(render: Render, model: Path) -> list[int | None]:
    """The ids of the added tokens after a last answer, in order. None stands for the end token."""
    talk = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "AnAnswer"}]
    closing = render(talk).rpartition("AnAnswer")[2]
    added = read_json(model / "tokenizer.json")["added_tokens"]
    ids = {_MARKER: None} | {token["content"]: token["id"] for token in added}
    found = (token for token in ids if token.strip() and token in closing)
    return [ids[token] for token in sorted(found, key=closing.index)]


@functools.lru_cache(64)
def _was_wrong(model: Path, rows: Path) -> bool:
    from jinja2 import TemplateError

    try:
        template = _template(model)
        if not template or read_json(_config(model)).get("is_encoder_decoder"):
            return False
        render = _renderer(template)
        with rows.open("rb") as lines:
            talks = (row for row in map(json.loads, lines) if row["messages"])
            if (first := next(talks, None)) is None:
                return False
            longer = (row for row in talks if _answers(row) > 1)
            tried = [first, *islice(longer, _CONVERSATIONS_TRIED)]
        lost = any(_loses_a_turn(render, row["messages"], row["tools"]) for row in tried)
        return lost or not _closing_markers(render, model)
    except (OSError, ValueError, TypeError, KeyError, TemplateError):
        return False  # Nobody's tuning is redone on a guess.


def _config(model: Path) -> Path:
    return model / ("config.json" if (model / "config.json").is_file() else "base_config.json")


def _answers(row: dict[str, Any]) -> int:
    return sum(message["role"] == "assistant" for message in row["messages"])


def _left_answers_out(step: Step, manifest: Manifest, store: Store) -> bool:
    # A tuned model has the template too, and outlives a download that was cleared away.
    own = store.path(step.output("model"))
    model = own if own.is_dir() else store.locate(step.inputs["model"])
    sources = (step.inputs[role] for role in ("train", "validation", "rows") if role in step.inputs)
    return any(_was_wrong(model, store.locate(source) / "rows.jsonl") for source in sources)


@functools.lru_cache(64)
def _missed_first_marker(model: Path) -> bool:
    """Only the last of the closing markers was added to the model's own end tokens."""
    from jinja2 import TemplateError

    try:
        template = _template(model)
        markers = _closing_markers(_renderer(template), model) if template else []
        own = model / "generation_config.json"
        listed = read_json(own if own.is_file() else _config(model)).get("eos_token_id")
    except (OSError, ValueError, TypeError, KeyError, TemplateError):
        return False
    stops = [None, *markers[-1:], *(listed if isinstance(listed, list) else [listed])]
    return bool(markers) and markers[0] not in stops


CORRECTIONS = [
    Correction(
        "answers-end-with-their-turn",
        ("sft_answers", "ni_answers"),
        "answers could run on beyond the marker that closes their turn",
        lambda step, _, store: _missed_first_marker(store.locate(step.inputs["model"])),
        certain=False,
    ),
    Correction(
        "every-answer-of-a-conversation",
        ("sft_trial", "sft_loss"),
        "under this chat template the loss left out answers, or their end",
        _left_answers_out,
    ),
]
