import hashlib
from types import SimpleNamespace

import numpy as np
import pytest

from makelm.data.tokenizers.loading import TokenizerFiles
from makelm.objectives.mlm.steps import MaskedRows

TOKENIZER = TokenizerFiles(None, 50, 0, 1, 2, 3, None, None, 4, frozenset(range(5)))


@pytest.mark.parametrize(
    ("probability", "most", "expected"),
    [(0.15, None, "81e7b64be3ab"), (0.4, 7, "2d8426a02c19"), (0.9, None, "f83aabffdfc2")],
)
def test_masks_stay_as_stored_runs_had_them(probability, most, expected):
    """Some rows have fewer ordinary tokens than are to be scored, and one has none."""
    tokens = np.random.default_rng(0).integers(50, size=30 * 8)
    tokens[30:60], tokens[60:87] = 3, 3
    stream = SimpleNamespace(num_tokens=len(tokens), read=lambda start, n: tokens[start:][:n])
    rows = MaskedRows(stream, TOKENIZER, 32, probability, most, (1, 7))
    batch = rows.collate([0, 1, 2, 5, 5, 7], [3, 4, 5, 6, 7, 2**40])
    values = [batch.num_targets, *(one.tolist() for _, one in sorted(batch.tensors.items()))]
    assert hashlib.sha256(repr(values).encode()).hexdigest()[:12] == expected
