"""Real Slurm, podman and Apptainer. Whatever is missing is a failure here, never a skip."""

import os
import shutil
from pathlib import Path

import pytest
from support import cluster_images
from support.slurm import running_slurm

PROGRAMS = ("slurmctld", "slurmd", "srun", "munged", "ip", "podman", "mmdebstrap", "apptainer")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.cluster)


@pytest.fixture(scope="session")
def runtimes():
    """Puts podman's and Apptainer's test settings into the environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cluster_images.runtime_environment().items():
            patch.setenv(name, value)
        missing = [name for name in PROGRAMS if not shutil.which(name)]
        if missing or os.geteuid() != 0:
            lacking = ", ".join(missing) or "root"
            pytest.fail(f"The cluster tests lack {lacking}: run tests/cluster/install.sh as root.")
        yield


@pytest.fixture(scope="session")
def base_archive(runtimes):
    return cluster_images.base_archive()


@pytest.fixture(scope="session")
def podman_image(runtimes):
    """The name of the real CPU image in podman."""
    return cluster_images.cpu_image()[0]


@pytest.fixture(scope="session")
def sif(runtimes):
    """The path of the real CPU image for Apptainer."""
    return cluster_images.cpu_image()[1]


@pytest.fixture(scope="session")
def slurm_cluster(runtimes):
    with running_slurm() as cluster:
        yield cluster


@pytest.fixture
def slurm(slurm_cluster):
    """The running cluster. Jobs that a test leaves behind are cancelled."""
    yield slurm_cluster
    slurm_cluster.cancel_jobs()
