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
from conceptry.shards.gaps import GapSignal, gap_signal
from conceptry.trainer.evaluation.bayes import Evidence
from conceptry.trainer.evaluation.fitting import fit_network, held_out, standardizer
from conceptry.trainer.metrics.statistics import Array, seeded_order
from conceptry.trainer.parts.annotations import Annotations, row_hashes
from conceptry.trainer.parts.task import ConceptSpace, Task

MOST_SAMPLES = 20_000
TRUSTED_COUNT = 5  # a concept vector seen this often is answered with its labels' frequencies
BORROWED = 5  # values from all classes that join a class's own, where its gaps are filled
DECISIVE = 0.9
CHUNK_ROWS = 1024
_latest: dict[bytes, Callable[[Tensor], Tensor]] = {}  # a search's trials and a report's runs share a network
Source = Literal["train", "other data's train", "same split"]


class Reference:
    """A classifier that reads concepts, as good as we can make it. Which cells are missing tells it nothing.

    `samples` are in random order. It is fitted on a draw of them that holds every class, and then given the
    classes' shares of the whole.
    """

    def __init__(self, task: Task, samples: Annotations, source: Source) -> None:
        self.task, self.space, self.classes, self.source = task, ConceptSpace(task), len(task.classes), source
        if (samples.label == UNLABELLED).any():
            samples = samples.take(samples.label != UNLABELLED)
        counts = samples.label.bincount(minlength=self.classes)
        self.prior = _shares(torch.tensor(task.class_counts) if source == "train" else counts)
        drawn = samples.drawn(MOST_SAMPLES)
        self.fitted = drawn.take(seeded_order(len(drawn.label)))
        self.drawn_shares = _shares(self.fitted.label.bincount(minlength=self.classes))
        gaps_tell = telling_gaps(self.fitted) is not None
        self.taught = with_gaps_at_random(self.fitted) if gaps_tell else self.fitted
        self.seen, self.frequencies = _frequent_vectors(self.taught, self.classes)
        if gaps_tell:  # filled cells repeat others, so their counts can be trusted only where they agree
            decisive = self.frequencies.amax(1) >= DECISIVE
            self.seen, self.frequencies = self.seen[decisive.numpy()], self.frequencies[decisive]

    def likelihoods(self, concepts: Tensor, known: Tensor) -> Tensor:
        """(N, classes) probabilities, if the classes were equally common.

        It looks up frequent concept vectors, and gives the rest to a small network.
        """
        patterns, annotated = _patterns(concepts, known), known.any(1)
        frequent = torch.from_numpy(np.isin(patterns, self.seen)) & annotated
        answers = self.drawn_shares.repeat(len(frequent), 1)
        answers[frequent] = self.frequencies[np.searchsorted(self.seen, patterns[frequent.numpy()])]
        if (rare := annotated & ~frequent).any() and len(self.taught.label) > 1:
            answers[rare] = self._network(_inputs(concepts[rare], known[rare])).softmax(1)
        return functional.normalize(answers / self.drawn_shares, 1)

    def answers(self, scored: Annotations, *, balanced: bool = False) -> Tensor:
        """The best for accuracy, or for balanced accuracy."""
        parts = zip(scored.concepts.split(CHUNK_ROWS), scored.known.split(CHUNK_ROWS), strict=True)
        prior = 1 if balanced else self.prior
        return torch.cat([(self.likelihoods(*given) * prior).argmax(1) for given in parts])

    def accuracy(self, scored: Annotations) -> float:
        return int((self.answers(scored) == scored.label).sum()) / len(scored.label)

    @cached_property
    def evidence(self) -> Evidence | None:
        """For the Bayes control. None if it would count the samples that it is scored on."""
        return None if self.source == "same split" else Evidence(self.task, self.fitted)

    @cached_property
    def _network(self) -> Callable[[Tensor], Tensor]:
        inputs, label = _inputs(self.taught.concepts, self.taught.known), self.taught.label
        key = hashlib.sha256(
            b"".join(tensor.numpy().tobytes() for tensor in (inputs, label, self.drawn_shares))
        ).digest()
        if key not in _latest:
            scale = standardizer(inputs)
            network = fit_network(
                scale(inputs),
                self.drawn_shares.log(),
                lambda logits, rows: functional.cross_entropy(logits, label[rows]),
            )
            _latest.clear()
            _latest[key] = lambda rows: network(scale(rows))
        return _latest[key]


def _frequent_vectors(samples: Annotations, classes: int) -> tuple[Array, Tensor]:
    """Their hashes in ascending order, and the frequencies of their labels."""
    patterns = _patterns(samples.concepts, samples.known)
    seen, numbers, times = np.unique(patterns, return_inverse=True, return_counts=True)
    trusted = times >= TRUSTED_COUNT
    rows = trusted[numbers]
    cells = (trusted.cumsum() - 1)[numbers[rows]] * classes + samples.label.numpy()[rows]
    votes = np.bincount(cells, minlength=trusted.sum() * classes).reshape(-1, classes)
    return seen[trusted], torch.from_numpy(votes / times[trusted, None]).float()


def telling_gaps(samples: Annotations) -> GapSignal | None:
    """How well the missing cells alone predict the label, if they do."""
    group = None if samples.group is None else samples.group.numpy()
    return gap_signal(samples.known.numpy(), samples.label.numpy(), group)


def with_gaps_at_random(samples: Annotations) -> Annotations:
    """Each gap is filled from a sample of the same class, and each sample then gets the gaps of any other."""
    generator, held = np.random.RandomState(0), held_out(len(samples.label))
    # The rows that stop the network's fit borrow only from each other, or it would learn copies by heart.
    concepts = np.concatenate(
        [_filled(samples.take(rows), generator) for rows in (slice(held), slice(held, None))]
    )
    shown = samples.known[torch.from_numpy(generator.permutation(len(concepts)))]
    return samples._replace(concepts=torch.from_numpy(concepts) * shown, known=shown)


def _filled(samples: Annotations, generator: np.random.RandomState) -> Array:
    order = samples.label.argsort(stable=True).numpy()
    concepts, known, label = samples.concepts.numpy().copy(), samples.known.numpy(), samples.label.numpy()
    # A sample's draws serve for all its gaps, so that cells which are missing together come from one donor.
    places, borrowing = generator.random_sample((2, len(label)))
    for column in np.flatnonzero(known.any(0) & ~known.all(0)):
        donors, gaps = order[known[order, column]], np.flatnonzero(~known[:, column])
        start, stop = label[donors].searchsorted([label[gaps], label[gaps] + 1])
        any_class = borrowing[gaps] * (stop - start + BORROWED) < BORROWED
        chosen = np.where(any_class, places[gaps] * len(donors), start + places[gaps] * (stop - start))
        concepts[gaps, column] = concepts[donors[chosen.astype(int)], column]
    return concepts


def concept_bound(samples: Annotations, weights: Array) -> float:
    """No function of the true concepts is more accurate on these samples, with these weights.

    One with an unknown concept counts as right, since that concept might settle it.
    """
    complete = samples.known.numpy().all(1)
    distinct, numbers = np.unique(_patterns(samples.concepts, samples.known)[complete], return_inverse=True)
    classes, most = int(samples.label.max()) + 1, np.zeros(len(distinct))
    pairs, places = np.unique(numbers * classes + samples.label.numpy()[complete], return_inverse=True)
    np.maximum.at(most, pairs // classes, np.bincount(places, weights[complete]))
    return float((most.sum() + weights[~complete].sum()) / weights.sum())


def _shares(counts: Tensor) -> Tensor:
    return (counts + 0.5) / (counts + 0.5).sum()


def _inputs(concepts: Tensor, known: Tensor) -> Tensor:
    return torch.cat([concepts, known.float()], dim=1)


def _patterns(concepts: Tensor, known: Tensor) -> Array:
    parts = zip(concepts.split(CHUNK_ROWS), known.split(CHUNK_ROWS), strict=True)
    return np.concatenate([row_hashes(values.where(given, math.nan)) for values, given in parts])
