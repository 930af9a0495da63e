"""A linear head on the concepts: how many it uses, and whether random directions would do as well
(Srivastava et al. 2024)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conceptry.shards.loading.loader import LoaderOptions
from conceptry.shards.reader import ShardSet
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.evaluation.encoded import EncodedSplit, encode_split, evaluating
from conceptry.trainer.evaluation.fitting import restoring_weights
from conceptry.trainer.evaluation.results import ConceptHead, RandomControl
from conceptry.trainer.metrics.intervals import mean_interval
from conceptry.trainer.metrics.statistics import Array, seeded_order
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Encoding, sparsity_of
from conceptry.trainer.parts.elastic_net import SMALLEST_WEIGHT, Problem, effective_concepts, solve
from conceptry.trainer.parts.fitted_head import SPARSE_SAMPLES
from conceptry.trainer.parts.sparse_head import fit_sparse
from conceptry.trainer.runs.splits import seeded_share

MANY_CONCEPTS = 200
LISTED_IF_DENSE = 10
RIDGES = (1e-1, 1e-2, 1e-3, 1e-4)  # for a dense control, on the mean loss


class Projections(NamedTuple):
    """Of the backbone's features on random directions, in place of concept logits."""

    training: EncodedSplit
    scored: EncodedSplit


def random_projections(
    network: Network, shards: ShardSet, split: str, options: LoaderOptions, ranks: Ranks
) -> Projections | None:
    """Only where the question arises, since it takes a pass over the training split. All ranks take part."""
    model, task, width = network.model, network.config.task, len(network.standardizer.mean)
    doubtful = sparsity_of(model) or task.labelled_by or len(task.concepts) >= MANY_CONCEPTS
    if model.concept_head() is None or not doubtful or split == "train" or "train" not in shards.splits:
        return None
    # To a dense head, more directions than the features have add nothing.
    count = len(task.concepts) if sparsity_of(model) else min(len(task.concepts), 2 * width)
    directions = torch.from_numpy(np.random.RandomState(0).randn(width, count)).float().to(network.device)

    def project(inputs: Tensor) -> Encoding:
        features = network.standardizer(network.features(inputs))
        return Encoding(features @ directions, features[:, :0])

    shards = seeded_share(shards, "train", SPARSE_SAMPLES)
    training, scored = (
        encode_split(network, shards, name, options, ranks, project) for name in ("train", split)
    )
    return None if training is None or scored is None else Projections(training, scored)


def concept_head(
    network: Network, encoded: EncodedSplit, predicted: Array, projections: Projections | None
) -> ConceptHead | None:
    """`predicted` are the whole model's labels, which are the head's own if there is no side channel."""
    model, task = network.model, network.config.task
    if (head := model.concept_head()) is None:
        return None
    if encoded.side.shape[1]:
        with evaluating(network):
            parts = (encoded.concept_logits[rows].to(network.device) for rows in encoded.chunks())
            logits = (head(model.activations(model.marginal_logits(part))) for part in parts)
            predicted = torch.cat([network.decide(part) for part in logits]).cpu().numpy()
    right, weight = predicted == encoded.label.numpy(), head.weight.detach().cpu()
    weights = {}
    for name, row in zip(task.classes, weight, strict=True):
        largest_first = row.abs().argsort(descending=True, stable=True)
        used = largest_first[: int((row.abs() > SMALLEST_WEIGHT).sum())]
        listed = used[: None if sparsity_of(model) else LISTED_IF_DENSE].tolist()
        weights[name] = {task.concepts[column].name: float(row[column]) for column in listed}
    return ConceptHead(
        effective_concepts=effective_concepts(weight),
        accuracy=float(right.mean()),
        sparse=bool(sparsity_of(model)),
        control=projections and _control(network, projections, right),
        weights=weights,
    )


def _control(network: Network, projections: Projections, right: Array) -> RandomControl:
    classes, sparsity = len(network.config.task.classes), sparsity_of(network.model)
    order = seeded_order(len(projections.training))
    inputs, label = (
        tensor[order].to(network.device)
        for tensor in (projections.training.concept_logits, projections.training.label)
    )
    counts = label.new_tensor(network.config.task.class_counts).clamp(min=1)
    problem = Problem.of(inputs, label, restoring_weights(label, counts))
    solution = fit_sparse(problem, classes, sparsity) if sparsity else _fit_dense(problem, classes)
    weight, bias = (tensor.cpu() for tensor in problem.in_data_units(solution))
    scored = projections.scored
    predicted = torch.cat(
        [network.decide(scored.concept_logits[rows] @ weight.T + bias) for rows in scored.chunks()]
    )
    gains = right.astype(float) - (predicted == scored.label).numpy()
    group = None if scored.group is None else scored.group.numpy()
    return RandomControl(
        accuracy=float((predicted == scored.label).double().mean()),
        directions=weight.shape[1],
        effective_concepts=effective_concepts(solution[:, :-1]),
        samples=len(label),
        lead=float(gains.mean()),
        lead_interval=mean_interval(gains, np.ones(len(gains)), group, (-1, 1)),
    )


def _fit_dense(problem: Problem, classes: int) -> Tensor:
    """With the ridge that does best on a held-out fifth. The rows are in random order."""
    held = torch.arange(len(problem.label), device=problem.label.device) < len(problem.label) // 5
    rest, check = (problem._replace(shares=problem.shares * rows) for rows in (~held, held))
    solution = problem.start(classes)
    least_loss, best_ridge, best_solution = float("inf"), RIDGES[0], problem.start(classes)
    for ridge in RIDGES:
        solution = solve(rest, solution, 0.0, ridge, ridge / 20)
        loss = check.loss((problem.inputs @ solution.T).log_softmax(1))
        if loss >= least_loss:
            break
        least_loss, best_ridge, best_solution = loss, ridge, solution
    return solve(problem, best_solution, 0.0, best_ridge, best_ridge / 20)
