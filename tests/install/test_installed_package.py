"""Installed from a wheel or a git URL, makelm does its main job far from any checkout."""

import csv
import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
import yaml
from support.profiles import program
from support.studies import ROOT

pytestmark = pytest.mark.install


def run(*command, cwd=None, expect=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stderr if expect else done.stdout


def source_repository(folder):
    """The working tree as a commit, so that edits are tested before they are committed."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listed.split("\0")):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init",), ("add", "."), (*author, "commit", "-m", "Test")):
        run("git", *arguments, cwd=folder)
    return folder


def install(requirement, folder):
    """Into a new environment, which borrows this one's dependencies but not its makelm."""
    venv.create(folder)
    python = folder / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-deps", requirement)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-P", "-c", "import makelm; print(makelm.__file__)").startswith(str(folder))
    return folder / "bin" / "makelm"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_init_and_run(way, tmp_path, monkeypatch):
    source = source_repository(tmp_path / "source")
    requirement = f"git+{source.as_uri()}"
    if way == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("makelm-*.whl")
    makelm = install(requirement, tmp_path / "environment")
    shutil.rmtree(source)
    (study := tmp_path / "my study").mkdir()

    run(makelm, "init", "--recipes", cwd=study)
    run(makelm, "plan", cwd=study)
    run(makelm, "plan", "recipes/laptop.yaml", "--profile", "fugaku", cwd=study)
    config = yaml.safe_load((study / "config.yaml").read_text())
    one_run = {"steps": 10, "matrix": {}, "seeds": [0]}
    short = {
        "datasets": config["datasets"],
        "pretrain": {"gpt": config["pretrain"]["gpt"] | one_run},
        "finetune": {"glue": config["finetune"]["glue"] | {"epochs": 1}},
    }
    (study / "config.yaml").write_text(yaml.safe_dump(short))
    printed = run(makelm, "run", cwd=study)

    assert "SST-2" in printed
    with (study / "results" / "runs.csv").open(newline="") as file:
        rows = {(row["entry"], row["metric"], row["status"]) for row in csv.DictReader(file)}
    assert rows == {("gpt", "loss", "ok"), ("glue", "accuracy", "ok")}
    assert "SST-2" in (study / "results" / "report.html").read_text()

    # This builder lists what it was given, in place of the image.
    (tools := tmp_path / "tools").mkdir()
    program(tools / "apptainer", 'ls > "${@: -2:1}"')
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    build = (makelm, "containers", "--builder", "apptainer", "--profile", "slurm")
    assert "makelm init --profiles" in run(*build, cwd=study, expect=2)
    run(makelm, "init", "--profiles", cwd=study)
    run(*build, cwd=study)
    given = (study / "containers" / "makelm-cuda.sif").read_text().split()
    assert {"install.sh", "makelm.def", "runtime.txt"} <= set(given)
