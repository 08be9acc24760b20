"""How tables spell seeds and numbers."""

from collections.abc import Iterable, Sequence

from makelm.units import counted

_LARGEST_PLAIN = 1e6


def seed_title(name: str) -> str:
    kind = "pretraining seed" if "pretrain" in name else "fine-tuning seed"
    return f"starting model's {kind}" if name.startswith("start_") else kind


def format_number(value: float, digits: int, *, signed: bool = False, nonzero: bool = False) -> str:
    """With `nonzero`, a value that would round to zero keeps one significant digit."""
    sign = "+" if signed and value else ""
    if abs(value) >= _LARGEST_PLAIN:
        return f"{value:{sign}.2e}"
    if nonzero and value and not round(value, digits):
        return f"{value:{sign}.0e}"
    return f"{value:{sign}z.{digits}f}"


def format_p(value: float | None) -> str:
    if value is None:
        return "n/a"
    # Three decimals would show 0.0496 as 0.050, on the other side of the usual line.
    return "<0.001" if value < 0.001 else f"{value:.{4 if 0.0495 <= value < 0.0505 else 3}f}"


def first_few(items: Sequence[str], limit: int = 8) -> str:
    more = f"; and {len(items) - limit} more" if len(items) > limit else ""
    return "; ".join(items[:limit]) + more


def listed(names: Iterable[str], limit: int, noun: str = "other") -> str:
    """As in a sentence, with each name once: `a, b and 2 others`."""
    *firsts, last = shown = list(dict.fromkeys(names)) or [""]
    if len(shown) > limit + 1:
        firsts, last = shown[:limit], counted(len(shown) - limit, noun)
    return f"{', '.join(firsts)} and {last}" if firsts else last


def format_span(numbers: Iterable[int]) -> str:
    return " to ".join(f"{number:,}" for number in sorted({min(numbers), max(numbers)}))
