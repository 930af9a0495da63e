"""One image, given in any form, as a model's input. An image on another scale than the model's is refused."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from conceptry.shards.images import depth, pixels
from conceptry.shards.images.decoding import decode_box
from conceptry.shards.images.depth import PixelScale
from conceptry.shards.images.encoding import array_bytes
from conceptry.shards.images.metadata import JPEG
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.images.transform import Box, centre_box, fit

AnyImage = str | Path | bytes | Image.Image | NDArray[Any] | Tensor


def prepare_image(
    image: AnyImage,
    preprocessing: Preprocessing,
    pixel_range: pixels.Range | None = None,
    float_pixels: bool | None = None,
    float_range: pixels.Range | None = None,
) -> Tensor:
    """(3, S, S), as evaluation gives this image: uint8, or float32 for float pixels.

    The last three say how the model's training images were read. An image on another scale is refused.
    """
    side, scale = preprocessing.image_size, PixelScale(pixel_range, float_pixels, float_range)

    def read(data: bytes) -> tuple[Tensor, Box]:
        if preprocessing.reduced_jpeg and data.startswith(JPEG):
            box = centre_box(*pixels.size_of(pixels.decode(data)), preprocessing)
            _check_black_to_white(scale)
            plain = pixels.is_plain_jpeg(pixels.open_header(io.BytesIO(data)))
            return decode_box(data, box, side, plain_jpeg=plain)
        array = _on_scale(_decoded(data, pixel_range), scale)
        box = centre_box(len(array), array.shape[1], preprocessing)
        return torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1), box

    with pixels.naming(image if isinstance(image, str | Path) else b""):
        decoded, box = pixels.despite_metadata(read, _encoded(image, pixel_range))
    out = torch.empty(1, 3, side, side, dtype=decoded.dtype)
    fit(decoded[None], box, out, pad=preprocessing.resize == "pad", interpolation=preprocessing.interpolation)
    return out[0]


def viewable_image(path: str | Path, pixel_range: pixels.Range | None = None) -> Image.Image:
    """The whole of a file that `prepare_image` takes, as shards would show it."""
    with pixels.naming(path):
        array = pixels.despite_metadata(lambda data: _decoded(data, pixel_range), _encoded(path, pixel_range))
    return pixels.for_display(Image.fromarray(array) if array.dtype == np.uint8 else array)


def _encoded(image: AnyImage, pixel_range: pixels.Range | None) -> bytes:
    """Pixels in memory take the way of a file that holds them."""
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if isinstance(image, np.ndarray):
        array = image[0] if image.ndim == 4 and len(image) == 1 else image
        if (
            array.dtype.kind == "f"
            and pixel_range
            and abs(pixel_range[1] - pixel_range[0]) > 2
            and _in_unit_range(array)
            and not depth.is_faint(array.min(), array.max())
        ):
            array = _as_bytes(array)  # 1 is white, as a tensor's is, and not nearly black
        if array.dtype.kind in "iu" and array.dtype not in (np.uint8, np.uint16) and not pixel_range:
            raise pixels.BadImage(f"has pixels of type {array.dtype}. Give uint8, uint16 or floats")
        if array.dtype == np.uint8 and array.ndim == 3 and array.shape[0] == 4 < array.shape[2]:
            array = array.transpose(1, 2, 0)
        if (array.dtype, array.shape[2:]) not in ((np.uint8, (4,)), (np.uint16, ())):
            return array_bytes(array)
        image = Image.fromarray(array)
    if not isinstance(image, Image.Image):
        return pixels.read_image(image, pixel_range)
    if not image.mode.startswith("I") or (pixels.has_twelve_bits(image) and not pixel_range):
        return array_bytes(np.asarray(pixels.upright(image)))
    values = np.asarray(pixels.turned(image))
    return array_bytes(np.asarray(_windowed(values, pixel_range, inverted=pixels.is_inverted(image))))


def _decoded(data: bytes, pixel_range: pixels.Range | None) -> NDArray[Any]:
    """The whole image, as sharding it with this range would give it."""
    if not data or pixels.is_array(data):
        deep, header = pixels.deep_values(data) if data and pixel_range else None, None
    elif (header := pixels.open_header(io.BytesIO(data))).format in ("JPEG", "MPO"):
        deep = None
        if pixels.is_plain_jpeg(header):
            with suppress(ValueError, KeyError):  # Pillow reads some that this decoder refuses
                return simplejpeg.decode_jpeg(data)
    else:
        pixels.check_one_frame(data)
        deep = pixels.deep_values(data)
    if deep is not None and pixel_range:
        return np.array(
            _windowed(deep, pixel_range, inverted=header is not None and pixels.is_inverted(header))
        )
    if deep is not None and header is not None and header.mode != "F" and not pixels.has_twelve_bits(header):
        _check_sixteen_bits(deep)
    return np.array(pixels.decode(data))


def _windowed(values: NDArray[Any], pixel_range: pixels.Range | None, *, inverted: bool) -> pixels.Pixels:
    if pixel_range:
        depth.check_window(values, pixel_range)
    else:
        _check_sixteen_bits(values)
    return pixels.windowed(values, pixel_range or (0, pixels.SIXTEEN_BITS), inverted=inverted)


def _check_sixteen_bits(values: NDArray[Any]) -> None:
    if depth.is_doubtful(values.min(), values.max()):
        raise depth.off_scale(values, (0, pixels.SIXTEEN_BITS), "dark or clipped")


def _on_scale(array: NDArray[Any], scale: PixelScale) -> NDArray[Any]:
    """Bytes or floats, as the model takes them."""
    if array.dtype == np.uint8:
        _check_black_to_white(scale)
        return array
    lowest, highest = float(array.min()), float(array.max())
    if scale.float_pixels and scale.float_range is None:  # its shards are gone, and it did not record theirs
        return array
    if scale.float_range and not depth.is_unit(*scale.float_range):
        depth.check_window(array, scale.float_range)
        if depth.is_standardised(*scale.float_range) and 0 <= lowest < highest <= 1:
            raise depth.off_scale(array, scale.float_range, "nearly gray")
        return array
    if depth.is_faint(lowest, highest):
        raise depth.off_scale(array, (0, 1), "black")
    if depth.is_unit(lowest, highest) if scale.float_pixels else _in_unit_range(array):
        return _as_bytes(array) if scale.float_pixels is False else array
    # Normalising an ordinary image gives each channel other values, so gray z-scores are data of their own.
    gray = array.ndim == 2 or (array == array[:, :, :1]).all()
    if scale.float_pixels is None and gray and depth.is_standardised(lowest, highest):
        return array
    raise pixels.BadImage(
        f"has floats from {lowest:g} to {highest:g}, and the model takes 0 to 1. Give its pixels with 1 for "
        "white or as bytes, and not normalised"
    )


def _check_black_to_white(scale: PixelScale) -> None:
    if scale.float_pixels and not (scale.float_range and depth.is_unit(*scale.float_range)):
        extremes = " from {:g} to {:g}".format(*scale.float_range) if scale.float_range else ""
        raise pixels.BadImage(
            f"has whole numbers from black to white, but the model was trained on floats{extremes}. Give it "
            "as floats on that scale, in a .npy file, a TIFF or an array"
        )


def _in_unit_range(array: NDArray[Any]) -> bool:
    return bool(array.min() >= 0 and array.max() <= 1)


def _as_bytes(floats: NDArray[Any]) -> NDArray[np.uint8]:
    return np.rint(floats * 255).astype(np.uint8)
