"""CUB-200-2011 (Wah et al. 2011) under the protocol of Koh et al. (2020), and its TravelingBirds variant."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.sources.benchmarks.pickles import load_pickle
from conceptry.shards.sources.benchmarks.protocols import CubLabelling, CubProtocol
from conceptry.shards.sources.benchmarks.text_files import read_lines, read_matrix, read_numbered
from conceptry.shards.sources.files.layout import find, require
from conceptry.shards.sources.labels.split_names import split_named
from conceptry.utils.errors import UserError
from conceptry.utils.splits import draw_splits, drawn_splits
from conceptry.utils.text import read_text, text_lines, tidy

ATTRIBUTES = 312
# Positions from 0. They are fixed, not derived, because the vote that chose them used an unseeded split.
SELECTED = np.array([
    1, 4, 6, 7, 10, 14, 15, 20, 21, 23, 25, 29, 30, 35, 36, 38, 40, 44, 45, 50, 51, 53, 54, 56, 57, 59, 63,
    64, 69, 70, 72, 75, 80, 84, 90, 91, 93, 99, 101, 106, 110, 111, 116, 117, 119, 125, 126, 131, 132, 134,
    145, 149, 151, 152, 153, 157, 158, 163, 164, 168, 172, 178, 179, 181, 183, 187, 188, 193, 194, 196, 198,
    202, 203, 208, 209, 211, 212, 213, 218, 220, 221, 225, 235, 236, 238, 239, 240, 242, 243, 244, 249, 253,
    254, 259, 260, 262, 268, 274, 277, 283, 289, 292, 293, 294, 298, 299, 304, 305, 308, 309, 310, 311,
])  # fmt: skip
_NOT_VISIBLE = 1
# By answer (absent, present) and certainty (not visible, guessing, probably, definitely).
_SOFT = np.array([[0, 0.5, 0.25, 0], [0, 0.5, 0.75, 1]], dtype=np.float32)


class _Bird(NamedTuple):
    id: int
    name: str  # class folder/file name
    label: int
    split: str
    origin: str


def read_cub(root: Path, protocol: CubProtocol) -> Source:
    home = require(root, "images.txt", of="CUB_200_2011").parent
    images = require(home, "images", of="CUB's images")
    return _read(home, protocol, lambda name, _split: images / name)


def read_travelingbirds(root: Path, cub: Path, protocol: CubProtocol) -> Source:
    """`train/` and `test/` each hold every bird, so CUB's split decides which copy of a bird is used."""
    holds_splits = (root / "train").is_dir() and (root / "test").is_dir()
    fixed = root if holds_splits else require(root, "CUB_fixed", of="TravelingBirds")
    for folder in (fixed / "train", fixed / "test"):
        if not folder.is_dir():
            raise UserError(
                f"{folder} is missing. TravelingBirds needs both train/ and test/; unpack it again."
            )
    listing = find(cub, "images.txt")
    if listing is None:
        raise UserError(
            f"TravelingBirds has no labels of its own, and there is no images.txt under {cub}. "
            "Give CUB_200_2011's folder or archive with --cub."
        )
    source = _read(listing.parent, protocol, lambda name, split: fixed / split.replace("val", "train") / name)
    return replace(source, name="travelingbirds")


def _read(home: Path, protocol: CubProtocol, locate: Callable[[str, str], Path]) -> Source:
    classes, birds, problems = _read_birds(home)
    labels = [bird.label for bird in birds]
    record: dict[str, JsonValue] = {"concepts": protocol.concepts}
    if protocol.split_from:
        validation = _published_validation(protocol.split_from, birds)
        splits = ["val" if bird.id in validation else bird.split for bird in birds]
        record["validation"] = "given"
    else:
        official = [bird.split for bird in birds]
        splits = draw_splits(labels, official, val=protocol.val_fraction, seed=protocol.seed)
        record |= {"val_fraction": protocol.val_fraction, "seed": protocol.seed}
    concepts = read_concepts(home)
    values = concept_values(home, protocol.concepts, [bird.id for bird in birds], labels, splits)
    samples = [
        Sample(bird.name, locate(bird.name, split), bird.label, row, split, bird.origin)
        for bird, split, row in zip(birds, splits, values, strict=True)
    ]
    drawn = [] if protocol.split_from else drawn_splits(protocol.val_fraction)
    return Source("cub", concepts, classes, samples, record, problems, drawn)


def _read_birds(home: Path) -> tuple[list[str], list[_Bird], list[str]]:
    """Follows images.txt, never a listing: users' copies gain stray files."""
    files = ("images.txt", "classes.txt", "image_class_labels.txt", "train_test_split.txt")
    images, classes, class_ids, in_training = (read_numbered(home / name) for name in files)
    label_of = {class_id: label for label, class_id in enumerate(classes)}
    birds, problems = [], []
    for image_id, line in images.items():
        class_line, split_line = class_ids.get(image_id), in_training.get(image_id)
        if class_line is None or split_line is None:
            problems.append(f"{line.origin}: image {image_id} is not in {files[3 if class_line else 2]}")
        elif class_line.integer(1) not in label_of:
            problems.append(f"{class_line.origin}: class {class_line.fields[1]} is not in classes.txt")
        elif split_line.integer(1) not in (0, 1):
            problems.append(
                f"{split_line.origin}: expected 1 (train) or 0 (test), not {split_line.fields[1]}"
            )
        else:
            name, split = line.fields[1].replace("\\", "/"), "train" if split_line.integer(1) else "test"
            birds.append(_Bird(image_id, name, label_of[class_line.integer(1)], split, line.origin))
    problems += [
        f"{line.origin}: image {image_id} is not in images.txt"
        for image_id, line in class_ids.items()
        if image_id not in images
    ]
    if not birds:
        raise UserError(f"No image is usable. {problems[0]}. Restore CUB's original lists.")
    return [line.fields[1] for line in classes.values()], birds, problems


def _published_validation(path: Path, birds: list[_Bird]) -> set[int]:
    """The ids of the validation images, once the given split is seen to agree with the official one."""
    by_key = {key: bird for bird in birds for key in (str(bird.id), bird.name.casefold())}
    chosen: dict[int, str] = {}
    for origin, key, split in _split_entries(path):
        # The pickles hold absolute paths from another machine.
        bird = by_key.get("/".join(key.replace("\\", "/").casefold().split("/")[-2:]))
        if bird is None:
            raise UserError(f"{origin}: '{key}' is not in images.txt. Give a split of this copy of CUB.")
        if (split == "test") != (bird.split == "test"):
            raise UserError(
                f"{origin}: image {bird.id} is listed for {split}, but CUB has it in {bird.split}. "
                "Validation images must come from the official training set, with ids counted from 1."
            )
        if chosen.setdefault(bird.id, split) != split:
            raise UserError(f"{origin}: image {bird.id} is in both train and val. Keep it in one.")
    validation = {image_id for image_id, split in chosen.items() if split == "val"}
    if not validation or len(validation) == sum(bird.split == "train" for bird in birds):
        raise UserError(f"{path} must name some, but not all, of CUB's training images for validation.")
    return validation


def _split_entries(path: Path) -> list[tuple[str, str, str]]:
    """Where it stands, the image's id or path, and its split."""
    files = [path]
    if path.is_dir():
        val = require(path, "val.pkl", "val.txt", "val_ids.txt", of="the CBM paper's split")
        others = (val.with_name(val.name.replace("val", split)) for split in ("train", "test"))
        files = [val, *(file for file in others if file.is_file())]
    found = []
    for file in files:
        split = split_named(file.stem.partition("_")[0]) or "val"
        if file.suffix in (".pkl", ".pickle"):
            records = load_pickle(file)
            if not isinstance(records, list) or not all(
                isinstance(record, dict) and "img_path" in record for record in records
            ):
                raise UserError(
                    f"{file} should be a list of records with 'img_path'. Give the paper's pickles."
                )
            found += [
                (f"{file}, record {number}", str(record["img_path"]), split)
                for number, record in enumerate(records, start=1)
            ]
            continue
        for line in read_lines(file):
            keys = " ".join(line.fields).replace(",", " ").split()
            named = split_named(keys[-1]) if len(keys) == 2 else None
            found += [(line.origin, key, named or split) for key in (keys[:1] if named else keys)]
    return found


def read_concepts(home: Path) -> list[Concept]:
    beside = home.resolve().parent / "attributes.txt"
    path = find(home, "attributes.txt") or (beside if beside.is_file() else None)
    if path is None:
        raise UserError(
            f"Found no attributes.txt in or beside {home}. CUB's archive unpacks it next to the "
            "CUB_200_2011 folder; put it there, or give the archive."
        )
    lines = []
    for line in read_lines(path, fields=1):
        lines.append(line.fields[0].split(None, 1))
        if len(lines) == ATTRIBUTES:  # edited copies go on after the last attribute
            break
    names = {fields[0]: fields[-1] for fields in lines if len(fields) == 2}
    for position in range(ATTRIBUTES):
        if str(position + 1) not in names:
            raise UserError(f"{path} has no attribute {position + 1} of 312. Restore the original file.")
    chosen = [names[str(position + 1)] for position in SELECTED]
    return [Concept(name=name, group=name.partition("::")[0]) for name in chosen]


def concept_values(
    home: Path, labelling: CubLabelling, ids: list[int], labels: list[int], splits: list[str]
) -> NDArray[np.float32]:
    """(images, 112); NaN is unknown."""
    if labelling == "class":
        return _class_level(home)[labels]
    # A vote needs only the training images' answers.
    rows = [row for row, split in enumerate(splits) if labelling != "vote" or split == "train"]
    present, certainty = _read_answers(home, [ids[row] for row in rows], labelling)
    if labelling == "soft":
        return _SOFT[present, certainty - 1]
    unseen = (present == 0) & (certainty == _NOT_VISIBLE)
    if labelling == "image":
        return np.where(unseen, np.nan, present).astype(np.float32)
    lead = np.zeros((max(labels) + 1, len(SELECTED)), dtype=np.int64)
    np.add.at(lead, np.array(labels)[rows], np.where(unseen, 0, 2 * present - 1))
    return (lead >= 0).astype(np.float32)[labels]  # a tie gives 1, and so does having no votes


def _class_level(home: Path) -> NDArray[np.float32]:
    path = require(home, "class_attribute_labels_continuous.txt", of="CUB's attributes")
    percent = read_matrix(path, ATTRIBUTES)
    class_ids = np.array(list(read_numbered(home / "classes.txt")))
    if len(percent) == len(class_ids):
        class_ids = np.arange(1, len(percent) + 1)
    if class_ids.max() > len(percent):
        raise UserError(
            f"{path} has {len(percent)} rows, but classes.txt has class {class_ids.max()}. "
            "Restore the original file."
        )
    return (percent[class_ids - 1][:, SELECTED] >= 50).astype(np.float32)


def _read_answers(home: Path, ids: list[int], labelling: str) -> tuple[NDArray[np.int8], NDArray[np.int8]]:
    """Presence and certainty, each (images, 112), for the images with these ascending ids."""
    advice = "Pass --concepts class to use the class-level attribute file instead."
    path = find(home, "image_attribute_labels.txt")
    if path is None:
        raise UserError(f"--concepts {labelling} needs image_attribute_labels.txt under {home}. {advice}")
    answers = _parse_answers(path)
    answered = len(np.unique(answers[:, 0]))
    answers = answers[np.isin(answers[:, 0], ids)]
    cells = np.searchsorted(ids, answers[:, 0]) * ATTRIBUTES + answers[:, 1] - 1
    counts = np.bincount(cells, minlength=len(ids) * ATTRIBUTES).reshape(-1, ATTRIBUTES)
    if (repeated := np.argwhere(counts > 1)).size:
        row, position = repeated[0]
        raise UserError(
            f"{path} answers attribute {position + 1} of image {ids[row]} more than once. "
            "Restore the original file."
        )
    if not (whole := counts[:, SELECTED].all(axis=1)).all():
        raise UserError(
            f"{path} has answers for only {answered:,} images. --concepts {labelling} needs all the answers "
            f"for {len(ids):,}, and those for image {ids[whole.argmin()]} are lacking. {advice}"
        )
    table = np.zeros((len(ids) * ATTRIBUTES, 2), dtype=np.int8)
    table[cells] = answers[:, 2:]
    selected = table.reshape(-1, ATTRIBUTES, 2)[:, SELECTED]
    return selected[..., 0], selected[..., 1]


def _parse_answers(path: Path) -> NDArray[np.int32]:
    """Image, attribute, presence and certainty. Later fields are ignored: some lines have a stray one."""
    low, high = (1, 1, 0, 1), (np.iinfo(np.int32).max, ATTRIBUTES, 1, 4)
    text = read_text(path)
    if not tidy(text):
        return np.zeros((0, 4), dtype=np.int32)
    try:
        answers = np.loadtxt(
            filter(None, map(tidy, text_lines(text))), dtype=np.int32, usecols=range(4), ndmin=2
        )
        if ((answers >= low) & (answers <= high)).all():
            return answers
    except ValueError:
        pass
    for line in read_lines(path):  # the slow way, only to name the line
        if len(line.fields) < 4 or not all(
            low[field] <= line.integer(field) <= high[field] for field in range(4)
        ):
            raise UserError(
                f"{line.origin}: expected an image id, an attribute from 1 to 312, 0 or 1, and a certainty "
                "from 1 to 4. Restore the original file."
            )
    raise UserError(f"{path} is not a list of answers. Restore the original file.")
