"""Finds the entities in a sentence's tags, by the rules of CoNLL's `conlleval` and of seqeval."""

import re
from collections.abc import Iterable, Sequence

OUTSIDE = "O"
_TAG = re.compile(r"O|[BIESLUM](-\S.*)?")
# BILOU and BMES have other letters for IOBES' roles. seqeval's default mode misreads those.
_ROLES = {"L": "E", "U": "S", "M": "I"}


def is_entity_tag(tag: str) -> bool:
    return bool(_TAG.fullmatch(tag))


def entity_types(tags: Iterable[str]) -> set[str]:
    return {tag[2:] for tag in tags if tag != OUTSIDE}


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each one's type, first word and last word. An `I-` that continues nothing begins one."""
    found = set()
    opened: tuple[str, int] | None = None
    for index, tag in enumerate([*tags, OUTSIDE]):
        role, kind = _ROLES.get(tag[0], tag[0]), tag[2:]
        if opened and (role not in "IE" or kind != opened[0]):
            found.add((*opened, index - 1))
            opened = None
        if role != OUTSIDE:
            opened = opened or (kind, index)
            if role in "ES":
                found.add((*opened, index))
                opened = None
    return found
