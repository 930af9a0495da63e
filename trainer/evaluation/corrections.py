"""What setting concepts does to the label: each concept's effect, and accuracy as more are corrected."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from conceptry.trainer.evaluation.bayes import BayesControl
from conceptry.trainer.evaluation.encoded import EncodedSplit
from conceptry.trainer.evaluation.reference import Reference
from conceptry.trainer.evaluation.results import Curves
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Intervention
from conceptry.utils.console import progress_bar

log = logging.getLogger(__name__)
Policy = Literal["random", "uncertainty", "expected_effect"]
POLICIES = {"random": "at random", "uncertainty": "by uncertainty", "expected_effect": "by expected effect"}
CURVES = POLICIES | {"learned": "in the model's own order", "bayes_control": "Bayes control, at random"}
# Effects cost two predictions for each sample and concept, so more concepts get fewer samples.
MOST_SAMPLES, LEAST_SAMPLES, MOST_CELLS, LEAST_FOR_EFFECTS = 2000, 500, 100_000, 16
MOST_TURNS = 32
CURVE_SHARES = (0.25, 0.75, *(step / 10 for step in range(11)))


@dataclass(frozen=True)
class Effects:
    """What setting each concept alone does to the label, on `samples` rows of a split."""

    samples: int
    causal: Tensor  # by concept, the mean total variation between the label's distributions at two values
    changed: Tensor  # for each concept, the share of samples whose predicted label differs between them
    gain: Tensor  # for each concept, the rise in accuracy when it alone is corrected
    expected: Tensor  # (N, K) total variation from the present distribution, expected under the prediction


def sample_limit(concepts: int) -> int:
    return min(max(MOST_CELLS // concepts, LEAST_SAMPLES), MOST_SAMPLES)


class Corrector:
    """Repeats `predict` on some rows of a split. Use it inside `evaluating`."""

    def __init__(self, network: Network, drawn: EncodedSplit, reference: Reference) -> None:
        self.network, self.task, device = network, network.config.task, network.device
        self.drawn, self.reference = drawn, reference
        self.encoding = drawn.encoding(slice(None), slice(None), device)
        self.truth, self.known, self.label = (
            tensor.to(device) for tensor in (drawn.concepts, drawn.known, drawn.label)
        )
        self.space = network.model.concepts
        self.marginals = network.model.marginal_logits(self.encoding.concept_logits)
        self.values = self.space.values(self.marginals)
        self.uncorrected = network.predict(self.encoding).label_logits

    def effects(self) -> Effects:
        """Past the cells that it can afford, it measures on the first rows alone, and expects of each
        concept its mean effect times its uncertainty."""
        if self.values.numel() <= MOST_CELLS:
            return self._effects()
        first = torch.arange(max(MOST_CELLS // 2 // self.space.count, LEAST_FOR_EFFECTS))[: len(self.label)]
        effects = Corrector(self.network, self.drawn.take(first), self.reference)._effects()
        return replace(effects, expected=effects.causal.float()[self._attribute_of()] * self.uncertainty())

    def _effects(self) -> Effects:
        """A binary concept is set to 0 and 1; any other, half a deviation below and above its prediction.

        A categorical one is set to each value, and the likeliest is compared with the one that differs most.
        """
        binary, half = self.space.binary, self.space.scale / 2
        lows = torch.where(binary, 0.0, self.values - half)
        highs = torch.where(binary, 1.0, self.values + half)
        weights = torch.where(binary, self.values, 0.5)
        present, decide = self.uncorrected.softmax(1), self.network.decide
        right = decide(self.uncorrected) == self.label
        causal, changed, gain, expected = [], [], [], torch.empty_like(self.values)
        columns, attributes = torch.arange(self.space.count, device=binary.device), self.task.attributes
        many = len(attributes) > MOST_CELLS // LEAST_SAMPLES and log.isEnabledFor(logging.INFO)
        with progress_bar("Setting each concept", len(attributes), shown=many) as advance:
            for attribute in attributes:
                places, first = torch.tensor(attribute.columns, device=binary.device), attribute.columns[0]
                mask, truth = torch.isin(columns, places).expand_as(lows), self.truth[:, places]
                if attribute.values:
                    settings = [(columns == column).float().expand_as(lows) for column in attribute.columns]
                    chances, true_setting = self.values[:, places], truth.argmax(1)
                else:
                    settings, true_setting = [lows, highs], (truth[:, 0] > 0.5).long()
                    chances = torch.stack([1 - weights[:, first], weights[:, first]], 1)
                logits = torch.stack([self._logits(mask, values) for values in settings], 1)
                outcomes, labels = logits.softmax(2), decide(logits, mask[:, None])
                expected_setting = chances.argmax(1, keepdim=True)
                likeliest = outcomes.take_along_dim(expected_setting[:, :, None], 1)
                causal.append(_distance(outcomes, likeliest).amax(1).double().mean())
                changed.append((labels != labels.gather(1, expected_setting)).any(1).double().mean())
                if binary[first] and truth.equal(truth.round()):
                    corrected = labels.gather(1, true_setting[:, None])[:, 0]
                else:
                    corrected = decide(self._logits(mask, self.truth), mask)
                rise = (corrected == self.label).double() - right.double()
                gain.append((rise * self.known[:, first]).mean())
                moved = (_distance(outcomes, present[:, None]) * chances).sum(1, keepdim=True)
                expected[:, places] = moved / len(attribute.columns)
                advance(1)
        return Effects(len(right), torch.stack(causal), torch.stack(changed), torch.stack(gain), expected)

    def uncertainty(self) -> Tensor:
        """(N, K) distances from the nearest possible value; for a continuous concept, their mean of 1/4.

        A categorical concept's columns add up to the probability of all but its likeliest value.
        """
        others = torch.where(self.space.continuous, 0.25, (self.values - self.values.round()).abs())
        distances = torch.where(self.space.binary, (-self.marginals.abs()).sigmoid(), others)
        if not self.space.has_categorical:
            return distances
        return torch.where(
            self.space.categorical, self.values * (1 - self.space.hardened(self.values)), distances
        )

    def curves(self, priorities: dict[Policy, Tensor]) -> Curves:
        """In random order, and in that of each (N, K) priority. `by_group` is None without groups."""
        names = [concept.group for concept in self.task.concepts]
        groups, singles = np.unique(names, return_inverse=True)[1].tolist(), self._attribute_of()
        firsts = [attribute.columns[0] for attribute in self.task.attributes]
        priorities = {"random": torch.zeros_like(self.values), **priorities}
        return Curves(
            samples=len(self.label),
            cells=len(self.label) * len(firsts),
            correctable=int(self.known[:, firsts].sum()),
            singly=self._curves(singles, priorities),
            by_group=self._curves(groups, priorities) if len(set(groups)) < len(set(singles)) else None,
        )

    def _attribute_of(self) -> list[int]:
        units = {
            column: place
            for place, attribute in enumerate(self.task.attributes)
            for column in attribute.columns
        }
        return [units[column] for column in range(len(units))]

    def _curves(self, unit_of: Sequence[int], priorities: dict[Policy, Tensor]) -> dict[str, list[float]]:
        units = max(unit_of) + 1
        counts = sorted({round(units * share) for share in CURVE_SHARES})
        members = torch.tensor(list(unit_of))
        uncorrected, all_corrected = self._accuracy(self.uncorrected), self._corrected_accuracy(self.known)
        curves = {"shares": [count / units for count in counts]}
        for policy, priority in priorities.items():
            masks = list(self._masks(members, priority.cpu(), counts[1:-1]))
            curves[policy] = [uncorrected, *map(self._corrected_accuracy, masks), all_corrected]
            if policy == "random":
                controlled = (self._control.accuracy(mask.cpu()) for mask in [*masks, self.known])
                curves["bayes_control"] = [uncorrected, *controlled]
        if masks := self._learned_masks(members.to(self.known.device), counts[1:-1]):
            curves["learned"] = [uncorrected, *map(self._corrected_accuracy, masks), all_corrected]
        return curves

    def _learned_masks(self, members: Tensor, counts: list[int]) -> list[Tensor]:
        """The model is asked again after each correction, or with many concepts after each few."""
        units = functional.one_hot(members).float()
        sizes, done, masks = self.known.float() @ units, torch.zeros_like(self.known), []
        units_in_a_turn = math.ceil(units.shape[1] / MOST_TURNS)
        stops = sorted({*counts, *range(0, max(counts, default=0), units_in_a_turn)})
        for start, stop in pairwise(stops):
            priorities = self.network.model.correction_priorities(
                self.encoding, Intervention(done, self.truth)
            )
            if priorities is None:
                return []
            means = (priorities * self.known) @ units / sizes.clamp(min=1)
            left = (self.known & ~done).float() @ units > 0
            best = means.masked_fill(~left, -torch.inf).topk(stop - start, 1).indices
            done = done | (torch.zeros_like(left).scatter_(1, best, True)[:, members] & self.known)
            if stop in counts:
                masks.append(done)
        return masks

    def _masks(self, members: Tensor, priority: Tensor, counts: list[int]) -> Iterator[Tensor]:
        """A group's priority is the sum of its known concepts'. Ties fall at random; unknowns come last."""
        known, shape = self.known.cpu(), (len(priority), int(members.max()) + 1)
        total = torch.zeros(shape).index_add_(1, members, priority * known)
        total[torch.zeros(shape).index_add_(1, members, known.float()) == 0] = -1
        order = np.lexsort((np.random.RandomState(0).random_sample(shape), -total.numpy()), axis=1)
        places = torch.from_numpy(order.argsort(1))[:, members].to(self.known.device)
        return ((places < count) & self.known for count in counts)

    @cached_property
    def _control(self) -> BayesControl:
        logits, evidence = self.uncorrected.cpu(), self.reference.evidence
        return BayesControl(self.task, evidence, self.drawn.annotations, logits, self.network.decide)

    def _corrected_accuracy(self, mask: Tensor) -> float:
        return self._accuracy(self._logits(mask, self.truth), mask)

    def _accuracy(self, logits: Tensor, mask: Tensor | None = None) -> float:
        return int((self.network.decide(logits, mask) == self.label).sum()) / len(self.label)

    def _logits(self, mask: Tensor, values: Tensor) -> Tensor:
        return self.network.predict(self.encoding, Intervention(mask, values)).label_logits


def _distance(first: Tensor, second: Tensor) -> Tensor:
    """Total variation between rows of probabilities."""
    return (first - second).abs_().sum(-1) / 2
