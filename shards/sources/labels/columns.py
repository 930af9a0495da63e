"""Opens a user's tables as one, and sorts its columns into roles, kept columns and concepts."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from conceptry.shards.sources.labels.split_names import splits_in
from conceptry.shards.tables.categories import word_counts
from conceptry.shards.tables.concepts import ConceptColumns, read_concepts
from conceptry.shards.tables.identities import surely_people
from conceptry.shards.tables.list_cells import expand_lists
from conceptry.shards.tables.numbers import readings
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.predictions import refuse_predictions
from conceptry.shards.tables.table import Row, Table, name_key, plain_word, read_table
from conceptry.utils.errors import UserError
from conceptry.utils.text import tidy

log = logging.getLogger(__name__)
ROLES = ("image", "label", "split", "group", "fold")
_LIKELY_GROUP = "group by "  # begins the name of an added column; a user's names have no spaces by then


def plain_name(text: str, *, lower: bool = True) -> str:
    """One spelling for a class or group that a table may write as 'Cat' and 'cat', or as 3 and 3.0."""
    text = " ".join(tidy(text).split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text.lower() if lower else text)


def read_tables(paths: Sequence[Path], options: TableOptions, scratch: Path | None = None) -> list[Table]:
    """As they were saved. Images inside a table are unpacked under `scratch`."""
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("A table is given twice. Give each once.")
    expected = [*ROLES, "file_name", *options.rename]
    tables = [
        read_table(path, expected, options.sheet, scratch and scratch / str(at), encoding=options.encoding)
        for at, path in enumerate(paths)
    ]
    for table in tables:
        refuse_predictions(table, options.rename)
    return tables


def open_table(path: Path, options: TableOptions) -> Table:
    return as_one(read_tables([path], options), options)


def as_one(tables: Sequence[Table], options: TableOptions) -> Table:
    """Their rows in turn, with the columns edited. Several take their splits from their names."""
    table = edit_columns(_joined(tables), options)
    if len(tables) == 1 or options.split:
        return table
    root = os.path.commonpath([part.path.absolute().parent for part in tables])
    at = table.find("split")
    written, cells = iter([""] * len(table.rows) if at is None else table.cells(at)), []
    for part in tables:
        splits = [next(written) for _ in part.rows]
        if not set(splits) - {"", "?"}:
            splits = ["" if options.split_names == "ignore" else _split_of(part.path, root)] * len(splits)
        cells.append(splits)
    unnamed = [part.path for part, splits in zip(tables, cells, strict=True) if not any(splits)]
    if unnamed and len(unnamed) < len(tables):
        raise UserError(
            f"The other tables have splits, but {unnamed[0]} has none in its name. Put train, val or test "
            "there, or give it a column 'split'."
        )
    return table if unnamed else table.with_column("split", (cell for splits in cells for cell in splits))


def _split_of(path: Path, root: str) -> str:
    named = splits_in(path.absolute().relative_to(root).with_suffix("").as_posix())
    if len(set(named)) > 1:
        raise UserError(
            f"The name {path} mentions both {named[0]} and {named[-1]}. Rename it, or give it a column "
            "'split'."
        )
    return named[0] if named else ""


def _joined(tables: Sequence[Table]) -> Table:
    """Columns are matched by name. A test set may lack some, which are then unknown."""
    if len(tables) == 1:
        return tables[0]
    widest, rows = max(tables, key=lambda table: len(table.columns)), []
    for table in tables:
        if extra := [name for name in table.columns if widest.find(name) is None]:
            raise UserError(
                f"{table.path} has a column '{extra[0]}', which {widest.path} lacks. Name them alike."
            )
        places = [table.find(name) for name in widest.columns]
        if lacking := [name for name, at in zip(widest.columns, places, strict=True) if at is None]:
            log.warning(
                "%s has no column %s, so its rows are unknown there.", table.path, ", ".join(lacking[:10])
            )
        rows += [
            row._replace(cells=["?" * (not row.fault) if at is None else row.cells[at] for at in places])
            for row in table.rows
        ]
    return replace(widest, rows=rows, delimiter=max(table.delimiter for table in tables))


def edit_columns(table: Table, options: TableOptions) -> Table:
    """Renames and drops columns. Names become lower_case, so that their spelling cannot alter the shards."""
    columns = list(table.columns)
    for old, new in options.rename.items():
        columns[table.require(old)] = new
    dropped = {at for at, name in enumerate(columns) if name == table.columns[at] and _is_index(table, at)}
    if "image" not in (keys := list(map(name_key, columns))) and "file_name" in keys:
        columns[keys.index("file_name")] = "image"  # as an imagefolder calls it
    for name in options.drop:
        found = set(table.positions.get(name_key(name), ()))
        dropped |= found or {table.require(name)}
    kept = [at for at in range(len(columns)) if at not in dropped]
    rows = (
        [row._replace(cells=[row.cells[at] for at in kept]) for row in table.rows] if dropped else table.rows
    )
    edited = replace(table, columns=[plain_word(columns[at]) for at in kept], rows=rows)
    for column in edited.columns:
        edited.find(column)  # refuses two columns of one name
    if not options.guess_groups or edited.find("group") is not None:
        return edited
    aside = {table.columns[at]: table.cells(at) for at in sorted(dropped) if not table.is_unnamed(at)}
    aside |= {name: edited.cells(at) for name in options.keep if (at := edited.find(name)) is not None}
    return _with_likely_group(edited, aside)


def _with_likely_group(table: Table, aside: Mapping[str, list[str]]) -> Table:
    """People leak between splits just as well when their column is dropped or only kept."""
    if not aside or (label := table.find("label")) is None:
        return table
    labels, counts = table.cells(label), {name: word_counts(cells) for name, cells in aside.items()}
    likely = [name for name in aside if surely_people(name, counts[name], aside[name], labels)]
    if not likely:
        return table
    name = min(likely, key=lambda name: len(counts[name]))  # patients, rather than their lesions
    cells = (cell if cell.casefold() in counts[name] else "" for cell in aside[name])
    return table.with_column(_LIKELY_GROUP + name, cells)


def likely_group(table: Table) -> tuple[str, int] | None:
    """The name of a kept or dropped column that holds people or the like, and where its values are."""
    added = (at for at, name in enumerate(table.columns) if name.startswith(_LIKELY_GROUP))
    return next(((table.columns[at].removeprefix(_LIKELY_GROUP), at) for at in added), None)


def _is_index(table: Table, position: int) -> bool:
    """Unnamed row numbers. Where nothing else could name the classes of a class table, they do."""
    if not table.is_unnamed(position):
        return False
    cells = [plain_name(row.cells[position]) for row in table.rows if not row.fault and row.cells[position]]
    if not all(cell.isdecimal() for cell in cells) or len(set(cells)) <= min(2, len(cells) - 1):
        return False
    has_role = any(name_key(column) in (*ROLES, "class") for column in table.columns)
    return (
        has_role or position > 0 or any(not readings(cell) for row in table.rows for cell in row.cells[1:2])
    )


def kept_columns(table: Table, options: TableOptions) -> dict[str, int]:
    """What is stored with each sample as text, by name."""
    kept = {table.columns[at]: at for at in map(table.require, options.keep)}
    kept |= {} if (group := table.find("group")) is None else {"group": group}
    return kept | ({} if (fold := _fold_column(table, options)) is None else {"fold": fold})


def _fold_column(table: Table, options: TableOptions) -> int | None:
    """A fold may also be one of skin, answered with yes or no."""
    if (at := table.find("fold")) is None or "fold" in map(name_key, [*options.graded, *options.categorical]):
        return None
    answers = {cell for cell in table.cells(at) if cell and not re.search(r"\d", cell)}
    return None if len(answers) > 1 and all(map(readings, answers)) else at


def concept_positions(table: Table, options: TableOptions, besides: Iterable[int] = ()) -> list[int]:
    roles = (table.find(role) for role in ROLES if role != "fold")
    taken = {*besides, *roles, *kept_columns(table, options).values()}
    taken |= {likely[1]} if (likely := likely_group(table)) else set()
    return [at for at in range(len(table.columns)) if at not in taken]


def concept_columns(table: Table, options: TableOptions, besides: Sequence[int] = ()) -> ConceptColumns:
    positions = concept_positions(table, options, besides)
    if not positions:
        raise UserError(
            f"{table.path} has no concepts. Add a column for each, such as 'has_wings' with 0 or 1."
        )
    if name := next((table.columns[at] for at in positions if table.is_unnamed(at)), None):
        raise UserError(
            f"{table.path}: {name} has values but no name. Name it with --rename {name}=NAME, "
            f"or leave it out with --drop {name}."
        )
    # Totals, units and notes are reported as rows, and must not decide what kind a column is.
    for role in ("image", "label") if options.skip_unlabelled or besides else ("image",):
        if (at := table.find(role)) is not None:
            blank, fault = [""] * len(table.columns), f"the {role} is empty"
            rows = [
                row if row.fault or row.cells[at] else Row(row.origin, blank, fault) for row in table.rows
            ]
            table = replace(table, rows=rows)
    return read_concepts(*expand_lists(table, positions, options), options)
