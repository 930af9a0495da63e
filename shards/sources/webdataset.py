"""Adopts WebDataset tars that a user already has."""

import glob
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from braceexpand import braceexpand

from conceptry.shards.format.manifest import MANIFEST_NAME
from conceptry.shards.format.source import Source
from conceptry.shards.sources.files.archives import is_tar
from conceptry.shards.sources.files.layout import files_under, is_note
from conceptry.shards.sources.files.members import same_name
from conceptry.shards.sources.labels.assembly import assemble
from conceptry.shards.sources.labels.classes import class_column, class_entries
from conceptry.shards.sources.labels.columns import (
    concept_columns,
    concept_positions,
    edit_columns,
    open_table,
)
from conceptry.shards.sources.labels.entries import Entry, row_entries
from conceptry.shards.sources.labels.split_names import mentioned, split_named, splits_in
from conceptry.shards.sources.tar_samples import Record, read_records, split_at_suffix, split_name
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.table import Row, Table, name_key
from conceptry.utils.errors import UserError

# Those that cannot be read are tried too, so that they are refused by name.
_ARCHIVE = re.compile(r"\.(tar|tgz|tbz2?|txz|zip|7z|rar|tar\.(gz|bz2|xz|zstd?|lz4?|part|crdownload))$", re.I)


def read_webdataset(
    paths: Path | Sequence[Path], options: TableOptions, scratch: Path, table: Path | None = None
) -> Source:
    """Each path is a tar, a folder of them or a pattern. Compressed tars are expanded into `scratch`."""
    given = [paths] if isinstance(paths, Path) else paths
    path, records = given[0], []
    of_table = replace(options, drop=[name for name in options.drop if not name.startswith(".")])
    listed = open_table(table, of_table) if table else None
    by_name = not (options.split or options.split_names == "ignore")
    by_name = by_name and (listed is None or listed.find("split") is None)
    for number, (tar, name) in enumerate(_find_tars(given).items()):
        for record in read_records(tar, name, scratch / f"{number}.tar", options):
            if by_name and "split" not in record.fields and (split := _named_split(name, record, options)):
                record.fields["split"] = split
            records.append(record)
    problems = [f"{record.origin}: {record.fault}" for record in records if record.fault]
    records = [record for record in records if not record.fault]
    if not records:
        raise UserError(
            f"Found no WebDataset samples at {path}. Give a tar, or a folder of tars, whose members are "
            "named like 0001.jpg, 0001.cls and 0001.json." + "".join(f"\n  {line}" for line in problems[:5])
        )
    for record in (record for record in records if record.unread):
        extension = f".{record.unread[0]}"
        raise UserError(
            f"{record.origin} has a member {extension}, which is no image, label (.cls) or concepts (.json, "
            f".concepts.npy). Rename those members, or pass --drop {shlex.quote(extension)}."
        )
    if listed:
        return _join(records, listed, of_table, problems, given)
    members = _as_table(path, records, of_table)
    if members.find("label") is None or not concept_positions(members, of_table):
        raise UserError(
            f"The samples in {path} need a label (.cls, or 'label' in .json) and concepts ('concepts' in "
            f".json, or .concepts.npy); found: {', '.join(members.columns) or 'neither'}. Name the label's "
            "field with --rename 'FIELD=label', or supply what is missing with --table."
        )
    found = row_entries(members, ((record.name, record.images[0]) for record in records), of_table)
    return assemble("webdataset", found, concept_columns(members, of_table), of_table, problems, places=given)


def _named_split(tar: str, record: Record, options: TableOptions) -> str | None:
    """That of the tar's folder or name. Where those disagree, neither is taken unasked."""
    named = [*splits_in(tar), *mentioned(tar.rpartition("/")[2])]
    if set(named) == {"train"}:  # a held-out tar may well keep the folder that it was drawn from
        named = [*filter(None, map(split_named, record.key.split("/")[:-1])), *named]
    if len(set(named)) > 1 and options.split_names != "use":
        raise UserError(
            f"{record.origin}: its path names both {' and '.join(dict.fromkeys(named))}. Pass --split-names "
            f"use to take it for {named[0]}, or --split-names ignore to draw splits, or rename the tar."
        )
    return named[0] if named else None


def _find_tars(paths: Sequence[Path]) -> dict[Path, str]:
    """Each with its name, which starts below the folder that holds all the paths."""
    found: list[Path] = []
    for path in paths:
        if (path / MANIFEST_NAME).is_file() and any(path.glob("*-index.npz")):
            raise UserError(f"{path} already holds conceptry's shards. Train on it as it is, with data.path.")
        for pattern in [str(path)] if path.exists() or "}" not in str(path) else braceexpand(str(path)):
            matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
            if not matches:
                raise UserError(f"There is no tar at {pattern}. Check the path.")
            found += map(Path, matches)
    root = os.path.commonpath([(path if path.is_dir() else path.parent).absolute() for path in found])
    tars = [tar for path in found for tar in (_tars_under(path) if path.is_dir() else [path])]
    return {tar: re.sub(r"\.(tar.*|tgz)$", "", tar.absolute().relative_to(root).as_posix()) for tar in tars}


def _tars_under(folder: Path) -> list[Path]:
    """By name or by content. Indexes and statistics often lie beside them."""
    files = files_under(folder, ("",))
    return [file for file in files if _ARCHIVE.search(file.name) or (not is_note(file.name) and is_tar(file))]


def _as_table(path: Path, records: list[Record], options: TableOptions) -> Table:
    """Entries that were not asked for count as dropped columns, which may still tell who is who."""
    columns = list(dict.fromkeys(name for record in records for name in record.fields))
    taken, entries = set(map(name_key, columns)), (name for record in records for name in record.aside)
    aside = [name for name in dict.fromkeys(entries) if name_key(name) not in taken]
    vector = {name for name in columns if re.fullmatch(r"concept_\d+", name)}
    rows = []
    for record in records:
        fault = "" if vector <= record.fields.keys() else f"has fewer than the others' {len(vector)} concepts"
        cells = [record.fields.get(name, "") for name in columns]
        rows.append(Row(record.origin, cells + [record.aside.get(name, "") for name in aside], fault))
    return edit_columns(Table(path, columns + aside, rows), replace(options, drop=[*options.drop, *aside]))


def _join(
    records: list[Record], table: Table, options: TableOptions, problems: list[str], places: Sequence[Path]
) -> Source:
    """Takes labels from a table with a row for each sample's key, or concepts from one for each class."""
    given = {name for record in records for name in record.fields}
    if (image := table.find("image")) is None:
        if lacking := set(options.keep) - given:
            raise UserError(f"--keep {min(lacking)}: no sample's .json has that entry.")
        kept, found = [name for name in ("group", "fold", *options.keep) if name in given], []
        for record in records:
            fields = defaultdict(str, record.fields)
            texts, split = (
                {name: fields[name] for name in kept},
                fields["split"] if "split" in given else None,
            )
            found.append(
                Entry(record.name, record.images[0], record.origin, fields["label"], 0, split, texts)
            )
        options = replace(options, keep=())
        columns = concept_columns(table, options, besides=[class_column(table)])
        found = class_entries(table, found, options, problems)
        return assemble("webdataset", found, columns, options, problems, places=places)
    by_key = defaultdict(list)
    for record in records:
        by_key[record.key].append(record)
    names = [cell and same_name(cell) for cell in table.cells(image)]
    keys = [
        next((key for key in (name, split_at_suffix(name)[0]) if key in by_key), split_name(name)[0])
        for name in names
    ]
    found = []
    for entry in row_entries(table, ((key, b"") for key in keys), options):
        if len(matches := by_key.get(entry.name, [])) == 1:
            (record,) = matches
            split = record.fields.get("split") if entry.split is None else entry.split
            stored = {name: record.fields.get(name, "") for name in ("group", "fold") if name in given}
            texts = stored | dict(entry.columns)
            found.append(entry._replace(name=record.name, image=record.images[0], split=split, columns=texts))
        else:
            fault = table.rows[entry.row].fault or f"{len(matches)} samples have the key '{entry.name}'"
            problems.append(f"{entry.origin}: {fault}")
    listed = set(keys)
    problems += [
        f"{record.origin}: has no row in {table.path}" for record in records if record.key not in listed
    ]
    return assemble("webdataset", found, concept_columns(table, options), options, problems, places=places)
