"""A folder of images for each class, with no table and no concepts."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from conceptry.shards.format.source import Source
from conceptry.shards.sources.files.layout import is_image, list_images, subfolders
from conceptry.shards.sources.labels.assembly import assemble
from conceptry.shards.sources.labels.classes import class_key
from conceptry.shards.sources.labels.entries import Entry
from conceptry.shards.sources.labels.split_names import mentioned, split_named
from conceptry.shards.tables.concepts import ConceptColumns
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError
from conceptry.utils.text import natural_order, tidy

log = logging.getLogger(__name__)
ClassFolder = tuple[Path, str | None]  # with its split
_ARRAYS = (".npy", ".npz")


def read_folders(path: Path, options: TableOptions) -> Source:
    root = path
    while len(inner := subfolders(root)) == 1 and not split_named(inner[0].name) and subfolders(inner[0]):
        root = inner[0]  # as an archive wraps them
    folders, problems = class_folders(root, options), list[str]()
    found = class_images(path, root, folders, problems)
    classes = sorted({entry.label for entry in found}, key=natural_order)
    if len(classes) < 2:
        raise UserError(
            f"{path} has images in {len(classes)} class folder(s). Give the folder that holds one for each "
            "class, or that holds train, val and test with those inside."
            + "".join(f"\n  {problem}" for problem in problems[:5])
        )
    _check_spellings(classes)
    _check_levels(root, folders, classes, options)
    if empty := sorted({tidy(folder.name) for folder, _ in folders} - set(classes)):
        log.warning("These folders hold no image, and are no class: %s.", ", ".join(empty[:10]))
    none = ConceptColumns([], np.zeros((1, 0), np.float32), {})
    return assemble("folders", _of_trained_classes(found, problems), none, options, problems, classes, [root])


def class_folders(root: Path, options: TableOptions) -> list[ClassFolder]:
    """`<class>/` or `<split>/<class>/`."""
    folders = subfolders(root)
    inside = {folder: _unwrapped(folder) for folder in folders if len(set(mentioned(folder.name))) == 1}
    # Names such as seg_train and seg_test are splits, but a class may be called test_tube.
    shared = Counter(inner.name for found in inside.values() for inner in found)
    alike = len(inside) == len(folders) or max(shared.values(), default=0) > 1
    splits = {folder: mentioned(folder.name)[0] for folder in inside if alike or split_named(folder.name)}
    by_split = [(inner, split) for folder, split in splits.items() for inner in inside[folder]]
    if not by_split:
        if options.subfolders == "class":
            folders = [inner for folder in folders for inner in subfolders(folder)]
        return [(folder, None) for folder in folders]
    if options.split_names == "ignore":
        return [(folder, None) for folder, _ in by_split]
    # Images in any other folder are then reported, for having no split.
    return [*by_split, *((folder, folder.name) for folder in folders if folder not in splits)]


def _unwrapped(split: Path) -> list[Path]:
    """Its subfolders, also if an archive has repeated it, as in training_set/training_set/cats."""
    inner = subfolders(split)
    return subfolders(inner[0]) if [folder.name for folder in inner] == [split.name] else inner


def class_images(
    top: Path,
    root: Path,
    folders: Sequence[ClassFolder],
    problems: list[str],
    is_class: Callable[[Path], bool] = lambda _: True,
) -> list[Entry]:
    """Named from `root`. All else under a class's folder, and any other image under `top`, is a problem."""
    found = []
    for folder, split in folders:
        listing = list_images(folder)
        problems += listing.problems if is_class(folder) else []
        found += [
            Entry(tidy(image.relative_to(root).as_posix()), image, str(image), tidy(folder.name), 0, split)
            for image in listing.images
        ]
    if not all(entry.name.lower().endswith(_ARRAYS) for entry in found):  # they may be masks or embeddings
        arrays = [entry for entry in found if entry.name.lower().endswith(_ARRAYS)]
        problems += [f"{entry.origin} is an array among image files" for entry in arrays]
        found = [entry for entry in found if not entry.name.lower().endswith(_ARRAYS)]
    rest = list_images(top, besides={folder for folder, _ in folders})
    problems += [f"{image} is in no class's folder" for image in rest.images if image.suffix not in _ARRAYS]
    problems += [
        f"{path} {why}" for path, why in rest.refused.items() if not path.is_file() or is_image(path)
    ]
    return found


def _check_spellings(classes: list[str]) -> None:
    spellings = defaultdict(list)
    for name in classes:
        spellings[class_key(name)].append(name)
    for first, second, *_ in (names for names in spellings.values() if len(names) > 1):
        raise UserError(f"The folders '{first}' and '{second}' could be one class or two. Rename one.")


def _check_levels(
    root: Path, folders: Sequence[ClassFolder], classes: list[str], options: TableOptions
) -> None:
    """Asks if what would be the classes looks like splits, or like parts that each hold the classes."""
    if any(split for _, split in folders):
        return
    named = classes if all(map(mentioned, classes)) else list(filter(split_named, classes))
    if len({mentioned(name) for name in named}) > 1 and options.split_names != "ignore":
        raise UserError(
            f"The folders {' and '.join(named)} of {root} are named as splits, but hold no class folders. "
            "Give the labels in a table, with `conceptry shard table`, or pass --split-names ignore if they "
            "are the classes."
        )
    inner = [{place.name for place in subfolders(folder)} for folder, _ in folders]
    common = sorted(name for name in set.intersection(*filter(None, inner), set().union(*inner)))
    if (
        options.subfolders is None
        and sum(map(bool, inner)) > 1
        and sum(not mentioned(name) for name in common) > 1
    ):
        raise UserError(
            f"Folders of {root}, such as '{classes[0]}' and '{classes[1]}', each hold '{common[0]}' and "
            f"'{common[1]}', so either could be the classes. Pass --subfolders class for the inner ones, or "
            "--subfolders ignore for the outer; or --subfolders group if the inner ones are people."
        )


def _of_trained_classes(entries: list[Entry], problems: list[str]) -> list[Entry]:
    """A folder that only val or test has, such as `images`, is rarely a class."""
    trained = {entry.label for entry in entries if entry.split == "train"}
    strange = [entry for entry in entries if entry.split in ("val", "test") and entry.label not in trained]
    if not trained or not strange:
        return entries
    problems += [
        f"{entry.origin} is in the folder '{entry.label}', which is no class of the training split; move it "
        "to its class's folder, or give the labels in a table"
        for entry in strange
    ]
    return [entry for entry in entries if entry.split not in ("val", "test") or entry.label in trained]
