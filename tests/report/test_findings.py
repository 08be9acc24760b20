"""The findings name a winner only where a corrected test of comparable scores does."""

import numpy as np
import pytest
from scipy import stats
from support.gpt import tiny_gpt
from support.pages import Page
from support.stored_results import DIVERGED, classified, fill, held_out, report
from support.studies import Project, tiny_bert, tiny_glue

from makelm.report.differences_plot import differences_plot
from makelm.report.findings import find
from makelm.results.api import gather_results
from makelm.results.intervals import ALPHA, Estimate, Noise, seeds_needed

ADAMW = [3.0, 3.2, 3.1]
LOWER, HIGHER, CLOSE = [2.7, 2.6, 2.7], [3.3, 3.6, 3.3], [3.1, 3.1, 2.9]
AGAINST_ADAMW = {"baseline": {"optimizer": "adamw"}, "plots": False}


def study(folder, optimizers=("adamw", "lamb"), seeds=3, sections=None, **more):
    bert = tiny_bert(matrix={"optimizer": list(optimizers)}, seeds=list(range(seeds)), **more)
    return Project(folder, pretrain={"bert": bert}, **{"report": AGAINST_ADAMW, **(sections or {})})


def losses(**by_arm):
    def make_up(run):
        loss = {"adamw": ADAMW, **by_arm}[run.arm["optimizer"]][run.seeds["pretrain_seed"]]
        return DIVERGED if loss is None else held_out(loss)

    return make_up


def findings(project, make_up):
    plan = fill(project, make_up)
    return find(gather_results(plan.graph.outline, plan.store).entries)


def said(found):
    return " ".join(sentence.text for sentence in found.sentences)


def test_the_page_and_the_terminal_give_the_winner_with_the_t_tests_figures(tmp_path):
    project = study(tmp_path)
    summary = " ".join((report(project, losses(lamb=LOWER)) / "summary.txt").read_text().split())
    test = stats.ttest_rel(ADAMW, LOWER)
    low, high = test.confidence_interval()
    for text in (summary, " ".join(Page.of(project).by_id("findings").text.split())):
        assert text.startswith("lamb beats adamw on held-out loss.")
        assert "lamb against adamw, over 3 seeds" in text
        assert f"by 14.0%, or 0.4333 (95% interval {low:.4f} to {high:.4f}; " in text
        assert f"p = {test.pvalue:.3f})" in text
    assert "held-out loss ↓ 2.6667 3.1000 -0.4333" in summary
    assert "(n=3)" not in summary


@pytest.mark.parametrize(
    ("lamb", "headline", "is_right_of_zero"),
    [
        (LOWER, "lamb beats adamw on held-out loss.", True),
        (HIGHER, "adamw beats lamb on held-out loss.", False),
        (CLOSE, "No winner yet: lamb can't be told from adamw.", True),
        ([2.0, 2.2, 2.1], "No winner yet: lamb was not tested against adamw.", True),
        (ADAMW, "No winner: lamb scored the same as adamw.", False),
    ],
)
def test_the_headline_follows_the_test_and_the_direction(
    tmp_path, lamb, headline, is_right_of_zero
):
    found = findings(study(tmp_path), losses(lamb=lamb))
    assert found.headline == headline
    (line,) = differences_plot(found).lines
    assert (line.span[0] > 0) == is_right_of_zero


def test_a_gap_that_passes_only_without_the_correction_wins_nothing(tmp_path):
    project = study(tmp_path, ["adamw", "lamb", "muon"])
    found = findings(project, losses(lamb=HIGHER, muon=CLOSE))
    assert stats.ttest_rel(HIGHER, ADAMW).pvalue < ALPHA
    assert found.headline == "No winner yet: lamb and muon can't be told from adamw."
    assert "corrected p = 0.070" in said(found)


def test_arms_with_the_same_outcome_share_a_claim(tmp_path):
    project = study(tmp_path, ["adamw", "lamb", "muon"])
    found = findings(project, losses(lamb=[2.0, 2.1, 2.1], muon=[1.0, 1.1, 1.1]))
    assert found.headline == "lamb and muon beat adamw on held-out loss."


def test_a_score_of_two_entries_bears_the_name_of_neither(tmp_path):
    entries = {"old": tiny_bert(seeds=[0, 1, 2]), "new": tiny_bert(seeds=[0, 1, 2], steps=7)}
    project = Project(tmp_path, pretrain=entries, report={"baseline": {"entry": "old"}})
    scores = {"old": ADAMW, "new": LOWER}
    found = findings(project, lambda run: held_out(scores[run.entry][run.seeds["pretrain_seed"]]))
    assert found.headline == "new beats old on held-out loss."
    assert found.compared == "Compared by entry: new against old, over 3 seeds."


def test_an_arm_that_always_diverged_is_named(tmp_path):
    found = findings(study(tmp_path), losses(lamb=[None] * 3))
    assert found.headline == "No winner yet: there is no score to compare for lamb."
    assert "3 diverged (lamb)" in said(found)


def test_one_seed_wins_nothing(tmp_path):
    found = findings(study(tmp_path, seeds=1), losses(lamb=LOWER))
    assert found.headline == "No winner yet: lamb was not tested against adamw."
    assert "lamb is ahead of adamw on held-out loss by 0.3000. One seed" in said(found)


def test_scores_that_do_not_compare_win_nothing_and_come_last(tmp_path):
    def make_up(run):
        is_lamb, seed = run.arm["optimizer"] == "lamb", run.seeds["pretrain_seed"]
        if run.entry == "bert":
            return held_out((LOWER if is_lamb else ADAMW)[seed], run.arm["optimizer"])
        return classified(run, 30 + seed if is_lamb else 55)

    project = study(tmp_path, sections={"finetune": {"glue": tiny_glue()}})
    results, page = report(project, make_up), Page.of(project)
    assert page.named("h2")[0].text == "adamw beats lamb on SST-2 acc."
    assert "Not comparable: held-out loss" in page.by_id("findings").text
    assert [tag.text.split()[0] for tag in page.named("h2")[1:3]] == ["glue", "bert"]
    assert "**" not in (results / "bert.md").read_text()
    assert "| adamw     | **91.67 (n=3" in (results / "glue.md").read_text()


def test_a_win_among_the_survivors_says_so(tmp_path):
    project = study(tmp_path, seeds=4)
    found = findings(project, losses(adamw=[*ADAMW, 3.0], lamb=[*LOWER, None]))
    assert found.headline.endswith("held-out loss, among the runs that gave a score.")
    assert "1 diverged (lamb). Runs without a score are left out" in said(found)


@pytest.mark.parametrize(("rates", "warns"), [([1e-3, 2e-3], False), ([1e-3, 2e-3, 4e-3], True)])
def test_a_loser_at_the_edge_of_three_or_more_values_may_be_undertuned(tmp_path, rates, warns):
    def make_up(run):
        rate, seed = run.grid["learning_rate"], run.seeds["pretrain_seed"]
        is_lamb = run.arm["optimizer"] == "lamb"
        return held_out(LOWER[seed] + abs(rate - 2e-3) if is_lamb else ADAMW[seed] - rate)

    text = said(findings(study(tmp_path, grid={"learning_rate": rates}), make_up))
    assert ("tuned: the highest learning_rate in bert was best for adamw." in text) == warns
    assert ("edge" in text) == warns


def test_a_score_on_the_training_text_is_not_trusted(tmp_path):
    gpt = tiny_gpt(matrix={"optimizer": ["adamw", "lamb"]})
    evaluate = {"seen": {"benchmark": "lm", "dataset": "text", "models": ["gpt"]}}
    project = Project(tmp_path, pretrain={"gpt": gpt}, evaluate=evaluate, report=AGAINST_ADAMW)
    found = findings(project, lambda run: held_out(3) if run.entry == "gpt" else None)
    assert "Trained on the test text: text test perplexity" in said(found)


@pytest.mark.parametrize("size", [1000, 2000])
def test_a_winner_with_more_parameters_is_said_to_have_them(tmp_path, size):
    def make_up(run):
        made = losses(lamb=HIGHER)(run)
        made.result["parameters"] = size if run.arm["optimizer"] == "adamw" else 1000
        return made

    text = said(findings(study(tmp_path), make_up))
    assert ("like: adamw has 2.00 times the parameters of lamb." in text) == (size == 2000)


def test_a_ladder_of_one_arm_opens_with_its_law(tmp_path):
    matrix = {"model.layers": [1, 2, 4], "batch_size": [2, 8, 32]}
    gpt = tiny_gpt(matrix=matrix)
    del gpt["batch_size"], gpt["model"]["layers"]

    def make_up(run):
        n, d = 1e6 * run.arm["model.layers"], 1e6 * run.arm["batch_size"]
        return held_out(2 + 400 / n**0.4 + 100 / d**0.3, parameters=n, tokens=d)

    found = findings(Project(tmp_path, pretrain={"gpt": gpt}, report={"scaling": "gpt"}), make_up)
    assert "towards 2.00, with the exponent 0.40 in parameters and 0.30 in tokens" in said(found)


def test_without_a_baseline_the_best_mean_is_no_winner(tmp_path):
    found = findings(study(tmp_path, sections={"report": {}}), losses(lamb=LOWER))
    assert found.headline == "No winner is named, since the study has no baseline."
    assert "report: {baseline: {optimizer: adamw}}" in found.compared
    assert "optimizer=lamb, with 2.6667" in said(found)


@pytest.mark.parametrize("gap", [0.4, 0.8, 1.5])
def test_the_seeds_that_it_would_take_find_the_gap_four_times_in_five(gap):
    def power(seeds):
        limit = stats.t.isf(ALPHA / 2, seeds - 1)
        return stats.nct.sf(limit, seeds - 1, gap * np.sqrt(seeds))

    seeds = seeds_needed(Estimate(gap, (Noise(1 / 3, 2),)), ALPHA)
    assert power(seeds - 1) < 0.8 <= power(seeds) + 0.005


def test_an_open_question_names_the_seeds_that_would_settle_it(tmp_path):
    gaps = np.subtract(ADAMW, CLOSE)
    seeds = seeds_needed(Estimate(gaps.mean(), (Noise(stats.sem(gaps) ** 2, 2),)), ALPHA)
    text = said(findings(study(tmp_path), losses(lamb=CLOSE)))
    assert 40 < seeds <= 50
    assert "where lamb is ahead by 0.0667" in text and "take about 50 seeds." in text


def test_seeds_are_not_asked_for_where_examples_are_lacking(tmp_path):
    def make_up(run):
        if run.entry == "bert":
            return losses(lamb=LOWER)(run)
        return classified(run, 42 if run.arm["optimizer"] == "lamb" else 40)

    found = findings(study(tmp_path, sections={"finetune": {"glue": tiny_glue()}}), make_up)
    assert "Showing such a gap would take more test examples." in said(found)


@pytest.mark.parametrize(
    ("lamb", "headline"),
    [
        (ADAMW, "No winner yet: lamb scored the same as adamw."),
        (CLOSE, "No winner yet: lamb can't be told from adamw."),
    ],
)
def test_the_headline_says_nothing_of_an_arm_without_a_score(tmp_path, lamb, headline):
    project = study(tmp_path, ["adamw", "lamb", "muon"])
    assert findings(project, losses(lamb=lamb, muon=[None] * 3)).headline == headline


@pytest.mark.parametrize("seeds", [1, 3])
def test_equal_means_are_no_gap(tmp_path, seeds):
    text = said(findings(study(tmp_path, seeds=seeds), losses(lamb=[3.0, 3.1, 3.2])))
    assert "the same mean" in text
    assert "differ" not in text and "would take" not in text


def test_the_means_beside_a_difference_are_of_the_seeds_that_it_pairs(tmp_path):
    make_up = losses(adamw=[*ADAMW, 1.0], lamb=[*LOWER, None])
    found = findings(study(tmp_path, seeds=4), make_up)
    assert differences_plot(found).lines[0].means == ["2.6667", "3.1000"]
    assert "by 14.0%, or 0.4333" in said(found)


def test_a_second_metric_that_wins_in_one_setting_is_counted_in_all(tmp_path):
    def make_up(run):
        if run.entry == "bert":
            return held_out(3)
        made = classified(run, 40)
        made.examples.clear()
        is_lamb, seed = run.arm["optimizer"] == "lamb", run.seeds["pretrain_seed"]
        for score in made.result["scores"]:
            wins = (score["metric"], run.arm["batch_size"]) == ("accuracy", 4)
            score["value"] += is_lamb * (CLOSE[seed] - ADAMW[seed] + 10 * wins)
        return made

    glue = tiny_glue(tasks=["mrpc"], matrix={"batch_size": [4, 8]})
    del glue["batch_size"]
    found = findings(study(tmp_path, sections={"finetune": {"glue": glue}}), make_up)
    assert found.headline == "lamb beats adamw on MRPC acc (in 1 of 2 settings)."
    assert "pretraining seeds" in said(found)


def test_a_saving_of_compute_does_not_hide_a_loss_on_another_score(tmp_path):
    matrix = {"model.layers": [1, 2, 4], "batch_size": [2, 8, 32], "optimizer": ["adamw", "lamb"]}
    gpt = tiny_gpt(matrix=matrix, seeds=[0, 1])
    del gpt["batch_size"], gpt["model"]["layers"]

    def make_up(run):
        is_lamb, seed = run.arm["optimizer"] == "lamb", run.seeds["pretrain_seed"]
        if run.entry == "other":
            return held_out(3 + is_lamb * (1 + seed / 100))
        n, d = 1e6 * run.arm["model.layers"], 1e6 * run.arm["batch_size"]
        loss = 2 + 400 / n**0.4 + 100 / (d * (1 + is_lamb)) ** 0.3
        return held_out(loss, parameters=n, tokens=d)

    other = tiny_gpt(matrix={"optimizer": ["adamw", "lamb"]}, seeds=[0, 1], steps=9)
    report = {**AGAINST_ADAMW, "scaling": "gpt"}
    project = Project(tmp_path, pretrain={"gpt": gpt, "other": other}, report=report)
    saving, loss = findings(project, make_up).headline.split("; ")
    assert "times less compute than adamw" in saving
    assert loss == "adamw beats lamb on other held-out loss."


def test_a_tally_of_many_arms_says_that_runs_were_lost(tmp_path):
    arms = {"adamw": {"optimizer": "adamw"}} | {name: {"steps": ord(name)} for name in "abc"}
    entries = {n: tiny_bert(matrix={"optimizer": arms}, seeds=[0, 1, 2, 3]) for n in ("x", "y")}
    entries["y"]["batch_size"] = 4
    gaps = {"x": {"a": -1, "b": 1, "c": -1}, "y": {"a": -1, "b": 1, "c": 1}}

    def make_up(run):
        gap, seed = gaps[run.entry].get(run.arm["optimizer"], 0), run.seeds["pretrain_seed"]
        return DIVERGED if gap and seed == 3 else held_out(3 + gap * (1 + seed / 100))

    found = findings(Project(tmp_path, pretrain=entries, report=AGAINST_ADAMW), make_up)
    assert found.headline == (
        "Against adamw, on at least one score: a did better; b did worse; "
        "c did better and worse, among the runs that gave a score."
    )


def test_fine_tuning_seeds_alone_do_not_pass_for_a_repeated_pretraining(tmp_path):
    def make_up(run):
        if run.entry == "bert":
            return losses(lamb=LOWER)(run)
        return classified(run, 30 + (20 + run.seeds["seed"]) * (run.arm["optimizer"] == "lamb"))

    project = study(tmp_path, seeds=1, sections={"finetune": {"glue": tiny_glue(seeds=[0, 1, 2])}})
    headline = findings(project, make_up).headline
    assert headline == "lamb beats adamw on SST-2 acc, with one pretraining seed."


def test_an_arm_is_named_on_every_axis_of_the_baseline(tmp_path):
    bert = tiny_bert(matrix={"optimizer": ["adamw", "lamb"], "steps": [4, 8]})
    del bert["steps"]
    report = {"baseline": {"optimizer": "adamw", "steps": 4}}
    found = findings(Project(tmp_path, pretrain={"bert": bert}, report=report), losses(lamb=LOWER))
    assert "(optimizer=adamw, steps=8), (optimizer=lamb, steps=4) and" in found.compared
