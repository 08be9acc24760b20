"""Jobs get real device ids, and share a GPU only as the profile says."""

import itertools
import os
import subprocess

import pytest
from support.profiles import copy_profile, plain_snakemake, program
from support.studies import ROOT, Project, tiny_bert, tiny_glue

from makelm.errors import UserError
from makelm.launch.gpus import command_prefix, take, take_share, usable_groups

PAIRS = [["0", "1"], ["2", "3"]]


@pytest.fixture(autouse=True)
def four_gpus(tmp_path, monkeypatch):
    listing = 'for i in 0 1 2 3; do echo "GPU $i: NVIDIA A100 (UUID: GPU-${i}abc)"; done'
    program(tmp_path / "bin" / "nvidia-smi", listing)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("MAKELM_CARD_LOCKS", str(tmp_path / "locks"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("inherited", "groups", "usable"),
    [
        (None, [], [["0", "1", "2", "3"]]),
        (None, PAIRS, PAIRS),
        ("3,1", [], [["3", "1"]]),
        ("2,3", PAIRS, [["2", "3"]]),
        ("GPU-1a", PAIRS, [["1"]]),
    ],
)
def test_only_visible_gpus_are_used(monkeypatch, inherited, groups, usable):
    if inherited:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert [list(group) for group in usable_groups(groups)] == usable


@pytest.mark.parametrize(
    ("inherited", "groups", "message"),
    [("", [], "none to use"), ("-1", [], "none to use"), ("0", [["1"]], "leaves no GPU"),
     ("0", [["4"]], "has only 0, 1, 2, 3")],
)  # fmt: skip
def test_gpus_that_are_not_there_are_refused(monkeypatch, inherited, groups, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    with pytest.raises(UserError, match=message):
        usable_groups(groups)


def test_a_job_keeps_to_one_group_and_a_killed_one_frees_its_gpus():
    groups = usable_groups(PAIRS)
    command = [*command_prefix(groups, 1), "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "0\n"
            assert not take(groups, 3)
            pair = take(groups, 2)
            assert list(pair) == ["2", "3"]
            assert not take(groups, 2)
        finally:
            holder.kill()
    for descriptor in pair.values():
        os.close(descriptor)
    assert list(take(groups, 4)) == ["0", "1", "2", "3"]


def test_a_gpu_is_whole_or_divided_in_one_way():
    groups = usable_groups([["0", "1", "2"]])
    assert list(take(groups, 1)) == ["0"]
    halves = [take_share(groups, 2) for _ in range(5)]
    assert [list(half) for half in halves] == [["1"], ["2"], ["1"], ["2"], []]
    for half in (halves[1], halves[3]):
        assert not take(groups, 1)
        assert not take_share(groups, 3)
        for descriptor in half["2"]:
            os.close(descriptor)
    assert [list(take_share(groups, 3)) for _ in range(4)] == [["2"], ["2"], ["2"], []]


def test_three_trials_at_a_time_share_one_gpu(tmp_path):
    worker = """
        grep -q finetune_glue "$4/jobs/$5.json" || exit 0
        echo "1 $CUDA_VISIBLE_DEVICES" >> events
        for _ in {1..600}; do (($(wc -l < events) > 2)) && break; sleep 0.05; done
        sleep 0.3; echo "-1 $CUDA_VISIBLE_DEVICES" >> events
    """
    profile = copy_profile(
        "gpu", tmp_path / "profile", {"cores": 16}, gpu_groups=[2], jobs_per_gpu=3,
        trials_per_job=1, python=program(tmp_path / "python", worker),
    )  # fmt: skip
    finetune = {"glue": tiny_glue(seeds=list(range(5)))}
    project = Project(tmp_path, pretrain={"bert": tiny_bert()}, finetune=finetune)
    command = plain_snakemake(project, profile, "--until", "finetune_glue")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    events = [line.split() for line in (project.workdir / "events").read_text().splitlines()]
    assert [gpu for _, gpu in events] == ["2"] * 10
    assert max(itertools.accumulate(int(change) for change, _ in events)) == 3


def test_six_trials_over_two_groups_never_overlap_on_a_gpu(tmp_path):
    # The first two meet, so that running one at a time would not pass.
    worker = """
        [ -n "$CUDA_VISIBLE_DEVICES" ] || exit 0
        grep -q finetune_glue "$4/jobs/$5.json" || exit 0
        echo "start $CUDA_VISIBLE_DEVICES" >> events
        for _ in {1..6000}; do (($(wc -l < events) > 1)) && break; sleep 0.05; done
        sleep 0.3; echo "end $CUDA_VISIBLE_DEVICES" >> events
    """
    profile = copy_profile(
        "gpu", tmp_path / "profile", {"cores": 16}, gpu_groups=[[0, 1], [2, 3]], trials_per_job=1,
        python=program(tmp_path / "python", worker), resources={"default": {"threads": 1}},
    )  # fmt: skip
    finetune = {"glue": tiny_glue(seeds=list(range(6)))}
    project = Project(tmp_path, pretrain={"bert": tiny_bert()}, finetune=finetune)
    command = plain_snakemake(project, profile, "--until", "finetune_glue")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    events = [line.split() for line in (project.workdir / "events").read_text().splitlines()]
    assert len(events) == 12
    assert sorted(events[:2]) == [["start", "0,1"], ["start", "2,3"]]
    by_gpus = sorted(events, key=lambda event: event[1])
    for gpus, own in itertools.groupby(by_gpus, key=lambda event: event[1]):
        kinds = [kind for kind, _ in own]
        assert gpus in ("0,1", "2,3")
        assert kinds == ["start", "end"] * (len(kinds) // 2)
