"""The doctor asks the profile's own Python whether torch can use the GPUs that a run would get."""

import os
import sys

import pytest
from support.profiles import copy_profile, program

from makelm.errors import UserError
from makelm.launch.doctor import Doctor
from makelm.launch.profile import read_profile

NVIDIA_SMI = """
[ "$1" = -L ] || { echo 470.82.01; exit; }
echo "GPU 0: Tesla V100 (UUID: GPU-aaaa)"; echo "GPU 1: Tesla V100 (UUID: GPU-bbbb)"
"""


@pytest.fixture
def devices(tmp_path, monkeypatch):
    program(tmp_path / "bin" / "nvidia-smi", NVIDIA_SMI)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def check(python):
        python = program(tmp_path / "python", python)
        profile = copy_profile("gpu", tmp_path / "profile", python=python, gpu_groups=[["1"]])
        return Doctor(read_profile(profile), tmp_path).devices()

    return check


def test_a_usable_gpu_is_named(devices):
    found = devices('echo "answer of $3 for GPU $CUDA_VISIBLE_DEVICES"')
    assert found.endswith("answer of makelm.training.gpu.availability for GPU 1")


def test_a_gpu_that_only_the_driver_lists_fails_with_the_fix(devices):
    with pytest.raises(UserError, match=r"finds no GPU.*(Install a CUDA build|Update the driver)"):
        devices(f'CUDA_VISIBLE_DEVICES= exec {sys.executable} "$@"')
