"""What looks like a number stays as it is written where text is expected."""

from support.studies import write_corpus

from makelm.planning.graph import build_graph
from makelm.report.write import pinned_study
from makelm.store.store import Store

STUDY = """\
datasets:
  1.10: {path: 2024.10, note: 1e5}
  1e3: {path: 2024.1, note: 1_000}
pretrain:
  bert:
    objective: mlm
    tokenizer: {train: wordpiece}
    model: tiny
    steps: 1e2
    matrix: {data: {new: {corpus: 1.10}, both: {corpus: [1.10, 1e3]}}}
"""


def test_names_paths_and_notes_also_in_the_pinned_study(tmp_path):
    for seed, name in enumerate(("2024.10", "2024.1")):
        write_corpus(tmp_path / name, seed=seed)
    text = STUDY
    for _ in range(2):
        (tmp_path / "study.yaml").write_text(text)
        graph = build_graph(tmp_path / "study.yaml", tmp_path)
        outline = graph.outline
        assert outline.tables[0].notes[-2:] == ("1e5", "1_000")
        assert [run.task for run in outline.runs] == ["1.10", "1.10+1e3"]
        assert list(outline.source.data["pins"]["files"]) == ["2024.1", "2024.10"]
        assert graph.steps[outline.runs[0].step.key].settings["steps"] == 100
        text = pinned_study(outline, Store(tmp_path))
