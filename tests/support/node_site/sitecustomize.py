"""With this folder on PYTHONPATH, a process runs as on a cluster's node; see `support.nodes`.

As a script, it does the same for the module that its first argument names.
"""

import errno
import fcntl
import os
import platform
import runpy
import sys
import time
from pathlib import Path

from makelm.locks import lease, machine

_FLOCK = os.environ.get("NODE_FLOCK", "always")
_NAME = f"job{os.environ['PJM_JOBID']}" if "PJM_JOBID" in os.environ else os.environ["NODE_NAME"]
_real_flock, _real_read, _real_time = fcntl.flock, machine.read_proc, time.time
_node_files = {}


def _flock(handle, operation):
    if _FLOCK in ("ENOSYS", "ENOLCK"):
        raise OSError(getattr(errno, _FLOCK), os.strerror(getattr(errno, _FLOCK)))
    if _FLOCK == "local":
        # Lustre's localflock: each node has its own.
        _node_files[handle] = Path(f"{handle.name}.{_NAME}").open("a")  # noqa: SIM115
        for closed in [each for each in _node_files if each.closed]:
            _node_files.pop(closed).close()
        _real_flock(_node_files[handle], operation)
    elif _FLOCK == "real":
        _real_flock(handle, operation)


def _read_proc(name):
    if name == "self/mounts":
        option = "localflock" if _FLOCK == "local" else "flock"
        return f"10.0.0.1@o2ib:/data / lustre rw,{option},lazystatfs 0 0\n"
    return _NAME if name.endswith("boot_id") else _real_read(name)


fcntl.flock, machine.read_proc, platform.node = _flock, _read_proc, lambda: _NAME
if offset := float(os.environ.get("NODE_CLOCK", 0)):
    time.time = lambda: _real_time() + offset
lease.RENEW_SECONDS = float(os.environ.get("NODE_RENEW", 0.1))
if expiry := float(os.environ.get("NODE_EXPIRY", 0)):
    lease.EXPIRY_SECONDS, lease.WATCH_SECONDS = expiry, min(expiry / 2, 2)
if "KILL_AT" in os.environ:
    runpy.run_path(str(Path(__file__).parents[1] / "killer" / "sitecustomize.py"))
if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
