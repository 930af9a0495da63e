"""A linear head that is fitted to the labels from the true concepts alone, with no image."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.format.source import UNLABELLED
from conceptry.trainer.parts.annotations import Annotations, distinct_rows
from conceptry.trainer.parts.dense_head import fit_dense
from conceptry.trainer.parts.elastic_net import Problem
from conceptry.trainer.parts.sparse_head import Sparsity, fit_sparse
from conceptry.trainer.parts.task import ConceptSpace, Task

FITTED_HEAD = "Fit a linear head on the true concepts first, and train the rest as an offset to it."
HEAD_PENALTY = (
    "Penalty on the fitted head's squared weights. It is added to a loss that is summed over the samples. "
    "A smaller penalty leaves less for the side channel to add."
)
SPARSE_SAMPLES = 50_000  # the most that such a head is fitted to

Solution = tuple[Tensor, Tensor]  # weights and biases
Solve = Callable[[torch.device], Solution]


def _on_cpu(solve: Solve) -> Solution:
    return solve(torch.device("cpu"))


class FittedHead(nn.Module):
    """A linear map from concepts to labels. It is fitted on true concepts before training, and never
    changes, so whatever else reaches the label can only add to what the concepts say."""

    LEAST_SAMPLES, MOST_LOGITS = 20_000, 10_000_000
    weight: Tensor
    bias: Tensor

    def __init__(self, task: Task, penalty: float, sparsity: Sparsity | None = None) -> None:
        """`sparsity` makes it sparse, in place of the `penalty`."""
        super().__init__()
        self.class_counts, self.penalty, self.sparsity = task.class_counts, penalty, sparsity
        self.runner: Callable[[Solve], Solution] = _on_cpu  # a run solves once, on its device, for all ranks
        self.register_buffer("weight", torch.zeros(len(task.classes), len(task.concepts)))
        self.register_buffer("bias", torch.zeros(len(task.classes)))

    def forward(self, activations: Tensor) -> Tensor:
        return functional.linear(activations, self.weight, self.bias)

    def fit(self, space: ConceptSpace, training: Annotations, class_weights: Tensor | None) -> None:
        found = self.runner(lambda device: self._solve(space, training, class_weights, device))
        for buffer, values in zip(self.buffers(), found, strict=True):
            buffer.copy_(values)

    def _solve(
        self, space: ConceptSpace, training: Annotations, class_weights: Tensor | None, device: torch.device
    ) -> Solution:
        classes = len(self.bias)
        most = SPARSE_SAMPLES if self.sparsity else max(self.LEAST_SAMPLES, self.MOST_LOGITS // classes)
        drawn = training.take(training.label != UNLABELLED).drawn(most).completed()
        cells = torch.cat([drawn.concepts, drawn.label[:, None]], 1)
        rows, counts, _ = distinct_rows(cells, drawn.weights(self.class_counts))
        if not len(rows):
            return self.weight, self.bias
        inputs, label = space.from_data(drawn.concepts[rows]).float(), drawn.label[rows]
        counts = counts if class_weights is None else counts * class_weights[label]
        inputs, label, counts = (tensor.to(device) for tensor in (inputs, label, counts))
        if self.sparsity:
            problem = Problem.of(inputs, label, counts)
            weight, bias = problem.in_data_units(fit_sparse(problem, classes, self.sparsity))
        else:
            weight, bias = fit_dense(inputs, label, counts, classes, self.penalty)
        return weight.cpu(), bias.cpu()
