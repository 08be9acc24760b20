"""Builds a SIF in a job, where the compute nodes are another kind of machine than this one."""

import shlex
import shutil
import tempfile
from pathlib import Path

from makelm.launch.errand import run_errand
from makelm.launch.images import Recipe, sif_command
from makelm.launch.job_script import setup_lines
from makelm.launch.profile import Profile
from makelm.launch.site import check_scheduler
from makelm.study.resources import Resources

_BUILD_TIME = "1h"


def build_in_job(profile: Profile, recipe: Recipe, tool: str, sif: Path, args: list[str]) -> None:
    """The node needs only Bash and `tool`. The job's log stays beside the SIF if it fails."""
    given = profile.resources_named("default")
    resources = Resources(
        threads=given.threads, memory=given.memory, time=_BUILD_TIME, partition=given.partition,
        account=given.account,
    )  # fmt: skip
    check_scheduler(profile, [("the image's build", resources)])
    sif = sif.absolute()
    sif.parent.mkdir(parents=True, exist_ok=True)
    # Beside the SIF, since the node must see it.
    folder = Path(tempfile.mkdtemp(dir=sif.parent, prefix=".build-"))
    try:
        context, command = sif_command(recipe, tool, folder / "inputs", folder / sif.name, args)
        lines = [
            # Fugaku's shared file systems can't hold a build's root folder.
            "if [ -d /worktmp ]; then export TMPDIR=/worktmp; fi",
            *setup_lines(profile.settings.setup),
            f"cd {shlex.quote(str(context))} && {shlex.join(command)}",
            "code=$?",
        ]
        run_errand(profile, resources, lines, folder / "image.log")
    finally:
        shutil.rmtree(folder / "inputs", ignore_errors=True)
    (folder / sif.name).replace(sif)
    shutil.rmtree(folder)
