import csv

import pytest
from scipy import stats
from support.stored_results import DIVERGED, MadeUp, anything, classified, held_out, report
from support.studies import Project, tiny_bert, tiny_glue, write_corpus

from makelm.errors import UserError

OPTIMIZERS = {"optimizer": ["adamw", "lamb"]}
LOSSES = {"adamw": [3.0, 3.2, 3.1], "lamb": [3.3, 3.6, 3.3]}


def lines(results, entry, **wanted):
    with (results / f"{entry}.csv").open(newline="") as handle:
        rows = list(csv.DictReader(handle))
    return [row for row in rows if all(row[name] == value for name, value in wanted.items())]


def two_optimizers(folder, seeds=(0, 1, 2), glue=None, matrix=OPTIMIZERS):
    return Project(
        folder,
        pretrain={"bert": tiny_bert(matrix=matrix, seeds=list(seeds))},
        **({} if glue is None else {"finetune": {"glue": tiny_glue(**glue)}}),
        report={"baseline": {"optimizer": "adamw"}, "plots": False},
    )


def loss_of(run):
    return held_out(LOSSES[run.arm["optimizer"]][run.seeds["pretrain_seed"]])


def tuned(make_up):
    return lambda run: loss_of(run) if run.entry == "bert" else make_up(run)


def test_cells_and_differences_are_those_of_the_t_test(tmp_path):
    results = report(two_optimizers(tmp_path), loss_of)
    (line,) = lines(results, "bert", optimizer="lamb")
    expected = stats.ttest_rel(LOSSES["lamb"], LOSSES["adamw"])
    figures = [float(line[name]) for name in ("difference_low", "difference_high", "p")]
    assert figures == pytest.approx([*expected.confidence_interval(), expected.pvalue])
    text = (results / "bert.md").read_text()
    assert "3.4000 ± 0.4303 (n=3)" in text
    assert "| +0.3000    | [+0.0516, +0.5484] | 0.035 | 0.035* | 3" in text
    assert "fixed model" not in text


def test_a_table_can_show_standard_deviations_and_its_differences_keep_their_interval(tmp_path):
    project = two_optimizers(tmp_path)
    project.study["report"]["spread"] = "sd"
    text = (report(project, loss_of) / "bert.md").read_text()
    assert f"3.4000 ± {stats.tstd(LOSSES['lamb']):.4f} (n=3)" in text
    assert "Mean ± the standard deviation over" in text and "[+0.0516, +0.5484]" in text


def test_signal_to_noise_is_along_the_baselines_axis(tmp_path):
    def make_up(run):
        return held_out(loss_of(run).result["scores"][0]["value"] + 5 * run.arm["model.layers"])

    matrix = {"model.layers": [1, 2], **OPTIMIZERS}
    results = report(two_optimizers(tmp_path, matrix=matrix), make_up)
    # For two arms it is Cohen's d.
    expected = stats.ttest_ind(LOSSES["lamb"], LOSSES["adamw"]).statistic * (2 / 3) ** 0.5
    assert float(lines(results, "bert")[0]["signal_to_noise"]) == pytest.approx(expected)
    assert rf"signal / noise &  &  & {expected:.1f} \\" in (results / "bert.tex").read_text()


def test_a_baseline_is_compared_within_each_level_of_the_other_axes(tmp_path):
    project = two_optimizers(tmp_path, matrix={"corpus": ["text", "other"], **OPTIMIZERS})
    project.study["datasets"]["other"] = {"path": str(write_corpus(tmp_path / "b.txt", seed=1))}

    def make_up(run):
        loss = loss_of(run).result["scores"][0]["value"]
        return held_out(loss * (2 if run.task == "other" else 1), fingerprint=run.task)

    results = report(project, make_up)
    found = {line["corpus"]: line for line in lines(results, "bert", optimizer="lamb")}
    assert [float(line["difference"]) for line in found.values()] == pytest.approx([0.3, 0.6])
    assert found["other"]["baseline"] == "bert (corpus=other, optimizer=adamw)"
    assert float(found["text"]["p_holm"]) == pytest.approx(2 * float(found["text"]["p"]))
    assert "(n=3) [b]" in (results / "bert.md").read_text()


def test_losses_on_other_held_out_sets_are_not_compared(tmp_path):
    results = report(two_optimizers(tmp_path), lambda run: held_out(3, run.arm["optimizer"]))
    (line,) = lines(results, "bert", optimizer="lamb")
    assert (line["difference"], line["p"]) == ("", "")
    assert "different examples or tokenizer" in line["difference_remarks"]


def test_the_replicate_is_the_pretraining_seed(tmp_path):
    def make_up(run):
        return classified(run, 30 + 6 * run.seeds["pretrain_seed"] + 6 * run.seeds["seed"])

    results = report(two_optimizers(tmp_path, glue={"seeds": [0, 1]}), tuned(make_up))
    (line,) = lines(results, "glue", optimizer="lamb")
    assert (line["seeds"], line["replicate"]) == ("3", "pretrain_seed")
    expected = stats.ttest_1samp([55, 65, 75], 0).confidence_interval()
    assert [float(line["low"]), float(line["high"])] == pytest.approx(expected)
    assert (line["difference"], line["p"], line["difference_remarks"]) == ("0.0", "", "identical")


def test_with_one_pretraining_the_claim_is_about_that_model(tmp_path):
    results = report(two_optimizers(tmp_path, seeds=[0], glue={"seeds": [0, 1, 2]}))
    (line,) = lines(results, "glue", optimizer="lamb")
    assert (line["replicate"], line["difference_seeds"]) == ("seed", "3")
    assert 0 < float(line["p"]) <= 1
    assert "about that fixed model only" in (results / "glue.md").read_text()
    (line,) = lines(results, "bert", optimizer="lamb")
    assert (line["p"], line["difference_remarks"]) == ("", "a test needs two seeds")


def test_seeds_that_agree_still_leave_the_doubt_about_examples(tmp_path):
    def make_up(run):
        return classified(run, 42 if run.arm["optimizer"] == "lamb" else 40)

    results = report(two_optimizers(tmp_path, glue={}), tuned(make_up))
    (line,) = lines(results, "glue", optimizer="lamb")
    expected = stats.ttest_1samp([100] * 2 + [0] * 58, 0).pvalue
    assert float(line["p"]) == pytest.approx(expected, abs=0.03)
    assert line["remarks"] == "no variance"


def test_constant_predictions_show_as_such(tmp_path):
    project = two_optimizers(tmp_path, glue={"tasks": ["stsb", "mrpc"]})
    results = report(project, tuned(lambda run: classified(run, predictions=[1] * 60)))
    text = (results / "glue.md").read_text()
    assert "0.00 (n=3, constant, no variance)" in text
    assert "constant predictions, identical" in text
    assert "nan" not in text.lower()
    assert not any(line["p"] for line in lines(results, "glue"))


def test_diverged_and_missing_runs_are_shown_and_unpair_their_seed(tmp_path):
    def make_up(run):
        fate = (run.arm["optimizer"], run.seeds["pretrain_seed"])
        return {("lamb", 0): DIVERGED, ("adamw", 3): None}.get(fate, held_out(3 + fate[1] / 8))

    project = two_optimizers(tmp_path, seeds=[0, 1, 2, 3])
    results = report(project, make_up)
    text = (results / "bert.md").read_text()
    assert "(n=3, 1 diverged)" in text
    assert "(n=3, 1 missing)" in text
    assert "Diverged (1): bert (optimizer=lamb, pretrain_seed=0)" in text
    (line,) = lines(results, "bert", optimizer="lamb")
    assert (line["difference"], line["difference_seeds"]) == ("0.0", "2")
    assert [len(project.rows(status=status)) for status in ("diverged", "missing")] == [1, 1]
    assert "Partial results: 7 of 8" in (results / "summary.txt").read_text()


def test_hyperparameters_are_selected_on_the_mean_and_an_edge_is_noted(tmp_path):
    right = {1e-4: [57, 21], 2e-4: [36, 36], 3e-4: [42, 45]}
    glue = tiny_glue(grid={"learning_rate": list(right)}, seeds=[0, 1])
    project = Project(tmp_path, pretrain={"bert": tiny_bert()}, finetune={"glue": glue})

    def make_up(run):
        if run.entry == "bert":
            return anything(run)
        return classified(run, right[run.grid["learning_rate"]][run.seeds["seed"]])

    results = report(project, make_up)
    (line,) = lines(results, "glue")
    assert (float(line["mean"]), line["chosen"]) == (72.5, "learning_rate=0.0003")
    heading, _, row = (results / "glue.md").read_text().splitlines()[2:5]
    assert [text.split("|")[-2].strip() for text in (heading, row)] == [
        "chosen learning_rate",
        "0.0003",
    ]
    assert "At the grid's edge (highest learning_rate)" in (results / "glue.md").read_text()
    assert "(highest learning_rate): a better one" in (results / "report.html").read_text()


def test_neither_a_tie_nor_a_task_of_ones_own_draws_a_warning(tmp_path):
    (rows := tmp_path / "rows.csv").write_text("text,label\nFine.,good\nDull.,bad\n")
    own = {"reviews": {"train": str(rows), "validation": str(rows)}}
    glue = tiny_glue(
        tasks=["sst2", "reviews"], custom_tasks=own, grid={"learning_rate": [1e-4, 2e-4, 3e-4]}
    )
    project = Project(
        tmp_path, pretrain={"bert": tiny_bert()}, finetune={"glue": glue}, report={"plots": False}
    )
    results = report(
        project, lambda run: anything(run) if run.entry == "bert" else classified(run, 40)
    )
    text = (results / "glue.md").read_text()
    assert "Not the official set (SST-2 validation)," in text
    assert "glue: chosen hyperparameters" in text and "edge" not in text


def test_the_summary_counts_the_warnings_that_it_has_no_room_for(tmp_path):
    def make_up(run):
        made = anything(run)
        made.result["warnings"] = [f"Trouble {number}." for number in range(6)]
        return made

    results = report(
        Project(tmp_path, pretrain={"bert": tiny_bert()}, report={"plots": False}), make_up
    )
    summary = (results / "summary.txt").read_text()
    assert summary.count("Trouble") == 4 and "and 2 more notes in bert.md" in summary
    assert (results / "bert.md").read_text().count("Trouble") == 6


def test_an_unfinished_grid_shows_no_score(tmp_path):
    glue = tiny_glue(grid={"learning_rate": [1e-4, 2e-4]})
    project = Project(tmp_path, pretrain={"bert": tiny_bert()}, finetune={"glue": glue})
    results = report(project, lambda run: None if 2e-4 in run.grid.values() else anything(run))
    (line,) = lines(results, "glue")
    assert (line["mean"], line["remarks"]) == ("", "not selected yet, 1 missing")


def test_the_average_takes_each_task_once_and_needs_all_its_runs(tmp_path):
    def make_up(run):
        if (run.arm["optimizer"], run.task, run.seeds["pretrain_seed"]) == ("lamb", "sst2", 0):
            return DIVERGED
        return classified(run, 30 if run.task == "mrpc" else 60)

    results = report(two_optimizers(tmp_path, glue={"tasks": ["sst2", "mrpc"]}), tuned(make_up))
    whole, broken = lines(results, "glue", metric="average")
    assert float(whole["mean"]) == 75
    assert (broken["mean"], broken["remarks"]) == ("", "incomplete")


def test_a_score_from_a_model_that_was_since_rebuilt_is_not_shown(tmp_path):
    project = two_optimizers(tmp_path, seeds=[0], glue={})
    report(project)
    plan = project.plan()
    run = next(run for run in plan.graph.outline.runs if run.arm["optimizer"] == "lamb")
    path = plan.store.folder(run.step) / "manifest.json"
    path.write_text(path.read_text().replace(plan.manifests[run.step.key].digest, "rebuilt"))
    results = report(project, lambda run: None)
    (line,) = lines(results, "glue", optimizer="lamb")
    assert (line["mean"], line["remarks"]) == ("", "1 stale")


def test_what_a_run_warns_of_stands_beneath_the_table(tmp_path):
    def make_up(run):
        warnings = ["It collapsed."] if run.arm["optimizer"] == "lamb" else []
        return MadeUp(loss_of(run).result | {"warnings": warnings, "notes": ["Some were cut."]})

    text = (report(two_optimizers(tmp_path), make_up) / "bert.md").read_text()
    assert "- optimizer=lamb: It collapsed.\n" in text
    assert "- Some were cut.\n" in text
    assert "over seeds only" in text


def test_runs_are_linked_by_name(tmp_path):
    results = report(two_optimizers(tmp_path, seeds=[0], glue={}))
    link = results / "runs" / "glue-task=sst2-optimizer=lamb-pretrain_seed=0-seed=0"
    assert "on sst2 (optimizer=lamb" in (link / "log.txt").read_text()
    assert not link.readlink().is_absolute()


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        ({"optimiser": "adamw"}, "no table has the axis 'optimiser'.*optimizer"),
        ({"optimizer": "adam"}, "no arm has optimizer=adam.*adamw"),
        ({"learning_rate": 1e-4}, "Move it to 'matrix'"),
        ("adamw", "name the axis too"),
    ],
)
def test_a_baseline_that_names_no_arm_is_refused_before_anything_runs(tmp_path, baseline, message):
    project = two_optimizers(tmp_path, glue={"grid": {"learning_rate": [1e-4, 2e-4]}})
    project.study["report"]["baseline"] = baseline
    with pytest.raises(UserError, match=message):
        project.plan()


@pytest.mark.parametrize(
    ("glue", "is_meant"),
    [
        ({"submission": True}, True),
        ({"tasks": ["sst2", "mrpc", "stsb", "rte", "cola"]}, True),
        ({}, False),
    ],
)
def test_why_there_is_no_zip_is_told_to_the_user_and_not_to_a_papers_reader(
    tmp_path, glue, is_meant
):
    project = two_optimizers(tmp_path, seeds=[0], glue=glue)
    for task in ("SST-2", "MRPC", "STS-B", "RTE", "CoLA"):  # Made-up runs don't read them.
        for split in ("train", "dev"):
            write_corpus(tmp_path / "glue" / task / f"{split}.tsv", documents=1)
    project.study["datasets"]["glue"] = {"path": "glue"}
    results = report(project)
    names = ("summary.txt", "report.html", "glue.md", "glue.tex")
    told = [name for name in names if "No submission zip" in (results / name).read_text()]
    assert told == ["summary.txt", "report.html"] * is_meant


@pytest.mark.parametrize("per_task", [{}, {"mrpc": {"learning_rate": 1e-4}}])
def test_a_setting_varied_in_pretraining_and_in_a_grid_keeps_its_rows_and_baseline(
    tmp_path, per_task
):
    glue = {
        "tasks": ["sst2", "mrpc"],
        "grid": {"learning_rate": [1e-4, 2e-4]},
        "per_task": per_task,
    }
    project = two_optimizers(tmp_path, [0, 1], glue, matrix={"learning_rate": [1e-3, 2e-3]})
    project.study["report"]["baseline"] = {"learning_rate": 1e-3}
    found = lines(report(project), "glue", **{"bert.learning_rate": "0.002"})
    assert [line["task"] for line in found] == ["sst2", "mrpc", "mrpc", "partial (2 of 9)"]
    assert {line["baseline"] for line in found} == {"bert (bert.learning_rate=0.001)"}


def test_a_users_own_file_of_a_results_name_is_kept(tmp_path):
    project = two_optimizers(tmp_path, seeds=[0])
    (project.workdir / "results").mkdir(parents=True)
    (project.workdir / "results" / "bert.csv").write_text("last year's scores")
    report(project)
    results = report(project)
    assert {path.name: path.read_text() for path in results.glob("*.before-*")} == {
        "bert.before-1.csv": "last year's scores"
    }
    assert lines(results, "bert", optimizer="lamb")
