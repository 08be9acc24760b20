"""Bounds the text that is handled at once: long texts are cut up, and short ones gathered."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_AFTER_WORD = re.compile(r"\S(?=[ \n])")


def batched(
    items: Iterable[Any], limit: int, size: Callable[[Any], int] = len
) -> Iterator[list[Any]]:
    """Lists that end as soon as their items' sizes, with some overhead for each, reach `limit`."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item) + 16
        if total >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def cut_passages(text: str, characters: int) -> Iterator[str]:
    """Parts of about `characters`, each cut between a word and the white space after it."""
    start = 0
    while len(text) - start > characters and (cut := _AFTER_WORD.search(text, start + characters)):
        yield text[start : cut.end()]
        start = cut.end()
    yield text[start:]
