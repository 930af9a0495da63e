"""One contract for every implementation: the reference, each CPU variant, and CUDA emulated or real."""

from dataclasses import replace

import pytest
import torch

from conceptry.trainer.kernels import ChainSettings, EnergyWeights, Sampler, normal_noise
from tests.trainer.kernels.problems import CPU, SEED, STEP, assert_near, autograd_chain, problem, sample

DIRECT = ChainSettings(steps=4, step_size=0.1, noise_scale=0.7, form="direct")
HIDDEN = replace(DIRECT, form="hidden")
both_forms = pytest.mark.parametrize("settings", [DIRECT, HIDDEN], ids=["direct", "hidden"])

# Rows, hidden units and width, on either side of the vector, tile, block, panel and CUDA block sizes.
NARROW = [(1, 1, 2), (3, 5, 17), (17, 16, 64), (65, 67, 131), (130, 97, 203), (2, 7, 515), (2, 517, 1030)]
WIDE = [(1, 1, 1), (49, 193, 31), (5, 521, 6)]


@pytest.mark.parametrize("clip", [None, 0.3])
def test_direct_form_matches_float64_autograd(make_sampler, clip):
    settings = replace(DIRECT, clip=clip)
    sampler = make_sampler(settings)
    for shape in NARROW + WIDE:
        inputs = problem(*shape)
        assert_near(sample(sampler, *inputs), autograd_chain(settings, *inputs))


def test_hidden_form_matches_a_float64_walk_in_feature_space(make_sampler):
    """The hidden form is the direct chain, with noise along an orthonormal basis of W's rows."""
    sampler, std = make_sampler(HIDDEN), HIDDEN.noise_scale * HIDDEN.step_size**0.5
    descend = replace(DIRECT, steps=1, noise_scale=0)
    for rows, hidden, width in NARROW:
        z, weights, ids = problem(rows, hidden, width)
        basis, triangle = torch.linalg.qr(weights.weight.double().T)
        basis = basis * triangle.diagonal().sign()
        expected = z
        for t in range(HIDDEN.steps):
            noise = normal_noise(SEED, STEP, ids, hidden, t).double()
            expected = autograd_chain(descend, expected, weights, ids) + std * noise @ basis.T
        free = std * HIDDEN.steps**0.5 * normal_noise(SEED, STEP, ids, width, HIDDEN.steps).double()
        assert_near(sample(sampler, z, weights, ids), expected + free - free @ basis @ basis.T)
    assert sampler.fallbacks == 0


def test_noise_is_the_shared_stream(make_sampler):
    z, weights, ids = problem(200, 1, 501)
    sampler = make_sampler(ChainSettings(steps=1, step_size=1))
    noise = sample(sampler, 0 * z, weights._replace(scale=torch.zeros(1)), ids)
    assert_near(noise, normal_noise(SEED, STEP, ids, 501), 4e-6)


def test_saturated_activations_stay_accurate(make_sampler):
    v = torch.cat([torch.linspace(-100, 100, 801), torch.tensor([-1e30, -1e4, 1e4, 1e30])])
    weights = EnergyWeights(torch.eye(len(v)), v, torch.ones(len(v)), 1)
    inputs = torch.zeros(1, len(v)), weights, torch.arange(1)
    settings = ChainSettings(steps=1, step_size=2, noise_scale=0)
    assert_near(sample(make_sampler(settings), *inputs), autograd_chain(settings, *inputs), 2e-6)


@both_forms
def test_a_row_depends_on_its_id_and_not_on_its_batch(make_sampler, settings):
    z, weights, ids = problem(70, 20, 45)
    sampler, chosen = make_sampler(settings), torch.tensor([69, 3, 40])
    whole = sample(sampler, z, weights, ids)
    assert_near(sample(sampler, z[chosen], weights, ids[chosen]), whole[chosen])
    assert torch.equal(sample(sampler, z, weights, ids), whole)


@both_forms
def test_each_call_uses_fresh_noise_and_current_weights(make_sampler, settings):
    sampler, reference = make_sampler(settings), Sampler(settings, "reference", CPU)
    calls = [(problem(4, 9, 21, seed=step // 2), step) for step in range(4)]
    results = [sample(sampler, *inputs, step=step) for inputs, step in calls]
    assert (results[0] - results[1]).abs().mean() > 0.1
    for (inputs, step), result in zip(calls, results, strict=True):
        assert_near(result, sample(reference, *inputs, step=step))


@both_forms
def test_inputs_are_untouched_and_no_gradient_flows(make_sampler, settings):
    z, weights, ids = problem(5, 8, 24)
    sampler = make_sampler(settings)
    with torch.inference_mode():
        expected = sample(sampler, z, weights, ids)
    strided = [t.repeat_interleave(2, -1)[..., ::2].requires_grad_() for t in (z, *weights[:3])]
    with torch.autocast(sampler.device.type, dtype=torch.bfloat16):
        found = sample(sampler, strided[0], EnergyWeights(*strided[1:], weights.concepts), ids)
    assert torch.equal(found, expected)
    assert (found.dtype, found.requires_grad) == (torch.float32, False)
    assert all(map(torch.equal, (z, *weights[:3]), strided))


def test_no_rows_and_no_steps(make_sampler):
    assert sample(make_sampler(DIRECT), *problem(0, 3, 9)).shape == (0, 9)
    z, weights, ids = problem(2, 3, 9)
    assert torch.equal(sample(make_sampler(replace(DIRECT, steps=0)), z, weights, ids), z)


@pytest.mark.parametrize("difference", [0, 1e-3, None], ids=["equal rows", "close rows", "zero row"])
def test_an_ill_conditioned_gram_matrix_falls_back_loudly(make_sampler, difference, caplog):
    z, healthy, ids = problem(3, 11, 530)
    weight = healthy.weight.clone()
    weight[7] = 0 if difference is None else weight[2] + difference * weight[7]
    sampler, weights = make_sampler(HIDDEN), healthy._replace(weight=weight)
    for _ in range(2):
        assert_near(sample(sampler, z, weights, ids), autograd_chain(DIRECT, z, weights, ids))
    assert caplog.text.count("ill-conditioned") == 1
    assert torch.equal(sample(sampler, z, healthy, ids), sample(make_sampler(HIDDEN), z, healthy, ids))
    assert sampler.fallbacks == 2


def test_the_hidden_form_is_accurate_up_to_its_threshold(make_sampler):
    """Rows of very different lengths do no harm, and two rows 0.01 apart cost about three digits."""
    z, weights, ids = problem(8, 11, 60)
    weights.weight[7] = weights.weight[2] + 0.01 * weights.weight[7]
    weights.weight[0] *= 1e-6
    sampler = make_sampler(HIDDEN)
    expected = sample(Sampler(HIDDEN, "reference", CPU), z, weights, ids)
    assert_near(sample(sampler, z, weights, ids), expected, 5e-3)
    assert sampler.fallbacks == 0


@pytest.mark.parametrize(
    "settings", [DIRECT, HIDDEN, replace(DIRECT, clip=0.3)], ids=["direct", "hidden", "clip"]
)
def test_non_finite_inputs_show_in_the_result_and_leave_no_trace(make_sampler, settings):
    z, weights, ids = problem(3, 5, 13)
    sampler = make_sampler(settings)
    clean = sample(sampler, z, weights, ids)
    for name, value in [("weight", "nan"), ("weight", "inf"), ("bias", "nan"), ("scale", "nan")]:
        broken = getattr(weights, name).clone()
        broken.view(-1)[2] = float(value)
        assert not sample(sampler, z, weights._replace(**{name: broken}), ids).isfinite().any()
        assert torch.equal(sample(sampler, z, weights, ids), clean)
    z[1, 0] = torch.nan
    found = sample(sampler, z, weights, ids)
    assert found[1].isnan().all()
    assert torch.equal(found[::2], clean[::2])
