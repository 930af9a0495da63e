"""What the chain samples. Noise is seeded, so these statistical tests give the same verdict every time."""

from dataclasses import replace

import pytest
import torch

from conceptry.trainer.kernels import ChainSettings, EnergyWeights, Sampler
from tests.trainer.kernels.problems import CPU, problem, sample

MAX_Z_SCORE = 4.5  # of a few hundred; chance exceeds it about once in 500 seeds


def largest_z_score(first, second):
    """Compares all moments up to the second, and each coordinate's third and fourth."""

    def moments(x):
        x = (x - first.mean(0)).double()
        i, j = torch.triu_indices(x.shape[1], x.shape[1])
        return torch.cat([x, x[:, i] * x[:, j], x**3, x**4], dim=1)

    a, b = moments(first), moments(second)
    return ((a.mean(0) - b.mean(0)) / ((a.var(0) + b.var(0)) / len(a)).sqrt()).abs().max()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_both_forms_sample_one_distribution(backend):
    z, weights, _ = problem(1, 4, 9)
    weights = weights._replace(weight=2 * weights.weight)
    starts, ids = z.expand(60_000, -1), torch.arange(60_000)
    direct = ChainSettings(steps=6, step_size=0.2, form="direct")

    def ends(settings, seed):
        return sample(Sampler(settings, backend, CPU), starts, weights, ids, seed=seed)

    hidden = ends(replace(direct, form="hidden"), 1)
    assert largest_z_score(hidden, ends(direct, 2)) < MAX_Z_SCORE
    # The test has the power to see an error of 3% in the noise.
    assert largest_z_score(hidden, ends(replace(direct, noise_scale=1.03), 2)) > MAX_Z_SCORE


@pytest.mark.parametrize("form", ["direct", "hidden"])
def test_a_quadratic_energy_gives_the_known_stationary_variance(form):
    """silu(v) has its least value at v0.

    With tiny weights the chain never leaves the parabola around v0, so e(z) = sum_i k_i z_i² / 2, and the
    discrete chain's variance is 1 / (k (1 - λk/4)). Directions with no weight diffuse freely, to Tλ.
    """
    v0, length = -1.2784645427610738, 0.004
    curvature = torch.tensor(v0).sigmoid()  # silu'' equals the sigmoid wherever silu' is 0
    stiffness, settings = torch.tensor([0.5, 1.0, 4.0]), ChainSettings(steps=60, step_size=0.4, form=form)
    rotation, _ = torch.linalg.qr(problem(1, 5, 5)[1].weight)
    weights = EnergyWeights(length * rotation[:3], torch.full((3,), v0), stiffness / curvature / length**2, 1)
    sampler, count = Sampler(settings, "cpu", CPU), 100_000
    variance = (sample(sampler, torch.zeros(count, 5), weights, torch.arange(count)) @ rotation.T).var(0)
    expected = torch.cat([1 / (stiffness * (1 - 0.4 * stiffness / 4)), torch.full((2,), 60 * 0.4)])
    torch.testing.assert_close(variance, expected, rtol=MAX_Z_SCORE * (2 / count) ** 0.5, atol=0)
    assert sampler.fallbacks == 0
