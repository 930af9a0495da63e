"""A table, and its CSV, LaTeX and Markdown forms. In each of them a user's text stays text."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from conceptry.trainer.report import latex
from conceptry.utils.spreadsheets import csv_text

COUNT = ",.0f"
MOST_COLUMNS = 13  # side by side on the page


@dataclass(frozen=True)
class Number:
    """A figure in a table. `style` is its format specification."""

    value: float
    deviation: float | None = None  # over runs
    style: str = ".3f"
    interval: tuple[float, float] | None = None
    runs: tuple[int, int] | None = None  # how many of its row's runs have it, where not all do
    samples: float | None = None  # behind it, where those are not its row's

    def lines(self) -> list[str]:
        """The value, and then all that qualifies it. A count that never varies has no deviation."""
        lines = [self._formatted(self.value)]
        if self.deviation is not None and (self.deviation or self.style != COUNT):
            lines.append(f"± {self._formatted(self.deviation).removeprefix('+')}")
        if self.interval:
            lines.append("({} to {})".format(*map(self._formatted, self.interval)))
        if self.samples is not None:
            lines.append(f"(n = {self.samples:{COUNT}})")
        if self.runs:
            lines.append("({} of {} runs)".format(*self.runs))
        return lines

    def fields(self) -> dict[str, float | None]:
        """By what its column in a CSV file adds to the heading."""
        low, high = self.interval or (None, None)
        counts = {" (samples)": self.samples, " (runs)": self.runs[0] if self.runs else None}
        return {"": self.value, " (sd)": self.deviation, ", from": low, ", to": high} | counts

    def _formatted(self, value: float) -> str:
        return format(value, re.sub(r"^\+?", r"\g<0>z", self.style))


def count(value: int) -> Number:
    return Number(value, style=COUNT)


@dataclass(frozen=True)
class Badge:
    """Words that stand out on the page. `tone` is a class of report.css."""

    text: str
    tone: str


Cell = str | Number | Badge | None


class Part(NamedTuple):
    """Columns that the page shows side by side."""

    topic: str
    columns: list[int]


@dataclass(frozen=True)
class Table:
    """Rows of cells under headings. A cell of None is empty."""

    name: str  # of its files
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    keys: int = 1  # so many first columns say what a row is, and each part of a wide table repeats them
    references: int = 0  # so many last rows are there to compare with, and are not sorted
    # The headings under each topic, which has its own parts. The first topic also takes all that none lists.
    topics: Mapping[str, Sequence[str]] = field(default_factory=dict)
    terms: Mapping[str, str] = field(default_factory=dict)  # the meanings of headings that only it has

    @classmethod
    def of(cls, name: str, rows: Sequence[Mapping[str, Cell]], **layout: Any) -> "Table":
        """From rows keyed by heading. A column with no value is left out."""
        headings = dict.fromkeys(heading for row in rows for heading in row)
        kept = [heading for heading in headings if any(row.get(heading) is not None for row in rows)]
        return cls(name, kept, [[row.get(heading) for heading in kept] for row in rows], **layout)

    def numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Number) for row in self.rows)

    def parts(self) -> list[Part]:
        parts = []
        for topic, columns in self._by_topic().items():
            pieces = math.ceil(len(columns) / (MOST_COLUMNS - self.keys))
            size = math.ceil(len(columns) / pieces)
            for start in range(0, len(columns), size):
                parts.append(
                    Part("" if start else topic, [*range(self.keys), *columns[start : start + size]])
                )
        return parts or [Part("", list(range(self.keys)))]

    def rows_of(self, part: Part, *, references: bool) -> list[Sequence[Cell]]:
        """A reference is shown only in the parts where it has a figure."""
        first_reference = len(self.rows) - self.references
        if not references:
            return list(self.rows[:first_reference])
        figures = part.columns[self.keys :]
        return [row for row in self.rows[first_reference:] if any(row[column] for column in figures)]

    def forms(self) -> dict[str, str]:
        """By file suffix."""
        return {"csv": self._csv(), "tex": self._latex(), "md": self._markdown()}

    def _by_topic(self) -> dict[str, list[int]]:
        figures = {heading: column for column, heading in enumerate(self.headings) if column >= self.keys}
        topics = {topic: set(headings) for topic, headings in self.topics.items()} or {"": set()}
        next(iter(topics.values())).update(set(figures).difference(*topics.values()))
        columns = {
            topic: [column for heading, column in figures.items() if heading in headings]
            for topic, headings in topics.items()
        }
        return {topic: listed for topic, listed in columns.items() if listed}

    def _csv(self) -> str:
        """At full precision, with all that qualifies a figure in columns of its own."""
        columns: list[list[str | float | None]] = []
        for index, heading in enumerate(self.headings):
            cells = [_fields(row[index]) for row in self.rows]
            for suffix in dict.fromkeys(suffix for cell in cells for suffix in cell):
                if any(cell.get(suffix) is not None for cell in cells):
                    columns.append([heading + suffix, *(cell.get(suffix) for cell in cells)])
        return csv_text(map(_whole_as_int, row) for row in zip(*columns, strict=True))

    def _latex(self) -> str:
        columns = [
            latex.Column(one_line(heading), [_lines(row[index]) for row in self.rows], self.numeric(index))
            for index, heading in enumerate(self.headings)
        ]
        topics = [[columns[index] for index in indices] for indices in self._by_topic().values()]
        return latex.tabulars(columns[: self.keys], topics, self.references)

    def _markdown(self) -> str:
        head, *body = (
            [re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(_lines(cell))) for cell in row]
            for row in (self.headings, *self.rows)
        )
        rule = ["---:" if self.numeric(column) else "---" for column in range(len(head))]
        return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, rule, *body))


def one_line(text: str) -> str:
    """With a space for each control character."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def _lines(cell: Cell) -> list[str]:
    if isinstance(cell, Number):
        return cell.lines()
    return [one_line(cell.text if isinstance(cell, Badge) else cell or latex.EMPTY)]


def _fields(cell: Cell) -> Mapping[str, str | float | None]:
    if isinstance(cell, Number):
        return cell.fields()
    return {"": cell.text if isinstance(cell, Badge) else cell}


def _whole_as_int(cell: str | float | None) -> str | float | None:
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
