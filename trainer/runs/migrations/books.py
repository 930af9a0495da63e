"""Codebook models of formats 1 and 2 kept any concept vector, even one that a single sample had."""

import shlex
from contextlib import suppress

import numpy as np

from conceptry.trainer.models.codebook import Codebook
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.annotations import row_hashes
from conceptry.trainer.parts.book import LEAST_SHARED, concept_vectors
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.data import annotation_limit, open_shards, training_annotations
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.splits import as_trained, in_fold
from conceptry.utils.errors import UserError


def refuse_individuals(folder: RunFolder, network: Network) -> None:
    """Before a model is passed on. Pruning its book would give other answers than those that were audited."""
    model, task = network.model, network.config.task
    if not isinstance(model, Codebook) or model.screened:
        return
    if _all_frequent(model, task) or _all_storable(folder, model, task):
        return
    run = shlex.quote(str(folder.path))
    raise UserError(
        f"The book of the model in {folder.path} may hold concept vectors of fewer than {LEAST_SHARED} "
        "samples, which are individuals' annotations. Train on from it with a book that holds none, and "
        f"export that run: conceptry train {run}/config.yaml train.init_from={run} run.dir=NEW"
    )


def _all_frequent(model: Codebook, task: Task) -> bool:
    """Needs no shards: without gaps, a vector's prior is at most its share of the samples."""
    samples = min(sum(task.class_counts), annotation_limit(task))
    return task.known_share == 1 and bool(
        (model.prior[:-1].exp() * (samples + 1)).round().ge(LEAST_SHARED).all()
    )


def _all_storable(folder: RunFolder, model: Codebook, task: Task) -> bool:
    with suppress(UserError):  # an export has no shards, and a run's may be gone
        config = folder.config()
        shards = as_trained(in_fold(open_shards(config.data.path), config.data.fold), config)
        vectors = concept_vectors(model.concepts, training_annotations(shards, task), task.class_counts)
        return bool(np.isin(row_hashes(model.book), row_hashes(vectors.values[vectors.storable])).all())
    return False
