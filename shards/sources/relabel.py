"""Existing shards under new concepts, labels or splits. Their images or features are copied as they are."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from conceptry.shards.format.attributes import attributes, exclusive_groups, value_groups
from conceptry.shards.format.manifest import Manifest
from conceptry.shards.format.source import UNLABELLED, Source
from conceptry.shards.format.tars import Payload
from conceptry.shards.images import pixels
from conceptry.shards.reader import ShardSet, Split
from conceptry.shards.sources.changes import Changes
from conceptry.shards.sources.columns import (
    TableOptions,
    as_one,
    concept_columns,
    concept_positions,
    kept_columns,
    read_tables,
)
from conceptry.shards.sources.labelled import Entry, assemble
from conceptry.shards.sources.table import row_names, tables_at
from conceptry.shards.tables.concepts import ConceptColumns, ConceptOptions
from conceptry.shards.tables.table import Table, name_key
from conceptry.shards.writing.writer import EncodedSource
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)


def read_relabelled(shards: ShardSet, paths: Sequence[Path], options: TableOptions) -> EncodedSource:
    """What the tables give replaces what is stored. All else stays, unless `options.drop` names it."""
    shards.check()
    manifest, stored = shards.manifest, shards.everything()
    tables = read_tables(tables_at(paths), options)
    of_shards = {name_key(name) for concept in manifest.concepts for name in (concept.name, concept.group)}
    in_table = [
        n for n in options.drop if name_key(n) not in of_shards or any(t.find(n) is not None for t in tables)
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
        image: Any = partial(stored_payload, stored, at)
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
    source = assemble(manifest.source, entries, columns, options, problems, manifest.classes)
    changes, answers = Changes(shards, source), options.concept_options
    written = "split" in map(name_key, options.rename.values()) or any(
        part.find("split") is not None for part in tables
    )
    if split is not None and not written and options.split_names is None:
        changes.refuse_moves()
    if label is not None:
        changes.refuse_probabilities(table.path)
    if not (answers.blank or answers.minus_one == "unknown" or options.label_minus_one == "unlabelled"):
        changes.refuse_erasure()
    log.info("%s", "\n".join(changes.lines()))
    return derived(manifest, source)


def derived(manifest: Manifest, source: Source, **changes: Any) -> EncodedSource:
    """`source` has the payloads of `manifest`'s shards."""
    protocol = manifest.protocol | {"relabelled_from": manifest.fingerprint}
    kept = {key: getattr(manifest, key) for key in ("max_side", "pixel_range", "float_pixels", "annotator")}
    return EncodedSource(
        **vars(replace(source, protocol=protocol)), features=manifest.features, inherited=kept | changes
    )


def read_concept_table(stored: Split, path: Path, encoding: str | None = None) -> ConceptColumns:
    """A table's concepts, with a row for each stored sample. What it does not list is unknown."""
    options = TableOptions(concept_options=ConceptOptions(blank="unknown"), encoding=encoding)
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
    answers, concepts = options.concept_options, stored.manifest.concepts
    kinds = {
        "graded": list(answers.graded),
        "continuous": list(answers.continuous),
        "categorical": list(answers.categorical),
    }
    given = {name_key(name) for names in kinds.values() for name in names}
    for concept in attributes(concepts, list(value_groups(concepts))):
        listed = table.find(concept.name) is not None
        if concept.kind in kinds and listed and name_key(concept.name) not in given:
            kinds[concept.kind].append(concept.name)
    declared = replace(
        answers, graded=kinds["graded"], continuous=kinds["continuous"], categorical=kinds["categorical"]
    )
    drawn = options.val_fraction if table.find("split") is not None else options.val_fraction or 0.0
    return replace(options, concept_options=declared, val_fraction=drawn)


def _match(table: Table, stored: Split, problems: list[str]) -> dict[int, int]:
    """Each listed sample's row. A cell is its name, or an end of that, or a longer path that ends in it."""
    if table.find("image") is None and set(stored.names) <= set(row_names(table)):
        cells = row_names(table)
    else:
        cells = table.cells(
            table.require("image", "Name the column of samples with --rename 'COLUMN=image'.")
        )
    exact, loose = {name: [at] for at, name in enumerate(stored.names)}, defaultdict(list)
    folded = defaultdict(list)
    for at, name in enumerate(stored.names):
        folded[_endings(name)[0]].append(at)
        for ending in _endings(name):
            loose[ending].append(at)
    row_of: dict[int, int] = {}
    for row, ((origin, _, fault), cell) in enumerate(zip(table.rows, cells, strict=True)):
        whole, *shorter, _ = _endings(cell or "?")
        matches = (
            exact.get(cell) or loose.get(whole) or next((folded[end] for end in shorter if end in folded), [])
        )
        if fault or len(matches) != 1:
            problems.append(f"{origin}: " + (fault or f"{len(matches)} samples have the name '{cell}'"))
        elif row_of.setdefault(matches[0], row) != row:
            problems.append(f"{origin}: '{cell}' is also on {table.rows[row_of[matches[0]]].origin}")
    if not row_of:
        raise UserError(f"No row of {table.path} names a sample. Theirs are like '{stored.names[0]}'.")
    return row_of


def _endings(name: str) -> list[str]:
    """From the whole path down to the file's name, and then that without its suffix."""
    path = PurePosixPath(name.replace("\\", "/").casefold())
    endings = ["/".join(path.parts[start:]) for start in range(len(path.parts))]
    return [*endings, path.stem if path.suffix else ""]


def _merged_concepts(
    stored: Split, table: Table, new: ConceptColumns | None, row_of: dict[int, int], options: TableOptions
) -> ConceptColumns:
    old = np.where(stored.known, stored.concepts, np.float32("nan"))
    values = {concept: old[:, at] for at, concept in enumerate(stored.manifest.concepts)}
    dropped = set(map(name_key, options.drop))
    values = {
        c: column for c, column in values.items() if dropped.isdisjoint(map(name_key, (c.name, c.group)))
    }
    if new and row_of:
        samples, rows = list(row_of), list(row_of.values())
        words = {
            name_key(c.group) for c in new.concepts if c.name != c.group and table.find(c.group) is not None
        }
        known = defaultdict[str, Any](lambda: np.zeros(len(stored), bool))
        for concept in list(values):  # a categorical concept is replaced as a whole
            if name_key(concept.group) in words:
                known[name_key(concept.group)] |= ~np.isnan(values[concept])
        by_key = {name_key(concept.name): concept for concept in values}
        for at, concept in enumerate(new.concepts):
            earlier = by_key.pop(name_key(concept.name), None)
            if earlier is not None and earlier.kind == concept.kind:
                concept = earlier
            elif earlier is not None:
                values[concept] = values.pop(earlier)
            column = values.setdefault(concept, np.where(known[name_key(concept.group)], 0, np.nan))
            column[samples] = new.values[rows, at]
        answered = {name_key(c.group): ~np.isnan(new.values[rows, at]) for at, c in enumerate(new.concepts)}
        for concept in (other for other in by_key.values() if name_key(other.group) in words):
            values[concept][samples] = np.where(answered[name_key(concept.group)], 0, np.nan)
            if not np.nansum(values[concept]):
                del values[concept]
        for group in set(exclusive_groups(stored.manifest.concepts, [stored])) - {
            c.group for c in new.concepts if name_key(c.group) in words
        }:
            members = [at for at, c in enumerate(new.concepts) if name_key(c.group) == name_key(group)]
            switched = np.array(samples)[(new.values[rows][:, members] == 1).any(1)]
            for concept in (other for other in by_key.values() if other.group == group):
                values[concept][switched] = 0  # another of its values was switched on
    if not values:
        raise UserError("No concept would be left. Drop fewer.")
    return ConceptColumns(list(values), np.stack(list(values.values()), 1).astype(np.float32), {})


def stored_payload(split: Split, at: int) -> Payload:
    (data,) = split.payloads(np.array([at]))
    height, width, plain, digest = split.records[["height", "width", "plain_jpeg", "digest"]][at].tolist()
    return Payload(pixels.extension_of(data), data, height, width, plain, digest)
