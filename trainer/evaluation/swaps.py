"""What the verdict's test needs: whose concepts each sample gets, and answers that no threshold hides."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from conceptry.trainer.evaluation.encoded import EncodedSplit
from conceptry.trainer.evaluation.reference import Reference
from conceptry.trainer.metrics.statistics import Array, nanmean, recalls, seeded_rows
from conceptry.trainer.parts.annotations import stratified_rows

POOL_SAMPLES = 2000
RULED_OUT = 0.1  # concepts rule a class out if, of equally common classes, it keeps this share of its chance
LEAST_LOSS, CLEAR_LOSS = 0.02, 0.1  # of balanced accuracy, to a poor threshold
LEVELLING_STEPS = 30


class Donors(NamedTuple):
    """For each sample, one of another class, unless the split has only one."""

    rows: Tensor  # (N,)
    ruling_out: Tensor  # (N,) whether the donor's concepts, both true and as predicted, rule the label out


def pool_of(label: Tensor) -> Tensor:
    """Rows of a split, with every class among them."""
    order = seeded_rows(len(label), len(label))
    return order[stratified_rows(label[order], max(POOL_SAMPLES, len(label.unique())))]


def draw_donors(encoded: EncodedSplit, pool: Tensor, values: Tensor, reference: Reference) -> Donors:
    """`values` are the predicted concepts. A donor with no known concept is judged by those alone."""
    space, label = reference.space, encoded.label
    predicted, known = space.to_data(space.rounded(space.from_data(values[pool]))), encoded.known[pool]
    predicted = predicted.round().where(space.graded, predicted)
    chances = reference.likelihoods(predicted, torch.ones_like(known))
    chances = chances.maximum(reference.likelihoods(encoded.concepts[pool], known) * known.any(1)[:, None])
    other_class = torch.arange(reference.classes)[:, None] != label[pool]
    fit = (chances <= RULED_OUT / reference.classes).T & other_class
    ruled_out = fit.any(1)
    fit = fit.where(ruled_out[:, None], other_class)
    counts = fit.sum(1)
    draws = torch.from_numpy(np.random.RandomState(2).randint(2**31, size=len(label)))
    places = (counts.cumsum(0) - counts)[label] + draws % counts[label].clamp(min=1)
    return Donors(functional.pad(pool[fit.nonzero()[:, 1]], (0, 1))[places], ruled_out[label])


def levelling_offsets(
    log_probabilities: Tensor, label: Tensor, decided: Array, pool: Tensor
) -> Tensor | None:
    """What to add to the logits of a model that leans so far to some classes that its answers hide much of
    its skill. None for any other model. `log_probabilities` are (classes, N)."""
    classes, present = len(log_probabilities), len(label.unique())
    if present < 2:
        return None
    offsets = _balancing(log_probabilities[:, pool].T, label[pool])
    levelled = torch.cat([(part.T + offsets).max(1).indices for part in log_probabilities.split(1024, 1)])
    achieved, possible = (
        nanmean(recalls(said, label.numpy(), classes)) for said in (decided, levelled.numpy())
    )
    half_the_skill = (possible - 1 / present) / 2
    return offsets if possible - achieved >= min(max(half_the_skill, LEAST_LOSS), CLEAR_LOSS) else None


def _balancing(log_probabilities: Tensor, label: Tensor) -> Tensor:
    """With these offsets each class would get the same total probability, if all were equally common."""
    counts = label.bincount(minlength=log_probabilities.shape[1])
    start = -log_probabilities.amax(0)  # or a class that is never in question could round to 0
    others = (log_probabilities + start).double().log_softmax(1).clamp(min=-200).exp()
    weights = 1 / counts.double()[label]
    true = others.gather(1, label[:, None])[:, 0]
    others.scatter_(1, label[:, None], 0)
    factors = (counts > 0).double()
    for _ in range(LEVELLING_STEPS):
        wrong = others @ factors
        shares = weights / (wrong + true * factors[label])
        lost, won = label.bincount(shares * wrong, len(counts)), factors * (shares @ others)
        factors = (factors * (lost / won) ** 0.25).where(counts > 0, 0)  # a longer step overshoots
    return (start + factors.log().float()).nan_to_num(neginf=-math.inf)
