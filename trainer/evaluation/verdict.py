"""One sentence on whether a model uses its concepts. docs/scores.md states the rule.

Every test in it is by class or by ranking, so that how common the classes are does not move it.
"""

import math
from typing import NamedTuple

import numpy as np

from conceptry.trainer.evaluation.reference import Reference, concept_bound
from conceptry.trainer.evaluation.results import Verdict
from conceptry.trainer.metrics.intervals import UNBOUNDED, by_group, class_sizes, mean_interval, placements
from conceptry.trainer.metrics.statistics import Array, nanmean, recalls
from conceptry.trainer.metrics.table import NO_ANSWER, Figures, Predictions, Swap
from conceptry.trainer.parts.annotations import Annotations

LEAST_SAMPLES = 20  # to call a model no better than chance, or to rest a verdict on wrong concepts
FULL_CLASS = 20  # a class with fewer samples counts for less, or a single one could decide
SIGNIFICANT = 3.0  # standard errors
USEFUL_AUROC = 0.65  # a model is at chance only if the split rules this much out
HIDDEN = 0.1  # share of the skill by which concept values must beat the true concepts
# The shares kept from which a model partly bypasses its concepts, and mostly, by the kind of donor.
THRESHOLDS = {"wrong_concepts": (0.15, 2 / 3), "random_concepts": (0.25, 0.5)}
_DONORS = {"wrong_concepts": "ones that rule the label out", "random_concepts": "those of another class"}
_PARTLY, _MOSTLY = THRESHOLDS["wrong_concepts"]
MEANINGS = {
    "uses": f"Given concepts that rule the label out, it keeps under {_PARTLY:.0%} of its skill. Its answer "
    "depends on its concepts, though a side channel may still add to them.",
    "partly_bypasses": f"Given concepts that rule the label out, it keeps {_PARTLY:.0%} to {_MOSTLY:.0%} of "
    "its skill, so the side channel often overrules them.",
    "bypasses": f"Given concepts that rule the label out, it keeps at least {_MOSTLY:.0%} of its skill. The "
    "side channel decides, and the concepts do not explain its answers.",
    "hides": "Its predicted concepts tell more of the label than true ones could, so their values carry "
    "something other than their meaning.",
    "chance": "Neither its ranking nor its answers beat always answering the commonest class, so its use of "
    "concepts cannot be judged.",
    "undecided": "The split has too few samples, or too few of a class, to tell.",
}


class Kept(NamedTuple):
    """How much of a model's skill survives the concepts of a donor."""

    condition: str
    share: float
    interval: tuple[float, float]


def chance_accuracy(predicted: Array, label: Array) -> float:
    """What the same answers score in a random order."""
    answered, true = _class_shares(predicted, label)
    return float(answered @ true)


def judge(predictions: Predictions, figures: Figures, truth: Annotations, reference: Reference) -> Verdict:
    """`figures` are the model's headline scores."""
    label, auroc = predictions.label, figures["task_auroc"]
    sizes = class_sizes(label, predictions.group)
    if auroc is None or figures["task_loss"] is None:
        reason = "it holds only one class" if auroc is None else "the model's outputs are not finite"
        return Verdict(kind="undecided", sentence=f"The split cannot be judged: {reason}.")
    noise = _auroc_noise(sizes)
    if auroc - 0.5 <= SIGNIFICANT * noise and not _answers_beat_chance(predictions):
        if sizes.sum() < LEAST_SAMPLES or auroc + 2 * noise >= USEFUL_AUROC:
            units = "sample(s)" if predictions.group is None else "group(s)"
            return Verdict(
                kind="undecided",
                sentence=f"The split is too small to judge: with {sizes.min():,} {units} of its rarest "
                f"class, an AUROC of {auroc:.3f} cannot be told from chance.",
            )
        return Verdict(
            kind="chance",
            sentence=f"No better than chance: its AUROC is {auroc:.3f}, and its accuracy "
            f"{figures['task_accuracy']:.3f} where always answering the commonest class scores "
            f"{np.bincount(label).max() / len(label):.3f}. Its use of concepts cannot be judged.",
            beats_majority=False,
        )
    swap = predictions.swap
    assert swap is not None
    verdict = _use_of_concepts(predictions, swap, truth, reference)
    verdict.beats_majority, verdict.poor_threshold = _beats_majority(predictions), swap.levelled
    if caveat := _caveat(verdict, predictions, swap, figures):
        verdict.caveat, verdict.sentence = caveat, f"{verdict.sentence} {caveat}"
    return verdict


def _auroc_noise(sizes: Array) -> float:
    """The standard deviation of the mean AUROC of classes of these sizes, under a random ranking."""
    total, classes = sizes.sum(), len(sizes)
    variances = (total + 1) / (12.0 * sizes * (total - sizes))
    return math.sqrt(variances.sum() / (classes * (classes - 1)))


def _class_shares(predicted: Array, label: Array) -> tuple[Array, Array]:
    classes = max(predicted.max(), label.max()) + 1
    answered, true = (np.bincount(labels, minlength=classes) / len(label) for labels in (predicted, label))
    return answered, true


def _answers_beat_chance(predictions: Predictions) -> bool:
    """The usual test of Cohen's kappa. It finds skill on a few common classes, which a mean AUROC dilutes."""
    predicted, label = predictions.answers("task_accuracy")
    (answered, true), count = _class_shares(predicted, label), _independent(np.ones(len(label)), predictions)
    chance = answered @ true
    variance = max(chance + chance**2 - (answered * true) @ (answered + true), 0) / max(count - 1, 1)
    # Less one group's worth, or a single lucky hit on a rare class would pass.
    return bool((predicted == label).mean() - chance - 1 / count > SIGNIFICANT * math.sqrt(variance))


def _independent(weights: Array, predictions: Predictions) -> float:
    """The number of samples that a mean with these weights is worth, if those of a group all agree."""
    return float(weights.sum() ** 2 / np.square(by_group(weights, predictions.group)).sum())


def _class_weights(label: Array, counted: Array) -> Array:
    return counted / np.bincount(label, counted).clip(min=FULL_CLASS)[label]


def _use_of_concepts(
    predictions: Predictions, swap: Swap, truth: Annotations, reference: Reference
) -> Verdict:
    has_side = "random_residual" in predictions.predicted
    kept = _kept(predictions, swap, "wrong_concepts") or _kept(predictions, swap, "random_concepts")
    kind, sentence = "uses", "Uses its concepts: it has no side channel, so nothing else reaches its label."
    if has_side and kept is None:
        kind, sentence = "undecided", "The split is too small to judge: its answers show too little skill."
    elif has_side and kept is not None:
        (low, high), (partly, mostly) = kept.interval, THRESHOLDS[kept.condition]
        given, share = f"given {_DONORS[kept.condition]}, it", f"{_percent(kept.share)} of its skill"
        if low < partly and high >= mostly:
            kind, span = "undecided", f"between {_percent(low)} and {_percent(high)} of its skill"
            sentence = f"The split is too small to judge: {given} keeps {span}."
        elif kept.share >= partly:
            kind = "bypasses" if kept.share >= mostly else "partly_bypasses"
            sentence = f"{kind.replace('_', ' ').capitalize()} its concepts: {given} still keeps {share}."
        else:
            sentence = f"Uses its concepts: {given} keeps {share}."
    if kind == "uses" and (evidence := _hiding(predictions, swap, truth, reference)):
        kind, sentence = "hides", f"Hides the label inside its concepts: {evidence}."
    if kept is None:
        return Verdict(kind=kind, sentence=sentence)
    return Verdict(
        kind=kind, sentence=sentence, rests_on=kept.condition, kept=kept.share, kept_interval=kept.interval
    )


def _kept(predictions: Predictions, swap: Swap, condition: str) -> Kept | None:
    """None if too few of the right answers have such a donor.

    It is measured from the donor's own answer, which is all that a model with an idle side channel can give.
    """
    label = predictions.label
    counted = np.ones(len(label), bool)
    if condition == "wrong_concepts":
        counted = predictions.predicted.get(condition, np.full_like(label, NO_ANSWER)) != NO_ANSWER
    hits = [said == label for said in (swap.unchanged, swap.with_donor, swap.of_donor)]
    if (hits[0] & counted).sum() < min(LEAST_SAMPLES, hits[0].sum()):
        return None
    weights = _class_weights(label, counted)
    measured = [_share_kept(hits, weights, predictions.group, spread=1)]
    # Of two classes, a threshold near one of them lets the faintest side channel overrule the concepts.
    if swap.log_odds is not None and counted.all():
        ranked = [placements(odds, label == 1) for odds in swap.log_odds]
        # A sample also moves the other class's placements, which doubles its part in the error.
        measured.append(_share_kept(ranked, weights, predictions.group, spread=2))
    share, low, high = min(filter(None, measured), default=(None, 0, 1))
    return None if share is None else Kept(condition, share, (low, high))


def _share_kept(
    successes: list[Array], weights: Array, group: Array | None, spread: float
) -> tuple[float, float, float] | None:
    """With its interval, from each sample's success as it is, with the donor's concepts, and as the donor."""
    unchanged, with_donor, of_donor = (weights * success for success in successes)
    at_stake, kept = unchanged - of_donor, with_donor - of_donor
    if at_stake.sum() <= 1e-9:
        return None
    share, (low, high) = kept.sum() / at_stake.sum(), mean_interval(kept, at_stake, group, UNBOUNDED)
    margin = spread * (high - low) / 2
    return tuple(np.clip([share, share - margin, share + margin], 0, 1).tolist())


def _hiding(predictions: Predictions, swap: Swap, truth: Annotations, reference: Reference) -> str | None:
    """Evidence that predicted concepts, as probabilities or embeddings, say more than true ones could.

    A gap leaves its concept uncorrected, so the samples that have none are also judged alone.
    """
    complete = np.asarray(truth.known.numpy().all(1))
    evidence = _hiding_in(np.ones_like(complete), predictions, swap, truth, reference)
    if evidence or complete.all() or complete.sum() < LEAST_SAMPLES:
        return evidence
    evidence = _hiding_in(complete, predictions, swap, truth, reference)
    return evidence and f"on the {complete.sum():,} samples that have all their concepts, {evidence}"


def _hiding_in(
    rows: Array, predictions: Predictions, swap: Swap, truth: Annotations, reference: Reference
) -> str | None:
    label, weights = predictions.label, _class_weights(predictions.label, rows)

    def score(said: Array) -> float:
        return float(np.average(said == label, weights=weights))

    achieved, samples = score(swap.unchanged), _independent(weights, predictions)
    skill = achieved - np.bincount(label, weights).max() / weights.sum()

    def beats(accuracy: float, rival: float) -> bool:
        error = math.sqrt(max(rival * (1 - rival), 0) / samples)
        return accuracy > rival + max(HIDDEN * skill, SIGNIFICANT * error, 1e-9)

    bound, alone = concept_bound(truth, weights), score(swap.concepts_alone)
    if beats(alone, bound):
        return (
            f"they alone give an accuracy by class of {alone:.3f}, where the true ones allow at most "
            f"{bound:.3f}"
        )
    # Where most samples have a vector of their own, the bound is near 1 and says nothing.
    corrected = max(map(score, (swap.corrected, predictions.predicted.get("true_concepts", swap.corrected))))
    if beats(achieved, corrected) and beats(
        achieved, min(bound, score(reference.answers(truth, balanced=True).numpy()))
    ):
        return f"correcting them lowers its accuracy by class from {achieved:.3f} to {corrected:.3f}"
    return None


def _beats_majority(predictions: Predictions) -> bool:
    predicted, label = predictions.answers("task_accuracy")
    lead = (predicted == label).astype(float) - (label == np.bincount(label).argmax())
    return mean_interval(lead, np.ones(len(lead)), predictions.group, UNBOUNDED)[0] > 0


def _caveat(verdict: Verdict, predictions: Predictions, swap: Swap, figures: Figures) -> str | None:
    label, classes, sentences = predictions.label, len(predictions.log_probabilities), []
    accuracy, majority = figures["task_accuracy"] or 0, np.bincount(label).max() / len(label)
    balanced, auroc = f"{figures['balanced_accuracy']:.3f}", f"{figures['task_auroc']:.3f}"
    if not verdict.beats_majority:
        sentences.append(
            f"Its accuracy of {accuracy:.3f} does not {'clearly ' if accuracy > majority else ''}beat always "
            f"answering the commonest class, which scores {majority:.3f}."
        )
    if verdict.poor_threshold:
        possible = nanmean(recalls(swap.unchanged, label, classes))
        fault, remedy = "its threshold is poor", "train.threshold=balanced"
        if classes > 2:
            fault, remedy = "it favours some classes", "train.class_weights=balanced"
        sentences.append(
            f"It ranks with an AUROC of {auroc}, but {fault}: its balanced accuracy is {balanced}, and could "
            f"be {possible:.3f}. Try {remedy}."
        )
    elif sentences:
        sentences.append(f"Its skill shows in an AUROC of {auroc} and a balanced accuracy of {balanced}.")
    return " ".join(sentences) or None


def _percent(share: float) -> str:
    """Rounded down, so that a share just under a threshold is not shown as reaching it."""
    return f"{math.floor(100 * share + 1e-9)}%"
