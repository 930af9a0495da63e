"""A split's results in parts: by class, by subgroup, and sample by sample."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conceptry.shards.format.attributes import attributes, value_groups
from conceptry.shards.reader import Split
from conceptry.shards.tables.table import name_key
from conceptry.trainer.evaluation.results import ClassScores, Subgroup, Subgroups
from conceptry.trainer.metrics.concepts import ConceptColumn
from conceptry.trainer.metrics.statistics import Array, defined, ratio, wilson_interval
from conceptry.trainer.metrics.table import CONDITIONS, METRICS, NO_ANSWER, PER_SUBGROUP, Predictions
from conceptry.trainer.parts.task import Task
from conceptry.utils.errors import UserError, suggestion
from conceptry.utils.files import csv_text, distinct_names
from conceptry.utils.outputs import Outputs
from conceptry.utils.splits import natural_order

MOST_SUBGROUPS, UNKNOWN = 200, "(unknown)"
CELLS_AT_ONCE = 5_000_000


class Membership(NamedTuple):
    """For each sample of a split."""

    values: list[str]  # its subgroup
    individuals: list[str] | None  # its `group` in the shards, such as its patient


def class_scores(task: Task, predictions: Predictions) -> list[ClassScores]:
    (said, true), count = predictions.answers("task_accuracy"), len(task.classes)
    confusion: list[dict[str, int]] = [{} for _ in task.classes]
    for pair, samples in zip(*np.unique(true * count + said, return_counts=True), strict=True):
        confusion[pair // count][task.classes[pair % count]] = int(samples)
    table = []
    for name, row, claims in zip(task.classes, confusion, np.bincount(said, minlength=count), strict=True):
        hits, total = row.get(name, 0), sum(row.values())
        figures = {"recall": (hits, total), "precision": (hits, claims), "f1": (2 * hits, total + claims)}
        measured = {key: defined(ratio(*parts)) for key, parts in figures.items()}
        table.append(ClassScores(name=name, samples=total, predicted_as=row, **measured))
    return table


def subgroup_values(split: Split, name: str) -> Membership:
    """Each sample's cell in a kept column, its true value of a concept, or under `label` its class."""
    manifest = split.manifest
    concepts = {concept.name: concept for concept in attributes(manifest.concepts, ())}
    concepts |= value_groups(manifest.concepts)
    known = [*split.columns, *concepts, "label"]
    found = name if name in known else next((key for key in known if name_key(key) == name_key(name)), None)
    if found is None:
        raise UserError(
            f"--by {name}: the shards have no such column or concept. {suggestion(name, known)} "
            "`conceptry shard table --keep` and `conceptry relabel --keep` store a column."
        )
    if found in split.columns:
        cells = list(split.columns[found])
    elif found in concepts:
        columns, words = concepts[found].columns, concepts[found].values
        rows = zip(split.concepts[:, columns].tolist(), split.known[:, columns].tolist(), strict=True)
        cells = [_value_text(row, words) if all(given) else "" for row, given in rows]
    else:
        cells = [manifest.classes[label] for label in split.labels]
    if len(set(cells)) > MOST_SUBGROUPS:
        raise UserError(
            f"--by {name} has {len(set(cells)):,} values, past the limit of {MOST_SUBGROUPS}. Keep a column "
            "of ranges, or write every sample with --samples and group them yourself."
        )
    individuals = list(split.columns["group"]) if "group" in split.columns else None
    return Membership([cell or UNKNOWN for cell in cells], individuals)


def _value_text(row: Sequence[float], words: Sequence[str]) -> str:
    return " + ".join(word for word, on in zip(words, row, strict=False) if on > 0.5) or f"{row[0]:g}"


def subgroups(predictions: Predictions, membership: Membership) -> Subgroups:
    values, individuals = membership
    cells, groups = np.array(values, object), []
    for value in sorted(set(values), key=natural_order):
        part = _of_rows(predictions, rows := np.flatnonzero(cells == value))
        people = None if individuals is None else len({individuals[row] or row for row in rows})
        figures = {name: defined(METRICS[name].compute(part)) for name in PER_SUBGROUP}
        interval = wilson_interval(int(np.equal(*part.answers("task_accuracy")).sum()), len(part.label))
        groups.append(
            Subgroup(value=value, samples=len(rows), individuals=people, interval=interval, **figures)
        )
    named = [group for group in groups if group.value != UNKNOWN] or groups
    return Subgroups(groups=groups, worst=min(named, key=lambda group: group["task_accuracy"] or 0).value)


def _of_rows(predictions: Predictions, rows: Array | slice) -> Predictions:
    def concepts() -> Iterator[ConceptColumn]:
        for one in predictions.concepts():
            parts = {name: getattr(one, name)[rows] for name in ("values", "ranking", "truth", "known")}
            yield replace(one, **parts)

    predicted = {name: labels[rows] for name, labels in predictions.predicted.items()}
    return Predictions(predictions.label[rows], predictions.log_probabilities[:, rows], predicted, concepts)


def check_samples(path: Path, overwrite: bool = False) -> Outputs:
    """Refuses, before the work, a file that `write_samples` may not replace."""
    return Outputs(path.parent, [path.name], overwrite=overwrite)


def write_samples(
    path: Path, split: Split, task: Task, predictions: Predictions, *, overwrite: bool = False
) -> None:
    outputs = check_samples(path, overwrite)
    step = max(1, CELLS_AT_ONCE // (2 * len(task.concepts) + len(task.classes)))
    with outputs.writing(), outputs.staged(path.name).open("w", encoding="utf-8", newline="") as file:
        for start in range(0, len(split), step):
            headings, columns = zip(
                *_sample_columns(split, task, predictions, slice(start, start + step)), strict=True
            )
            file.write(
                csv_text([distinct_names(headings)] * (start == 0)) + csv_text(zip(*columns, strict=True))
            )


def _sample_columns(
    split: Split, task: Task, predictions: Predictions, rows: slice
) -> Iterator[tuple[str, Sequence[object]]]:
    part, ids = _of_rows(predictions, rows), range(len(split))[rows]

    def named(labels: Array) -> list[str]:
        return ["" if label == NO_ANSWER else task.classes[label] for label in labels.tolist()]

    own, probabilities = part.predicted["task_accuracy"], np.exp(part.log_probabilities)
    yield "image", [split.names[at] for at in ids]
    yield "label", named(part.label)
    yield "predicted", named(own)
    yield "right", (own == part.label).astype(int).tolist()
    yield "confidence", _brief(probabilities.max(0))
    yield from ((name, [cells[at] for at in ids]) for name, cells in split.columns.items())
    for condition in (name for name in CONDITIONS[1:] if name in part.predicted):
        yield f"predicted with {condition}", named(part.predicted[condition])
    yield from (
        (f"probability of {name}", _brief(row)) for name, row in zip(task.classes, probabilities, strict=True)
    )
    for concept, column in zip(task.attributes, part.concepts(), strict=True):
        said, true = (
            [concept.values[at] for at in one.argmax(1)] if concept.values else _brief(one)
            for one in (column.values, column.truth)
        )
        yield concept.name, said
        yield (
            f"true {concept.name}",
            [one if given else "" for one, given in zip(true, column.known, strict=True)],
        )


def _brief(values: Array) -> list[object]:
    return [float(f"{value:.6g}") for value in values.tolist()]
