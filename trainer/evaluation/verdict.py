"""One sentence on whether a model uses its concepts. docs/audit.md states the rule."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conceptry.trainer.evaluation.results import Verdict
from conceptry.trainer.metrics.statistics import Array, wilson_interval
from conceptry.trainer.metrics.table import NO_ANSWER, Predictions

LEAST_SAMPLES = 20  # to call a model no better than chance, or to rest a verdict on wrong concepts
HIDDEN = 0.1  # share of the accuracy above chance by which concept values must beat the true concepts
SIGNIFICANT = 3.0  # standard errors


@dataclass(frozen=True)
class Accuracy:
    """An accuracy beside chance, which is what the same answers score in a random order."""

    accuracy: float
    chance: float
    noise: float  # the standard deviation of the accuracy over random orders
    influence: Array  # (N,) each sample's first-order part in `above_chance`

    @classmethod
    def of(cls, predicted: Array, label: Array) -> "Accuracy":
        count, classes = len(label), max(predicted.max(), label.max()) + 1
        answered = np.bincount(predicted, minlength=classes) / count
        true = np.bincount(label, minlength=classes) / count
        chance = float((answered * true).sum())
        # The variance behind the usual test of Cohen's kappa.
        variance = chance + chance**2 - (answered * true * (answered + true)).sum()
        noise = (max(variance, 0) / max(count - 1, 1)) ** 0.5
        right = predicted == label
        return cls(float(right.mean()), chance, noise, right - true[predicted] - answered[label])

    @property
    def above_chance(self) -> float:
        return self.accuracy - self.chance

    @property
    def significant(self) -> bool:
        # Less one sample's worth, or a single lucky hit on a rare class would pass.
        return self.above_chance - 1 / len(self.influence) > SIGNIFICANT * self.noise


class Kept(NamedTuple):
    """How much of a model's success survives the concepts of a donor."""

    condition: str
    share: float
    interval: tuple[float, float]
    partly: float  # the shares from which the model partly bypasses its concepts, and mostly
    mostly: float
    given: str  # words for the donor's concepts, in the verdict's sentence
    of: str  # and for what `share` is a share of


def judge(predictions: Predictions, bound: float, classified: Callable[[], float]) -> Verdict:
    """`bound` is the most accuracy that the true concepts allow, and `classified` what a classifier gets."""
    accuracies = {name: Accuracy.of(*predictions.answers(name)) for name in predictions.predicted}
    unchanged, count = accuracies["task_accuracy"], len(predictions.label)
    if count < 2 or not unchanged.significant:
        if (
            count < LEAST_SAMPLES
            or unchanged.above_chance + 2 * unchanged.noise >= (1 - unchanged.chance) / 2
        ):
            return Verdict(
                kind="undecided",
                sentence=f"The split is too small to judge: on {count:,} sample(s) of these classes, an "
                f"accuracy of {unchanged.accuracy:.3f} cannot be told from chance, which is "
                f"{unchanged.chance:.3f}.",
            )
        return Verdict(
            kind="chance",
            sentence=f"No better than chance: its accuracy is {unchanged.accuracy:.3f} and its answers in "
            f"a random order score {unchanged.chance:.3f}, so its use of concepts cannot be judged.",
        )
    kept = _with_wrong_concepts(predictions) or _with_random_concepts(
        unchanged, accuracies["random_concepts"]
    )
    low, high = kept.interval
    has_side, kind = "random_residual" in accuracies, "uses"
    if has_side and low < kept.partly and high >= kept.mostly:
        kind = "undecided"
        sentence = (
            f"The split is too small to judge: given {kept.given}, it keeps between {_percent(low)} and "
            f"{_percent(high)} of {kept.of}."
        )
    elif has_side and kept.share >= kept.partly:
        kind = "bypasses" if kept.share >= kept.mostly else "partly_bypasses"
        sentence = (
            f"{kind.replace('_', ' ').capitalize()} its concepts: given {kept.given}, it still keeps "
            f"{_percent(kept.share)} of {kept.of}."
        )
    elif evidence := _hiding(accuracies, bound, classified):
        kind, sentence = "hides", f"Hides the label inside its concepts: {evidence}."
    elif has_side:
        sentence = f"Uses its concepts: given {kept.given}, it keeps {_percent(kept.share)} of {kept.of}."
    else:
        sentence = "Uses its concepts: it has no side channel, so nothing else reaches its label."
    return Verdict(
        kind=kind, sentence=sentence, rests_on=kept.condition, kept=kept.share, kept_interval=kept.interval
    )


def _with_wrong_concepts(predictions: Predictions) -> Kept | None:
    """None if too few of the right answers have a donor."""
    if (swapped := predictions.predicted.get("wrong_concepts")) is None:
        return None
    right = predictions.predicted["task_accuracy"] == predictions.label
    still = (swapped == predictions.label)[right & (swapped != NO_ANSWER)]
    if len(still) < min(LEAST_SAMPLES, right.sum()):
        return None
    interval = wilson_interval(int(still.sum()), len(still))
    return Kept(
        condition="wrong_concepts",
        share=float(still.mean()),
        interval=interval,
        partly=0.15,
        mostly=2 / 3,
        given="ones that rule the label out",
        of="its right answers",
    )


def _with_random_concepts(unchanged: Accuracy, swapped: Accuracy) -> Kept:
    """Above chance, because on skewed data a model keeps most of its plain accuracy whatever it is given."""
    share = swapped.above_chance / unchanged.above_chance
    spread = np.std(swapped.influence - share * unchanged.influence) / len(unchanged.influence) ** 0.5
    margin = 1.96 * float(spread) / unchanged.above_chance
    return Kept(
        condition="random_concepts",
        share=share,
        interval=(share - margin, share + margin),
        partly=0.25,
        mostly=0.5,
        given="another sample's",
        of="its accuracy above chance",
    )


def _hiding(accuracies: Mapping[str, Accuracy], bound: float, classified: Callable[[], float]) -> str | None:
    """Evidence that predicted concepts, as probabilities or embeddings, say more than true ones could."""
    unchanged, corrected = accuracies["task_accuracy"], accuracies["true_concepts"].accuracy

    def beats(accuracy: float, other: float) -> bool:
        error = (other * (1 - other) / len(unchanged.influence)) ** 0.5
        return accuracy > other + max(HIDDEN * unchanged.above_chance, SIGNIFICANT * error)

    if beats(alone := accuracies.get("random_residual", unchanged).accuracy, bound):
        return f"they alone give an accuracy of {alone:.3f}, where the true ones allow at most {bound:.3f}"
    # Where most samples have a vector of their own, the bound is near 1 and says nothing.
    if beats(unchanged.accuracy, corrected) and beats(unchanged.accuracy, min(bound, classified())):
        return f"correcting them lowers its accuracy from {unchanged.accuracy:.3f} to {corrected:.3f}"
    return None


def _percent(share: float) -> str:
    """Rounded down, so that a share just under a threshold is not shown as reaching it."""
    return f"{math.floor(100 * min(max(share, 0), 1) + 1e-9)}%"
