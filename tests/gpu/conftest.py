"""`make test-gpu` runs these on simulated GPUs, and `pytest -m gpu tests/gpu` on real ones."""

import pytest
import torch
from support.ranks import Case

from makelm.selftest.runner import run_reference
from makelm.selftest.study import REFERENCE, checked_steps, store_of


@pytest.fixture(scope="session", autouse=True)
def _has_gpu():
    assert torch.cuda.is_available(), "no GPU: `make test-gpu` simulates one"


@pytest.fixture(scope="session")
def simcuda():
    return pytest.importorskip("simcuda", reason="it sets or reads the simulation's own state")


@pytest.fixture(scope="session")
def on_cpu(tmp_path_factory):
    """The self-test's steps, done on the CPU, by entry and kind."""
    folder = tmp_path_factory.mktemp("cpu")
    run_reference(folder)
    workdir = store_of(folder, REFERENCE.name).workdir
    return {(step.entry, step.kind.name): Case(workdir, step) for step in checked_steps(folder)}
