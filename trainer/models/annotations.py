"""What can be learnt from concepts and labels alone, with no image: their vectors, and a head on them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shards.source import UNLABELLED
from trainer.models.elastic_net import Problem
from trainer.models.sparse_head import Sparsity, fit_sparse
from trainer.models.task import ConceptSpace

FITTED_HEAD = "Fit a linear head on the true concepts first, and train the rest as an offset to it."
HEAD_PENALTY = "On the fitted head's squared weights, beside a loss summed over samples. Less seals better."
SPARSE_SAMPLES = 50_000  # the most that such a head is fitted to
_CHUNK_ROWS = 1024


class Annotations(NamedTuple):
    concepts: Tensor  # (N, K) in the data's units, 0 where unknown
    known: Tensor  # (N, K)
    label: Tensor  # (N,)
    group: Tensor | None = None  # (N,) equal for the samples of one person, if the data says

    def take(self, rows: Tensor | slice) -> "Annotations":
        group = None if self.group is None else self.group[rows]
        return Annotations(self.concepts[rows], self.known[rows], self.label[rows], group)

    def completed(self) -> "Annotations":
        """The rows with any known concept. A gap takes the value of the class's nearest row that has one,
        which is a random one if the rows are in random order. `known` stays as it was."""
        kept = self.take(self.known.any(1))
        if kept.known.all():
            return kept
        concepts, known, label, _ = kept = kept.take(kept.label.argsort(stable=True))
        places = torch.arange(len(label))[:, None]
        before = places.where(known, -1).cummax(0).values
        after = places.where(known, len(label)).flip(0).cummin(0).values.flip(0)
        earlier = (before >= 0) & ((label[before] == label[:, None]) | (after == len(label)))
        donors = before.where(earlier, after.clamp(max=len(label) - 1))
        return kept._replace(concepts=concepts.gather(0, donors))


def row_hashes(rows: Tensor) -> np.ndarray:
    """(N,) numbers that are equal for equal rows of float32. NaN equals NaN."""
    weights = np.random.RandomState(0).randint(2**62, size=rows.shape[1], dtype=np.uint64)
    hashes = np.empty(len(rows), np.uint64)
    for start in range(0, len(hashes), _CHUNK_ROWS):
        part = slice(start, start + _CHUNK_ROWS)
        bits = (rows[part].float() + 0.0).numpy().view(np.uint32).astype(np.uint64)  # -0.0 becomes 0.0
        hashes[part] = (bits ^ (bits >> 23)) @ weights  # the shift fills the low bits, which 1.0 leaves empty
    return hashes


def distinct_rows(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each distinct row and the sum of its copies' weights, the heaviest first."""
    _, firsts, numbers = np.unique(row_hashes(rows), return_index=True, return_inverse=True)
    totals = torch.from_numpy(np.bincount(numbers, weights.double().numpy(), len(firsts)).astype(float))
    order = totals.argsort(descending=True, stable=True)
    return torch.from_numpy(firsts)[order], totals[order]


def minimise(loss: Callable[[], Tensor], weights: list[Tensor], iterations: int) -> None:
    """For a smooth, convex loss in float64."""
    solver = torch.optim.LBFGS(
        weights,
        max_iter=iterations,
        tolerance_grad=1e-9,
        tolerance_change=1e-13,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def with_gradients() -> Tensor:
        solver.zero_grad()
        (value := loss()).backward()
        return value.detach()

    solver.step(with_gradients)


class FittedHead(nn.Module):
    """A linear map from concepts to labels. It is fitted on true concepts before training, and never
    changes, so whatever else reaches the label can only add to what the concepts say."""

    ITERATIONS, MOST_LOGITS = 300, 10_000_000
    weight: Tensor
    bias: Tensor

    def __init__(self, concepts: int, classes: int, penalty: float, sparsity: Sparsity | None = None) -> None:
        """`sparsity` makes it sparse, in place of the `penalty`."""
        super().__init__()
        self.penalty, self.sparsity = penalty, sparsity
        self.register_buffer("weight", torch.zeros(classes, concepts))
        self.register_buffer("bias", torch.zeros(classes))

    def forward(self, activations: Tensor) -> Tensor:
        return functional.linear(activations, self.weight, self.bias)

    @torch.enable_grad()
    def fit(self, space: ConceptSpace, training: Annotations, class_weights: Tensor | None) -> None:
        """A sample counts by the share of its concepts that is known."""
        most = SPARSE_SAMPLES if self.sparsity else max(20_000, self.MOST_LOGITS // len(self.bias))
        concepts, known, label, _ = training.take(training.label != UNLABELLED).take(slice(most)).completed()
        rows, counts = distinct_rows(torch.cat([concepts, label[:, None]], 1), known.float().mean(1))
        if not len(rows):
            return
        inputs, label = space.from_data(concepts[rows]), label[rows]
        counts = counts if class_weights is None else counts * class_weights[label]
        if self.sparsity:
            problem = Problem.of(inputs, label, counts)
            found = problem.in_data_units(fit_sparse(problem, len(self.bias), self.sparsity))
        else:
            found = self._dense(inputs.double(), label, counts)
        for buffer, values in zip(self.buffers(), found, strict=True):
            buffer.copy_(values.detach())

    def _dense(self, inputs: Tensor, label: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        centre, total = counts @ inputs / counts.sum(), counts.sum()
        inputs = inputs - centre
        weight, bias = (torch.zeros_like(one, dtype=torch.float64).requires_grad_() for one in self.buffers())

        def loss() -> Tensor:
            errors = functional.cross_entropy(torch.addmm(bias, inputs, weight.T), label, reduction="none")
            return (counts @ errors + self.penalty * (weight.square().sum() + bias.square().sum())) / total

        minimise(loss, [weight, bias], self.ITERATIONS)
        return weight, bias - weight @ centre
