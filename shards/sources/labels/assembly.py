"""Turns a user's labels, splits and concept values, and the images they describe, into a `Source`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import JsonValue

from conceptry.shards.format.source import Sample, Source
from conceptry.shards.sources.labels.class_order import in_evident_order, in_given_order
from conceptry.shards.sources.labels.classes import class_names
from conceptry.shards.sources.labels.columns import plain_name
from conceptry.shards.sources.labels.entries import Entry
from conceptry.shards.sources.labels.split_names import split_named
from conceptry.shards.sources.labels.splitting import (
    assign_splits,
    shares_to_draw,
    undivided,
    with_folds,
    with_groups,
    with_named_splits,
)
from conceptry.shards.tables.concepts import ConceptColumns
from conceptry.shards.tables.numbers import MISSING
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.spelling import case_variants, is_ordinary_word, missing_words
from conceptry.utils.errors import UserError
from conceptry.utils.splits import drawn_splits
from conceptry.utils.text import natural_order


def assemble(
    kind: str,
    entries: Iterable[Entry],
    columns: ConceptColumns,
    options: TableOptions,
    problems: list[str],
    known_classes: Sequence[str] = (),
    places: Sequence[Path] = (),
    *,
    known_ordinal: bool = False,
) -> Source:
    """`known_classes` keep their spelling, and their order unless the options ask for another. With
    `known_ordinal`, that order rises. The names of `places` may tell of splits."""
    entries = with_named_splits(list(entries), options, places)
    unlabelled = _missing(entries, "label", options, known_classes)
    ungrouped = _missing(entries, "group", options)
    kept = []
    for entry in entries:
        if fault := columns.faults.get(entry.row) or _fault(entry, options, unlabelled, ungrouped):
            problems.append(fault)
        else:
            kept.append(entry._replace(split=options.split or (entry.split and split_named(entry.split))))
    kept = _with_plain_columns(kept, options)
    names = class_names(kept, options, known_classes, unlabelled)
    kept = undivided([entry._replace(label=names[entry.label]) for entry in with_folds(kept)], problems)
    # By name, so that sorting the table does not change the splits.
    kept.sort(key=lambda entry: entry.name)
    present = {entry.label for entry in kept if entry.label}
    if kept and not present:
        raise UserError(f"No sample has a label; the first is {kept[0].origin}. Fill in the column 'label'.")
    classes = [name for name in known_classes if name in present]
    classes += sorted(present - set(classes), key=natural_order)
    ordinal = known_ordinal or options.ordinal or options.class_order is not None
    if options.class_order is not None:
        classes = in_given_order(classes, options.class_order)
    elif ordinal and not (known_ordinal and present <= set(known_classes)):
        classes = in_evident_order(classes)
    label_of = {name: label for label, name in enumerate(classes)}
    shares = shares_to_draw({entry.split for entry in kept if entry.split}, options)
    kept = with_groups(kept, options, drawing=any(shares.values()))
    try:
        splits = assign_splits(kept, label_of, shares, options.seed)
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
        "minus_one": options.minus_one,
        "blank": options.blank or "unknown",
    }
    drawn = drawn_splits(**shares)
    return Source(kind, columns.concepts, classes, samples, protocol, problems, drawn, ordinal)


def _missing(
    entries: Sequence[Entry], role: str, options: TableOptions, known: Sequence[str] = ()
) -> set[str]:
    """The cells that leave the label or the group open."""
    cells = {getattr(entry, role) or "" for entry in entries} - set(known)
    return {"", *missing_words(cells, options, f"The column '{role}'")}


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
