"""Gives each entry its split: the one that the data names, or else a drawn one that keeps groups whole."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from conceptry.shards.sources.labels.entries import Entry
from conceptry.shards.sources.labels.groups import by_likely_group, by_subfolder
from conceptry.shards.sources.labels.split_names import split_named, splits_by_path
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from conceptry.utils.splits import draw_splits
from conceptry.utils.text import natural_order

log = logging.getLogger(__name__)
_DEFAULT_SHARES = {"val": 0.1, "test": 0.2}


def with_named_splits(entries: list[Entry], options: TableOptions, places: Sequence[Path]) -> list[Entry]:
    if options.split or any(entry.split is not None for entry in entries):
        return entries
    named = [entry for entry in entries if entry.name and (entry.label or not options.skip_unlabelled)]
    paths, labels = [entry.name for entry in named], [entry.label for entry in named]
    if (splits := splits_by_path(paths, labels, options.split_names, places)) is None:
        return entries
    log.info("The splits follow the names in the paths. --split-names ignore draws them instead.")
    split_of = dict(zip(paths, splits, strict=True))
    return [entry._replace(split=split_of.get(entry.name, "train")) for entry in entries]


def with_folds(entries: list[Entry]) -> list[Entry]:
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


def undivided(entries: list[Entry], problems: list[str]) -> list[Entry]:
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


def shares_to_draw(given: set[str], options: TableOptions) -> dict[str, float]:
    """What to draw. Data with splits of its own gets a validation split, but a test split only on request."""
    shares = {}
    for split, asked in [("val", options.val_fraction), ("test", options.test_fraction)]:
        if split in given and asked:
            raise UserError(f"The data has a {split} split of its own. Leave out --{split}-fraction.")
        wanted = not given or (split == "val" and "train" in given and split not in given)
        shares[split] = asked if asked is not None else _DEFAULT_SHARES[split] if wanted else 0.0
    return shares


def with_groups(entries: list[Entry], options: TableOptions, *, drawing: bool) -> list[Entry]:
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


def assign_splits(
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
