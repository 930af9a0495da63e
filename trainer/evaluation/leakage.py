"""How much the side channel knows about the true concepts, beside the same measures on shuffled pairs."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from conceptry.trainer.evaluation.encoded import EncodedSplit
from conceptry.trainer.evaluation.fitting import fit_network, restoring_weights, standardizer
from conceptry.trainer.evaluation.results import Leakage
from conceptry.trainer.metrics.concepts import columns
from conceptry.trainer.metrics.statistics import (
    defined,
    derangement,
    halves,
    nanmean,
    ratio,
    seeded_order,
    seeded_rows,
)
from conceptry.trainer.metrics.table import Figures
from conceptry.trainer.parts.annotations import stratified_rows
from conceptry.trainer.parts.task import ConceptSpace, Task

MOST_SAMPLES, LEAST_SAMPLES = 6000, 20
MOST_PAIRS = 1_000_000  # of a concept and a dimension, whose correlations are taken
VARIANCE_FLOOR = 0.01  # of a standardised concept, so that a perfect copy has a finite bound


def leakage(task: Task, encoded: EncodedSplit) -> Leakage | None:
    """None without a side channel, or with too few samples."""
    if encoded.side.shape[1] == 0 or len(encoded) < LEAST_SAMPLES:
        return None
    order = seeded_rows(len(encoded), len(encoded))
    first = halves(len(encoded), encoded.group)[order]
    if min(first.sum(), (~first).sum()) < 2:
        return None
    label = encoded.label[order[first]]
    chosen = stratified_rows(label, MOST_SAMPLES // 2)
    chosen = chosen[seeded_order(len(chosen))]
    weights = restoring_weights(label[chosen], label.bincount())
    drawn = encoded.take(torch.cat([order[first][chosen], order[~first][: MOST_SAMPLES // 2]]))
    side, donors = standardizer(drawn.side)(drawn.side), derangement(len(drawn))
    return Leakage(
        samples=len(drawn),
        **_measures(task, side, drawn.concepts, drawn.known, weights),
        shuffled=_measures(task, side, drawn.concepts[donors], drawn.known[donors], weights),
    )


def _measures(task: Task, side: Tensor, concepts: Tensor, known: Tensor, weights: Tensor) -> Figures:
    """The first rows, one for each of `weights`, are a draw with every class. The rest are scored."""
    dimensions = seeded_rows(side.shape[1], max(1, MOST_PAIRS // concepts.shape[1])).sort().values
    of_rows = functional.pad(weights, (0, len(side) - len(weights)), value=1)
    sizes = cross_correlation(side[:, dimensions], concepts, known, of_rows[:, None]).abs().flatten()
    sizes = sizes[sizes.isfinite()].double()
    return {
        "cross_correlation": defined(sizes.mean()),
        "largest_correlation": defined(sizes.max()) if len(sizes) else None,
        **_probe(task, side, concepts, known, weights),
    }


def cross_correlation(side: Tensor, concepts: Tensor, known: Tensor, of_rows: Tensor | float = 1.0) -> Tensor:
    """(K, S) Pearson correlations over the rows where each concept is known; NaN where either is constant."""
    weights = known * of_rows / (known * of_rows).sum(0)
    centred = (concepts - (weights * concepts).sum(0)) * known
    varies = concepts.masked_fill(~known, -math.inf).amax(0) > concepts.masked_fill(~known, math.inf).amin(0)
    side_variance = weights.T @ side.square() - (weights.T @ side).square()
    variances = (weights * centred.square()).sum(0)[:, None] * side_variance
    correlation = ((weights * centred).T @ side * variances.rsqrt()).clamp(-1, 1)
    return correlation.masked_fill(~varies[:, None] | (side_variance < 1e-5), math.nan)


def _probe(task: Task, side: Tensor, concepts: Tensor, known: Tensor, weights: Tensor) -> Figures:
    """Fits q(concepts | side) on the rows that have `weights`, and scores it on the rest.

    q is Bernoulli for a binary concept and Gaussian for any other. It is the probe, and CLUB's critic.
    """
    task = task.model_copy(update={"categorical": ()})  # each value is probed on its own
    space, half = ConceptSpace(task), len(weights)
    target, counted = space.from_data(concepts) * known, known[:half] * weights[:, None]

    def loss(outputs: Tensor, rows: Tensor) -> Tensor:
        cells = functional.binary_cross_entropy_with_logits(outputs, target[rows], reduction="none")
        if not space.all_binary:
            cells = torch.where(space.binary, cells, (outputs - target[rows]).square() / 2)
        return (cells * counted[rows]).sum(1).mean()

    means = (target[:half] * counted).sum(0) / counted.sum(0).clamp(min=1e-9)
    outputs = fit_network(side[:half], torch.where(space.binary, means.logit(1e-3), means), loss)(side)
    errors = ((outputs - target)[:half].square() * counted).sum(0) / counted.sum(0).clamp(min=1e-9)
    precision = torch.where(space.binary, 1.0, 1 / errors.clamp(min=VARIANCE_FLOOR))
    held = outputs[half:]
    scored = list(columns(task, space.values(held), held, concepts[half:], known[half:]))
    return {
        "club": defined(club(held * precision, target[half:], known[half:])),
        "probe_auroc": defined(nanmean(column.auroc() for column in scored)),
        "probe_r2": defined(
            nanmean(
                1 - ratio(column.squared_errors().mean(), column.truth[column.known].var())
                for column in scored
                if column.kind != "binary" and column.known.any()
            )
        ),
    }


def club(natural: Tensor, target: Tensor, known: Tensor) -> float:
    """The mean of log q over matched pairs less that over all pairs, in nats, summed over the concepts.

    For an exponential family that is the covariance of the target and q's natural parameter: the logit, or
    the mean over the variance.
    """
    weights = known.double() / known.sum(0).clamp(min=1)
    centred = target - (weights * target).sum(0)
    return float((weights * centred * natural).sum())
