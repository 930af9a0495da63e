"""The full audit of an encoded split: the headline scores, and all that is too dear to run in training."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from conceptry.trainer.distributed.devices import device_name
from conceptry.trainer.evaluation import concept_leakage
from conceptry.trainer.evaluation.breakdown import class_scores
from conceptry.trainer.evaluation.concept_head import Projections, concept_head
from conceptry.trainer.evaluation.corrections import Corrector, Effects, sample_limit
from conceptry.trainer.evaluation.encoded import EncodedSplit, evaluating
from conceptry.trainer.evaluation.leakage import leakage
from conceptry.trainer.evaluation.reference import Reference
from conceptry.trainer.evaluation.results import Audit, ConceptClassifier, ConceptLeakage, ConceptScores, Cost
from conceptry.trainer.evaluation.scores import own_reference, predict_split, summarise
from conceptry.trainer.evaluation.verdict import chance_accuracy
from conceptry.trainer.metrics.intervals import intervals
from conceptry.trainer.metrics.statistics import (
    Array,
    defined,
    halves,
    packed,
    ratio,
    seeded_order,
    seeded_rows,
)
from conceptry.trainer.metrics.table import CONDITIONS, Predictions
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.task import Task

LEAST_REPEATS, MOST_REPEATS, SECONDS = 5, 50, 0.5
PAIRED = ("task_accuracy", "true_concepts")


def audit(
    network: Network,
    encoded: EncodedSplit,
    reference: Reference | None = None,
    predictions: Predictions | None = None,
    *,
    impurity: bool = False,
    projections: Projections | None = None,
) -> Audit:
    """Without a `reference` that was fitted on the training split, one is fitted on this split."""
    task = network.config.task
    reference = reference or own_reference(task, encoded)
    predictions = predictions or predict_split(network, encoded, reference)
    with evaluating(network):
        drawn = encoded.take(seeded_rows(len(encoded), sample_limit(len(task.concepts))))
        corrector = Corrector(network, drawn, reference)
        effects = corrector.effects()
        curves = corrector.curves(
            {"uncertainty": corrector.uncertainty(), "expected_effect": effects.expected}
        )
        costs, in_concepts = cost(network), _concept_leakage(network, encoded, reference, impurity)
    scores, group = summarise(task, encoded, predictions, reference), predictions.group
    order = np.arange(len(encoded)) if group is None else group.argsort(kind="stable")
    conditions = [name for name in CONDITIONS if name in predictions.predicted]
    return Audit(
        **dict(scores),
        intervals=intervals(predictions, scores.metrics),
        chance={name: chance_accuracy(*predictions.answers(name)) for name in conditions},
        concept_classifier=_concept_classifier(task, encoded, reference),
        side_width=encoded.side.shape[1],
        leakage=leakage(task, encoded),
        concept_leakage=in_concepts,
        concept_head=concept_head(network, encoded, predictions.predicted["task_accuracy"], projections),
        curves=curves,
        concepts=_concept_table(task, predictions, effects),
        effect_samples=effects.samples,
        classes=class_scores(task, predictions),
        right_answers={name: packed(right[order]) for name, right in _right_answers(predictions).items()},
        group_starts=None if group is None else packed(np.diff(group[order], prepend=-1) > 0),
        roc=predictions.roc(),
        cost=costs,
    )


def _right_answers(predictions: Predictions) -> dict[str, Array]:
    """Where no concept is known, corrections leave the answers as they are."""
    unchanged = predictions.predicted["task_accuracy"]
    return {name: predictions.predicted.get(name, unchanged) == predictions.label for name in PAIRED}


def _concept_classifier(task: Task, encoded: EncodedSplit, reference: Reference) -> ConceptClassifier | None:
    scored, fitted_on = encoded.annotations, "the training split"
    if not encoded.known.any():
        return None
    if reference.source == "same split":
        if len(encoded) < 2:
            return None
        order = seeded_order(len(encoded))
        first = halves(len(encoded), encoded.group)[order]
        fitted, scored = scored.take(order[first]), scored.take(order[~first])
        reference, fitted_on = Reference(task, fitted, "same split"), "this split, and scored on others"
    return ConceptClassifier(
        accuracy=reference.accuracy(scored),
        fitted_on=fitted_on,
        samples=len(reference.fitted.label),
        scored=len(scored.label),
    )


def _concept_leakage(
    network: Network, encoded: EncodedSplit, reference: Reference, impurity: bool
) -> ConceptLeakage | None:
    rows, space = seeded_rows(len(encoded), concept_leakage.MOST_SAMPLES), reference.space
    logits = network.model.marginal_logits(encoded.concept_logits[rows].to(network.device)).cpu()
    values = space.values(logits.double())  # in float32, sure concepts would all be exactly 1
    return concept_leakage.concept_leakage(values, encoded.annotations.take(rows), space.binary, impurity)


def _concept_table(task: Task, predictions: Predictions, effects: Effects) -> list[ConceptScores]:
    table = []
    for index, (concept, column) in enumerate(zip(task.attributes, predictions.concepts(), strict=True)):
        errors, known = column.squared_errors(), int(column.known.sum())
        measures = {
            "mean": column.mean(),
            "accuracy": column.accuracy(),
            "baseline_accuracy": column.trivial().accuracy(),
            "auroc": column.auroc(),
            "f1": column.f1(),
            "macro_f1": column.macro_f1(),
            "calibration_error": column.calibration_error(),
            "rmse": ratio(errors.sum(), len(errors)) ** 0.5,
            "causal_effect": effects.causal[index],
            "changes_label": effects.changed[index],
            "gain": effects.gain[index],
        }
        figures = {name: defined(value) for name, value in measures.items()}
        described = {"name": concept.name, "group": concept.group, "kind": concept.kind}
        table.append(ConceptScores(**described, known=known, positives=column.positives(), **figures))
    return table


def cost(network: Network) -> Cost:
    """From one input to its label. A backbone whose features were cached is not included."""
    network_config, device = network.config, network.device
    if network_config.features is None:
        side = network_config.preprocessing.image_size
        inputs = torch.zeros(1, 3, side, side, dtype=torch.uint8, device=device)
    else:
        inputs = torch.zeros(1, network_config.features.width, device=device)

    def timed_prediction() -> float:
        start = time.perf_counter()
        network.predict(network.encode(inputs)).label_logits.cpu()  # the copy waits for a GPU
        return time.perf_counter() - start

    flops = _count_flops(network, timed_prediction)
    seconds: list[float] = []
    while len(seconds) < LEAST_REPEATS or (len(seconds) < MOST_REPEATS and sum(seconds) < SECONDS):
        seconds.append(timed_prediction())
    return Cost(
        parameters=sum(weight.numel() for weight in network.parameters()),
        model_parameters=sum(weight.numel() for weight in network.model.parameters()),
        flops=flops,
        latency_ms=1000 * statistics.median(seconds),
        includes_backbone=network.backbone is not None,
        hardware=device_name(device),
        threads=torch.get_num_threads(),
    )


def _count_flops(network: Network, work: Callable[[], object]) -> int:
    # The counter's hooks fail on a view of a trainable weight that was taken without gradients.
    trainable = [weight.requires_grad_(False) for weight in network.parameters() if weight.requires_grad]
    try:
        with FlopCounterMode(display=False) as counter:
            work()
    finally:
        for weight in trainable:
            weight.requires_grad_(True)
    return counter.get_total_flops()
