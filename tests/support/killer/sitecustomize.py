"""With this folder on PYTHONPATH, all processes of a run note their changes to the workdir.

At the change that KILL_AT numbers, the whole run gets SIGKILL, KILL_DELAY seconds later. Counting
changes rather than seconds puts the kills where they can do harm, and not into imports.
"""

import os
import signal
import sys
import threading
from pathlib import Path

_CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink")
_PLACES = tuple(os.environ["KILL_PLACES"].split(os.pathsep))
_LEDGER = os.open(os.environ["KILL_LEDGER"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _kill():
    os.killpg(int(Path(os.environ["KILL_GROUP"]).read_text()), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


def _watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if not (writes or event in _CHANGES) or not str(arguments[0]).startswith(_PLACES):
        return
    os.write(_LEDGER, b".")
    if os.fstat(_LEDGER).st_size == int(os.environ["KILL_AT"]):
        if delay := float(os.environ["KILL_DELAY"]):
            threading.Timer(delay, _kill).start()
        else:
            _kill()


sys.addaudithook(_watch)
