"""The report in Chromium, and the tables through pdfLaTeX."""

import shutil
import subprocess

import pytest
from support.browser import ESCAPE, open_browser
from support.gpt import tiny_gpt
from support.hostile_names import NAMES
from support.stored_results import DIVERGED, anything, fill, held_out, noise, report
from support.studies import ROOT, Project, tiny_bert, tiny_glue

from makelm.metrics.scores import make_scores
from makelm.report.latex import to_latex
from makelm.report.tables import TextTable
from makelm.results.conditions import Note

pytestmark = pytest.mark.rendering

LAPTOP, PHONE = 1280, 375
OFFSETS = {"adamw": 0, "muon": -0.3, "sgd": 0.5}
ARROWS_IN_BOXES = """[...document.querySelectorAll('.graph .arrow')].filter(arrow => {
    const boxes = [...document.querySelectorAll('.graph rect')].map(r => r.getBoundingClientRect());
    for (let way = 2; way < arrow.getTotalLength(); way += 2) {
        const {x, y} = arrow.getPointAtLength(way).matrixTransform(arrow.getScreenCTM());
        if (boxes.some(b => b.left < x && x < b.right && b.top < y && y < b.bottom)) return true;
    }
}).length"""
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


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    """Muon wins and SGD loses, on a grid of two axes. One run diverged, and one failed."""
    grid = {"learning_rate": [1e-3, 3e-3, 1e-2], "weight_decay": [0, 0.1]}
    bert = tiny_bert(matrix={"optimizer": list(OFFSETS)}, grid=grid, seeds=[0, 1, 2])
    project = Project(
        tmp_path_factory.mktemp("eventful"),
        pretrain={"bert": bert},
        finetune={"glue": tiny_glue(tasks=["sst2", "mrpc"])},
        report={"baseline": {"optimizer": "adamw"}},
    )

    def make_up(run):
        optimizer, seed = run.arm["optimizer"], run.seeds["pretrain_seed"]
        if run.entry == "glue":
            fates = {("sgd", "sst2", 0): DIVERGED, ("muon", "mrpc", 2): None}
            return fates.get((optimizer, run.task, seed), anything(run))
        mistuning = 10 * abs(run.grid["learning_rate"] - 3e-3) + run.grid["weight_decay"]
        return held_out(noise(run).normal(3 + OFFSETS[optimizer] + mistuning, 0.001))

    plan = fill(project, make_up)
    (failed,) = (run.step for run in plan.graph.outline.runs if make_up(run) is None)
    plan.store.folder(failed).mkdir()
    (plan.store.folder(failed) / "failure.txt").write_text("out of memory")
    return report(project, lambda run: None) / "report.html"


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
    assert "best configuration of" in browser.text(":target")


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_the_page_fits_the_screen_and_shows_its_plots(browser, hostile, width):
    browser.open(hostile.workdir / "results" / "report.html", width)
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    sheets = "[...document.querySelectorAll('.sheet')].map(s => s.getBoundingClientRect().right)"
    assert max(browser.evaluate(sheets)) <= width
    assert min(browser.evaluate("[...document.images].map(image => image.naturalWidth)")) > 0
    assert browser.text("h1") == " ".join(NAMES)
    assert browser.complaints() == []


def box(browser, selector):
    return browser.evaluate(
        f"document.querySelector('{selector}').getBoundingClientRect().toJSON()"
    )


@pytest.mark.parametrize(("width", "height"), [(LAPTOP, 720), (PHONE, 667)])
def test_the_first_screen_says_what_won_and_how_sure_that_is(browser, eventful, width, height):
    browser.open(eventful, width, height)
    assert browser.text("#findings h2") == (
        "muon beats adamw on held-out loss; adamw beats sgd on held-out loss."
    )
    assert "95% interval" in browser.text("#findings li.better")
    zero, better, worse = (
        box(browser, f".differences {part}")
        for part in (".zero", ".better circle", ".worse circle")
    )
    assert worse["right"] < zero["left"] < better["left"]
    assert max(box(browser, "#findings li.better")["bottom"], worse["bottom"]) < height
    assert "1 failed (muon) and 1 diverged (sgd)" in browser.text("#findings li.caution")
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    assert browser.text("#entry-1 .best").startswith("2.70")
    browser.click(".differences a.worse")
    assert "optimizer=sgd" in browser.text(":target")


@pytest.mark.parametrize("width", [LAPTOP, PHONE])
def test_lost_runs_and_a_grid_of_two_axes_lead_to_their_runs(browser, eventful, width):
    browser.open(eventful, width)
    for row, state, reason in ((2, "failed", "out of memory"), (3, "diverged", "not finite")):
        browser.click(f"#entry-2 .sheet tr:nth-child({row}) a.lost")
        browser.click(f":target tr:has(.{state}) a")
        assert reason in browser.text(":target")
        browser.click(":target .close")
    assert all(axis in browser.text(".sweep") for axis in ("learning_rate", "weight_decay"))
    browser.click(".sweep .chosen a")
    browser.click(":target td a")
    assert "learning_rate=0.003, weight_decay=0," in browser.text(":target h2")
    labels = "[...document.querySelector(':target .sketches svg').querySelectorAll('text')]"
    assert browser.evaluate(f"{labels}.map(t => t.textContent)") == ["4", "3.167", "step 1", "6"]


def test_a_runs_page_goes_back_to_its_list_and_closes_by_esc_and_backdrop(browser, eventful):
    def open_a_run():
        browser.click("#entry-2 .sheet td a")
        listed = browser.text(":target")
        browser.click(":target td a")
        assert browser.text(":target") != listed
        return listed

    def is_open():
        return browser.evaluate("document.querySelector('.page:target') !== null")

    browser.open(eventful, LAPTOP)
    listed, scrolled = open_a_run(), browser.evaluate("scrollY")
    browser.click(":target .back")
    browser.wait_for("location.hash.startsWith('#cell')")
    assert browser.text(":target") == listed
    browser.press(ESCAPE)
    assert not is_open() and browser.evaluate("scrollY") == scrolled > 0
    open_a_run()
    browser.click_at(LAPTOP // 2, 200)
    assert is_open()
    browser.click_at(20, 200)
    assert not is_open() and browser.complaints() == []


def test_on_a_phone_a_rows_labels_keep_their_columns_names(browser, eventful):
    names = "[...document.querySelectorAll('#entry-1 .sheet tbody th')].slice(0, 2)"
    before = f"{names}.map(th => getComputedStyle(th, '::before').content)"
    browser.open(eventful, PHONE)
    assert browser.evaluate(before) == ['"model "', '"optimizer "']
    browser.open(eventful, LAPTOP)
    assert browser.evaluate(before) == ["none", "none"]


def test_a_tuned_models_score_has_its_tuning_and_no_arrow_crosses_a_box(browser, tmp_path):
    ni = {"benchmark": "ni", "dataset": "ni", "models": ["gpt"]}
    vae = tiny_bert(objective="vae", tokenizer={"train": "bpe", "vocab_size": 300})
    project = Project(
        tmp_path,
        datasets={"ni": {"path": str(ROOT / "samples" / "ni")}},
        pretrain={"bert": tiny_bert(), "gpt": tiny_gpt(), "vae": vae},
        finetune={
            "glue": tiny_glue(grid={"learning_rate": [1e-4, 3e-4]}),
            "instruct": ni
            | {"learning_rate": 0.0123, "max_source_length": 96, "max_target_length": 24},
        },
        evaluate={"latent": {"benchmark": "vae", "dataset": "text", "models": ["vae"]}},
    )

    def make_up(run):
        if run.entry in ("instruct", "latent"):
            return {"scores": make_scores("test", {m: 1 for _, m in run.columns}, 9, "same")}
        return anything(run)

    browser.open(report(project, make_up) / "report.html", LAPTOP)
    assert browser.evaluate("document.querySelectorAll('.graph .arrow').length") > 10
    assert browser.evaluate(ARROWS_IN_BOXES) == 0
    browser.evaluate("document.querySelector('.graph .arrow').setAttribute('d', 'M0 0L900 300')")
    assert browser.evaluate(ARROWS_IN_BOXES) == 1
    browser.click("#entry-5 .sheet td a")
    browser.click(":target td a")
    assert "learning_rate: 0.0123" in browser.text(":target")
    browser.click(":target .tuning")
    assert "/store/finetune/" in browser.evaluate("document.querySelector(':target p a').href")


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
    (tmp_path / "big.tex").write_text(to_latex([TextTable("big", headings, lines, 1, notes)]))
    text = compiled(tmp_path / "big.tex")
    assert text.count("199.00") == 14
    assert "199 says" in " ".join(text.split())
