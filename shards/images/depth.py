"""Which stored numbers are black and white. No file says so, and a wrong guess blackens or whitens an image.

Bytes run from 0 to 255, 16-bit numbers to 65,535 and floats to 1, unless a pixel range says otherwise.
Standardised floats, such as z-scores, have no black and white, and a model sees them as they are.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.tars import Payload
from conceptry.shards.images import pixels
from conceptry.shards.images.pixels import SIXTEEN_BITS, BadImage, Range
from conceptry.shards.reader import ShardSet
from conceptry.utils.errors import UserError

_FOURTEEN_BITS = 16383
_OVERSHOOT = 0.25  # bicubic scaling takes floats this far past 0 and 1
_MOST_DEVIATIONS = 50
_MEASURED = 32  # images, for the range of a data set's floats
_NEARLY_BLACK = 1 / 16  # of the way to white, as 8 bits are of 12
_NEARLY_WHITE = 2 / 3  # of the pixels that are not black


def is_doubtful(lowest: float, highest: float) -> bool:
    """Whether reading these integers as 0 to 65,535 would clip them, or leave them dark."""
    return lowest < 0 or highest > SIXTEEN_BITS or 0 < highest <= _FOURTEEN_BITS


def is_unit(lowest: float, highest: float) -> bool:
    """Whether these floats have 1 as white."""
    return lowest >= -_OVERSHOOT and highest <= 1 + _OVERSHOOT


def is_standardised(lowest: float, highest: float) -> bool:
    return -_MOST_DEVIATIONS <= lowest < -_OVERSHOOT and highest <= _MOST_DEVIATIONS


def is_faint(lowest: float, highest: float) -> bool:
    """Whether these floats stay below the first gray, as after dividing by 255 twice."""
    return lowest >= 0 and 0 < highest <= 1.001 / 255


def check_window(values: NDArray[Any], window: Range) -> None:
    """Refuses an image of which nothing would be seen between this black and this white."""
    black, white = window
    lit, highest = int((values > black).sum()), float(values.max())
    if values.min() < highest <= black + (white - black) * _NEARLY_BLACK:
        raise off_scale(values, window, "nearly black")
    if (values > white).sum() > _NEARLY_WHITE * lit:
        raise off_scale(values, window, "nearly white")


def off_scale(values: NDArray[Any], window: Range, outcome: str) -> BadImage:
    return BadImage(
        f"has values from {values.min():g} to {values.max():g}, and the model reads such numbers as "
        f"{window[0]:g} to {window[1]:g}, which would leave it {outcome}. Bring it to the scale of the "
        "model's training images"
    )


class _Image(NamedTuple):
    name: str
    lowest: float
    highest: float


class DepthCheck:
    """Sees each image of a data set, and stops where the default black and white would be a guess."""

    def __init__(self) -> None:
        self._integers: list[_Image] = []
        self._floats: list[_Image] = []
        self._other_than_floats: str | None = None

    def add(self, name: str, payload: Payload) -> None:
        floats = payload.extension == "npy"
        if payload.extremes:
            (self._floats if floats else self._integers).append(_Image(name, *payload.extremes))
        if not floats:
            self._other_than_floats = name

    def check(self) -> None:
        if self._integers:
            self._check_integers()
        if self._floats:
            self._check_floats()

    def _check_integers(self) -> None:
        lowest, highest = _extremes(self._integers)
        if is_doubtful(lowest, highest):
            raise UserError(
                f"The 16-bit images, such as {self._integers[0].name}, hold values from {lowest:,} to "
                f"{highest:,}. Read as 0 to 65,535, they would be dark or clipped. {_remedy(lowest, highest)}"
            )
        if dark := [image for image in self._integers if is_doubtful(image.lowest, image.highest)]:
            raise UserError(
                f"{len(dark):,} of the 16-bit images use 14 bits or fewer, such as {dark[0].name}, whose "
                f"values end at {dark[0].highest:,}, while others reach {highest:,}. If they were saved at "
                "different depths, bring them to one. If those are merely dark, pass --pixel-range=0:65535."
            )

    def _check_floats(self) -> None:
        lowest, highest = _extremes(self._floats)
        if is_unit(lowest, highest) and not is_faint(lowest, highest):
            return
        widest = max(self._floats, key=lambda image: image.highest - image.lowest)
        found = f"The float images, such as {widest.name}, hold values from {lowest:g} to {highest:g}"
        within = (image.name for image in self._floats if 0 <= image.lowest < image.highest <= 1)
        if not is_faint(lowest, highest) and (unit := next(within, None)):
            raise UserError(
                f"{found}, but {unit} stays within 0 to 1. If they were saved on different scales, bring "
                f"them to one. If not: {_remedy(lowest, highest)}"
            )
        if not is_standardised(lowest, highest):
            raise UserError(f"{found}, and floats are read with 1 as white. {_remedy(lowest, highest)}")
        if self._other_than_floats:
            raise UserError(
                f"{found}, as z-scores do, but {self._other_than_floats} runs from black to white. "
                f"Standardise all images or none. Or: {_remedy(lowest, highest)}"
            )


def _extremes(images: list[_Image]) -> Range:
    return min(image.lowest for image in images), max(image.highest for image in images)


def _remedy(lowest: float, highest: float) -> str:
    if lowest < 0 or highest < _MOST_DEVIATIONS:
        guess = f"{min(lowest, 0):g}:{highest:g}"
    else:
        guess = f"0:{max(255, 2 ** math.floor(highest).bit_length() - 1)}"
    return (
        f"Name black and white with --pixel-range={guess}, or with a window such as --pixel-range=-160:240 "
        "for CT."
    )


def float_range(shards: ShardSet) -> Range | None:
    """The extremes of a sample of their float images. None if they have none, or if only features remain."""
    if not shards.manifest.float_pixels:
        return None
    if features := shards.manifest.features:
        try:
            source = ShardSet(features.source_path)
            return float_range(source) if source.manifest.fingerprint == features.source_fingerprint else None
        except UserError:
            return None
    split = shards.split("train" if "train" in shards.splits else shards.splits[0])
    # The shards are shuffled, so their first images are a random sample.
    payloads = split.payloads(np.arange(min(len(split), _MEASURED)))
    arrays = [np.asarray(pixels.decode(data)) for data in payloads if pixels.is_array(data)]
    if not arrays:
        return 0.0, 1.0
    return min(float(array.min()) for array in arrays), max(float(array.max()) for array in arrays)


class PixelScale(NamedTuple):
    """How a model's training images were read."""

    pixel_range: Range | None = None
    float_pixels: bool | None = None  # None if that was not recorded
    float_range: Range | None = None


def require_same_scale(trained: PixelScale, shards: ShardSet) -> None:
    """Refuses shards in which a number would mean another brightness than it did in training."""
    window, given = shards.manifest.pixel_range, shards.manifest
    if trained.pixel_range and window and window != trained.pixel_range:
        black, white = trained.pixel_range
        raise UserError(
            f"{shards.location} was made with --pixel-range={window[0]:g}:{window[1]:g}, and the model's "
            f"data with --pixel-range={black:g}:{white:g}. Shard it with that too. If its images have "
            "another depth, bring them to 8 bits first."
        )
    ours = (0.0, 1.0) if trained.float_pixels is False else trained.float_range
    theirs = float_range(shards) if given.float_pixels else (0.0, 1.0)
    if ours is None or theirs is None:
        if trained.float_pixels is not None and trained.float_pixels != given.float_pixels:
            kinds = ["from black to white", "of floats"]
            raise UserError(
                f"{shards.location} holds images {kinds[given.float_pixels]}, and the model was trained on "
                f"images {kinds[trained.float_pixels]}. Save and shard them as the model's data was."
            )
    elif not _alike(ours, theirs):
        raise UserError(
            f"The pixels in {shards.location} run from {theirs[0]:g} to {theirs[1]:g}, and those that the "
            f"model was trained on from {ours[0]:g} to {ours[1]:g}, counting 8-bit images as 0 to 1. Save "
            "and shard them as the model's data was."
        )


def _alike(first: Range, second: Range) -> bool:
    if is_unit(*first) or is_unit(*second):
        return is_unit(*first) and is_unit(*second)
    narrow, wide = sorted(highest - lowest for lowest, highest in (first, second))
    return wide <= 8 * narrow and is_standardised(*first) == is_standardised(*second)
