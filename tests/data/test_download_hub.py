"""Hub downloads, through the real clients, against a loopback server."""

import json
import random

import pyarrow.parquet
import pytest
from support.hub_client import client_process
from support.hub_server import HubServer, glue_parquet, parquet_bytes
from support.step_contexts import attempt_context, folder_bytes

from makelm.benchmarks.glue.examples import Examples, load_examples
from makelm.benchmarks.glue.prepare import prepare_task
from makelm.errors import UserError
from makelm.store.lock_file import read_pins

MODEL = "makelm.data.download.hub_model:download_model"
TOKENIZER = "makelm.data.download.hub_model:download_tokenizer"
LOCATE = "makelm.data.download.hub_model:locate_tokenizer"
CORPUS = "makelm.data.download.hub_dataset:download_corpus"
TASK = "makelm.data.download.hub_dataset:download_task"
METRIC = "makelm.data.download.metric:download_metric"
OBSERVED = "support.hub_client:observed"
OFFLINE = {"huggingface_hub.constants.HF_HUB_OFFLINE": True}
SMALL_PARTS = {
    "makelm.data.download.hub_dataset.BATCH_ROWS": 4,
    "makelm.data.download.hub_dataset.PART_BYTES": 120,
}
BASICS = {"config.json": b"{}", "vocab.txt": b"[UNK]\n", "tokenizer_config.json": b"{ }"}
DOCUMENTS = [f"document {number:03}" for number in range(60)]


@pytest.fixture(scope="module")
def hub():
    with HubServer() as server:
        yield server


@pytest.fixture(scope="module")
def call(hub, tmp_path_factory):
    with client_process(hub.environment(tmp_path_factory.mktemp("hf"))) as call:
        yield call


def model_context(root, repo, revision=None, **more):
    return attempt_context(root, {"repo": repo, "revision": revision}, **more)


def corpus_context(root, repo, **settings):
    unset = dict.fromkeys(["subset", "revision", "max_documents"])
    defaults = {"repo": repo, "split": "train", "text_column": "text", **unset}
    return attempt_context(root, defaults | settings)


def texts_in(folder, column="text"):
    parts = [pyarrow.parquet.read_table(path) for path in sorted(folder.iterdir())]
    assert all(part.column_names == [column] for part in parts)
    return [text for part in parts for text in part[column].to_pylist()]


def sharded(index, *shards):
    weight_map = {f"layer{number}": name for number, name in enumerate(shards)}
    return {index: json.dumps({"weight_map": weight_map}).encode()} | {
        s: s.encode() for s in shards
    }


@pytest.mark.parametrize(
    ("wanted", "unwanted"),
    [
        ({"model.safetensors": b"new"}, {"pytorch_model.bin": b"old"}),
        ({"pytorch_model.bin": b"old"}, {}),
        (
            sharded("model.safetensors.index.json", "model-1.safetensors", "model-2.safetensors"),
            {"pytorch_model.bin": b"old", "consolidated.safetensors": b"again"},
        ),
    ],
)
def test_a_model_comes_in_one_weight_format_and_without_code(hub, call, tmp_path, wanted, unwanted):
    others = ["tf_model.h5", "model.onnx", "onnx/config.json", "modeling.py", "training_args.bin"]
    commit = hub.add_model("acme/model", BASICS | wanted | unwanted | dict.fromkeys(others, b"x"))
    context = model_context(tmp_path, "acme/model")
    assert call(MODEL, context) == {"repo": "acme/model", "revision": commit}
    assert folder_bytes(context.folder) == BASICS | wanted
    context = model_context(tmp_path, "acme/model")
    call(TOKENIZER, context)
    assert folder_bytes(context.folder) == BASICS


def test_a_workdir_keeps_the_commit_that_it_first_saw(hub, call, tmp_path):
    first = hub.add_model("acme/moving", BASICS | {"model.safetensors": b"1"})
    call(MODEL, model_context(tmp_path / "a", "acme/moving", workdir=tmp_path))
    second = hub.add_model("acme/moving", BASICS | {"model.safetensors": b"2"})
    again = model_context(tmp_path / "b", "acme/moving", workdir=tmp_path)
    assert call(MODEL, again)["revision"] == first
    assert (again.folder / "model.safetensors").read_bytes() == b"1"
    assert read_pins(tmp_path) == {"model:acme/moving@main": first}
    assert call(MODEL, model_context(tmp_path / "c", "acme/moving"))["revision"] == second


@pytest.mark.parametrize(
    ("function", "repo", "revision", "message"),
    [
        (MODEL, "acme/absent", None, "'acme/absent' is not at .*HF_TOKEN"),
        (MODEL, "acme/gated", None, "is gated. Accept its terms"),
        (MODEL, "acme/gated", "v9", "no revision 'v9'"),
        (MODEL, "acme/flax", None, "no PyTorch weights"),
        (TOKENIZER, "acme/flax", None, "no tokenizer files"),
        (MODEL, "acme/partial", None, "lacks the weights ../a.safetensors"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(
    hub, call, tmp_path, function, repo, revision, message
):
    hub.add_model("acme/gated", BASICS | {"model.safetensors": b"1"})
    hub.gated.add("acme/gated")
    hub.add_model("acme/flax", {"config.json": b"{}", "flax_model.msgpack": b"1"})
    index = b'{"weight_map": {"w": "../a.safetensors"}}'
    hub.add_model("acme/partial", BASICS | {"model.safetensors.index.json": index})
    with pytest.raises(UserError, match=message):
        call(function, model_context(tmp_path, repo, revision))


def test_without_a_network_the_message_says_so(call, tmp_path):
    with pytest.raises(UserError, match=r"can't be fetched .* Check the network"):
        call(MODEL, model_context(tmp_path, "acme/any"), patches=OFFLINE)
    assert read_pins(tmp_path) == {}


def test_a_tokenizer_is_located_by_folder_or_name_and_then_offline(hub, call, tmp_path):
    hub.add_model("acme/words", BASICS | {"model.safetensors": b"1"})
    hub.add_model("acme/words", BASICS | {"vocab.txt": b"v2"}, branch="v2")
    assert call(LOCATE, str(tmp_path)) == tmp_path
    folder = call(LOCATE, "hf://acme/words")
    assert folder_bytes(folder) == BASICS
    assert call(LOCATE, "acme/words", patches=OFFLINE) == folder
    assert (call(LOCATE, "acme/words@v2") / "vocab.txt").read_bytes() == b"v2"
    with pytest.raises(UserError, match="is not a folder"):
        call(LOCATE, str(tmp_path / "absent"))


def test_a_capped_corpus_is_streamed_no_further(hub, call, tmp_path):
    commit = hub.add_corpus("acme/capped", DOCUMENTS, subset="en", column="body", num_shards=3)
    context = corpus_context(tmp_path, "acme/capped", text_column="body", max_documents=25)
    assert call(CORPUS, context) == {"repo": "acme/capped", "revision": commit, "documents": 25}
    assert texts_in(context.folder, "body") == DOCUMENTS[:25]
    fetched = " ".join(path for _, path, _ in hub.requests if "acme/capped/resolve" in path)
    assert "train-00001" in fetched and "train-00002" not in fetched


def test_an_interrupted_corpus_continues_and_ends_with_the_same_bytes(hub, call, tmp_path):
    hub.add_corpus("acme/long", DOCUMENTS, num_shards=3)
    hub.broken = {"default/train-00002-of-00003.parquet"}
    with pytest.raises(UserError, match="acme/long"):
        call(CORPUS, corpus_context(tmp_path / "a", "acme/long"), patches=SMALL_PARTS)
    hub.broken = {"default/train-00001-of-00003.parquet"}  # Finished, so never asked for again.
    resumed = corpus_context(tmp_path / "a", "acme/long")
    call(CORPUS, resumed, patches=SMALL_PARTS)
    hub.broken = set()
    unbroken = corpus_context(tmp_path / "b", "acme/long")
    call(CORPUS, unbroken, patches=SMALL_PARTS)
    assert texts_in(resumed.folder) == DOCUMENTS
    assert folder_bytes(resumed.folder) == folder_bytes(unbroken.folder)
    assert len(folder_bytes(resumed.folder)) == 9


def test_a_corpus_continues_in_the_middle_of_a_source_file(hub, call, tmp_path):
    commit = hub.add_corpus("acme/single", DOCUMENTS)
    context = corpus_context(tmp_path, "acme/single")
    (obstacle := context.scratch / commit / "part-00002.parquet").mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        call(CORPUS, context, patches=SMALL_PARTS)
    obstacle.rmdir()
    finished = obstacle.with_name("part-00001.parquet").stat().st_ino
    call(CORPUS, context, patches=SMALL_PARTS)
    assert texts_in(context.folder) == DOCUMENTS
    assert (context.folder / "part-00001.parquet").stat().st_ino == finished


def noise(rows, size):
    """Texts that don't compress."""
    draw = random.Random(size)
    return [draw.randbytes(size // 2).hex() for _ in range(rows)]


def served(hub, repo):
    return sum(size for path, size in hub.served.items() if f"{repo}/resolve" in path)


@pytest.mark.parametrize("row_group_size", [1000, 12_000])
def test_stopping_early_in_a_shard_leaves_no_reader_behind(hub, call, tmp_path, row_group_size):
    repo, texts = f"acme/large-{row_group_size}", noise(12_000, 2000)
    shard = parquet_bytes({"text": texts}, row_group_size=row_group_size)
    hub.add_dataset(repo, {"en": {"train": [shard]}})
    context = corpus_context(tmp_path, repo, max_documents=1500)
    threads, _ = call(OBSERVED, CORPUS, context)
    assert texts_in(context.folder) == texts[:1500]
    assert threads == {"MainThread"}  # Any other could outlive the interpreter, and abort it.
    assert served(hub, repo) < len(shard) / 2


def test_only_the_text_column_is_fetched(hub, call, tmp_path):
    texts = noise(4000, 200)
    columns = {"html": noise(4000, 2000), "text": texts, "url": noise(4000, 100)}
    hub.add_dataset("acme/wide", {"en": {"train": [parquet_bytes(columns, row_group_size=700)]}})
    context = corpus_context(tmp_path, "acme/wide")
    call(CORPUS, context)
    assert texts_in(context.folder) == texts
    # The footer, of 64 KiB at least, is read for the columns' names and again for the rows.
    assert 4000 * 200 < served(hub, "acme/wide") < 1.05 * 4000 * 200 + 2 * 65536


def test_small_row_groups_share_requests(hub, call, tmp_path):
    texts = noise(4000, 1000)
    shard = parquet_bytes({"id": range(4000), "text": texts}, row_group_size=40)
    hub.add_dataset("acme/groups", {"en": {"train": [shard]}})
    context = corpus_context(tmp_path, "acme/groups")
    call(CORPUS, context)
    assert texts_in(context.folder) == texts
    assert len([path for _, path, wanted in hub.requests if wanted and "acme/groups" in path]) < 12


def test_a_card_may_filter_rows_and_skip_damaged_files(hub, call, tmp_path):
    shard = parquet_bytes({"text": ["a", "b", "c"], "score": [3, 1, 2]})
    splits = {"en": {"train": [shard, b"not Parquet", shard]}}
    hub.add_dataset("acme/card", splits, filters=[["score", ">", 1]], on_bad_files="skip")
    context = corpus_context(tmp_path, "acme/card")
    call(CORPUS, context)
    assert texts_in(context.folder) == ["a", "c", "a", "c"]


@pytest.mark.parametrize("place", [0.5, 1], ids=["page", "footer"])
def test_a_shard_that_is_damaged_midway_is_named(hub, call, tmp_path, place):
    shard = parquet_bytes({"text": noise(3000, 100)}, row_group_size=1000)
    end = int(place * len(shard))
    damaged = shard[: end - 110_000] + bytes(110_000) + shard[end:]
    hub.add_dataset(f"acme/damaged-{place}", {"en": {"train": [shard, damaged]}})
    with pytest.raises(UserError, match=r"can't be read .*train-00001-of-00002.parquet"):
        call(CORPUS, corpus_context(tmp_path, f"acme/damaged-{place}"))


METRIC_CODE = b"""
import datasets
import evaluate

class Count(evaluate.Metric):
    def _info(self):
        features = datasets.Features({"predictions": datasets.Value("string")})
        return evaluate.MetricInfo(description="", citation="", features=features)
"""


@pytest.mark.parametrize(
    "function",
    [MODEL, LOCATE, CORPUS, TASK, pytest.param(METRIC, marks=pytest.mark.slow)],
    ids=lambda function: function.partition(":")[2],
)
def test_every_request_waits_out_a_rate_limit(hub, call, tmp_path, monkeypatch, function):
    repo = f"acme/{function.partition(':')[2]}"
    hub.add_model(repo, BASICS | {"model.safetensors": b"1"})
    hub.add_corpus(repo, DOCUMENTS)
    hub.commit("space", repo, {"download_metric.py": METRIC_CODE})
    monkeypatch.setattr(hub, "rate_limit", {"RateLimit": '"api";r=0;t=200'})
    monkeypatch.setattr(hub, "refusals", 7)  # More than the library's own retries.
    monkeypatch.setattr(hub, "requests", [])
    argument = repo if function == LOCATE else corpus_context(tmp_path, repo)
    _, waits = call(OBSERVED, function, argument)
    assert len(hub.requests) > 8
    assert waits == [201] * (len(hub.requests) * 7 // 8)


def test_a_rate_limit_that_lasts_ends_with_a_hint(hub, call, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "rate_limit", {"Retry-After": "86400"})
    with pytest.raises(UserError, match=r"limits the rate .* Run again later. Set HF_TOKEN"):
        call(CORPUS, corpus_context(tmp_path, "acme/any"))


def test_a_corpus_of_plain_jsonl_needs_no_card(hub, call, tmp_path):
    lines = b'{"text": "one", "n": 1}\n{"text": null, "n": 2}\n{"text": "three", "n": 3}\n'
    hub.commit("dataset", "acme/plain", {"train.jsonl": lines})
    context = corpus_context(tmp_path, "acme/plain")
    call(CORPUS, context)
    assert texts_in(context.folder) == ["one", "", "three"]
    with pytest.raises(UserError, match=r"no column of text named 'n'.*Choose from: text"):
        call(CORPUS, corpus_context(tmp_path / "b", "acme/plain", text_column="n"))


@pytest.mark.parametrize(
    ("repo", "settings", "message"),
    [
        ("acme/two", {}, "needs a 'subset'. Choose from: english, french"),
        ("acme/two", {"subset": "englsh"}, "no subset 'englsh'. Did you mean 'english'"),
        ("acme/two", {"subset": "french", "split": "test"}, "no split 'test'.*train"),
        ("acme/two", {"subset": "french"}, "no column of text named 'text'.*body"),
        ("acme/script", {}, "is a loading script"),
        ("acme/locked", {}, "is gated"),
        ("acme/absent", {}, "is not at"),
    ],
)
def test_a_wrong_corpus_setting_names_the_valid_ones(hub, call, tmp_path, repo, settings, message):
    splits = {"train": [parquet_bytes({"body": ["a"]})]}
    hub.add_dataset("acme/two", {"english": splits, "french": splits})
    hub.commit("dataset", "acme/script", {"script.py": b"raise SystemExit"})
    hub.add_corpus("acme/locked", ["a"])
    hub.gated.add("acme/locked")
    with pytest.raises(UserError, match=message):
        call(CORPUS, corpus_context(tmp_path, repo, **settings))


def fetch_and_prepare(call, root, repo, task):
    download = attempt_context(root / "download", {"repo": repo, "subset": task, "revision": None})
    call(TASK, download)
    context = attempt_context(root / "prepare", {"task": task}, {"dataset": download.folder})
    return prepare_task(context), context.folder


def test_glue_from_the_hub_is_read_with_all_its_splits(hub, call, tmp_path):
    pairs, unlabelled = [("a", "n/a", 2), ("c", "d", 0)], [("e", "f", -1)]
    mnli = dict.fromkeys(["train", "validation_matched", "validation_mismatched"], pairs)
    mnli |= dict.fromkeys(["test_matched", "test_mismatched"], unlabelled)
    stsb = {"validation": [("a", "b", 3.8)]}
    hub.add_glue("acme/glue", {"mnli": mnli, "stsb": stsb, "ax": {"test": unlabelled}})
    result, folder = fetch_and_prepare(call, tmp_path, "acme/glue", "mnli")
    assert result["rows"] == {split: len(rows) for split, rows in mnli.items()}
    assert load_examples(folder, "validation_matched") == Examples(["a", "c"], ["n/a", "d"], [2, 0])
    assert load_examples(folder, "test_matched") == Examples(["e"], ["f"], None)
    assert fetch_and_prepare(call, tmp_path, "acme/glue", "ax")[0]["rows"] == {"test": 1}
    _, folder = fetch_and_prepare(call, tmp_path, "acme/glue", "stsb")
    assert load_examples(folder, "validation").labels == [3.8]
    fetch_and_prepare(call, tmp_path / "again", "acme/glue", "stsb")
    assert folder_bytes(tmp_path / "again/download/out") == folder_bytes(tmp_path / "download/out")


def test_a_datasets_label_names_win_over_its_ids(hub, call, tmp_path):
    flipped = glue_parquet("sst2", [("good", 0), ("bad", 1)], ["positive", "negative"])
    hub.add_dataset("acme/flipped", {"sst2": {"validation": [flipped]}})
    _, folder = fetch_and_prepare(call, tmp_path, "acme/flipped", "sst2")
    assert load_examples(folder, "validation").labels == [1, 0]
