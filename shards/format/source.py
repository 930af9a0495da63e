"""What a data set's reader hands to the writer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue

from conceptry.utils.frozen import Frozen

# A file; encoded bytes; pixels (H, W) or (H, W, 3), uint8 or float32; or a function that gives one of those.
ImageData = Path | bytes | NDArray[Any]
ImageRef = ImageData | Callable[[], ImageData]

UNLABELLED = -1  # in an index and in a batch
MOST_CONCEPTS, MOST_CLASSES = 50_000, 100_000
# Classes that are all among these words are stored as 0 and 1. Beside any other word they stay as they are.
TRUTHS = {"0": "0", "no": "0", "false": "0", "1": "1", "yes": "1", "true": "1"}


class Concept(Frozen):
    """One column of the concept labels."""

    name: str
    group: str  # concepts of one group are corrected together; a lone concept's group is its name
    kind: Literal["binary", "graded", "continuous"] = "binary"  # a binary concept may have soft labels


@dataclass(frozen=True, slots=True)
class Sample:
    """An image with its label and concepts, as it is given to the writer."""

    name: str  # unique in the data set, and the same wherever the download lies
    image: ImageRef
    label: int | None  # None is unlabelled
    concepts: NDArray[np.float32]  # (K,) in the data's units; NaN is unknown
    split: str  # train, val or test
    origin: str = ""  # file and row, for messages
    columns: Mapping[str, str] | None = (
        None  # stored beside it, such as a site; `group` and `fold` shape folds
    )


@dataclass(frozen=True)
class Source:
    """A whole data set, ready to be written as shards. Labels index `classes`."""

    name: str
    concepts: Sequence[Concept]
    classes: Sequence[str]
    samples: Sequence[Sample]
    protocol: dict[str, JsonValue] = field(default_factory=dict)  # every choice that shaped labels and splits
    problems: Sequence[str] = ()  # rows left out of `samples`; the writer reports them with bad images
    # Splits that were drawn out of training. The writer moves identical images among them, to be together.
    drawn_splits: Sequence[str] = ()
