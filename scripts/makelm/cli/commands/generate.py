"""`makelm generate`: completes a text, answers a prompt, or drives a sentence VAE."""

import argparse
import math
from pathlib import Path

from makelm.arguments import Commands, at_least
from makelm.cli import vae_generation
from makelm.cli.options import add_workdir
from makelm.errors import UserError, suggest

_PROMPT_FLAGS = ("format", "definition", "system", "json")


def register(commands: Commands) -> None:
    about = "complete a text, answer a prompt, or write sentences with a VAE"
    parser = commands.add_parser("generate", help=about, description=about)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a name in results/models, or hf://namespace/name")
    # With nargs="*", argparse would take no prompt that follows a flag.
    about = "without one, each line of standard input"
    add("prompts", nargs="+", default=[], metavar="PROMPT", help=about).required = False
    add("--prompt", action="append", default=[], metavar="TEXT", help="the same as PROMPT")
    add_workdir(parser)
    add("--max-new-tokens", type=at_least(1), metavar="N", help="(default: 64)")
    add("--temperature", type=float, help="sample; by default the likeliest token is taken")
    add("--top-k", type=at_least(1), metavar="N", help="sample among the N likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest that add up to P")
    add("--seed", type=at_least(0), help="for sampling (default: 0)")
    add = parser.add_argument_group("for a causal LM or an encoder-decoder").add_argument
    add(
        "--format",
        choices=("raw", "chat", "template", "ni"),
        help="how a prompt is wrapped: by default as in the model's tuning",
    )
    add("--definition", metavar="TEXT", help="the task, for Tk-Instruct's format")
    add("--system", metavar="TEXT", help="a system message, for the chat format")
    add(
        "--trust-remote-code",
        action="store_true",
        help="run a model's own code, if the workdir didn't make it",
    )
    add("--json", action="store_true", default=None, help="print lines of prompt and prediction")
    vae_generation.add_arguments(parser)
    parser.set_defaults(handle=_generate)


def _generate(arguments: argparse.Namespace) -> None:
    arguments.prompts = [*arguments.prompts, *arguments.prompt]
    if not 0 <= (arguments.temperature or 0) < math.inf:
        raise UserError(f"--temperature is {arguments.temperature}. Use 0 or more.")
    if arguments.top_p is not None and not 0 < arguments.top_p <= 1:
        raise UserError(f"--top-p is {arguments.top_p}. Use a number above 0, and at most 1.")
    if arguments.temperature is None and (arguments.top_k or arguments.top_p):
        arguments.temperature = 1.0
    arguments.model = _locate(arguments.model, arguments.workdir, arguments.trust_remote_code)
    from makelm.planning.vae_models import is_vae_folder

    if is_vae_folder(arguments.model):
        for name in (name for name in _PROMPT_FLAGS if getattr(arguments, name) is not None):
            raise UserError(
                f"{arguments.model} is a VAE, which has no use for --{name}. Remove it."
            )
        vae_generation.generate(arguments)
        return
    vae_generation.refuse_vae_flags(arguments)

    from makelm.cli.text_generation import generate
    from makelm.planning.model_code import trusting

    store = arguments.workdir.resolve() / "store"
    is_made_here = any(
        arguments.model.resolve().is_relative_to(store / stage)
        for stage in ("pretrain", "finetune")
    )
    with trusting([arguments.model] if is_made_here or arguments.trust_remote_code else []):
        generate(arguments)


def _locate(written: str, workdir: Path, with_code: bool) -> Path:
    if written.startswith("hf://"):
        from makelm.data.download.hub_model import locate_model

        return locate_model(written, with_code)
    results = workdir / "results" / "models"
    for folder in (Path(written).expanduser(), results / written):
        if folder.is_dir():
            return folder
    names = [path.name for path in results.glob("*")]
    hint = (
        suggest(Path(written).name, names) if names else "For the hub, write hf://namespace/name."
    )
    raise UserError(f"'{written}' is neither a folder nor a model in {results}. {hint}")
