"""A user's own embeddings, with tables that have a row for each."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from conceptry.shards.format.manifest import OWN_FEATURES, FeatureInfo
from conceptry.shards.format.migrations import UNUSED_PREPROCESSING
from conceptry.shards.format.source import Source
from conceptry.shards.images.encoding import vector_payload
from conceptry.shards.sources.files.tables import tables_at
from conceptry.shards.sources.labels.assembly import assemble
from conceptry.shards.sources.labels.columns import as_one, concept_columns, read_tables
from conceptry.shards.sources.labels.entries import row_entries
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.table import Table
from conceptry.shards.writing.encoded import EncodedSource
from conceptry.utils.errors import UserError
from conceptry.utils.text import first_bytes

MOST_WIDTH = 65_536  # of an embedding


def read_own_features(paths: Sequence[Path], arrays: Sequence[Path], options: TableOptions) -> Source:
    """The arrays' rows, in turn, belong to the tables' rows, in turn."""
    if len(found := tables_at(paths)) > len(paths):
        raise UserError(
            "With --features, name each table, in the order of the arrays' rows, and not their folder."
        )
    tables = read_tables(found, options)
    table, matrices = as_one(tables, options), [_open_array(path) for path in arrays]
    sizes = [len(part.rows) for part in tables] if len(arrays) > 1 else [len(table.rows)]
    if sizes != [len(matrix) for matrix in matrices] or len({matrix.shape[1] for matrix in matrices}) > 1:
        shapes = " and ".join(
            f"{path} has {len(matrix):,} of width {matrix.shape[1]:,}"
            for path, matrix in zip(arrays, matrices, strict=True)
        )
        raise UserError(
            f"The tables have {' and '.join(f'{size:,}' for size in sizes)} rows, not counting blank ones, "
            f"but {shapes}. Give --features one array for all tables or one for each, with a vector for "
            "every row."
        )
    image = table.find("image")
    names = row_names(table) if image is None else table.cells(image)
    vectors: list[Any] = [partial(vector_payload, vector) for matrix in matrices for vector in matrix]
    rows = row_entries(table, zip(names, vectors, strict=True), options)
    source = assemble("table", rows, concept_columns(table, options), options, [], places=found)
    features = FeatureInfo(
        width=matrices[0].shape[1],
        mean=[],
        std=[],
        extractor={"name": OWN_FEATURES},
        preprocessing=UNUSED_PREPROCESSING,
        source_path="",
        source_fingerprint="",
    )
    return EncodedSource(**vars(source), features=features)


def row_names(table: Table) -> list[str]:
    """For samples that have no image to be named after."""
    return [f"row-{number:08d}" for number in range(len(table.rows))]


def _open_array(path: Path) -> Any:
    first_bytes(path)
    try:
        matrix = np.lib.format.open_memmap(path, "r")  # refuses pickles
    except (ValueError, EOFError) as error:
        raise UserError(
            f"{path} is not a whole .npy file of numbers ({error}). Write it with numpy.save."
        ) from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiub" or not 0 < matrix.shape[1] <= MOST_WIDTH:
        raise UserError(
            f"{path} holds {matrix.dtype} of shape {matrix.shape}. Give numbers of shape (rows, width), "
            f"with a width up to the limit of {MOST_WIDTH:,}."
        )
    return np.asarray(matrix)
