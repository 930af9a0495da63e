"""Which class a written label means, and its row in a table that has one for each class."""

import re
from collections import defaultdict
from collections.abc import Sequence

from conceptry.shards.format.source import TRUTHS
from conceptry.shards.sources.labels.columns import plain_name
from conceptry.shards.sources.labels.entries import Entry
from conceptry.shards.tables.joined import joined_cell
from conceptry.shards.tables.list_cells import is_list
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.spelling import case_variants, is_ordinary_word
from conceptry.shards.tables.table import Table, name_key
from conceptry.utils.errors import UserError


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


def class_names(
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
    if (joined := joined_cell(origins)) and joined in new:
        raise UserError(
            f"{origins[joined]}: the label '{joined[:60]}' joins several findings, but a sample has one "
            "class. Under another name than 'label', that column gives a concept for each finding. Give the "
            "class, such as whether there is any finding, a column of its own."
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
    if {*names.values()} - {*known} and all(name in TRUTHS for name in names.values()):
        names = {label: TRUTHS[name] for label, name in names.items()}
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
