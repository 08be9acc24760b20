import os
from unittest import mock

import pytest

from makelm.environment import limit_gpu_memory


@pytest.mark.parametrize(
    ("jobs", "given", "expected"),
    [
        (1, {}, None),
        (4, {}, "per_process_memory_fraction:0.2250"),
        (
            2,
            {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
            "per_process_memory_fraction:0.4500,expandable_segments:True",
        ),
    ],
)
def test_jobs_on_one_gpu_get_equal_shares_of_its_memory(jobs, given, expected):
    with mock.patch.dict(os.environ, given, clear=True):
        limit_gpu_memory(jobs)
        assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == expected
