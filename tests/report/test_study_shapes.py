"""What the findings conclude from studies of less usual shapes, whose truth is known."""

import json

import numpy as np
import pytest
from scipy.stats import ttest_rel
from support import stored_results
from support.gpt import tiny_gpt
from support.stored_results import DIVERGED, anything, classified, fill, held_out, noise
from support.studies import Project, tiny_bert, tiny_glue

from makelm.benchmarks.lm_eval import spec as lm_eval
from makelm.metrics.scores import make_scores
from makelm.planning.decisions import TAKEN
from makelm.report.findings import find
from makelm.results.api import gather_results

OPTIMIZERS = {"optimizer": ["adamw", "lamb"]}
AGAINST_ADAMW = {"baseline": {"optimizer": "adamw"}}
CONTINUED = tiny_gpt() | {"model": {"checkpoint": "gpt"}, "tokenizer": None}


def concluded(folder, make_up, report=AGAINST_ADAMW, **sections):
    plan = fill(Project(folder, report=report, **sections), make_up)
    results = gather_results(plan.graph.outline, plan.store)
    return results, find(results.entries)


def said(found):
    return " ".join(sentence.text for sentence in found.sentences)


def is_lamb(run):
    return run.arm["optimizer"] == "lamb"


def lamb_wins(run):
    return held_out(3 - is_lamb(run) * (1 + run.seeds["pretrain_seed"] / 100))


@pytest.mark.parametrize(
    ("survivors", "headline"),
    [
        (3, "lamb beats adamw on piqa test acc, among the runs that gave a score."),
        (0, "No winner yet: lamb scored the same as adamw."),
    ],
)
def test_lost_runs_count_where_only_a_score_tells_its_column(
    tmp_path, monkeypatch, survivors, headline
):
    def make_up(run):
        seed = run.seeds["pretrain_seed"]
        if run.entry == "gpt":
            return held_out(3)
        if is_lamb(run) and seed >= survivors:
            return DIVERGED
        return {"scores": make_scores("test", {"acc": 50 + (20 + seed) * is_lamb(run)}, 9, "piqa")}

    monkeypatch.setattr(lm_eval, "harness_version", lambda: "0.4.13")
    results, found = concluded(
        tmp_path,
        make_up,
        pretrain={"gpt": tiny_gpt(matrix=OPTIMIZERS, seeds=[0, 1, 2, 3, 4])},
        evaluate={"harness": {"benchmark": "lm_eval", "models": "gpt", "tasks": "piqa"}},
    )
    assert found.headline == headline
    assert list(results.tables["harness"].remarks) == ["no variance", f"{5 - survivors} diverged"]
    assert f"{5 - survivors} diverged (lamb)" in said(found)


@pytest.mark.parametrize("seeds", [[0], [0, 1, 2]])
def test_a_continuations_seeds_do_not_pass_for_a_repeated_pretraining(tmp_path, seeds):
    def make_up(run):
        if run.entry == "gpt":
            return held_out(3)
        return held_out(3 - is_lamb(run) * (1 + sum(run.seeds.values()) / 100))

    more = CONTINUED | {"seeds": [0, 1, 2]}
    gpt = tiny_gpt(matrix=OPTIMIZERS, seeds=seeds)
    _, found = concluded(tmp_path, make_up, pretrain={"gpt": gpt, "more": more})
    proviso = ", with one pretraining seed" * (len(seeds) == 1)
    assert found.headline == f"lamb beats adamw on more held-out loss{proviso}."
    assert ("About these models only" in said(found)) == bool(proviso)


def test_averages_compare_in_whatever_order_the_tasks_are_listed(tmp_path):
    def make_up(run):
        if run.entry == "bert":
            return held_out(3)
        return classified(run, 30 + (20 + run.seeds["seed"]) * (run.entry == "new"))

    old = tiny_glue(tasks=["sst2", "mrpc"], seeds=[0, 1, 2])
    entries = {"old": old, "new": old | {"tasks": ["mrpc", "sst2"], "steps": 5}}
    results, found = concluded(
        tmp_path,
        make_up,
        {"baseline": {"entry": "old"}},
        pretrain={"bert": tiny_bert()},
        finetune=entries,
    )
    (average,) = results.comparisons["new"].query("metric == 'average'").difference
    assert average == pytest.approx(35, abs=0.1)
    assert "Not comparable" not in said(found)


def test_a_baseline_of_pretraining_holds_where_tuning_varies_that_setting_too(tmp_path):
    def make_up(run):
        if run.entry == "bert":
            return held_out(3)
        is_high = run.arm["bert.learning_rate"] == 2e-3
        return classified(run, 30 + (20 + run.seeds["pretrain_seed"]) * is_high)

    _, found = concluded(
        tmp_path,
        make_up,
        {"baseline": {"learning_rate": 1e-3}},
        pretrain={"bert": tiny_bert(matrix={"learning_rate": [1e-3, 2e-3]}, seeds=[0, 1, 2])},
        finetune={"glue": tiny_glue(matrix={"learning_rate": [1e-5, 2e-5]})},
    )
    assert found.headline == "bert.learning_rate=0.002 beats bert.learning_rate=0.001 on SST-2 acc."


@pytest.mark.parametrize("is_luck", [True, False])
def test_more_examples_are_asked_for_only_where_seeds_will_not_do(tmp_path, monkeypatch, is_luck):
    """lamb gets 2 in 100 more examples right. Which ones a run gets wrong is its own luck, which
    more seeds average out, or the same for all seeds of an arm."""
    monkeypatch.setattr(stored_results, "EXAMPLES", 800)

    def make_up(run):
        if run.entry == "bert":
            return held_out(3)
        random = noise(run) if is_luck else np.random.default_rng(int(is_lamb(run)))
        right = 640 + is_lamb(run) * (8, 16, 24)[run.seeds["pretrain_seed"] % 3]
        is_right = random.permutation(800) < right
        return classified(run, predictions=((np.arange(800) + ~is_right) % 2).tolist())

    def difference(seeds):
        bert = tiny_bert(matrix=OPTIMIZERS, seeds=list(range(seeds)))
        sections = {"pretrain": {"bert": bert}, "finetune": {"glue": tiny_glue()}}
        return concluded(tmp_path / str(seeds), make_up, **sections)[1].differences[-1]

    seeds, needs_examples = difference(3).needs
    assert needs_examples != is_luck
    assert difference(12).verdict.is_significant == is_luck
    assert seeds <= 12


@pytest.mark.parametrize(("fate", "wanted"), [(DIVERGED, 15), (None, 5)])
def test_the_seeds_that_it_would_take_include_those_that_would_diverge(tmp_path, fate, wanted):
    def make_up(run):
        seed = run.seeds["pretrain_seed"]
        if is_lamb(run) and seed > 2:
            return fate
        return held_out(3 - is_lamb(run) * (0.04, 0.105, 0.051)[seed % 3])

    bert = tiny_bert(matrix=OPTIMIZERS, seeds=list(range(9)))
    _, found = concluded(tmp_path, make_up, pretrain={"bert": bert})
    assert f"would take about {wanted} seeds." in said(found)


def test_another_entrys_grid_does_not_let_the_losers_examples_in(tmp_path, monkeypatch):
    bert = tiny_bert(grid={"batch_size": [4, 8]})
    glue = tiny_glue(matrix={"batch_size": [4, 8]}, grid={"learning_rate": [1e-4, 2e-4]})
    del bert["batch_size"], glue["batch_size"]
    results, _ = concluded(tmp_path, anything, {}, pretrain={"bert": bert}, finetune={"glue": glue})
    monkeypatch.setattr("makelm.results.api.load_function", lambda _: lambda rows, *_: rows)
    assert list(results.examples("glue", batch_size=4).selected) == [True] * 60
    assert list(results.examples("glue", learning_rate=1e-4).batch_size.unique()) == [4, 8]


@pytest.mark.parametrize("rates", [[1e-3], [1e-3, 2e-3], [1e-3, 2e-3, 3e-3]])
def test_a_winner_that_was_picked_from_more_configurations_is_said_to_be(tmp_path, rates):
    grids = {"adamw": rates, "lamb": [1e-3, 2e-3, 3e-3]}
    arms = {n: {"optimizer": n, "grid": {"learning_rate": own}} for n, own in grids.items()}
    bert = tiny_bert(matrix={"optimizer": arms}, seeds=[0, 1, 2])
    text = said(concluded(tmp_path, lamb_wins, pretrain={"bert": bert})[1])
    caution = f"like: lamb was tuned over 3 configurations in bert, against {len(rates)} for adamw."
    assert (caution in text) == ("Not like for like" in text) == (len(rates) < 3)


def test_taken_hyperparameters_are_no_grid_of_ones_own(tmp_path):
    def make_up(run):
        if run.entry == "small":
            return held_out(3)
        made = lamb_wins(run)
        return DIVERGED if is_lamb(run) and run.seeds["pretrain_seed"] == 3 else made

    small = tiny_bert(matrix=OPTIMIZERS, grid={"learning_rate": [1e-3, 2e-3]})
    large = tiny_bert(matrix=OPTIMIZERS, seeds=[0, 1, 2, 3], steps=9, hyperparameters_from="small")
    project = Project(tmp_path, pretrain={"small": small, "large": large}, report=AGAINST_ADAMW)
    plan = fill(project, make_up)
    for run in (run for run in plan.graph.outline.runs if run.entry == "large"):
        path = plan.store.folder(run.step) / "manifest.json"
        manifest = json.loads(path.read_text())
        manifest["settings"][TAKEN] = {"entry": "small", "grid": {"learning_rate": 1e-3}}
        path.write_text(json.dumps(manifest))
    found = find(gather_results(plan.graph.outline, plan.store).entries)
    assert found.headline.startswith("lamb beats adamw")
    assert "tuned over" not in said(found)


def test_a_continued_run_is_paired_with_the_model_that_it_continues(tmp_path):
    before, after = [3.0, 3.2, 3.4], [2.9, 3.09, 3.28]

    def make_up(run):
        if run.entry == "gpt":
            return held_out(before[run.seeds["pretrain_seed"]])
        return held_out(after[run.seeds["start_pretrain_seed"]])

    entries = {"gpt": tiny_gpt(seeds=[0, 1, 2]), "more": CONTINUED}
    results, _ = concluded(tmp_path, make_up, {"baseline": {"entry": "gpt"}}, pretrain=entries)
    assert list(results.comparisons["more"].p) == pytest.approx([ttest_rel(after, before).pvalue])


def two_entries(folder, old, new):
    """The new one's loss is lower by about 0.2 on every seed, and later seeds are worse."""

    def make_up(run):
        seed = run.seeds["pretrain_seed"]
        return held_out(3 + seed / 10 - (0.2 + seed / 1000) * (run.entry == "new"))

    entries = {"old": tiny_bert(**old), "new": tiny_bert(**new, steps=7)}
    results, _ = concluded(folder, make_up, {"baseline": {"entry": "old"}}, pretrain=entries)
    return results.comparisons["new"]


def test_a_level_meets_its_equal_however_the_number_is_written(tmp_path):
    old, new = ({"matrix": {"weight_decay": [zero, 0.1]}} for zero in (0, 0.0))
    assert list(two_entries(tmp_path, old, new).weight_decay) == [0, 0.1]


def test_a_difference_that_leaves_out_seeds_without_a_partner_says_so(tmp_path):
    rows = two_entries(tmp_path, {"seeds": [0, 1, 2]}, {"seeds": list(range(10))})
    (row,) = rows.to_dict("records")
    assert row["mean"] > 3.1 and row["difference"] == pytest.approx(-0.201)
    assert row["difference_remarks"] == "shared seeds only"


def test_the_findings_count_the_seeds_that_were_compared(tmp_path):
    entries = {"old": tiny_bert(seeds=[0, 1, 2]), "new": tiny_bert(seeds=list(range(10)), steps=7)}

    def make_up(run):
        return held_out(3 - (run.entry == "new") * (1 + run.seeds["pretrain_seed"] / 100))

    _, found = concluded(tmp_path, make_up, {"baseline": {"entry": "old"}}, pretrain=entries)
    assert "over 3 seeds" in found.compared


def test_a_continuation_asks_for_more_of_the_first_pretraining_s_seeds(tmp_path):
    def make_up(run):
        if run.entry == "gpt":
            return held_out(3)
        return held_out(3 - is_lamb(run) * (0.1, 0.3, -0.05)[run.seeds["start_pretrain_seed"]])

    gpt = tiny_gpt(matrix=OPTIMIZERS, seeds=[0, 1, 2])
    entries = {"gpt": gpt, "more": CONTINUED | {"seeds": [0, 1]}}
    _, found = concluded(tmp_path, make_up, pretrain=entries)
    assert "seeds of the first pretraining" in said(found)
