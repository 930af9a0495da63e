"""Headline figures: accuracy, AUROC and F1 beside trivial baselines, four interventions, and the verdict."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from conceptry.trainer.evaluation.encoded import EncodedSplit, allocate, evaluating
from conceptry.trainer.evaluation.reference import MOST_SAMPLES, Reference, concept_bound
from conceptry.trainer.evaluation.results import Scores
from conceptry.trainer.evaluation.verdict import judge
from conceptry.trainer.metrics.concepts import ConceptColumn, columns
from conceptry.trainer.metrics.statistics import Array, derangement, seeded_order, seeded_rows
from conceptry.trainer.metrics.table import CONDITIONS, NO_ANSWER, Predictions, measure
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Intervention
from conceptry.trainer.parts.task import Task

MOST_DONORS = 2000
RULED_OUT = 0.1  # concepts rule a class out if they leave it at most this share of its prior probability


def score(network: Network, encoded: EncodedSplit, reference: Reference | None = None) -> Scores:
    """Without a `reference` that was fitted on the training split, one is fitted on this split."""
    reference = reference or own_reference(network.config.task, encoded)
    return summarise(network.config.task, encoded, predict_split(network, encoded, reference), reference)


def own_reference(task: Task, encoded: EncodedSplit) -> Reference:
    return Reference(task, encoded.annotations.take(seeded_order(len(encoded))[:MOST_SAMPLES]), "same split")


def predict_split(network: Network, encoded: EncodedSplit, reference: Reference) -> Predictions:
    task, model, device, count = network.config.task, network.model, network.device, len(encoded)
    log_probabilities = allocate((len(task.classes), count))
    values, ranking = allocate(encoded.concept_logits.shape), allocate(encoded.concept_logits.shape)
    unswapped, space, in_book, decided = torch.arange(count), model.concepts, [], []
    with evaluating(network):
        for rows, logits in _label_logits(network, encoded, unswapped, unswapped):
            log_probabilities[:, rows] = logits.log_softmax(1).T
            decided.append(network.decide(logits).numpy())
            marginals = model.marginal_logits(encoded.concept_logits[rows].to(device))
            values[rows], ranking[rows] = space.values(marginals), space.comparable(marginals)
            known = encoded.known[rows].to(device)
            if (listed := model.in_book(encoded.concepts[rows].to(device), known)) is not None:
                in_book.append(listed[known.any(1)].cpu().numpy())

        def answers(concepts_of: Tensor, side_of: Tensor, *, corrected: bool = False) -> Array:
            chunks = _label_logits(network, encoded, concepts_of, side_of, corrected=corrected)
            return np.concatenate([network.decide(logits).numpy() for _, logits in chunks])

        predicted = {"task_accuracy": np.concatenate(decided)}
        predicted["true_concepts"] = answers(unswapped, unswapped, corrected=True)
        donors = wrong_donors(encoded, values, reference)
        if (donors != NO_ANSWER).any():
            predicted["wrong_concepts"] = np.where(donors == NO_ANSWER, NO_ANSWER, answers(donors, unswapped))
        if count > 1:
            predicted["random_concepts"] = answers(derangement(count), unswapped)
            if encoded.side.shape[1]:
                predicted["random_residual"] = answers(unswapped, derangement(count))
    concepts = partial(columns, task, values, ranking, encoded.concepts, encoded.known)
    covered = np.concatenate(in_book) if in_book else None
    return Predictions(
        encoded.label.numpy(),
        log_probabilities.numpy(),
        predicted,
        concepts,
        covered,
        ordered=task.ordered,
        positive=task.positive,
        threshold=None if task.positive is None else network.config.threshold or 0.5,
    )


def wrong_donors(encoded: EncodedSplit, values: Tensor, reference: Reference) -> Tensor:
    """For each sample, one of another class whose concepts, both true and as predicted, rule its label out.

    A donor with no known concept is judged by its predicted ones alone.
    """
    pool, space = seeded_rows(len(encoded), MOST_DONORS), reference.space
    predicted, known = space.to_data(space.rounded(space.from_data(values[pool]))), encoded.known[pool]
    predicted = predicted.round().where(space.graded, predicted)
    chances = reference.probabilities(predicted, torch.ones_like(known))
    chances = chances.maximum(reference.probabilities(encoded.concepts[pool], known) * known.any(1)[:, None])
    fit = (chances <= RULED_OUT * reference.prior).scatter_(1, encoded.label[pool, None], False).T
    counts, label = fit.sum(1), encoded.label
    draws = torch.from_numpy(np.random.RandomState(2).randint(2**31, size=len(label)))
    places = (counts.cumsum(0) - counts)[label] + draws % counts[label].clamp(min=1)
    listed = functional.pad(pool[fit.nonzero()[:, 1]], (0, 1))
    return listed[places].where(counts[label] > 0, NO_ANSWER)


def summarise(task: Task, encoded: EncodedSplit, predictions: Predictions, reference: Reference) -> Scores:
    label = predictions.label
    counts = np.array(task.class_counts) + 1.0  # a class that training lacks keeps a finite loss
    counts -= np.arange(len(counts)) * 1e-9  # equal classes get an order
    trivial = replace(
        predictions,
        log_probabilities=np.broadcast_to(
            np.log(counts / counts.sum())[:, None], predictions.log_probabilities.shape
        ),
        predicted={"task_accuracy": np.full_like(label, counts.argmax())},
        concepts=lambda: map(ConceptColumn.trivial, predictions.concepts()),
        in_book=None,
        threshold=None,
    )
    baselines = {name: value for name, value in measure(trivial).items() if name not in CONDITIONS[1:]}
    annotations = encoded.annotations
    verdict = judge(predictions, concept_bound(annotations), lambda: reference.accuracy(annotations))
    return Scores(
        samples=len(label),
        baselines=baselines,
        verdict=verdict,
        labelled_by=task.labelled_by,
        positive_class=None if task.positive is None else task.classes[task.positive],
        **measure(predictions),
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
