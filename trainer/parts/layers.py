"""Small layers that several models use."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from conceptry.trainer.parts.global_batch import global_batch

MOST_UNITS = 65_536  # of any size in a config
VARIANCE_FLOOR = 1e-5
MOMENTUM = 0.1  # of running statistics


def mlp(inputs: int, hidden: int, outputs: int, *, layers: int = 2, bias: bool = True) -> nn.Module:
    """`layers` linear maps with SiLU between them; a single one if `hidden` is 0. `bias` is the last's."""
    if hidden == 0 or layers == 1:
        return nn.Linear(inputs, outputs, bias=bias)
    stack = nn.Sequential()
    for before, after in pairwise([inputs] + [hidden] * (layers - 1)):
        stack.extend([nn.Linear(before, after), nn.SiLU()])
    return stack.append(nn.Linear(hidden, outputs, bias=bias))


def standardize(values: Tensor, floor: float = VARIANCE_FLOOR) -> Tensor:
    """Zero mean and unit variance in each column, over the global batch and with gradients."""
    mean, variance = global_batch().moments(values)
    return (values - mean) * torch.rsqrt(variance + floor)


class Standardizer(nn.Module):
    """Standardises by the global batch in training and by running statistics otherwise, or by fixed ones."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int, *, fixed: bool = False, floor: float = VARIANCE_FLOOR) -> None:
        super().__init__()
        self.fixed, self.floor = fixed, floor
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, values: Tensor) -> Tensor:
        if self.fixed or not self.training:
            # What functional.batch_norm calls. Its checks concern training, and show in a step on features.
            return torch.batch_norm(values, None, None, self.mean, self.variance, False, 0, self.floor, False)
        if not (batch := global_batch()).distributed:
            return functional.batch_norm(
                values, self.mean, self.variance, training=True, momentum=MOMENTUM, eps=self.floor
            )
        count, (mean, variance) = batch.count(values), batch.moments(values)
        self.mean.lerp_(mean.detach(), MOMENTUM)
        self.variance.lerp_(variance.detach() * (count / (count - 1)), MOMENTUM)
        return (values - mean) * torch.rsqrt(variance + self.floor)


class GroupedReadout(nn.Module):
    """One linear read-out for each concept: (B, K·n) to (B, K)."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, size).uniform_(-1, 1) / math.sqrt(size))
        self.bias = nn.Parameter(torch.zeros(count))

    def forward(self, values: Tensor) -> Tensor:
        return (values.unflatten(1, self.weight.shape) * self.weight).sum(2) + self.bias
