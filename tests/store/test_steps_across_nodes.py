"""Where `flock` always succeeds, a step still runs once at a time, and a lost holder harms none."""

import signal

import pytest
from support.nodes import on_node, start  # noqa: F401
from support.scripted_step import STEP

from makelm.store.store import Store

# ruff: noqa: F811

EXECUTOR = """
import logging, pathlib
from support.scripted_step import STEP
from makelm.store.execute import Executor
from makelm.store.store import Store
logging.basicConfig(level="INFO")
executor = Executor(Store(pathlib.Path()))
"""
RUN = f"{EXECUTOR}executor.run(STEP)"
WAITING = {"STEP_CODE": "wait_for('release')"}
# Each is away until the file `back` exists, or until SIGCONT, and then writes at once.
LATE_WRITERS = {
    "suspended, with a file open": """
import os, signal
with open(context.workdir / "open", "wb", buffering=0) as file:
    os.kill(os.getpid(), signal.SIGSTOP)
    file.write(b"late")
""",
    "in native code that keeps the GIL": """
import ctypes
ctypes.PyDLL(None).system(b"until [ -e back ]; do sleep 0.05; done")
(context.folder / "output").write_text("late")
""",
    "frozen, and back before its heartbeat": """
from makelm.locks import lease
import threading
lease.Lease.is_overdue = lambda self, is_overdue=lease.Lease.is_overdue: (
    is_overdue(self) if threading.current_thread() is threading.main_thread() else wait_for("never")
)
wait_for("back")
(context.folder / "output").unlink()
""",
    "suspended, with a thread that writes while the process ends": """
from makelm.locks import lease
import os, signal, threading, time
ending = threading.Event()
lease.Lease.release = lambda self: (ending.set(), time.sleep(0.5))
write = lambda: (ending.wait(), (context.folder / "output").write_text("late"))
threading.Thread(target=write).start()
os.kill(os.getpid(), signal.SIGSTOP)
""",
}


def test_a_second_job_waits_and_then_finds_the_step_done(start, tmp_path):
    first = start(RUN, on_node("a") | WAITING).until_it_says("started")
    second = start(RUN, on_node("b")).until_it_says("waiting for the process that is running it")
    (tmp_path / "release").touch()
    first.finish(), second.finish()
    assert (tmp_path / "starts").read_text() == "a"


def test_parts_run_side_by_side_but_not_twice_and_not_beside_their_step(start, tmp_path):
    def part(number, node):
        return start(f"{EXECUTOR}executor.run_part(STEP, {number}, 2)", on_node(node) | WAITING)

    running = [part(0, "a").until_it_says("started"), part(1, "b").until_it_says("started")]
    waiting = [part(1, "c"), start(RUN, on_node("d"))]
    for process in waiting:
        process.until_it_says("waiting for the process that is running it")
    assert (tmp_path / "starts").read_text() == "ab"
    (tmp_path / "release").touch()
    for process in running + waiting:
        process.finish()
    assert Store(tmp_path).manifest(STEP.output()).result == {"node": "d"}


@pytest.mark.parametrize("absence", LATE_WRITERS)
def test_a_holder_that_comes_back_too_late_changes_nothing(absence, start, tmp_path):
    away = on_node("a", expiry=1) | {"STEP_CODE": LATE_WRITERS[absence]}
    first = start(RUN, away).until_it_says("started")
    start(RUN, on_node("b", expiry=1)).finish()
    folder = Store(tmp_path).folder(STEP.output())
    finished = {path: path.read_bytes() for path in folder.iterdir()}

    (tmp_path / "back").touch()
    first.signal(signal.SIGCONT if "suspended" in absence else 0)

    assert "was taken over" in first.finish(expect=75)
    assert {path: path.read_bytes() for path in folder.iterdir()} == finished
    assert finished[folder / "output"] == b"b"
    assert not any(path.read_bytes() for path in tmp_path.glob("open"))
