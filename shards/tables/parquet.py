"""The rows of a Parquet file, and the images and class names that Hugging Face stores in one."""

import json
import zlib
from pathlib import Path
from typing import Any

from conceptry.shards.tables.cells import Rows, cell_text, check_width, reading_with_library
from conceptry.utils.errors import UserError
from conceptry.utils.text import decode_text, tidy


def parquet_rows(path: Path, images: Path | None = None, encoding: str | None = None) -> Rows:
    """A column of image bytes is unpacked into the folder `images`, and becomes the column `image`."""
    with reading_with_library(path, "Parquet file"):
        from pyarrow.parquet import ParquetFile

        with ParquetFile(path) as file:
            schema = file.schema_arrow
            check_width(path, len(schema))
            rows = [(0, [tidy(name) for name in schema.names])]
            classes, image_columns = _class_names(schema), set()
            for batch in file.iter_batches(256):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    cells = []
                    for at, value in enumerate(values):
                        if images is not None and (data := _image_bytes(value)):
                            image_columns.add(at)
                            value = _unpacked(data, images, f"{len(rows):07d}-{at}")
                        elif isinstance(value, dict) and value.keys() == {"bytes", "path"}:
                            value = value["path"]
                        elif isinstance(value, bytes):
                            value = _bytes_text(value, f"{path}, row {len(rows)}, column {at + 1}", encoding)
                        cells.append(cell_text(_named(value, classes[at]) if at in classes else value))
                    rows.append((len(rows), cells))
        if len(image_columns) == 1 and "image" not in map(str.casefold, rows[0][1]):
            rows[0][1][image_columns.pop()] = "image"
        return rows


def _bytes_text(data: bytes, origin: str, encoding: str | None) -> str:
    """Some programs store text as bytes. Other bytes, such as an image's, stand for no name."""
    return f"binary data {zlib.crc32(data):08x}" if b"\0" in data else decode_text(data, origin, encoding)


def _class_names(schema: Any) -> dict[int, dict[int, str]]:
    """By column: Hugging Face stores a class as a number, and the names in the schema."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = {
        name: feature[0] if isinstance(feature, list) else feature
        for name, feature in info.get("features", {}).items()
    }
    named = {name: feature.get("feature", feature).get("names") for name, feature in features.items()}
    return {at: dict(enumerate(named[name])) for at, name in enumerate(schema.names) if named.get(name)}


def _named(value: Any, names: dict[int, str]) -> Any:
    return [_named(item, names) for item in value] if isinstance(value, list) else names.get(value, value)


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
