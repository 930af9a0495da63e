"""CheXpert (Irvin et al. 2019) as in Chauhan et al. (2023): `No Finding` from the 13 other observations."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.sources.benchmarks.patients import chest_columns
from conceptry.shards.sources.benchmarks.protocols import ChexpertProtocol
from conceptry.shards.sources.files.layout import entries, find
from conceptry.shards.tables.concepts import VALUE_OF
from conceptry.shards.tables.numbers import read_numbers, row_faults
from conceptry.shards.tables.table import read_table
from conceptry.utils.errors import UserError
from conceptry.utils.splits import draw_splits, drawn_splits

TARGET = "No Finding"
OBSERVATIONS = (
    "Enlarged Cardiomediastinum",
    "Cardiomegaly",
    "Lung Opacity",
    "Lung Lesion",
    "Edema",
    "Consolidation",
    "Pneumonia",
    "Atelectasis",
    "Pneumothorax",
    "Pleural Effusion",
    "Pleural Other",
    "Fracture",
    "Support Devices",
)
_PATIENT = re.compile(r"patient\d+")
_DEPTH = 5


def read_chexpert(root: Path, protocol: ChexpertProtocol) -> Source:
    tables = _tables(root, protocol.train_table)
    if "batch 1" in root.resolve().name:  # the training images lie in the batches beside it
        root = root.resolve().parent
    folders = _PatientFolders(root)
    samples: list[Sample] = []
    problems: list[str] = []
    for split, path in tables.items():
        samples += _read_split(path, split, folders, protocol, problems)
    samples = sorted(_without_leaks(samples, problems), key=lambda sample: sample.name)
    val_fraction = 0.0 if "val" in tables or "train" not in tables else protocol.val_fraction
    splits = draw_splits(
        [sample.label or 0 for sample in samples],
        [sample.split for sample in samples],
        val=val_fraction,
        seed=protocol.seed,
        groups=[_patient(sample) for sample in samples],
    )
    return Source(
        name="chexpert",
        concepts=[Concept(name=name, group=name) for name in OBSERVATIONS],
        classes=["Finding", TARGET],
        samples=[replace(sample, split=split) for sample, split in zip(samples, splits, strict=True)],
        protocol={
            "uncertain": protocol.uncertain,
            "blank": protocol.blank,
            "frontal_only": protocol.frontal_only,
            "tables": {split: path.name for split, path in tables.items()},
            "val_fraction": val_fraction,
            "split_by": "patient",
            "seed": protocol.seed,
        },
        problems=problems,
        drawn_splits=drawn_splits(val_fraction),
    )


def _tables(root: Path, train_table: str) -> dict[str, Path]:
    """The publisher's validation table is the test set, unless CheXlocalize's test table is there too."""
    train, valid = find(root, train_table), find(root, "valid.csv", "val_labels.csv")
    test = find(root, "test_labels.csv")
    if train is None and train_table != ChexpertProtocol.train_table:
        raise UserError(f"Found no {train_table} under {root}. Give --train-table a table's file name.")
    if valid is None and test is None:
        raise UserError(
            f"Found no valid.csv, val_labels.csv or test_labels.csv under {root}. "
            "Give the folder or archive that holds CheXpert."
        )
    if train is None and valid and valid.name.lower() == "valid.csv":
        raise UserError(f"Found no train.csv beside {valid}. Restore it, or name another with --train-table.")
    tables = {"train": train, "val": valid, "test": test} if test else {"train": train, "test": valid}
    return {split: path for split, path in tables.items() if path}


class _PatientFolders:
    """Patient, study and view identify an image in every layout, whatever `Path` puts before them."""

    def __init__(self, root: Path) -> None:
        self._folders: dict[str, list[Path]] = defaultdict(list)
        self._search(root, _DEPTH)

    def _search(self, folder: Path, depth: int) -> None:
        for entry in entries(folder):
            if _PATIENT.fullmatch(entry.name):
                self._folders[entry.name].append(folder)
            elif depth > 1 and entry.is_dir():
                self._search(Path(entry), depth - 1)

    def holding(self, patient: str, table: Path) -> Path:
        """Of several releases' folders, the one nearest to the table."""
        folders = self._folders.get(patient, [table.parent])
        if len(folders) == 1:
            return folders[0]
        return max(folders, key=lambda folder: len(os.path.commonpath([folder.absolute(), table.absolute()])))


def _read_split(
    path: Path, split: str, folders: _PatientFolders, protocol: ChexpertProtocol, problems: list[str]
) -> Iterator[Sample]:
    table = read_table(path, ["Path", TARGET, *OBSERVATIONS])
    paths, view = table.require("Path"), table.find("Frontal/Lateral")
    facts = [table.find(name) for name in ("Sex", "Age", "AP/PA")]  # CheXlocalize's test table has none
    positions = [table.require(name) for name in (TARGET, *OBSERVATIONS)]
    values, _, unreadable = read_numbers(table, positions)
    blank, uncertain = np.isnan(values), values == -1
    wrong = unreadable | ~(blank | uncertain | (values == 0) | (values == 1))
    faults = row_faults(table, positions, wrong, "1, 0, -1 or blank")
    faults |= row_faults(table, positions, uncertain[:, :1], "1, 0 or blank")
    labels = (values[:, 0] == 1).tolist()  # the labeller leaves `No Finding` blank when it finds something
    values[blank], values[uncertain] = VALUE_OF[protocol.blank], VALUE_OF[protocol.uncertain]
    for at, (origin, cells, _) in enumerate(table.rows):
        parts = cells[paths].replace("\\", "/").lower().split("/")[-3:]
        name, side = "/".join(parts), (view is not None and cells[view].lower()) or parts[-1]
        if at in faults:
            problems.append(faults[at])
        elif len(parts) < 3 or not _PATIENT.fullmatch(parts[0]):
            problems.append(f"{origin}: '{cells[paths]}' does not end in patientN/studyN/FILE")
        elif "frontal" in side or not protocol.frontal_only:
            sex, age, projection = ("" if fact is None else cells[fact] for fact in facts)
            columns = chest_columns(parts[0], sex, age, "lateral" if "lateral" in side else projection)
            columns["plane"] = "lateral" if "lateral" in side else "frontal"
            image = folders.holding(parts[0], path) / name
            yield Sample(name, image, int(labels[at]), values[at, 1:], split, origin, columns)


def _patient(sample: Sample) -> str:
    return sample.name.partition("/")[0]


def _without_leaks(samples: list[Sample], problems: list[str]) -> Iterator[Sample]:
    """Keeps a patient who is in two tables only in the later one, so that the test set stays whole."""
    last = {_patient(sample): sample.split for sample in samples}
    for sample in samples:
        if (split := last[_patient(sample)]) == sample.split:
            yield sample
        else:
            problems.append(
                f"{sample.origin}: {_patient(sample)} is in two splits, {sample.split} and {split}"
            )
