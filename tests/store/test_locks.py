"""Locks exclude, and outlive no crash, whatever `flock` does: real processes on stand-in nodes."""

import errno
import shutil
import signal
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from support.nodes import on_node, start  # noqa: F401

from makelm.locks import flocks, is_locked, lease, locked, remove_dead_leases
from makelm.store.time_limits import PAUSED, RESTART

# ruff: noqa: F811

HEAD = """
import logging, os, sys, time
from pathlib import Path
from makelm.locks import is_locked, locked
logging.basicConfig(level="INFO")
lock = Path("locks/step")
def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.02)
"""
PROBE = f"{HEAD}print(is_locked(lock), is_locked(lock, or_shared=True))"
TRY = f"{HEAD}with locked(lock, when_busy=lambda: sys.exit(3)): print('holding')"
# An increment is lost if two overlap, and a reader sees a change if it overlaps a writer.
CONTEND = f"""{HEAD}
count = Path("count")
print("ready")
wait_for("go")
for turn in range(20):
    with locked(lock, shared=turn % 4 == 3):
        seen = int(count.read_text())
        time.sleep(0.002)
        assert int(count.read_text()) == seen
        if turn % 4 != 3:
            count.write_text(str(seen + 1))
"""


def hold(until="release", shared=False):
    return f"""{HEAD}
with locked(lock, shared={shared}, when_busy=lambda: print("busy")):
    print("holding")
    wait_for("{until}")
"""


def leases(tmp_path):
    return lease.holders(tmp_path / "locks" / "step")


@pytest.mark.parametrize("flock", ["always", "ENOSYS", "real"])
def test_contenders_never_overlap_even_as_they_take_over_from_a_dead_one(flock, start, tmp_path):
    start(hold(), on_node("a", flock)).until_it_says("holding").kill()
    (tmp_path / "count").write_text("0")
    contenders = [start(CONTEND, on_node(node, flock)) for node in "aaabc"]
    for process in contenders:
        process.until_it_says("ready")
    (tmp_path / "go").touch()
    for process in contenders:
        process.finish()
    assert (tmp_path / "count").read_text() == str(5 * 15)
    assert not lease.leased_paths(tmp_path / "locks")


@pytest.mark.parametrize(
    ("holder", "other"),
    [
        (on_node("a"), on_node("b")),
        (on_node("a", "local"), on_node("b", "local")),
        (on_node("a", "ENOSYS"), on_node("b", "real")),
        (on_node("a", "real"), on_node("b", "ENOLCK")),
        (on_node("a", clock=-86400), on_node("b", expiry=0)),
        (on_node("a", clock=86400), on_node("b", expiry=0)),
    ],
    ids=["always", "local", "none-there", "none-here", "clock-behind", "clock-ahead"],
)
def test_a_live_holder_on_another_node_is_seen_and_left_alone(holder, other, start, tmp_path):
    first = start(hold(), holder).until_it_says("holding")
    assert start(PROBE, other).finish() == "True True\n"
    start(TRY, other).finish(expect=3)
    (tmp_path / "release").touch()
    first.finish()
    assert start(PROBE, other).finish() == "False False\n"


@pytest.mark.faults
def test_a_holder_keeps_its_lock_for_longer_than_a_lease_lasts(start, tmp_path):
    first = start(hold(), on_node("a")).until_it_says("holding")
    second = start(hold(), on_node("b", expiry=5)).until_it_says("busy")
    renewals = leases(tmp_path)[0].renewals
    first.until(lambda: any(holder.renewals > renewals + 70 for holder in leases(tmp_path)))
    assert "holding" not in second.output
    (tmp_path / "release").touch()
    first.finish()
    assert second.finish().count("busy") == 1


def test_shared_holders_admit_each_other_and_keep_out_an_exclusive_one(start, tmp_path):
    parts = [start(hold(node, True), on_node(node)).until_it_says("holding") for node in "ab"]
    assert start(PROBE, on_node("c")).finish() == "False True\n"
    (tmp_path / "a").touch()
    parts[0].finish()
    start(TRY, on_node("c")).finish(expect=3)
    (tmp_path / "b").touch()
    parts[1].finish()
    start(TRY, on_node("c")).finish()


@pytest.mark.parametrize(
    ("dead", "other"),
    [
        (on_node("a"), on_node("a")),
        (on_node("a", "ENOSYS"), on_node("a", "ENOSYS")),
        (on_node("a", "real"), on_node("b", "real")),
        ({}, {}),
    ],
    ids=["same-node", "same-node-no-flock", "flock-reaches", "no-stand-in"],
)
def test_a_kill_is_seen_at_once_on_its_node_and_where_flock_reaches(dead, other, start):
    start(hold(), dead).until_it_says("holding").kill()
    assert start(PROBE, other).finish() == "False False\n"
    assert start(TRY, other).finish() == "holding\n"


def test_a_container_with_its_own_process_ids_is_seen_alive_and_dead(start):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("needs user namespaces")
    inside = start(hold(), on_node("a"), container).until_it_says("holding")
    inside.signal(signal.SIGSTOP)
    start(TRY, on_node("a", expiry=0.2)).finish(expect=3)
    start(TRY, on_node("a", expiry=0.2), container).finish(expect=3)
    inside.kill()
    assert "Waiting" not in start(hold("locks"), on_node("a")).finish()


@pytest.mark.parametrize("clock", [0, -3600, pytest.param(3600, marks=pytest.mark.faults)])
def test_the_lease_of_a_dead_node_expires(clock, start):
    start(hold(), on_node("a", clock=clock)).until_it_says("holding").kill()
    assert start(PROBE, on_node("b")).finish() == "True True\n"
    assert start(PROBE, on_node("b", expiry=1, clock=2)).finish() == "False False\n"
    said = start(TRY, on_node("b", expiry=1)).finish()
    assert "on a. Waiting up to 1 s" in said and "holding" in said


def test_in_a_pjm_job_a_free_flock_proves_nothing(start, tmp_path):
    start(hold(), on_node("a", "real") | {"PJM_JOBID": "1"}).until_it_says("holding").kill()
    assert start(PROBE, on_node("b", "real")).finish() == "True True\n"


def test_a_lease_seen_in_an_old_listing_is_not_taken_over(start, tmp_path):
    first = start(hold(), on_node("a")).until_it_says("holding")
    old = leases(tmp_path)
    first.until(lambda: leases(tmp_path) != old)
    cached = f"""{HEAD}
listdir, looks = os.listdir, iter(range(40))
def old_listing(folder):
    if Path(folder).name == "step" and next(looks, None) is not None:
        return [{old[0].name!r}]
    return listdir(folder)
os.listdir = old_listing
{TRY}"""
    start(cached, on_node("b", expiry=0.2)).finish(expect=3)
    (tmp_path / "release").touch()
    first.finish()


def test_a_suspended_holder_goes_on_if_nobody_took_over(start, tmp_path):
    first = start(hold(), on_node("a", expiry=0.4)).until_it_says("holding")
    first.signal(signal.SIGSTOP)
    assert start(PROBE, on_node("b", expiry=1, clock=2)).finish() == "False False\n"
    (tmp_path / "release").touch()
    first.signal(signal.SIGCONT)
    first.finish()


def test_leases_end_with_a_stop_signal_and_with_python_but_not_with_a_forked_child(start, tmp_path):
    first = start(
        f"""{HEAD}
from makelm.store.time_limits import LIMITS
LIMITS.watch_signals(lambda: os._exit(75))
with locked(lock):
    if not os.fork():
        sys.exit()
    os.wait()
    print("holding")
    wait_for("never")
""",
        on_node("a"),
    ).until_it_says("holding")
    assert leases(tmp_path)
    first.signal(signal.SIGXCPU)
    first.finish(expect=75)
    assert not leases(tmp_path)
    start(f"{HEAD}held = locked(lock); held.__enter__()", on_node("a")).finish()
    assert not leases(tmp_path)


@pytest.mark.parametrize("code", [PAUSED, RESTART, 1])
def test_a_rank_that_its_group_ends_from_another_thread_leaves_no_lease(code, start, tmp_path):
    ending = f"""{HEAD}
import threading
from makelm.launch.ranks.process_group import ProcessGroup
with locked(lock):
    threading.Thread(target=ProcessGroup(0, 1).abort, args=[{code}]).start()
    wait_for("never")
"""
    start(ending, on_node("a")).finish(expect=code)
    assert (tmp_path / "locks" / "step").exists() and not leases(tmp_path)


def test_a_copy_of_a_locked_folder_is_free(tmp_path):
    with locked(tmp_path / "first" / "lock"):
        shutil.copytree(tmp_path / "first", tmp_path / "copy")
        assert lease.holders(tmp_path / "copy" / "lock")
        assert not is_locked(tmp_path / "copy" / "lock")
        for folder in ("first", "copy"):
            remove_dead_leases(tmp_path / folder)
        assert lease.holders(tmp_path / "first" / "lock")
        assert not lease.leased_paths(tmp_path / "copy")


def test_the_bare_flock_of_the_first_release_excludes_and_is_excluded(start, tmp_path):
    flock = (
        f"{HEAD}import fcntl; fcntl.flock(file := lock.open('a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    )
    with locked(tmp_path / "locks" / "step"):
        assert "BlockingIOError" in start(flock, {}).finish(expect=1)
    start(f"{flock}; print('holding'); wait_for('never')", {}).until_it_says("holding")
    assert is_locked(tmp_path / "locks" / "step")
    start(TRY, {}).finish(expect=3)


@pytest.mark.parametrize("left", [[], [".DS_Store"]])
def test_a_lease_folder_without_a_holder_is_free(left, tmp_path):
    (folder := lease.lease_folder(tmp_path / "lock")).mkdir(parents=True)
    for name in left:
        (folder / name).touch()
    assert not is_locked(tmp_path / "lock")
    with locked(tmp_path / "lock"):
        assert len(lease.holders(tmp_path / "lock")) == 1


def test_over_quota_only_freeing_space_goes_on_without_a_lease(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    with mock.patch.object(Path, "touch", side_effect=OSError(errno.EDQUOT, "Disk quota exceeded")):
        with pytest.raises(OSError, match="quota"), locked(tmp_path / "lock"):
            pass
        with locked(tmp_path / "lock", frees_space=True):
            assert not lease.holders(tmp_path / "lock")


@pytest.mark.parametrize(
    ("mount", "scope"),
    [
        ("xfs rw,relatime", "disk"),
        ("nfs4 rw,vers=4.2,local_lock=none", "nfs"),
        ("nfs rw,vers=3,nolock,local_lock=all", None),
        ("nfs rw,vers=3,local_lock=flock", None),
        ("lustre rw,flock,lazystatfs", "lustre"),
        ("lustre rw,localflock,lazystatfs", None),
        ("lustre rw,noflock", None),
        ("gpfs rw,relatime", None),
        ("fuse.sshfs rw", None),
    ],
)
def test_flock_is_relied_on_only_where_the_mount_says_that_it_reaches(mount, scope):
    mounts = [
        "/dev/sda1 / ext4 rw",
        r"auto /my\040data autofs rw",
        rf"server:/data /my\040data {mount}",
        r"tmpfs /my\040data/work2 tmpfs rw",
    ]
    assert flocks.mount_scope(Path("/my data/work"), " 0 0\n".join(mounts)) == scope
