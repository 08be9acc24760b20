"""The error for bad input, and help with wording it."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class UserError(Exception):
    """Bad input. The message names the place and the cure, and is shown without a traceback."""


def suggest(given: object, valid: Iterable[object]) -> str:
    """A sentence that names the valid value nearest to `given`, or else lists them."""
    by_lower_case = {str(name).lower(): str(name) for name in valid}
    near = get_close_matches(str(given).lower(), by_lower_case, n=1, cutoff=0.6)
    if near:
        return f"Did you mean '{by_lower_case[near[0]]}'?"
    if not by_lower_case:
        return "There is none to choose from."
    return f"Choose from: {', '.join(sorted(by_lower_case.values())[:40])}."


def name_some(items: Sequence[object], most: int = 5) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
