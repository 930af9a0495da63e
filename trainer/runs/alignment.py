"""Lines the concepts and classes of some shards up with a model's, by name."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from conceptry.shards.format.attributes import value_groups
from conceptry.shards.format.source import TRUTHS, UNLABELLED
from conceptry.shards.loading.batch import Batch
from conceptry.shards.reader import ShardSet
from conceptry.trainer.parts.task import Task
from conceptry.utils.errors import UserError, suggestion


@dataclass(frozen=True)
class Alignment:
    """Rewrites a batch from the shards' concept columns and class numbers to a model's."""

    columns: Tensor | None  # (K,) the shards' column for each of the model's concepts; None if the same
    labels: Tensor | None  # the model's number for each of the shards' classes; None if the same
    present: Tensor | None = None  # (K,) False for a categorical concept's value that no sample there has
    negated: Tensor | None = None  # (K,) True for a categorical concept's `no`, where the shards' is binary

    @classmethod
    def between(cls, shards: ShardSet, task: Task) -> "Alignment":
        manifest = shards.manifest
        column_of = {concept.name: column for column, concept in enumerate(manifest.concepts)}
        values, absent, negated = _categorical_columns(shards, task)
        column_of |= values
        for concept in task.concepts:
            if concept.name not in column_of:
                hint = suggestion(concept.name, column_of)
                raise UserError(f"{shards.location} lacks the model's concept '{concept.name}'. {hint}")
            if (kind := manifest.concepts[column_of[concept.name]].kind) != concept.kind:
                raise UserError(
                    f"'{concept.name}' is {kind} in {shards.location}, but {concept.kind} in the model."
                )
        spelled = respelled(manifest.classes, task.classes)
        for name in manifest.classes:
            if name not in spelled:
                hint = suggestion(name, task.classes)
                raise UserError(f"{shards.location} has the class '{name}', which the model lacks. {hint}")
        label_of = {name: label for label, name in enumerate(task.classes)}
        labels = [label_of[spelled[name]] for name in manifest.classes]
        names = [concept.name for concept in task.concepts]
        columns = [column_of[name] for name in names]
        return cls(
            None if columns == list(range(len(manifest.concepts))) else torch.tensor(columns),
            None
            if labels == list(range(len(labels)))
            else torch.tensor([*labels, UNLABELLED]),  # at index -1
            torch.tensor([name not in absent for name in names]) if absent else None,
            torch.tensor([name in negated for name in names]) if negated else None,
        )

    def __call__(self, batch: Batch) -> Batch:
        if self.columns is not None:
            batch = batch._replace(
                concepts=batch.concepts[:, self.columns], known=batch.known[:, self.columns]
            )
        if self.negated is not None:
            batch = batch._replace(
                concepts=batch.concepts.where(~(self.negated & batch.known), 1 - batch.concepts)
            )
        if self.present is not None:
            batch = batch._replace(concepts=batch.concepts * self.present)
        if self.labels is not None:
            batch = batch._replace(label=self.labels[batch.label])
        return batch


def _categorical_columns(shards: ShardSet, task: Task) -> tuple[dict[str, int], set[str], set[str]]:
    """The shards' column for each value of the model's categorical concepts; the values that no sample
    there has; and those that are 1 where their column is 0."""
    concepts = shards.manifest.concepts
    stored = {
        name: dict(zip(group.values, group.columns, strict=True))
        for name, group in (value_groups(concepts) if task.categorical else {}).items()
    }
    binary = {concept.name: column for column, concept in enumerate(concepts) if concept.kind == "binary"}
    column_of, absent, negated = dict[str, int](), set[str](), set[str]()
    for attribute in task.attributes:
        name = attribute.name
        if not attribute.values or not (name in stored or name in binary):
            continue
        theirs = stored.get(name) or {"0": binary[name], "1": binary[name]}
        spelled = respelled(theirs, attribute.values)
        if new := sorted(theirs.keys() - spelled.keys()):
            raise UserError(f"{shards.location} has the value '{new[0]}' of '{name}', which the model lacks.")
        found = {spelled[value]: column for value, column in theirs.items()}
        column_of |= {
            f"{name}::{value}": found.get(value, min(theirs.values())) for value in attribute.values
        }
        absent |= {f"{name}::{value}" for value in attribute.values if value not in found}
        if name not in stored:
            negated.add(f"{name}::{spelled['0']}")
    return column_of, absent, negated


def respelled(theirs: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """Our name for each of theirs that has one: the same, or the only one left that differs just in letter
    case or in its word for yes or no."""
    same = set(theirs) & set(ours)
    left: list[dict[str, list[str]]] = [{}, {}]
    for by_meaning, names in zip(left, (theirs, ours), strict=True):
        for name in names:
            if name not in same:
                by_meaning.setdefault(TRUTHS.get(name.casefold(), name.casefold()), []).append(name)
    return {name: name for name in same} | {
        names[0]: left[1][meaning][0]
        for meaning, names in left[0].items()
        if len(names) == len(left[1].get(meaning, ())) == 1
    }
