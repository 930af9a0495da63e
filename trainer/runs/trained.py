"""The images that a model has learnt from, by their pixels' digests, so that no score includes them."""

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from conceptry.shards.images.encoding import stored_digest
from conceptry.shards.reader import ShardSet, Split
from conceptry.trainer.config.schema import Config
from conceptry.trainer.runs.data import image_split, open_shards
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.splits import dealt_fold, in_fold
from conceptry.trainer.runs.weights import read_tensors, write_tensors
from conceptry.utils.errors import UserError
from conceptry.utils.files import cache_folder

log = logging.getLogger(__name__)
FILE_NAME, FORMAT_VERSION = "trained-images.safetensors", 1
_DECODED_AT_ONCE = 256


class Images(NamedTuple):
    """Digests of images. Without `complete`, some image has none, or one that its copy would not match."""

    digests: NDArray[np.uint64]
    complete: bool = True

    def joined(self, other: "Images") -> "Images":
        return Images(np.union1d(self.digests, other.digests), self.complete and other.complete)


UNKNOWN = Images(np.zeros(0, np.uint64), complete=False)


class Unseen(NamedTuple):
    """Which samples of a split may be scored."""

    ids: NDArray[np.int64]
    left_out: int
    certain: bool  # that none of `ids` was trained on

    @classmethod
    def all_of(cls, split: Split) -> "Unseen":
        return cls(np.arange(len(split)), 0, True)


def trained_by_config(config: Config, shards: ShardSet, resumed: RunFolder | None) -> Images:
    """What a run will have seen by its end, given the shards of its fold."""
    images = _images(shards, "train")
    if resumed is not None:
        return images.joined(trained_by_run(resumed, open_shards(config.data.path)))
    if config.train.init_from is not None:
        return images.joined(trained_by_run(RunFolder(config.train.init_from)))
    return images


def overlap_is_ruled_out(config: Config, shards: ShardSet) -> bool:
    """Spares decoding all the images of shards that store no digests."""
    manifest, stored = shards.manifest, shards.split(shards.splits[0]).records["digest"].all()
    shared = manifest.identical_images if config.data.fold else manifest.identical_across_splits
    return not (stored or shared or config.train.init_from)


def trained_by_run(folder: RunFolder, shards: ShardSet | None = None) -> Images:
    """By a run or an export, and by the runs that it started from.

    `shards` stand in for a run's own if they have its fingerprint, since data moves.
    """
    if (file := _file(folder)).exists():
        tensors, record = read_tensors(file, FORMAT_VERSION)
        return Images(tensors["digests"].numpy().view(np.uint64), record["complete"])
    return _from_shards(folder, shards, ())


def _from_shards(folder: RunFolder, shards: ShardSet | None, successors: tuple[Path, ...]) -> Images:
    """For a run that recorded no images."""
    if not folder.record_file.exists() or folder.path.resolve() in successors:
        return UNKNOWN
    config, fingerprint = folder.config(), folder.record()["fingerprint"]
    if shards is None or shards.manifest.fingerprint != fingerprint:
        try:
            shards = open_shards(config.data.path)
        except UserError:
            return UNKNOWN
    if shards.manifest.fingerprint != fingerprint:
        if successors:  # their training is done, and they must still open
            return UNKNOWN
        raise UserError(
            f"The shards that the run in {folder.path} trained on have been replaced at {shards.location}, "
            "and it has no record of their images, so some new test images may be among them. Put its "
            "shards back and give the new ones another folder, or train a new run from the start."
        )
    images = _images(in_fold(shards, config.data.fold), "train")
    if config.data.fold and shards.manifest.identical_images:  # its folds may have divided them
        images = images.joined(_images(dealt_fold(shards, config.data.fold), "train"))
    if config.train.init_from is None:
        return images
    earlier = RunFolder(config.train.init_from)
    if _file(earlier).exists():
        return images.joined(trained_by_run(earlier))
    return images.joined(_from_shards(earlier, shards, (*successors, folder.path.resolve())))


def record_trained(folder: RunFolder, images: Images) -> None:
    digests = torch.from_numpy(np.unique(images.digests).view(np.int64))
    write_tensors(_file(folder), {"digests": digests}, {"complete": images.complete}, FORMAT_VERSION)


def remember_export(run: RunFolder, export: Path) -> None:
    """So that this user's audits of the export leave out the same images as those of the run."""
    try:
        record_trained(RunFolder(export), trained_by_run(run))
    except UserError as error:
        log.info("An audit of this export will not know its training images. %s", error)


def _file(folder: RunFolder) -> Path:
    if folder.record_file.exists() or not folder.model_file.exists():
        return folder.path / FILE_NAME
    # An export is passed on, and digests would tell who has an image whether it was in the training set.
    with folder.model_file.open("rb") as model:
        return cache_folder() / "trained" / f"{hashlib.file_digest(model, 'sha256').hexdigest()}.safetensors"


def unseen_samples(shards: ShardSet, names: Iterable[str], trained: Images) -> dict[str, Unseen]:
    found = {}
    for name in names:
        images = _images(shards, name)
        seen = np.isin(images.digests, trained.digests)
        ids = np.flatnonzero(~seen) if seen.any() else np.arange(len(shards.split(name)))
        if not len(ids):
            raise UserError(
                f"All {len(seen):,} images of the {name} split of {shards.location} are identical to ones "
                "that the model, or the run that it starts from, trains on. Give that split its own images."
            )
        found[name] = Unseen(ids, int(seen.sum()), trained.complete and images.complete)
    return found


def without_trained(shards: ShardSet, unseen: dict[str, Unseen]) -> ShardSet:
    return shards.with_splits(
        {name: shards.split(name).select(samples.ids) for name, samples in unseen.items() if samples.left_out}
    )


def _images(shards: ShardSet, name: str) -> Images:
    """In the split's order. Shards of format 1 store no digests, so their images are decoded."""
    if (stored := shards.split(name).records["digest"]).all():
        return Images(stored)
    try:
        split = image_split(shards, name)
    except UserError:
        return UNKNOWN
    parts = np.array_split(np.arange(len(split)), -(-len(split) // _DECODED_AT_ONCE))
    digests = [stored_digest(data) for ids in parts for data in split.payloads(ids)]
    return Images(np.array(digests, np.uint64), complete=split.manifest.max_side is None)
