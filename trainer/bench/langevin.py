"""Times the Langevin chain beside its floor and beside the ways that one would write it in PyTorch."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from conceptry.trainer.bench.timing import Row, measure
from conceptry.trainer.kernels import ChainSettings, EnergyWeights, Sampler

logger = logging.getLogger(__name__)


class Case(NamedTuple):
    """The sizes of a chain: the features' width, the concepts, the batch, and each concept's hidden units."""

    width: int
    concepts: int
    rows: int = 128
    units_per_concept: int = 16


CASES = {
    "celeba": Case(512, 6),
    "chexpert": Case(512, 13),
    "chexpert-wide": Case(2048, 13),
    "cub": Case(512, 112),
}
SETTINGS = ChainSettings(steps=20)

Variant = Callable[[], Tensor]
Step = Callable[[Tensor, EnergyWeights, ChainSettings], Tensor]


def run_case(name: str, device: torch.device, *, repeats: int, compiled: bool) -> list[Row]:
    """One row for each variant; its ratio is the multiple of the floor."""
    z, weights = make_problem(CASES[name], device)
    variants = baselines(z, weights, SETTINGS, compiled=compiled)
    if device.type == "cuda":
        variants |= {f"{variant}-graph": _graphed(call) for variant, call in variants.items()}
    details = {}
    for variant, settings in own_settings(weights).items():
        sampler = Sampler(settings, "auto", device)
        variants[variant] = _sampling(sampler, z, weights)
        details[variant] = {"backend": sampler.backend, "form": settings.form_for(*weights.weight.shape)}
    rows = measure(name, variants, repeats=repeats, device=device)
    return [replace(row, details=details.get(row.variant, {})) for row in rows]


def make_problem(case: Case, device: torch.device) -> tuple[Tensor, EnergyWeights]:
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    hidden = case.concepts * case.units_per_concept
    weight = normal(hidden, case.width) / case.width**0.5
    weights = EnergyWeights(weight, normal(hidden), normal(hidden), case.concepts)
    return normal(case.rows, case.width).to(device), weights.to(device)


def baselines(
    z: Tensor, weights: EnergyWeights, settings: ChainSettings, *, compiled: bool
) -> dict[str, Variant]:
    """They draw noise from torch's own generator, and take no gradients with respect to the weights."""
    variants: dict[str, Variant] = {
        "floor": _floor(z, weights, settings.steps),
        "loop": partial(_chain, partial(_autograd_step, _energy_by_concept), z, weights, settings),
        "autograd": partial(_chain, partial(_autograd_step, _energy), z, weights, settings),
    }
    if compiled:
        # On a CPU the compiler's own random numbers are several times slower than torch's.
        step = torch.compile(
            _functional_step, fullgraph=True, dynamic=False, options={"fallback_random": not z.is_cuda}
        )
        try:
            step(z, weights, settings)
            variants["compile"] = partial(_chain, step, z, weights, settings)
        except RuntimeError as error:
            logger.warning("Leaving out torch.compile, which failed: %s", str(error).partition("\n")[0])
    return variants


def own_settings(weights: EnergyWeights) -> dict[str, ChainSettings]:
    variants = {"auto": SETTINGS}
    if SETTINGS.form_for(*weights.weight.shape) == "hidden":
        variants["direct"] = replace(SETTINGS, form="direct")
    if weights.weight.is_cuda:
        variants["direct-bf16"] = replace(SETTINGS, form="direct", precision="bf16")
    return variants


def _sampling(sampler: Sampler, z: Tensor, weights: EnergyWeights) -> Variant:
    """The whole public call, as in training: nothing is kept from one call to the next."""
    steps, ids = itertools.count(), torch.arange(len(z), device=z.device)
    return lambda: sampler(z, weights, seed=0, step=next(steps), sample_ids=ids)


def _floor(z: Tensor, weights: EnergyWeights, steps: int) -> Variant:
    """The chain's matrix products alone, by torch, into buffers that already exist."""
    v, gradient = z.new_empty(len(z), len(weights.weight)), torch.empty_like(z)

    def products() -> Tensor:
        for _ in range(steps):
            torch.mm(z, weights.weight.T, out=v)
            torch.mm(v, weights.weight, out=gradient)
        return gradient

    return products


def _energy(z: Tensor, weights: EnergyWeights) -> Tensor:
    return (silu(linear(z, weights.weight, weights.bias)) @ weights.scale).sum() / weights.concepts


def _energy_by_concept(z: Tensor, weights: EnergyWeights) -> Tensor:
    """One small network for each concept, as Algorithm 1 of the EE-CBM paper has it."""
    networks = zip(*(tensor.chunk(weights.concepts) for tensor in weights[:3]), strict=True)
    return torch.stack([silu(linear(z, w, b)) @ a for w, b, a in networks]).sum() / weights.concepts


def _autograd_step(
    energy: Callable[[Tensor, EnergyWeights], Tensor],
    z: Tensor,
    weights: EnergyWeights,
    settings: ChainSettings,
) -> Tensor:
    tracked = z.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(energy(tracked, weights), tracked)
    return _move(z, gradient, settings)


def _functional_step(z: Tensor, weights: EnergyWeights, settings: ChainSettings) -> Tensor:
    """The same step in a form that compiles as one graph, gradient included."""
    return _move(z, torch.func.grad(_energy)(z, weights), settings)


def _move(z: Tensor, gradient: Tensor, settings: ChainSettings) -> Tensor:
    return z.add(gradient, alpha=settings.drift).add_(torch.randn_like(z), alpha=settings.noise_std)


def _chain(step: Step, z: Tensor, weights: EnergyWeights, settings: ChainSettings) -> Tensor:
    for _ in range(settings.steps):
        z = step(z, weights, settings)
    return z


def _graphed(call: Variant) -> Variant:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):  # autograd and torch.compile settle on the stream that will be captured
            call()
    with torch.cuda.graph(graph, stream=stream):
        result = call()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
