"""ChestX-ray14 of the NIH Clinical Center (Wang et al. 2017): finding or none, from the 14 findings."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import numpy as np

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.sources.benchmarks.patients import chest_columns, split_by_patient
from conceptry.shards.sources.benchmarks.text_files import read_lines
from conceptry.shards.sources.files.layout import IMAGE_SUFFIXES, files_under, find, require
from conceptry.shards.sources.labels.columns import plain_name
from conceptry.shards.sources.labels.splitting import shares_to_draw
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.table import Table, name_key, read_table
from conceptry.utils.errors import UserError

NO_FINDING = "No Finding"
FINDINGS = (
    "Atelectasis",
    "Cardiomegaly",
    "Effusion",
    "Infiltration",
    "Mass",
    "Nodule",
    "Pneumonia",
    "Pneumothorax",
    "Consolidation",
    "Edema",
    "Emphysema",
    "Fibrosis",
    "Pleural_Thickening",
    "Hernia",
)
_KEYS = [name_key(name) for name in FINDINGS]
_TABLES = [
    f"{stem}.{suffix}"
    for stem in ("Data_Entry_2017_v2020", "Data_Entry_2017", "sample_labels")
    for suffix in ("csv", "csv.gz")
]
_COLUMNS = ("Image Index", "Finding Labels", "Patient ID")
_LISTS = {"train": "train_val_list.txt", "test": "test_list.txt"}


def read_nih(root: Path, options: TableOptions, unpack: Callable[[Path], Path]) -> Source:
    """`options` give the shares and the seed. `unpack` gives a folder with an archive's files."""
    table = read_table(require(root, *_TABLES, of="NIH's table and images"), _COLUMNS)
    image, findings, patient = map(table.require, _COLUMNS)
    facts = _fact_columns(table)
    images = _images(root, {_stem(cell) for cell in table.cells(image) if cell}, unpack)
    listed = _official_splits(root)
    samples, problems = list[Sample](), list[str]()
    for origin, cells, fault in table.rows:
        stem, person = _stem(cells[image]), plain_name(cells[patient])
        named = {name_key(word) for word in cells[findings].split("|")}
        splits = [split for split, stems in listed.items() if stem in stems] if listed else ["train"]
        if fault or not person:
            problems.append(f"{origin}: {fault or 'the patient is empty'}")
        elif named != {name_key(NO_FINDING)} and not named <= set(_KEYS):
            problems.append(f"{origin}: '{cells[findings]}' is neither {NO_FINDING} nor known findings")
        elif stem not in images:
            problems.append(f"{origin}: the image '{cells[image]}' is missing")
        elif len(splits) != 1:
            problems.append(f"{origin}: '{cells[image]}' is on {len(splits)} of the two lists of splits")
        else:
            concepts = np.array([key in named for key in _KEYS], np.float32)
            columns = chest_columns(person, *("" if at is None else cells[at] for at in facts))
            file = images[stem]
            samples.append(Sample(file.name, file, int(concepts.any()), concepts, splits[0], origin, columns))
    source = Source(
        name="nih",
        concepts=[Concept(name=name, group=name) for name in FINDINGS],
        classes=[NO_FINDING, "Finding"],
        samples=_without_leaks(samples, problems),
        protocol={"table": table.path.name, "official_lists": bool(listed)},
        problems=problems,
    )
    return split_by_patient(source, shares_to_draw(set(listed), options), options.seed)


def _stem(name: str) -> str:
    """Mirrors have the images in other formats than the table says."""
    return PurePosixPath(name.replace("\\", "/")).stem.casefold()


def _fact_columns(table: Table) -> list[int | None]:
    sex = table.find("Patient Gender" if table.find("Patient Sex") is None else "Patient Sex")
    return [sex, table.find("Patient Age"), table.find("View Position")]


def _images(root: Path, stems: set[str], unpack: Callable[[Path], Path]) -> dict[str, Path]:
    """By stem. The download's twelve archives are unpacked only if images are missing beside them."""
    found = _files_by_stem([root], stems)
    if len(found) < len(stems):
        archives = files_under(root, (".tar.gz", ".tgz", ".tar", ".zip"))
        folders = [unpack(archive) for archive in archives if archive.name.lower().startswith("images")]
        found = _files_by_stem(folders, stems) | found
    if not found:
        raise UserError(f"None of the table's images is under {root}. Put their folders or archives there.")
    return found


def _files_by_stem(folders: list[Path], stems: set[str]) -> dict[str, Path]:
    copies = defaultdict(list)
    for file in (file for folder in folders for file in files_under(folder, IMAGE_SUFFIXES)):
        if (stem := file.stem.casefold()) in stems:
            copies[stem].append(file)
    for first, *others in copies.values():
        for other in (other for other in others if other.read_bytes() != first.read_bytes()):
            raise UserError(f"Found both {first} and {other}, which differ. Move one set of images away.")
    return {stem: files[0] for stem, files in copies.items()}


def _official_splits(root: Path) -> dict[str, set[str]]:
    """The stems on each of the publisher's lists, if they are there."""
    paths = {split: path for split, name in _LISTS.items() if (path := find(root, name))}
    if len(paths) == 1:
        (lacking,) = (name for split, name in _LISTS.items() if split not in paths)
        raise UserError(
            f"Found {next(iter(paths.values()))}, but no {lacking}. Restore that for the official split, or "
            "move this one away to draw the splits."
        )
    return {split: {_stem(line.fields[0]) for line in read_lines(path)} for split, path in paths.items()}


def _without_leaks(samples: list[Sample], problems: list[str]) -> list[Sample]:
    """A patient who is on both lists stays only in the test split."""
    people = [(sample.columns or {})["group"] for sample in samples]
    tested = {person for person, sample in zip(people, samples, strict=True) if sample.split == "test"}
    kept = []
    for person, sample in zip(people, samples, strict=True):
        if sample.split == "test" or person not in tested:
            kept.append(sample)
        else:
            problems.append(f"{sample.origin}: patient {person} is also in the test split")
    return kept
