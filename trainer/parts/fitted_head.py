"""A linear head that is fitted to the labels from the true concepts alone, with no image."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.format.source import UNLABELLED
from conceptry.trainer.parts.annotations import Annotations, distinct_rows
from conceptry.trainer.parts.elastic_net import Problem
from conceptry.trainer.parts.sparse_head import Sparsity, fit_sparse
from conceptry.trainer.parts.task import ConceptSpace

FITTED_HEAD = "Fit a linear head on the true concepts first, and train the rest as an offset to it."
HEAD_PENALTY = "On the fitted head's squared weights, beside a loss summed over samples. Less seals better."
SPARSE_SAMPLES = 50_000  # the most that such a head is fitted to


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
        rows, counts, _ = distinct_rows(torch.cat([concepts, label[:, None]], 1), known.float().mean(1))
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
        weight, bias = (
            torch.zeros_like(buffer, dtype=torch.float64).requires_grad_() for buffer in self.buffers()
        )

        def loss() -> Tensor:
            errors = functional.cross_entropy(torch.addmm(bias, inputs, weight.T), label, reduction="none")
            return (counts @ errors + self.penalty * (weight.square().sum() + bias.square().sum())) / total

        minimise(loss, [weight, bias], self.ITERATIONS)
        return weight, bias - weight @ centre
