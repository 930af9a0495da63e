"""Lines the concepts and classes of some shards up with a model's, by name."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor
from torch.nn.functional import pad

from conceptry.shards.format.attributes import value_groups
from conceptry.shards.format.source import TRUTHS, UNLABELLED
from conceptry.shards.loading.batch import Batch
from conceptry.shards.reader import ShardSet
from conceptry.shards.tables.table import name_key
from conceptry.trainer.parts.task import Task
from conceptry.utils.errors import UserError, suggestion


@dataclass(frozen=True)
class Alignment:
    """Rewrites a batch from the shards' concept columns and class numbers to a model's."""

    columns: Tensor | None  # (K,) the shards' column for each of the model's concepts; None if the same
    labels: Tensor | None  # the model's number for each of the shards' classes; None if the same
    present: Tensor | None = None  # (K,) False for a categorical concept's value that no sample there has
    negated: Tensor | None = None  # (K,) True for a categorical concept's `no`, where the shards' is binary
    found: Tensor | None = None  # (K,) False for a concept that the shards lack, which is then unknown

    @classmethod
    def between(cls, shards: ShardSet, task: Task) -> "Alignment":
        manifest, names = shards.manifest, [concept.name for concept in task.concepts]
        theirs = {concept.name: column for column, concept in enumerate(manifest.concepts)}
        values, absent, negated = _categorical_columns(shards, task)
        column_of = {ours: theirs[name] for name, ours in respelled(theirs, names).items()} | values
        found = [True] * len(names)
        for attribute in task.attributes:
            if any(names[column] not in column_of for column in attribute.columns):
                for column in attribute.columns:
                    found[column] = False
        for concept in compress(task.concepts, found):
            if (stored := manifest.concepts[column_of[concept.name]]).kind != concept.kind:
                raise UserError(
                    f"'{concept.name}' is {stored.kind} in {shards.location}, but {concept.kind} in the "
                    f"model. To take it as unknown, pass --rename '{stored.name}='."
                )
        columns = [column_of.get(name, -1) for name in names]
        labels = _labels(shards, task)
        return cls(
            None if columns == list(range(len(manifest.concepts))) else torch.tensor(columns),
            None
            if labels == list(range(len(labels)))
            else torch.tensor([*labels, UNLABELLED]),  # at index -1
            torch.tensor([name not in absent for name in names]) if absent else None,
            torch.tensor([name in negated for name in names]) if negated else None,
            None if all(found) else torch.tensor(found),
        )

    def unmatched(self, shards: ShardSet, task: Task) -> tuple[list[str], list[str]]:
        """The model's concepts that the shards lack, and the shards' that it lacks."""
        if self.found is None or self.columns is None:
            return [], []
        found, used = self.found.tolist(), set(self.columns[self.found].tolist())
        lacking = [attribute.name for attribute in task.attributes if not found[attribute.columns[0]]]
        theirs = shards.manifest.concepts
        return lacking, [concept.name for column, concept in enumerate(theirs) if column not in used]

    def __call__(self, batch: Batch) -> Batch:
        if self.found is not None:  # for column -1, since the shards may have no concept at all
            batch = batch._replace(concepts=pad(batch.concepts, (0, 1)), known=pad(batch.known, (0, 1)))
        if self.columns is not None:
            batch = batch._replace(
                concepts=batch.concepts[:, self.columns], known=batch.known[:, self.columns]
            )
        if self.found is not None:
            batch = batch._replace(concepts=batch.concepts * self.found, known=batch.known & self.found)
        if self.negated is not None:
            batch = batch._replace(
                concepts=batch.concepts.where(~(self.negated & batch.known), 1 - batch.concepts)
            )
        if self.present is not None:
            batch = batch._replace(concepts=batch.concepts * self.present)
        if self.labels is not None:
            batch = batch._replace(label=self.labels[batch.label])
        return batch


def _labels(shards: ShardSet, task: Task) -> list[int]:
    """The model's number for each of the shards' classes."""
    spelled = respelled(shards.manifest.classes, task.classes)
    for name in shards.manifest.classes:
        if name not in spelled:
            raise UserError(
                f"{shards.location} has the class '{name}', which the model lacks. If the model has it under "
                f"another name, pass --rename '{name}=NAME'. {suggestion(name, task.classes)}"
            )
    label_of = {name: label for label, name in enumerate(task.classes)}
    return [label_of[spelled[name]] for name in shards.manifest.classes]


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
    their_name = {ours: name for name, ours in respelled([*stored, *binary], task.categorical).items()}
    for attribute in task.attributes:
        name = attribute.name
        if not attribute.values or (match := their_name.get(name)) is None:
            continue
        theirs = stored.get(match) or {"0": binary[match], "1": binary[match]}
        spelled = respelled(theirs, attribute.values)
        if new := sorted(theirs.keys() - spelled.keys()):
            raise UserError(
                f"{shards.location} has the value '{new[0]}' of '{name}', which the model lacks. Pass "
                f"--rename '{match}::{new[0]}={name}::VALUE', or --rename '{match}=' to take it as unknown."
            )
        found = {spelled[value]: column for value, column in theirs.items()}
        column_of |= {
            f"{name}::{value}": found.get(value, min(theirs.values())) for value in attribute.values
        }
        absent |= {f"{name}::{value}" for value in attribute.values if value not in found}
        if match not in stored:
            negated.add(f"{name}::{spelled['0']}")
    return column_of, absent, negated


def respelled(theirs: Collection[str], ours: Collection[str]) -> dict[str, str]:
    """Our name for each of theirs that has one: the same, or the only one left that differs just in letter
    case, in how its words are joined, or in its word for yes or no."""
    same = set(theirs) & set(ours)
    left: list[dict[str, list[str]]] = [{}, {}]
    for by_meaning, names in zip(left, (theirs, ours), strict=True):
        for name in names:
            if name not in same:
                by_meaning.setdefault(TRUTHS.get(key := name_key(name), key), []).append(name)
    return {name: name for name in same} | {
        names[0]: left[1][meaning][0]
        for meaning, names in left[0].items()
        if len(names) == len(left[1].get(meaning, ())) == 1
    }
