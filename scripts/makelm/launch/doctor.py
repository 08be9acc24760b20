"""Checks that this machine can run a profile. Each check returns what it found, or raises."""

import functools
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from makelm.assets import assets_folder
from makelm.errors import UserError
from makelm.files import is_locked, locked
from makelm.launch import cards
from makelm.launch.errand import run_errand
from makelm.launch.image_store import BUILD_COMMAND
from makelm.launch.images import LOCK, this_machine
from makelm.launch.job_script import Task, setup_lines, task_lines
from makelm.launch.launch import make_workdir
from makelm.launch.pjm import scheduler as pjm
from makelm.launch.profile import Profile
from makelm.launch.site import Site, check_scheduler, find_cards, prepare_site
from makelm.study.resources import Resources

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
                    excludes = is_locked(path)
                problem = None if excludes and not is_locked(path) else "they exclude nobody"
        except OSError as error:
            problem = error.strerror
        if problem:
            raise UserError(f"locks fail in {self._workdir} ({problem}). Choose another workdir.")
        return f"flock works in {self._workdir}"

    def scheduler(self) -> str:
        check_scheduler(self._profile, self._asked)
        if self._profile.scheduler == "pjm":
            pjm.check_reachable()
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
        cure = "Install it, or load its module under `setup`."
        lines = [
            *setup_lines(self._profile.settings.setup),
            f"command -v $0 >/dev/null || {{ echo $0 'is not on PATH. {cure}' >&2; exit 1; }}",
            f"$0 {probe}",
        ]
        return self._bash(lines, container.runtime).splitlines()[-1]

    def image(self) -> str:
        place = self._site.compute
        if place.image is None:
            return "none"
        found = f"{place.image.digest[:19]}, for {place.image.machine or 'an unknown machine'}"
        if place.image.machine != this_machine() or place.image != self._site.login.image:
            return f"{found}; not run here"
        task = Task("makelm.launch.image_contents", [], Resources())
        printed = self._run_here(task)
        if not printed.endswith((assets_folder() / LOCK).read_text()):
            raise UserError(f"{found}, holds other packages than {LOCK}. Run {BUILD_COMMAND}.")
        return f"{found}; it starts, and holds the locked packages"

    def devices(self) -> str:
        if not any(resources.gpus for _, resources in self._asked):
            return "the profile asks for no GPU"
        if self._profile.scheduler != "local":
            return "the scheduler hands out the GPUs; --submit tries them"
        groups = find_cards(self._profile, self._asked)
        return "GPUs " + " and ".join(",".join(group) for group in groups)

    def all_reduce(self) -> str:
        """Two ranks with the resources of pretraining; on a cluster, one on each of two nodes."""
        given, scheduler = self._profile.resources_named("pretrain"), self._profile.scheduler
        if scheduler == "other":
            raise UserError("only Slurm and PJM can be tried.")
        make_workdir(self._workdir / "cache")
        folder = Path(tempfile.mkdtemp(dir=self._workdir / "cache", prefix="doctor-"))
        groups = find_cards(self._profile, self._asked)
        ranks = min(2, sum(map(len, groups))) if groups and given.gpus else 2
        arguments = [str(folder), str(ranks), *["--gpus"] * bool(given.gpus)]
        if scheduler == "local":
            start = cards.command_prefix(groups, ranks) if given.gpus else []
            task = Task("makelm.launch.ranks", arguments, given)
            return self._run_here(task, start).splitlines()[-1]
        small = {"nodes": 2, "ranks_per_node": 1, "gpus": min(1, given.gpus), "time": _CHECK_TIME}
        task = Task("makelm.launch.ranks", arguments, given.model_copy(update=small))
        check_scheduler(self._profile, [("the all-reduce", task.resources)])
        output, lock = folder / "all-reduce.log", folder / "lock"
        lines = task_lines(self._site, self._site.compute, scheduler, self._workdir, task, output)
        # Some file systems keep locks within one node, where they would guard nothing.
        lines += [
            f"if flock --nonblock {shlex.quote(str(lock))} true 2>/dev/null; then",
            "    echo 'A lock held on the login node was free here: choose another workdir.'",
            "    code=1",
            "fi",
        ]
        with locked(lock):
            run_errand(self._profile, task.resources, lines, output)
        said = (line for line in output.read_text().splitlines() if line.startswith("all-reduce"))
        return next(said, f"the job succeeded; see {output}")

    @functools.cached_property
    def _site(self) -> Site:
        return prepare_site(self._profile, self._workdir)

    def _run_here(self, task: Task, start: list[str] | None = None) -> str:
        lines = task_lines(self._site, self._site.compute, "local", self._workdir, task, Path())
        return self._bash([*lines, 'exit "$code"'], start=start)

    @staticmethod
    def _bash(lines: list[str], name: str = "bash", start: list[str] | None = None) -> str:
        command = [*(start or ()), "bash", "--norc", "-c", "\n".join(lines), name]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise UserError(done.stderr.strip()[-1500:] or f"exit code {done.returncode}")
        return done.stdout
