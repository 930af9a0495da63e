"""Rows of xlsx, Parquet and JSON Lines files, as the text that a CSV file would hold."""

import json
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from conceptry.utils.errors import UserError
from conceptry.utils.text import decode_text, text_lines, tidy

Rows = list[tuple[int, list[str]]]
MOST_COLUMNS = 50_000


def cell_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    text = tidy(str(value))
    if not isinstance(value, str) and re.fullmatch(r"-?[1-9]\d*\.\d{3}", text):
        return text + "0"  # as text, 1.234 could be taken for a thousand
    return text


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UserError(f"Reading {path} needs {error.name}. Run: pip install 'conceptry[tables]'") from None
    except UserError:
        raise
    except Exception as error:  # both libraries raise many types for a damaged file
        raise UserError(
            f"{path} is damaged, or is not the {kind} that its name says ({error}). "
            "Save it again, or correct its extension."
        ) from None


def parse_json(text: str) -> Any:
    """Raises ValueError also for a repeated key, of which `json` would keep the last value."""

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            raise ValueError(
                f"the key '{Counter(key for key, _ in pairs).most_common(1)[0][0]}' occurs twice"
            )
        return found

    return json.loads(text, object_pairs_hook=as_object)


def json_rows(path: Path, text: str) -> Rows:
    """From an object on each line. The header has every key."""
    records = []
    for number, line in enumerate(text_lines(text), start=1):
        if tidy(line):
            try:
                records.append((number, dict(parse_json(tidy(line)).items())))
            except (ValueError, AttributeError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: expected one JSON object ({error}).") from None
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    check_width(path, len(keys))
    # JSON's null is unknown, where an empty cell could mean absent.
    body = [
        (number, [cell_text("?" if record.get(key) is None else record[key]) for key in keys])
        for number, record in records
    ]
    return [(0, list(map(tidy, keys))), *body]


def check_width(path: Path, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise UserError(
            f"{path} has {columns:,} columns, past the limit of {MOST_COLUMNS:,}. Embeddings belong in "
            "--features."
        )


def parquet_rows(path: Path, images: Path | None = None, encoding: str | None = None) -> Rows:
    """A column of image bytes is unpacked into the folder `images`, and becomes the column `image`."""
    with _reading(path, "Parquet file"):
        from pyarrow.parquet import ParquetFile

        with ParquetFile(path) as file:
            schema = file.schema_arrow
            check_width(path, len(schema))
            rows, classes, pictures = (
                [(0, [tidy(name) for name in schema.names])],
                _class_names(schema),
                set(),
            )
            for batch in file.iter_batches(256):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    cells = []
                    for at, value in enumerate(values):
                        if images is not None and (data := _image_bytes(value)):
                            pictures.add(at)
                            value = _unpacked(data, images, f"{len(rows):07d}-{at}")
                        elif isinstance(value, dict) and value.keys() == {"bytes", "path"}:
                            value = value["path"]
                        elif isinstance(value, bytes):
                            value = _bytes_text(value, f"{path}, row {len(rows)}, column {at + 1}", encoding)
                        cells.append(cell_text(_named(value, classes[at]) if at in classes else value))
                    rows.append((len(rows), cells))
        if len(pictures) == 1 and "image" not in map(str.casefold, rows[0][1]):
            rows[0][1][pictures.pop()] = "image"
        return rows


def _bytes_text(data: bytes, origin: str, encoding: str | None) -> str:
    """Some programs store text as bytes. Other bytes, such as an image's, stand for no name."""
    return f"binary data {zlib.crc32(data):08x}" if b"\0" in data else decode_text(data, origin, encoding)


def _class_names(schema: Any) -> dict[int, dict[int, str]]:
    """By column: Hugging Face stores a class as a number, and the names in the schema."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = {
        name: one[0] if isinstance(one, list) else one for name, one in info.get("features", {}).items()
    }
    named = {name: one.get("feature", one).get("names") for name, one in features.items()}
    return {at: dict(enumerate(named[name])) for at, name in enumerate(schema.names) if named.get(name)}


def _named(value: Any, names: dict[int, str]) -> Any:
    return [_named(one, names) for one in value] if isinstance(value, list) else names.get(value, value)


def _image_bytes(value: object) -> bytes | None:
    data = value.get("bytes") if isinstance(value, dict) else value
    return data if isinstance(data, bytes) and b"\0" in data[:64] else None  # text has no zero byte


def _unpacked(data: bytes, folder: Path, name: str) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    except OSError as error:
        raise UserError(f"Cannot unpack images into {folder}: {error.strerror}. Make room there.") from None
    return folder / name


def workbook_sheets(path: Path) -> dict[str, Rows]:
    with _reading(path, "xlsx workbook"), warnings.catch_warnings():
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
