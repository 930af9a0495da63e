"""Finds the samples of a source that must not be written, without opening an image."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from conceptry.shards.format.manifest import SPLITS
from conceptry.shards.format.source import MOST_CLASSES, MOST_CONCEPTS, Concept, Sample, Source
from conceptry.utils.errors import UserError


def describe(sample: Sample) -> str:
    return f"{sample.origin}: '{sample.name}'" if sample.origin else f"'{sample.name}'"


def screen(source: Source) -> tuple[list[Sample], list[str]]:
    """The samples to keep, and one problem for each of the others."""
    for kind, count, most in (
        ("concepts", len(source.concepts), MOST_CONCEPTS),
        ("classes", len(source.classes), MOST_CLASSES),
    ):
        if count > most:
            raise UserError(f"The data has {count:,} {kind}, past the limit of {most:,}. Check its columns.")
    samples = list(source.samples)
    faults: dict[int, str] = {}
    for at, fault in (*_bad_labels(source, samples), *_repeated_names(samples), *_shared_files(samples)):
        faults.setdefault(at, fault)
    kept = [sample for at, sample in enumerate(samples) if at not in faults]
    return kept, [f"{describe(samples[at])} {faults[at]}" for at in sorted(faults)]


def _bad_labels(source: Source, samples: Sequence[Sample]) -> Iterator[tuple[int, str]]:
    width = len(source.concepts)
    values = np.full((len(samples), width), np.nan, np.float32)
    for at, sample in enumerate(samples):
        if sample.split not in SPLITS:
            yield at, f"is in the split '{sample.split}', which is none of {', '.join(SPLITS)}"
        elif sample.label is not None and not 0 <= sample.label < len(source.classes):
            yield at, f"has the label {sample.label}, but there are {len(source.classes)} classes"
        elif np.shape(sample.concepts) != (width,):
            yield at, f"has {np.size(sample.concepts)} concept values instead of {width}"
        else:
            values[at] = sample.concepts
    lowest, highest = np.array([_range(concept) for concept in source.concepts], np.float32).reshape(-1, 2).T
    for at, column in np.argwhere(np.isinf(values) | (values < lowest) | (values > highest)).tolist():
        concept = source.concepts[column]
        yield at, f"has the value {values[at, column]:g} for the {concept.kind} concept '{concept.name}'"


def _range(concept: Concept) -> tuple[float, float]:
    levels = (0, 1) if concept.kind == "binary" else concept.levels or (-np.inf, np.inf)
    return levels[0], levels[-1]


def _repeated_names(samples: Sequence[Sample]) -> Iterator[tuple[int, str]]:
    """Of rows that agree the first stays. Where they disagree nothing says which is right, so all go."""
    for group in _groups(samples, lambda sample: sample.name):
        first = samples[group[0]]
        if len({samples[at].split for at in group}) > 1:
            yield from _in_two_splits(samples, group)
        elif all(_same_labels(first, samples[at]) for at in group[1:]):
            yield from ((at, f"repeats {first.origin or 'an earlier sample'}") for at in group[1:])
        else:
            yield from ((at, "is repeated with different labels") for at in group)


def _shared_files(samples: Sequence[Sample]) -> Iterator[tuple[int, str]]:
    # Only folders are resolved: stores that deduplicate link distinct images with equal bytes to one file.
    @cache
    def real_folder(path: str) -> str:
        parent, name = os.path.split(path)
        if name in ("", "..") or os.path.islink(path):  # noqa: PTH114  (pathlib is several times slower)
            return os.path.realpath(path)
        return f"{real_folder(parent).rstrip('/')}/{name}"

    def file_of(sample: Sample) -> Hashable:
        if not isinstance(sample.image, Path):
            return None
        folder, name = os.path.split(sample.image)
        return real_folder(folder), name

    for group in _groups(samples, file_of):
        if len({samples[at].split for at in group}) > 1:
            yield from _in_two_splits(samples, group)


def _in_two_splits(samples: Sequence[Sample], group: list[int]) -> Iterator[tuple[int, str]]:
    by_split = {samples[at].split: samples[at] for at in group}
    for at in group:
        split = samples[at].split
        twin = next(other for other in by_split.values() if other.split != split)
        yield at, f"is in two splits: {split} here, and {twin.split} as {describe(twin)}"


def _same_labels(first: Sample, second: Sample) -> bool:
    return first.label == second.label and np.array_equal(first.concepts, second.concepts, equal_nan=True)


def _groups(samples: Sequence[Sample], key_of: Callable[[Sample], Hashable]) -> list[list[int]]:
    """The positions of samples that share a key other than None."""
    first_at: dict[Hashable, int] = {}
    later = defaultdict(list)
    for at, sample in enumerate(samples):
        if (key := key_of(sample)) is not None and (first := first_at.setdefault(key, at)) != at:
            later[first].append(at)
    return [[first, *others] for first, others in later.items()]
