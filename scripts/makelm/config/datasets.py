"""Where data comes from, how its text is cut into documents, and tokenizers trained on it."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, ValidationError, field_validator, model_validator

from makelm.config.amounts import Count
from makelm.config.settings import InvalidSetting, Keying, OneOrMore, Settings
from makelm.errors import suggest
from makelm.registry import plugin_reference

SOURCES = ("path", "hf", "url", "megatron", "builtin")
PUBLISHED_FILTERS = {
    "gopher_quality": "GopherQualityFilter",
    "gopher_repetition": "GopherRepetitionFilter",
    "c4": "C4QualityFilter",
    "fineweb": "FineWebQualityFilter",
}
"""Their classes in datatrove."""
NOMINAL_TOKEN_BYTES = 4.5
"""What `max_tokens` counts as a token, so that all tokenizers share one download."""
_LENGTH_LIMITS = ("min_words", "max_words", "min_characters", "max_characters")
_MIN_BPE_SIZE = 260


class Decontamination(Settings):
    """The options of that filter, which mean what they do in a contamination check."""

    entries: Annotated[OneOrMore[str] | None, Field(min_length=1)] = None
    n: PositiveInt = 13
    min_words: PositiveInt = 5


class Filter(Settings):
    shorthand: ClassVar[str] = "kind"

    kind: str
    """`gopher_quality`, `gopher_repetition`, `c4`, `fineweb`, `length`, `decontaminate`, or
    `file.py:function`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The arguments of datatrove's class or of your function. `length` takes `min_words`,
    `max_words`, `min_characters` and `max_characters`, and `decontaminate` takes `entries`, `n`
    and `min_words`."""

    @property
    def plugin(self) -> tuple[str, str] | None:
        return plugin_reference(self.kind)

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        known = (*PUBLISHED_FILTERS, "length", "decontaminate")
        if self.kind not in known and not self.plugin:
            hint = suggest(self.kind, known)
            raise ValueError(f"'{self.kind}' is no filter, and no file.py:function. {hint}")
        if self.kind == "decontaminate":
            try:
                Decontamination.model_validate(self.options)
            except ValidationError as error:
                first = error.errors()[0]
                message = f"{first['loc'][0]}: {first['msg']}. It takes entries, n and min_words"
                raise InvalidSetting("options", message) from None
        if self.kind == "length" and not self.options:
            raise ValueError(f"'length' needs 'options': any of {', '.join(_LENGTH_LIMITS)}")
        for name, limit in self.options.items() if self.kind == "length" else ():
            if name not in _LENGTH_LIMITS:
                hint = suggest(name, _LENGTH_LIMITS)
                raise InvalidSetting("options", f"'length' has no option '{name}'. {hint}")
            if type(limit) is not int or limit < 1:
                raise InvalidSetting("options", f"'{name}' takes a whole number above 0")
        return self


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
    files: PositiveInt | None = None
    """Use only the first so many files of an `hf` corpus. They are fetched side by side and kept,
    so that a larger number fetches only the rest."""
    max_tokens: Count | None = None
    """Use only so much of an `hf` corpus, such as `10B`, before any cleaning. A token is taken to
    be 4.5 bytes of text, whatever the tokenizer. Files are fetched and kept as for `files`."""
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
    filters: OneOrMore[Filter] = Field(default=[])
    """Each keeps, drops or rewrites a document, in this order. A name, or a group of settings."""
    deduplicate: bool | Literal["minhash"] = False
    """`true` keeps only the first of documents with exactly the same text, and `minhash` the
    first of near-copies. Both come after `filters`."""
    note: str | None = None
    """A sentence printed beneath every table that uses this dataset."""

    @field_validator("deduplicate", mode="wrap")
    @classmethod
    def _names_both_kinds(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError("use true, false or minhash") from None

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
            ("files", "hf"),
            ("max_tokens", "hf"),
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


class TrainedTokenizer(Settings):
    train: Literal["wordpiece", "bpe"]
    """WordPiece as in BERT, or byte-level BPE as in GPT-2."""
    vocab_size: int = Field(30522, ge=64)
    """The most tokens to learn, special ones included."""
    lowercase: bool | None = None
    """Lower-case the text. By default WordPiece does and BPE doesn't."""
    strip_accents: bool | None = None
    """For WordPiece: remove accents and other combining marks, which in Hindi, Thai and many other
    scripts are vowels. By default it does so if it lower-cases, as BERT does."""
    sample_megabytes: PositiveInt = 256
    """Learn from at most this much text, taken evenly from the whole corpus."""
    corpus: Annotated[OneOrMore[str] | None, Field(min_length=1), Keying.NEVER] = None
    """The datasets to learn from, so that arms on different corpora share one tokenizer. By
    default the entry's `corpus`."""

    @model_validator(mode="after")
    def _fits_bpe(self) -> Self:
        if self.train == "bpe" and self.vocab_size < _MIN_BPE_SIZE:
            message = f"BPE starts from 256 bytes and 4 special tokens. Use {_MIN_BPE_SIZE} or more"
            raise InvalidSetting("vocab_size", message)
        if self.train == "bpe" and self.strip_accents:
            raise InvalidSetting("strip_accents", "BPE keeps every byte. Remove this")
        return self
