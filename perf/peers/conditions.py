"""The conditions under which a peer runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from makelm.environment import keep_freed_memory

TUNED = "given makelm's allocator and matmul settings"


@contextmanager
def conditions(*, tuned: bool) -> Iterator[None]:
    """`tuned` adds the two settings of makelm's that any torch program could copy."""
    # Or `Trainer` would spend seconds importing it, only because makelm has installed it.
    sys.modules["deepspeed"] = None  # type: ignore[assignment]
    if not tuned:
        yield
        return
    from makelm.models.matmuls import fast_matmuls

    keep_freed_memory()
    with fast_matmuls():
        yield
