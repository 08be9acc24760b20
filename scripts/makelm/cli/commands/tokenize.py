"""`makelm tokenize`: text to one Megatron `.bin`/`.idx` pair."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import get_args

import yaml
from pydantic import ValidationError

from makelm.arguments import Commands, at_least
from makelm.config.datasets import Dataset, Filter
from makelm.config.resources import Resources
from makelm.config.settings import parse_megabytes
from makelm.errors import UserError
from makelm.planning.cleaning import CLEANED_READING
from makelm.planning.corpus_files import list_corpus_files


def register(commands: Commands) -> None:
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
    add(
        "--filter",
        dest="filters",
        type=_filter,
        action="append",
        default=[],
        metavar="KIND",
        help="as in a study: a name, file.py:function or {kind: ..., options: ...}; repeatable",
    )
    add("--minhash", action="store_true", help="keep only the first of near-copies")
    add("--deduplicate", action="store_true", help="keep only the first of equal documents")
    add(
        "--memory",
        type=_megabytes,
        default=Resources.model_fields["memory"].default,
        help="for each worker (default: %(default)s)",
    )
    parser.set_defaults(handle=tokenize)


def tokenize(arguments: argparse.Namespace) -> None:
    from makelm.data.corpus.export import clean_files
    from makelm.data.corpus.shards import export_corpus
    from makelm.data.download.hub_model import locate_tokenizer

    prefix = Path(arguments.output)
    if arguments.output.endswith(os.sep) or prefix.name in ("", ".."):
        raise UserError(f"--output needs a prefix for two files, such as {prefix / 'corpus'}.")
    files = [file for path in arguments.paths for file in list_corpus_files(path)]
    tokenizer = locate_tokenizer(arguments.tokenizer)
    settings, workers, cleaned = vars(arguments), arguments.workers, {}
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{prefix.name}.", dir=prefix.parent) as folder:
            if arguments.filters or arguments.minhash:
                files, cleaned["cleaning"] = clean_files(
                    files, settings, arguments.filters,
                    minhash=arguments.minhash, folder=Path(folder), workers=workers,
                )  # fmt: skip
                settings = settings | CLEANED_READING | {"max_documents": None, "max_words": None}
            counts = export_corpus(
                files, tokenizer, prefix, settings, workers=workers, memory_mb=arguments.memory
            )
    except OSError as error:
        raise UserError(f"{prefix}.bin was not written: {error}.") from None
    print(json.dumps(counts | cleaned))


def _filter(text: str) -> Filter:
    try:
        given = Filter.model_validate(yaml.safe_load(text) if text.startswith("{") else text)
    except yaml.YAMLError:
        raise argparse.ArgumentTypeError(f"{text} is not valid YAML") from None
    except ValidationError as error:
        first = error.errors()[0]
        said = (*first["loc"], first["msg"].removeprefix("Value error, "))
        raise argparse.ArgumentTypeError(": ".join(map(str, said))) from None
    if given.kind == "decontaminate":
        raise argparse.ArgumentTypeError("'decontaminate' needs the benchmarks of a study")
    return given


def _megabytes(text: str) -> int:
    try:
        return parse_megabytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
