"""Which concept vectors a model may store. One that few people share would be an individual's annotations."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from conceptry.shards.format.source import UNLABELLED
from conceptry.trainer.parts.annotations import Annotations, distinct_rows
from conceptry.trainer.parts.task import ConceptSpace

LEAST_SHARED = 5  # samples; where the data has groups, such as patients, a group counts once


class Vectors(NamedTuple):
    """The distinct concept vectors of some annotations, the commonest first."""

    values: Tensor  # (V, K) in a head's units; continuous concepts are 0
    counts: Tensor  # (V,) the sums of `Annotations.weights`
    storable: Tensor  # (V,) whether it is shared by enough people, or by a whole class


def concept_vectors(space: ConceptSpace, training: Annotations, class_counts: Sequence[int]) -> Vectors:
    rows = training.completed()
    values = space.rounded(space.from_data(rows.concepts)) * ~space.continuous
    firsts, counts, vector_of = distinct_rows(values, rows.weights(class_counts))
    # A filled gap is a copy of another sample's cell, so each cell needs its own five witnesses.
    stored = rows.known.any(0) & ~space.continuous
    storable = (_witnesses(rows, vector_of, len(firsts))[:, stored] >= LEAST_SHARED).all(1)
    described = class_cells(space, rows, class_counts)[:, stored].all(1)
    labelled = rows.label != UNLABELLED
    classes, vectors = torch.stack([rows.label, vector_of])[:, labelled].unique(dim=1)
    uniform = classes.bincount(minlength=len(class_counts)) == 1
    storable[vectors[(uniform & described)[classes]]] = True
    return Vectors(values[firsts], counts, storable)


def recurring_share(values: Tensor, known: Tensor) -> float:
    """Of the rows with any known cell: those that enough others equal, in their gaps too."""
    rows = values.round().where(known, torch.nan)[known.any(1)]
    counts = distinct_rows(rows, torch.ones(len(rows)))[1]
    return float(counts[counts >= LEAST_SHARED].sum() / len(rows)) if len(rows) else 1.0


def class_cells(space: ConceptSpace, training: Annotations, class_counts: Sequence[int]) -> Tensor:
    """(classes, K) whether a class's mean of a concept describes the class, and not a few of its members."""
    rows = training.take(training.label != UNLABELLED)
    witnesses = _witnesses(rows, rows.label, len(class_counts))
    known = torch.zeros_like(witnesses).index_add_(0, rows.label, rows.known.int())
    values = space.rounded(space.from_data(rows.concepts))
    places = rows.label[:, None].expand_as(values)
    highest, negated_lowest = (
        torch.full(witnesses.shape, -torch.inf).scatter_reduce_(
            0, places, (sign * values).masked_fill(~rows.known, -torch.inf), "amax"
        )
        for sign in (1, -1)
    )
    # Where no two members of any class differ, as in CUB, the concepts were given for each class.
    repeats = (witnesses - 1).clamp(min=0).sum(0)
    by_class = (highest <= -negated_lowest)[:, ~space.continuous].all() & (repeats >= LEAST_SHARED)
    whole = known == torch.tensor(class_counts)[:, None]
    return (witnesses >= LEAST_SHARED) | whole | (by_class & ~space.continuous)


def _witnesses(rows: Annotations, sets: Tensor, count: int) -> Tensor:
    """(count, K) in each set of rows, how many people's value of each concept is known."""
    known = rows.known.int()
    if rows.group is not None and len(sets):
        (sets, _), person_of = torch.stack([sets, rows.group]).unique(dim=1, return_inverse=True)
        known = known.new_zeros(len(sets), known.shape[1]).index_add_(0, person_of, known).clamp(max=1)
    return known.new_zeros(count, known.shape[1]).index_add_(0, sets, known)
