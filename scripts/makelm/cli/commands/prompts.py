"""`makelm prompts`: Tk-Instruct's prompts, for a model that runs elsewhere."""

import argparse
import json
import logging

from makelm.cli.main import Commands
from makelm.cli.ni_options import add_instances, read_instances
from makelm.cli.options import at_least
from makelm.study.ni_settings import Encoding, NiPrompts
from makelm.study.ni_tasks import SCORED_INSTANCES

log = logging.getLogger(__name__)

_SWITCH = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}


def register(commands: Commands) -> None:
    about = "print the prompts of Super-NaturalInstructions as JSON lines: id, task, prompt"
    parser = commands.add_parser("prompts", help=about, description=about)
    add_instances(parser)
    add = parser.add_argument
    add("--tokenizer", required=True, help="measures the prompts: a folder or a hub name")
    add("--all-instances", action="store_true", help=f"not just the first {SCORED_INSTANCES}")
    add("--seed", type=at_least(0), default=0, help="draws the encodings of --tk_instruct")
    fields = {
        **Encoding.model_fields,
        "max_source_length": NiPrompts.model_fields["max_source_length"],
    }
    for name, field in fields.items():
        flags = (f"--{name}", f"--{name.replace('_', '-')}")
        about = (
            "Draw each prompt's encoding from the mix."
            if name == "tk_instruct"
            else field.description or ""
        )
        shared = {"default": field.default, "help": f"{about} (default: {field.default})"}
        if field.annotation is bool:
            add(*flags, type=_switch, nargs="?", const=True, metavar="BOOL", **shared)
        else:
            add(*flags, type=at_least(name == "max_source_length"), metavar="N", **shared)
    parser.set_defaults(handle=_print_prompts)


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise argparse.ArgumentTypeError(f"write True or False, not '{text}'")
    return _SWITCH[text.lower()]


def _print_prompts(arguments: argparse.Namespace) -> None:
    items = read_instances(arguments, first=None if arguments.all_instances else SCORED_INSTANCES)

    from makelm.data.download.hub_model import locate_tokenizer
    from makelm.data.instructions.ni_prompts import drawn_encoding, make_prompt
    from makelm.data.tokenizer_files import load_hf_tokenizer

    tokenizer = load_hf_tokenizer(locate_tokenizer(arguments.tokenizer))
    flags, limit, cut = Encoding.pick(vars(arguments)), arguments.max_source_length, 0
    for task, instance in items:
        encoding = drawn_encoding(flags, arguments.seed, 0, instance["id"])
        prompt = make_prompt(task, instance["input"], encoding, tokenizer, limit)
        cut += prompt.is_cut
        print(json.dumps({"id": instance["id"], "task": task.name, "prompt": prompt.text}))
    if cut:
        message = "Warning: %d of %d prompts lost their end to --max_source_length %d."
        log.warning(message, cut, len(items), limit)
