"""A hub corpus limited by `files` or `max_tokens`, through the real clients and a real store."""

import gzip
import json
import re
import threading

import pytest
from support.corpora import documents_of
from support.gpt import tiny_gpt
from support.hub_client import client_process
from support.hub_server import HubServer, parquet_bytes
from support.step_contexts import folder_bytes
from support.studies import Project

from makelm.errors import UserError
from makelm.launch.profile import read_profile
from makelm.planning.corpus_files import list_corpus_files
from makelm.workdir.estimate import estimate_cost

# Each has 18 bytes, and so counts as 4 tokens.
DOCUMENTS = [f"the café {number:03} of x" for number in range(60)]
SMALL_BATCHES = {"makelm.data.download.hub_dataset.BATCH_ROWS": 4}


@pytest.fixture(scope="module")
def hub():
    with HubServer() as server:
        yield server


@pytest.fixture(scope="module")
def call(hub, tmp_path_factory):
    with client_process(hub.environment(tmp_path_factory.mktemp("hf"))) as call:
        yield call


class Downloads:
    """Of one workdir. `acme/web` has six files of ten documents."""

    def __init__(self, hub, call, folder):
        self.hub, self.call = hub, call
        folder.mkdir(exist_ok=True)
        self.project = Project(folder, pretrain={"gpt": tiny_gpt(corpus="web")})
        hub.add_corpus("acme/web", DOCUMENTS, num_shards=6)

    def plan(self, **dataset):
        self.project.study["datasets"]["web"] = {"hf": "acme/web", **dataset}
        plan = self.project.plan()
        (step,) = (one for one in plan.graph.steps.values() if one.kind.stage == "download")
        return plan, step

    def fetch(self, **dataset):
        """The corpus's documents. `fetched` then has the files after the first that were read:
        the library always looks at the first one's columns."""
        plan, step = self.plan(**dataset)
        self.hub.requests.clear()
        self.call("support.hub_client:execute", plan.store, step, patches=SMALL_BATCHES)
        asked = " ".join(path for _, path, _ in self.hub.requests)
        self.fetched = {int(number) for number in re.findall(r"train-(\d+)", asked)} - {0}
        self.manifest = plan.store.manifest(step.output())
        self.folder = plan.store.path(step.output("files"))
        column = step.settings["text_column"]
        return documents_of(*list_corpus_files(self.folder), text_column=column)


@pytest.fixture
def downloads(hub, call, tmp_path):
    return Downloads(hub, call, tmp_path)


def test_asking_for_more_fetches_only_the_rest(hub, call, downloads, tmp_path):
    assert downloads.fetch(files=2) == DOCUMENTS[:20]
    assert downloads.fetched == {1}
    first = (downloads.folder / "part-0000000.parquet").stat().st_ino
    assert downloads.fetch(max_tokens=4 * 35 + 3) == DOCUMENTS[:35]
    assert downloads.fetched == {2, 3}
    assert downloads.manifest.result["text_bytes"] == 35 * 18
    assert downloads.fetch(max_tokens=4 * 45) == DOCUMENTS[:45]
    assert downloads.fetched == {4}
    assert (downloads.folder / "part-0000000.parquet").stat().st_ino == first
    at_once = Downloads(hub, call, tmp_path / "other")
    at_once.fetch(max_tokens=4 * 45)
    assert folder_bytes(at_once.folder) == folder_bytes(downloads.folder)
    assert at_once.manifest.digest == downloads.manifest.digest
    assert downloads.fetch(files=5) == DOCUMENTS[:50]
    assert not downloads.fetched


@pytest.mark.parametrize(
    ("limits", "count"),
    [
        ({"max_tokens": 80}, 20),
        ({"max_tokens": 81}, 20),
        ({"max_tokens": 80, "files": 1}, 10),
        ({"max_documents": 13, "files": 6}, 13),
        ({"files": 6}, 60),
    ],
)
def test_the_first_limit_that_is_reached_ends_the_corpus(downloads, limits, count):
    assert downloads.fetch(**limits) == DOCUMENTS[:count]
    assert downloads.manifest.result["documents"] == count
    assert max(downloads.fetched, default=0) <= count // 10
    assert "warnings" not in downloads.manifest.measurements


@pytest.mark.parametrize("limits", [{"files": 7}, {"max_tokens": "1B"}])
def test_a_corpus_with_less_than_was_asked_for_gets_a_warning(downloads, limits):
    assert downloads.fetch(**limits) == DOCUMENTS
    (warning,) = downloads.manifest.measurements["warnings"]
    assert "less than was asked for: 6 files, with about 240 tokens" in warning


def test_a_limit_that_leaves_nothing_is_refused(downloads):
    with pytest.raises(UserError, match="the first document of 'web' is over 'max_tokens'"):
        downloads.fetch(max_tokens=3)


@pytest.mark.parametrize("limits", [{"files": 4}, {"max_tokens": 160}])
def test_files_are_fetched_side_by_side(hub, downloads, monkeypatch, limits):
    answer, waiting, together = hub.answer, set(), threading.Barrier(3, timeout=60)

    def once_three_ask(path, *rest):
        if re.search("/resolve/.*train-0000[123]", path) and path not in waiting:
            waiting.add(path)
            together.wait()
        return answer(path, *rest)

    monkeypatch.setattr(hub, "answer", once_three_ask)
    assert downloads.fetch(**limits) == DOCUMENTS[:40]
    assert len(waiting) == 3 and not together.broken


@pytest.mark.parametrize("files", [4, 5], ids=["the same step", "another"])
def test_what_a_failed_download_has_fetched_is_kept(hub, downloads, monkeypatch, files):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="acme/web"):
        patch.setattr(hub, "broken", {"default/train-00003-of-00006.parquet"})
        downloads.fetch(files=4)
    assert downloads.fetch(files=files) == DOCUMENTS[: 10 * files]
    assert downloads.fetched == set(range(3, files))


def test_a_kept_file_that_is_damaged_or_gone_is_fetched_again(downloads):
    downloads.fetch(files=4)
    (downloads.folder / "part-0000001.parquet").unlink()
    (downloads.folder / "part-0000002.parquet").write_bytes(
        (downloads.folder / "part-0000003.parquet").read_bytes()
    )
    assert downloads.fetch(files=5) == DOCUMENTS[:50]
    assert downloads.fetched == {1, 2, 4}


def test_files_of_another_commit_or_column_are_not_taken(hub, downloads):
    downloads.fetch(files=2)
    files = {"train-00000.parquet": parquet_bytes({"text": ["new"], "title": ["other"]})}
    hub.commit("dataset", "acme/web", files, branch="v2")
    assert downloads.fetch(files=1, revision="v2") == ["new"]
    assert downloads.fetch(files=1, revision="v2", text_column="title") == ["other"]


def test_packed_jsonl_is_limited_too_and_may_have_an_empty_file(hub, downloads):
    def packed(texts):
        return gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())

    contents = [["a", None], [], ["b"], ["c"]]
    files = {f"train-{n:05}.json.gz": packed(texts) for n, texts in enumerate(contents)}
    hub.commit("dataset", "acme/lines", files)
    assert downloads.fetch(hf="acme/lines", files=3) == ["a", "b"]


def test_max_tokens_gives_estimates_before_the_download(downloads):
    plan, _ = downloads.plan(max_tokens="1B")
    estimates = estimate_cost(plan, read_profile(None)).steps
    (shards,) = (key for key, step in plan.todo.items() if step.kind.name == "shards")
    assert estimates[shards].disk_bytes == pytest.approx(2e9, rel=0.05)
