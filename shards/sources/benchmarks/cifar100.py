"""CIFAR-100 (Krizhevsky 2009). The 20 superclasses are the concepts and the 100 classes the target."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.source import Concept, ImageRef, Sample, Source
from conceptry.shards.sources.benchmarks.pickles import load_pickle
from conceptry.shards.sources.benchmarks.text_files import read_lines
from conceptry.shards.sources.files.layout import list_images, require
from conceptry.utils.errors import UserError
from conceptry.utils.splits import draw_splits, drawn_splits

# For copies that lack names or coarse labels. Both kinds of label count in alphabetical order.
SUPERCLASSES = {
    "aquatic_mammals": "beaver dolphin otter seal whale",
    "fish": "aquarium_fish flatfish ray shark trout",
    "flowers": "orchid poppy rose sunflower tulip",
    "food_containers": "bottle bowl can cup plate",
    "fruit_and_vegetables": "apple mushroom orange pear sweet_pepper",
    "household_electrical_devices": "clock keyboard lamp telephone television",
    "household_furniture": "bed chair couch table wardrobe",
    "insects": "bee beetle butterfly caterpillar cockroach",
    "large_carnivores": "bear leopard lion tiger wolf",
    "large_man-made_outdoor_things": "bridge castle house road skyscraper",
    "large_natural_outdoor_scenes": "cloud forest mountain plain sea",
    "large_omnivores_and_herbivores": "camel cattle chimpanzee elephant kangaroo",
    "medium_mammals": "fox porcupine possum raccoon skunk",
    "non-insect_invertebrates": "crab lobster snail spider worm",
    "people": "baby boy girl man woman",
    "reptiles": "crocodile dinosaur lizard snake turtle",
    "small_mammals": "hamster mouse rabbit shrew squirrel",
    "trees": "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "vehicles_1": "bicycle bus motorcycle pickup_truck train",
    "vehicles_2": "lawn_mower rocket streetcar tank tractor",
}
_COARSE = {name: coarse for coarse, names in enumerate(SUPERCLASSES.values()) for name in names.split()}
CLASSES = sorted(_COARSE)
_PIXEL_BYTES = 3 * 32 * 32


class _Record(NamedTuple):
    name: str
    image: ImageRef
    fine: int
    coarse: int
    origin: str


def read_cifar100(root: Path, *, val_fraction: float = 0.1, seed: int = 0) -> Source:
    """Reads the binary form, the Python form, or folders of images by class."""
    train = require(root, "train.bin", "train", of="CIFAR-100")
    test = train.with_stem("test")
    if not test.exists():
        raise UserError(f"{test} is missing. Download CIFAR-100 again.")
    problems: list[str] = []
    from_folders = partial(_read_folders, problems=problems)
    read = _read_binary if train.suffix else from_folders if train.is_dir() else _read_python
    training, testing = read(train), read(test)
    records = training + testing
    given = ["train"] * len(training) + ["test"] * len(testing)
    splits = draw_splits([record.fine for record in records], given, val=val_fraction, seed=seed)
    classes, superclasses = _names(train.parent)
    one_hot = np.eye(len(SUPERCLASSES), dtype=np.float32)
    return Source(
        name="cifar100",
        concepts=[Concept(name=name, group="superclass") for name in superclasses],
        classes=classes,
        samples=[
            Sample(record.name, record.image, record.fine, one_hot[record.coarse], split, record.origin)
            for record, split in zip(records, splits, strict=True)
        ],
        protocol={"concepts": "superclasses, one-hot", "val_fraction": val_fraction, "seed": seed},
        problems=problems,
        drawn_splits=drawn_splits(val_fraction),
    )


def _read_binary(path: Path) -> list[_Record]:
    data = np.fromfile(path, dtype=np.uint8)
    if not len(data) or len(data) % (_PIXEL_BYTES + 2):
        raise UserError(
            f"{path} has {len(data):,} bytes, which is not a whole number of CIFAR-100's 3,074-byte records. "
            "It is cut short or is another data set; download CIFAR-100 again."
        )
    rows = data.reshape(-1, _PIXEL_BYTES + 2)
    return _records(path, rows[:, 2:], fine=rows[:, 1].tolist(), coarse=rows[:, 0].tolist())


def _read_python(path: Path) -> list[_Record]:
    content = load_pickle(path)
    try:
        data = np.asarray(content["data"])
        fine, coarse = ([int(label) for label in content[key]] for key in ("fine_labels", "coarse_labels"))
        whole = (
            data.dtype == np.uint8 and data.shape == (len(fine), _PIXEL_BYTES) and len(fine) == len(coarse)
        )
    except (KeyError, IndexError, TypeError, ValueError):
        whole = False
    if not whole:
        raise UserError(
            f"{path} should hold 'data' (N x 3072 bytes), N 'fine_labels' and N 'coarse_labels'. "
            "Download CIFAR-100 again."
        )
    return _records(path, data, fine, coarse)


def _records(
    path: Path, data: NDArray[np.uint8], fine: Sequence[int], coarse: Sequence[int]
) -> list[_Record]:
    images = np.ascontiguousarray(data.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    records = [
        _Record(f"{path.stem}-{row:05d}", images[row], fine[row], coarse[row], f"{path}, record {row + 1}")
        for row in range(len(images))
    ]
    for record in records:
        if not (0 <= record.fine < len(CLASSES) and 0 <= record.coarse < len(SUPERCLASSES)):
            raise UserError(
                f"{record.origin}: CIFAR-100 has no class {record.fine} in superclass {record.coarse}. "
                "Download it again."
            )
    return records


def _read_folders(path: Path, problems: list[str]) -> list[_Record]:
    listing, records = list_images(path), []
    problems += listing.problems
    for image in listing.images:
        name, *below = image.relative_to(path).parts
        if not below:
            problems.append(f"{image} is in no class's folder")
        elif name not in _COARSE:
            raise UserError(f"{path / name} is not named after a class of CIFAR-100. Rename or remove it.")
        else:
            place = image.relative_to(path.parent).as_posix()
            records.append(_Record(place, image, CLASSES.index(name), _COARSE[name], str(image)))
    if not records:
        raise UserError(f"{path} has no folders of images. Give the folder or archive that holds CIFAR-100.")
    return records


def _names(folder: Path) -> tuple[list[str], list[str]]:
    meta = load_pickle(folder / "meta") if (folder / "meta").is_file() else {}

    def names(key: str, standard: list[str]) -> list[str]:
        if (path := folder / f"{key}.txt").is_file():
            found = [line.fields[0] for line in read_lines(path, fields=1)]
        else:
            path, found = folder / "meta", meta.get(key, standard) if isinstance(meta, dict) else []
        if len(found) != len(standard):
            raise UserError(f"{path} has {len(found)} {key}, not {len(standard)}. Download CIFAR-100 again.")
        return [str(name) for name in found]

    return names("fine_label_names", CLASSES), names("coarse_label_names", list(SUPERCLASSES))
