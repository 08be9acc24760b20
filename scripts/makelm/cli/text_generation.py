"""`makelm generate` for a causal LM or an encoder-decoder."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from makelm.config.instructions import DEFAULT_TEMPLATE, FIELD
from makelm.errors import UserError
from makelm.planning.label_names import plain_name
from makelm.planning.model_checks import check_room, writes_text
from makelm.spelling import quoted

if TYPE_CHECKING:
    from makelm.models.text_models import TextModel

_DEFAULT_NEW_TOKENS = 64


def generate(arguments: argparse.Namespace) -> None:
    """Prints each answer. Raw text that a causal LM continues is printed with its continuation."""
    texts = arguments.prompts
    if not texts and not sys.stdin.isatty():
        texts = [line.rstrip("\r\n") for line in sys.stdin if line.strip()]
    if not texts:
        raise UserError("there is no prompt. Put one after the model, in quotes.")
    try:
        writes_text(arguments.model, [], to_tune=False)
    except UserError as error:
        raise UserError(f"{arguments.model}: {error}") from None

    import torch

    from makelm.models.generation import generate_answers
    from makelm.models.text_models import load_text_model

    text_model = load_text_model(arguments.model)
    text_model.model.to("cuda" if torch.cuda.is_available() else "cpu")
    form, codec = _format(arguments, text_model), text_model.codec
    prompts = [_prompt_ids(arguments, text_model, form, text) for text in texts]
    longest = codec.virtual_tokens + max(map(len, prompts))
    room = (text_model.positions or sys.maxsize) - longest * (not codec.has_encoder)
    new_tokens = arguments.max_new_tokens or max(1, min(_DEFAULT_NEW_TOKENS, room))
    lengths = {"a prompt of": longest, "--max-new-tokens": new_tokens}
    check_room(text_model.positions, lengths, is_encoder_decoder=codec.has_encoder)
    sampling = None
    if arguments.temperature:
        torch.manual_seed(arguments.seed or 0)
        sampling = {
            "temperature": arguments.temperature,
            "top_k": arguments.top_k or 0,
            "top_p": arguments.top_p or 1.0,
        }
    answers = generate_answers(text_model, prompts, new_tokens, sampling=sampling)
    for text, answer in zip(texts, answers, strict=True):
        if arguments.json:
            print(json.dumps({"prompt": text, "prediction": answer.strip()}))
        elif form == "raw" and not codec.has_encoder:
            print(text.rstrip(" ") + answer)
        else:
            print(answer.strip())


def _format(arguments: argparse.Namespace, text_model: "TextModel") -> str:
    implied = "ni" if arguments.definition else "chat" if arguments.system else None
    own = text_model.tuning.get("format") or (
        "chat" if text_model.tokenizer.chat_template else "raw"
    )
    form = str(arguments.format or implied or own)
    for flag, needed in (("definition", "ni"), ("system", "chat")):
        if getattr(arguments, flag) and form != needed:
            raise UserError(f"--{flag} goes with --format {needed}, not {form}. Remove one.")
    return form


def _prompt_ids(
    arguments: argparse.Namespace, text_model: "TextModel", form: str, text: str
) -> list[int]:
    from makelm.data.instructions.chat_templates import question_ids
    from makelm.data.instructions.rows import InstructionRow, fill_template
    from makelm.data.instructions.tk_instruct import definition_text, query_text

    if form == "chat":
        turns = {"system": arguments.system, "user": text, "assistant": ""}
        messages = [{"role": k, "content": v} for k, v in turns.items() if v is not None]
        return question_ids(text_model.codec, InstructionRow("the prompt", "", messages=messages))
    # A prompt that is in Tk-Instruct's format already is left as it is.
    if form == "ni" and not text.rstrip().endswith("Output:"):
        definition = definition_text(arguments.definition) if arguments.definition else ""
        text = definition + query_text(text)
    if form == "template":
        template = text_model.tuning.get("prompt_template", DEFAULT_TEMPLATE)
        names = {plain_name(name) for name in FIELD.findall(template)[:-1]}
        if len(names) > 1:
            hint = "Fill it in yourself, up to the answer, and add --format raw."
            raise UserError(
                f"the model's template, {quoted(template, 200)}, has several fields. {hint}"
            )
        text = fill_template(template, dict.fromkeys(names, text))
    return text_model.codec.prompt_ids(text)
