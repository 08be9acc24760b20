"""The error for bad input, and help with wording it."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches


class UserError(Exception):
    """Bad input. The message names the place and the hint, and is shown without a traceback."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error itself, and each that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def suggest(given: object, valid: Iterable[object]) -> str:
    """A sentence that names the valid value nearest to `given`, or else lists them.

    `given` itself is never among them: it has just been refused.
    """
    by_lower_case = {str(name).lower(): str(name) for name in valid if str(name) != str(given)}
    near = get_close_matches(str(given).lower(), by_lower_case, n=1, cutoff=0.6)
    if near:
        return f"Did you mean '{by_lower_case[near[0]]}'?"
    if not by_lower_case:
        return "There is none to choose from."
    return f"Choose from: {name_some(sorted(by_lower_case.values()), 40)}."


def name_some(items: Sequence[object], most: int = 5) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
