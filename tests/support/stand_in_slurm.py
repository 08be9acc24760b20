"""Stand-ins for Slurm's commands, for what a real Slurm without a database can't be made to do.

They run job scripts on this machine. tests/cluster runs the real one.
"""

import os
import signal
from contextlib import suppress

import pytest
from support.profiles import program

SCRIPTS = {
    # The hook stands for a site's limits and submit filter. It sees the options, and $live.
    "sbatch": """
        exec 9> lock; flock 9
        live=$(cat jobs/*.state 2>/dev/null | grep -c RUNNING)
        echo "$*" >> requests
        if [ -e sbatch-hook ]; then . ./sbatch-hook; fi
        id=$((100 + $(ls jobs | grep -c state)))
        cat "${!#}" > jobs/$id.sh; echo RUNNING > jobs/$id.state
        set -m
        (
            if SLURM_JOB_ID=$id bash jobs/$id.sh; then echo COMPLETED; else echo FAILED; fi > $id
            mv $id jobs/$id.state
        ) > /dev/null 2>&1 < /dev/null 9>&- &
        echo $! > jobs/$id.pid; echo $id
    """,
    "squeue": """
        if [ -e squeue-hook ]; then . ./squeue-hook; fi
        for id in $(ls jobs | sed -n 's/.state$//p'); do
            state=$(< jobs/$id.state)
            if [[ $* == *states=all* ]]; then [ -e forgetful ] || echo "$id|$state"
            elif [ $state = RUNNING ]; then echo $id; fi
        done
    """,
    "scancel": """
        for id in "$@"; do
            grep -qs RUNNING jobs/$id.state || continue
            kill -KILL -- -$(< jobs/$id.pid); echo CANCELLED > jobs/$id.state
        done
    """,
    "sinfo": """
        if [[ $* == *%R* ]]; then cat nodes; else printf 'PARTITION\\nmain*\\n'; fi
    """,
    "scontrol": "echo 'MinJobAge = 300 sec'; echo 'MaxArraySize = 1001'",
    "sacct": "echo 'Slurm accounting storage is disabled' >&2; exit 1",
}


class StandInSlurm:
    """With the file `forgetful` in its folder, squeue knows nothing of jobs that have ended."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "jobs").mkdir(parents=True)
        (folder / "nodes").write_text("main|2-00:00:00|8|64|250000|gpu:v100-32:8\n")
        for name, script in SCRIPTS.items():
            program(folder / "bin" / name, f'cd "$(dirname "$0")/.."\n{script}')
        program(folder / "bin" / "srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')

    def hook(self, command, script):
        """Bash that runs in the site's folder before `command` does its work."""
        (self.folder / f"{command}-hook").write_text(script)

    def requests(self):
        """The options of every call of sbatch, refused or not."""
        return (self.folder / "requests").read_text().splitlines()

    def states(self):
        return [path.read_text().strip() for path in sorted(self.folder.glob("jobs/*.state"))]

    def close(self):
        for path in self.folder.glob("jobs/*.pid"):
            if "RUNNING" in path.with_suffix(".state").read_text():
                with suppress(ProcessLookupError):
                    os.killpg(int(path.read_text()), signal.SIGKILL)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A stand-in cluster whose commands are first on PATH."""
    cluster = StandInSlurm(tmp_path / "slurm-site")
    monkeypatch.setenv("PATH", f"{cluster.folder / 'bin'}:{os.environ['PATH']}")
    yield cluster
    cluster.close()
