"""`make install TORCH=...`, with the real make and pip, on a lock of one tiny wheel."""

import os
import shutil
import subprocess
import sys

import pytest
from support.studies import ROOT
from support.wheels import write_torch, write_wheel

pytestmark = pytest.mark.install

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import os, shutil
def build_editable(folder, *_, **__):
    return os.path.basename(shutil.copy("makelm-1-py3-none-any.whl", folder))
"""


@pytest.fixture
def make(tmp_path):
    (tmp_path / "envs").mkdir()
    for name in ("Makefile", "envs/choose_torch.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "envs/runtime.txt").write_text("torch==2.13.0\n")
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "backend.py").write_text(BACKEND)
    write_wheel(tmp_path, "makelm", "1")
    for index, version, cuda in [("pypi", "2.13.0", "13.0"), ("cu126", "2.13.0+cu126", "12.6")]:
        (tmp_path / index).mkdir()
        write_torch(tmp_path / index, version, cuda)

    def make(*words, indexes="pypi", code=0):
        env = {"PATH": os.environ["PATH"], "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": indexes}
        # Other tools read a variable of this name.
        env["TORCH"] = "2.4.0"
        command = ["make", f"PYTHON={sys.executable}", *words]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    return make


def installed(folder):
    """The CUDA versions of torch and of its NCCL, and the names of the CUDA libraries."""
    code = "import torch, nvidia.nccl; print(torch.version.cuda, nvidia.nccl.cuda)"
    versions = subprocess.check_output([folder / ".venv/bin/python", "-c", code], text=True)
    libraries = folder.glob(".venv/lib/*/site-packages/nvidia_*.dist-info")
    return [*versions.split(), *(path.name.partition("-")[0] for path in libraries)]


def test_the_build_changes_only_when_asked_and_takes_its_libraries_along(make, tmp_path):
    cuda_12, cuda_13 = ["12.6", "12.6", "nvidia_nccl_cu12"], ["13.0", "13.0", "nvidia_nccl_cu13"]
    make("install")
    assert installed(tmp_path) == cuda_13

    assert "Set PIP_EXTRA_INDEX_URL to the cu126" in make("install", "TORCH=cu126", code=2)
    assert "Write cu126, cpu or default" in make("install", "TORCH=12.6", code=2)
    assert "Installing" not in make("install")
    assert installed(tmp_path) == cuda_13

    make("install", "TORCH=cu126", indexes="pypi cu126")
    assert installed(tmp_path) == cuda_12
    assert "Installing" not in make("install") + make("install", "TORCH=cu126")

    (tmp_path / "envs/runtime.txt").touch()
    assert "Installing" in make("install")
    assert installed(tmp_path) == cuda_12

    make("install", "TORCH=default", indexes="pypi cu126")
    assert installed(tmp_path) == cuda_13


def test_a_first_install_takes_the_chosen_build_alone(make, tmp_path):
    make("install", "TORCH=cu126", indexes="cu126")
    assert installed(tmp_path) == ["12.6", "12.6", "nvidia_nccl_cu12"]
    assert "--torch=cu126" in make("--dry-run", "containers", "TORCH=cu126")
    # The image may be for other machines than this one.
    assert "--torch" not in make("--dry-run", "containers")
