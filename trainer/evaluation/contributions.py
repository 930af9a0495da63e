"""Why a model gave a class: that class's logit, less the mean logit, divided among the concepts, the side
channel and a base value. docs/scores.md has the method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Encoding, HeadMixture, Intervention

MOST_CELLS = 1 << 22  # of one tensor
SIDE_DRAWS = 64
TRIALS, TOLERANCE = 32, 1e-5  # sets of concepts on which effects must add up, to this share of the largest
SAMPLED_SETS, LEAST_ORDERS, MOST_ORDERS = 2048, 4, 64  # each order is also walked backwards
PATH_POINTS = 64

# From (N, A) sets of the A concepts that keep their values, to (N,) centred logits.
Game = Callable[[Tensor], Tensor]


class Contributions(NamedTuple):
    """The parts of one image's centred logit."""

    concepts: Tensor  # (K,) on the CPU; a categorical concept's is divided among its values
    side_channel: float
    base: float  # the centred logit with typical concepts and a typical side channel

    @property
    def side_share(self) -> float:
        """From 0 to 1: the side channel's part in moving the logit away from the base."""
        moved = abs(self.side_channel) + abs(float(self.concepts.sum()))
        return abs(self.side_channel) / moved if moved else 0.0


class Explainer:
    """Computes the contributions of any model, which is in evaluation mode. They are the same each time."""

    @torch.no_grad()
    def __init__(self, network: Network) -> None:
        self.model, task, self.device = network.model, network.config.task, network.device
        self.means = torch.tensor([task.concept_mean], device=self.device)
        self.typical = Encoding(self.model.logits_for(self.means), typical_side(network))
        attributes = task.attributes
        places = {column: place for place, concept in enumerate(attributes) for column in concept.columns}
        self.attribute_of = torch.tensor([places[column] for column in sorted(places)], device=self.device)
        self.count = len(attributes)

    @torch.no_grad()
    def __call__(self, encoding: Encoding, intervention: Intervention | None, label: int) -> Contributions:
        """For an encoding of one row. Concepts and side channel share equally what they do only together."""
        sides = [encoding.side, self.typical.side] if encoding.side.shape[1] else [encoding.side]
        ends = torch.tensor([[False], [True]], device=self.device).expand(-1, self.count)
        parts, without, whole = [], [], []
        for side in sides:
            given = Encoding(encoding.concept_logits, side)
            typical = self.model.typical_mixture(self.typical._replace(side=side))
            if typical and (mixture := self.model.head_mixture(given, intervention)):
                empty = float(_centred(_mixed_logits(typical), label))
                full = float(_centred(self.model.predict(given, intervention).label_logits, label))
                parts.append(self._of_mixtures(typical, mixture, label, full - empty))
            else:
                game = self._game(given, intervention, label)
                empty, full = game(ends).tolist()
                parts.append(_shapley_values(game, self.count, self.device))
            without.append(empty)
            whole.append(full)
        concepts, space = torch.stack(parts).mean(0)[self.attribute_of], self.model.concepts
        if space.has_categorical:
            concepts *= self.model.predict(encoding, intervention).concepts[0].where(space.categorical, 1.0)
        side_channel = (whole[0] - whole[-1] + without[0] - without[-1]) / 2
        return Contributions(concepts.cpu(), side_channel, without[-1])

    def _game(self, encoding: Encoding, intervention: Intervention | None, label: int) -> Game:
        """A concept is taken away through its logit. A correction would do more than that in some models,
        such as cutting the side channel off."""

        def centred_logits(sets: Tensor) -> Tensor:
            kept, corrected = sets[:, self.attribute_of], None
            logits = encoding.concept_logits.where(kept, self.typical.concept_logits)
            if intervention is not None:
                mask = intervention.mask.repeat(len(kept), 1)
                corrected = Intervention(mask, intervention.values.where(kept, self.means))
            output = self.model.predict(Encoding(logits, encoding.side.repeat(len(kept), 1)), corrected)
            return _centred(output.label_logits, label)

        rows = max(1, MOST_CELLS // sum(part.shape[1] for part in encoding))
        return lambda sets: torch.cat([centred_logits(part) for part in sets.split(rows)])

    def _of_mixtures(self, typical: HeadMixture, mixture: HeadMixture, label: int, rise: float) -> Tensor:
        """(A,) along the path from a typical image's vectors to the means, and on to this image's. A head
        that reads hard vectors is often very sure of the means themselves, so they would be a poor base."""
        means = self.model.concepts.from_data(self.means)
        parts = (_from_means(mixture, means, label) - _from_means(typical, means, label)).double()
        # What the quadrature misses is shared by size, so that 0 stays 0.
        parts += (rise - parts.sum()) * parts.abs() / parts.abs().sum().clamp(min=1e-30)
        return parts.new_zeros(self.count).index_add_(0, self.attribute_of, parts)


def typical_side(network: Network) -> Tensor:
    """(1, S) the mean over made-up features with the training data's means and variances."""
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(SIDE_DRAWS // 2, len(network.standardizer.mean), generator=generator)
    return network.model.encode(torch.cat([draws, -draws]).to(network.device)).side.mean(0, keepdim=True)


def _centred(logits: Tensor, label: int) -> Tensor:
    return logits[:, label].double() - logits.double().mean(1)


def _shapley_values(game: Game, count: int, device: torch.device) -> Tensor:
    """Exact if the concepts' effects add up, or meet only in pairs; otherwise sampled."""
    generator, lengths = torch.Generator().manual_seed(0), torch.arange(count + 1, device=device)[:, None]

    def gains(places: Tensor) -> Tensor:
        """(N, A) what each concept adds when it joins those before it, from its place in N orders."""
        logits = game((places[:, None] < lengths).flatten(0, 1))
        return logits.unflatten(0, (len(places), -1)).diff().gather(1, places)

    in_order = gains(lengths[:-1].T)[0]
    draws = torch.rand(TRIALS, count, generator=generator)
    sets = (draws < torch.linspace(0, 1, TRIALS)[:, None]).to(device)  # the first is empty
    logits = game(sets)
    if (logits - logits[0] - sets.double() @ in_order).abs().max() <= TOLERANCE * (1 + logits.abs().max()):
        return in_order
    orders = min(max(SAMPLED_SETS // count, LEAST_ORDERS), MOST_ORDERS)
    places = torch.rand(orders, count, generator=generator).argsort(1).to(device)
    batches = torch.cat([places, count - 1 - places]).split(max(1, MOST_CELLS // count**2))
    return torch.cat([gains(batch) for batch in batches]).mean(0)


def _mixed_logits(mixture: HeadMixture) -> Tensor:
    answers = (mixture.activations @ mixture.slopes.T + mixture.offsets[:, None]).log_softmax(2)
    return (answers + mixture.weights.log()[:, :, None]).logsumexp(1)


def _from_means(mixture: HeadMixture, means: Tensor, label: int) -> Tensor:
    """(K,) each column's part in the centred logit's rise, as the vectors move out from `means`."""
    possible, slopes = mixture.weights[0] > 0, mixture.slopes
    steps, start = mixture.activations[0, possible] - means, mixture.offsets + means @ slopes.T
    gradient = _mean_gradient(mixture.weights[0, possible], start, steps @ slopes.T, label)
    return (gradient @ slopes * steps).sum(0)


def _mean_gradient(weights: Tensor, start: Tensor, moves: Tensor, label: int) -> Tensor:
    """(M, classes) of a mixture's centred logit by its M members' logits, along the straight path on which
    those go from `start` to `start + moves` (Aumann and Shapley 1974)."""
    nodes, widths = (start.new_tensor(part.tolist()) for part in np.polynomial.legendre.leggauss(PATH_POINTS))
    centring = (torch.arange(moves.shape[1], device=moves.device) == label).float() - 1 / moves.shape[1]
    total, size = torch.zeros_like(moves), max(1, MOST_CELLS // moves.numel())
    for times, shares in zip(((nodes + 1) / 2).split(size), (widths / 2).split(size), strict=True):
        answers = (start + times[:, None, None] * moves).log_softmax(2)
        pulls = (answers + weights.log()[:, None]).softmax(1) * centring
        total += (shares[:, None, None] * (pulls - answers.exp() * pulls.sum(2, keepdim=True))).sum(0)
    return total
