"""Cells that join the findings which are present, as `Effusion|Mass` does."""

import re
from collections.abc import Collection

from conceptry.shards.tables.categories import MOST_GUESSED_VALUES
from conceptry.shards.tables.numbers import readings
from conceptry.shards.tables.table import name_key

_NOTHING = ("no_finding", "no_findings", "none")


def joined_cell(cells: Collection[str]) -> str | None:
    """One that joins words. A semicolon may be part of a name, so its first word must also stand alone."""
    distinct = {name_key(cell) for cell in cells}
    for cell in sorted(cell for cell in set(cells) if "|" in cell or ";" in cell):
        words = _parts(cell)
        are_names = len(words) > 1 and all(
            re.search(r"[^\W\d]", word) and not readings(word) for word in words
        )
        if are_names and ("|" in cell or name_key(words[0]) in distinct):
            return cell
    return None


def is_joined(cells: Collection[str]) -> bool:
    """Of a column. Notes and paths may have a bar too, but their words do not repeat."""
    if joined_cell(cells) is None:
        return False
    words = {name_key(word) for cell in set(cells) for word in _parts(cell)}
    return len(words) <= max(MOST_GUESSED_VALUES, len(cells) / 2)


def findings(cell: str) -> list[str]:
    """`No Finding` is none of them."""
    return [word for word in _parts(cell) if name_key(word) not in _NOTHING]


def _parts(cell: str) -> list[str]:
    return [word for part in re.split(r"[|;]", cell) if (word := part.strip())]
