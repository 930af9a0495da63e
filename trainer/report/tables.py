"""A table, and its CSV, LaTeX and Markdown forms. In each of them a user's text stays text."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from conceptry.utils.spreadsheets import csv_text

COUNT = ",.0f"
LATEX_LINE, LATEX_CELL = 78, 22  # characters in 345 pt, and in a cell before it wraps
_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # These would be read as an argument of the line break before them.
    "[": "{[}",
    "*": "{*}",
    "²": r"\textsuperscript{2}",
}


@dataclass(frozen=True)
class Number:
    """A figure in a table. `style` is its format specification."""

    value: float
    deviation: float | None = None  # over seeds
    style: str = ".3f"

    def parts(self) -> list[str]:
        """The value and any deviation, formatted. A count that never varies has none."""
        plain = self.deviation is None or (self.deviation == 0 and self.style == COUNT)
        shown = (self.value,) if plain else (self.value, self.deviation)
        return [format(part, re.sub(r"^\+?", r"\g<0>z", self.style)) for part in shown]


Cell = str | Number | None


@dataclass(frozen=True)
class Table:
    """Rows of cells under headings. A cell of None is empty."""

    name: str  # of its files
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @classmethod
    def of(cls, name: str, rows: Sequence[dict[str, Cell]]) -> "Table":
        """From rows keyed by heading. A column with no value is left out."""
        headings = dict.fromkeys(heading for row in rows for heading in row)
        kept = [heading for heading in headings if any(row.get(heading) is not None for row in rows)]
        return cls(name, kept, [[row.get(heading) for heading in kept] for row in rows])

    def numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Number) for row in self.rows)

    def forms(self) -> dict[str, str]:
        """By file suffix."""
        return {"csv": self._csv(), "tex": self._latex(), "md": self._markdown()}

    def _csv(self) -> str:
        """At full precision, with a deviation in a column of its own."""
        columns: list[list[str | float | None]] = []
        for index, heading in enumerate(self.headings):
            cells = [row[index] for row in self.rows]
            columns.append([heading, *(cell.value if isinstance(cell, Number) else cell for cell in cells)])
            deviations = [cell.deviation if isinstance(cell, Number) else None for cell in cells]
            if any(deviation is not None for deviation in deviations):
                columns.append([f"{heading} (sd)", *deviations])
        return csv_text(map(_whole_as_int, row) for row in zip(*columns, strict=True))

    def _latex(self) -> str:
        """As many tabulars, one below the other, as it takes to fit a one-column article."""
        plain = self._texts(str, " + ")
        widths = [
            min(LATEX_CELL, max(*(len(row[column]) for row in plain[1:]), *map(len, _heading_lines(heading))))
            for column, heading in enumerate(self.headings)
        ]
        blocks: list[list[int]] = [[0]]
        for column in range(1, len(widths)):
            line_width = sum(widths[member] + 2 for member in (*blocks[-1], column))
            if len(blocks[-1]) > 1 and line_width > LATEX_LINE:
                blocks.append([0])
            blocks[-1].append(column)
        tabulars = "\n\\par\\medskip\\noindent\n".join(self._tabular(block, widths) for block in blocks)
        start = [r"% Needs \usepackage{booktabs}.", r"{\footnotesize\setlength{\tabcolsep}{4pt}\noindent"]
        return "\n".join([*start, tabulars, "}", ""])

    def _tabular(self, columns: Sequence[int], widths: Sequence[int]) -> str:
        def wrapped(column: int, text: str) -> str:
            if widths[column] < LATEX_CELL or self.numeric(column):
                return text
            return (
                r"\parbox[t]{10.5em}{\raggedright\strut "
                + re.sub(r"(\\_|[=/:])", r"\1\\allowbreak{}", text)
                + r"\strut}"
            )

        def heading(column: int) -> str:
            lines = list(map(_latex_text, _heading_lines(self.headings[column])))
            side, stacked = "r" if self.numeric(column) else "l", r" \\ ".join(lines)
            return rf"\shortstack[{side}]{{{stacked}}}" if len(lines) > 1 else stacked

        def line(cells: Iterable[str]) -> str:
            return " & ".join(cells) + r" \\"

        head = line(map(heading, columns))
        rows = self._texts(_latex_text, r" $\pm$ ")[1:]
        body = [line(wrapped(column, row[column]) for column in columns) for row in rows]
        alignment = "".join("r" if self.numeric(column) else "l" for column in columns)
        start = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
        return "\n".join([*start, head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])

    def _markdown(self) -> str:
        head, *body = self._texts(lambda text: re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text), " ± ")
        rule = ["---:" if self.numeric(column) else "---" for column in range(len(head))]
        return "".join(f"| {' | '.join(cells)} |\n" for cells in (head, rule, *body))

    def _texts(self, escape: Callable[[str], str], plus_minus: str) -> list[list[str]]:
        def text(cell: Cell) -> str:
            if isinstance(cell, Number):
                return plus_minus.join(cell.parts())
            return escape(one_line(cell or "-"))

        return [[text(cell) for cell in row] for row in (self.headings, *self.rows)]


def _heading_lines(heading: str) -> list[str]:
    return textwrap.wrap(one_line(heading), 12, break_long_words=False)


def one_line(text: str) -> str:
    """With a space for each control character."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_LATEX)))  # two hyphens would become a dash


def _whole_as_int(cell: str | float | None) -> str | float | None:
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell
