"""A split's results in parts: by class, by subgroup, and sample by sample."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from conceptry.shards.format.attributes import attributes, value_groups
from conceptry.shards.reader import Split
from conceptry.shards.tables.table import name_key
from conceptry.trainer.evaluation.results import ClassScores, Subgroup, Subgroups
from conceptry.trainer.metrics.intervals import class_sizes, intervals
from conceptry.trainer.metrics.statistics import Array, defined, ratio
from conceptry.trainer.metrics.table import CONDITIONS, METRICS, NO_ANSWER, PER_SUBGROUP, Predictions
from conceptry.trainer.parts.task import Task
from conceptry.utils.errors import UserError, suggestion
from conceptry.utils.outputs import Outputs
from conceptry.utils.spreadsheets import csv_text, distinct_names
from conceptry.utils.text import natural_order

MOST_SUBGROUPS, UNKNOWN = 200, "(unknown)"
MOST_UNBINNED = 12  # distinct numbers, such as sites or grades; more become quartiles
LEAST_RANKED, LEAST_OF_A_CLASS = 20, 5  # individuals in a subgroup that is ranked; for AUROC, of each class
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_RANGE = re.compile(r"under \S+|(?P<start>-?[\d.]+(e[-+]\d+)?) (to under \S+|and over)")
CELLS_AT_ONCE = 5_000_000


def class_scores(task: Task, predictions: Predictions) -> list[ClassScores]:
    predicted, true = predictions.answers("task_accuracy")
    count = len(task.classes)
    confusion: list[dict[str, int]] = [{} for _ in task.classes]
    for pair, samples in zip(*np.unique(true * count + predicted, return_counts=True), strict=True):
        confusion[pair // count][task.classes[pair % count]] = int(samples)
    table, times_predicted = [], np.bincount(predicted, minlength=count)
    for name, row, claims in zip(task.classes, confusion, times_predicted, strict=True):
        hits, total = row.get(name, 0), sum(row.values())
        figures = {"recall": (hits, total), "precision": (hits, claims), "f1": (2 * hits, total + claims)}
        measured = {key: defined(ratio(*parts)) for key, parts in figures.items()}
        table.append(ClassScores(name=name, samples=total, predicted_as=row, **measured))
    return table


def subgroup_values(split: Split, name: str) -> list[str]:
    """Each sample's cell in a kept column, its true value of a concept, or under `label` its class."""
    manifest = split.manifest
    concepts = {concept.name: concept for concept in attributes(manifest.concepts, ())}
    concepts |= value_groups(manifest.concepts)
    known = [*split.columns, *concepts, "label"]
    column = name if name in known else next((key for key in known if name_key(key) == name_key(name)), None)
    if column is None:
        raise UserError(
            f"--by {name}: the shards have no such column or concept. {suggestion(name, known)} "
            "`conceptry shard table --keep` and `conceptry relabel --keep` store a column."
        )
    if column in split.columns:
        cells = list(split.columns[column])
    elif column in concepts:
        columns, words = concepts[column].columns, concepts[column].values
        rows = zip(split.concepts[:, columns].tolist(), split.known[:, columns].tolist(), strict=True)
        cells = [_value_text(row, words) if all(given) else "" for row, given in rows]
    else:
        cells = [manifest.classes[label] for label in split.labels]
    if column not in ("group", "label"):
        cells = _binned(cells)
    if len(set(cells)) > MOST_SUBGROUPS:
        raise UserError(
            f"--by {name} has {len(set(cells)):,} values, past the limit of {MOST_SUBGROUPS}. Keep a column "
            "with fewer, or write every sample with --samples and group them yourself."
        )
    return [cell or UNKNOWN for cell in cells]


def _binned(cells: list[str]) -> list[str]:
    """Many numbers become their quartiles, whose ends show nobody's extreme. A word among them stays."""
    numbers = {cell: float(cell) for cell in set(cells) if _NUMBER.fullmatch(cell.strip())}
    if len(set(numbers.values())) <= MOST_UNBINNED or 2 * len(numbers) < len(set(cells)):
        return cells
    values = [numbers[cell] for cell in cells if cell in numbers]
    quartiles = np.quantile(values, [0.25, 0.5, 0.75], method="higher")
    edges = sorted({edge for quartile in quartiles if (edge := float(f"{quartile:.4g}")) > min(values)})
    edges = edges or sorted(set(values))[1:2]  # most samples have the lowest value
    names = [f"under {edges[0]:g}", *(f"{low:g} to under {high:g}" for low, high in pairwise(edges))]
    names.append(f"{edges[-1]:g} and over")
    return [names[bisect_right(edges, numbers[cell])] if cell in numbers else cell for cell in cells]


def _value_text(row: Sequence[float], words: Sequence[str]) -> str:
    return " + ".join(word for word, value in zip(words, row, strict=False) if value > 0.5) or f"{row[0]:g}"


def subgroups(predictions: Predictions, values: Sequence[str]) -> Subgroups:
    cells, groups = np.array(values, object), []
    parts = {value: np.flatnonzero(cells == value) for value in sorted(set(values), key=_listing_order)}
    mixed = any(len(np.unique(predictions.label[rows])) > 1 for rows in parts.values())
    ranked_by = "task_auroc" if mixed and len(predictions.log_probabilities) == 2 else "balanced_accuracy"
    for value, rows in parts.items():
        part = predictions.take(rows)
        figures = {name: defined(METRICS[name].compute(part)) for name in PER_SUBGROUP}
        people = len(rows) if part.group is None else len(np.unique(part.group))
        ranked = value != UNKNOWN and people >= LEAST_RANKED and figures[ranked_by] is not None
        if ranked_by == "task_auroc":
            ranked = ranked and bool(class_sizes(part.label, part.group).min() >= LEAST_OF_A_CLASS)
        bounds = intervals(part, figures if ranked else {"task_accuracy": figures["task_accuracy"]})
        groups.append(
            Subgroup(
                value=value,
                samples=len(rows),
                individuals=None if part.group is None else people,
                ranked=ranked,
                interval=bounds["task_accuracy"],
                intervals=bounds,
                roc=part.roc(),
                **figures,
            )
        )
    scores = {group.value: group[ranked_by] or 0 for group in groups if group.ranked}
    worst = min(scores, key=scores.__getitem__) if len(scores) > 1 else None
    return Subgroups(groups=groups, ranked_by=ranked_by, worst=worst)


def _listing_order(value: str) -> tuple[int, Any]:
    """A range of numbers stands at its lower end."""
    if found := _RANGE.fullmatch(value):
        return 0, float(found["start"]) if found["start"] else -math.inf
    return 1, natural_order(value)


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
            rows = slice(start, start + step)
            headings, columns = zip(*_sample_columns(split, task, predictions, rows), strict=True)
            if start == 0:
                file.write(csv_text([distinct_names(headings)]))
            file.write(csv_text(zip(*columns, strict=True)))


def _sample_columns(
    split: Split, task: Task, predictions: Predictions, rows: slice
) -> Iterator[tuple[str, Sequence[object]]]:
    part, ids = predictions.take(rows), range(len(split))[rows]

    def named(labels: Array) -> list[str]:
        return ["" if label == NO_ANSWER else task.classes[label] for label in labels.tolist()]

    predicted, probabilities = part.predicted["task_accuracy"], np.exp(part.log_probabilities)
    yield "image", [split.names[index] for index in ids]
    yield "label", named(part.label)
    yield "predicted", named(predicted)
    yield "right", (predicted == part.label).astype(int).tolist()
    yield "confidence", _brief(probabilities[predicted, np.arange(len(predicted))])
    yield from ((name, [cells[index] for index in ids]) for name, cells in split.columns.items())
    for condition in CONDITIONS[1:]:
        if condition in part.predicted:
            yield f"predicted with {condition}", named(part.predicted[condition])
    for name, row in zip(task.classes, probabilities, strict=True):
        yield f"probability of {name}", _brief(row)
    for concept, column in zip(task.attributes, part.concepts(), strict=True):
        yield concept.name, _concept_cells(column.values, concept.values)
        true = zip(_concept_cells(column.truth, concept.values), column.known, strict=True)
        yield f"true {concept.name}", [cell if known else "" for cell, known in true]


def _concept_cells(values: Array, words: Sequence[str]) -> Sequence[object]:
    """A categorical concept's likeliest word, or any other's number."""
    return [words[place] for place in values.argmax(1)] if words else _brief(values)


def _brief(values: Array) -> list[object]:
    return [float(f"{value:.6g}") for value in values.tolist()]
