"""Container settings, commands and images, as far as they can be checked without a runtime."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from pydantic import ValidationError

from makelm.errors import UserError
from makelm.launch.containers import images
from makelm.launch.containers.runtime import Container, Image, wrap
from makelm.launch.containers.store import prepare

ARM_SIF = b"#!/usr/bin/env run-singularity\n\0SIF_MAGIC\x0001\x0004\0"
IMAGE = Image("sha256:1", "sha256:1")
DOCKER = Container(runtime="docker", image="makelm-cpu")


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Makes a shell script the only container runtime on PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("bash", "env", "cp", "ls", "cat", "sleep"):
        (folder / name).symlink_to(f"/usr/bin/{name}" if name == "env" else f"/bin/{name}")
    monkeypatch.setenv("PATH", str(folder))

    def program(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return program


def mounts(container, **paths):
    argv = wrap(container, IMAGE, ["true"], **paths)
    options = [argv[index + 1] for index, word in enumerate(argv) if word == "--mount"]
    return [option.removeprefix("type=bind,") for option in options if "/opt/makelm" not in option]


@pytest.mark.parametrize(
    "settings",
    [
        {"runtime": "docker", "image": "containers/makelm-cpu.sif"},
        {"image": "--nv"},
        {"image": ""},
        *({"binds": bind} for bind in ("data", "/a:b", "/a:/b:/c", "/a:", "", "/usr", "/a:/opt")),
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValidationError):
        Container(**{"runtime": "apptainer", "image": "a.sif", **settings})


def test_each_folder_is_mounted_once_and_parents_first():
    container = DOCKER.model_copy(update={"binds": ["/host:/data:ro"]})
    found = mounts(
        container, folder=Path("/w"), home=Path("/w"), read_only=[Path("/w/text"), Path("/w")]
    )
    assert found == [
        "source=/host,destination=/data,readonly",
        "source=/w,destination=/w",
        "source=/w/text,destination=/w/text,readonly",
    ]


def test_docker_runs_as_the_user_and_gets_secrets_by_name(program, monkeypatch, tmp_path):
    program("docker", 'printf "%s\\n" "$@"')
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    argv = wrap(DOCKER, IMAGE, ["echo", "a b"], folder=tmp_path, home=tmp_path, gpus=True)
    words = subprocess.check_output(argv, text=True).splitlines()
    assert "hf_secret" not in " ".join(argv + words)
    assert {"--env=HF_TOKEN", "--gpus=all", f"--user={os.getuid()}:{os.getgid()}"} <= set(words)
    assert (words[0], words[-7], words[-2:]) == ("run", "sha256:1", ["echo", "a b"])


def test_a_rootless_engine_keeps_its_root_which_is_the_user(program, tmp_path):
    info = json.dumps({"SecurityOptions": ["name=rootless"]})
    details = json.dumps([{"Id": "sha256:1", "Architecture": "arm64"}])
    program("docker", f"if [ $1 = info ]; then echo '{info}'; else echo '{details}'; fi")
    image = prepare(DOCKER, tmp_path)
    assert image == Image("sha256:1", "sha256:1", "aarch64", rootless=True)
    argv = wrap(DOCKER, image, ["true"], folder=tmp_path, home=tmp_path)
    assert not any(word.startswith("--user") for word in argv)


@pytest.mark.parametrize("runtime", ["docker", "podman"])
@pytest.mark.parametrize("rootless", [False, True])
def test_only_rootless_docker_gets_shared_memory_as_a_mount(runtime, rootless):
    container, image = Container(runtime=runtime, image="a"), Image("1", "1", rootless=rootless)
    argv = wrap(container, image, ["true"], folder=Path("/w"), home=Path("/w"))
    mounted = any(word.endswith("destination=/dev/shm") for word in argv)
    assert mounted == (runtime == "docker" and rootless)
    assert ("--ipc=host" in argv) != mounted


@pytest.mark.parametrize("runtime", ["docker", "podman", "apptainer", "singularity"])
def test_without_the_runtime_nothing_runs_on_the_host(program, tmp_path, runtime):
    container = Container(runtime=runtime, image="makelm-cpu")
    program("step", f": > {tmp_path}/ran")
    argv = wrap(container, IMAGE, ["step"], folder=tmp_path, home=tmp_path)
    assert subprocess.run(argv).returncode == 127
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UserError, match=f"asks for {runtime}, which is not on PATH"):
        prepare(container, tmp_path / "cache")


def test_a_variable_name_cannot_carry_shell(tmp_path):
    with pytest.raises(UserError, match="not a variable name"):
        wrap(DOCKER, IMAGE, ["true"], folder=tmp_path, home=tmp_path, inherit=["A) x;;"])


@pytest.mark.parametrize(
    ("content", "message"), [(None, "makelm containers"), (b"", "is not a SIF")]
)
def test_a_missing_or_wrong_file_is_an_error(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.sif").write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepare(Container(runtime="apptainer", image="a.sif"), tmp_path, tmp_path)


def test_the_digest_is_cached_until_the_file_changes(tmp_path, monkeypatch):
    container = Container(runtime="apptainer", image=str(tmp_path / "a.sif"))
    for content in (ARM_SIF + b"1", ARM_SIF + b"22"):
        (tmp_path / "a.sif").write_bytes(content)
        image = prepare(container, tmp_path)
        assert image.digest == f"sha256:{hashlib.sha256(content).hexdigest()}"
    monkeypatch.delattr(hashlib, "file_digest")
    assert prepare(container, tmp_path) == image
    assert image.machine == "aarch64"


def test_a_reference_is_pulled_once_and_a_broken_pull_leaves_nothing(program, tmp_path):
    container = Container(runtime="singularity", image="registry.invalid/lab/makelm:1")
    (tmp_path / "remote").write_bytes(ARM_SIF)
    program("singularity", 'echo half > "$2"; echo "connection lost" >&2; exit 1')
    with pytest.raises(UserError, match="connection lost"):
        prepare(container, tmp_path / "cache")
    program("singularity", f'echo "$3" >> {tmp_path}/pulls; cp {tmp_path}/remote "$2"')
    assert prepare(container, tmp_path / "cache") == prepare(container, tmp_path / "cache")
    assert (tmp_path / "pulls").read_text() == "docker://registry.invalid/lab/makelm:1\n"


def test_a_docker_client_without_an_engine_is_no_builder(program):
    program("docker", "exit 1")
    with pytest.raises(UserError, match="no working docker"):
        images.find_builder()
    program("singularity", "")
    assert images.find_builder() == "singularity"


def test_an_index_password_reaches_the_build_only_as_a_secret(program, monkeypatch, tmp_path):
    program("docker", f'{{ echo "$@"; ls . wheels; cat ../secrets/pip; }} > {tmp_path}/seen')
    (tmp_path / "torch.whl").touch()
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "https://me:password@index.invalid")
    images.build_image(images.Recipe(machine="aarch64"), "docker", "tag")
    command, *seen = (tmp_path / "seen").read_text().splitlines()
    assert "--platform=linux/arm64" in command
    assert "password" not in command
    assert {"torch.whl", "export PIP_EXTRA_INDEX_URL=https://me:password@index.invalid"} < set(seen)


def test_apptainer_alone_builds_for_no_other_machine(tmp_path):
    other = next(machine for machine in images.PLATFORMS if machine != images.this_machine())
    with pytest.raises(UserError, match="only for this machine"):
        images.build_sif(images.Recipe(machine=other), "apptainer", tmp_path / "a.sif")
