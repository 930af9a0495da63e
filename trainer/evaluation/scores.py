"""Headline figures: accuracy, AUROC and F1 beside trivial baselines, four interventions, and the verdict."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conceptry.trainer.evaluation.baselines import baselines
from conceptry.trainer.evaluation.encoded import EncodedSplit, allocate, evaluating
from conceptry.trainer.evaluation.reference import Reference, telling_gaps
from conceptry.trainer.evaluation.results import Scores
from conceptry.trainer.evaluation.swaps import draw_donors, levelling_offsets, pool_of
from conceptry.trainer.evaluation.verdict import judge
from conceptry.trainer.metrics.concepts import columns
from conceptry.trainer.metrics.statistics import Array, derangement, seeded_order
from conceptry.trainer.metrics.table import METRICS, NO_ANSWER, Figures, Predictions, Swap, measure
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Intervention
from conceptry.trainer.parts.task import Task


class _Answers(NamedTuple):
    """A model's (N,) answers under one intervention."""

    said: Array
    levelled: Array  # those that the verdict reads
    log_odds: Array  # of the last class against the first


def score(network: Network, encoded: EncodedSplit, reference: Reference | None = None) -> Scores:
    """Without a `reference` that was fitted on the training split, one is fitted on this split."""
    reference = reference or own_reference(network.config.task, encoded)
    return summarise(network.config.task, encoded, predict_split(network, encoded, reference), reference)


def validation_figures(network: Network, encoded: EncodedSplit, reference: Reference) -> Figures:
    """Without the baselines and the verdict, which nobody reads during training."""
    return measure(predict_split(network, encoded, reference))


def own_reference(task: Task, encoded: EncodedSplit) -> Reference:
    return Reference(task, encoded.annotations.take(seeded_order(len(encoded))), "same split")


def predict_split(network: Network, encoded: EncodedSplit, reference: Reference) -> Predictions:
    task, model, device, count = network.config.task, network.model, network.device, len(encoded)
    log_probabilities = allocate((len(task.classes), count))
    values, ranking = allocate(encoded.concept_logits.shape), allocate(encoded.concept_logits.shape)
    unswapped, space, in_book = torch.arange(count), model.concepts, []
    unchanged = np.empty(count, np.int64)
    with evaluating(network):
        for rows, logits in _label_logits(network, encoded, unswapped, unswapped):
            log_probabilities[:, rows] = logits.log_softmax(1).T
            unchanged[rows] = network.decide(logits).numpy()
            marginals = model.marginal_logits(encoded.concept_logits[rows].to(device))
            values[rows], ranking[rows] = space.values(marginals), space.comparable(marginals)
            known = encoded.known[rows].to(device)
            if (listed := model.in_book(encoded.concepts[rows].to(device), known)) is not None:
                in_book.append(listed.to(torch.int8).where(known.any(1), NO_ANSWER).cpu().numpy())
        pool = pool_of(encoded.label)
        offsets = levelling_offsets(log_probabilities, encoded.label, unchanged, pool)

        def answers(concepts_of: Tensor, side_of: Tensor, *, corrected: bool = False) -> _Answers:
            # Filled in place: small results that lay between the chunks would keep their memory from reuse.
            said, shifted, odds = torch.empty_like(unswapped), torch.empty_like(unswapped), torch.empty(count)
            for rows, logits in _label_logits(network, encoded, concepts_of, side_of, corrected=corrected):
                said[rows] = network.decide(logits, encoded.known[rows] if corrected else None)
                shifted[rows] = said[rows] if offsets is None else (logits + offsets).argmax(1)
                odds[rows] = logits[:, -1] - logits[:, 0]
            return _Answers(said.numpy(), shifted.numpy(), odds.numpy())

        predicted = {"task_accuracy": unchanged}
        levelled = alone = corrected = (
            unchanged if offsets is None else answers(unswapped, unswapped).levelled
        )
        if encoded.known.any():
            predicted["true_concepts"], corrected, _ = answers(unswapped, unswapped, corrected=True)
        if not (complete := encoded.known.numpy().all(1)).all() and complete.any():
            predicted["true_concepts_complete"] = np.where(complete, predicted["true_concepts"], NO_ANSWER)
        donors = draw_donors(encoded, pool, values, reference)
        wrong, with_donor, swapped_odds = answers(donors.rows, unswapped)
        if donors.ruling_out.any():
            predicted["wrong_concepts"] = np.where(donors.ruling_out, wrong, NO_ANSWER)
        if count > 1:
            predicted["random_concepts"] = answers(derangement(count), unswapped).said
            if encoded.side.shape[1]:
                predicted["random_residual"], alone, _ = answers(unswapped, derangement(count))
    log_odds, of_donors = None, donors.rows.numpy()
    if len(task.classes) == 2:
        odds = (log_probabilities[1] - log_probabilities[0]).numpy()
        log_odds = odds, swapped_odds, odds[of_donors]
    return Predictions(
        encoded.label.numpy(),
        log_probabilities.numpy(),
        predicted,
        partial(columns, task, values, ranking, encoded.concepts, encoded.known),
        np.concatenate(in_book) if in_book else None,
        ordered=task.ordered,
        positive=task.positive,
        threshold=None if task.positive is None else network.config.threshold or 0.5,
        corrected_threshold=network.config.corrected_threshold,
        group=None if encoded.group is None else encoded.group.numpy(),
        swap=Swap(levelled, with_donor, levelled[of_donors], alone, corrected, offsets is not None, log_odds),
    )


def summarise(task: Task, encoded: EncodedSplit, predictions: Predictions, reference: Reference) -> Scores:
    figures, gaps = measure(predictions), telling_gaps(encoded.annotations)
    scored = (metric for name, metric in METRICS.items() if figures[name] is not None and metric.direction)
    return Scores(
        samples=len(encoded),
        groups=None if encoded.group is None else len(encoded.group.unique()),
        counts={metric.name: metric.samples(predictions) for metric in scored},
        baselines=baselines(predictions, figures),
        verdict=judge(predictions, figures, encoded.annotations, reference),
        gaps=gaps and gaps.statement,
        labelled_by=task.labelled_by,
        positive_class=None if task.positive is None else task.classes[task.positive],
        **figures,
    )


def _label_logits(
    network: Network, encoded: EncodedSplit, concepts_of: Tensor, side_of: Tensor, *, corrected: bool = False
) -> Iterator[tuple[slice, Tensor]]:
    """Donors come from the whole split, so no figure depends on batch size or ranks."""
    device = network.device
    for rows in encoded.chunks():
        truth = None
        if corrected:
            truth = Intervention(encoded.known[rows].to(device), encoded.concepts[rows].to(device))
        output = network.predict(encoded.encoding(concepts_of[rows], side_of[rows], device), truth)
        yield rows, output.label_logits.cpu()
