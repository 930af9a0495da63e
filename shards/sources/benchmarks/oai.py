"""Knee radiographs of the Osteoarthritis Initiative, with the concepts and classes of Koh et al. (2020).

They come as the arrays of Pierson et al., or as Chen's grade folders beside the OAI's table of readings.
"""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.images import pixels
from conceptry.shards.sources.benchmarks.patients import split_by_patient
from conceptry.shards.sources.benchmarks.pickles import load_pickle
from conceptry.shards.sources.files.layout import find, list_images, require, subfolders
from conceptry.shards.sources.labels.columns import plain_name
from conceptry.shards.sources.labels.split_names import split_named
from conceptry.shards.sources.labels.splitting import shares_to_draw
from conceptry.shards.tables.numbers import read_numbers, row_faults
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.table import Table, read_table
from conceptry.utils.errors import UserError

CONCEPTS = ("xrosfm", "xrscfm", "xrjsm", "xrostm", "xrsctm", "xrosfl", "xrscfl", "xrjsl", "xrostl", "xrsctl")
TARGET = "xrkl"
_GRADES = 4
_CLASSES = ("KL 0-1", "KL 2", "KL 3", "KL 4")
_READINGS = "kxr_sq_bu00"  # of the first visit
_PROJECT = "15"  # it read every knee; projects 37 and 42 read some again
_SIDES = {"1": "R", "2": "L"}
_KNEE = re.compile(r"(\d{7})([LR])")
_GRADE_FOLDERS = set("01234")


def read_oai(root: Path, *, one_hot: bool = False, seed: int = 0) -> Source:
    readings = find(root, *(f"{_READINGS}.{suffix}" for suffix in ("txt", "csv", "xlsx")))
    folders = _grade_folders(root)
    if folders and not readings:
        raise UserError(
            f"{root} has grade folders, but not the OAI's table of readings, which holds the concepts. "
            f"Put {_READINGS}.txt there."
        )
    source = _read_folders(folders, readings, seed) if folders and readings else _read_arrays(root)
    protocol = source.protocol | {"concepts": "one-hot" if one_hot else "graded"}
    return replace(_one_hot(source) if one_hot else source, protocol=protocol)


def _source(samples: list[Sample], problems: list[str]) -> Source:
    levels = tuple(range(_GRADES))
    concepts = [Concept(name=name, group=name, kind="graded", levels=levels) for name in CONCEPTS]
    return Source("oai", concepts, list(_CLASSES), samples, problems=problems, ordinal=True)


def _grade_folders(root: Path) -> dict[Path, str | None]:
    """`SPLIT/GRADE` or `GRADE`, each with its split. Chen's `auto_test` repeats the test knees."""
    homes: dict[Path, str | None]
    if train := find(root, "train"):
        homes = {folder: split for folder in subfolders(train.parent) if (split := split_named(folder.name))}
    else:
        homes = {first.parent: None} if (first := find(root, *sorted(_GRADE_FOLDERS))) else {}
    return {
        folder: split
        for home, split in homes.items()
        for folder in subfolders(home)
        if folder.name in _GRADE_FOLDERS
    }


def _read_folders(folders: dict[Path, str | None], readings: Path, seed: int) -> Source:
    table, row_of = _read_readings(readings)
    labels, grades, faults = _read_grades(table)
    samples, problems = list[Sample](), list[str]()
    split_of: dict[str, str | None] = {}
    # The test split first, so that a leak is blamed on the training images.
    for folder, split in sorted(folders.items(), key=lambda item: (item[1] != "test", item[1] != "val")):
        listing = list_images(folder)
        problems += listing.problems
        for image in listing.images:
            if not (knee := _KNEE.fullmatch(image.stem.upper())):
                problems.append(f"{image} is not named by patient and side, as 9000099L.png is")
            elif (at := row_of.get(knee[0])) is None:
                problems.append(f"{image} has no reading of project {_PROJECT} in {readings}")
            elif at in faults:
                problems.append(faults[at])
            elif labels[at] != max(int(folder.name) - 1, 0):
                problems.append(f"{image} lies in another grade's folder than {table.rows[at].origin} says")
            elif split_of.setdefault(knee[1], split) != split:
                problems.append(f"{image}: patient {knee[1]} is also in {split_of[knee[1]]}")
            else:
                name, origin = f"{knee[0]}{image.suffix}", table.rows[at].origin
                columns = {"group": knee[1]}
                samples.append(Sample(name, image, labels[at], grades[at], split or "train", origin, columns))
    shares = shares_to_draw({split for split in folders.values() if split}, TableOptions())
    return split_by_patient(_source(samples, problems), shares, seed)


def _read_readings(path: Path) -> tuple[Table, dict[str, int]]:
    """The table under the concepts' names, and the row of each knee, such as 9000099L."""
    table = read_table(path, ["ID", "SIDE", "READPRJ"])
    # The OAI's own export labels its codes, as in `1: Right` and `.: Missing Form`.
    rows = [
        row._replace(
            cells=["" if re.match(r"\.(?!\d)", cell) else cell.partition(":")[0] for cell in row.cells]
        )
        for row in table.rows
    ]
    table = replace(table, columns=[name.lower().removeprefix("v00") for name in table.columns], rows=rows)
    keys = [table.require(name) for name in ("id", "side", "readprj")]
    row_of: dict[str, int] = {}
    for at, (origin, cells, fault) in enumerate(table.rows):
        patient, side, project = (plain_name(cells[key]) for key in keys)
        if fault:
            raise UserError(f"{origin}: {fault}.")
        if project == _PROJECT and (first := row_of.setdefault(patient + _SIDES.get(side, side), at)) != at:
            raise UserError(f"{origin}: this knee is also on {table.rows[first].origin}. Keep one.")
    return table, row_of


def _read_arrays(root: Path) -> Source:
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
                samples.append(Sample(codes[at], image, labels[at], grades[at], split, origin, group))
    return _source(samples, problems)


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


def _one_hot(source: Source) -> Source:
    def encoded(sample: Sample) -> Sample:
        grades = sample.concepts[:, None]
        levels = np.where(np.isnan(grades), np.nan, grades == np.arange(_GRADES))
        return replace(sample, concepts=levels.ravel().astype(np.float32))

    concepts = [Concept(name=f"{name}::{grade}", group=name) for name in CONCEPTS for grade in range(_GRADES)]
    return replace(source, concepts=concepts, samples=list(map(encoded, source.samples)))


def _read_pixels(folder: Path, row: int) -> NDArray[Any]:
    """One plane, if the file repeats it for three channels."""
    path = folder / f"image_{row}.npz"
    if not path.exists() and path.with_suffix(".npy").exists():
        path = path.with_suffix(".npy")
    image = np.asarray(pixels.load_image(path))
    return image[..., 0] if image.ndim == 3 and (image == image[..., :1]).all() else image
