"""Reads `corrections.csv`: a row `image,concept,value` for each cell that a person set. Needs no torch."""

import filecmp
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from conceptry.shards.format.attributes import Attribute, value_groups
from conceptry.shards.format.source import UNLABELLED, Concept
from conceptry.shards.tables.numbers import MISSING, readings
from conceptry.shards.tables.options import DecimalMark
from conceptry.shards.tables.sample_names import SampleNames, endings, unguarded
from conceptry.shards.tables.table import Table, name_key, read_table
from conceptry.utils.errors import UserError, suggestion

log = logging.getLogger(__name__)
COLUMNS = ("image", "concept", "value")
LABEL = "label"  # the concept that stands for the class
_UNKNOWN = ("unknown", "?")
_PROBLEMS_SHOWN = 20


class Correction(NamedTuple):
    """One row."""

    origin: str
    image: str  # as it is written
    values: dict[int, float]  # by column, in the data's units; NaN is unknown
    label: int | None = None  # UNLABELLED if it is unknown


@dataclass
class Corrected:
    """All that was set for one image. `origin` is its first row."""

    origin: str
    values: dict[int, float] = field(default_factory=dict)
    label: int | None = None


@dataclass(frozen=True)
class Corrections:
    """The rows that set something, and what is wrong with those that cannot be read."""

    rows: list[Correction]
    problems: list[str]

    def by_cell(self) -> dict[str, list[Correction]]:
        """The rows of each spelling of an image's name."""
        rows = defaultdict(list)
        for row in self.rows:
            rows[row.image].append(row)
        return dict(rows)

    def of(self, names: Iterable[str]) -> tuple[dict[int, Corrected], dict[str, Corrected]]:
        """Those of the named images, by position; and those of any other image, by its name in the file."""
        names = list(names)
        index, problems = SampleNames(names), list[str]()
        found: dict[int, list[Correction]] = defaultdict(list)
        others = {}
        for cell, rows in self.by_cell().items():
            if not (matches := index.matches(cell)):
                others[unguarded(cell)] = merged(rows, problems)
            elif len(matches) > 1 and not index.exactly(cell):
                problems.append(f"{rows[0].origin}: '{cell}' fits {len(matches)} images; add its folder")
            elif index.only_by_ending(cell) and not _is_file_of(cell, name := names[matches[0]]):
                problems.append(
                    f"{rows[0].origin}: '{cell}' ends as '{name}' does, but may be another image; write "
                    f"'{name}' if it is that one, and otherwise remove its rows"
                )
            for position in matches:
                found[position] += rows
        by_position = {position: merged(rows, problems) for position, rows in found.items()}
        refuse(problems)
        return by_position, others


def _is_file_of(cell: str, name: str) -> bool:
    """By the contents if both are at hand. Otherwise every folder in `cell` must be one of the image's."""
    written = unguarded(cell).replace("\\", "/")
    if os.path.isfile(written) and os.path.isfile(name):  # noqa: PTH113 (Path's may raise)
        return filecmp.cmp(written, name, shallow=False)
    return endings(written)[0] in endings(str(Path(name).absolute()))


def read_corrections(
    path: Path, concepts: Sequence[Concept], classes: Sequence[str], encoding: str | None = None
) -> Corrections:
    """One error lists all the rows that cannot be read."""
    corrections = corrections_in([read_table(path, COLUMNS, encoding=encoding)], concepts, classes)
    refuse(corrections.problems)
    return corrections


def holds_corrections(table: Table) -> bool:
    return {"concept", "value"} <= table.positions.keys()


def corrections_in(
    tables: Sequence[Table],
    concepts: Sequence[Concept],
    classes: Sequence[str],
    decimal: DecimalMark | None = None,
) -> Corrections:
    """Further columns, such as a reader's notes, are passed over."""
    reader, rows, problems, empty = _RowReader(concepts, classes), [], [], 0
    for table in tables:
        positions = [table.require(name, f"Corrections have {', '.join(COLUMNS)}.") for name in COLUMNS]
        for origin, cells, fault in table.rows:
            image, concept, value = (cells[position] for position in positions)
            # Only a program that writes decimal commas puts a comma there, or avoids it between cells.
            mark = decimal or ("point" if table.delimiter == "," and "," not in value else None)
            try:
                if fault or not image:
                    raise UserError(fault or "the image is empty")
                if setting := reader.read(concept, value, mark):
                    rows.append(Correction(origin, image, *setting))
                else:
                    empty += 1
            except UserError as error:
                problems.append(f"{origin}: {error}")
    if empty:
        log.warning("%d row(s) have no value, and change nothing. The value `unknown` erases a cell.", empty)
    return Corrections(rows, problems)


def merged(rows: Sequence[Correction], problems: list[str]) -> Corrected:
    """Of one image. Where its rows disagree nothing says which is right, so that cell is not set."""
    first: dict[int | None, tuple[float, str]] = {}  # by column; None is the label
    disputed: set[int | None] = set()
    for row in rows:
        cells = dict[int | None, float](row.values.items() if row.label is None else [(None, row.label)])
        clashes = [
            column
            for column, value in cells.items()
            if not np.array_equal(first.setdefault(column, (value, row.origin))[0], value, equal_nan=True)
        ]
        if clashes:
            problems.append(f"{row.origin}: {first[clashes[0]][1]} gives this cell another value")
            disputed |= cells.keys()
    agreed = {column: value for column, (value, _) in first.items() if column not in disputed}
    values = {column: value for column, value in agreed.items() if column is not None}
    return Corrected(rows[0].origin, values, int(agreed[None]) if None in agreed else None)


def other_folder(rows: Sequence[Correction]) -> str | None:
    """The problem, if rows that fit one name lie in different folders, as `a/1.png` and `b/1.png` do."""
    paths = {unguarded(row.image): row for row in rows if re.search(r"[/\\]", row.image)}
    longest = max(paths, key=lambda path: len(endings(path)), default="")
    for path, row in paths.items():
        if endings(path)[0] not in endings(longest):
            return f"{row.origin}: '{path}' and '{longest}' fit the same image; write its name alike"
    return None


def refuse(problems: Sequence[str]) -> None:
    if problems:
        heading = f"Mend these {len(problems):,} row(s) of the corrections:"
        raise UserError("\n  ".join([heading, *problems[:_PROBLEMS_SHOWN]]))


class _Words:
    """Finds a name in a list, in any spelling that a spreadsheet or a person gives it."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._places: dict[Hashable, list[int]] = defaultdict(list)
        for at, name in enumerate(self.names):
            for key in self._keys(name):
                self._places[key].append(at)

    @staticmethod
    def _keys(text: str) -> list[Hashable]:
        """From the most exact."""
        keys: list[Hashable] = [("text", text), ("word", name_key(re.sub(r"^-(?=\d)", "−", text)))]
        if not (len(text) == 1 and text.isalpha()):  # the classes F and N are not both false
            keys += [("number", number) for number in readings(text).values() if not math.isnan(number)][:1]
        return keys

    def find(self, cell: str) -> int | None:
        for key in ("text", cell), *self._keys(unguarded(cell)):
            if len(places := self._places.get(key, [])) > 1:
                raise UserError(f"'{cell}' could be '{self.names[places[0]]}' or '{self.names[places[1]]}'")
            if places:
                return places[0]
        return None


class _RowReader:
    def __init__(self, concepts: Sequence[Concept], classes: Sequence[str]) -> None:
        self._concepts, self._classes = concepts, _Words(classes)
        names = dict.fromkeys(concept.name for concept in concepts)
        self._groups = [group for name, group in value_groups(concepts).items() if name not in names]
        self._names = _Words([*names, *(group.name for group in self._groups)])

    def read(
        self, name: str, cell: str, mark: DecimalMark | None
    ) -> tuple[dict[int, float], int | None] | None:
        """The values and the label that a row sets. None if its value is empty."""
        if name_key(unguarded(name)) == LABEL:
            label = _chosen(self._classes, cell, "class")
            return None if label is None else ({}, label)
        if (place := self._names.find(name)) is None:
            hint = suggestion(name, [LABEL, *self._names.names]).removesuffix(".")
            raise UserError(f"there is no concept '{name}'. {hint}")
        if place >= len(self._concepts):
            values = _one_hot(self._groups[place - len(self._concepts)], cell)
        else:
            number = _number(self._concepts[place], unguarded(cell), mark)
            values = {} if number is None else {place: number}
        return (values, None) if values else None


def _is_empty(cell: str) -> bool:
    """R and pandas write NA or NaN for an empty cell."""
    return not cell or (cell.casefold() in MISSING and cell not in _UNKNOWN)


def _chosen(words: _Words, cell: str, noun: str) -> int | None:
    if (place := words.find(cell)) is not None:
        return place
    if cell.casefold() in _UNKNOWN:
        return UNLABELLED
    if _is_empty(cell):
        return None
    raise UserError(f"'{cell}' is no {noun}. {suggestion(cell, words.names).removesuffix('.')}")


def _one_hot(concept: Attribute, cell: str) -> dict[int, float]:
    if (chosen := _chosen(_Words(concept.values), cell, f"value of '{concept.name}'")) is None:
        return {}
    if chosen == UNLABELLED:
        return dict.fromkeys(concept.columns, math.nan)
    return {column: float(at == chosen) for at, column in enumerate(concept.columns)}


def _number(concept: Concept, cell: str, mark: DecimalMark | None) -> float | None:
    if _is_empty(cell):
        return None
    if cell.casefold() in _UNKNOWN:
        return math.nan
    fitting = {decimal: number for decimal, number in readings(cell).items() if _fits(concept, number)}
    if not fitting:
        grades = concept.levels and f"one of the grades {', '.join(f'{level:g}' for level in concept.levels)}"
        expected = "0, 1 or a probability" if concept.kind == "binary" else grades or "a number"
        raise UserError(f"'{concept.name}' takes {expected}, not '{cell}'")
    if mark and mark in fitting:
        return fitting[mark]
    if len(set(fitting.values())) > 1:
        whole, fraction = sorted(fitting.values(), key=abs, reverse=True)
        raise UserError(f"'{cell}' could be {fraction:g} or {whole:g}; write {fraction:.4f} or {whole:g}")
    return next(iter(fitting.values()))


def _fits(concept: Concept, number: float) -> bool:
    if concept.kind == "binary":
        return 0 <= number <= 1
    return number in concept.levels if concept.levels else math.isfinite(number)
