"""Turns a phrase's scores into probabilities, by the few images that the user has labelled."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from conceptry.shards.format.manifest import Agreement
from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.relabel import read_concept_table
from conceptry.shards.tables.table import name_key
from conceptry.trainer.annotation.phrases import Phrase
from conceptry.trainer.metrics.statistics import auroc, defined
from conceptry.trainer.parts.dense_head import minimise
from conceptry.utils.errors import UserError, suggestion

LEAST_OF_EACH = 3  # present and absent labels, to calibrate


def own_labels(
    shards: ShardSet, phrases: Sequence[Phrase], table: Path | None, encoding: str | None = None
) -> dict[int, Tensor]:
    """By a phrase's place: (N,) for all splits, NaN where unknown, as the whole test split is taken to be.

    They are the stored binary concepts of that name, under what `table` gives.
    """
    manifest, stored = shards.manifest, shards.everything()
    place_of = {name_key(phrase.name): place for place, phrase in reversed(list(enumerate(phrases)))}
    scored = manifest.annotator.phrases if manifest.annotator else {}
    labels = {
        place_of[name_key(concept.name)]: np.where(stored.known[:, index], stored.concepts[:, index], np.nan)
        for index, concept in enumerate(manifest.concepts)
        if name_key(concept.name) in place_of and concept.kind == "binary" and concept.name not in scored
    }
    if table is not None:
        listed = read_concept_table(stored, table, encoding)
        for concept, column in zip(listed.concepts, listed.values.T, strict=True):
            if (place := place_of.get(name_key(concept.name))) is None:
                hint = suggestion(concept.name, (phrase.name for phrase in phrases))
                raise UserError(f"{table}: the column '{concept.name}' names no phrase. {hint}")
            if concept.kind != "binary":
                raise UserError(f"{table}: '{concept.name}' must hold yes or no, or be empty.")
            labels[place] = np.where(np.isnan(column), labels.get(place, np.nan), column)
    tested = np.concatenate([np.full(len(shards.split(name)), name == "test") for name in shards.splits])
    return {
        place: torch.from_numpy(np.where(tested, np.nan, given)) for place, given in sorted(labels.items())
    }


def calibrate(scores: Tensor, labels: Tensor) -> tuple[Tensor | None, Agreement]:
    """Platt's (1999) sigmoid of each score, if the labels are enough. His softened targets keep a few
    labels from making it sure."""
    known = ~labels.isnan()
    seen, present = scores[known].double(), labels[known] >= 0.5
    ones, zeros = int(present.sum()), int((~present).sum())
    ranked = defined(auroc(seen.numpy(), present.numpy())) if ones and zeros else None
    if min(ones, zeros) < LEAST_OF_EACH:
        return None, Agreement(samples=len(seen), positives=ones, auroc=ranked, accuracy=None)
    targets = torch.where(present, seen.new_tensor((ones + 1) / (ones + 2)), 1 / (zeros + 2))
    line = seen.new_tensor([0, math.log((ones + 1) / (zeros + 1))]).requires_grad_()
    with torch.enable_grad():
        minimise(
            lambda: functional.binary_cross_entropy_with_logits(line[0] * seen + line[1], targets),
            [line],
            100,
        )
    slope, offset = line.tolist()
    probabilities = (slope * scores + offset).sigmoid()
    accuracy = float(((probabilities[known] > 0.5) == present).double().mean())
    return probabilities, Agreement(samples=len(seen), positives=ones, auroc=ranked, accuracy=accuracy)
