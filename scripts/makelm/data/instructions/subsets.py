"""Picks examples by a hash of their names: the same ones for every model and on every machine."""

import hashlib
from collections.abc import Sequence


def draw(*names: object) -> int:
    """A random number that only these names decide."""
    digest = hashlib.sha256("\0".join(map(str, names)).encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8])


def pick(names: Sequence[str], count: int | None, *salt: object) -> list[int]:
    """The places of at most `count` names, in order. A larger count keeps a smaller one's picks."""
    places = range(len(names))
    if count is None or count >= len(names):
        return list(places)
    return sorted(sorted(places, key=lambda place: draw(*salt, names[place]))[:count])
