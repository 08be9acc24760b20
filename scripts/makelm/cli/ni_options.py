"""The arguments by which `makelm prompts` and `makelm score ni` name their instances."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from makelm.cli.options import at_least
from makelm.errors import UserError
from makelm.study.ni_tasks import SCORED_INSTANCES, read_task_list, task_files

if TYPE_CHECKING:
    from makelm.data.instructions.ni_instances import Item


def add_instances(parser: argparse.ArgumentParser) -> None:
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


def read_instances(arguments: argparse.Namespace, *, first: int | None) -> list["Item"]:
    from makelm.data.instructions.ni_instances import items_of, read_tasks

    names, folder = read_task_list(arguments.split), arguments.tasks
    if not names:
        raise UserError(f"{arguments.split} is empty. List one task's name on each line.")
    paths = task_files(folder / "tasks" if (folder / "tasks").is_dir() else folder, names)
    cap, seed = arguments.max_eval_instances_per_task, arguments.subset_seed
    return items_of(read_tasks(paths, first=first, cap=cap, seed=seed))
