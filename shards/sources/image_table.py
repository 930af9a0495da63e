"""A user's own images: tables with a row for each, or for each class folder."""

import logging
import os
import posixpath
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from conceptry.shards.format.source import Source
from conceptry.shards.sources.files.finder import ImageFinder
from conceptry.shards.sources.files.layout import subfolders
from conceptry.shards.sources.files.tables import tables_at
from conceptry.shards.sources.folders import class_folders, class_images
from conceptry.shards.sources.labels.assembly import assemble
from conceptry.shards.sources.labels.classes import class_column, class_entries, class_key
from conceptry.shards.sources.labels.columns import as_one, concept_columns, read_tables
from conceptry.shards.sources.labels.entries import Entry, row_entries
from conceptry.shards.sources.labels.split_names import split_named
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.table import Row, Table
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)


def read_own_images(
    paths: Path | Sequence[Path],
    options: TableOptions,
    images: Path | None = None,
    scratch: Path | None = None,
) -> Source:
    """Each path is a table, or a folder of them. Images lie under `images`, or beside or in their table."""
    tables = read_tables(tables_at(paths), options, scratch)
    table = as_one(tables, options)
    if (image := table.find("image")) is None:
        return _read_class_folders(table, images or table.path.parent, options)
    located, found = _locate(tables, table.cells(image), images, scratch)
    if table.find("label") is None and _is_metadata(table):
        table = _labelled_by_folder(table, [path for _, path in located])
    label = table.find("label")
    # Totals and notes have neither a label nor an image, and must not pass for unlabelled samples.
    table.rows[:] = [
        Row(row.origin, [""] * len(row.cells), "the label is empty")
        if label is not None and not (row.fault or row.cells[label] or exists) and row.cells[image]
        else row
        for row, exists in zip(table.rows, found, strict=True)
    ]
    rows = row_entries(table, located, options)
    if not any(found) and (example := next((row for row in rows if row.name), None)):
        raise UserError(
            f"None of the images in {table.path} was found: {example.origin} leads to "
            f"{located[example.row][1]}. "
            + (
                _image_hint(table, images or table.path.parent)
                or "Give the folder that the paths start from with --images."
            )
        )
    if not (table.find("split") is not None or options.split):
        rows = rows if options.split_names == "ignore" else _split_by_folder(table, rows)
    places = [*(part.path for part in tables), *([images] if images else [])]
    return assemble("table", rows, concept_columns(table, options), options, [], places=places)


def _locate(
    tables: Sequence[Table], cells: Sequence[str], images: Path | None, scratch: Path | None
) -> tuple[list[tuple[str, Path]], list[bool]]:
    """Each row's name and file, and whether that exists. Names start from the tables' common folder."""
    root = Path(os.path.commonpath([table.path.absolute().parent for table in tables]))
    located, found, remaining = [], [], iter(cells)
    finder_in = cache(ImageFinder)  # tables that share a folder list it once
    for table in tables:
        finder, place = finder_in(images or table.path.parent), table.path.absolute().relative_to(root)
        written = [next(remaining) for _ in table.rows]
        for cell, (name, file, exists) in zip(written, finder.locate_all(written), strict=True):
            if scratch and Path(cell).is_relative_to(scratch):
                name, file = f"{place.with_suffix('').as_posix()}/{file.name}", Path(cell)
            elif name and not images and place.parent != Path():
                name = posixpath.normpath(posixpath.join(place.parent.as_posix(), name))
            located.append((name, file))
            found.append(exists)
    return located, found


def _is_metadata(table: Table) -> bool:
    return table.path.name.casefold().startswith("metadata.")


def _split_by_folder(table: Table, rows: list[Entry]) -> list[Entry]:
    """An imagefolder's folders are its splits, even if it has only one."""
    if not _is_metadata(table):
        return rows
    folder = table.path.absolute().parent.name
    named = [next(filter(None, map(split_named, [*row.name.split("/")[:-1], folder])), None) for row in rows]
    return [row._replace(split=split) for row, split in zip(rows, named, strict=True)] if all(named) else rows


def _labelled_by_folder(table: Table, files: Sequence[Path]) -> Table:
    folders = [file.parent.name for file in files]
    if len(set(folders)) < 2 or any(map(split_named, folders)):
        return table
    log.info("%s has no column 'label', so each image's folder is its class.", table.path)
    return table.with_column("label", folders)


def _image_hint(table: Table, base: Path) -> str:
    """Prefers a column of paths to one of ids."""
    finder = ImageFinder(base)
    samples = {name: [row.cells[at] for row in table.rows[:20]] for at, name in enumerate(table.columns)}
    for name, cells in sorted(samples.items(), key=lambda item: "." not in item[1][0]):
        with suppress(UserError):  # ids that fit several files
            distinct = name != "image" and len(set(cells)) > len(cells) / 2
            if distinct and sum(exists for *_, exists in finder.locate_all(cells)) > len(cells) / 2:
                return f"The cells of '{name}' are files that exist: pass --rename {shlex.quote(name)}=image."
    return ""


def _read_class_folders(table: Table, base: Path, options: TableOptions) -> Source:
    keys = {class_key(name) for name in table.cells(class_column(table))}
    for root in (base, *subfolders(base)):
        folders = class_folders(root, options)
        if any(class_key(folder.name) in keys for folder, _ in folders) and len(keys) > len(table.rows) / 2:
            break
    else:
        remedy = _image_hint(table, base) or (
            f"Its columns are {', '.join(table.columns[:20])}. Name the column of paths with --rename "
            "'COLUMN=image', and the folder that they start from, or the folder of class folders, with "
            "--images."
        )
        raise UserError(
            f"{table.path} has no column 'image', and is not a table with a row for each class folder under "
            f"{base}. {remedy}"
        )
    if options.keep:
        raise UserError(
            f"--keep needs a table with a row for each image, and {table.path} has one for each class."
        )
    for role in ("split", "group"):
        if table.find(role) is not None:
            raise UserError(
                f"{table.path} has a column '{role}', which needs a row for each image. Name the column of "
                f"paths with --rename 'COLUMN=image', or pass --drop {role}."
            )
    problems: list[str] = []
    found = class_images(root, root, folders, problems, lambda folder: class_key(folder.name) in keys)
    found = class_entries(table, found, options, problems)
    columns = concept_columns(table, options, besides=[class_column(table)])
    # A class that has a folder and a row is one, even if it is called NA.
    options = replace(options, not_missing=[*options.not_missing, *{entry.label for entry in found}])
    return assemble("table", found, columns, options, problems, places=[root])
