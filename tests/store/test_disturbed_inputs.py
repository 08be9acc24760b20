"""What a step reads is what was hashed, from its start to its end and across checkpoints."""

import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
from support.instructions import tiny_model
from support.interruptions import count_updates, fail_after, weight_files
from support.reruns import Killed
from support.studies import Project, tiny_bert, tiny_glue, write_corpus

from makelm.data.corpus import shards
from makelm.errors import UserError
from makelm.planning.content import ContentCache
from makelm.store.execute import Executor
from makelm.training.engine import Engine


@contextmanager
def during_update(number, action):
    update, calls = Engine.update, []

    def disturbed(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            action()
        return update(*arguments, **options)

    with mock.patch.object(Engine, "update", disturbed):
        yield


def rewrite(path, *, keeps_time=False):
    """Change the file, and change it back."""
    content, status = path.read_bytes(), path.stat()
    path.write_bytes(content[::-1])
    path.write_bytes(content)
    if keeps_time:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def move_away_and_back(folder):
    folder.rename(folder.with_name("away")).rename(folder)


@pytest.fixture
def tuning(tmp_path):
    model = tiny_model(tmp_path / "model", "gpt2")
    return Project(tmp_path, finetune={"glue": tiny_glue(models=model, steps=2)})


@pytest.mark.parametrize(
    "disturb",
    [
        lambda model: (model / "config.json").write_text("{}"),
        lambda model: rewrite(model / "tokenizer.json"),
        lambda model: rewrite(model / "tokenizer.json", keeps_time=True),
        lambda model: (model / "tokenizer.json").unlink(),
        lambda model: (model / "chat_template.jinja").write_text("{{ messages }}"),
        move_away_and_back,
    ],
    ids=["edited", "edited back", "with its old time", "removed", "added to", "moved back"],
)
def test_a_disturbed_step_stores_nothing(tuning, disturb):
    with (
        during_update(1, lambda: disturb(tuning.folder / "model")),
        pytest.raises(UserError, match="changed after this run was planned"),
    ):
        tuning.run()
    assert not tuning.manifests("finetune")


def test_a_note_a_hard_link_or_a_new_mode_disturbs_nothing(tuning):
    model = tuning.folder / "model"

    def tidy():
        (model / "notes.txt").write_text("from the second run")
        os.link(model / "model.safetensors", tuning.folder / "backup")
        (model / "config.json").chmod(0o400)

    with during_update(1, tidy):
        tuning.run()
    assert not [step for step in tuning.plan().todo.values() if step.kind.stage != "report"]


def test_a_job_trusts_no_later_step_with_what_it_read_while_disturbed(tuning):
    tuning.study["finetune"]["glue"]["seeds"] = [0, 1]
    plan = tuning.plan()
    task, first, second, _ = plan.todo.values()
    executor = Executor(plan.store)
    executor.run(task)
    with during_update(1, lambda: rewrite(tuning.folder / "model" / "tokenizer.json")):
        for trial in (first, second):
            with pytest.raises(UserError, match="changed after this run was planned"):
                executor.run(trial)
    Executor(plan.store).run(second)


def test_no_checkpoint_is_saved_after_a_disturbance_and_the_earlier_one_stays(tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text("def rate(progress):\n    return 1 - progress\n")
    bert = tiny_bert(schedule="mine.py:rate", checkpoint_interval=2)
    project = Project(tmp_path, pretrain={"bert": bert})
    with (
        during_update(3, lambda: rewrite(plugin)),
        pytest.raises(UserError, match=r"mine\.py changed"),
    ):
        project.run()
    plugin.touch()  # Between runs, that costs nothing.
    assert count_updates(project) == 4
    resumed, project.workdir = weight_files(project.model("bert")), tmp_path / "fresh"
    project.run()
    assert resumed == weight_files(project.model("bert"))


@pytest.mark.parametrize("most_guarded", [1000, 0], ids=["few files", "many files"])
def test_no_piece_of_a_disturbed_corpus_survives_a_kill(tmp_path, monkeypatch, most_guarded):
    monkeypatch.setattr("makelm.store.execute._MAX_GUARDED_FILES", most_guarded)
    project = Project(tmp_path, pretrain={"bert": tiny_bert(steps=1)})
    write_piece = shards.write_piece

    def from_other_text(*arguments):
        write_corpus(project.corpus, seed=1)
        try:
            write_piece(*arguments)
        finally:
            write_corpus(project.corpus)
            raise Killed

    with mock.patch.object(shards, "write_piece", from_other_text), pytest.raises(Killed):
        project.run()
    digests = []
    for name in ("work", "fresh"):
        project.workdir = tmp_path / name
        project.run()
        digests.append({key: one["digest"] for key, one in project.manifests("preprocess").items()})
    assert digests[0] == digests[1]


@pytest.mark.parametrize("is_running", [True, False])
def test_a_stored_input_that_was_written_to_is_not_used(tmp_path, is_running):
    project = Project(tmp_path, pretrain={"bert": tiny_bert(steps=2)})
    fail_after(project, 0)
    (shard,) = project.workdir.glob("store/preprocess/*/train-00000.bin")

    def overwrite():
        with shard.open("r+b") as file:
            file.write(b"\x07\x00\x07\x00")

    if not is_running:
        overwrite()
    with during_update(1, overwrite), pytest.raises(UserError, match=r"00000.bin (has )?changed"):
        project.run()
    assert not project.manifests("pretrain")


def test_a_file_of_the_same_size_and_times_is_another_file(tmp_path, monkeypatch):
    monkeypatch.setattr("makelm.planning.content._SETTLE_SECONDS", -1)
    paths = [tmp_path / folder / "rows.txt" for folder in ("data", "newer")]
    for path in paths:
        path.parent.mkdir()
    for _ in range(1000):  # Until both are written within one tick of the clock.
        # Python's own files ask for their status first, after which a write gets a finer time.
        descriptors = [os.open(path, os.O_WRONLY | os.O_CREAT) for path in paths]
        for descriptor, text in zip(descriptors, (b"cat", b"dog"), strict=True):
            os.write(descriptor, text)
            os.close(descriptor)
        if len({(path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in paths}) == 1:
            break
        for path in paths:
            path.unlink()
    else:
        pytest.skip("this file system gives each write a time of its own")
    cache = ContentCache(tmp_path)
    before = cache.checksum(paths[0])
    shutil.rmtree(paths[0].parent)
    paths[1].parent.rename(paths[0].parent)
    assert cache.checksum(paths[0]) != before
