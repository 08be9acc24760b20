"""The `datasets` section: where data comes from, and how its text is cut into documents."""

import re
from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from makelm.study.settings import InvalidSetting, Settings

SOURCES = ("path", "hf", "url", "megatron", "builtin")


class Dataset(Settings):
    path: str | None = None
    """A file or folder. Relative paths start at the study file's folder."""
    hf: str | None = None
    """A Hugging Face dataset, as `namespace/name`."""
    subset: str | None = None
    """The subset (configuration) of an `hf` dataset."""
    revision: str | None = None
    """The branch, tag or commit of an `hf` dataset. It is resolved once, and pinned."""
    split: str = "train"
    """The split of an `hf` corpus."""
    url: str | None = None
    """A file or an archive (zip, tar) to download. Needs `sha256`."""
    sha256: str | None = None
    """The checksum of the file at `url`."""
    megatron: str | None = None
    """The prefix of a Megatron `.bin`/`.idx` pair, which is used in place."""
    builtin: Literal["python-docs"] | None = None
    """Text that every machine has: Python's language reference and library docstrings."""
    documents: Literal["blank_lines", "lines", "files", "sentences"] = "blank_lines"
    """What makes a document in plain text. In JSONL and Parquet each row is one, except that
    `sentences` splits rows too."""
    text_column: str = "text"
    """The field that holds the text in JSONL, Parquet and `hf` corpora."""
    encoding: str | None = None
    """The encoding of text files, such as `cp1252`. By default UTF-8, or what a BOM says."""
    max_documents: PositiveInt | None = None
    """Use only the first so many documents. An `hf` corpus is streamed no further."""
    max_words: PositiveInt | None = None
    """Drop, and count, documents of more words than this."""
    deduplicate: bool = False
    """Keep only the first of documents with exactly the same text."""
    note: str | None = None
    """A sentence printed beneath every table that uses this dataset."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        given = [name for name in SOURCES if getattr(self, name) is not None]
        if len(given) != 1:
            found = f"has {' and '.join(given)}" if given else "has none"
            raise ValueError(f"a dataset needs one of {', '.join(SOURCES)}, and this {found}")
        for name, source in (
            ("subset", "hf"),
            ("revision", "hf"),
            ("split", "hf"),
            ("sha256", "url"),
        ):
            if name in self.model_fields_set and source not in given:
                raise InvalidSetting(name, f"'{name}' goes only with '{source}'. Remove it")
        if self.hf is not None and not re.fullmatch(r"[\w.-]+/[\w.-]+", self.hf):
            raise InvalidSetting("hf", "name the namespace too, as in nyu-mll/glue")
        if self.url is not None:
            if not self.url.startswith(("http://", "https://")):
                raise InvalidSetting("url", "a URL starts with https://. For a file, use 'path'")
            if not re.fullmatch(r"[0-9a-fA-F]{64}", self.sha256 or ""):
                raise InvalidSetting("url", "add 'sha256': the 64 digits that sha256sum prints")
        return self

    def reading(self) -> dict[str, Any]:
        """The settings that decide which documents the files yield."""
        names = {"documents", "text_column", "encoding", "max_documents", "max_words"}
        return self.model_dump(include=names, exclude_none=True)
