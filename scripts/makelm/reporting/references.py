"""Published scores, for the few tables whose protocol is exactly theirs."""

from makelm.reporting.cells import Column
from makelm.reporting.tables import EntryTable

SOURCE = "Published rows are from the README of github.com/yizhongw/Tk-Instruct."
# ROUGE-L over the first 100 instances of every test task, by track. GLUE's published scores come
# from its test server, so none of them belongs beside a dev score.
_NI = {
    "default": {
        "copy_input": 14.20,
        "copy_demo": 28.54,
        "T5-LM 11B": 30.16,
        "T0 11B": 32.28,
        "GPT-3": 45.05,
        "InstructGPT": 52.06,
        "Tk-Instruct 3B": 54.33,
        "Tk-Instruct 11B": 60.07,
    },
    "xlingual": {
        "copy_input": 5.44,
        "copy_demo": 50.31,
        "GPT-3": 51.20,
        "InstructGPT": 53.74,
        "mTk-Instruct 3B": 56.72,
    },
}


def published_scores(built: EntryTable) -> dict[Column, dict[str, float]]:
    """Only for a column whose every score is on the whole official test set of one track."""
    found = {}
    for column in built.columns:
        if built.table.family == "ni" and column[1:] == ("test", "rougeL"):
            cells = [row.cells[column] for row in built.rows if column in row.cells]
            tracks = {
                score.get("track") if score.get("official") else None
                for cell in cells
                for score in cell.scores
            }
            if len(tracks) == 1 and (track := tracks.pop()) in _NI:
                found[column] = _NI[track]
    return found
