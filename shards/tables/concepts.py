"""Decides what kind of concept each column holds, and asks where the values leave that open."""

import logging
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.source import Concept
from conceptry.shards.tables import categories
from conceptry.shards.tables.identities import divides_like_people, is_named_as_identifier
from conceptry.shards.tables.numbers import read_numbers, row_faults
from conceptry.shards.tables.options import Meaning, TableOptions
from conceptry.shards.tables.spelling import case_variants, is_ordinary_word, missing_words
from conceptry.shards.tables.table import Table
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)
Kind = Literal["binary", "graded", "continuous"]

VALUE_OF: dict[Meaning, float] = {"absent": 0.0, "present": 1.0, "unknown": np.nan}
_MOST_GRADES = 11


class ConceptColumns(NamedTuple):
    """The concepts of a table, their values in each row, and what is wrong with a row."""

    concepts: list[Concept]
    values: NDArray[np.float32]  # (rows, concepts); NaN is unknown
    faults: dict[int, str]  # by row


class _Column(NamedTuple):
    table: Table
    position: int
    values: NDArray[np.float32]
    blank: NDArray[np.bool_]
    unreadable: NDArray[np.bool_]

    @property
    def name(self) -> str:
        return self.table.columns[self.position]

    @property
    def argument(self) -> str:
        return shlex.quote(self.table.sources.get(self.name, self.name))

    @property
    def where(self) -> str:
        return f"{self.table.path}: column '{self.name}'"

    def cite(self, where: NDArray[np.bool_]) -> str:
        row = self.table.rows[int(where.argmax())]
        cell = row.cells[self.position]
        return f"{row.origin}: column '{self.name}' " + (f"has '{cell[:60]}'" if cell else "is empty")


def read_concepts(table: Table, positions: Sequence[int], options: TableOptions) -> ConceptColumns:
    """Raises one error with every column's open question. A column `colour::red` is in the group `colour`."""
    declared: dict[int, Kind] = {table.require(name): "graded" for name in options.graded}
    declared |= {table.require(name): "continuous" for name in options.continuous}
    categorical = {table.require(name) for name in options.categorical}
    for item, source in table.sources.items():  # what is said of a list holds for its items
        at, whole = table.require(item), table.require(source)
        declared |= {at: declared[whole]} if whole in declared else {}
        categorical |= {at} if whole in categorical else set()
    values, blank, unreadable = read_numbers(table, positions, options.decimal)
    blank &= np.array([[not row.fault] for row in table.rows])
    labels = None if (label := table.find("label")) is None else table.cells(label)
    concepts, blocks, questions = [], [], []
    for index, position in enumerate(positions):
        column = _Column(table, position, values[:, index], blank[:, index], unreadable[:, index])
        name, cells = column.name, table.cells(position)
        counts = categories.word_counts(cells)
        try:
            if position not in declared and position not in categorical:
                _refuse_identifiers(column, counts, divides_like_people(counts, cells, labels))
            is_words = position in categorical or (
                position not in declared
                and (categories.is_categorical(counts) or _has_a_second_word(column, counts, options))
            )
            if is_words:
                words, block = _as_categorical(column, options)
                concepts += [Concept(name=f"{name}::{word}", group=name) for word in words]
                blocks.append(block)
                continue
            _mention_letters(column, counts)
            kind = _settle(column, declared.get(position), options)
            concepts.append(Concept(name=name, group=name.partition("::")[0] or name, kind=kind))
            blocks.append(values[:, index : index + 1])
        except UserError as question:
            questions.append(str(question))
    if questions:
        more = [f"... and {len(questions) - 8} more columns."] if len(questions) > 8 else []
        raise UserError("\n".join(questions[:8] + more))
    if not concepts:
        raise UserError(f"{table.path} has no concepts: all its lists are empty.")
    if repeated := [
        name for name, count in Counter(concept.name for concept in concepts).items() if count > 1
    ]:
        raise UserError(f"{table.path}: two columns give the concept '{repeated[0]}'. Drop or rename one.")
    faults = row_faults(table, positions, unreadable, "a number, yes or no")
    return ConceptColumns(concepts, np.hstack([values[:, :0], *blocks]), faults)


def _refuse_identifiers(column: _Column, counts: Counter[str], like_people: bool) -> None:
    """Rows of one lesion or patient in two splits would flatter every score."""
    repeats = 1 < len(counts) < counts.total()
    is_text = column.unreadable.sum() > counts.total() / 2
    many_words = is_text and repeats and len(counts) > 3 and not categories.is_categorical(counts)
    if not (like_people or many_words or is_named_as_identifier(column.name, counts)):
        return
    name = column.argument
    group = f"--rename {name}=group" + " --drop group" * (column.table.find("group") is not None)
    concept = (
        f"--categorical {name}"
        if is_text
        else f"--continuous {name}, --graded {name} or --categorical {name}"
    )
    raise UserError(
        f"{column.cite(~column.blank)}, which looks like an identifier: {len(counts):,} values in "
        f"{counts.total():,} rows. "
        + f"If rows that share a value must stay in one split, as a person's must, pass {group}. " * repeats
        + f"--keep {name} stores it, --drop {name} leaves it out, and {concept} makes it a concept."
    )


def _has_a_second_word(column: _Column, counts: Counter[str], options: TableOptions) -> bool:
    """Beside one word alone, as in K and Na or present and missing, a sign for a gap may be the other."""
    if len(counts) != 1 or not next(iter(counts)).isalpha():
        return False
    cells = set(column.table.cells(column.position)) - {"None"}
    missing_words(cells, options, column.where, categories.UNKNOWN)
    return not cells.isdisjoint(options.not_missing)


def _as_categorical(column: _Column, options: TableOptions) -> tuple[list[str], NDArray[np.float32]]:
    cells = column.table.cells(column.position)
    missing = missing_words(cells, options, column.where, categories.UNKNOWN)
    cells = ["?" if cell in missing else cell for cell in cells]
    if not 0 < (count := len(categories.word_counts(cells, options.not_missing))) <= categories.MOST_VALUES:
        raise UserError(
            f"{column.where} has {count:,} values, and a categorical concept has from 1 to the limit of "
            f"{categories.MOST_VALUES:,}. Pass --drop {column.argument}."
        )
    for spellings in case_variants(set(cells)) if options.letter_case != "ignore" else ():
        # F and f are a sex, and not an allele.
        if not is_ordinary_word(spellings) and {cell.lower() for cell in cells} - {"", "?"} != {"f", "m"}:
            raise UserError(
                f"{column.where} has {' and '.join(spellings)}, which may be different values, as genotypes "
                "are, but a concept's values are stored in lower case. Give them names that differ in more "
                "than that, or pass --letter-case ignore for one value."
            )
    if options.blank == "absent":
        cells = [
            cell or "absent" * (not row.fault) for cell, row in zip(cells, column.table.rows, strict=True)
        ]
    words, block = categories.one_hot(cells, categories.word_counts(cells, options.not_missing))
    if lone := [word for word, count in zip(words, np.nansum(block, 0), strict=True) if count == 1]:
        log.warning(
            "Values of '%s' that occur once, perhaps misspelt: %s.", column.name, ", ".join(lone[:10])
        )
    column.unreadable[:] = False
    return words, block


def _mention_letters(column: _Column, counts: Counter[str]) -> None:
    """An x is a tick to some and a gap to others, and an F alone may be a sex."""
    if "x" in counts and (column.values == 1).sum() > counts["x"]:
        raise UserError(
            f"{column.cite(np.char.lower(column.table.cells(column.position)) == 'x')} beside another way to "
            "say yes, so it could mean yes, no or unknown. Replace it, or pass --categorical "
            f"{column.argument}."
        )
    if "x" in counts or counts.keys() == {"f"}:
        reading = "'x' as yes" if "x" in counts else "'F' as false"
        log.warning(
            "Reading %s in '%s'. --categorical %s keeps it a word.", reading, column.name, column.argument
        )


def _settle(column: _Column, declared: Kind | None, options: TableOptions) -> Kind:
    """Applies the options to the column's values, in place, and returns their kind."""
    values = column.values
    known = ~np.isnan(values)
    if column.unreadable.sum() > known.sum():
        raise UserError(
            f"{column.cite(column.unreadable)}, not a number, yes or no. Every column but image, label, "
            f"split, group and fold is a concept. Pass --drop {column.argument}, --keep {column.argument} or "
            f"--categorical {column.argument}, or --rename it to one of those."
        )
    if declared == "continuous" or (declared is None and _is_measurement(values[known])):
        return "continuous"
    minus_one = values == -1
    if minus_one.any() and not (values[~minus_one] < 0).any():
        if options.minus_one is None:
            raise UserError(
                f"{column.cite(minus_one)}, which could mean absent or uncertain. Pass --minus-one absent, "
                f"unknown or present, or --continuous {column.argument} if it is a number."
            )
        values[minus_one] = VALUE_OF[options.minus_one]
    if options.blank is None and column.blank.any() and _blank_could_mean_absent(column):
        raise UserError(
            f"{column.cite(column.blank)} and never says no, so that could mean absent or unknown. "
            f"Pass --blank absent or --blank unknown, or --drop {column.argument}."
        )
    values[column.blank] = VALUE_OF[options.blank or "unknown"]
    outside = (values < 0) | (values > 1)
    if declared or not outside.any():
        return declared or "binary"
    if _is_scale(values[~np.isnan(values)]):
        return "graded"
    raise UserError(
        f"{column.cite(outside)}, which is not between 0 and 1. Correct it, or pass "
        f"--graded {column.argument}, --continuous {column.argument} or --drop {column.argument}."
    )


def _blank_could_mean_absent(column: _Column) -> bool:
    """In a column of ticks, or of grades with a dash or 'none' where others write 0."""
    known = column.values[~np.isnan(column.values)]
    marked = any(column.table.rows[row].cells[column.position] for row in np.flatnonzero(column.blank))
    return bool((known == 1).all() or (marked and (known != 0).all()))


def _is_measurement(known: NDArray[np.float32]) -> bool:
    """Fractions, with too many values outside 0 to 1 for those to be slips."""
    outside = known[(known < 0) | (known > 1)]
    return bool((outside % 1).any()) and len(np.unique(outside)) >= max(3, len(np.unique(known)) / 10)


def _is_scale(known: NDArray[np.float32]) -> bool:
    """Three or more steps up from 0 or 1. Not row numbers, a 1/2 code, a 9 for 'missing' or a stray 2."""
    levels = np.unique(known)
    steps = levels[0] in (0, 1) and bool((np.diff(levels) == 1).all())
    return steps and 3 <= len(levels) <= min(_MOST_GRADES, len(known) - 1) and (known > 1).sum() > 1
