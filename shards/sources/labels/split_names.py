"""Reads splits from the names of folders, files and tables, so that none is drawn over."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from conceptry.shards.tables.options import SplitNames
from conceptry.utils.errors import UserError

_SPELLINGS = {
    "train": ("train", "training", "trn", "trainval"),
    "val": ("val", "valid", "validation", "validate", "dev"),
    "test": ("test", "testing", "tst"),
}
_SPLITS = {spelling: split for split, spellings in _SPELLINGS.items() for spelling in spellings}
_FILLER = re.compile(r"[ _-]?((data)?set|data|images|imgs|split)$")
_ANYWAY = "--split-names ignore to draw splits anyway"


def split_named(text: str) -> str | None:
    """The split that a whole name stands for, as 'Testing' and 'training_set' do."""
    return _SPLITS.get(_FILLER.sub("", text.casefold()))


@lru_cache(maxsize=4096)
def mentioned(name: str) -> tuple[str, ...]:
    """The splits among the words of one name, such as 'seg_train' or 'myTestImages'."""
    words = re.split(r"[^A-Za-z]+|(?<=[a-z]{2})(?=[A-Z][a-z]{2})", name)
    return tuple(split for word in words if (split := split_named(word)))


def splits_in(path: str) -> list[str]:
    """Those that a relative path mentions: in its nearest folder that has any, or else in its name."""
    *folders, name = path.split("/")
    return list(next(filter(None, map(mentioned, (*reversed(folders), name))), ()))


def splits_by_path(
    paths: Sequence[str], labels: Sequence[str], answer: SplitNames, places: Sequence[Path] = ()
) -> list[str] | None:
    """Each sample's split, or None if they are to be drawn. `places` are the tables and the images' folder.

    Paths are taken at their word if each names one split, and some train. Less than that is a question.
    """
    if answer == "ignore" or not paths:
        return None
    shared = os.path.commonprefix([path.split("/")[:-1] for path in paths])  # noqa: RUF071 (of lists)
    found = [
        _mentions(path.split("/")[len(shared) :], label) for path, label in zip(paths, labels, strict=True)
    ]
    named = [(folders or name or [""])[0] for folders, name in found]
    agreed = all(len(set(folders or name)) == 1 for folders, name in found)
    if len(set(named)) > 1 and (answer == "use" or (agreed and "train" in named)):
        return [split or "train" for split in named]
    if len(set(named)) > 1 and (at := _telling(found, named, labels)) is not None:
        raise UserError(
            f"The path '{paths[at]}' names the split {named[at]}, but the paths do not divide plainly into "
            "train, val and test. Pass --split-names use to follow them and train on those that name none, "
            f"or {_ANYWAY}."
        )
    # All of it may be one held-out split. Of an absolute path, only the end says what the images are.
    above = "/".join(shared[-2:] if paths[0].startswith("/") else shared)
    signs = [(paths[0], [named[0]] if len(set(named)) == 1 else []), (paths[0], splits_in(f"{above}/"))]
    for sign, splits in [*signs, *((str(place), _splits_of_place(place)) for place in places)]:
        if len(set(splits)) == 1 and splits[0] in ("val", "test"):
            if answer == "use":
                return [splits[0]] * len(paths)
            raise UserError(
                f"'{sign}' is named as {splits[0]} data, of which drawn splits would train on most. Pass "
                f"--split {splits[0]} to keep it whole, or {_ANYWAY}."
            )
    return None


def _mentions(parts: list[str], label: str) -> tuple[list[str], list[str]]:
    """By the folders, outermost first, and by the file. A class such as 'test_tube' names no split."""
    *folders, name = map(mentioned, parts)
    if of_class := mentioned(label):
        name = tuple(split for split in name if split not in of_class)
        if of_class in folders:
            del folders[-1 - folders[::-1].index(of_class)]
    # A folder 'train_val' is for training, and one called 'train_test' says nothing.
    clear = [
        "train" if "train" in splits else splits[0]
        for splits in folders
        if splits and not {"train", "test"} <= set(splits)
    ]
    return clear, list(name)


def _telling(
    found: Sequence[tuple[list[str], list[str]]], named: Sequence[str], labels: Sequence[str]
) -> int | None:
    """A sample whose path suggests that there are splits. One stray 'blood_test.png' does not."""
    held_out = [at for at, split in enumerate(named) if split in ("val", "test")]
    if len(held_out) >= max(2, len(named) / 100) or any(found[at][0] for at in held_out):
        return held_out[0]
    training = [at for at, split in enumerate(named) if split == "train" and found[at][0]]
    return training[0] if len({labels[at] for at in training}) > 1 else None  # or else a class of trains


def _splits_of_place(place: Path) -> Sequence[str]:
    """People try things out in folders called 'test', so a folder counts only beside one for training."""
    folder = place.absolute() if place.is_dir() else place.absolute().parent
    if not place.is_dir() and (splits := mentioned(place.name)):
        return splits
    if not (splits := mentioned(folder.name)) or not os.access(folder.parent, os.R_OK):
        return ()
    partner = re.sub("|".join(sorted(_SPLITS, key=len, reverse=True)), "", folder.name.casefold())
    beside = (other.name for other in folder.parent.iterdir() if mentioned(other.name) == ("train",))
    paired = any(
        split_named(name) or re.sub("training|train", "", name.casefold()) == partner for name in beside
    )
    return splits if paired else ()
