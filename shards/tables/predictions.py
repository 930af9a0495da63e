"""Tells a table that `predict --out` wrote from one of annotations, also after a spreadsheet saved it."""

import re
from collections.abc import Collection

from conceptry.shards.tables.numbers import readings
from conceptry.shards.tables.table import Table, name_key
from conceptry.utils.errors import UserError


def refuse_predictions(table: Table, renamed: Collection[str] = ()) -> None:
    """`table` is as it was saved. Renaming `confidence` says that the column is the user's own."""
    if not {"label", "confidence"} <= table.positions.keys() or "confidence" in map(name_key, renamed):
        return
    position = table.positions["confidence"][0]
    confidences = set(table.cells(position)) - {""}
    if not confidences or not all(_is_share(cell) for cell in confidences):
        return
    # A person may note a confidence too, but in round figures, and beside concepts that are whole numbers.
    cells = {cell for row in table.rows for column, cell in enumerate(row.cells) if column != position}
    if any(re.search(r"[.,]\d{4}", cell) for cell in confidences) or any(map(_is_fraction, cells)):
        raise UserError(
            f"{table.path} looks like a table that `conceptry predict --out` wrote: it has a label, a "
            "confidence and probabilities. A model's answers would take the place of annotations. Give a "
            "table of what people annotated. If this is one, pass --rename confidence=certainty."
        )


def _is_share(cell: str) -> bool:
    return any(0 < number <= 1 for number in readings(cell).values())


def _is_fraction(cell: str) -> bool:
    return any(0 < number < 1 for number in readings(cell).values())
