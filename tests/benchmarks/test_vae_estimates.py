"""The VAE's estimates, on cases whose answer is known."""

import math

import pytest
import torch
from support.vaes import bare_batch, bare_vae, transformers_nats
from torch.distributions import Normal

from makelm.benchmarks.vae import steps as estimates
from makelm.benchmarks.vae.steps import ImportanceSampling


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + shape[0]))


@pytest.mark.parametrize(
    ("shift", "widening", "draws", "tolerance"), [(0, 1, 3, 1e-5), (0.3, 3, 50000, 0.02)]
)
def test_the_likelihood_is_that_of_a_linear_gaussian_model(shift, widening, draws, tolerance):
    """x = z + noise of variance 1/4: p(x) has variance 5/4, and p(z|x) is N(4x/5, 1/5)."""
    x, noise = torch.tensor([0.5, -1.5]), normal(draws, 2)
    mean, log_variance = 0.8 * x + shift, torch.full((2,), math.log(0.2 * widening))
    losses = -Normal(mean + (log_variance / 2).exp() * noise, 0.5).log_prob(x).sum(1)
    found = estimates.log_likelihood(losses, estimates.log_prior_ratio(mean, log_variance, noise))
    exact = Normal(0, math.sqrt(1.25)).log_prob(x).sum()
    assert found.item() == pytest.approx(exact.item(), abs=tolerance)


@torch.no_grad()
def test_a_vaes_likelihood_is_the_integral_over_its_latent():
    vae, rows = bare_vae(latent_size=1), [[5, 6, 7], [8]]
    vae.latent["posterior"].weight.mul_(0.3)
    found = ImportanceSampling(vae)(bare_batch(rows, (1003, 1)))
    grid = torch.linspace(-6, 6, 241)
    for index, row in enumerate(rows):
        joint = Normal(0, 1).log_prob(grid) - transformers_nats(vae, grid[:, None], row)
        exact = joint.logsumexp(0).item() + math.log(0.05)
        assert found["log_likelihood"][index].item() == pytest.approx(exact, abs=0.05)
        # The mean over the draws, which importance weighting improves on, is further off.
        assert -found["reconstruction"][index].item() < exact - 0.1


@pytest.mark.parametrize(
    ("spread", "variance", "information", "tolerance"),
    [
        (0, 0.5, 0, 1e-9),
        (1, 0.25, math.log(1 + 1 / 0.25), 0.06),
        (1, 1e-11, math.log(3000), 1e-3),
    ],
    ids=["equal posteriors", "a Gaussian channel", "posteriors apart"],
)
def test_mutual_information_has_its_closed_form(spread, variance, information, tolerance):
    means, noise = normal(3000, 4).chunk(2, 1)
    log_variance = torch.full_like(means, math.log(variance))
    found = estimates.mutual_information(7 + spread * means, log_variance, noise)
    assert found == pytest.approx(information, abs=tolerance)


def test_a_unit_is_active_from_a_sample_variance_of_a_hundredth():
    # Two values that lie d apart have the sample variance d * d / 2.
    assert estimates.active_units(torch.tensor([[5, 0, 0, 0], [5, 0.141, 0.142, 3]])) == 2
