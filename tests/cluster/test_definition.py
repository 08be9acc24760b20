"""Apptainer alone builds the definition. A lock of one tiny wheel keeps this to seconds."""

import shlex
import shutil
import subprocess
import zipfile

import pytest
from support.cluster_images import FAST_SQUASH
from support.studies import ROOT

from makelm.errors import UserError
from makelm.launch.images import Recipe, build_sif


@pytest.fixture
def build(base_archive, tmp_path, monkeypatch):
    (tmp_path / "envs").mkdir()
    (tmp_path / "envs/runtime.txt").write_text("torch==2.13.0\n")
    ignore = shutil.ignore_patterns("*.sif")
    shutil.copytree(ROOT / "containers", tmp_path / "containers", ignore=ignore)
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("PIP_INDEX_URL", "file:///no-index")
    monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)

    def build(variant, torches):
        for version, cuda in torches.items():
            with zipfile.ZipFile(tmp_path / f"torch-{version}-py3-none-any.whl", "w") as wheel:
                info = f"torch-{version}.dist-info"
                wheel.writestr("torch/__init__.py", "from . import version")
                wheel.writestr("torch/version.py", f"cuda = {cuda!r}")
                metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
                wheel.writestr(f"{info}/METADATA", metadata)
                wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
                wheel.writestr(f"{info}/RECORD", "")
        recipe = Recipe(variant, base_image=str(base_archive), assets=tmp_path)
        sif = tmp_path / "containers" / "built.sif"
        build_sif(recipe, "apptainer", sif, shlex.split(FAST_SQUASH))
        return sif

    return build


@pytest.mark.parametrize(("variant", "cuda"), [("cpu", "None"), ("cuda", "13.0")])
def test_each_variant_takes_its_own_torch_and_keeps_no_inputs(build, variant, cuda):
    sif = build(variant, {"2.13.0": "13.0", "2.13.0+cpu": None})
    code = "import glob, torch; print(torch.version.cuda, glob.glob('/run/[ws]*/*'))"
    printed = subprocess.check_output(["apptainer", "exec", sif, "python", "-c", code], text=True)
    assert printed == f"{cuda} []\n"


def test_the_cpu_image_refuses_the_cuda_build(build, tmp_path, capfd):
    with pytest.raises(UserError, match="failed"):
        build("cpu", {"2.13.0": "13.0"})
    assert "Set PIP_EXTRA_INDEX_URL" in capfd.readouterr().err
    assert not list(tmp_path.glob("containers/*.sif*"))
