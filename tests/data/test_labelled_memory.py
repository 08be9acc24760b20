"""A file of examples needs at most four times its size in memory, and has a limit."""

import csv
import json
import random
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from support.step_contexts import attempt_context

from makelm.benchmarks.glue.prepare import prepare_task
from makelm.data.labelled import tables
from makelm.data.labelled.packed_list import PackedList
from makelm.errors import UserError


def write(path, count):
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghij", k=6)) for _ in range(5000)]
    rows = [
        {"sentence": ", ".join(draw.choices(words, k=12)) + " \N{GRINNING FACE}", "label": n % 2}
        for n in range(count)
    ]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        lines = "\n".join(map(json.dumps, rows))
        path.write_text(lines if path.suffix == ".jsonl" else json.dumps(rows))
    return path


def peak_bytes(path):
    context = attempt_context(path.parent, {"task": "sst2"}, {"validation": path})
    tracemalloc.start()
    try:
        prepare_task(context)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
def test_each_further_byte_takes_at_most_four(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("makelm.data.labelled.delimited._HEAD_CHARACTERS", 10_000)
    small, large = (write(tmp_path / f"{count}.{suffix}", count) for count in (800, 2400))
    peak_bytes(small)  # Imports and caches.
    growth = peak_bytes(large) - peak_bytes(small)
    assert growth < 4 * (large.stat().st_size - small.stat().st_size)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_over_the_limit_is_refused_by_its_unpacked_size(tmp_path, monkeypatch, suffix):
    path = write(tmp_path / f"rows.{suffix}", 1000)
    monkeypatch.setattr(tables, "MAX_GIGABYTES", 90_000 / 10**9)
    assert (path.stat().st_size < 90_000) == (suffix == "parquet")
    with pytest.raises(UserError, match=f"rows.{suffix} holds .* the limit for a file of examples"):
        tables.read_table(path, ())


def test_a_packed_list_reads_like_a_list():
    plain = [(number, str(number)) for number in range(200)]
    packed = PackedList(plain)
    for index in (0, 63, 64, 199, -1, 3, slice(60, 130), slice(190, 999), slice(0)):
        assert packed[index] == plain[index]
    assert (len(packed), packed.index((70, "70"))) == (200, 70)
    assert packed != plain[:-1]
    with pytest.raises(IndexError):
        packed[200]
