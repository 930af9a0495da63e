"""Concepts as people see them. A categorical one has a stored column `name::value` for each value."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from conceptry.shards.format.source import Concept
from conceptry.shards.reader import Split


class Attribute(NamedTuple):
    """A concept as people name it: one column, or a categorical concept's column for each value."""

    name: str
    group: str
    kind: str  # a concept's, or `categorical`
    columns: list[int]
    values: list[str]  # of a categorical one, in the order of its columns


def value_groups(concepts: Sequence[Concept]) -> dict[str, Attribute]:
    """The groups that could be categorical: those whose members are all binary, and named `group::value`."""
    members = defaultdict(list)
    for column, concept in enumerate(concepts):
        members[concept.group].append(column)
    return {
        group: Attribute(
            group, group, "categorical", columns, [concepts[at].name[len(group) + 2 :] for at in columns]
        )
        for group, columns in members.items()
        if all(concepts[at].kind == "binary" and concepts[at].name.startswith(f"{group}::") for at in columns)
    }


def exclusive_groups(concepts: Sequence[Concept], splits: Iterable[Split]) -> tuple[str, ...]:
    """Those in which every sample has exactly one value, or is wholly unknown."""
    groups = {name: group.columns for name, group in value_groups(concepts).items() if len(group.columns) > 1}
    observed = set()
    for split in splits if groups else ():
        for name, columns in list(groups.items()):
            known = split.known[:, columns]
            whole = known.all(1)
            if (known.any(1) != whole).any() or (
                np.abs(split.concepts[:, columns].sum(1) - whole) > 1e-4
            ).any():
                del groups[name]
            elif whole.any():
                observed.add(name)
    return tuple(name for name in groups if name in observed)


def attributes(concepts: Sequence[Concept], categorical: Collection[str]) -> list[Attribute]:
    """Each of the `categorical` groups as one, at the place of its first column."""
    groups = value_groups(concepts) if categorical else {}
    chosen = {name: groups[name] for name in categorical}
    return [
        chosen.get(concept.group) or Attribute(concept.name, concept.group, concept.kind, [column], [])
        for column, concept in enumerate(concepts)
        if concept.group not in chosen or chosen[concept.group].columns[0] == column
    ]
