"""The headerless lists and matrices that benchmark downloads keep their annotations in."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.utils.errors import UserError
from conceptry.utils.text import read_text, text_lines, tidy


class Line(NamedTuple):
    """A line of a text file, split at its spaces."""

    path: Path
    number: int
    fields: list[str]

    @property
    def origin(self) -> str:
        return f"{self.path}, line {self.number}"

    def integer(self, position: int) -> int:
        try:
            return int(self.fields[position])
        except ValueError:
            raise UserError(
                f"{self.origin}: '{self.fields[position]}' should be a whole number. "
                "Restore the original file."
            ) from None


def read_lines(path: Path, fields: int | None = None) -> Iterator[Line]:
    """The lines that are not blank. Given a number of `fields`, the last one takes the rest of the line."""
    for number, raw in enumerate(text_lines(read_text(path)), start=1):
        if not (text := tidy(raw)):
            continue
        line = Line(path, number, text.split(None, fields - 1 if fields else -1))
        if fields and len(line.fields) < fields:
            raise UserError(
                f"{line.origin}: expected {fields} fields but found '{text[:60]}'. Restore the original file."
            )
        yield line


def read_numbered(path: Path) -> dict[int, Line]:
    """Lines of an id and a value, in the order of their ids."""
    lines: dict[int, Line] = {}
    for line in read_lines(path, fields=2):
        if (earlier := lines.setdefault(line.integer(0), line)) is not line:
            raise UserError(
                f"{line.origin}: id {line.fields[0]} is also on line {earlier.number}. Remove one of them."
            )
    if not lines:
        raise UserError(f"{path} is empty. Restore the original file.")
    return dict(sorted(lines.items()))


def read_names(path: Path) -> list[str]:
    """Names whose ids run from 1 without a gap, so that they can label a matrix's rows or columns."""
    lines = read_numbered(path)
    for expected, found in enumerate(lines, start=1):
        if found != expected:
            raise UserError(f"{path} has no line with id {expected}. Restore the original file.")
    return [line.fields[1] for line in lines.values()]


def read_matrix(path: Path, columns: int) -> NDArray[np.float64]:
    rows = []
    for line in read_lines(path):
        try:
            row = np.array([field.replace(",", ".") for field in line.fields], dtype=np.float64)
        except ValueError as error:
            raise UserError(f"{line.origin}: {error}. Restore the original file.") from None
        if len(row) != columns or not np.isfinite(row).all():
            raise UserError(
                f"{line.origin}: expected {columns} numbers but found {np.isfinite(row).sum()}. "
                "Restore the original file."
            )
        rows.append(row)
    return np.array(rows).reshape(-1, columns)
