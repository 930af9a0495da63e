"""CelebA (Liu et al. 2015), with the CEM task (Espinosa Zarlenga et al. 2022) or a target attribute."""

import os
import zipfile
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from conceptry.shards.format.source import Concept, ImageRef, Sample, Source
from conceptry.shards.sources.benchmarks.protocols import CelebaProtocol
from conceptry.shards.sources.benchmarks.text_files import read_lines
from conceptry.shards.sources.files.layout import find, require
from conceptry.shards.sources.files.members import ARCHIVE_ERRORS
from conceptry.shards.tables.numbers import read_numbers, row_faults
from conceptry.shards.tables.table import Table, build_table, name_key, read_table
from conceptry.utils.errors import UserError, suggestion

_SHOWN, _HIDDEN = 6, 2
_CEM_ONE_IN = 12
_PARTITIONS = {"0": "train", "1": "val", "2": "test"}


class _Attributes(NamedTuple):
    names: list[str]
    files: list[str]
    origins: list[str]
    present: NDArray[np.bool_]  # (images, attributes)


class _Task(NamedTuple):
    shown: list[int]
    labels: list[int]
    classes: list[str]
    label_bits: list[int]


def read_celeba(root: Path, protocol: CelebaProtocol) -> Source:
    problems: list[str] = []
    attributes = _read_attributes(
        require(root, "list_attr_celeba.txt", "list_attr_celeba.csv", of="CelebA"), problems
    )
    task = _cem_task(attributes) if protocol.target is None else _attribute_task(attributes, protocol.target)
    split_by = protocol.split or ("random" if protocol.target is None else "official")
    one_in = protocol.one_in or (_CEM_ONE_IN if protocol.target is None and split_by == "random" else 1)
    drawn = np.random.RandomState(protocol.seed).permutation(len(attributes.files))
    drawn = drawn[: len(drawn) // one_in].tolist()
    if split_by == "random":
        split_of = dict(zip(drawn, _random_splits(len(drawn)), strict=True))
    else:
        split_of = _official_splits(root, attributes, drawn, problems)
    # The official partition keeps a person's images together, and folds should too. CEM's draw does not.
    people = _identities(root) if split_by == "official" else {}
    locate = _image_locator(root)
    values = attributes.present[:, task.shown].astype(np.float32)
    names, files = attributes.names, attributes.files
    record: dict[str, JsonValue] = {"label_bits": [names[at] for at in task.label_bits]}
    return Source(
        name="celeba",
        concepts=[Concept(name=names[at], group=names[at]) for at in task.shown],
        classes=task.classes,
        samples=[
            Sample(
                files[row],
                locate(files[row]),
                task.labels[row],
                values[row],
                split,
                attributes.origins[row],
                {"group": people.get(files[row], files[row])} if people else None,
            )
            for row, split in sorted(split_of.items())
        ],
        protocol=record | {"split": split_by, "one_in": one_in, "seed": protocol.seed},
        problems=problems,
        drawn_splits=["val", "test"] if split_by == "random" else [],
    )


def _identities(root: Path) -> dict[str, str]:
    """Each image's person. Not every copy of CelebA has the list."""
    path = find(root, "identity_CelebA.txt")
    return {line.fields[0]: line.fields[1] for line in read_lines(path, fields=2)} if path else {}


def _read_attributes(path: Path, problems: list[str]) -> _Attributes:
    table = read_table(path, ["image_id"]) if path.suffix == ".csv" else _read_official_list(path, problems)
    image = table.find("image_id") or 0
    positions = [at for at in range(len(table.columns)) if at != image and not table.is_unnamed(at)]
    values = read_numbers(table, positions).values
    absent = -1 if (values == -1).any() else 0  # some copies are converted to 0 and 1
    faults = row_faults(table, positions, (values != 1) & (values != absent), f"{absent} or 1")
    problems += faults.values()
    rows = sorted(
        (at for at in range(len(table.rows)) if at not in faults), key=lambda at: table.rows[at].cells[image]
    )
    if not rows:
        raise UserError(f"No row of {path} is usable. {problems[-1]}. Restore the original file.")
    files = [table.rows[at].cells[image] for at in rows]
    return _Attributes(
        [table.columns[at] for at in positions],
        files,
        [table.rows[at].origin for at in rows],
        values[rows] == 1,
    )


def _read_official_list(path: Path, problems: list[str]) -> Table:
    """A count, then a header with no name for the file column, then the rows."""
    lines = ((line.number, line.fields) for line in read_lines(path))
    number, header = next(lines, (0, ["0"]))
    announced = None
    if len(header) == 1 and header[0].isdecimal():
        announced, (number, header) = int(header[0]), next(lines, (0, []))
    named = header if header[:1] == ["image_id"] else ["image_id", *header]
    table = build_table(path, chain([(number, named)], lines))
    if announced is not None and announced != len(table.rows):
        problems.append(f"{path}, row 1: announces {announced:,} rows, but {len(table.rows):,} follow")
    return table


def _cem_task(attributes: _Attributes) -> _Task:
    """The eight most balanced attributes over all images are the label's bits; the best six are shown."""
    present = attributes.present
    if present.shape[1] < _SHOWN + _HIDDEN:
        raise UserError(
            f"The default task needs 8 attributes, not {present.shape[1]}. Choose one with --target."
        )
    ranking = np.argsort(np.abs(2 * present.sum(axis=0) - len(present)), kind="stable").tolist()
    shown, hidden = sorted(ranking[:_SHOWN]), sorted(ranking[_SHOWN : _SHOWN + _HIDDEN])
    numbers, labels = np.unique(np.packbits(present[:, shown + hidden], axis=1)[:, 0], return_inverse=True)
    return _Task(shown, labels.tolist(), [f"{number:08b}" for number in numbers], shown + hidden)


def _attribute_task(attributes: _Attributes, target: str) -> _Task:
    keys = [name_key(name) for name in attributes.names]
    if name_key(target) not in keys:
        raise UserError(
            f"CelebA has no attribute '{target}' for --target. {suggestion(target, attributes.names)}"
        )
    position = keys.index(name_key(target))
    name, labels = attributes.names[position], attributes.present[:, position].astype(int).tolist()
    return _Task([at for at in range(len(keys)) if at != position], labels, [f"Not_{name}", name], [position])


def _random_splits(count: int) -> list[str]:
    """CEM's sizes, unstratified as there: most of the classes have too few images to divide."""
    train, test = count * 7 // 10, count // 5
    if not test:
        raise UserError(f"Only {count} images were drawn, too few for three splits. Pass --one-in 1.")
    return ["train"] * train + ["val"] * (count - train - test) + ["test"] * test


def _official_splits(
    root: Path, attributes: _Attributes, rows: list[int], problems: list[str]
) -> dict[int, str]:
    path = require(root, "list_eval_partition.txt", "list_eval_partition.csv", of="the official partition")
    if path.suffix == ".csv":
        table = read_table(path, ["image_id", "partition"])
        pairs = list(
            zip(*(table.cells(table.require(name)) for name in ("image_id", "partition")), strict=True)
        )
    else:
        pairs = [(line.fields[0], line.fields[1]) for line in read_lines(path, fields=2)]
    partition: dict[str, str] = {}
    for file, number in pairs:
        partition[file] = number if partition.get(file, number) == number else "two values"
    split_of = {}
    for row in sorted(rows):
        if (number := partition.get(attributes.files[row], "nothing")) in _PARTITIONS:
            split_of[row] = _PARTITIONS[number]
        else:
            problems.append(f"{attributes.origins[row]}: {path} has {number} for this image, not 0, 1 or 2")
    return split_of


def _image_locator(root: Path) -> Callable[[str], ImageRef]:
    place = require(root, "img_align_celeba", "img_align_celeba.zip", of="CelebA's aligned images")
    if place.is_dir():
        return (place / place.name if (place / place.name).is_dir() else place).joinpath
    try:
        with zipfile.ZipFile(place) as bundle:
            members = {name.rpartition("/")[2]: name for name in bundle.namelist()}
    except ARCHIVE_ERRORS as error:
        raise UserError(f"Cannot read {place}: {error}. Download it again.") from None
    return lambda file: partial(_read_member, place, members.get(file))


@lru_cache(maxsize=1)
def _open_zip(path: Path, _modified: int, _process: int) -> zipfile.ZipFile:
    """One for each process, because forked workers would share a file position."""
    return zipfile.ZipFile(path)


def _read_member(path: Path, member: str | None) -> bytes:
    if member is None:
        raise UserError(f"is missing from {path}")
    return _open_zip(path, path.stat().st_mtime_ns, os.getpid()).read(member)
