"""The Bayes control: corrections never reach the model, but weigh its own answer by what counts say."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from conceptry.trainer.metrics.statistics import halves, seeded_rows
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.task import ConceptSpace, Task

SMOOTHING = 1.0  # samples at the overall rate that join each class's counts
MOST_CORRELATED, CORRELATION_SAMPLES = 1000, 2000  # concepts that each is compared with, and on what
STRENGTHS = (*(0.5**halvings for halvings in range(7)), 0.0)


class Evidence:
    """What known concepts say of the class, by their counts in each. `fitted` is in random order."""

    def __init__(self, task: Task, fitted: Annotations) -> None:
        self.space = space = ConceptSpace(task)
        concepts, known, label, _ = fitted
        values = space.from_data(concepts).double() * known
        counts, sums, squares = (
            torch.zeros(len(task.classes), space.count, dtype=torch.float64).index_add_(0, label, terms)
            for terms in (known.double(), values, values.square())
        )
        overall = (sums.sum(0) + 0.5 * space.binary) / (counts.sum(0) + 1)
        means = (sums + SMOOTHING * overall) / (counts + SMOOTHING)
        variances = (squares - 2 * means * sums + counts * means.square() + SMOOTHING) / (counts + SMOOTHING)
        # A concept that is not binary is Gaussian within a class. Each of these is (classes, K).
        rates, self.precision = means.clamp(1e-9, 1 - 1e-9), ~space.binary / variances
        absent = (1 - rates).log() * space.yes_or_no
        self.linear = rates.log() * space.binary - absent + self.precision * means
        normaliser = self.precision * means.square() + ~space.binary * (math.tau * variances).log()
        self.constant = absent - normaliser / 2
        rows = slice(CORRELATION_SAMPLES)
        residuals = (values[rows] - (sums / counts.clamp(min=1))[label[rows]]) * known[rows]
        self.compared = seeded_rows(space.count, MOST_CORRELATED)
        self.overlap = _correlations(residuals.float(), known[rows].float(), self.compared)
        attribute = torch.empty(space.count, dtype=torch.long)
        for number, concept in enumerate(task.attributes):
            attribute[concept.columns] = number
        self.overlap *= (attribute[self.compared, None] != attribute) * (space.count / len(self.compared))

    def __call__(self, concepts: Tensor, mask: Tensor) -> Tensor:
        """(N, classes): the sum of log P(concept | class) under `mask`, but for a constant in each row.

        Concepts that vary together within a class share one vote, so twelve copies count as one.
        """
        votes = (mask / (1 + mask[:, self.compared].float() @ self.overlap)).double()
        values = self.space.from_data(concepts).double()
        total = (votes * values) @ self.linear.T + votes @ self.constant.T
        return total if self.space.all_binary else total - (votes * values.square()) @ self.precision.T / 2


def _correlations(residuals: Tensor, known: Tensor, compared: Tensor) -> Tensor:
    """(compared, K) sizes, over the rows where both are known; 0 within three standard errors of 0."""
    scaled = residuals * (residuals.square().sum(0) / known.sum(0).clamp(min=1)).clamp(min=1e-8).rsqrt()
    pairs = torch.tensor(float(len(known))) if known.all() else known[:, compared].T @ known
    sizes = (scaled[:, compared].T @ scaled / pairs.clamp(min=1)).abs().clamp(max=1)
    return sizes * (sizes.square() * pairs > 9)


class BayesControl:
    """Adds the evidence of corrected concepts to a model's uncorrected logits.

    Those have seen much of it already. So each half of the groups takes the evidence at the strength that is
    most accurate on the other half. Without `evidence` from training, that half also gives the counts.
    """

    def __init__(
        self,
        task: Task,
        evidence: Evidence | None,
        scored: Annotations,
        logits: Tensor,
        decide: Callable[[Tensor], Tensor],
    ) -> None:
        self.scored, self.logits, self.decide = scored, logits, decide
        first = halves(len(logits), scored.group)
        self.halves = [(rows, evidence or Evidence(task, scored.take(~rows))) for rows in (first, ~first)]

    def accuracy(self, mask: Tensor) -> float:
        hits = []
        for rows, evidence in self.halves:
            logits, label = self.logits[rows], self.scored.label[rows]
            added = evidence(self.scored.concepts[rows], mask[rows])
            added = (added - added.amax(1, keepdim=True)).float()
            answers = (self.decide(logits.add(added, alpha=strength)) for strength in STRENGTHS)
            hits.append(torch.stack([(said == label).sum() for said in answers]))
        first, second = hits
        return int(first[second.argmax()] + second[first.argmax()]) / len(mask)
