"""What the true concepts alone say about the label, whatever the model."""

import hashlib
import math
from collections.abc import Callable
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from conceptry.shards.format.source import UNLABELLED
from conceptry.trainer.evaluation.fitting import fit_network, standardizer
from conceptry.trainer.metrics.statistics import Array
from conceptry.trainer.parts.annotations import Annotations, row_hashes
from conceptry.trainer.parts.task import ConceptSpace, Task

MOST_SAMPLES = 20_000
TRUSTED_COUNT = 5  # a concept vector seen this often is answered with its labels' frequencies
CHUNK_ROWS = 1024
SMOOTHING = 1.0  # samples at the overall rate that join each class's counts
_latest: dict[bytes, Callable[[Tensor], Tensor]] = {}  # a search's trials and a report's runs share a network


class Reference:
    """Two classifiers that read concepts: one as good as we can make it, and one that only counts.

    `fitted` is in random order.
    """

    def __init__(self, task: Task, fitted: Annotations, source: Literal["train", "same split"]) -> None:
        self.space, self.classes, self.source = ConceptSpace(task), len(task.classes), source
        self.fitted = fitted.take(fitted.label != UNLABELLED).take(slice(MOST_SAMPLES))
        counts = self.fitted.label.bincount(minlength=self.classes) + 0.5
        self.prior = counts / counts.sum()
        patterns = _patterns(self.fitted.concepts, self.fitted.known)
        seen, numbers, times = np.unique(patterns, return_inverse=True, return_counts=True)
        trusted = times >= TRUSTED_COUNT
        rows = trusted[numbers]
        cells = (trusted.cumsum() - 1)[numbers[rows]] * self.classes + self.fitted.label.numpy()[rows]
        votes = np.bincount(cells, minlength=trusted.sum() * self.classes).reshape(-1, self.classes)
        self.seen, self.frequencies = seen[trusted], torch.from_numpy(votes / times[trusted, None]).float()

    def probabilities(self, concepts: Tensor, known: Tensor) -> Tensor:
        """(N, classes). It looks up frequent concept vectors, and gives the rest to a small network."""
        patterns = _patterns(concepts, known)
        frequent = torch.from_numpy(np.isin(patterns, self.seen))
        answers = self.prior.repeat(len(frequent), 1)
        answers[frequent] = self.frequencies[np.searchsorted(self.seen, patterns[frequent.numpy()])]
        if not frequent.all() and len(self.fitted.label) > 1:
            answers[~frequent] = self._network(_inputs(concepts[~frequent], known[~frequent])).softmax(1)
        return answers

    def accuracy(self, scored: Annotations) -> float:
        parts = zip(
            *(tensor.split(CHUNK_ROWS) for tensor in (scored.concepts, scored.known, scored.label)),
            strict=True,
        )
        right = sum(int((self.probabilities(*given).argmax(1) == label).sum()) for *given, label in parts)
        return right / len(scored.label)

    @cached_property
    def _network(self) -> Callable[[Tensor], Tensor]:
        inputs, label = _inputs(self.fitted.concepts, self.fitted.known), self.fitted.label
        key = hashlib.sha256(
            b"".join(tensor.numpy().tobytes() for tensor in (inputs, label, self.prior))
        ).digest()
        if key not in _latest:
            scale = standardizer(inputs)
            network = fit_network(
                scale(inputs),
                self.prior.log(),
                lambda logits, rows: functional.cross_entropy(logits, label[rows]),
            )
            _latest.clear()
            _latest[key] = lambda rows: network(scale(rows))
        return _latest[key]

    def evidence(self, concepts: Tensor, mask: Tensor) -> Tensor:
        """(N, classes): the sum of log P(concept | class) under `mask`, but for a constant in each row.

        A concept that is not binary is Gaussian within a class.
        """
        space, (means, variances) = self.space, self._class_moments
        values = space.from_data(concepts).double() * mask
        rates, precision = means.clamp(1e-9, 1 - 1e-9), ~space.binary / variances
        absent = (1 - rates).log() * space.yes_or_no
        linear = rates.log() * space.binary - absent + precision * means
        constant = absent - (precision * means.square() + ~space.binary * (math.tau * variances).log()) / 2
        total = values @ linear.T + mask.double() @ constant.T
        return total if space.all_binary else total - values.square() @ precision.T / 2

    @cached_property
    def _class_moments(self) -> tuple[Tensor, Tensor]:
        """Each (classes, K), in a head's units."""
        concepts, known, label, _ = self.fitted
        values = self.space.from_data(concepts).double() * known
        counts, sums, squares = (
            torch.zeros(self.classes, values.shape[1], dtype=torch.float64).index_add_(0, label, terms)
            for terms in (known.double(), values, values.square())
        )
        overall = (sums.sum(0) + 0.5 * self.space.binary) / (counts.sum(0) + 1)
        means = (sums + SMOOTHING * overall) / (counts + SMOOTHING)
        squared_deviations = squares - 2 * means * sums + counts * means.square()
        return means, (squared_deviations + SMOOTHING) / (counts + SMOOTHING)


def concept_bound(samples: Annotations) -> float:
    """No function of the true concepts is more accurate on these samples.

    One with an unknown concept counts as right, since that concept might settle it.
    """
    complete = samples.known.numpy().all(1)
    distinct, numbers = np.unique(_patterns(samples.concepts, samples.known)[complete], return_inverse=True)
    classes, most = int(samples.label.max()) + 1, np.zeros(len(distinct), np.int64)
    pairs, votes = np.unique(numbers * classes + samples.label.numpy()[complete], return_counts=True)
    np.maximum.at(most, pairs // classes, votes)
    return float(most.sum() + np.count_nonzero(~complete)) / len(samples.label)


def _inputs(concepts: Tensor, known: Tensor) -> Tensor:
    return torch.cat([concepts, known.float()], dim=1)


def _patterns(concepts: Tensor, known: Tensor) -> Array:
    parts = zip(concepts.split(CHUNK_ROWS), known.split(CHUNK_ROWS), strict=True)
    return np.concatenate([row_hashes(values.where(given, math.nan)) for values, given in parts])
