"""`makelm tokenize`: text to one Megatron `.bin`/`.idx` pair."""

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from makelm.cli.options import at_least
from makelm.errors import UserError
from makelm.study.corpus_files import list_corpus_files
from makelm.study.datasets import Dataset
from makelm.study.resources import Resources
from makelm.study.settings import parse_megabytes

if TYPE_CHECKING:
    from makelm.cli.main import Commands


def register(commands: "Commands") -> None:
    parser = commands.add_parser(
        "tokenize",
        help="turn text into Megatron .bin and .idx files",
        description="Write a sequence for each document, with no special tokens; print the counts.",
    )
    add, fields = parser.add_argument, Dataset.model_fields
    add("paths", metavar="PATH", type=Path, nargs="+", help="text, JSONL or Parquet; or a folder")
    add("--tokenizer", required=True, metavar="T", help="a folder, or a name on the hub")
    add("--output", required=True, metavar="PREFIX", help="writes PREFIX.bin and PREFIX.idx")
    add("--workers", type=at_least(1), default=1, metavar="N", help="processes to use (default: 1)")
    add("--append-eod", action="store_true", help="end each document with the SEP or EOS token")
    add(
        "--documents",
        choices=get_args(fields["documents"].annotation),
        default=fields["documents"].default,
        help="what makes a document in plain text (default: %(default)s)",
    )
    add(
        "--text-column",
        default=fields["text_column"].default,
        metavar="NAME",
        help="the field that holds the text (default: %(default)s)",
    )
    add("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8, or what a BOM says)")
    add("--max-documents", type=at_least(1), metavar="N", help="use only the first N documents")
    add("--max-words", type=at_least(1), metavar="N", help="drop documents of more than N words")
    add("--deduplicate", action="store_true", help="keep only the first of equal documents")
    add(
        "--memory",
        type=_megabytes,
        default=Resources.model_fields["memory"].default,
        help="for each worker (default: %(default)s)",
    )
    parser.set_defaults(handle=tokenize)


def tokenize(arguments: argparse.Namespace) -> None:
    from makelm.data.corpus.export import export_corpus
    from makelm.data.download.hub_model import locate_tokenizer

    prefix = Path(arguments.output)
    if arguments.output.endswith(os.sep) or prefix.name in ("", ".."):
        raise UserError(f"--output needs a prefix for two files, such as {prefix / 'corpus'}.")
    files = [file for path in arguments.paths for file in list_corpus_files(path)]
    tokenizer = locate_tokenizer(arguments.tokenizer)
    try:
        counts = export_corpus(
            files,
            tokenizer,
            prefix,
            vars(arguments),
            workers=arguments.workers,
            memory_mb=arguments.memory,
        )
    except OSError as error:
        raise UserError(f"{prefix}.bin was not written: {error}.") from None
    print(json.dumps(counts))


def _megabytes(text: str) -> int:
    try:
        return parse_megabytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
