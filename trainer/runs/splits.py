"""The splits that a run sees: its fold, its share of the concepts, and only labelled samples to score."""

import copy

import numpy as np
import torch
from numpy.typing import NDArray

from conceptry.shards.reader import ShardSet, Split
from conceptry.trainer.config.schema import Config
from conceptry.trainer.metrics.statistics import seeded_rows
from conceptry.trainer.parts.annotations import stratified_rows
from conceptry.trainer.parts.contract import CALIBRATION_SPLIT
from conceptry.utils.errors import UserError
from conceptry.utils.splits import draw_folds, joined_groups
from conceptry.utils.text import natural_order


def as_divided(shards: ShardSet, config: Config) -> ShardSet:
    """A run's own shards in its fold, with any samples for calibration taken out of `val`."""
    shards = in_fold(shards, config.data.fold)
    if not config.model.calibrates_on_validation or "val" not in shards.splits:
        return shards
    val = shards.split("val")
    held = np.array(draw_folds(val.labels.tolist(), 2, shards.manifest.seed, val.columns.get("group"))) == 1
    if not held.any():
        raise UserError(
            f"{config.model.name} is calibrated on half of the validation split, but that of "
            f"{shards.location} has only one sample or group. Shard the data again with a larger one."
        )
    return shards.with_splits(
        {"val": val.select(np.flatnonzero(~held)), CALIBRATION_SPLIT: val.select(np.flatnonzero(held))}
    )


def as_trained(shards: ShardSet, config: Config) -> ShardSet:
    """`shards` are those of the run's fold."""
    shards = _labelled(shards, ("val", "test"))
    if config.data.concept_share == 1:
        return shards
    train = copy.copy(shards.split("train"))
    order = np.random.RandomState(config.run.seed % 2**32).permutation(len(train))
    shown = order.argsort() < max(1, round(config.data.concept_share * len(train)))
    train.known = train.known & shown[:, None]
    train.concepts = train.concepts * train.known
    return shards.with_splits({"train": train})


def as_scored(shards: ShardSet) -> ShardSet:
    return _labelled(shards, shards.splits)


def seeded_share(shards: ShardSet, name: str, most: int) -> ShardSet:
    """With at most so many samples in that split, and every class among them."""
    split = shards.split(name)
    order = seeded_rows(len(split), len(split))
    rows = order[stratified_rows(torch.from_numpy(split.labels)[order], most)]
    return shards.with_splits({name: split.select(rows.sort().values.numpy())})


def _labelled(shards: ShardSet, names: tuple[str, ...]) -> ShardSet:
    return shards.with_splits(
        {name: shards.split(name).labelled() for name in names if name in shards.splits}
    )


def in_fold(shards: ShardSet, fold: str | None) -> ShardSet:
    """Train and val are pooled and divided again. The test split stays, and no fold depends on `run.seed`."""
    if fold is None:
        return shards
    pool, folds = dealt_folds(shards, fold)
    if "fold" not in pool.columns:
        folds = _with_copies_together(pool, folds)
    return divided_at(shards, pool, folds, fold)


def dealt_folds(shards: ShardSet, fold: str) -> tuple[Split, NDArray[np.int64]]:
    """Train and val as one split, and each sample's fold by its label and group."""
    pool = shards.split("train")
    if "val" in shards.splits:
        pool = pool.followed_by(shards.split("val"))
    return pool, np.array(_folds(pool, int(fold.partition("/")[2]), shards.location))


def divided_at(shards: ShardSet, pool: Split, folds: NDArray[np.int64], fold: str) -> ShardSet:
    """With that fold of `pool` as val, and the others as train."""
    held = folds == int(fold.partition("/")[0]) - 1
    if held.all() or not held.any():
        raise UserError(f"data.fold={fold} is empty: {shards.location} has too few samples or groups.")
    return shards.with_splits(
        {"train": pool.select(np.flatnonzero(~held)), "val": pool.select(np.flatnonzero(held))}
    )


def _with_copies_together(pool: Split, folds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Samples that identical images and groups connect move to the smallest of their folds."""
    digests = pool.records["digest"]
    if not digests.all() or len(np.unique(digests)) == len(pool):
        return folds
    groups = [name or None for name in pool.columns.get("group") or [""] * len(pool)]
    units = np.array(joined_groups(digests.tolist(), groups))
    folds, sizes = folds.copy(), np.bincount(folds)
    order = units.argsort(kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(units[order])) + 1):
        if len(members) > 1 and len(divided := np.unique(folds[members])) > 1:
            np.subtract.at(sizes, folds[members], 1)
            folds[members] = smallest = divided[sizes[divided].argmin()]
            sizes[smallest] += len(members)
    return folds


def _folds(pool: Split, count: int, location: str) -> list[int]:
    manifest = pool.manifest
    if (given := pool.columns.get("fold")) is not None:
        places = {name: at for at, name in enumerate(sorted(set(given), key=natural_order))}
        if len(places) != count:
            raise UserError(
                f"The column 'fold' of {location} gives {len(places)} folds. Set data.fold=K/{len(places)}."
            )
        return [places[name] for name in given]
    grouped = manifest.protocol.get("split_by_group") or manifest.protocol.get("split_by")
    if "group" not in pool.columns and grouped:
        raise UserError(
            f"{location} was split by group, but does not store the groups that data.fold must keep "
            "together. Shard the data again, or add a column 'group' with `conceptry relabel`."
        )
    return draw_folds(pool.labels.tolist(), count, manifest.seed, pool.columns.get("group"))
