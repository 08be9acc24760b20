"""Scaling laws: published coefficients, honest intervals, and what the report says of them."""

import json
import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support.gpt import tiny_gpt
from support.stored_results import held_out, report
from support.studies import Project

import makelm
from makelm.cli.main import main
from makelm.config.schema import Scaling
from makelm.results.ladders import Arm, Point
from makelm.results.laws import interval
from makelm.results.savings import compute_saved
from makelm.results.scaling import Prediction, predictions

SIZES, BUDGETS = (1e5, 4e5, 1.6e6), (1e6, 4e6, 1.6e7)
TRUE = {"E": 1.8, "A": 60.0, "B": 300.0, "alpha": 0.34, "beta": 0.37}


def true_loss(n, d, gain=1.0):
    """With `gain`, each token counts as so many, which saves just that factor of compute."""
    return 1.8 + 60 / n**0.34 + 300 / (gain * d) ** 0.37


def simulated(random, gain, noise, seeds=1, luck=0.0, seed=0, runs=None):
    shared, points = luck * random.standard_normal(seeds), []
    for n, d in runs or product(SIZES, BUDGETS):
        losses = true_loss(n, d, gain) * np.exp(shared + noise * random.standard_normal(seeds))
        points.append(Point(n, d, 6 * n * d, losses.mean(), dict(enumerate(losses))))
    return Arm({}, "", sorted(points, key=lambda point: point.flops), seed=seed)


def fitted(capsys, *arguments):
    assert main(["fit", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def test_chinchilla_s_runs_give_the_published_fit(shared, capsys):
    found = fitted(
        capsys, shared / "data/scaling/chinchilla_points.csv", "--where", "in_published_fit=1"
    )
    assert [found[name] for name in ("E", "alpha", "beta")] == pytest.approx(
        [1.8172, 0.3473, 0.3672], abs=5e-4
    )
    assert [found["A"], found["B"]] == pytest.approx([477.8, 2143.9], rel=0.01)
    assert found["intervals"]["alpha"] == pytest.approx([0.317, 0.373], abs=0.01)


def test_exact_runs_give_their_law_its_prediction_and_its_best_split(tmp_path, capsys):
    lines = [f"{n:.0f},{d:g},{true_loss(n, d)}" for n, d in product(SIZES, BUDGETS)]
    (path := tmp_path / "runs.csv").write_text("\n".join(["parameters,tokens,loss", *lines]))
    found = fitted(capsys, path, "--predict", 1e8, 2e9, "--flops", 6e16)
    assert {name: found[name] for name in TRUE} == pytest.approx(TRUE, rel=1e-3)
    named, split = found["predictions"]
    assert named["loss"] == pytest.approx(true_loss(1e8, 2e9), rel=1e-4)
    assert "extrapolated" in named["remark"]
    best = min(np.geomspace(1e5, 1e10, 5000), key=lambda n: true_loss(n, 1e16 / n))
    assert split["parameters"] == pytest.approx(best, rel=0.01)
    path.write_text("\n".join(["parameters,tokens,loss", *lines[:6]]))
    assert main(["fit", str(path)]) == 2
    path.write_text("\n".join(["parameters,tokens,loss", "1e5,many,3", *lines]))
    assert main(["fit", str(path)]) == 2
    assert "line 2: tokens is 'many'" in capsys.readouterr().err


def test_a_spreadsheet_s_capitals_are_read_and_its_total_is_refused(tmp_path, capsys):
    rows = np.array([(n, d, true_loss(n, d)) for n, d in product(SIZES, BUDGETS)])
    lines = ["Parameters,Tokens,LOSS", *(f"{n:.0f},{d:.0f},{loss:.6f}" for n, d, loss in rows)]
    (path := tmp_path / "runs.csv").write_text("\n".join(lines))
    assert fitted(capsys, path)["alpha"] == pytest.approx(TRUE["alpha"], rel=1e-2)
    path.write_text("\n".join([*lines, "{:.0f},{:.0f},{:.2f}".format(*rows.sum(axis=0))]))
    assert main(["fit", str(path)]) == 2
    assert f"line {len(lines) + 1}: it is the sum" in capsys.readouterr().err


def coverage(trials, **noise):
    random, held = np.random.default_rng(0), []
    for _ in range(trials):
        base, arm = simulated(random, 1, **noise), simulated(random, 1.5, seed=1, **noise)
        truths = {name: (interval(base.law.coefficients[name]), TRUE[name]) for name in TRUE}
        larger = base.law.predict([[6.4e6, 6.4e7]])[:, 0]
        truths["prediction"] = interval(larger), true_loss(6.4e6, 6.4e7)
        truths["saved"] = compute_saved(arm, base).factor, 1.5
        held.append(
            {name: low <= truth <= high for name, ((_, low, high), truth) in truths.items()}
        )
    return {name: np.mean([one[name] for one in held]) for name in held[0]}


@pytest.mark.studies
@pytest.mark.parametrize("noise", [{"noise": 0.003}, {"noise": 0.005, "seeds": 3, "luck": 0.005}])
def test_intervals_hold_the_truth_nine_times_in_ten(noise):
    assert min(coverage(100, **noise).values()) >= 0.9


@pytest.mark.studies
def test_intervals_stay_honest_where_the_runs_hardly_fix_the_law():
    random, held = np.random.default_rng(0), []
    runs = list(product((2e7, 3.5e7, 6e7), (2.5e8, 5e8, 1e9)))
    for _ in range(40):
        found = simulated(random, 1, 0.005, runs=runs).law.coefficients
        held.append([interval(found[k])[1] <= TRUE[k] <= interval(found[k])[2] for k in TRUE])
    assert np.mean(held, 0).min() >= 0.9


def ladder(folder, steps, gain=2.0, **scaling):
    matrix = {"model.hidden_size": [16, 32, 64], "steps": steps, "optimizer": ["adamw", "muon"]}
    entry = tiny_gpt(matrix=matrix)
    del entry["steps"]
    asked = {"baseline": {"optimizer": "adamw"}, "scaling": {"entry": "gpt", **scaling}}
    project = Project(folder, pretrain={"gpt": entry}, report=asked)

    def make_up(run):
        n, d = 400 * run.arm["model.hidden_size"] ** 2, 10_000 * run.arm["steps"]
        loss = true_loss(n, d, gain if run.arm["optimizer"] == "muon" else 1)
        return held_out(loss, parameters=n, tokens=d)

    report(project, make_up)
    return project, (project.workdir / "results" / "gpt.md").read_text().replace("\\", "")


def test_the_report_states_the_compute_saved(tmp_path):
    project, text = ladder(tmp_path, [100, 400, 1600], predict={"parameters": 1e8, "tokens": 2e9})
    assert "with 2.00 times less compute than optimizer=adamw" in text
    assert "3 sizes: 2.00 at the smallest, and 2.00 at the largest, of 1.64M parameters" in text
    summary = (project.workdir / "results" / "summary.txt").read_text()
    claim = "muon needs 2.00 times less compute than adamw for the same held-out loss (one seed)."
    assert summary.startswith(claim)
    assert f"{true_loss(1e8, 2e9):.4f}" in text
    assert (project.workdir / "results/plots/gpt-held-out-loss-by-compute.pdf").exists()
    figures = makelm.load_results(project.workdir).scaling["gpt"].set_index(["arm", "figure"]).value
    assert figures["optimizer=muon", "beta"] == pytest.approx(0.37, abs=1e-3)
    assert math.isclose(figures["optimizer=muon", "compute_saved"], 2, rel_tol=1e-3)


@pytest.mark.parametrize(
    ("steps", "gain", "said"),
    [
        ([100], 2, "there are too few runs for a law"),
        ([100, 400, 1600], 0.5, "2.00 times more compute"),
    ],
)
def test_the_report_says_what_it_cannot_tell(tmp_path, steps, gain, said):
    assert said in ladder(tmp_path, steps, gain)[1]


def test_a_prediction_for_more_tokens_than_any_run_had_is_marked():
    arm = Arm({}, "mine", [Point(n, d, 6 * n * d, 3, {}) for n, d in ((1e5, 4e5), (8e5, 4e5))])
    remarks = [
        Prediction(arm, True, (1e5,) * 3, (tokens,) * 3, 6e5 * tokens, (3, 3, 3)).remark
        for tokens in (4e5, 32e5)
    ]
    assert remarks == ["", "extrapolated to 8.0 times the most tokens run"]


@pytest.mark.parametrize(("noise", "is_settled"), [(0.0005, True), (0.1, False)])
def test_noisy_runs_give_no_best_split(noise, is_settled):
    (split,) = predictions(simulated(np.random.default_rng(0), 1, noise), Scaling(entry="gpt"))
    assert ("can't tell" not in split.remark) == is_settled


def flat_ladder(losses):
    """The sizes of recipes/ladder-laptop.yaml, with their FLOPs per token."""
    sizes = {309568: 1118208, 926592: 4177920, 2115264: 10764288}
    runs = zip(product(sizes, [125952, 250880, 500736]), losses, strict=True)
    points = [Point(n, d, sizes[n] * d, loss, {0: loss}) for (n, d), loss in runs]
    return Arm({}, "flat", sorted(points, key=lambda point: point.flops))


def test_a_size_that_reached_the_loss_counts_though_larger_ones_did_no_better():
    base = flat_ladder([6.155, 5.514, 4.959, 6.203, 5.597, 5.061, 6.109, 5.589, 5.087])
    arm = flat_ladder([5.048, 4.814, 4.608, 4.963, 4.675, 4.4, 4.946, 4.626, 4.321])
    # At the smallest size, the arm's first budget lies between the baseline's second and third.
    assert 2 < compute_saved(arm, base).factor[0] < 4


def test_a_saving_that_shrinks_with_size_is_read_off_each_size_s_runs():
    gains = dict(zip(SIZES, (3, 2, 1.1), strict=True))
    base = simulated(np.random.default_rng(0), 1, 0)
    points = [
        replace(p, loss=true_loss(p.parameters, p.tokens, gains[p.parameters])) for p in base.points
    ]
    saving = compute_saved(Arm({}, "", points), base)
    assert [one.factor[0] for one in saving.by_size] == pytest.approx([3, 2, 1.1], rel=0.03)
    assert saving.factor[0] == pytest.approx((3 * 2 * 1.1) ** (1 / 3), rel=0.03)


@pytest.mark.parametrize("gain", [0.5, 1.5, 2, 3])
@pytest.mark.parametrize(
    "runs",
    [
        list(product((3e5, 9e5, 2.1e6), (1.25e5, 2.5e5, 5e5))),
        list(product(SIZES, (6e4, 2.5e5, 1e6))),
        list(product(SIZES[:1], (1e6, 2e6, 4e6, 8e6, 1.6e7))),
    ],
    ids=["laptop", "few tokens", "one size"],
)
def test_the_saving_is_not_inflated_where_the_baseline_s_small_models_stop_early(runs, gain):
    base, arm = (simulated(np.random.default_rng(0), g, 1e-4, runs=runs) for g in (1, gain))
    assert compute_saved(arm, base).factor[0] == pytest.approx(gain, rel=0.02)


def test_sizes_whose_tokens_grow_with_them_are_compared_along_the_ladder():
    runs = [(n, 20 * n) for n in 1e5 * 2.0 ** np.arange(6)]
    base, arm = (simulated(np.random.default_rng(0), g, 1e-4, runs=runs) for g in (1, 1.5))
    assert compute_saved(arm, base).factor[0] == pytest.approx(1.5, rel=0.1)


@pytest.mark.parametrize(
    "runs",
    [
        list(product(1e5 * 2.0 ** np.arange(6), [1e6])),
        list(product((1e5, 1.6e6), (1e5, 2e5, 4e5, 8e5))),
    ],
    ids=["one budget", "two sizes"],
)
def test_a_ladder_whose_larger_models_get_no_more_tokens_gives_no_factor(runs):
    base, arm = (simulated(np.random.default_rng(0), g, 1e-4, runs=runs) for g in (1, 2))
    saving = compute_saved(arm, base)
    assert (saving.factor, "no more tokens" in saving.reason) == (None, True)


def test_a_model_with_more_parameters_for_its_flops_is_held_against_its_like_in_flops():
    base, arm = (simulated(np.random.default_rng(0), g, 1e-4) for g in (1, 2))
    sparse = Arm({}, "", [replace(p, parameters=4 * p.parameters) for p in arm.points])
    saving = compute_saved(sparse, base)
    assert saving.factor[0] == pytest.approx(2, rel=0.02)
    assert [one.parameters for one in saving.by_size] == [(4 * n, n) for n in SIZES]


def test_arms_whose_losses_never_meet_get_no_factor():
    base, arm = (simulated(np.random.default_rng(0), 1, 0.001) for _ in range(2))
    halved = [Point(p.parameters, p.tokens, p.flops, p.loss / 2, {}) for p in arm.points]
    assert "Add smaller budgets" in compute_saved(Arm({}, "mine", halved), base).reason


@pytest.mark.parametrize(
    ("scaling", "said"),
    [("gtp", "Did you mean 'gpt'"), ({"entry": "gpt", "metric": "acc"}, "a metric that falls")],
)
def test_a_slip_is_refused_at_planning(tmp_path, scaling, said):
    with pytest.raises(makelm.UserError, match=said):
        Project(tmp_path, pretrain={"gpt": tiny_gpt()}, report={"scaling": scaling}).plan()
