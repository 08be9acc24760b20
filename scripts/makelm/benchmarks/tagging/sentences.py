"""Reads tagged sentences from CoNLL columns, JSON, JSONL or Parquet."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from makelm.benchmarks.tagging.entities import entity_types, is_entity_tag
from makelm.data.labelled.columns import find_column
from makelm.data.labelled.prepared import SPLITS, Example, load_split, save_splits
from makelm.data.labelled.records import ids_of
from makelm.data.labelled.tables import DataTable, is_self_describing, read_table
from makelm.errors import UserError, name_some, suggest
from makelm.spelling import quoted
from makelm.store.context import StepContext
from makelm.text_encoding import check_text

_WORD_NAMES = ("tokens", "words")
_TAG_NAMES = ("ner_tags", "tags", "labels", "ner")
# In CoNLL-U, 3-4 spells two words as one, and 5.1 is a word that the sentence leaves out.
_NO_WORD = re.compile(r"\d+[-.]\d+")
_CONLL_U_COLUMNS = 10

Line = tuple[int, list[str]]
"""Its number in the file, and its cells."""


@dataclass(frozen=True)
class Reader:
    level: str = "entity"
    word_column: str | None = None
    tag_column: str | None = None
    labels: Sequence[str] | None = None
    encoding: str | None = None

    def read(self, path: Path) -> list[Example]:
        """Each sentence's `words` and `tags`, and its `id` if it has one."""
        if is_self_describing(path):
            return list(self._records(read_table(path, (), self.encoding)))
        return list(self._columns(path))

    def _records(self, table: DataTable) -> Iterator[Example]:
        word_at = _named_column(table, self.word_column, _WORD_NAMES, "word_column")
        tag_at = _named_column(table, self.tag_column, _TAG_NAMES, "tag_column")
        names = table.class_names.get((table.header or [])[tag_at])
        ids = ids_of(table) or [None] * len(table.rows)
        for (number, cells), id_ in zip(table.rows, ids, strict=True):
            place, words, tags = table.place(number), cells[word_at], cells[tag_at]
            if not (isinstance(words, list) and isinstance(tags, list) and words):
                example = '{"tokens": ["in", "Rome"], "tags": ["O", "B-LOC"]}'
                raise UserError(f"{place}: words and tags must be lists, as in {example}.")
            if len(words) != len(tags):
                counts = f"{len(words)} words and {len(tags)} tags"
                raise UserError(f"{place}: it has {counts}. Give each word one tag.")
            for word in (word for word in words if not isinstance(word, str)):
                raise UserError(f"{place}: the word {quoted(word)} is not text. Put it in quotes.")
            yield {"id": id_, "words": words, "tags": [self._tag(t, place, names) for t in tags]}

    def _columns(self, path: Path) -> Iterator[Example]:
        sentences = list(_sentences(path, self.encoding))
        widths = Counter(len(cells) for lines in sentences for _, cells in lines)
        if not widths:
            raise UserError(f"{path} has no rows. Check that it was saved or downloaded in full.")
        width = max(widths, key=lambda width: (widths[width], width))
        if width < 2:
            raise UserError(
                f"{path}, line {sentences[0][0][0]}: there is one column. Give each word a line "
                "with its tag, a tab or a space between them, and each sentence an empty line."
            )
        is_numbered = width > 2 and all(re.match(r"[01]\b", one[0][1][0]) for one in sentences)
        if is_numbered and width == _CONLL_U_COLUMNS and self.tag_column is None:
            hint = "Set 'tag_column' to 4 for universal parts of speech, or to your tags' column."
            raise UserError(f"{path} looks like CoNLL-U, whose last column has remarks. {hint}")
        word_at = _numbered_column(path, self.word_column, int(is_numbered), width, "word_column")
        tag_at = _numbered_column(path, self.tag_column, width - 1, width, "tag_column")
        for lines in sentences:
            words, tags = [], []
            for number, cells in lines:
                place = f"{path}, line {number}"
                if len(cells) != width:
                    problem = f"it has {len(cells)} columns where {width} are expected"
                    raise UserError(f"{place}: {problem}. Correct it, or remove the line.")
                if not (is_numbered and _NO_WORD.fullmatch(cells[0])):
                    words.append(cells[word_at])
                    tags.append(self._tag(cells[tag_at], place, None))
            yield {"words": words, "tags": tags}

    def _tag(self, cell: Any, place: str, own_names: Sequence[str] | None) -> str:
        """`own_names` are those that the file gives to its ids."""
        if type(cell) not in (str, int) or not (tag := str(cell).strip()):
            raise UserError(f"{place}: {quoted(cell)} is no tag. Give each word one.")
        names = own_names or self.labels or ()
        if re.fullmatch(r"[0-9]{1,9}", tag) and tag not in names and int(tag) < len(names):
            tag = names[int(tag)]
        if self.labels and tag not in self.labels:
            hint = suggest(tag, self.labels)
            raise UserError(f"{place}: the tag {quoted(tag)} is not among 'labels'. {hint}")
        if self.level == "entity" and not is_entity_tag(tag):
            hint = "Correct it, check 'tag_column', or for parts of speech set 'level: word'."
            if tag.isdecimal():
                hint = "If it is an id, list the tags in their order under 'labels'."
            raise UserError(f"{place}: {quoted(tag)} is no tag such as O, B-PER or I-PER. {hint}")
        return tag


def _sentences(path: Path, encoding: str | None) -> Iterator[list[Line]]:
    with check_text(path, encoding).open(newline=None) as text:
        lines = [line.rstrip("\n\t ") for line in text]
    has_tabs = 2 * sum("\t" in line for line in lines) > sum(map(bool, lines))

    def cells_of(line: str) -> list[str]:
        if has_tabs and "\t" in line:
            return [cell.strip(" ") for cell in line.split("\t")]
        return re.split(r"[ \t]+", line.lstrip(" \t"))  # A no-break space may be a word.

    def is_comment(line: str) -> bool:
        """A sentence may also begin with the word #."""
        return line.startswith("# ") and "\t" not in line and (has_tabs or " = " in line)

    def has_word(numbered: tuple[int, str]) -> bool:
        return bool(numbered[1]) and not numbered[1].startswith("-DOCSTART-")

    for is_sentence, group in groupby(enumerate(lines, 1), has_word):
        block = list(group)
        start = next((i for i, (_, line) in enumerate(block) if not is_comment(line)), None)
        if is_sentence and start is not None:
            yield [(number, cells_of(line)) for number, line in block[start:]]


def _named_column(table: DataTable, name: str | None, usual: Sequence[str], setting: str) -> int:
    position = find_column(table, [name] if name else usual)
    if position is None:
        hint = f"Set '{setting}' to one of: {', '.join(table.header or ())}."
        raise UserError(f"{table.path} has no column '{name or usual[0]}'. {hint}")
    return position


def _numbered_column(path: Path, written: str | None, usual: int, width: int, setting: str) -> int:
    if written is None:
        return usual
    if written not in map(str, range(1, width + 1)):
        hint = f"Set '{setting}' to a number from 1 to {width}."
        raise UserError(f"{path} has no column '{written}'. {hint}")
    return int(written) - 1


def prepare(context: StepContext) -> dict[str, Any]:
    reader = Reader(**context.settings)
    splits = {
        split: reader.read(context.paths[split]) for split in SPLITS if split in context.paths
    }
    tags = {split: {tag for one in each for tag in one["tags"]} for split, each in splits.items()}
    for split, found in tags.items():
        if reader.level == "entity" and not entity_types(found):
            raise UserError(f"{context.paths[split]} marks no entity. Check 'tag_column'.")
    labels = list(reader.labels or sorted(tags.get("train", ())))
    for split, found in tags.items() if "train" in tags else ():
        if unseen := sorted(found - tags["train"]):
            context.warn(f"The {split} file has tags that training lacks: {name_some(unseen)}.")
    scored = sorted({tag for split in tags if split != "train" for tag in tags[split]})
    facts = {"level": reader.level, "labels": labels, "scored_tags": scored}
    return save_splits(context.folder, splits, texts) | facts


def texts(example: Example) -> list[str]:
    return [" ".join(example["words"])]


def texts_of(folder: Path, split: str) -> list[list[str]]:
    return list(map(texts, load_split(folder, split)))
