"""Sets a table in as many tabulars as it takes to fit the pages of a one-column article."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# In ems and lines of \footnotesize. The article class has the least room at 11 and 12 points.
PAGE_WIDTH, PAGE_LINES = 38.5, 36
GAP, WIDEST_TEXT, WIDEST_KEYS, WIDEST_HEADING = 0.8, 12.0, 24.0, 6.0
EMPTY = "-"
_WIDTHS = {"ijlt.,:;'() -f": 0.39, "0123456789_": 0.5, "mwMW%@&": 1.03, "abcdeghknopqrsuvxyz": 0.56}
# Words; for one that fits no line, its parts; and for such a part, its characters.
_BREAKS = (r".+?(?: |$)", r".+?(?:[_=/:-]|\.(?=\D)|$)", ".")
_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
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
    "±": r"$\pm$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
}


class Column(NamedTuple):
    """A cell is a text, or a figure followed by all that qualifies it."""

    heading: str
    cells: list[list[str]]
    numeric: bool


class _SetColumn(NamedTuple):
    """A column whose heading and cells have been broken into lines."""

    cells: list[list[str]]  # the heading first
    side: str

    @property
    def width(self) -> float:
        return GAP + max(_width(line) for cell in self.cells for line in cell)


def tabulars(keys: Sequence[Column], topics: Sequence[Sequence[Column]], references: int) -> str:
    """Every tabular starts with the `keys`, which say what a row is, and keeps to one topic. Of the last
    `references` rows it has only those with a figure in it."""
    leading = [_set(column, min(WIDEST_TEXT, WIDEST_KEYS / len(keys))) for column in keys]
    blocks: list[list[_SetColumn]] = []
    for topic in topics or [[]]:
        blocks.append(list(leading))
        for column in (_set(column, WIDEST_TEXT) for column in topic):
            too_wide = sum(member.width for member in blocks[-1]) + column.width > PAGE_WIDTH
            if too_wide and len(blocks[-1]) > len(leading):
                blocks.append(list(leading))
            blocks[-1].append(column)
    parts = (tabular for block in blocks for tabular in _paged(block, len(keys), references))
    body = "\n\\par\\medskip\\noindent\n".join(parts)
    start = [r"% Needs \usepackage{booktabs}. Outside a float, its parts run on over pages."]
    return "\n".join([*start, r"{\footnotesize\setlength{\tabcolsep}{0.4em}\noindent", body, r"\par}", ""])


def _set(column: Column, widest: float) -> _SetColumn:
    def figure(value: str, *rest: str) -> list[str]:
        return [f"{value} {rest[0]}", *rest[1:]] if rest and rest[0].startswith("±") else [value, *rest]

    cells = [figure(*cell) if column.numeric else _wrapped(cell[0], widest) for cell in column.cells]
    room = max(WIDEST_HEADING, *(_width(line) for cell in cells for line in cell))
    return _SetColumn([_wrapped(column.heading, room), *cells], "r" if column.numeric else "l")


def _wrapped(text: str, widest: float) -> list[str]:
    lines = [""]
    for piece in _pieces(text, max(widest, 1.5 * WIDEST_HEADING)):
        if lines[-1] and _width((lines[-1] + piece).rstrip()) > widest:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def _pieces(text: str, widest: float, patterns: Sequence[str] = _BREAKS) -> Iterator[str]:
    for piece in re.findall(patterns[0], text):
        if patterns[1:] and _width(piece.rstrip()) > widest:
            yield from _pieces(piece, widest, patterns[1:])
        else:
            yield piece


def _width(text: str) -> float:
    """In ems of Computer Modern, and never much too little."""
    return sum(
        next((width for kind, width in _WIDTHS.items() if character in kind), 0.8 if character < "Ā" else 1)
        for character in text
    )


def _paged(columns: Sequence[_SetColumn], keys: int, references: int) -> Iterator[str]:
    """A tabular cannot break across pages."""
    sides = [column.side for column in columns]
    head, *rows = zip(*(column.cells for column in columns), strict=True)
    pages: list[list[Sequence[list[str]]]] = [[]]
    for place, row in enumerate(rows):
        if place >= len(rows) - references and all(cell == [EMPTY] for cell in row[keys:]):
            continue
        if pages[-1] and sum(max(map(len, cells)) for cells in (*pages[-1], row)) > PAGE_LINES:
            pages.append([])
        pages[-1].append(row)
    for page in pages:
        start = [rf"\begin{{tabular}}{{{''.join(sides)}}}", r"\toprule", _row(head, sides, "b"), r"\midrule"]
        yield "\n".join([*start, *(_row(row, sides, "t") for row in page), r"\bottomrule", r"\end{tabular}"])


def _row(cells: Sequence[list[str]], sides: Sequence[str], baseline: str) -> str:
    def cell(lines: list[str], side: str) -> str:
        text = r" \\ ".join(map(_escaped, lines))
        return (
            rf"\begin{{tabular}}[{baseline}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}" if lines[1:] else text
        )

    return " & ".join(map(cell, cells, sides)) + r" \\"


def _escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(str.maketrans(_ESCAPES)))  # two hyphens would become a dash
