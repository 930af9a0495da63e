"""A user's samples, each with its labels as they were written."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from conceptry.shards.format.source import ImageRef
from conceptry.shards.sources.labels.columns import kept_columns, likely_group, plain_name
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.table import Table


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
