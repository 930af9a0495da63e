"""Existing shards under new concepts, labels or splits. Their images or features are copied as they are."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.attributes import attributes, exclusive_groups, value_groups
from conceptry.shards.format.source import UNLABELLED, Concept
from conceptry.shards.reader import ShardSet, Split
from conceptry.shards.sources.corrected import read_corrected
from conceptry.shards.sources.feature_table import row_names
from conceptry.shards.sources.files.tables import tables_at
from conceptry.shards.sources.labels.assembly import assemble
from conceptry.shards.sources.labels.columns import (
    as_one,
    concept_columns,
    concept_positions,
    kept_columns,
    read_tables,
)
from conceptry.shards.sources.labels.entries import Entry
from conceptry.shards.sources.relabel_changes import Changes
from conceptry.shards.sources.stored import StoredImage, derived
from conceptry.shards.tables.concepts import ConceptColumns
from conceptry.shards.tables.corrections import holds_corrections
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.sample_names import SampleNames
from conceptry.shards.tables.table import Table, name_key
from conceptry.shards.writing.encoded import EncodedSource
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)


def read_relabelled(
    shards: ShardSet, paths: Sequence[Path], options: TableOptions, images: Path | None = None
) -> EncodedSource:
    """What the tables give replaces what is stored. All else stays, unless `options.drop` names it."""
    shards.check()
    tables = read_tables(tables_at(paths), options)
    if any(map(holds_corrections, tables)):
        return read_corrected(shards, tables, options, images)
    if images:
        raise UserError(
            "--images adds images from a file of corrections, with the columns image, concept and value. "
            "Leave it out."
        )
    manifest, stored = shards.manifest, shards.everything()
    of_shards = {name_key(name) for concept in manifest.concepts for name in (concept.name, concept.group)}
    in_table = [
        name
        for name in options.drop
        if name_key(name) not in of_shards or any(part.find(name) is not None for part in tables)
    ]
    table, problems = as_one(tables, replace(options, drop=in_table)), list[str]()
    options = _as_stored(options, table, stored)
    row_of = _match(table, stored, problems)
    given = concept_columns(table, options) if concept_positions(table, options) else None
    if given:  # a bad row must not take its sample with it
        problems += [given.faults[row] for row in row_of.values() if row in given.faults]
        row_of = {sample: row for sample, row in row_of.items() if row not in given.faults}
    if unlisted := len(stored) - len(row_of):
        log.info("%d sample(s) have no row in the table, and stay as they are.", unlisted)
    label, split, kept = table.find("label"), table.find("split"), kept_columns(table, options)
    splits = [name for name in shards.splits for _ in range(len(shards.split(name)))]
    entries = []
    for at, (name, stored_label) in enumerate(zip(stored.names, stored.labels.tolist(), strict=True)):
        image = StoredImage(stored, at)
        texts = dict.fromkeys(kept, "") | {key: column[at] for key, column in stored.columns.items()}
        entry = Entry(
            name,
            image,
            "stored sample",
            "" if stored_label == UNLABELLED else manifest.classes[stored_label],
            at,
            splits[at],
            texts,
        )
        if at in row_of:
            origin, cells, _ = table.rows[row_of[at]]
            entry = entry._replace(
                origin=origin,
                label=entry.label if label is None else cells[label],
                split=entry.split if split is None else cells[split],
                columns=texts | {key: cells[column] for key, column in kept.items()},
            )
        entries.append(entry)
    columns = _merged_concepts(stored, table, given, row_of, options)
    source = assemble(
        manifest.source, entries, columns, options, problems, manifest.classes, known_ordinal=manifest.ordinal
    )
    changes = Changes(shards, source)
    written = "split" in map(name_key, options.rename.values()) or any(
        part.find("split") is not None for part in tables
    )
    if split is not None and not written and options.split_names is None:
        changes.refuse_moves()
    if label is not None:
        changes.refuse_probabilities(table.path)
    if not (options.blank or options.minus_one == "unknown" or options.label_minus_one == "unlabelled"):
        changes.refuse_erasure()
    log.info("%s", "\n".join(changes.lines()))
    return derived(manifest, source)


def read_concept_table(stored: Split, path: Path, encoding: str | None = None) -> ConceptColumns:
    """A table's concepts, with a row for each stored sample. What it does not list is unknown."""
    options = TableOptions(blank="unknown", encoding=encoding)
    problems: list[str] = []
    table = as_one(read_tables(tables_at(path), options), options)
    row_of, listed = _match(table, stored, problems), concept_columns(table, options)
    if problems := [*problems, *listed.faults.values()]:
        raise UserError("\n  ".join([f"Mend these {len(problems):,} row(s) of {path}:", *problems[:20]]))
    values = np.full((len(stored), len(listed.concepts)), np.nan, np.float32)
    values[list(row_of)] = listed.values[list(row_of.values())]
    return ConceptColumns(listed.concepts, values, {})


def _as_stored(options: TableOptions, table: Table, stored: Split) -> TableOptions:
    """A few corrected rows cannot tell a concept's kind again, and are no reason to draw splits."""
    concepts = stored.manifest.concepts
    kinds = {
        "graded": list(options.graded),
        "continuous": list(options.continuous),
        "categorical": list(options.categorical),
    }
    given = {name_key(name) for names in kinds.values() for name in names}
    exclusive, joined = exclusive_groups(concepts, [stored]), {}
    for concept in attributes(concepts, list(value_groups(concepts))):
        if table.find(concept.name) is None or name_key(concept.name) in given:
            continue
        if concept.values and concept.name not in exclusive:
            joined[concept.name] = concept.values
        elif concept.kind in kinds:
            kinds[concept.kind].append(concept.name)
    drawn = options.val_fraction if table.find("split") is not None else options.val_fraction or 0.0
    return replace(
        options,
        graded=kinds["graded"],
        continuous=kinds["continuous"],
        categorical=kinds["categorical"],
        joined=joined,
        val_fraction=drawn,
    )


def _match(table: Table, stored: Split, problems: list[str]) -> dict[int, int]:
    """Each listed sample's row."""
    if table.find("image") is None and set(stored.names) <= set(row_names(table)):
        cells = row_names(table)
    else:
        cells = table.cells(
            table.require("image", "Name the column of samples with --rename 'COLUMN=image'.")
        )
    names = SampleNames(stored.names)
    row_of: dict[int, int] = {}
    for row, ((origin, _, fault), cell) in enumerate(zip(table.rows, cells, strict=True)):
        matches = names.matches(cell)
        if fault or len(matches) != 1:
            problems.append(f"{origin}: " + (fault or f"{len(matches)} samples have the name '{cell}'"))
        elif row_of.setdefault(matches[0], row) != row:
            problems.append(f"{origin}: '{cell}' is also on {table.rows[row_of[matches[0]]].origin}")
    if not row_of:
        raise UserError(f"No row of {table.path} names a sample. Theirs are like '{stored.names[0]}'.")
    return row_of


def _merged_concepts(
    stored: Split, table: Table, new: ConceptColumns | None, row_of: dict[int, int], options: TableOptions
) -> ConceptColumns:
    old = np.where(stored.known, stored.concepts, np.float32("nan"))
    dropped = set(map(name_key, options.drop))
    columns = {
        concept: old[:, position]
        for position, concept in enumerate(stored.manifest.concepts)
        if dropped.isdisjoint(map(name_key, (concept.name, concept.group)))
    }
    if new and row_of:
        _overwrite(columns, stored, table, new, row_of)
    if not columns:
        raise UserError("No concept would be left. Drop fewer.")
    values = np.stack(list(columns.values()), 1).astype(np.float32)
    concepts = [concept.covering(column) for concept, column in zip(columns, values.T, strict=True)]
    return ConceptColumns(concepts, values, {})


def _overwrite(
    columns: dict[Concept, NDArray[Any]],
    stored: Split,
    table: Table,
    new: ConceptColumns,
    row_of: dict[int, int],
) -> None:
    """Writes the table's values into the stored `columns`. A categorical concept keeps one value a sample."""
    samples, given = np.array(list(row_of)), new.values[list(row_of.values())]
    members = defaultdict(list)  # the columns of `given`, by the key of their group
    for position, concept in enumerate(new.concepts):
        members[name_key(concept.group)].append(position)
    # A categorical concept that the table gives as one column of words is replaced as a whole.
    in_words = {
        name_key(concept.group)
        for concept in new.concepts
        if concept.name != concept.group and table.find(concept.group) is not None
    }
    known = defaultdict[str, Any](lambda: np.zeros(len(stored), bool))
    for concept, column in columns.items():
        if name_key(concept.group) in in_words:
            known[name_key(concept.group)] |= ~np.isnan(column)

    unlisted = {name_key(concept.name): concept for concept in columns}
    for position, concept in enumerate(new.concepts):
        earlier = unlisted.pop(name_key(concept.name), None)
        if earlier is not None and earlier.kind == concept.kind:
            concept = earlier
        elif earlier is not None:
            columns[concept] = columns.pop(earlier)
        column = columns.setdefault(concept, np.where(known[name_key(concept.group)], 0, np.nan))
        column[samples] = given[:, position]

    exclusive = set(exclusive_groups(stored.manifest.concepts, [stored]))
    switched_on = {group: (given[:, positions] == 1).any(1) for group, positions in members.items()}
    for concept in unlisted.values():
        group, column = name_key(concept.group), columns[concept]
        if group in in_words:
            column[samples] = np.where(np.isnan(given[:, members[group][-1]]), np.nan, 0)
            if not np.nansum(column):
                del columns[concept]
        elif concept.group in exclusive and group in switched_on:
            column[samples[switched_on[group]]] = 0  # another of its values was switched on
