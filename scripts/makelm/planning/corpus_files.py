"""Which files of a folder make up a corpus, and what their names say about how to read them."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from makelm.errors import UserError, name_some

log = logging.getLogger(__name__)

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS = {
    **dict.fromkeys((".txt", ".raw", ".text", ".md", ".tokens"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    ".parquet": "parquet",
}
_UNREADABLE = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z", ".rar"), "Unpack it first"),
    **dict.fromkeys(
        (".csv", ".tsv", ".xlsx", ".arrow", ".pdf", ".doc", ".docx"),
        "Convert it to plain text, JSONL or Parquet",
    ),
    **dict.fromkeys((".bin", ".idx"), "For Megatron data, give its prefix as 'megatron'"),
}
# Names that describe a corpus instead of being part of it.
_STRAY = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)([-_.].*)?\.md"
    r"|(readme|licen[cs]e|copying|notice|changelog|citation|(md5|sha\d+)sums?)(\.txt)?"
    r"|(readme|licen[cs]e)[-_.]\w{1,8}(\.txt)?"
    r"|makefile|dockerfile|authors|_success|_metadata|_common_metadata"
    r"|(dataset_infos?|dataset_dict|state|manifest)\.json|~\$.*|.*~",
    re.IGNORECASE,
)
_STRAY_FOLDERS = {"__MACOSX", "__pycache__"}


def corpus_format(path: Path) -> str:
    """`text`, `json`, `parquet`, or `detect` (text or JSON, by content), and `+gzip` or `+zstd`."""
    suffix, compression = _suffixes(path)
    name = _FORMATS.get(suffix, "detect")
    return f"{name}+{compression}" if compression else name


def list_corpus_files(root: Path) -> list[Path]:
    """`root` if it is a file, or else the corpus files at any depth under it, in name order."""
    if root.is_file():
        if hint := _UNREADABLE.get(_suffixes(root)[0]):
            raise UserError(f"{root} can't be read as a corpus. {hint}.")
        return [root]
    if not root.is_dir():
        raise UserError(f"{root} is no file or folder. Check the path.")
    files: list[Path] = []
    skipped: list[Path] = []
    for path in _walk(root, frozenset()):
        (files if _is_corpus_file(path) else skipped).append(path)
    names = name_some([path.relative_to(root) for path in skipped], 10)
    if not files:
        found = f", only {names}" if skipped else ""
        raise UserError(
            f"{root} holds no corpus file{found}. "
            f"A corpus file ends in {', '.join(_FORMATS)}, and may add .gz or .zst."
        )
    if skipped:
        log.info("%s: not read as part of the corpus: %s", root, names)
    for path in files:
        if not path.is_file():
            raise UserError(f"{path} is a broken link, or no ordinary file. Fix or remove it.")
    return files


def _suffixes(path: Path) -> tuple[str, str | None]:
    compression = _COMPRESSIONS.get(path.suffix.lower())
    return Path(path.stem if compression else path.name).suffix.lower(), compression


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in _STRAY_FOLDERS


def _is_corpus_file(path: Path) -> bool:
    if _is_hidden(path) or _STRAY.fullmatch(path.name):
        return False
    suffix = _suffixes(path)[0]
    # Tools that cut a corpus up leave names such as wiki_00, xaa and news.en-00001-of-00100.
    return suffix in _FORMATS or not suffix or bool(re.fullmatch(r"\.\d+|.*\d-of-\d+", suffix))


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Everything under `folder` but visible folders. Links are followed, though not in circles."""
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        children = sorted(folder.iterdir(), key=lambda path: os.fsencode(path.name))
    except OSError as error:
        raise UserError(f"{folder} can't be listed: {error.strerror}.") from None
    for path in children:
        if path.is_dir() and not _is_hidden(path):
            yield from _walk(path, ancestors | {real})
        else:
            yield path
