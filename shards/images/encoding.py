"""Checks a source's image and gives the bytes to store: the original ones wherever possible."""

import hashlib
import io
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from conceptry.shards.format.source import ImageRef
from conceptry.shards.format.tars import Payload
from conceptry.shards.images import pixels
from conceptry.shards.images.pixels import Pixels


def encode_image(
    image: ImageRef, max_side: int | None, pixel_range: pixels.Range | None = None
) -> tuple[Payload, bytes]:
    """The payload, and a digest of the image as it came, which no encoder's version can change."""
    with pixels.quietly(), pixels.decoding():
        given: Any = image() if callable(image) else image
        if isinstance(given, Payload):  # from other shards, or a vector
            return given, _digest(given.data)
        data = array_bytes(given) if isinstance(given, np.ndarray) else pixels.read_image(given, pixel_range)
        if data and not pixels.is_array(data):
            encode = partial(_from_encoded, max_side=max_side, pixel_range=pixel_range)
            return pixels.despite_metadata(encode, data), _digest(data)
        deep = pixels.deep_values(data) if pixel_range and data else None
        decoded = (
            pixels.decode(data) if deep is None or not pixel_range else pixels.windowed(deep, pixel_range)
        )
        return _from_pixels(decoded, max_side), _digest(_content(decoded))


def source_digest(image: ImageRef, pixel_range: pixels.Range | None) -> bytes:
    """The digest that `encode_image` gives, without its work where that can be spared."""
    with pixels.quietly(), pixels.decoding():
        given: Any = image() if callable(image) else image
        if isinstance(given, bytes | Path):
            given = pixels.read_image(given, pixel_range)
            if not pixels.is_array(given):
                return _digest(given)
        return encode_image(given, None, pixel_range)[1]


def stored_digest(data: bytes) -> int:
    """`Payload.digest` of an image that shards hold already, which may be one that is now refused."""
    with pixels.quietly(), pixels.decoding():
        if not pixels.is_array(data) and pixels.is_plain_jpeg(pixels.open_header(io.BytesIO(data))):
            return _jpeg_digest(data)
        return _pixel_digest(pixels.decode(data))


def _jpeg_digest(data: bytes) -> int:
    small = pixels.open_header(io.BytesIO(data))
    small.draft(None, (16, 16))  # an eighth of the size still reads every byte
    return _pixel_digest(small)


def vector_payload(vector: NDArray[Any]) -> Payload:
    if not np.isfinite(values := np.asarray(vector, np.float32)).all():
        raise pixels.BadImage("has features that are not finite")
    return Payload("npy", array_bytes(values), digest=_pixel_digest(values))


def array_bytes(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _from_encoded(data: bytes, max_side: int | None, pixel_range: pixels.Range | None) -> Payload:
    header = pixels.open_header(io.BytesIO(data))
    extension = pixels.extension_of(data)
    fits = max_side is None or max(header.size) <= max_side
    if pixels.is_plain_jpeg(header):
        digest = _jpeg_digest(data)
        if fits:
            return Payload(extension, data, header.height, header.width, plain_jpeg=True, digest=digest)
    if extension != "jpg":
        pixels.check_one_frame(data)
    deep = None if extension == "jpg" else pixels.deep_values(data)
    if deep is not None and pixel_range:
        return _from_pixels(pixels.windowed(deep, pixel_range, inverted=pixels.is_inverted(header)), max_side)
    if max_side is not None and not fits:
        header.draft(None, _fitted(header.size, 2 * max_side))
    plain, decoded = pixels.is_plain_jpeg(header), pixels.upright(header)
    if isinstance(decoded, np.ndarray):
        return _from_pixels(decoded, max_side)
    if fits and header.format in pixels.STORED_FORMATS:
        payload = Payload(extension, data, decoded.height, decoded.width)
    elif extension == "jpg" and isinstance(shrunk := _shrunk(decoded, max_side), Image.Image):
        payload = Payload("jpg", _saved(shrunk, "JPEG", quality=95), *pixels.size_of(shrunk), plain_jpeg=True)
    else:
        payload = _lossless(_shrunk(decoded, max_side))
    extremes = None if deep is None or pixels.has_twelve_bits(header) else (int(deep.min()), int(deep.max()))
    return payload._replace(digest=digest if plain else _pixel_digest(decoded), extremes=extremes)


def _from_pixels(image: Pixels, max_side: int | None) -> Payload:
    extremes = (float(image.min()), float(image.max())) if isinstance(image, np.ndarray) else None
    return _lossless(_shrunk(image, max_side))._replace(digest=_pixel_digest(image), extremes=extremes)


def _content(image: Pixels) -> bytes:
    array = np.asarray(image)
    return f"{array.dtype}{array.shape}".encode() + array.tobytes()


def _pixel_digest(image: Pixels) -> int:
    """The same for one picture under any name, metadata or lossless format."""
    return int.from_bytes(_digest(_content(image))[:8])


def _lossless(image: Pixels) -> Payload:
    if isinstance(image, np.ndarray):
        return Payload("npy", array_bytes(image), *pixels.size_of(image))
    return Payload("png", _saved(image, "PNG", compress_level=3), *pixels.size_of(image))


def _saved(image: Image.Image, form: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.info = {}  # a colour profile or an orientation no longer describes these pixels
    image.save(buffer, form, **options)
    return buffer.getvalue()


def _shrunk(image: Pixels, max_side: int | None) -> Pixels:
    height, width = pixels.size_of(image)
    if max_side is None or max(height, width) <= max_side:
        return image
    size = _fitted((width, height), max_side)
    if isinstance(image, Image.Image):
        return image.resize(size, Image.Resampling.BICUBIC)
    planes = np.atleast_3d(image).transpose(2, 0, 1)
    small = [Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in planes]
    resized = np.dstack([np.asarray(plane) for plane in small])
    return resized if image.ndim == 3 else resized[:, :, 0]


def _fitted(size: tuple[int, int], side: int) -> tuple[int, int]:
    scale = side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]
