"""A study whose every step runs through real podman."""

import subprocess
import time

import pytest
from support.own_models import use_own_bert
from support.profiles import copy_profile, holdable_study, losses

from makelm.launch.containers.runtime import Container, wrap
from makelm.launch.containers.store import prepare


def test_a_study_runs_in_the_image_and_equals_the_local_run(podman_image, tmp_path):
    container = {"runtime": "podman", "image": podman_image}
    resources = {"default": {"threads": 1}}
    profile = copy_profile("local", tmp_path / "profile", container=container, resources=resources)
    project, local = holdable_study(tmp_path / "a study"), holdable_study(tmp_path / "local")
    for one in (project, local):  # Its file and the package that it imports must be bound.
        use_own_bert(one)
    project.makelm("run", "--profile", profile)
    local.run()

    digest = prepare(Container(**container), tmp_path).digest
    assert [digest in manifest.values() for manifest in project.manifests().values()] == [True] * 4
    assert losses(local)
    assert losses(project) == pytest.approx(losses(local), abs=1e-4)


def test_a_container_ends_with_its_killed_client(podman_image, tmp_path):
    container = Container(runtime="podman", image=podman_image)
    command = ["flock", "lock", "sh", "-c", "echo started; sleep 600"]
    argv = wrap(container, prepare(container, tmp_path), command, folder=tmp_path, home=tmp_path)
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"started\n"
        time.sleep(1)
        assert subprocess.run(["flock", "--nonblock", tmp_path / "lock", "true"]).returncode == 1
        client.kill()
    subprocess.run(["flock", "--wait", "120", tmp_path / "lock", "true"], check=True)
