"""Reads cells as numbers: yes and no, decimal commas, thousands marks, percentages and missing values."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.tables.options import DecimalMark
from conceptry.shards.tables.table import Table
from conceptry.utils.errors import UserError

MISSING = frozenset(["na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", "\\n", "?"])
# Marks that some people use for "absent" and others for "not recorded".
_BLANK = frozenset(["", "-", "--", "–", "—", "none"])
_WORDS = (
    dict.fromkeys(["yes", "y", "true", "t", "present", "x", "✓", "✔", "ja", "oui", "si", "sí"], 1.0)
    | dict.fromkeys(["no", "n", "false", "f", "absent", "nein", "non"], 0.0)
    | dict.fromkeys(["wahr", "vrai", "verdadero", "vero"], 1.0)  # Excel's TRUE in other languages
    | dict.fromkeys(["falsch", "faux", "falso"], 0.0)
    | dict.fromkeys([*MISSING, *_BLANK, "unknown", "missing"], math.nan)
)
_LARGEST = float(np.finfo(np.float32).max)


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}\s'’]\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?")


_PATTERNS: dict[DecimalMark, re.Pattern[str]] = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


def readings(cell: str) -> dict[DecimalMark, float]:
    """The cell's value under each decimal mark that can explain it. 1,234 has two; a word like 'red' none."""
    text = cell.casefold()
    if text in _WORDS:
        return dict.fromkeys(_PATTERNS, _WORDS[text])
    text = text.replace("−", "-").replace("–", "-").removeprefix("'")
    scale = 100 if text.endswith("%") else 1
    text = text.removesuffix("%").rstrip()
    found = {}
    for decimal, pattern in _PATTERNS.items():
        if pattern.fullmatch(text):
            plain = re.sub(r"[,\s'’]" if decimal == "point" else r"[.\s'’]", "", text).replace(",", ".")
            if abs(value := float(plain) / scale) <= _LARGEST:
                found[decimal] = value + 0.0  # no negative zero
    return found


class Numbers(NamedTuple):
    """Columns of a table as numbers, with masks of the cells that are blank or are no number."""

    values: NDArray[np.float32]  # (rows, columns); NaN where missing, blank or unreadable
    blank: NDArray[np.bool_]
    unreadable: NDArray[np.bool_]


def read_numbers(table: Table, positions: Sequence[int], decimal: DecimalMark | None = None) -> Numbers:
    codes = np.empty((len(table.rows), len(positions)), dtype=np.int32)
    code_of: dict[str, int] = {}  # each distinct cell is parsed once
    for column, position in enumerate(positions):
        codes[:, column] = [code_of.setdefault(cell, len(code_of)) for cell in table.cells(position)]
    options = [readings(cell) for cell in code_of]
    mark = decimal or _evident_decimal(options, table.delimiter)
    values: list[float | None] = []
    for code, (cell, option) in enumerate(zip(code_of, options, strict=True)):
        if len(set(option.values())) < 2:
            values.append(next(iter(option.values()), None))
        elif mark:
            values.append(option[mark])
        else:
            row, column = np.argwhere(codes == code)[0]
            raise UserError(
                f"{table.rows[row].origin}: '{cell}' in column '{table.columns[positions[column]]}' could be "
                f"{option['point']:g} or {option['comma']:g}. Pass --decimal point or --decimal comma."
            )
    return Numbers(
        np.array([math.nan if value is None else value for value in values], dtype=np.float32)[codes],
        np.array([cell.casefold() in _BLANK for cell in code_of], dtype=bool)[codes],
        np.array([value is None for value in values], dtype=bool)[codes],
    )


def _evident_decimal(options: list[dict[DecimalMark, float]], delimiter: str) -> DecimalMark | None:
    """The mark that the table's unambiguous numbers agree on."""
    marks = {mark for option in options if len(option) == 1 for mark in option}
    if marks:
        return marks.pop() if len(marks) == 1 else None
    # With nothing else to go by, 1.234 is a fraction, except where semicolons hint at a decimal comma.
    has_comma = any(option["point"] > option["comma"] > 0 or option["point"] < option["comma"] < 0
                    for option in options if option)  # fmt: skip
    return None if has_comma or delimiter == ";" else "point"


def row_faults(
    table: Table, positions: Sequence[int], wrong: NDArray[np.bool_], expected: str
) -> dict[int, str]:
    """A message for each row that is malformed or has a cell marked `wrong`."""
    faults = {}
    for row in np.flatnonzero(wrong.any(axis=1)).tolist():
        position = positions[int(wrong[row].argmax())]
        origin, cells, _ = table.rows[row]
        faults[row] = f"{origin}: column '{table.columns[position]}' has '{cells[position]}', not {expected}"
    faults |= {index: f"{row.origin}: {row.fault}" for index, row in enumerate(table.rows) if row.fault}
    return dict(sorted(faults.items()))
