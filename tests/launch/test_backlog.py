"""A full queue is waited out, and any other refusal ends as an error."""

import pytest
from support.pjm import pjm  # noqa: F401
from support.profiles import in_background, scripted_run
from support.stand_in_slurm import site  # noqa: F401

from makelm.errors import UserError
from makelm.launch.schedulers import backlog
from makelm.launch.schedulers import pjm as scheduler
from makelm.launch.schedulers.backlog import Backlog, submit_when_there_is_room
from makelm.launch.schedulers.pjm import JobRequest, Pjm

# ruff: noqa: F811

POLICY = (
    "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy "
    "(job submit limit, user's size and/or time limits)"
)
FULL = f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{POLICY}"
TOO_LONG = f"sbatch: error: QOSMaxWallDurationPerJobLimit\n{POLICY}"
THREE_PARTS = {"default": {"threads": 1}, "preprocess": {"jobs": 3}}


class Queue:
    """Takes `room` jobs, and refuses the others in `words`."""

    def __init__(self, room, words, *, user_has_jobs=False):
        self.room, self.words, self.offers, self.failed = room, words, [], {}
        self.backlog = Backlog(lambda: user_has_jobs)

    def submit(self, job):
        self.offers.append(job)
        if len(self.backlog.queued) < self.room and not job.startswith("bad"):
            self.backlog.queued.add(job)
        else:
            self.backlog.refused(job, job[:-1], self.words)

    def poll(self):
        self.offers.clear()
        self.backlog.review(self.submit, self.failed.__setitem__)
        return self.offers


@pytest.mark.parametrize("words", [FULL, "no"])
def test_refused_jobs_go_in_as_others_end(words):
    queue = Queue(2, words)
    for number in range(6):
        queue.submit(f"job{number}")
    ran = set()
    while queue.backlog.queued:
        assert len(queue.poll()) <= 1
        ran.add(job := min(queue.backlog.queued))
        queue.backlog.ended(job)
        assert len(queue.poll()) <= 2
    assert (len(ran), queue.failed) == (6, {})


def test_a_bad_request_holds_up_no_other_and_fails_when_the_queue_is_empty():
    queue = Queue(1, TOO_LONG)
    for job in ("job0", "bad0", "job1"):
        queue.submit(job)
    assert queue.poll() == []
    queue.backlog.ended("job0")
    assert (queue.poll(), queue.failed) == (["bad0", "job1"], {})
    queue.backlog.ended("job1")
    assert (queue.poll(), queue.failed) == (["bad0"], {"bad0": TOO_LONG})


@pytest.mark.parametrize("user_has_jobs", [False, True])
def test_a_limit_that_none_of_the_users_jobs_explains_ends_the_wait(monkeypatch, user_has_jobs):
    queue = Queue(0, FULL, user_has_jobs=user_has_jobs)
    queue.submit("job0")
    assert (queue.poll(), queue.failed) == (["job0"], {})
    monkeypatch.setattr(backlog, "_MAX_WAIT_SECONDS", 0)
    queue.poll()
    assert ("'account'" in queue.failed.get("job0", "")) != user_has_jobs


def test_a_single_job_waits_only_for_a_full_queue(monkeypatch):
    monkeypatch.setattr(backlog, "_LONGEST_PAUSE_SECONDS", 0)
    refusals = [TOO_LONG, FULL, FULL]

    def submit():
        raise UserError(refusals.pop())

    with pytest.raises(UserError, match="MaxWallDuration"):
        submit_when_there_is_room(submit, lambda: True)
    assert not refusals


def test_pjstat_tells_whether_the_user_has_jobs(pjm, tmp_path):
    assert not scheduler.user_has_jobs()
    scheduler.submit(Pjm(), JobRequest("waits", 600, tmp_path / "log"), "sleep 600")
    assert scheduler.user_has_jobs()


def test_a_slurm_site_that_is_full_and_takes_neither_mem_nor_gres(site, tmp_path):
    # Other work fills the queue at first. Such a filter speaks on standard output.
    site.hook("sbatch", """
        echo "Welcome to the cluster, in its 10th year"
        if [[ $* == *--mem* || $* == *--gres* ]]; then echo "Rejected option"; exit 1; fi
        if (($(wc -l < requests) < 3)); then
            echo "[**] Too many simultaneous jobs in queue."; exit 1
        fi
    """)  # fmt: skip
    (site.folder / "nodes").write_text("main|2-00:00:00|8|64|1|(null)\n")
    project, command = scripted_run(
        tmp_path, "slurm", 'echo "$*" >> calls', until="pretrain_model",
        slurm={"omit": ["mem", "gres"]}, resources={"default": {"gpus": 2, "memory": "3000MB"}},
    )  # fmt: skip
    with in_background(command, tmp_path / "log") as run:
        output = run.finish()
    assert output.count("The queue is full") == 1
    assert "memory" not in output
    assert set(site.states()) == {"COMPLETED"}
    assert "pretrain_model" in site.requests()[-1]
    assert (project.workdir / "calls").read_text().endswith("--memory-mb 3000\n")


@pytest.mark.faults
def test_a_pjm_site_that_takes_one_job_at_a_time(pjm, tmp_path):
    pjm.configure(max_accepted=1)
    _, command = scripted_run(
        tmp_path, "fugaku", "sleep 2", until="merge_shards", resources=THREE_PARTS
    )
    with in_background(command, tmp_path / "log") as run:
        assert run.finish().count("it is sent again whenever another ends") == 1
    assert [job["ec"] for job in pjm.jobs()] == [0] * 5


@pytest.mark.faults
def test_a_refusal_for_another_reason_is_an_error(site, tmp_path):
    site.hook("sbatch", f'echo "{TOO_LONG}" >&2; exit 1')
    _, command = scripted_run(tmp_path, "slurm", "exit 0")
    with in_background(command, tmp_path / "log") as run:
        assert "makelm: sbatch failed: sbatch: error: QOSMaxWall" in run.finish(expect=2)
    assert len(site.requests()) == 1
