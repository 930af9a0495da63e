"""The images that a model has learnt from, by their pixels' digests, so that no score includes them."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.reader import ShardSet, Split
from conceptry.trainer.config.schema import Config
from conceptry.trainer.runs.data import open_shards
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.image_record import Images, record_trained, recorded_images
from conceptry.trainer.runs.migrations.images import recovered_images, split_images
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)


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
    images = split_images(shards, "train")
    if resumed is not None:
        return images.joined(trained_by_run(resumed, open_shards(config.data.path)))
    if config.train.init_from is not None:
        return images.joined(trained_by_run(RunFolder(config.train.init_from)))
    return images


def trained_by_run(folder: RunFolder, shards: ShardSet | None = None) -> Images:
    """By a run or an export, and by the runs that it started from.

    `shards` stand in for a run's own if they have its fingerprint, since data moves.
    """
    return recorded_images(folder) or recovered_images(folder, shards)


def remember_export(run: RunFolder, export: Path) -> None:
    """So that this user's audits of the export leave out the same images as those of the run."""
    try:
        record_trained(RunFolder(export), trained_by_run(run))
    except UserError as error:
        log.info("An audit of this export will not know its training images. %s", error)


def unseen_samples(shards: ShardSet, names: Iterable[str], trained: Images) -> dict[str, Unseen]:
    found = {}
    for name in names:
        images = split_images(shards, name)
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
