"""Finds the tables in a folder."""

from collections.abc import Sequence
from pathlib import Path

from conceptry.shards.sources.files.layout import entries, subfolders
from conceptry.shards.sources.labels.split_names import split_named, splits_in
from conceptry.shards.tables.table import is_table
from conceptry.utils.errors import UserError


def tables_at(paths: Path | Sequence[Path]) -> list[Path]:
    given = [paths] if isinstance(paths, Path) else paths
    return [table for path in given for table in (_tables_in(path) if path.is_dir() else [path])]


def _tables_in(folder: Path) -> list[Path]:
    """A lone table; tables that are named for their splits; or those of an imagefolder's splits."""

    def tables(place: Path) -> list[Path]:
        named = (entry for entry in entries(place) if is_table(place / entry.name))
        return [place / entry.name for entry in named if not entry.name.startswith("~$")]

    found, inner = tables(folder), subfolders(folder)
    found = found or [
        table for place in inner if split_named(place.name) or place.name == "data" for table in tables(place)
    ]
    if not found and len(inner) == 1:
        return _tables_in(inner[0])
    if len(found) == 1 or (found and all(splits_in(table.relative_to(folder).as_posix()) for table in found)):
        return found
    raise UserError(
        f"{folder} holds {' and '.join(table.name for table in found) or 'no table'}. "
        "Give the CSV, TSV, xlsx, Parquet or JSON Lines files themselves."
    )
