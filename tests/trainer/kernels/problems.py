"""Inputs for the chain, and an independent float64 chain by autograd."""

import torch

from conceptry.trainer.kernels import EnergyWeights, normal_noise

CPU = torch.device("cpu")
SEED, STEP = 2**63 - 12345, 2**32 + 7


def problem(rows, hidden, width, seed=0):
    """z, weights and ids. The drift is as large as the noise, so neither hides a fault in the other."""
    generator = torch.Generator().manual_seed(seed)
    z, weight, bias, scale = (
        torch.randn(shape, generator=generator) for shape in [(rows, width), (hidden, width), hidden, hidden]
    )
    ids = torch.randint(-(2**62), 2**62, (rows,), generator=generator)
    return z, EnergyWeights(weight / width**0.5, bias, 3 * scale * (width / hidden) ** 0.5, 3), ids


def sample(sampler, z, weights, ids, seed=SEED, step=STEP):
    device = sampler.device
    return sampler(z.to(device), weights.to(device), seed=seed, step=step, sample_ids=ids.to(device)).cpu()


def autograd_chain(settings, z, weights, ids):
    weight, bias, scale = (tensor.double() for tensor in weights[:3])
    z = z.double()
    for t in range(settings.steps):
        z.requires_grad_()
        energy = (scale * torch.nn.functional.silu(z @ weight.T + bias)).sum() / weights.concepts
        (gradient,) = torch.autograd.grad(energy, z)
        if settings.clip is not None:
            gradient = gradient.clamp(-settings.clip, settings.clip)
        noise = settings.noise_scale * normal_noise(SEED, STEP, ids, z.shape[1], stream=t).double()
        z = z.detach() - settings.step_size / 2 * gradient + settings.step_size**0.5 * noise
    return z


def assert_near(found, expected, tolerance=2e-5):
    """Values are of order 1 to 10, where a float32 step is about 1e-6; a chain adds up a few such errors."""
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=tolerance)
