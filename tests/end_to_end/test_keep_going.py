"""One step's failure costs only what needs that step."""

import json

import pytest
from support.studies import Project, tiny_bert, tiny_glue

pytestmark = pytest.mark.studies

# The constant schedule, unless its option and the environment ask for trouble.
SCHEDULE = """
import os, signal

def rate(progress, trouble=None):
    if trouble == "raise" and os.environ.get("TROUBLE"):
        raise RuntimeError("no luck")
    if trouble == "crash" and os.environ.get("TROUBLE"):
        os.kill(os.getpid(), signal.SIGKILL)
    return 1.0
"""


def statuses(project, entry, label):
    return {row[label]: row["status"] for row in project.rows(entry=entry)}


def test_trials_that_crash_spare_the_rest_of_their_job_and_the_report(tmp_path, monkeypatch):
    arms = {
        name: {"schedule": {"kind": "schedule.py:rate", "options": {"trouble": name}}}
        for name in ("crash", "raise", "none")
    }
    project = Project(tmp_path, pretrain={"bert": tiny_bert()})
    project.run()
    (tmp_path / "schedule.py").write_text(SCHEDULE)
    project.study["finetune"] = {"glue": tiny_glue(matrix={"luck": arms})}
    scoring = {"benchmark": "glue", "dataset": "glue", "tasks": ["sst2"], "max_length": 32}
    project.study["evaluate"] = {"again": scoring | {"models": ["glue"]}}
    monkeypatch.setenv("TROUBLE", "1")

    done = project.makelm("run", "--", "--cores", "1", expect=1)
    expected = {"crash": "failed", "raise": "failed", "none": "ok"}
    assert statuses(project, "glue", "luck") == statuses(project, "again", "luck") == expected
    assert "RuntimeError: no luck" in done.stderr and "exit code 137" in done.stderr
    assert "2 steps could not run" in done.stderr
    assert "3 of 7 runs have ended, and 4 failed" in done.stdout
    assert "no luck" in (project.workdir / "results" / "report.html").read_text()

    monkeypatch.delenv("TROUBLE")
    assert len(project.run()) == 5  # The two trials, their scores and the report.
    assert set(statuses(project, "again", "luck").values()) == {"ok"}


@pytest.mark.parametrize(("options", "finished"), [((), 1), (("--fail-fast",), 0)])
def test_a_bad_file_stops_only_its_own_entry(tmp_path, options, finished):
    for name, label in (("good", "no"), ("bad", None)):
        rows = [{"text": "Fine.", "label": one} for one in ("yes", label, "no", "yes")]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    project = Project(tmp_path, pretrain={"bert": tiny_bert()})
    project.run()
    project.study["finetune"] = {
        name: tiny_glue(dataset=None, tasks=None, custom_tasks={name + "_task": files})
        for name in ("good", "bad")
        for files in [dict.fromkeys(("train", "validation"), f"{name}.jsonl")]
    }
    done = project.makelm("run", *options, "--", "--cores", "1", expect=2)
    assert "bad.jsonl, line 2" in done.stderr
    assert len(project.manifests("finetune")) == finished
