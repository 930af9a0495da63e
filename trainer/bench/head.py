"""Fitting the frozen head, against L-BFGS with autograd in float64."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from conceptry.trainer.bench.timing import Row, measure
from conceptry.trainer.parts.dense_head import MOST_ITERATIONS, fit_dense, minimise
from conceptry.trainer.parts.fitted_head import Solution

CONCEPTS, SAMPLES_IN_A_CLASS, FLIPPED_SHARE, PENALTY = 112, 20, 0.1, 0.003


def benchmark_head(classes: int, device: torch.device, repeats: int) -> list[Row]:
    """Each row has the loss that its fit reached, so that stopping early cannot pass for speed."""
    torch.manual_seed(0)
    label = torch.arange(classes).repeat(SAMPLES_IN_A_CLASS)
    typical = (torch.rand(classes, CONCEPTS) < 0.2)[label]
    concepts = (typical ^ (torch.rand(typical.shape) < FLIPPED_SHARE)).float()
    concepts, label = (concepts - concepts.mean(0)).to(device), label.to(device)
    fits: dict[str, Callable[[], Solution]] = {
        "autograd": partial(_fit_by_autograd, concepts.double(), label, classes),
        "conceptry": partial(fit_dense, concepts, label, concepts.new_ones(len(label)), classes, PENALTY),
    }
    solutions: dict[str, Solution] = {}

    def fit(name: str) -> None:
        solutions[name] = fits[name]()

    variants = {name: partial(fit, name) for name in fits}
    rows = measure(f"{classes}-classes", variants, repeats=repeats, warmup=0, device=device)
    losses = {name: _summed_loss(concepts, label, *solution).item() for name, solution in solutions.items()}
    return [replace(row, details={"loss": losses[row.variant]}) for row in rows]


def _summed_loss(concepts: Tensor, label: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    logits = functional.linear(concepts.double(), weight.double(), bias.double())
    squares = weight.square().sum() + bias.square().sum()
    return functional.cross_entropy(logits, label, reduction="sum") + PENALTY * squares


def _fit_by_autograd(concepts: Tensor, label: Tensor, classes: int) -> Solution:
    weight = concepts.new_zeros(classes, CONCEPTS, requires_grad=True)
    bias = concepts.new_zeros(classes, requires_grad=True)
    minimise(
        lambda: _summed_loss(concepts, label, weight, bias) / len(label), [weight, bias], MOST_ITERATIONS
    )
    return weight.detach(), bias.detach()
