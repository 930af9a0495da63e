"""Knee radiographs of the Osteoarthritis Initiative, as prepared by Pierson et al. and used by Koh et al."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.images import pixels
from conceptry.shards.sources.benchmarks.pickles import load_pickle
from conceptry.shards.sources.files.layout import require
from conceptry.shards.tables.numbers import read_numbers, row_faults
from conceptry.shards.tables.table import Table, read_table
from conceptry.utils.errors import UserError

CONCEPTS = ("xrosfm", "xrscfm", "xrjsm", "xrostm", "xrsctm", "xrosfl", "xrscfl", "xrjsl", "xrostl", "xrsctl")
TARGET = "xrkl"
_GRADES = 4


def read_oai(root: Path, *, one_hot: bool = False) -> Source:
    home = require(root, "train", of="OAI's train, val and test folders").parent
    samples: list[Sample] = []
    problems: list[str] = []
    split_of: dict[str, str] = {}
    for split in ("test", "val", "train"):  # in this order, so that a leak is blamed on the training rows
        if not (home / split).is_dir():
            raise UserError(f"{home / split} is missing. OAI needs its train, val and test folders.")
        path = require(home / split, "non_image_data.csv", of=f"OAI's {split} split")
        table = read_table(path, [TARGET, *CONCEPTS])
        codes = _check_order(table)
        labels, grades, faults = _read_grades(table)
        values = _one_hot(grades) if one_hot else grades
        patient = table.find("id")
        # Images pair with rows by position, so a bad row keeps its number.
        for at, (origin, cells, _) in enumerate(table.rows):
            if at in faults:
                problems.append(faults[at])
            elif patient is not None and split_of.setdefault(cells[patient], split) != split:
                problems.append(f"{origin}: patient {cells[patient]} is also in {split_of[cells[patient]]}")
            else:
                image = partial(_read_pixels, path.parent, at)
                group = None if patient is None else {"group": cells[patient]}
                samples.append(Sample(codes[at], image, labels[at], values[at], split, origin, group))
    if one_hot:
        concepts = [
            Concept(name=f"{name}::{grade}", group=name) for name in CONCEPTS for grade in range(_GRADES)
        ]
    else:
        concepts = [Concept(name=name, group=name, kind="graded") for name in CONCEPTS]
    classes = ["KL 0-1", "KL 2", "KL 3", "KL 4"]
    return Source(
        "oai", concepts, classes, samples, {"concepts": "one-hot" if one_hot else "graded"}, problems
    )


def _check_order(table: Table) -> list[str]:
    """Each image's code, once the rows are seen to be in the images' order."""
    path = table.path.with_name("image_codes.pkl")
    codes = load_pickle(path)
    codes = [str(code) for code in codes] if isinstance(codes, list | np.ndarray) else []
    remedy = "Images pair with rows by position: restore the table as it was, neither sorted nor filtered."
    if len(codes) != len(table.rows):
        raise UserError(
            f"{table.path} has {len(table.rows):,} rows, but {path} lists {len(codes):,}. {remedy}"
        )
    barcode, side = table.require("barcdbu"), table.require("side")
    for code, (origin, cells, fault) in zip(codes, table.rows, strict=True):
        # Read as a number, the barcode has lost its leading zero.
        written = f"{cells[barcode].removesuffix('.0').zfill(12)}*{cells[side]}"
        if not fault and written.casefold() != code.casefold():
            raise UserError(
                f"{origin} describes {written}, but that row's image is {code} in {path}. {remedy}"
            )
    return codes


def _read_grades(table: Table) -> tuple[list[int], NDArray[np.float32], dict[int, str]]:
    positions = [table.require(name) for name in (TARGET, *CONCEPTS)]
    values, _, unreadable = read_numbers(table, positions)
    target, grades = values[:, :1], np.trunc(values[:, 1:])
    wrong = unreadable[:, 1:] | (values[:, 1:] < 0) | (grades >= _GRADES)
    faults = row_faults(table, positions[1:], wrong, "a grade from 0 to 3")
    faults |= row_faults(table, positions, ~np.isin(target, range(5)), "a grade from 0 to 4")
    labels = np.clip(np.nan_to_num(target[:, 0]) - 1, 0, 3).astype(int)  # grades 0 and 1 are one level
    return labels.tolist(), grades, faults


def _one_hot(grades: NDArray[np.float32]) -> NDArray[np.float32]:
    levels = np.where(np.isnan(grades)[..., None], np.nan, grades[..., None] == np.arange(_GRADES))
    return levels.reshape(len(grades), -1).astype(np.float32)


def _read_pixels(folder: Path, row: int) -> NDArray[Any]:
    """One plane, if the file repeats it for three channels."""
    path = folder / f"image_{row}.npz"
    if not path.exists() and path.with_suffix(".npy").exists():
        path = path.with_suffix(".npy")
    image = np.asarray(pixels.load_image(path))
    return image[..., 0] if image.ndim == 3 and (image == image[..., :1]).all() else image
