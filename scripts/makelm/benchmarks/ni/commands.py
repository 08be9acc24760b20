"""`makelm prompts` and `makelm score ni`, for a model that runs elsewhere."""

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from makelm.arguments import Commands, at_least
from makelm.benchmarks.ni.settings import BASELINES, TRACKS, XLINGUAL_TOKENIZER, Encoding, NiPrompts
from makelm.benchmarks.ni.tasks import SCORED_INSTANCES, read_task_list, task_files
from makelm.errors import UserError

if TYPE_CHECKING:
    from makelm.benchmarks.ni.instances import Item

log = logging.getLogger(__name__)

_SWITCH = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}


def register(commands: Commands, scorers: Commands) -> None:
    _register_prompts(commands)
    _register_score(scorers)


def _register_prompts(commands: Commands) -> None:
    about = "print the prompts of Super-NaturalInstructions as JSON lines: id, task, prompt"
    parser = commands.add_parser("prompts", help=about, description=about)
    _add_instances(parser)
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
    items = _read_instances(arguments, first=None if arguments.all_instances else SCORED_INSTANCES)

    from makelm.benchmarks.ni.prompts import drawn_encoding, make_prompt
    from makelm.data.download.hub_model import locate_tokenizer
    from makelm.data.tokenizers.loading import load_hf_tokenizer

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


def _register_score(scorers: Commands) -> None:
    about = "print the metrics of Super-NaturalInstructions, from 0 to 100, as JSON"
    parser = scorers.add_parser("ni", help=about, description=about)
    _add_instances(parser)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add(
        "--predictions",
        type=Path,
        metavar="FILE",
        help="lines of id and prediction, or Tk-Instruct's predicted_examples.jsonl",
    )
    add("--baseline", choices=BASELINES)
    parser.add_argument("--track", choices=TRACKS, default="default")
    parser.add_argument(
        "--tokenizer",
        default=XLINGUAL_TOKENIZER,
        help="where GPT-2's tokenizer is, for the cross-lingual track (default: the hub)",
    )
    parser.set_defaults(handle=_score_ni)


def _score_ni(arguments: argparse.Namespace) -> None:
    items = _read_instances(arguments, first=SCORED_INSTANCES)

    from makelm.benchmarks.ni import scores as ni_scores
    from makelm.benchmarks.ni.scores import read_predictions
    from makelm.metrics import text as metrics

    if arguments.baseline:
        predictions = ni_scores.baseline_answers(arguments.baseline, items)
    else:
        predictions = read_predictions(arguments.predictions, items)
    tokens: metrics.Tokenize = metrics.english_tokens
    if arguments.track == "xlingual":
        from makelm.data.download.hub_model import locate_tokenizer

        tokens = ni_scores.gpt2_tokens(locate_tokenizer(arguments.tokenizer))
    values = metrics.score_answers(predictions, [one["output"] for _, one in items], tokens)
    print(json.dumps({"examples": len(items), **ni_scores.official_metrics(items, values)}))


def _add_instances(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tasks", required=True, type=Path, metavar="DIR", help="the folder of task files")
    add("--split", required=True, type=Path, metavar="FILE", help="a task's name on each line")
    add(
        "--max-eval-instances-per-task",
        "--max_num_instances_per_eval_task",
        type=at_least(1),
        metavar="N",
        help=f"only N of each task's first {SCORED_INSTANCES}, the same that a study takes",
    )
    add("--subset-seed", type=at_least(0), default=0, metavar="N", help="picks those N")


def _read_instances(arguments: argparse.Namespace, *, first: int | None) -> list["Item"]:
    from makelm.benchmarks.ni.instances import items_of, read_tasks

    names, folder = read_task_list(arguments.split), arguments.tasks
    if not names:
        raise UserError(f"{arguments.split} is empty. List one task's name on each line.")
    paths = task_files(folder / "tasks" if (folder / "tasks").is_dir() else folder, names)
    cap, seed = arguments.max_eval_instances_per_task, arguments.subset_seed
    return items_of(read_tasks(paths, first=first, cap=cap, seed=seed))
