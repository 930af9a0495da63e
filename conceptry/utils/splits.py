"""Seeded, stratified splits and folds that never divide a group."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from conceptry.utils.errors import UserError


def draw_folds(labels: Sequence[int], count: int, seed: int, groups: Sequence[Hashable] | None) -> list[int]:
    """Each sample's fold, from 0. Groups are dealt out class by class, each to the smallest fold."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for position in range(len(labels)):
        members[groups[position] if groups else position].append(position)
    folds, sizes = [0] * len(labels), [0] * count
    for unit in _dealing_order(list(members.values()), labels, Counter(labels), seed):
        fold = sizes.index(min(sizes))
        sizes[fold] += len(unit)
        for position in unit:
            folds[position] = fold
    return folds


def draw_splits(
    labels: Sequence[int],
    given: Sequence[str] | None = None,
    *,
    val: float,
    test: float = 0.0,
    seed: int,
    groups: Sequence[Hashable] | None = None,
) -> list[str]:
    """Each sample's split, after moving the shares `val` and `test` of the training samples out of training.

    Without `given`, all samples start in training. Groups are dealt out class by class, each to the split
    that lags its share most, so both the totals and every class come close to the shares.
    """
    if val + test >= 1:
        raise UserError("No samples are left for training. Lower --val-fraction or --test-fraction.")
    splits = list(given or ["train"] * len(labels))
    members: dict[Hashable, list[int]] = defaultdict(list)
    for position, split in enumerate(splits):
        if split == "train":
            members[groups[position] if groups else position].append(position)
    shares = {
        name: share for name, share in [("train", 1 - val - test), ("val", val), ("test", test)] if share
    }
    in_training = Counter(labels[position] for unit in members.values() for position in unit)
    dealt: dict[str, list[list[int]]] = {name: [] for name in shares}
    sizes = dict.fromkeys(shares, 0)
    trained: set[int] = set()
    for unit in _dealing_order(list(members.values()), labels, in_training, seed):
        split = min(shares, key=lambda name: (sizes[name] + len(unit) / 2) / shares[name])
        if split == "train" or any(labels[position] not in trained for position in unit):
            split = "train"  # no class may be left without a training sample
            trained.update(labels[position] for position in unit)
        dealt[split].append(unit)
        sizes[split] += len(unit)
    return _assigned(dealt, labels, splits)


def joined_groups(*keys: Sequence[Hashable]) -> list[int]:
    """A number for each sample, the same for those that a chain of equal keys joins. None joins nothing."""
    parents = list(range(len(keys[0])))

    def root(position: int) -> int:
        while parents[position] != position:
            parents[position] = parents[parents[position]]
            position = parents[position]
        return position

    for column in keys:
        first: dict[Hashable, int] = {}
        for position, key in enumerate(column):
            if key is not None:
                parents[root(position)] = root(first.setdefault(key, position))
    return [root(position) for position in range(len(parents))]


def reunited(labels: Sequence[int], drawn: Sequence[str], groups: Sequence[Hashable]) -> list[str]:
    """The drawn splits with each divided group in one. Those fill the places they left; others stay."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for position, group in enumerate(groups):
        members[group].append(position)
    dealt: dict[str, list[list[int]]] = {split: [] for split in dict.fromkeys(["train", *sorted(set(drawn))])}
    divided: list[list[int]] = []
    for unit in members.values():
        found = {drawn[position] for position in unit}
        (divided if len(found) > 1 else dealt[found.pop()]).append(unit)
    vacant = Counter(drawn[position] for unit in divided for position in unit)
    vacant_by_class = Counter((drawn[position], labels[position]) for unit in divided for position in unit)
    trained = {labels[position] for unit in dealt["train"] for position in unit}
    for unit in sorted(divided, key=len, reverse=True):
        classes = {labels[position] for position in unit}
        room = {name: vacant[name] + sum(vacant_by_class[name, label] for label in classes) for name in dealt}
        split = max(room, key=room.__getitem__) if classes <= trained else "train"
        trained |= classes if split == "train" else set()
        dealt[split].append(unit)
        vacant[split] -= len(unit)
        vacant_by_class.subtract((split, labels[position]) for position in unit)
    return _assigned(dealt, labels, list(drawn)) if divided else list(drawn)


def _assigned(dealt: dict[str, list[list[int]]], labels: Sequence[int], splits: list[str]) -> list[str]:
    """`splits`, changed to where each unit was dealt. No split stays empty."""
    for split, units in dealt.items():
        if not units and any(dealt.values()):
            units.append(_spare_unit(dealt["train"], labels, split))
        for position in (position for unit in units for position in unit):
            splits[position] = split
    return splits


def drawn_splits(val: float, test: float = 0.0) -> list[str]:
    """Their names, for `Source.drawn_splits`."""
    return [name for name, share in (("val", val), ("test", test)) if share]


def _dealing_order(
    units: list[list[int]], labels: Sequence[int], counts: Counter[int], seed: int
) -> list[list[int]]:
    # RandomState, because its stream is frozen: a seed gives the same split under any numpy.
    shuffled = [units[position] for position in np.random.RandomState(seed).permutation(len(units))]
    # A group of mixed classes counts towards its rarest one.
    return sorted(shuffled, key=lambda unit: min((counts[labels[member]], labels[member]) for member in unit))


def _spare_unit(training: list[list[int]], labels: Sequence[int], split: str) -> list[int]:
    """Takes the smallest group that training can do without, for a split that would be empty."""
    counts = Counter(labels[position] for unit in training for position in unit)
    for unit in sorted(training, key=len):
        needed = Counter(labels[position] for position in unit)
        if max(needed) >= 0 and all(counts[label] > count for label, count in needed.items()):
            training.remove(unit)
            return unit
    raise UserError(
        f"There are too few different images or groups to fill a {split} split and still train on every "
        f"class. Add some, or pass --{split}-fraction 0."
    )
