"""GLUE files give the same examples in every form, or a message that names the place."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.hub_server import glue_parquet
from support.step_contexts import attempt_context

from makelm.benchmarks.glue.examples import Examples, load_examples
from makelm.benchmarks.glue.glue_files import read_glue_file
from makelm.benchmarks.glue.prepare import prepare_task
from makelm.benchmarks.glue.tasks import ALL_TASKS
from makelm.errors import UserError

SAMPLES = Path(__file__).parents[2] / "samples" / "glue"
REAL_ROWS = {
    "cola": [8551, 1043, 1063],
    "sst2": [67349, 872, 1821],
    "mrpc": [3668, 408, 1725],
    "stsb": [5749, 1500, 1379],
    "qqp": [19496, 4000],
    "mnli": [9999, 9815, 1000],
    "qnli": [9999, 5463, 5463],
    "rte": [2490, 277, 3000],
    "wnli": [635, 71, 146],
    "ax": [1104],
}
HEADER = ["sentence1", "sentence2", "label"]
ROWS = [
    ['"Stop, he said', "n/a", 1],
    ["a café; open", "null", 0],
    ['all "quoted" words', 'it ends so"', 1],
    ['"Whole"', "007", 0],
]
CLEAN = Examples(*map(list, zip(*ROWS, strict=True)))
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def bare(rows, end="\n"):
    return "".join("\t".join(map(str, row)) + end for row in rows)


def written(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def read(folder, content, task="rte", needs_labels=True):
    (folder / "file").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_glue_file(folder / "file", ALL_TASKS[task], needs_labels=needs_labels).examples


def prepare(root, task, paths):
    context = attempt_context(root, {"task": task}, paths)
    return prepare_task(context), context.folder


@pytest.mark.parametrize("task", REAL_ROWS)
def test_every_real_file_has_its_known_number_of_rows(shared, tmp_path, task):
    result, folder = prepare(tmp_path, task, {"dataset": shared / "data/glue"})
    assert list(result["rows"].values()) == REAL_ROWS[task]
    partial = {"qqp": ["train", "validation"], "mnli": ["train", "validation_mismatched"]}
    unofficial = [split for split, official in result["official"].items() if not official]
    assert unofficial == (partial | {"qnli": ["train"]}).get(task, [])
    for split in result["rows"]:
        assert (load_examples(folder, split).labels is None) == (split == "test")


@pytest.mark.parametrize(
    ("name", "task", "rows", "column", "quoting"),
    [
        ("QQP/dev.tsv", "qqp", 4000, 4, csv.QUOTE_MINIMAL),
        ("MNLI/train.tsv", "mnli", 9999, 9, csv.QUOTE_NONE),
        ("MNLI/original_rows/train.tsv", "mnli", 480, 9, csv.QUOTE_NONE),
        ("MRPC/msr_paraphrase_train.txt", "mrpc", 4076, 4, csv.QUOTE_NONE),
        ("MRPC/msr_paraphrase_test.txt", "mrpc", 1725, 4, csv.QUOTE_NONE),
        ("STS-B/dev.tsv", "stsb", 1500, 8, csv.QUOTE_NONE),
    ],
)
def test_real_text_keeps_its_quotes(shared, name, task, rows, column, quoting):
    path = shared / "data/glue" / name
    with path.open(encoding="utf-8-sig", newline="") as file:
        expected = [row[column].strip() for row in csv.reader(file, "excel-tab", quoting=quoting)]
    examples = read_glue_file(path, ALL_TASKS[task], needs_labels=True).examples
    assert (len(examples), examples.second) == (rows, expected[1:])


@pytest.mark.parametrize("name", ["RTE", "WNLI", "CoLA", "SST-2", "MRPC", "STS-B", "QNLI"])
def test_a_real_file_is_read_as_no_other_task(shared, tmp_path, name):
    content = (shared / "data/glue" / name / "dev.tsv").read_bytes()
    for task in ALL_TASKS.values():
        if task.title != name:
            with pytest.raises(UserError):
                read(tmp_path, content, task.name)


NAMED = [[*row[:2], ("entailment", "Not Entailment")[row[2]]] for row in ROWS]
FORMS = {
    "bare quotes": bare([HEADER, *ROWS]),
    "label names": bare([HEADER, *NAMED]),
    "labels as floats": bare([HEADER, *([*row[:2], float(row[2])] for row in ROWS)]),
    "labels in exponent form": bare([HEADER, *([*row[:2], f"{row[2]}E+00"] for row in ROWS)]),
    "pandas' numbers for names": written([[0, 1, 2], *ROWS]),
    "no header": bare(ROWS),
    "no header, an index": bare([number, *row] for number, row in enumerate(NAMED)),
    "no header, label first": written([row[2], *row[:2]] for row in ROWS),
    "BOM and CRLF": "\ufeff" + bare([HEADER, *ROWS], "\r\n"),
    "CR": bare([HEADER, *ROWS], "\r"),
    "UTF-16": bare([HEADER, *ROWS]).encode("utf-16"),
    "Windows-1252": bare([HEADER, *ROWS]).encode("cp1252"),
    "a title": bare([["RTE, my sample"], [], HEADER, *ROWS]),
    "a padded title": written([["Sample", "", ""], ["Made", "today", ""], HEADER, *ROWS]),
    "empty rows": bare([[], HEADER, ROWS[0], ["", "", ""], [" "], *ROWS[1:], []]),
    "joined files": bare([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "order and case": bare([["LABEL", "Sentence 2", "Sentence1"], *(row[::-1] for row in ROWS)]),
    "ragged": bare([[*HEADER, "note"], [*ROWS[0], "seen"], [*ROWS[1], "", ""], *ROWS[2:]]),
    "escaped TSV": written([HEADER, *ROWS], delimiter="\t"),
    "all quoted": written([HEADER, *ROWS], delimiter="\t", quoting=csv.QUOTE_ALL),
    "padded CSV": "".join(
        ", ".join(written([[c]]).strip() for c in r) + "\n" for r in [HEADER, *ROWS]
    ),
    "CSV": written([HEADER, *ROWS]),
    "semicolons": written([HEADER, *ROWS], delimiter=";"),
    "Excel's hint": "sep=;\r\n" + written([HEADER, *ROWS], delimiter=";"),
    "JSON": json.dumps(RECORDS, indent=1),
    "wrapped JSON": json.dumps({"version": 1, "data": RECORDS}),
    "JSON columns": json.dumps({name: [record[name] for record in RECORDS] for name in HEADER}),
    "pandas JSON": json.dumps({n: {i: r[n] for i, r in enumerate(RECORDS)} for n in HEADER}),
    "JSONL": "\n\n".join(map(json.dumps, RECORDS)),
    "Parquet": glue_parquet("rte", ROWS),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == CLEAN


@pytest.mark.parametrize(
    ("delimiter", "texts"), [("\t", ['"one', "two", 'three"']), (",", ["one,1\ntwo,0\nthree"])]
)
def test_rows_between_two_quotes_are_rows_in_tsv_and_a_cell_in_csv(
    tmp_path, caplog, delimiter, texts
):
    text = 'sentence|label\n"one|1\ntwo|0\nthree"|1\n'.replace("|", delimiter)
    assert read(tmp_path, text, "sst2").first == texts
    assert "line 2: lines that look like rows stand between two quotes" in caplog.text


LIKE_ROWS = st.lists(st.sampled_from(["a", "1", "0", ",", ";", "\n", '"', ", ", '" ']), max_size=6)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(LIKE_ROWS.map("".join), min_size=1, max_size=4), st.sampled_from(",;"))
def test_csv_is_taken_as_parsed_however_much_its_cells_look_like_rows(
    tmp_path_factory, cells, delimiter
):
    texts = [f"x{cell}{delimiter}1\ny" for cell in cells]
    text = written([["sentence", "label"], *([one, 0] for one in texts)], delimiter=delimiter)
    assert read(tmp_path_factory.getbasetemp(), text, "sst2").first == texts


@pytest.mark.parametrize("form", ["JSON", "wrapped JSON", "JSONL"])
def test_json_is_the_same_wherever_its_blocks_end(tmp_path, monkeypatch, form):
    for size in range(1, 40):
        monkeypatch.setattr("makelm.data.labelled.tables._BLOCK_CHARACTERS", size)
        assert read(tmp_path, FORMS[form]) == CLEAN


@pytest.mark.parametrize("first", ["text", "label", "sentence"])
@pytest.mark.parametrize("position", [0, 1])
def test_a_text_that_reads_like_a_column_name_is_no_header(tmp_path, first, position):
    rows = [["fine", 1], ["dull", 0]]
    rows.insert(position, [first, 1])
    assert read(tmp_path, bare(rows), "sst2").first == [row[0] for row in rows]


def test_a_single_column_is_not_cut_at_its_commas(tmp_path):
    examples = read(tmp_path, "sentence\nslow, dull\nwarm, fine\n", "sst2", needs_labels=False)
    assert examples == Examples(["slow, dull", "warm, fine"], None, None)


TEXT = st.text('ab ,;|"\t\n\u2028é', min_size=1, max_size=8).map(lambda text: f"x{text}y")


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(TEXT, TEXT, st.integers(0, 1)), min_size=1, max_size=5),
    st.sampled_from("\t,;"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter, quoting):
    text = written([HEADER, *rows], delimiter=delimiter, quoting=quoting)
    expected = Examples(*map(list, zip(*rows, strict=True)))
    assert read(tmp_path_factory.getbasetemp(), text) == expected


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*HEADER, *'\t,;"\n\r{}[]:10a ', '{"label":', "\x0c"])))
def test_no_text_crashes_the_reader(tmp_path_factory, pieces):
    try:
        examples = read(tmp_path_factory.getbasetemp(), "".join(pieces))
    except UserError as error:
        assert "file" in str(error)
    else:
        assert len(examples.first) == len(examples.second) == len(examples.labels) > 0


def test_scores_have_one_fingerprint_as_tsv_decimal_commas_and_float32(tmp_path):
    forms = [
        b"sentence1\tsentence2\tscore\na \tb\t3.800\nc\td\t2.333\n",
        b"Sentence1;Sentence2;Score\na;b;3,800\nc;d;2,333\n",
        glue_parquet("stsb", [("a ", "b", 3.8), ("c", "d", 2.333)]),
        glue_parquet("stsb", [("a", "b", 3.8), ("c", "d", 2.334)]),
    ]
    fingerprints = []
    for content in forms:
        (tmp_path / "dev").write_bytes(content)
        result, _ = prepare(tmp_path, "stsb", {"validation": tmp_path / "dev"})
        fingerprints.append(result["fingerprints"]["validation"])
    assert fingerprints[0] == fingerprints[1] == fingerprints[2] != fingerprints[3]


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("rte", bare([HEADER, ROWS[0], ["a", "b", "neutral"]]), "line 3: 'neutral' is not a label"),
        ("rte", bare([HEADER, ROWS[0], ["a", "b", 2]]), "line 3: '2' is not a label"),
        ("rte", bare([HEADER, ROWS[0], ["a", "b", -1]]), "line 3: '-1' is not a label"),
        ("rte", bare([HEADER, ROWS[0], ["a", "b", ""]]), "line 3: the label is missing"),
        ("rte", bare([HEADER, ROWS[0], ["a", 1]]), "line 3: this row has 2 cells where 3"),
        ("rte", bare([["a", "b"], *ROWS[1:]]), "line 1: this row has 2 cells where 3"),
        ("sst2", "label,sentence\n1,fine\n0,slow, dull\n", "line 3: this row has 3 cells"),
        ("sst2", 'sentence,label\n"a, b",1\n"open,0\nc,1\n', "line 3: a quote"),
        ("sst2", '{"sentence": "a", "label": 1}\n{"sentence": ', "line 2: broken JSON"),
        ("sst2", '[{"sentence": "a", "label": 1}\n', "line 2: broken JSON .a comma or the list's"),
        ("sst2", '[{"sentence": "a", "label": 1},]', "line 1: broken JSON"),
        ("sst2", '[{"sentence": "a", "label": 1}]\n[]', "line 2: broken JSON .more follows"),
        ("sst2", '{"data": [\n{"sentence": "a"},\n{"sentence" 1}]}', "delimiter in line 3"),
        (
            "sst2",
            '{"sentence": "a"}\n{"sentence": "b", "label": 1}',
            "line 1: the label is missing",
        ),
        ("sst2", '{"sentence": "a", "label": [1]}', r"record 1: 'label' holds \[1\], a list or"),
        ("sst2", '{"sentence": "a", "label": 1, "label": 0}', "'label' is given twice"),
        ("sst2", '[{"sentence": null, "label": 1}]', "record 1: 'sentence' has no value"),
        ("sst2", "sentence,label,label\na,1,0\n", "two columns named 'label'"),
        ("sst2", "question\tsentence\tlabel\na\tb\t1\n", "Is it a file of QNLI"),
        ("sst2", "sentence\tlabel\n", "a header but no rows"),
        ("sst2", "sentence,label\n,1\n,0\n", "'sentence' is empty in every row"),
        ("sst2", "\n", "has no rows"),
        ("sst2", b"PK\x03\x04", "Excel workbook"),
        ("sst2", b"PAR1 cut off", "damaged Parquet"),
        ("rte", glue_parquet("mrpc", ROWS), "row 1: 'equivalent' is not a label"),
        ("stsb", bare([HEADER, ["a", "b", 7]]), "line 2: '7' is not a score from 0 to 5"),
        ("stsb", bare([HEADER, *ROWS * 15]), "only the labels 0 and 1"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(tmp_path, task, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, task)


def test_a_sorted_test_file_is_put_back_in_the_order_of_its_index(tmp_path):
    (tmp_path / "ax.tsv").write_text("index\tsentence1\tsentence2\n1\ta\tb\n0\tc\td\n")
    _, folder = prepare(tmp_path, "ax", {"test": tmp_path / "ax.tsv"})
    assert load_examples(folder, "test") == Examples(["c", "a"], ["d", "b"], None)


def test_a_task_needs_its_dev_split(tmp_path):
    with pytest.raises(UserError, match="SST-2 has no validation file"):
        prepare(tmp_path, "sst2", {"train": SAMPLES / "SST-2/train.tsv"})


@pytest.mark.parametrize(("task", "rows"), [("sst2", 100), ("mrpc", 50), ("stsb", 50)])
def test_the_samples_load_and_no_dev_sentence_is_in_train(tmp_path, task, rows):
    _, folder = prepare(tmp_path, task, {"dataset": SAMPLES})
    train, dev = (load_examples(folder, split) for split in ("train", "validation"))
    assert len(set(dev.first) - set(train.first)) == rows
    assert set(dev.labels) == set(train.labels)
