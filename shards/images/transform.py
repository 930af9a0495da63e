"""Crops, scales and augments pixels. A sample's result never depends on the rest of its batch."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from conceptry.shards.images.settings import Augmentation, Preprocessing
from conceptry.shards.loading.order import uniforms

_CROP_TRIES = 10
_ASPECT = 4 / 3  # a random crop's sides differ by at most this factor
_LUMA = (0.299, 0.587, 0.114)
_JITTER_VALUES = 1 << 18  # worked on at a time, so that they stay in a CPU's cache


class Box(NamedTuple):
    """A part of an image, in pixels."""

    top: int
    left: int
    height: int
    width: int


class Draws(NamedTuple):
    """A batch's random numbers in [0, 1), a row for each sample."""

    area: NDArray[np.float64]  # (B, _CROP_TRIES)
    aspect: NDArray[np.float64]  # (B, _CROP_TRIES)
    corner: NDArray[np.float64]  # (B, 2)
    shift: NDArray[np.float64]  # (B, 2)
    colour: NDArray[np.float64]  # (B, 2)
    flip: NDArray[np.float64]  # (B, 1)


def draw(seed: int, step: int, ids: NDArray[np.int64]) -> Draws:
    ends = np.cumsum([_CROP_TRIES, _CROP_TRIES, 2, 2, 2, 1])
    return Draws(*np.split(uniforms(seed, step, ids, int(ends[-1])), ends[:-1], axis=1))


def centre_box(height: int, width: int, preprocessing: Preprocessing) -> Box:
    if preprocessing.resize == "squash":
        return Box(0, 0, height, width)
    side = preprocessing.image_size
    if preprocessing.resize == "crop":
        side = max(1, round(min(height, width) * preprocessing.crop_fraction))
    kept_height, kept_width = min(height, side), min(width, side)
    return Box((height - kept_height) // 2, (width - kept_width) // 2, kept_height, kept_width)


def moved_box(box: Box, size: list[int], corner: NDArray[np.float64]) -> Box:
    """To any place in the image, by two draws."""
    top, left = (corner * (np.subtract(size, box[2:]) + 1)).astype(int).tolist()
    return box._replace(top=top, left=left)


def random_boxes(sizes: NDArray[np.int64], smallest_area: float, draws: Draws) -> list[Box]:
    """Random resized crops of images of (B, 2) sizes: the first try that fits, else the largest centre."""
    area = sizes.prod(1, keepdims=True) * (smallest_area + (1 - smallest_area) * draws.area)
    aspect = _ASPECT ** (2 * draws.aspect - 1)
    tries = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], axis=2))).clip(1)  # (B, tries, 2)
    fits = (tries <= sizes[:, None]).all(2)
    found = fits.any(1, keepdims=True)
    largest = np.minimum(sizes, np.rint(sizes[:, ::-1] * _ASPECT))
    extent = np.where(found, tries[np.arange(len(sizes)), fits.argmax(1)], largest)
    corner = np.floor((sizes - extent + found) * np.where(found, draws.corner, 0.5))
    return [Box(*row) for row in np.hstack([corner, extent]).astype(np.int64).tolist()]


def fit(images: Tensor, box: Box, out: Tensor, *, pad: bool, interpolation: str = "bilinear") -> None:
    """Scales or pads a box of (B, 1 or 3, H, W) images into (B, 3, S, S)."""
    side = out.shape[-1]
    part = images[:, :, box.top : box.top + box.height, box.left : box.left + box.width]
    if (box.height, box.width) != (side, side):
        if pad:
            top, left = (side - box.height) // 2, (side - box.width) // 2
            out = out.zero_()[:, :, top : top + box.height, left : left + box.width]
        else:
            part = _scale(part, side, interpolation)
    if part.dtype != out.dtype:
        part = part / 255
    if out.is_cpu:
        np.copyto(out.numpy(), part.numpy())  # twice torch's speed from interleaved channels to planes
    else:
        out.copy_(part)


def _scale(images: Tensor, side: int, interpolation: str) -> Tensor:
    if images.is_cpu or images.is_floating_point():
        return functional.interpolate(images, (side, side), mode=interpolation, antialias=True)
    scaled = _scale(images.float(), side, interpolation)  # only the CPU scales bytes
    return scaled.round_().clamp_(0, 255).to(torch.uint8)


def augment(images: Tensor, augmentation: Augmentation, draws: Draws) -> None:
    """All that follows the crop, in place on (B, 3, S, S)."""
    # The draw's first bit mirrors, and its second turns upside down.
    for wanted, drawn, axis in (
        (augmentation.flip, draws.flip, 3),
        (augmentation.vertical_flip, 2 * draws.flip % 1, 2),
    ):
        if wanted:
            chosen = torch.from_numpy(np.flatnonzero(drawn < 0.5)).to(images.device)
            images.index_copy_(0, chosen, images.index_select(0, chosen).flip(axis))
    if augmentation.color_jitter:
        factors = torch.from_numpy(1 + augmentation.color_jitter * (2 * draws.colour - 1))
        factors = factors.to(images.device, torch.float32)[:, :, None, None]
        count = max(1, _JITTER_VALUES // images[0].numel())
        for chunk, chunk_factors in zip(images.split(count), factors.split(count), strict=True):
            _jitter(chunk, brightness=chunk_factors[:, :1], saturation=chunk_factors[:, 1:])
    if reach := round(augmentation.shift * images.shape[-1]):
        _shift(images, reach, torch.from_numpy((draws.shift * (2 * reach + 1)).astype(np.int64)))


def _jitter(images: Tensor, brightness: Tensor, saturation: Tensor) -> None:
    # Plain products and sums: a fused or matrix operation may round by a sample's place in the batch.
    values = images.float().mul_(brightness)
    is_bytes = not images.is_floating_point()  # floats may be z-scores, and have no range to keep to
    if is_bytes:
        values.clamp_(max=255)
    gray = values[:, :1] * _LUMA[0]
    gray += values[:, 1:2] * _LUMA[1]
    gray += values[:, 2:] * _LUMA[2]
    values.mul_(saturation).add_(gray.mul_(1 - saturation))
    # By way of int32, which is several times faster than from float straight to bytes.
    images.copy_(values.clamp_(0, 255).round_().int() if is_bytes else values)


def _shift(images: Tensor, reach: int, corners: Tensor) -> None:
    side = images.shape[-1]
    windows = functional.pad(images, (reach,) * 4).unfold(2, side, 1).unfold(3, side, 1)
    images.copy_(windows[torch.arange(len(images)), :, corners[:, 0], corners[:, 1]])
