"""A table of text cells under a header, whatever format and dialect it was saved in."""

import csv
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from sys import intern
from typing import NamedTuple

from conceptry.shards.tables.cells import Rows, check_width, json_rows
from conceptry.shards.tables.compressed import table_bytes, uncompressed
from conceptry.shards.tables.parquet import parquet_rows
from conceptry.shards.tables.workbooks import workbook_sheets
from conceptry.utils.errors import UserError, suggestion
from conceptry.utils.text import decode_text, first_bytes, text_lines, tidy

log = logging.getLogger(__name__)
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".parquet", ".pq", ".jsonl")
_HEADER_WITHIN = 100  # lines
_NO_NAME = re.compile(r"|unnamed: ?\d+(\.\d+)?|__index_level_\d+__|\.\.\.\d+", re.IGNORECASE)
_IMAGE_NAME = re.compile(r".\.(jpe?g|png|tiff?|bmp|gif|webp|avif|jp2|npy|dcm)$", re.IGNORECASE)

DELIMITERS = ",;\t|"


def name_key(name: str) -> str:
    """What two spellings of one name have in common."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"\s*::\s*", "::", name).casefold().lstrip("# ").strip())


def plain_word(text: str) -> str:
    """How the name of a concept or of its value is stored."""
    return "::".join("_".join(part.split()) for part in text.lower().split("::"))


class Row(NamedTuple):
    """One row of a table."""

    origin: str  # file and row, for messages
    cells: list[str]  # one for each column
    fault: str = ""  # why the cells cannot be trusted; such a row keeps its place, with empty cells


@dataclass(frozen=True)
class Table:
    """Rows of text under named columns. A column is found by any spelling of its name."""

    path: Path
    columns: list[str]  # a column without a name is called "column N"
    rows: list[Row]
    delimiter: str = ""
    sources: Mapping[str, str] = field(default_factory=dict)  # for an item of a list, the list's column

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        """By `name_key`."""
        positions = defaultdict(list)
        for position, column in enumerate(self.columns):
            positions[name_key(column)].append(position)
        return dict(positions)

    def find(self, name: str) -> int | None:
        found = self.positions.get(name_key(name), [])
        if len(found) > 1:
            raise UserError(
                f"{self.path}: columns {found[0] + 1} and {found[1] + 1} are both called '{name}'. "
                "Give each its own name."
            )
        return found[0] if found else None

    def require(self, name: str, remedy: str = "") -> int:
        if (position := self.find(name)) is None:
            raise UserError(
                f"{self.path} has no column '{name}'. {suggestion(name, self.columns)} {remedy}".strip()
            )
        return position

    def is_unnamed(self, position: int) -> bool:
        return bool(re.fullmatch(r"column[ _]\d+", self.columns[position]))

    def cells(self, position: int) -> list[str]:
        return [row.cells[position] for row in self.rows]

    def with_column(self, name: str, cells: Iterable[str]) -> "Table":
        """In place of the column of that name, or else at the end."""
        at = len(self.columns) if (found := self.find(name)) is None else found
        rows = [
            row._replace(cells=[*row.cells[:at], cell, *row.cells[at + 1 :]])
            for row, cell in zip(self.rows, cells, strict=True)
        ]
        return replace(self, columns=[*self.columns[:at], name, *self.columns[at + 1 :]], rows=rows)


def is_table(path: Path) -> bool:
    """By its name, or by that of the file that is compressed in it."""
    return uncompressed(path).suffix.lower() in TABLE_SUFFIXES


def read_table(
    path: Path,
    expected: Collection[str],
    sheet: str | None = None,
    images: Path | None = None,
    *,
    encoding: str | None = None,
) -> Table:
    """The header is the row with most of the `expected` names; failing that, the first wide row.

    Images inside the table are unpacked into the folder `images`.
    """
    first_bytes(path)
    keys = {name_key(name) for name in expected}
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is in a format that is not read. Save it as xlsx or CSV.")
    if suffix in (".parquet", ".pq"):
        return build_table(path, parquet_rows(path, images, encoding))
    if suffix in (".xlsx", ".xlsm"):
        rows = _choose_sheet(path, workbook_sheets(path), keys, sheet)
        return build_table(path, rows[_locate_header(rows[:_HEADER_WITHIN], keys).line - 1 :])
    text = decode_text(table_bytes(path), path, encoding)
    if uncompressed(path).suffix.lower() == ".jsonl":
        return build_table(path, json_rows(path, text))
    lines = list(text_lines(text))
    check_width(
        path, max((line.count(mark) + 1 for line in lines[:_HEADER_WITHIN] for mark in DELIMITERS), default=0)
    )
    headers = {mark: _locate_header(_preview(lines[:_HEADER_WITHIN], mark), keys) for mark in DELIMITERS}
    delimiter = max(headers, key=lambda mark: headers[mark].fit)
    return build_table(path, _delimited_rows(path, lines, delimiter, headers[delimiter].line), delimiter)


class _Header(NamedTuple):
    line: int
    fit: tuple[int, int, int]  # expected names in it, rows as wide as it, and its width


def _locate_header(rows: Rows, keys: set[str]) -> _Header:
    # A title fills the first cell alone, or repeats itself across a merged range.
    wide = [(line, cells) for line, cells in rows if any(cell and cell != cells[0] for cell in cells[1:])]
    if not wide:
        return _Header(next((line for line, cells in rows if any(cells)), 1), (0, 0, 0))
    widths = Counter(len(cells) for _, cells in wide)
    most_filled = max(sum(map(bool, cells)) for _, cells in wide)

    def merit(row: tuple[int, list[str]]) -> tuple[int, bool]:
        return len(keys.intersection(map(name_key, row[1]))), sum(map(bool, row[1])) + 1 >= most_filled

    line, cells = max(wide, key=merit)
    return _Header(line, (merit((line, cells))[0], widths[len(cells)], len(cells)))


def _choose_sheet(path: Path, sheets: dict[str, Rows], keys: set[str], wanted: str | None) -> Rows:
    if wanted is not None:
        for title, rows in sheets.items():
            if name_key(title) == name_key(wanted):
                return rows
        raise UserError(f"{path} has no sheet '{wanted}'. {suggestion(wanted, sheets)}")
    fits = {title: _locate_header(rows[:_HEADER_WITHIN], keys).fit for title, rows in sheets.items()}
    merits = {title: (min(names, 2), width > 0) for title, (names, _, width) in fits.items()}
    best = [title for title, merit in merits.items() if merit == max(merits.values())]
    if not best:
        return []
    chosen = sheets[best[0]]
    tied = best if merits[best[0]][1] else best[:1]
    rivals = [title for title, rows in sheets.items() if title in tied or _holds_samples(rows, chosen)]
    if len(rivals) > 1:
        raise UserError(
            f"{path} has a table on each of the sheets {', '.join(rivals)}. Choose one with --sheet, or "
            "save each as a file and give them all."
        )
    if others := [
        title for title in sheets if title != best[0] and any(any(row) for _, row in sheets[title])
    ]:
        log.info("Reading the sheet %s of %s, and not %s.", best[0], path, ", ".join(others))
    return chosen


def _holds_samples(sheet: Rows, table: Rows) -> bool:
    """Whether most of its rows name an image or go on as `table` does, which notes and legends do not."""
    rows = [cells for _, cells in sheet if any(cells)]
    columns = [set(column) - {""} for column in zip(*(cells for _, cells in table), strict=True)]

    def is_sample(cells: list[str]) -> bool:
        if any(_IMAGE_NAME.search(cell) for cell in cells):
            return True
        return len(cells) == len(columns) and 2 * sum(map(set.__contains__, columns, cells)) >= len(cells)

    return 2 * sum(map(is_sample, rows)) >= len(rows) > 0


def build_table(path: Path, rows: Iterable[tuple[int, Sequence[str]]], delimiter: str = "") -> Table:
    """From numbered rows, the header first. Leaves out blank rows and columns, and repeats of the header."""
    # Interned, because a large table holds the same few values millions of times.
    filled = [(number, list(map(intern, cells))) for number, cells in rows if any(cells)]
    header = filled[0][1] if filled else []
    body = [
        (number, cells)
        for number, cells in filled[1:]
        if cells != header and not _is_comment(cells, len(header))
    ]
    if not body:
        raise UserError(f"{path} has no rows under a header. Name the columns in one row, above the data.")
    if all(len(cells) == len(header) + 1 and cells[0].isdecimal() and cells[-1] for _, cells in body):
        header = ["", *header]  # R's header has no cell for the row numbers
    used = [at for at, name in enumerate(header) if name or any(any(cells[at : at + 1]) for _, cells in body)]
    columns = [f"column {at + 1}" if _NO_NAME.fullmatch(header[at]) else header[at] for at in used]
    return Table(
        path, columns, [_fit(f"{path}, row {number}", cells, used) for number, cells in body], delimiter
    )


def _is_comment(cells: list[str], width: int) -> bool:
    return cells[0].startswith("#") and (len(cells) < width or not any(cells[1:]))


def _fit(origin: str, cells: list[str], used: list[int]) -> Row:
    width = used[-1] + 1
    if len(cells) >= width and not any(cells[width:]):
        return Row(origin, cells if len(cells) == len(used) else [cells[at] for at in used])
    remedy = "give empty cells their separators" if len(cells) < width else "quote cells with a separator"
    return Row(origin, [""] * len(used), f"has {len(cells)} cells for {width} columns; {remedy}")


def _preview(head: list[str], delimiter: str) -> Rows:
    """The first rows and their lines, read leniently, since a title may hold anything."""
    rows = []
    for start in range(len(head)):  # each on its own, so that a stray quote cannot hide the header
        try:
            cells = next(csv.reader(head[start:], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        rows.append((start + 1, [tidy(cell) for cell in cells]))
    return rows


def _delimited_rows(path: Path, lines: list[str], delimiter: str, first_line: int) -> Rows:
    """Strict about quotes: an unclosed one would otherwise swallow the rows below it."""
    lines = lines[first_line - 1 :]
    try:
        return _parse(path, lines, delimiter, first_line)
    except UserError:
        # Spaces typed after a quoted cell are the one thing to forgive.
        quoted = re.compile(f'((?:^|[{delimiter}]) *"(?:[^"]|"")*+") *')
        return _parse(path, [quoted.sub(r"\1", line) for line in lines], delimiter, first_line)


def _parse(path: Path, lines: list[str], delimiter: str, first_line: int) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, number = [], first_line
    try:
        for cells in reader:
            rows.append((number, [intern(tidy(cell)) for cell in cells]))
            number = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, row {number}: {error}. Close the quotation mark, or save the table again."
        ) from None
    return rows
