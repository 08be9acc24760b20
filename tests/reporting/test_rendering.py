"""The report in Chromium, and the tables through pdfLaTeX."""

import shutil
import subprocess

import pytest
from support.browser import open_browser
from support.hostile_names import NAMES

from makelm.reporting.latex import to_latex
from makelm.reporting.protocol import Note
from makelm.reporting.sheets import Sheet

pytestmark = pytest.mark.rendering

LAPTOP, PHONE = 1280, 375
PAPER = r"""\documentclass[twocolumn]{article}
\usepackage{booktabs,graphicx}
\begin{document}
Before. \input{my_glue} \input{bert} \includegraphics[width=5cm]{bert-training-loss} After.
\end{document}
"""


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


def compiled(path):
    """The PDF's text."""
    command = ["pdflatex", "-no-shell-escape", "-interaction=nonstopmode", path.name]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout
    assert "Float too large" not in done.stdout
    command = ["pdftotext", "-layout", path.with_suffix(".pdf"), "-"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_a_cell_leads_to_its_run_and_that_to_its_inputs(browser, hostile, width):
    browser.open(hostile.workdir / "results" / "report.html", width)
    runs = hostile.rows(entry="my_glue", arm="a_b & 50%", selected=True)
    cell = "#entry-2 .sheet tbody tr:nth-child(3) td a"
    assert browser.text(cell).startswith(f"{sum(float(run['value']) for run in runs) / 2:.2f} ±")
    assert browser.text(f"#step-{runs[1]['key']}") == ""
    browser.click(cell)
    assert all(f"{float(run['value']):.2f}" in browser.text(":target") for run in runs)
    browser.click(":target tr:nth-child(2) a")
    text = browser.text(":target")
    assert runs[1]["key"] in text
    assert f"learning_rate: {runs[1]['learning_rate']}" in text
    assert "torch: 1.2.3" in text
    assert "the log of my_glue: bert on sst2 (arm=a_b & 50%" in text
    browser.click(":target li a")
    assert browser.text(":target h2") == "bert (arm=a_b & 50%, pretrain_seed=1)"
    browser.back()
    assert runs[1]["key"] in browser.text(":target")
    browser.click(":target .close")
    browser.click(".graph a:last-of-type")
    assert "best cell of" in browser.text(":target")


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_the_page_fits_the_screen_and_shows_its_plots(browser, hostile, width):
    browser.open(hostile.workdir / "results" / "report.html", width)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    sheets = "[...document.querySelectorAll('.sheet')].map(s => s.getBoundingClientRect().right)"
    assert max(browser.evaluate(sheets)) <= width
    assert min(browser.evaluate("[...document.images].map(image => image.naturalWidth)")) > 0
    assert browser.text("h1") == " ".join(NAMES)
    assert browser.complaints() == []


def test_a_table_compiles_as_it_is(hostile, tmp_path):
    text = compiled(tmp_path / shutil.copy(hostile.workdir / "results" / "my_glue.tex", tmp_path))
    assert all(part in text for part in ("<script>alert(1)</script>", "=1+1", "b & 50%", "±"))
    assert "\\input{y}" in text
    assert "(1) 1 diverged, a test needs two seeds." in text


def test_tables_and_plots_go_into_a_paper(hostile, tmp_path):
    for name in ("my_glue.tex", "bert.tex", "plots/bert-training-loss.pdf"):
        shutil.copy(hostile.workdir / "results" / name, tmp_path)
    (tmp_path / "paper.tex").write_text(PAPER)
    text = " ".join(compiled(tmp_path / "paper.tex").split())
    assert all(part in text for part in ("Table 4", "bert: training loss", "After."))


def test_a_wide_and_long_table_stays_on_its_pages(tmp_path):
    headings = ["model", *(f"task {number}" for number in range(14))]
    lines = [[f"row {row}", *[f"{row}.00 ± 1.00 (n=3)"] * 14] for row in range(200)]
    notes = [Note(f"Note {number} says something at some length.") for number in range(200)]
    (tmp_path / "big.tex").write_text(to_latex([Sheet("big", headings, lines, 1, notes)]))
    text = compiled(tmp_path / "big.tex")
    assert text.count("199.00") == 14
    assert "199 says" in " ".join(text.split())
