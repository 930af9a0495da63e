"""Which cases to show an expert, and which concept to ask about first. It reads no annotation."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from conceptry.shards.format.attributes import Attribute
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Encoding, Intervention

SPREAD = 0.5  # the supposed error of a predicted grade or measurement, in its standard deviations
MOST_LEVELS = 12  # a concept with more grades is tried like a measurement
# Each concept is tried on a shortlist: all samples, or as many as these allow, by a few random corrections.
MOST_CELLS, SHORTLISTED_PER_CASE, DRAWS = 250_000, 4, 8
CHUNK_ROWS = 1024


class Chosen(NamedTuple):
    """Cases for an expert, the most promising first."""

    samples: Tensor  # (N,) their positions among all that were offered
    asked: Tensor  # (N, attributes) each one's concepts, the most promising first


def choose(network: Network, encodings: Iterable[Encoding], count: int) -> Chosen:
    """`encodings` are batches, at least one. Call it without gradients, on a network in evaluation mode."""
    most = max(SHORTLISTED_PER_CASE * count, MOST_CELLS // network.model.concepts.count)
    samples, shortlist = _shortlist(network, encodings, most)
    chunks = zip(*(part.split(CHUNK_ROWS) for part in shortlist), strict=True)
    worths = torch.cat([worth(network, Encoding(*chunk)) for chunk in chunks]).cpu()
    best = worths.amax(1).argsort(descending=True, stable=True)[:count]
    return Chosen(samples.cpu()[best], worths[best].argsort(dim=1, descending=True, stable=True))


def worth(network: Network, encoding: Encoding) -> Tensor:
    """(B, attributes) how far correcting that concept alone is expected to move the answer, if the model's
    own belief about the concept is right."""
    logits, predicted = network.predict(encoding)
    attributes = network.config.task.attributes
    worths = logits.new_zeros(len(logits), len(attributes))
    for place, attribute in enumerate(attributes):
        mask, values = torch.zeros_like(predicted, dtype=torch.bool), torch.zeros_like(predicted)
        mask[:, attribute.columns] = True
        for chance, reading in _readings(network, attribute, predicted[:, attribute.columns]):
            values[:, attribute.columns] = reading
            worths[:, place] += chance * _moved(network, encoding, Intervention(mask, values), logits)
    return worths


def _readings(network: Network, attribute: Attribute, predicted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """What an expert may say of a concept, with its (B,) chance. `predicted` is (B, its columns)."""
    column = attribute.columns[0]
    levels, spread = (
        network.config.task.concepts[column].levels,
        SPREAD * network.model.concepts.scale[column],
    )
    if attribute.kind == "categorical":
        chances, readings = predicted, torch.eye(predicted.shape[1], device=predicted.device)
    elif attribute.kind == "binary":
        chances, readings = torch.cat([1 - predicted, predicted], 1), predicted.new_tensor([0, 1])
    elif levels and len(levels) <= MOST_LEVELS:
        readings = predicted.new_tensor(levels)
        below = torch.special.ndtr(((readings[1:] + readings[:-1]) / 2 - predicted) / spread)
        chances = below.diff(prepend=torch.zeros_like(predicted), append=torch.ones_like(predicted))
    else:  # two points with a Gaussian's mean and variance
        chances = predicted.new_full((len(predicted), 2), 0.5)
        readings = torch.stack([predicted - spread, predicted + spread])
    return zip(chances.T, readings, strict=True)


def _shortlist(network: Network, encodings: Iterable[Encoding], most: int) -> tuple[Tensor, Encoding]:
    """The positions and encodings of the samples that random corrections move most, in their order."""

    def trimmed(parts: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        moved, *others = map(torch.cat, zip(*parts, strict=True))
        best = moved.argsort(descending=True, stable=True)[:most].sort().values
        return tuple(tensor[best] for tensor in (moved, *others))

    generator, seen = torch.Generator().manual_seed(0), 0
    kept: list[tuple[Tensor, ...]] = []
    for encoding in encodings:
        moved = _moved_at_random(network, encoding, generator)
        kept.append((moved, seen + torch.arange(len(moved), device=moved.device), *encoding))
        seen += len(moved)
        if sum(len(part[0]) for part in kept) > 2 * most:
            kept = [trimmed(kept)]
    _, samples, *encoded = trimmed(kept)
    return samples, Encoding(*encoded)


def _moved_at_random(network: Network, encoding: Encoding, generator: torch.Generator) -> Tensor:
    """(B,) how far the classes' probabilities move when all concepts are drawn from the model's belief."""
    space, logits = network.model.concepts, network.model.marginal_logits(encoding.concept_logits)
    before = network.predict(encoding).label_logits
    every, moved = torch.ones_like(logits, dtype=torch.bool), torch.zeros_like(before[:, 0])
    # A Gaussian with a deviation of 1.7 is nearly the logistic noise that turns a logit into a draw.
    spread = torch.where(space.binary, 1.7, SPREAD)
    for noise in torch.randn(DRAWS, *logits.shape, generator=generator).to(logits.device):
        drawn = space.to_data(space.rounded(space.activate(logits + spread * noise)))
        moved += _moved(network, encoding, Intervention(every, drawn), before)
    return moved


def _moved(network: Network, encoding: Encoding, correction: Intervention, before: Tensor) -> Tensor:
    """(B,) total variation from the logits `before`. Probabilities are shifted so that a threshold lies at
    one half, since a move matters where it crosses that."""
    after = network.predict(encoding, correction).label_logits + network.offsets(correction.mask)
    return (after.softmax(1) - (before + network.offsets()).softmax(1)).abs().sum(1) / 2
