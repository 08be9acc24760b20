import json
from urllib.parse import unquote

import pytest
from support.pages import Page
from support.stored_results import MadeUp, anything, classified, fill, held_out, report
from support.studies import Project, tiny_bert, tiny_glue

from makelm.cli.main import main
from makelm.launch.launch import workdir_lock
from makelm.locks import locked
from makelm.metrics.scores import make_scores
from makelm.report.html.sketches import HEIGHT, sketch_curves
from makelm.report.plots import files
from makelm.report.plots.charts import curve, scores_by_tokens
from makelm.report.plots.curves import training_curves
from makelm.results.api import gather_results
from makelm.store.studies import read_record


def results_of(project, make_up=anything):
    plan = fill(project, make_up)
    return gather_results(plan.graph.outline, plan.store)


def test_every_link_leads_somewhere_and_nothing_is_fetched(hostile):
    page, results = Page.of(hostile), hostile.workdir / "results"
    ids = [tag.attributes["id"] for tag in page.tags if "id" in tag.attributes]
    assert len(ids) == len(set(ids))
    links = {tag.attributes["href"] for tag in page.named("a")}
    assert {link[1:] for link in links if link.startswith("#")} - set(ids) == {"closed"}
    assert all((results / unquote(link)).exists() for link in links if not link.startswith("#"))
    assert all(tag.attributes.get("src", "data:").startswith("data:") for tag in page.tags)


def test_every_plot_is_a_pdf_too_with_fonts_that_publishers_take(hostile):
    pdfs = {path.name: path.read_bytes() for path in hostile.workdir.glob("results/plots/*")}
    curves = {f"bert-{name}.pdf" for name in ("training-loss", "learning-rate", "throughput")}
    assert curves < pdfs.keys()
    assert sum("sweep" in name for name in pdfs) == 6
    page = Page.of(hostile)
    assert len(pdfs.keys() - {"findings.pdf"}) == len(page.named("figcaption") + page.named("img"))
    assert "findings.pdf" in pdfs
    assert all(pdf.startswith(b"%PDF") and b"/Type3" not in pdf for pdf in pdfs.values())


def test_compute_adds_up_the_steps(hostile):
    text = " ".join(Page.of(hostile).by_id("compute").text.split())
    assert "bert (pretrain)126.0 h12.0072k" in text


def test_plots_are_capped_with_a_note_and_go_when_switched_off(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PLOTS", 1)
    project = Project(tmp_path, pretrain={"bert": tiny_bert()}, report={})
    results = report(project)
    assert [path.name for path in results.glob("plots/*")] == ["bert-training-loss.pdf"]
    assert "2 more plots" in (results / "report.html").read_text()
    project.study["report"]["plots"] = False
    report(project)
    assert not (results / "plots").exists()
    assert not Page.of(project).named("img")


def test_long_curves_are_thinned_by_averaging():
    history = [{"step": step, "loss": 2.0 * step} for step in range(5)] + [{"step": 5}]
    line = curve([*history, {"step": 6, "loss": float("inf")}], "step", "loss", 3)
    assert (line.x, line.y) == ([0.5, 2.5, 4], [1, 5, 8])


def test_many_arms_are_spread_over_several_plots(tmp_path):
    bert = tiny_bert(matrix={"steps": list(range(1, 13))}, seeds=[0, 1])
    found = results_of(Project(tmp_path, pretrain={"bert": bert}))
    first, second, *_ = training_curves(found.entries[0].built, found.stored)
    assert (first.title, len(first.series)) == ("training loss (1 of 2)", 10)
    assert {name: len(lines) for name, lines in second.series.items()} == {
        "steps=11": 2,
        "steps=12": 2,
    }
    assert first.palette == second.palette == [*first.series, *second.series]


def styles(chart):
    return {
        (name, line.dash, line.is_selected)
        for name, lines in chart.series.items()
        for line in lines
    }


def test_colour_dash_and_panel_each_stand_for_one_axis(tmp_path):
    matrix = {"model.layers": [1, 2, 3], "optimizer": ["adamw", "muon"]}
    bert = tiny_bert(matrix=matrix, grid={"learning_rate": [0.1, 0.2, 0.3]})
    project = Project(tmp_path, pretrain={"bert": bert})
    best = {"adamw": 0.1, "muon": 0.2}
    found = results_of(
        project, lambda run: held_out(3 + (run.grid["learning_rate"] != best[run.arm["optimizer"]]))
    )
    built, baseline = found.entries[0].built, {"optimizer": "adamw"}
    charts = [c for c in training_curves(built, found.stored, baseline) if c.y_label == "loss"]
    assert [chart.title for chart in charts] == [
        f"training loss, model.layers={layers}" for layers in (1, 2, 3)
    ]
    for chart in charts:
        assert styles(chart) == {
            (f"optimizer={name}", f"learning_rate={each}", each == rate)
            for name, rate in best.items()
            for each in (0.1, 0.2, 0.3)
        }


def test_arms_with_grids_of_their_own_keep_their_names_in_the_legend(tmp_path):
    rates = {"adamw": [0.1, 0.2], "muon": [0.3, 0.4]}
    arms = {
        name: {"optimizer": name, "grid": {"learning_rate": own}} for name, own in rates.items()
    }
    project = Project(tmp_path, pretrain={"bert": tiny_bert(matrix={"optimizer": arms})})
    found = results_of(project, lambda run: held_out(run.grid["learning_rate"]))
    chart = next(training_curves(found.entries[0].built, found.stored))
    assert styles(chart) == {
        (f"optimizer={name}", f"learning_rate={rate}", rate == own[0])
        for name, own in rates.items()
        for rate in own
    }


def test_a_runs_own_curve_gives_logged_values_and_keeps_a_spike():
    losses = {step: 2000 - step for step in range(1, 742)} | {300: 9000, 301: float("nan")}
    (sketch,) = sketch_curves([{"step": step, "loss": loss} for step, loss in losses.items()])
    assert (sketch.low, sketch.high, sketch.last, sketch.steps) == (1259, 9000, 1259, (1, 741))
    heights = [int(point.split(",")[1]) for point in sketch.points.split()]
    assert (min(heights), max(heights)) == (0, HEIGHT) and len(heights) < 70


@pytest.mark.parametrize("grid", [{}, {"grid": {"batch_size": [4, 8]}}])
def test_scores_are_plotted_against_the_tokens_of_the_selected_pretraining(tmp_path, grid):
    bert = tiny_bert(snapshots=[4, 2], seeds=[0, 1], **grid)
    if grid:
        del bert["batch_size"]
    glue = tiny_glue(models=["bert/snapshots"])
    project = Project(tmp_path, pretrain={"bert": bert}, finetune={"glue": glue})

    def make_up(run):
        if run.entry == "glue":
            right = {2: 30, 4: 36, "final": 48}[run.arm["pretrain_step"]]
            return classified(run, right + 6 * run.seeds["pretrain_seed"])
        size = run.grid.get("batch_size", 8)
        return held_out(1 / size, tokens=6 * size, snapshots={"2": 2 * size, "4": 4 * size})

    found = results_of(project, make_up)
    (chart,) = scores_by_tokens(found.entries[1].built)
    (line,) = chart.series["bert"]
    assert (line.x, line.y) == ((16, 32, 48), pytest.approx((55, 65, 85)))
    assert line.margins == pytest.approx([5 * 12.706] * 3, rel=1e-4)


def test_a_vae_shows_its_curves_and_interpolations(tmp_path):
    vae = tiny_bert(objective="vae", tokenizer={"train": "bpe", "vocab_size": 300})
    latent = {"benchmark": "vae", "dataset": "text", "models": ["vae"]}
    project = Project(tmp_path, pretrain={"vae": vae}, evaluate={"latent": latent})
    point = {"step": 1, "tokens": 9, "kl": 2.0, "reconstruction": 5.0, "beta": 0.5}

    def make_up(run):
        if run.entry == "vae":
            return MadeUp(held_out(3).result, files={"history.jsonl": f"{json.dumps(point)}\n"})
        scores = make_scores("test", {metric: 1 for _, metric in run.columns}, 9, "sentences")
        sentences = json.dumps([["a cat", "<b>a hat</b>", "a dog"]])
        return MadeUp({"scores": scores}, files={"interpolations.json": sentences})

    report(project, make_up)
    assert "<b>a hat</b>" in [tag.text for tag in Page.of(project).named("li")]
    found = results_of(project)
    titles = [chart.title for chart in training_curves(found.entries[0].built, found.stored)]
    assert titles == ["reconstruction", "KL", "weight of the KL term"]


def test_contamination_shows_its_share_and_its_first_matches(tmp_path):
    project = Project(
        tmp_path,
        pretrain={"bert": tiny_bert()},
        finetune={"glue": tiny_glue()},
        evaluate={"overlap": {"benchmark": "contamination"}},
    )

    def make_up(run):
        if run.entry != "overlap":
            return anything(run)
        scores = make_scores("validation", {"contaminated": 25, "too_short": 0}, 4, "dev")
        return MadeUp({"scores": scores}, {"validation": {"match": [None, "a b c", None, None]}})

    report(project, make_up)
    text = Page.of(project).by_id("entry-3").text
    assert "25.00" in text
    assert "SST-2 validation in text: 1 example" in text
    assert "a b c" in text


def test_a_partial_report_is_made_while_jobs_run(tmp_path, capsys):
    project = Project(tmp_path, pretrain={"bert": tiny_bert(seeds=[0, 1, 2])})
    plan = fill(project, lambda run: None if run.seeds["pretrain_seed"] else anything(run))
    _, running, failed = (run.step for run in plan.graph.outline.runs)
    for step, name, text in [
        (running, "history.jsonl", '{"step": 1, "tokens": 8, "loss": 4.0}\n{"step": 2, "tok'),
        (failed, "failure.txt", "out of memory"),
    ]:
        plan.store.folder(step).mkdir()
        (plan.store.folder(step) / name).write_text(text)
    with workdir_lock(project.workdir), locked(plan.store.lock_path(running)):
        assert main(["report", "--workdir", str(project.workdir)]) == 0
    assert "(n=1, 1 missing, 1 failed)" in capsys.readouterr().out
    page = Page.of(project)
    assert "Partial results: 1 of 3 runs" in page.named("header")[0].text
    assert "running" in page.by_id(f"step-{running.key}").text
    assert "out of memory" in page.by_id(f"step-{failed.key}").text
    found = gather_results(plan.graph.outline, plan.store)
    loss = next(training_curves(found.entries[0].built, found.stored))
    assert [len(line.x) for line in loss.series["bert"]] == [6, 1]
    assert read_record(project.workdir)["key"] is None


def test_a_results_folder_that_cannot_be_written_is_named(tmp_path, capsys):
    project = Project(tmp_path, pretrain={"bert": tiny_bert()})
    fill(project)
    (project.workdir / "results").write_text("mine")
    assert main(["report", "--workdir", str(project.workdir)]) == 2
    assert str(project.workdir / "results") in capsys.readouterr().err
    assert (project.workdir / "results").read_text() == "mine"


def test_a_folder_where_nothing_has_run_is_refused(tmp_path, capsys):
    assert main(["report", "--workdir", str(tmp_path)]) == 2
    assert "no study has run" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
