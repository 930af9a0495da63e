"""What a data set's reader hands to the writer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue, model_validator

from conceptry.utils.frozen import Frozen

# A file; encoded bytes; pixels (H, W) or (H, W, 3), uint8 or float32; or a function that gives one of those.
ImageData = Path | bytes | NDArray[Any]
ImageRef = ImageData | Callable[[], ImageData]

UNLABELLED = -1  # in an index and in a batch
MOST_CONCEPTS, MOST_CLASSES = 50_000, 100_000
_MOST_LEVELS = 101
# Classes that are all among these words are stored as 0 and 1. Beside any other word they stay as they are.
TRUTHS = {"0": "0", "no": "0", "false": "0", "1": "1", "yes": "1", "true": "1"}


class Concept(Frozen):
    """One column of the concept labels.

    Attributes:
        name: Unique among the concepts. `shape::round` is the value `round` of the group `shape`.
        group: Concepts of one group are corrected together. A lone concept's group is its name.
        kind: `binary`, which may have soft labels, `graded` or `continuous`.
        levels: A graded concept's grades, from the lowest. If they are left out, `write_shards` takes them
            from the samples.
    """

    name: str
    group: str
    kind: Literal["binary", "graded", "continuous"] = "binary"
    levels: tuple[int | float, ...] | None = None

    @model_validator(mode="after")
    def _levels_rise(self) -> Self:
        if self.levels is None:
            return self
        if self.kind != "graded":
            raise ValueError("only a graded concept has levels")
        if not self.levels or any(low >= high for low, high in pairwise(self.levels)):
            raise ValueError("levels must rise from the lowest grade to the highest")
        return self

    @property
    def identity(self) -> tuple[str, str, str]:
        """Equal for the same concept in other data, which may show other grades of it."""
        return self.name, self.group, self.kind

    def covering(self, values: NDArray[np.float32]) -> Self:
        """With levels that reach over `values`, in which NaN is unknown. Those that it has stay."""
        if self.kind != "graded" or not len(known := np.unique(values[np.isfinite(values)])):
            return self
        levels = self.levels or ()
        if levels and np.float32(levels[0]) <= known[0] and known[-1] <= np.float32(levels[-1]):
            return self
        return self.model_copy(update={"levels": _scale({*levels, *map(float, known.astype(str))})})


def _scale(grades: set[float]) -> tuple[int | float, ...]:
    """The grades, and the whole numbers among them that no sample happens to have. Of very many, the ends."""
    lowest, highest = min(grades), max(grades)
    if highest - lowest < _MOST_LEVELS:
        whole = set(range(math.ceil(lowest), math.floor(highest) + 1))
        grades = grades | whole if len(grades | whole) <= _MOST_LEVELS else whole | {lowest, highest}
    elif len(grades) > _MOST_LEVELS:
        grades = {lowest, highest}
    return tuple(grade if grade % 1 else int(grade) for grade in sorted(grades))


@dataclass(frozen=True, slots=True)
class Sample:
    """An image with its label and concepts, as it is given to the writer.

    Attributes:
        name: Unique in the data set, and the same wherever the files lie.
        image: A `Path`, encoded bytes, an array of pixels, or a function that returns one of those. An array
            is (H, W) or (H, W, 3), and uint8 or float32.
        label: The place of its class in `Source.classes`. None means that it has no label.
        concepts: A float32 array with a value for each concept, in the data's units. NaN means unknown.
        split: `train`, `val` or `test`.
        origin: Where it came from, such as a file and a row. Error messages name it.
        columns: Texts to store beside it, such as its site. The columns `group` and `fold` decide the folds
            of a cross-validation.
    """

    name: str
    image: ImageRef
    label: int | None
    concepts: NDArray[np.float32]
    split: str
    origin: str = ""
    columns: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Source:
    """A whole data set, ready for `write_shards`.

    Attributes:
        name: The data set's name, which is stored with the shards.
        concepts: The concepts, in the order of each sample's values.
        classes: The names of the classes. A sample's label is a place in this list.
        samples: The samples of all splits, in any order.
        protocol: A record of every choice that shaped the labels and splits. It is stored with the shards.
        problems: A message for each row that was left out of `samples`. The writer reports them together with
            the bad images.
        drawn_splits: The splits that were drawn at random out of the training split. The writer may move
            identical images among these, so that they stay together.
        ordinal: Whether `classes` rise in order, as the grades of a disease do.
    """

    name: str
    concepts: Sequence[Concept]
    classes: Sequence[str]
    samples: Sequence[Sample]
    protocol: dict[str, JsonValue] = field(default_factory=dict)
    problems: Sequence[str] = ()
    drawn_splits: Sequence[str] = ()
    ordinal: bool = False
