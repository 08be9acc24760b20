"""Apptainer alone builds the definition. A lock of one tiny wheel keeps this short."""

import shlex
import shutil
import subprocess

import pytest
from support.cluster_images import FAST_SQUASH
from support.studies import ROOT
from support.wheels import write_torch

from makelm.errors import UserError
from makelm.launch.containers.images import Recipe, build_sif

INFINIBAND = 'import ctypes; print(ctypes.CDLL("libibverbs.so.1").ibv_get_device_list.__name__)'
# What Triton does before its first kernel.
EXTENSION = """
cd "$(mktemp -d)"
cat > built.c <<END
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "built"};
PyMODINIT_FUNC PyInit_built(void) { return PyModule_Create(&module); }
END
headers="$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
gcc -shared -fPIC -I"$headers" -o built.so built.c
python -c 'import built, nvidia.nccl; print(built.__name__, nvidia.nccl.cuda)'
rm -r "$PWD"
"""


@pytest.fixture
def build(base_archive, tmp_path, monkeypatch):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs/runtime.txt").write_text("torch==2.13.0\n")
    ignore = shutil.ignore_patterns("*.sif")
    shutil.copytree(ROOT / "containers", tmp_path / "containers", ignore=ignore)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PIP_INDEX_URL", "file:///no-index")
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
    # The tests' Apptainer has no capabilities, and apt needs these.
    monkeypatch.setenv("APPTAINER_ADD_CAPS", "CHOWN,DAC_OVERRIDE,FOWNER,FSETID,SETGID,SETUID")

    def build(variant, torches, torch="default"):
        for version, cuda in torches.items():
            write_torch(tmp_path, version, cuda)
        recipe = Recipe(variant, base_image=str(base_archive), assets=tmp_path, torch=torch)
        sif = tmp_path / "containers" / "built.sif"
        build_sif(recipe, "apptainer", sif, shlex.split(FAST_SQUASH))
        return sif

    return build


def inside(sif, script):
    return subprocess.check_output(["apptainer", "exec", sif, "sh", "-ec", script], text=True)


@pytest.mark.parametrize(
    ("variant", "torch", "cuda"),
    [("cpu", "default", "None"), ("cuda", "default", "13.0"), ("cuda", "cu126", "12.6")],
)
def test_each_variant_takes_its_own_torch_and_keeps_no_inputs(build, variant, torch, cuda):
    cuda_12 = {"2.13.0+cu126": "12.6"} if torch == "cu126" else {}
    sif = build(variant, {"2.13.0": "13.0", "2.13.0+cpu": None, **cuda_12}, torch)
    code = "import glob, torch; print(torch.version.cuda, glob.glob('/run/[ws]*/*'))"
    assert inside(sif, f'python -c "{code}"') == f"{cuda} []\n"
    assert inside(sif, f"python -c '{INFINIBAND}'") == "ibv_get_device_list\n"
    if variant == "cuda":
        assert inside(sif, EXTENSION) == f"built {cuda}\n"


@pytest.mark.parametrize(("variant", "torch"), [("cpu", "default"), ("cuda", "cu126")])
def test_no_other_build_is_taken_in_place_of_the_one_asked(build, tmp_path, capfd, variant, torch):
    with pytest.raises(UserError, match="failed"):
        build(variant, {"2.13.0": "13.0"}, torch)
    assert "Set PIP_EXTRA_INDEX_URL" in capfd.readouterr().err
    assert not list(tmp_path.glob("containers/*.sif*"))
