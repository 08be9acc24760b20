"""Which image `makelm containers` orders from its builder, and what the lock gives it."""

import grp
import os
import platform
import shutil
import tomllib

import pytest
from packaging.requirements import Requirement
from support.studies import ROOT

from makelm.cli.main import main
from makelm.launch.containers import images as fugaku

DOCKER = 'if [ $1 = build ]; then echo "$@" >> "$SEEN"; fi'
# Writes how it was called as its SIF, which is the last word but one.
APPTAINER = 'echo "$@" > "${@: -2:1}"'


@pytest.fixture
def program(tmp_path, monkeypatch):
    """In a project with the shipped profiles, puts a script on a PATH with no other builder."""
    shutil.copytree(ROOT / "profiles", tmp_path / "profiles")
    (folder := tmp_path / "bin").mkdir()
    for name in filter(shutil.which, ("bash", "cat", "cp", "id", "mktemp", "rm", "sg")):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)

    def program(name, script):
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)

    return program


def build(options):
    return main(["containers", *options.split()])


@pytest.mark.parametrize(
    ("host", "options", "images"),
    [
        ("x86_64", "", ["makelm-cpu amd64 cpu default"]),
        ("x86_64", "--torch cu126", ["makelm-cuda amd64 cuda cu126"]),
        ("x86_64", "--variant cuda --machine aarch64", ["makelm-cuda-aarch64 arm64 cuda default"]),
        (
            "x86_64",
            "--variant cpu --variant cuda --torch cu126",
            ["makelm-cpu amd64 cpu default", "makelm-cuda amd64 cuda cu126"],
        ),
        ("x86_64", "--profile profiles/fugaku", ["makelm-cpu-aarch64 arm64 cpu default"]),
        ("arm64", "--profile profiles/slurm", ["makelm-cuda-aarch64 arm64 cuda default"]),
        ("arm64", "--profile profiles/slurm --machine x86_64", ["makelm-cuda amd64 cuda default"]),
    ],
)
def test_an_engine_builds_for_any_machine(program, tmp_path, monkeypatch, host, options, images):
    monkeypatch.setattr(platform, "machine", lambda: host)
    program("docker", DOCKER)
    assert build(f"--no-sif {options}") == 0
    template = "--tag {} --platform=linux/{} --build-arg VARIANT={} --build-arg TORCH_BUILD={} "
    for image, seen in zip(images, (tmp_path / "seen").read_text().splitlines(), strict=True):
        assert template.format(*image.split()) in seen


@pytest.mark.parametrize(
    ("named", "options", "sif", "torch"),
    [
        ("makelm-cuda", "", "makelm-cuda", "default"),
        ("makelm-cuda", "--torch cu126", "makelm-cuda", "cu126"),
        ("lab-cu126", "", "lab-cu126", "cu126"),
        ("lab-cu126", "--torch default", "makelm-cuda-aarch64", "default"),
    ],
)
def test_grace_hopper_builds_the_image_that_its_profile_names(
    program, tmp_path, monkeypatch, named, options, sif, torch
):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    settings = tmp_path / "profiles/slurm/makelm.yaml"
    settings.write_text(settings.read_text().replace("makelm-cuda.sif", f"{named}.sif"))
    program("apptainer", APPTAINER)
    assert build(f"--profile profiles/slurm {options}") == 0
    (built,) = (tmp_path / "containers").iterdir()
    assert built.name == f"{sif}.sif"
    assert f"VARIANT=cuda --build-arg TORCH_BUILD={torch} " in built.read_text()


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("--torch 12.6", "Write --torch cu126"),
        ("--torch cpu", "--variant cpu for the CPU build"),
        ("--torch cu126 --variant cpu", "Drop --variant cpu"),
        ("--profile profiles/slurm", "--no-sif"),
    ],
)
def test_what_cannot_be_built_is_refused_with_a_hint(program, tmp_path, capsys, options, hint):
    program("docker", DOCKER)
    assert build(options) == 2
    assert hint in capsys.readouterr().err
    assert not (tmp_path / "seen").exists()


@pytest.mark.skipif(not shutil.which("sg"), reason="needs sg, as Linux has it")
def test_on_fugaku_fakeroot_runs_in_its_group_and_on_a_copy(program, tmp_path, monkeypatch):
    # Root may take any group, so there the change shows.
    group = grp.getgrgid(1 if os.geteuid() == 0 else os.getgid())
    monkeypatch.setattr(fugaku, "GROUP", group.gr_name)
    monkeypatch.setattr(os, "getgroups", lambda: [group.gr_gid])
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    (local := tmp_path / "node's disk").mkdir()
    monkeypatch.setenv("TMPDIR", str(local))
    facts = 'id -g; echo "$TMPDIR"; echo "$PWD"; printf "%s\\n" "$@"; cat runtime.txt'
    program("singularity", f'{{ {facts}; }} > "${{@: -2:1}}"')
    assert build("--output data/a.sif") == 0

    gid, scratch, folder, *words = (tmp_path / "data/a.sif").read_text().splitlines()
    assert int(gid) == group.gr_gid
    assert scratch.startswith(f"{local}/")
    assert {"--fakeroot", "torch==2.13.0"} <= set(words)
    paths = [folder, *(word for word in words if word.startswith("/"))]
    assert [path.startswith(f"{scratch}/") for path in paths] == [True] * 4
    assert not os.path.exists(scratch)  # noqa: PTH110

    program("singularity", 'echo half > "${@: -2:1}"; exit 3')
    assert build("--output data/b.sif") == 2
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["a.sif"]


@pytest.mark.parametrize("lock", ["runtime", "dev", "bench"])
def test_a_lock_leaves_out_on_a_mac_what_the_package_does(lock):
    def left_out(lines):
        needs = map(Requirement, lines)
        mac = {"sys_platform": "darwin", "platform_system": "Darwin", "platform_machine": "arm64"}
        return {need.name for need in needs if need.marker and not need.marker.evaluate(mac)}

    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    locked = (ROOT / f"envs/{lock}.txt").read_text().splitlines()
    assert {"deepspeed"} <= left_out(declared) <= left_out(locked)
