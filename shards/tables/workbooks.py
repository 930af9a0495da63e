"""The rows of an xlsx workbook's sheets, as a person sees them."""

import warnings
import zipfile
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from conceptry.shards.tables.cells import Rows, cell_text, reading_with_library


def workbook_sheets(path: Path) -> dict[str, Rows]:
    with reading_with_library(path, "xlsx workbook"), warnings.catch_warnings():
        from openpyxl import load_workbook

        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        with path.open("rb") as file:
            book = load_workbook(file, read_only=True, data_only=True)
            return {sheet.title: _sheet_rows(path, sheet) for sheet in book.worksheets}


def _sheet_rows(path: Path, sheet: Any) -> Rows:
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    sheet.reset_dimensions()  # some programs record a size that is too small
    grid = [[cell_text(value) for value in row] for row in sheet.iter_rows(values_only=True)]
    width = max(map(len, grid), default=0)
    for cells in grid:
        cells += [""] * (width - len(cells))
    uncomputed, merged = _cells_that_only_look_empty(path, sheet._worksheet_path)
    for reference in uncomputed:
        row, column = coordinate_to_tuple(reference)
        grid[row - 1][column - 1] = "a formula without a saved result"
    for reference in merged:
        left, top, right, bottom = range_boundaries(reference)
        for cells in grid[top - 1 : bottom] if left <= width else []:
            cells[left - 1 : right] = [grid[top - 1][left - 1]] * len(cells[left - 1 : right])
    return list(enumerate(grid, start=1))


def _cells_that_only_look_empty(path: Path, part: str) -> tuple[list[str], list[str]]:
    """Formulas never computed, and merged ranges. openpyxl's streaming reader shows both as empty cells."""
    uncomputed, merged = [], []
    with zipfile.ZipFile(path) as bundle, bundle.open(part) as xml:
        for _, element in iterparse(xml):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                merged.append(element.attrib["ref"])
            elif tag == "row":
                uncomputed += [
                    cell.attrib["r"]
                    for cell in element
                    if cell.find("{*}f") is not None and not cell.findtext("{*}v") and cell.get("t") != "str"
                ]
                element.clear()
    return uncomputed, merged
