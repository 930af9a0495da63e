"""What predicted concepts carry beyond their own meaning: the label (CTL), and each other (ICL, OIS, NIS).

CTL and ICL are of Parisini et al. (2025), and OIS and NIS of Espinosa Zarlenga et al. (2023).
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from scipy.integrate import trapezoid
from scipy.spatial import KDTree
from scipy.special import digamma
from torch import Tensor
from torch.nn import functional

from conceptry.trainer.evaluation.fitting import standardizer
from conceptry.trainer.evaluation.leakage import cross_correlation
from conceptry.trainer.evaluation.results import ConceptLeakage
from conceptry.trainer.metrics.statistics import Array, auroc, defined, nanmean, ratio, seeded_rows
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.layers import mlp

MOST_SAMPLES, LEAST_SAMPLES, MOST_PAIRS, MOST_PROBED = 2000, 20, 200, 48
NEIGHBOURS, JITTER, MOST_DISCRETE = 3, 1e-10, 10
PROBE_UNITS, NICHE_UNITS, EPOCHS, BATCH_ROWS, RATE = 32, 20, 25, 128, 0.01


def concept_leakage(
    values: Tensor, truth: Annotations, binary: Tensor, impurity: bool
) -> ConceptLeakage | None:
    """`values` are the predicted concepts, of rows in random order. None with too few samples."""
    if len(values) < LEAST_SAMPLES:
        return None
    predicted, true, known = (
        np.ascontiguousarray(tensor.numpy().T) for tensor in (values.double(), truth.concepts, truth.known)
    )
    figures = {"ctl": ctl(predicted, true, known, truth.label.numpy()), "icl": icl(predicted, true, known)}
    if impurity:
        columns = binary.nonzero()[:, 0]
        columns = columns[seeded_rows(len(columns), MOST_PROBED)]
        probed = (
            values[:, columns].float(),
            (truth.concepts[:, columns] > 0.5).float(),
            truth.known[:, columns],
        )
        if len(columns):
            with torch.random.fork_rng(devices=[]), torch.enable_grad():
                figures |= {"ois": ois(*probed), "nis": nis(*probed)}
    return ConceptLeakage(samples=len(values), **{name: defined(figure) for name, figure in figures.items()})


def ctl(predicted: Array, true: Array, known: Array, label: Array) -> float:
    """All but `label` are (K, N)."""

    def excess(estimate: Array, actual: Array, labels: Array) -> float:
        gained = information(estimate, labels, classes=True) - information(actual, labels, classes=True)
        return ratio(max(gained, 0), _counted(labels, labels))

    given = zip(predicted, true, known, strict=True)
    return nanmean(
        excess(predicted_column[rows], true_column[rows], label[rows])
        for predicted_column, true_column, rows in given
        if rows.sum() >= LEAST_SAMPLES
    )


def icl(predicted: Array, true: Array, known: Array) -> float:
    """Over a seeded draw of the pairs, which grow with the square of the concepts."""
    firsts, seconds = np.triu_indices(len(predicted), 1)
    drawn = seeded_rows(len(firsts), MOST_PAIRS).numpy()

    @cache
    def self_information(of_predictions: bool, column: int, rows_used: bytes) -> float:
        values = (predicted if of_predictions else true)[column][np.frombuffer(rows_used, bool)]
        return information(values, values)

    def shared(of_predictions: bool, pair: list[int], rows: Array) -> float:
        first, second = (predicted if of_predictions else true)[pair][:, rows]
        alone = (self_information(of_predictions, column, rows.tobytes()) for column in pair)
        scale = math.sqrt(math.prod(alone))
        return information(first, second) / scale if scale else 0.0

    excesses = []
    for pair in np.stack([firsts[drawn], seconds[drawn]], 1).tolist():
        if (rows := known[pair].all(0)).sum() >= LEAST_SAMPLES:
            excesses.append(max(shared(True, pair, rows) - shared(False, pair, rows), 0.0))
    return nanmean(excesses)


def information(first: Array, second: Array, *, classes: bool = False) -> float:
    """Mutual information in nats. A column of few values is discrete, and so is `other` under `classes`."""
    discrete = [len(np.unique(column)) <= MOST_DISCRETE for column in (first, second)]
    discrete[1] |= classes
    if all(discrete):
        return _counted(first, second)
    jitter = JITTER * np.random.RandomState(0).standard_normal((2, len(first)))
    if not any(discrete):
        return max(_kraskov(first / first.std() + jitter[0], second / second.std() + jitter[1]), 0.0)
    labels, values = (first, second) if discrete[0] else (second, first)
    return max(_ross(values / values.std() + jitter[0], labels), 0.0)


def _counted(first: Array, second: Array) -> float:
    first_codes, second_codes = (np.unique(column, return_inverse=True)[1] for column in (first, second))

    def entropy(codes: Array) -> float:
        shares = np.unique(codes, return_counts=True)[1] / len(codes)
        return float(-(shares * np.log(shares)).sum())

    joint_codes = first_codes * (second_codes.max() + 1) + second_codes
    return max(entropy(first_codes) + entropy(second_codes) - entropy(joint_codes), 0.0)


def _kraskov(first: Array, second: Array) -> float:
    points = np.stack([first, second], 1)
    radii = KDTree(points).query(points, [NEIGHBOURS + 1], p=math.inf)[0][:, 0]
    near = sum(digamma(_closer_than(column, radii)).mean() for column in (first, second))
    return float(digamma(len(first)) + digamma(NEIGHBOURS) - near)


def _ross(values: Array, labels: Array) -> float:
    """A class of one sample has no neighbour, and is left out."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = np.lexsort((values, labels))
    order = order[sizes[labels[order]] > 1]
    if not len(order):
        return 0.0
    values, labels = values[order], labels[order]
    steps = np.delete(np.arange(-NEIGHBOURS, NEIGHBOURS + 1), NEIGHBOURS)
    places = np.arange(len(order))[:, None] + steps
    inside = places.clip(0, len(order) - 1)
    gaps = np.where((places == inside) & (labels[inside] == labels[:, None]), values[inside], np.inf)
    neighbours = np.minimum(NEIGHBOURS, sizes[labels] - 1)
    radii = np.sort(np.abs(gaps - values[:, None]))[np.arange(len(order)), neighbours - 1]
    terms = digamma(neighbours) - digamma(sizes[labels]) - digamma(_closer_than(values, radii))
    return float(digamma(len(order)) + terms.mean())


def _closer_than(values: Array, radii: Array) -> Array:
    """Counts each point itself. A slightly smaller radius keeps rounding from counting the neighbour too."""
    ordered, radii = np.sort(values), radii - 2 * np.spacing(np.abs(values) + radii)
    return np.maximum(ordered.searchsorted(values + radii, "right") - ordered.searchsorted(values - radii), 1)


def ois(predicted: Tensor, true: Tensor, known: Tensor) -> float:
    """How much better, or worse, each predicted concept foretells each true one than its own truth does."""
    achieved, oracle = (_probe_aurocs(inputs, true, known) for inputs in (predicted, true.where(known, 0.5)))
    np.fill_diagonal(oracle, 1)
    return 2 * math.sqrt(nanmean(np.square(achieved - oracle).flatten()))


def _probe_aurocs(inputs: Tensor, true: Tensor, known: Tensor) -> Array:
    """(K, K), from a small network for each pair of concepts. They all train as one."""
    torch.default_generator.manual_seed(0)
    count, inputs = true.shape[1], standardizer(inputs)(inputs).T
    slopes, offsets = (torch.randn(count, 1, count * PROBE_UNITS).requires_grad_() for _ in range(2))
    readout = torch.zeros(count, 1, count, PROBE_UNITS, requires_grad=True)
    biases = torch.zeros(count, 1, count, requires_grad=True)

    def probes(rows: Tensor) -> Tensor:
        hidden = torch.addcmul(offsets, inputs[:, rows, None], slopes).relu_().unflatten(2, (count, -1))
        return (hidden * readout).sum(3) + biases

    held = _fit(probes, [slopes, offsets, readout, biases], true, known)
    with torch.no_grad():
        logits = torch.cat([probes(rows) for rows in held.split(BATCH_ROWS)], 1)
    return np.array([_aurocs(from_one_concept, true[held], known[held]) for from_one_concept in logits])


def nis(predicted: Tensor, true: Tensor, known: Tensor) -> float:
    """How well each true concept is foretold without the predicted ones that correlate with it."""
    torch.default_generator.manual_seed(0)
    network = mlp(true.shape[1], NICHE_UNITS, true.shape[1], layers=3)
    held = _fit(lambda rows: network(predicted[rows]), list(network.parameters()), true, known)
    niches = cross_correlation(standardizer(predicted)(predicted), true, known).abs().nan_to_num()
    thresholds, means = np.linspace(0, 0.95, 20), []
    with torch.no_grad():
        for threshold in thresholds.tolist():
            logits = network(predicted[held] * (niches <= threshold)[:, None]).diagonal(dim1=0, dim2=2)
            means.append(nanmean(_aurocs(logits, true[held], known[held])))
    return float(trapezoid(means, thresholds))


def _fit(logits_of: Callable[[Tensor], Tensor], weights: list[Tensor], true: Tensor, known: Tensor) -> Tensor:
    """Trains on four fifths of the rows, and returns the others."""
    fitted, optimizer = len(true) * 4 // 5, torch.optim.Adam(weights, RATE, fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(fitted).split(BATCH_ROWS):
            logits = logits_of(rows)
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(
                logits, true[rows].expand_as(logits), known[rows].float(), reduction="sum"
            ).backward()
            optimizer.step()
    return torch.arange(fitted, len(true))


def _aurocs(logits: Tensor, true: Tensor, known: Tensor) -> list[float]:
    columns = zip(*(tensor.numpy().T for tensor in (logits, true > 0.5, known)), strict=True)
    return [auroc(scores[rows], present[rows]) for scores, present, rows in columns]
