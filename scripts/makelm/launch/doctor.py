"""Checks that this machine can run a profile. Each check returns what it found, or raises."""

import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from makelm.assets import assets_folder
from makelm.config.resources import Resources
from makelm.errors import UserError
from makelm.launch.containers.images import LOCK, this_machine
from makelm.launch.containers.store import BUILD_COMMAND
from makelm.launch.gpus import VISIBLE, command_prefix
from makelm.launch.job_script import Program, program_lines, setup_lines
from makelm.launch.launch import make_workdir
from makelm.launch.one_off_job import run_one_off_job
from makelm.launch.profile import Profile
from makelm.launch.ranks import check
from makelm.launch.schedulers import pjm
from makelm.launch.site import Site, check_scheduler, find_gpus, prepare_site
from makelm.locks import flocks, is_locked, locked
from makelm.locks.lease import holders
from makelm.spelling import ending

_MODEL_STAGES = ("pretrain", "finetune", "evaluate")
_CHECK_TIME = "10m"


class Doctor:
    def __init__(self, profile: Profile, workdir: Path) -> None:
        self._profile, self._workdir = profile, workdir
        keys = {*profile.settings.resources, *_MODEL_STAGES} - {"default", "download", "report"}
        self._asked = [(key, profile.resources_named(key)) for key in sorted(keys)]

    def checks(self, *, submit: bool) -> Iterator[tuple[str, Callable[[], str]]]:
        yield from {"locks": self.locks, "scheduler": self.scheduler}.items()
        yield from {"runtime": self.runtime, "image": self.image, "devices": self.devices}.items()
        if submit:
            yield "all-reduce", self.all_reduce

    def locks(self) -> str:
        make_workdir(self._workdir)
        try:
            with tempfile.TemporaryDirectory(dir=self._workdir, prefix=".doctor-") as scratch:
                with locked(path := Path(scratch, "lock")):
                    excludes, leased = is_locked(path), holders(path)
                problem = None if excludes and not is_locked(path) else "they exclude nobody"
        except OSError as error:
            problem = error.strerror
        if problem:
            raise UserError(f"locks fail in {self._workdir} ({problem}). Choose another workdir.")
        if all(flocks.spans_nodes(holder.flock_scope) for holder in leased):
            return f"flock works in {self._workdir}; leases guard the jobs that it doesn't reach"
        return f"leases work in {self._workdir}, where flock can't be relied on across nodes"

    def scheduler(self) -> str:
        check_scheduler(self._profile, self._asked)
        if self._profile.scheduler == "pjm":
            pjm.user_has_jobs()  # Raises if pjstat doesn't answer.
        return {
            "local": "none: jobs run on this machine",
            "slurm": "Slurm answers, and has nodes for the profile's resources",
            "pjm": "PJM answers; it checks the group and the limits only at submission",
            "other": "not checked: makelm knows Slurm and PJM",
        }[self._profile.scheduler]

    def runtime(self) -> str:
        container = self._profile.settings.container
        if container is None:
            return "none: steps run without a container"
        if self._profile.settings.login.image and self._profile.scheduler != "local":
            return f"{container.runtime}, on the compute nodes; --submit tries it"
        probe = "--version" if container.uses_sif else "info >/dev/null && $0 --version"
        hint = "Install it, or load its module under `setup`."
        lines = [
            *setup_lines(self._profile.settings.setup),
            f"command -v $0 >/dev/null || {{ echo $0 'is not on PATH. {hint}' >&2; exit 1; }}",
            f"$0 {probe}",
        ]
        return self._bash(lines, container.runtime).splitlines()[-1]

    def image(self) -> str:
        compute = self._site.compute
        if compute.image is None:
            return "none"
        found = f"{compute.image.digest[:19]}, for {compute.image.machine or 'an unknown machine'}"
        if compute.image.machine != this_machine() or compute.image != self._site.login.image:
            return f"{found}; not run here"
        program = Program("makelm.launch.containers.print_lock", [], Resources())
        printed = self._run_here(program)
        if not printed.endswith((assets_folder() / LOCK).read_text()):
            raise UserError(f"{found}, holds other packages than {LOCK}. Run {BUILD_COMMAND}.")
        return f"{found}; it starts, and holds the locked packages"

    def devices(self) -> str:
        if not any(resources.gpus for _, resources in self._asked):
            return "the profile asks for no GPU"
        if self._profile.scheduler != "local":
            return "the scheduler hands out the GPUs; --submit tries them"
        groups = find_gpus(self._profile, self._asked)
        # Asked without taking the GPUs, so that it doesn't wait for a running study.
        env = {VISIBLE: ",".join(gpu for group in groups for gpu in group)}
        if VISIBLE not in os.environ:
            env["CUDA_DEVICE_ORDER"] = os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        program = Program("makelm.training.gpu.availability", [], Resources(gpus=1), env=env)
        name = self._run_here(program).splitlines()[-1]
        return f"GPUs {' and '.join(','.join(group) for group in groups)}; torch can use the {name}"

    def all_reduce(self) -> str:
        """Two ranks with the resources of pretraining; on a cluster, one on each of two nodes."""
        given, scheduler = self._profile.resources_named("pretrain"), self._profile.scheduler
        if scheduler == "other":
            raise UserError("only Slurm and PJM can be tried.")
        make_workdir(self._workdir / "cache")
        folder = Path(tempfile.mkdtemp(dir=self._workdir / "cache", prefix="doctor-"))
        groups = find_gpus(self._profile, self._asked)
        ranks = min(2, sum(map(len, groups))) if groups and given.gpus else 2
        arguments = [str(folder), str(ranks), *["--gpus"] * bool(given.gpus)]
        if scheduler == "local":
            start = command_prefix(groups, ranks) if given.gpus else []
            program = Program(check.__name__, arguments, given)
            return self._run_here(program, start).splitlines()[-1]
        small = {"nodes": 2, "ranks_per_node": 1, "gpus": min(1, given.gpus), "time": _CHECK_TIME}
        program = Program(check.__name__, [*arguments, "--lock"], given.model_copy(update=small))
        check_scheduler(self._profile, [("the all-reduce", program.resources)])
        output = folder / "all-reduce.log"
        lines = self._lines(program, scheduler, output)
        with locked(folder / check.LOCK):
            run_one_off_job(self._profile, program.resources, lines, output)
        if any(folder.glob(f"{check.MISSED}*")) or not any(folder.glob(f"{check.SEEN}*")):
            raise UserError(
                f"a compute node did not see the lock held here in {folder}, so a step could run "
                "twice at once. Choose a workdir whose changes every node sees while jobs run."
            )
        said = (line for line in output.read_text().splitlines() if line.startswith("all-reduce"))
        return next(said, f"the job succeeded; see {output}")

    @functools.cached_property
    def _site(self) -> Site:
        return prepare_site(self._profile, self._workdir)

    def _run_here(self, program: Program, start: list[str] | None = None) -> str:
        return self._bash([*self._lines(program, "local", Path()), 'exit "$code"'], start=start)

    def _lines(self, program: Program, scheduler: str, log: Path) -> list[str]:
        return program_lines(self._site, self._site.compute, scheduler, self._workdir, program, log)

    @staticmethod
    def _bash(lines: list[str], name: str = "bash", start: list[str] | None = None) -> str:
        command = [*(start or ()), "bash", "--norc", "-c", "\n".join(lines), name]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise UserError(ending(done.stderr, 1500) or f"exit code {done.returncode}")
        return done.stdout
