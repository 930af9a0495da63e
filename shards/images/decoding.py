"""Decodes a stored image for a crop. Of a JPEG, no more is decoded than the crop needs."""

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from torch import Tensor

from conceptry.shards.images import pixels
from conceptry.shards.images.metadata import JPEG
from conceptry.shards.images.transform import Box

_REDUCTIONS = (8, 4, 2)  # the other sizes that a decoder offers are slower than decoding in full
_SMALLEST_REDUCED = 128  # a crop with a shorter side gains nothing
_SPARE_ROWS = 32  # a row's colour is interpolated from the blocks below it too
_FRAME_MARKERS = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_SCAN_MARKER = 0xDA


def decode_box(data: bytes, box: Box, side: int | None, *, plain_jpeg: bool) -> tuple[Tensor, Box]:
    """A (1 or 3, H, W) image and the box within it. A JPEG is reduced while the box keeps `side` pixels, if
    that is given."""
    factor = jpeg_reduction(min(box.height, box.width), side) if side and data.startswith(JPEG) else 1
    array = decode_jpeg(data, box.top + box.height, factor) if plain_jpeg else None
    if array is None:
        with pixels.decoding():
            array = np.atleast_3d(np.array(pixels.decode(data, factor)))
    if factor > 1:
        top, left, height, width = (round(length / factor) for length in box)
        box = Box(top, left, min(height, len(array) - top), min(width, array.shape[1] - left))
    return torch.from_numpy(array).permute(2, 0, 1), box  # channels stay interleaved, which scales fastest


def jpeg_reduction(crop_side: int, side: int) -> int:
    """The largest factor that leaves a crop at least `side` pixels."""
    if crop_side < _SMALLEST_REDUCED:
        return 1
    return next((factor for factor in _REDUCTIONS if crop_side >= factor * side), 1)


def decode_jpeg(data: bytes, rows: int, factor: int) -> NDArray[np.uint8] | None:
    """(H, W, 1 or 3), `factor` times smaller, with at least the first `rows` rows of the full size.

    None for the rare kinds that this decoder refuses. Its pixels equal Pillow's, without Pillow's copies.
    """
    try:
        top = _with_height(data, max(rows + _SPARE_ROWS, _SMALLEST_REDUCED))
        height, width, colours, _ = simplejpeg.decode_jpeg_header(top, strict=False)
        return simplejpeg.decode_jpeg(
            top,
            "GRAY" if colours == "Gray" else "RGB",
            min_height=-(-height // factor) if factor > 1 else 0,
            min_width=-(-width // factor) if factor > 1 else 0,
            strict=False,  # of the rows left unread; the file was decoded strictly when it was stored
        )
    except (ValueError, KeyError):
        return None


def _with_height(data: bytes, height: int) -> bytes:
    """Lowers the height that the frame header announces, so that a decoder stops there."""
    at = len(JPEG)
    while at + 9 < len(data) and data[at] == 0xFF and data[at + 1] not in (_SCAN_MARKER, 0xFF):
        if data[at + 1] in _FRAME_MARKERS:
            field = slice(at + 5, at + 7)  # after the marker, the length and the precision
            if height < int.from_bytes(data[field]):
                return b"".join((data[: field.start], height.to_bytes(2), memoryview(data)[field.stop :]))
            break
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return data
