"""Cells that hold a list or an object, as JSON, Python or NumPy print them, or findings that are joined by
bars. Each item becomes a column."""

import re
from collections.abc import Sequence
from dataclasses import replace

from conceptry.shards.format.source import MOST_CONCEPTS
from conceptry.shards.tables.categories import UNKNOWN
from conceptry.shards.tables.cells import cell_text, parse_json
from conceptry.shards.tables.joined import findings, is_joined
from conceptry.shards.tables.numbers import MISSING, readings
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.table import Table, name_key, plain_word
from conceptry.utils.errors import UserError
from conceptry.utils.text import tidy

_QUOTED = r""""([^"]*)"|'([^']*)'"""
_SPACED = rf"(?:(?:{_QUOTED}|[-+.\d][^\s,;]*+|True|False|nan)\s*+|\s++)*+"


def is_list(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "{}") or (cell[:1] + cell[-1:] == "()" and "," in cell)


def expand_lists(table: Table, positions: Sequence[int], options: TableOptions) -> tuple[Table, list[int]]:
    """The table with a new column for each item, and `positions` with those in place of their lists."""
    columns, expanded, sources = list(table.columns), [], dict[str, str]()
    added: list[list[str]] = [[] for _ in table.rows]
    categorical = {table.find(name) for name in options.categorical}
    joined = {table.find(name): words for name, words in options.joined.items()}
    for position in positions:
        given = (row.cells[position] for row in table.rows if not _is_missing(row.cells[position]))
        if is_list(next(given, "")):
            items, absent = _items(table, position)
        elif position not in categorical and (position in joined or is_joined(table.cells(position))):
            items, absent = _joined_items(table, position, joined.get(position, ()), options), "0"
        else:
            expanded.append(position)
            continue
        names = list(dict.fromkeys(name for row in items for name in row or ()))
        names = sorted(names) if absent == "0" else names
        if len(expanded) + len(names) > MOST_CONCEPTS:
            raise UserError(
                f"{table.path}: its lists make more than the limit of {MOST_CONCEPTS:,} concepts."
            )
        expanded += range(len(columns), len(columns) + len(names))
        columns += names
        sources |= dict.fromkeys(names, table.columns[position])
        for cells, row in zip(added, items, strict=True):
            cells += ["?" if row is None else row.get(name, absent) for name in names]
    if len(columns) == len(table.columns):
        return table, expanded
    rows = [row._replace(cells=row.cells + cells) for row, cells in zip(table.rows, added, strict=True)]
    return replace(table, columns=columns, rows=rows, sources=sources), expanded


def _is_missing(cell: str) -> bool:
    return not cell or cell.casefold() in MISSING


def _prefix(column: str) -> str:
    return "" if column == "concepts" else f"{column}::"


def _joined_items(
    table: Table, position: int, known_words: Sequence[str], options: TableOptions
) -> list[dict[str, str] | None]:
    name, cells = table.columns[position], table.cells(position)
    found = {cell: findings(cell) for cell in set(cells) if cell.casefold() not in UNKNOWN}
    blank = next((row for row in table.rows if not row.cells[position] and not row.fault), None)
    if blank and options.blank is None and all(found.values()):
        raise UserError(
            f"{blank.origin}: column '{name}' is empty and never says 'No Finding', so that could mean no "
            "finding or unknown. Pass --blank absent or --blank unknown."
        )
    found |= {"": []} if options.blank == "absent" else {}
    names: dict[str, str] = {}  # spellings that differ by a space or a hyphen are one
    for word in (*known_words, *sorted(word for words in found.values() for word in words)):
        names.setdefault(name_key(word), _prefix(name) + plain_word(word))
    absent = {names[name_key(word)]: "0" for word in known_words}
    items = {cell: absent | {names[name_key(word)]: "1" for word in words} for cell, words in found.items()}
    return [None if row.fault else items.get(cell) for row, cell in zip(table.rows, cells, strict=True)]


def _items(table: Table, position: int) -> tuple[list[dict[str, str] | None], str]:
    """Each row's cells by their new column, and what a row that lacks one has there."""
    name, cells = table.columns[position], table.cells(position)
    prefix = _prefix(name)
    cells = [re.sub(r"np\.\w+\(([^()]*)\)|np\.(True|False)_", r"\1\2", cell) for cell in cells]
    # NumPy puts only spaces between numbers or quoted words. A bare name may have spaces of its own.
    spaced = all(re.fullmatch(_SPACED, cell[1:-1]) for cell in cells if is_list(cell))
    parsed: list[list[str] | dict[str, str] | None] = []
    for row, cell in zip(table.rows, cells, strict=True):
        try:
            parsed.append(None if _is_missing(cell) else _parse(cell, spaced))
        except (ValueError, RecursionError):
            raise UserError(
                f"{row.origin}: column '{name}' has '{cell[:60]}', not a whole, flat list like the others."
            ) from None
    lists = [(row, value) for row, value in zip(table.rows, parsed, strict=True) if isinstance(value, list)]
    items = {item for _, value in lists for item in value}
    if not all(map(readings, items)) and not any(readings(item) and re.search(r"\d", item) for item in items):
        # Words name the concepts that are present.
        return [
            None if value is None else {prefix + plain_word(word): "1" for word in value} for value in parsed
        ], "0"
    for row, value in lists:
        if len(value) != len(lists[0][1]):
            raise UserError(
                f"{row.origin}: column '{name}' has {len(value)} items, and {lists[0][0].origin} has "
                f"{len(lists[0][1])}. Give every row a value for each concept, or the names of those present."
            )
    stem = "concept" if name == "concepts" else name

    def named(value: list[str] | dict[str, str]) -> dict[str, str]:
        if isinstance(value, list):
            return {f"{stem}_{at}": item for at, item in enumerate(value)}
        return {prefix + plain_word(key): item for key, item in value.items()}

    return [None if value is None else named(value) for value in parsed], "?"


def _parse(cell: str, spaced: bool) -> list[str] | dict[str, str]:
    if not is_list(cell):
        raise ValueError(cell)
    if cell.startswith("{"):
        text = cell if '"' in cell else cell.replace("'", '"')
        text = re.sub(
            r"\b(True|False|None)\b(?=\s*[,}])", lambda word: word[0].lower().replace("none", "null"), text
        )
        return {key: "?" if value is None else cell_text(value) for key, value in parse_json(text).items()}
    bare = r"([^\s,;]+)" if spaced else r"([^\s,;][^,;]*)"
    found = list(re.finditer(f"{_QUOTED}|{bare}", cell[1:-1]))
    if any(
        item[3] and re.search(r"[\[\]]|\.\.\.", item[3]) for item in found
    ):  # nested, or cut short by NumPy
        raise ValueError(cell)
    return [
        "?" if (item[3] or "").strip().casefold() == "none" else tidy("".join(item.groups("")))
        for item in found
    ]
