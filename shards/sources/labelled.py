"""Turns a user's labels, splits and concept values, and the images they describe, into a `Source`."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue

from conceptry.shards.format.source import ImageRef, Sample, Source
from conceptry.shards.sources.columns import TableOptions, kept_columns, likely_group, plain_name
from conceptry.shards.sources.groups import by_likely_group, by_subfolder
from conceptry.shards.sources.split_names import split_named, splits_by_path
from conceptry.shards.tables.concepts import ConceptColumns
from conceptry.shards.tables.lists import is_list
from conceptry.shards.tables.numbers import MISSING
from conceptry.shards.tables.spelling import case_variants, is_ordinary_word, missing_words
from conceptry.shards.tables.table import Table, name_key
from conceptry.utils.errors import UserError
from conceptry.utils.splits import draw_splits, drawn_splits, natural_order

log = logging.getLogger(__name__)
_TRUTHS = {"0": "0", "no": "0", "false": "0", "1": "1", "yes": "1", "true": "1"}
_DEFAULT_SHARES = {"val": 0.1, "test": 0.2}


class Entry(NamedTuple):
    """An image with its labels as they were written."""

    name: str
    image: ImageRef
    origin: str
    label: str  # empty if there is none
    row: int  # of the concept values
    split: str | None = None
    columns: Mapping[str, str] = {}
    likely_group: tuple[str, str] | None = None  # a kept or dropped column that holds people, and its cell

    @property
    def group(self) -> str | None:
        return self.columns.get("group")


def row_entries(table: Table, images: Iterable[tuple[str, ImageRef]], options: TableOptions) -> list[Entry]:
    """For a table with a row for each image, given each row's name and image."""
    label = table.require("label", "Name the column of classes with --rename 'COLUMN=label'.")
    split, kept, likely = table.find("split"), kept_columns(table, options), likely_group(table)
    return [
        Entry(
            *(name, image, origin, cells[label], row),
            None if split is None else cells[split],
            {key: cells[at] for key, at in kept.items()},
            likely and (likely[0], plain_name(cells[likely[1]])),
        )
        for row, ((origin, cells, _), (name, image)) in enumerate(zip(table.rows, images, strict=True))
    ]


def class_column(table: Table) -> int:
    """In a class-by-concept table."""
    return next((at for name in ("label", "class") if (at := table.find(name)) is not None), 0)


def class_key(name: str) -> str:
    return name_key(plain_name(name))


def class_entries(
    table: Table, entries: Sequence[Entry], options: TableOptions, problems: list[str]
) -> list[Entry]:
    """Points each entry at its class's row. Those whose class has none are added to `problems`."""
    names = table.cells(class_column(table))
    if options.letter_case != "keep":
        _check_letter_case(entries, options)

    def key_of(name: str) -> str:
        return plain_name(name, lower=False) if options.letter_case == "keep" else class_key(name)

    row_of: dict[str, int] = {}
    for at, (row, name) in enumerate(zip(table.rows, names, strict=True)):
        if row.fault:
            raise UserError(f"{row.origin}: {row.fault}.")
        if (first := row_of.setdefault(key_of(name), at)) != at:
            raise UserError(f"{row.origin}: class '{name}' is also on {table.rows[first].origin}. Keep one.")
    found = []
    for entry in entries:
        if (match := row_of.get(key_of(entry.label))) is None:
            problems.append(f"{entry.origin}: class '{entry.label}' has no row in {table.path}")
        else:
            found.append(entry._replace(label=names[match], row=match))
    used = {entry.row for entry in found}
    problems += [
        f"{table.rows[at].origin}: class '{names[at]}' has no images"
        for at in row_of.values()
        if at not in used
    ]
    return found


def assemble(
    kind: str,
    entries: Iterable[Entry],
    columns: ConceptColumns,
    options: TableOptions,
    problems: list[str],
    known_classes: Sequence[str] = (),
    places: Sequence[Path] = (),
) -> Source:
    """`known_classes` keep their spelling and their order. The names of `places` may tell of splits."""
    entries = _with_named_splits(list(entries), options, places)
    unlabelled = _missing(entries, "label", options, known_classes)
    ungrouped = _missing(entries, "group", options)
    kept = []
    for entry in entries:
        if fault := columns.faults.get(entry.row) or _fault(entry, options, unlabelled, ungrouped):
            problems.append(fault)
        else:
            kept.append(entry._replace(split=options.split or (entry.split and split_named(entry.split))))
    kept = _with_plain_columns(kept, options)
    names = _class_names(kept, options, known_classes, unlabelled)
    kept = _undivided([entry._replace(label=names[entry.label]) for entry in _with_folds(kept)], problems)
    # By name, so that sorting the table does not change the splits.
    kept.sort(key=lambda entry: entry.name)
    present = {entry.label for entry in kept if entry.label}
    if kept and not present:
        raise UserError(f"No sample has a label; the first is {kept[0].origin}. Fill in the column 'label'.")
    classes = [name for name in known_classes if name in present]
    classes += sorted(present - set(classes), key=natural_order)
    label_of = {name: label for label, name in enumerate(classes)}
    shares = _shares({entry.split for entry in kept if entry.split}, options)
    kept = _with_groups(kept, options, drawing=any(shares.values()))
    try:
        splits = _splits(kept, label_of, shares, options.seed)
    except UserError as error:
        raise UserError("\n".join([str(error), *problems[:20]])) from None
    samples = [
        Sample(
            entry.name,
            entry.image,
            label_of.get(entry.label),
            columns.values[entry.row],
            split,
            entry.origin,
            entry.columns,
        )
        for entry, split in zip(kept, splits, strict=True)
    ]
    protocol: dict[str, JsonValue] = {f"{name}_fraction": share for name, share in shares.items()}
    protocol |= {
        "seed": options.seed,
        "split_by_group": any(entry.group for entry in kept),
        "minus_one": options.concept_options.minus_one,
        "blank": options.concept_options.blank or "unknown",
    }
    return Source(kind, columns.concepts, classes, samples, protocol, problems, drawn_splits(**shares))


def _with_named_splits(entries: list[Entry], options: TableOptions, places: Sequence[Path]) -> list[Entry]:
    if options.split or any(entry.split is not None for entry in entries):
        return entries
    named = [entry for entry in entries if entry.name and (entry.label or not options.skip_unlabelled)]
    paths, labels = [entry.name for entry in named], [entry.label for entry in named]
    if (splits := splits_by_path(paths, labels, options.split_names, places)) is None:
        return entries
    log.info("The splits follow the names in the paths. --split-names ignore draws them instead.")
    split_of = dict(zip(paths, splits, strict=True))
    return [entry._replace(split=split_of.get(entry.name, "train")) for entry in entries]


def _missing(
    entries: Sequence[Entry], role: str, options: TableOptions, known: Sequence[str] = ()
) -> set[str]:
    """The cells that leave the label or the group open."""
    cells = {getattr(entry, role) or "" for entry in entries} - set(known)
    return {"", *missing_words(cells, options.spelling, f"The column '{role}'")}


def _with_plain_columns(entries: list[Entry], options: TableOptions) -> list[Entry]:
    """In lower case, but for a column whose codes, such as Aa and aa, differ by nothing else."""
    cased = set()
    for key in {key for entry in entries for key in entry.columns}:
        variants = case_variants({entry.columns.get(key, "") for entry in entries})
        codes = [found for found in variants if not is_ordinary_word(found)]
        if variants and options.letter_case == "keep":
            cased.add(key)
        elif codes and options.letter_case is None and key != "group":  # to join two groups leaks nothing
            raise UserError(
                f"The column '{key}' has '{codes[0][0]}' and '{codes[0][1]}', which differ only in letter "
                "case. Pass --letter-case keep for two values, or --letter-case ignore for one."
            )
    return [
        entry._replace(
            columns={key: plain_name(text, lower=key not in cased) for key, text in entry.columns.items()}
        )
        for entry in entries
    ]


def _with_groups(entries: list[Entry], options: TableOptions, *, drawing: bool) -> list[Entry]:
    """Where the data has no column 'group', but shows who is who in another way."""
    if not entries or any(entry.group is not None for entry in entries):
        return entries
    splits, groups = [entry.split for entry in entries], None
    if likely := entries[0].likely_group:
        groups = by_likely_group(likely[0], [(entry.likely_group or likely)[1] for entry in entries], splits)
    if options.subfolders == "group" or (drawing and groups is None and isinstance(entries[0].image, Path)):
        paths, labels = [entry.name for entry in entries], [entry.label for entry in entries]
        groups = by_subfolder(paths, labels, splits, options.subfolders)
    if groups is None:
        return entries
    return [
        entry._replace(columns={**entry.columns, "group": group})
        for entry, group in zip(entries, groups, strict=True)
    ]


def _fault(entry: Entry, options: TableOptions, unlabelled: set[str], ungrouped: set[str]) -> str | None:
    for role, cell, missing in [
        ("image", entry.name, not entry.name or entry.name.casefold() in MISSING),
        ("label", entry.label, options.skip_unlabelled and entry.label in unlabelled),
        ("group", entry.group, entry.group in ungrouped),
    ]:
        if missing:
            return f"{entry.origin}: the {role} is " + (f"'{cell}', which means missing" if cell else "empty")
    split = options.split or (entry.split and split_named(entry.split))
    if entry.split is not None and not split:
        return f"{entry.origin}: the split is '{entry.split}', not train, val or test"
    fold = entry.columns.get("fold")
    if fold is not None and split != "test" and plain_name(fold) in {"", "-1", *MISSING}:
        return f"{entry.origin}: the fold is '{fold}'; give it one, or the split test"
    return None


def _class_names(
    entries: Sequence[Entry], options: TableOptions, known: Sequence[str], unlabelled: set[str]
) -> dict[str, str]:
    """The class of each label as it was written; an empty one for an unlabelled sample."""
    origins = {entry.label: entry.origin for entry in reversed(entries)}
    new = origins.keys() - set(known) - unlabelled
    if listed := sorted(
        label for label in new if is_list(label) or re.fullmatch(r"[01](,? +[01])+|[01](,[01]){2,}", label)
    ):
        raise UserError(
            f"{origins[listed[0]]}: the label '{listed[0][:60]}' is a list, but a sample has one class. Give "
            "the class's name or number there, and put lists in a column 'concepts'."
        )
    _check_letter_case([entry for entry in entries if entry.label in new], options)
    lower, by_key = options.letter_case != "keep", {class_key(name): name for name in known}
    names = {label: plain_name(label, lower=lower) for label in new}
    if lower:
        names = {label: by_key.get(class_key(label), name) for label, name in names.items()}
    names |= {label: label for label in origins.keys() & set(known)}
    found = set(names.values())
    if options.label_minus_one == "unlabelled":
        names = {label: name for label, name in names.items() if name != "-1"}
    elif (
        not options.label_minus_one
        and "-1" in found - {*known}
        and found != {"-1", "1"}
        and "-2" not in found
    ):
        first = next(origins[label] for label, name in names.items() if name == "-1")
        raise UserError(
            f"{first}: the label is -1, which could mean unlabelled, or be a class. "
            "Pass --label-minus-one unlabelled or --label-minus-one class."
        )
    if {*names.values()} - {*known} and all(name in _TRUTHS for name in names.values()):
        names = {label: _TRUTHS[name] for label, name in names.items()}
    return dict.fromkeys(origins, "") | names


def _check_letter_case(entries: Sequence[Entry], options: TableOptions) -> None:
    """Polish and polish may be two classes, unless each split keeps to one of them."""
    splits_of = defaultdict(set)
    for label, split in {(entry.label, entry.split) for entry in entries}:
        splits_of[plain_name(label, lower=False)].add(split)
    for spellings in case_variants(splits_of) if options.letter_case is None else ():
        uses = [split for spelt in spellings for split in splits_of[spelt]]
        if len(set(uses)) < len(uses) or not is_ordinary_word(spellings):
            raise UserError(
                f"The classes '{spellings[0]}' and '{spellings[1]}' differ only in letter case. "
                "Pass --letter-case keep for two classes, or --letter-case ignore for one."
            )


def _with_folds(entries: list[Entry]) -> list[Entry]:
    """Unless the data has a validation split, the first fold is that."""
    folds = {entry.columns["fold"] for entry in entries if "fold" in entry.columns and entry.split != "test"}
    if not folds:
        return entries
    if any(map(split_named, folds)):
        raise UserError("The column 'fold' holds the names of splits. Pass --rename fold=split.")
    log.info("The column 'fold' gives %d folds. data.fold=1/%d trains on the first.", len(folds), len(folds))
    if len(folds) < 2 or any(entry.split == "val" for entry in entries):
        return entries
    first = min(folds, key=natural_order)
    return [
        entry
        if entry.split == "test"
        else entry._replace(split="val" if entry.columns["fold"] == first else "train")
        for entry in entries
    ]


def _splits(
    entries: Sequence[Entry], label_of: Mapping[str, int], shares: Mapping[str, float], seed: int
) -> list[str]:
    """Unlabelled samples cannot be scored, so none is drawn out of training but with its group."""
    units = [entry.group or entry.name for entry in entries]
    labelled = {unit for unit, entry in zip(units, entries, strict=True) if entry.label}
    places = [at for at, unit in enumerate(units) if unit in labelled]
    splits = [entry.split or "train" for entry in entries]
    labels, given = [label_of.get(entries[at].label, -1) for at in places], [splits[at] for at in places]
    drawn = draw_splits(labels, given, **shares, seed=seed, groups=[units[at] for at in places])
    for at, split in zip(places, drawn, strict=True):
        splits[at] = split
    return splits


def _undivided(entries: list[Entry], problems: list[str]) -> list[Entry]:
    splits_of = defaultdict(set)
    for entry in entries:
        if entry.group and entry.split:
            fold = entry.columns.get("fold") if entry.split != "test" else None
            splits_of[entry.group].add(entry.split if fold is None else f"{entry.split} (fold {fold})")
    divided = {group: " and ".join(sorted(splits)) for group, splits in splits_of.items() if len(splits) > 1}
    problems += [
        f"{entry.origin}: group '{entry.group}' is divided between {divided[entry.group]}"
        for entry in entries
        if entry.group in divided
    ]
    return [entry for entry in entries if entry.group not in divided]


def _shares(given: set[str], options: TableOptions) -> dict[str, float]:
    """What to draw. Data with splits of its own gets a validation split, but a test split only on request."""
    shares = {}
    for split, asked in [("val", options.val_fraction), ("test", options.test_fraction)]:
        if split in given and asked:
            raise UserError(f"The data has a {split} split of its own. Leave out --{split}-fraction.")
        wanted = not given or (split == "val" and "train" in given and split not in given)
        shares[split] = asked if asked is not None else _DEFAULT_SHARES[split] if wanted else 0.0
    return shares
