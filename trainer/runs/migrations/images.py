"""Training images that are not on record. Runs of formats 1 and 2 list none, and shards of format 1 store
no digests of them."""

from pathlib import Path

import numpy as np

from conceptry.shards.images.encoding import stored_digest
from conceptry.shards.reader import ShardSet
from conceptry.trainer.config.schema import Config
from conceptry.trainer.runs.data import image_split, open_shards
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.image_record import UNKNOWN, Images, recorded_images
from conceptry.trainer.runs.splits import dealt_folds, divided_at, in_fold
from conceptry.utils.errors import UserError

_DECODED_AT_ONCE = 256


def split_images(shards: ShardSet, name: str) -> Images:
    """In the split's order. Where the shards store no digests, their images are decoded."""
    if (stored := shards.split(name).records["digest"]).all():
        return Images(stored)
    try:
        split = image_split(shards, name)
    except UserError:
        return UNKNOWN
    parts = np.array_split(np.arange(len(split)), -(-len(split) // _DECODED_AT_ONCE))
    digests = [stored_digest(data) for ids in parts for data in split.payloads(ids)]
    return Images(np.array(digests, np.uint64), complete=split.manifest.max_side is None)


def overlap_is_ruled_out(config: Config, shards: ShardSet) -> bool:
    """Spares decoding all the images of shards that store no digests."""
    manifest, stored = shards.manifest, shards.split(shards.splits[0]).records["digest"].all()
    shared = manifest.identical_images if config.data.fold else manifest.identical_across_splits
    return not (stored or shared or config.train.init_from)


def recovered_images(folder: RunFolder, shards: ShardSet | None, successors: tuple[Path, ...] = ()) -> Images:
    """From the shards of a run that recorded none. `successors` are the runs that started from it."""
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
    images = split_images(in_fold(shards, config.data.fold), "train")
    if config.data.fold and shards.manifest.identical_images:  # its folds may have divided them
        images = images.joined(split_images(dealt_fold(shards, config.data.fold), "train"))
    if config.train.init_from is None:
        return images
    earlier = RunFolder(config.train.init_from)
    if (recorded := recorded_images(earlier)) is not None:
        return images.joined(recorded)
    return images.joined(recovered_images(earlier, shards, (*successors, folder.path.resolve())))


def dealt_fold(shards: ShardSet, fold: str) -> ShardSet:
    """The fold that formats 1 and 2 trained on, before identical images are brought together."""
    return divided_at(shards, *dealt_folds(shards, fold), fold)
