"""Fits the small networks that the audit uses as instruments. Seeded, and always on the CPU."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from conceptry.trainer.parts.layers import mlp

HIDDEN_UNITS, BATCH_ROWS = 128, 128
STEPS, STEPS_BETWEEN_CHECKS, PATIENCE = 300, 10, 6
HELD_OUT = 0.2

Loss = Callable[[Tensor, Tensor], Tensor]  # of the outputs for some rows, and the numbers of those rows


def standardizer(values: Tensor) -> Callable[[Tensor], Tensor]:
    """Scales by the moments of `values`, however small they are. A constant column becomes 0."""
    deviation, mean = torch.std_mean(values, 0, correction=0)
    scale = torch.where(values.amax(0) > values.amin(0), 1 / deviation, 0).nan_to_num(posinf=0)
    return lambda rows: (rows - mean) * scale


def restoring_weights(label: Tensor, class_counts: Tensor) -> Tensor:
    """(N,) with a mean of 1, which give each class of a stratified draw its share of the counts."""
    weights = class_counts[label] / label.bincount()[label]
    return weights / weights.mean()


def held_out(count: int) -> int:
    """How many rows, from the first, decide when `fit_network` stops."""
    return max(1, int(HELD_OUT * count))


def fit_network(inputs: Tensor, start: Tensor, loss: Loss) -> nn.Module:
    """A network whose outputs begin at `start`, stopped where the loss on a held-out fifth is least.

    The rows must be in random order, and at least two.
    """
    held = torch.arange(held_out(len(inputs)))
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        network = mlp(inputs.shape[1], HIDDEN_UNITS, len(start))
        first_weight, first_bias, last_weight, last_bias = network.parameters()
        last_weight.detach().zero_()
        last_bias.detach().copy_(start)
        # Adam moves every weight at one rate, so a wide layer needs a lower one.
        first = {"params": [first_weight, first_bias], "lr": 0.1 / max(inputs.shape[1], 16) ** 0.5}
        optimizer = torch.optim.Adam([first, {"params": [last_weight, last_bias]}], lr=0.01, fused=True)
        best, least, waited = copy.deepcopy(network), float("inf"), 0
        for _ in range(STEPS // STEPS_BETWEEN_CHECKS):
            for rows in torch.randint(len(held), len(inputs), (STEPS_BETWEEN_CHECKS, BATCH_ROWS)):
                optimizer.zero_grad()
                loss(network(inputs[rows]), rows).backward()
                optimizer.step()
            with torch.no_grad():
                current = float(loss(network(inputs[: len(held)]), held))
            waited += 1
            if current < least:
                best.load_state_dict(network.state_dict())
                least, waited = current, 0
            if waited == PATIENCE:
                break
    return best.requires_grad_(False)
