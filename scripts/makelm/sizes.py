"""Large counts, of bytes or of anything else, as people read them."""


def format_bytes(count: float) -> str:
    return _scaled(count, (" B", " kB", " MB", " GB", " TB", " PB"))


def format_count(count: float) -> str:
    return _scaled(count, ("", "k", "M", "B", "T"))


def _scaled(count: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.3g}{units[-1]}"
