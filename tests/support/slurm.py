"""A real Slurm with two nodes and two fake GPUs each, in a network namespace of its own."""

import os
import stat
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/ctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=10
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=8000 Gres=gpu:v100-32:2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002
PartitionName=main Nodes=ALL Default=YES MaxTime=60 State=UP
"""


class Slurm:
    """Commands reach the cluster only through `run` and `popen`, which enter its namespace."""

    partition = "main"

    def __init__(self, folder):
        self.folder, self.namespace = folder, folder.name

    def _inside(self, command, env):
        env = dict(os.environ if env is None else env)
        env |= {"SLURM_CONF": str(self.folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        return ["nsenter", f"--net=/run/netns/{self.namespace}", *map(str, command)], env

    def run(self, command, env=None, **options):
        command, env = self._inside(command, env)
        defaults = {"capture_output": True, "text": True, "timeout": 900}
        return subprocess.run(command, env=env, **defaults | options)

    def popen(self, command, env=None, **options):
        command, env = self._inside(command, env)
        return subprocess.Popen(command, env=env, **options)

    def live_jobs(self):
        return self.run(["squeue", "--noheader", "--format=%i"], check=True).stdout.split()

    def cancel_jobs(self):
        if jobs := self.live_jobs():
            self.run(["scancel", *jobs])
            self.wait_until(lambda: not self.live_jobs(), "the jobs to end")

    def wait_until(self, condition, what, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                logs = (f"{p.name}:\n{p.read_text()[-1500:]}" for p in self.folder.glob("*.log"))
                raise TimeoutError("\n".join([f"Waited in vain for {what}.", *logs]))
            time.sleep(0.2)


def _write_files(folder):
    folder.chmod(0o755)
    for name in ("state", "n1", "n2"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu Type=v100-32 File={folder}/gpu[0-1]\n")
    for name in ("gpu0", "gpu1"):
        os.mknod(folder / name, stat.S_IFCHR | 0o666, os.makedev(1, 3))
    subprocess.run(["mungekey", "--create", f"--keyfile={folder}/munge.key"], check=True)


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(30)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()


@contextmanager
def running_slurm():
    with ExitStack() as cleanup:
        # Not under pytest's folder: a socket's path must be short, and munge wants it public.
        scratch = tempfile.TemporaryDirectory(prefix="makelm-slurm-", dir="/tmp")
        folder = Path(cleanup.enter_context(scratch))
        slurm = Slurm(folder)
        _write_files(folder)

        subprocess.run(["ip", "netns", "add", slurm.namespace], check=True)
        cleanup.callback(subprocess.run, ["ip", "netns", "del", slurm.namespace], check=True)
        slurm.run(["ip", "link", "set", "lo", "up"], check=True)
        # With 127.0.0.1 as the only address, Slurm can't resolve localhost.
        slurm.run(["ip", "addr", "add", "127.0.0.2/8", "dev", "lo"], check=True)

        def start(name, *command):
            with (folder / f"{name}-output.log").open("w") as log:
                daemon = slurm.popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            cleanup.callback(_stop, daemon)

        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        start("munge", "munged", "--foreground", "--force", *options)
        slurm.wait_until((folder / "munge.socket").exists, "munge")
        start("ctld", "slurmctld", "-D")
        start("n1", "slurmd", "-D", "-N", "n1")
        start("n2", "slurmd", "-D", "-N", "n2")
        states = ["sinfo", "--noheader", "--Node", "--format=%t"]
        slurm.wait_until(lambda: slurm.run(states).stdout.split() == ["idle"] * 2, "idle nodes")
        cleanup.callback(slurm.cancel_jobs)
        yield slurm
