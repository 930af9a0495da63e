"""Decodes any supported image to upright gray or RGB pixels. Needs no torch."""

import io
import math
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from conceptry.shards.images.metadata import JPEG, PNG, without_metadata
from conceptry.utils.errors import UserError

Result = TypeVar("Result")
MAX_PIXELS = 80_000_000
# Shards hold these as they came. Any other format becomes a PNG, which every reader of shards knows.
STORED_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
# Pillow hands these to outside programs, or knows only their headers.
_UNREAD_FORMATS = ("EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG")
_LARGE_FILE = 4 << 20
_NPY, _NPZ = b"\x93NUMPY", b"PK\x03\x04"
# Its mark after the preamble, and a tag's group, since another format's pixels may spell the mark; or, in a
# file without those, one of the tags that come first.
_DICOM = re.compile(rb".{128}DICM[\0\x02\x08]\0|\x08\0[\0\x05\x08\x16]\0|\x02\0[\0\x01]\0", re.DOTALL)
_DICOM_HEAD = 134
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A PIL image in mode L or RGB; or float32 pixels, (H, W) or (H, W, 3), with 1.0 as white.
Pixels = Image.Image | NDArray[np.float32]
Range = tuple[float, float]  # the stored values that are black and white
TWELVE_BITS, SIXTEEN_BITS = 4095, 65535


class BadImage(UserError):
    """Says what is wrong with an image; the caller knows which image it is."""


def load_image(image: str | Path | bytes) -> Pixels:
    with naming(image):
        return decode(read_image(image))


@contextmanager
def naming(image: str | Path | bytes) -> Iterator[None]:
    try:
        with quietly(), decoding():
            yield
    except BadImage as error:
        raise UserError(f"{'The image' if isinstance(image, bytes) else image} {error}.") from None


@contextmanager
def quietly() -> Iterator[None]:
    """Without Pillow's warnings of odd EXIF data, and of sizes that are refused anyway."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@contextmanager
def decoding() -> Iterator[None]:
    """Turns a decoder's failure into BadImage."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise BadImage("is missing") from None
    except UnidentifiedImageError:
        raise BadImage("is not an image in a known format, such as JPEG, PNG, TIFF, DICOM or NPY") from None
    except Image.DecompressionBombError:
        raise BadImage(f"is past the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise nearly every type on damaged input
        raise BadImage(f"cannot be read ({getattr(error, 'strerror', None) or error})") from None


def read_image(image: str | Path | bytes, pixel_range: Range | None = None) -> bytes:
    """The encoded image; of a DICOM file, its pixels alone. A large file is read only if its header is
    acceptable. `pixel_range` is the one that the caller will apply."""
    if isinstance(image, bytes):
        # Before all else, since a DICOM file may begin with a TIFF's header.
        return _read_dicom(io.BytesIO(image), pixel_range) if _DICOM.match(image) else image
    with Path(image).open("rb") as file:
        if os.fstat(file.fileno()).st_size > _LARGE_FILE:
            if _DICOM.match(head := _head(file)):
                return _read_dicom(file, pixel_range)
            if head.startswith(_NPY):
                _check_array_header(file)
            elif not is_array(head):
                open_header(file)
            file.seek(0)
        return read_image(file.read(), pixel_range)


def has_image_header(file: IO[bytes]) -> bool:
    try:
        with quietly(), decoding():
            return bool(_DICOM.match(_head(file)) or open_header(file))
    except BadImage:
        return False


def _head(file: IO[bytes]) -> bytes:
    head = file.read(_DICOM_HEAD)
    file.seek(0)
    return head


def _read_dicom(file: IO[bytes], pixel_range: Range | None) -> bytes:
    try:
        from conceptry.shards.images.dicom import read_dicom
    except ModuleNotFoundError:
        raise BadImage("is a DICOM file, which needs: pip install 'conceptry[dicom]'") from None
    return read_dicom(file, pixel_range)


def is_array(data: bytes) -> bool:
    return data.startswith((_NPY, _NPZ))


def extension_of(data: bytes) -> str:
    """That of its true format, from its header."""
    form = "npy" if is_array(data) else str(open_header(io.BytesIO(data)).format).lower()
    return "jpg" if form in ("jpeg", "mpo") else form


@cache
def _formats() -> list[str]:
    Image.init()
    # The usual ones first: some of the others have no signature, and would claim any file.
    return sorted(set(Image.ID) - set(_UNREAD_FORMATS), key=lambda form: (form not in STORED_FORMATS, form))


def open_header(file: IO[bytes]) -> Image.Image:
    try:
        image = Image.open(file, formats=_formats())
    except (OSError, ValueError):
        file.seek(0)
        if not (head := file.read(len(PNG))).startswith((PNG, JPEG)):
            raise
        image = Image.open(io.BytesIO(without_metadata(head + file.read())), formats=_formats())
    check_size(*image.size)
    return image


def despite_metadata(read: Callable[[bytes], Result], data: bytes) -> Result:
    """Reads the image without its metadata if Pillow fails on that."""
    if data.startswith((PNG, JPEG)):
        try:
            Image.open(io.BytesIO(data), formats=("PNG", "JPEG"))
            return read(data)
        except (OSError, ValueError, SyntaxError):
            data = without_metadata(data)
    return read(data)


def check_one_frame(data: bytes) -> None:
    """Refuses a stack or an animation. Thumbnails, and further views in a camera's JPEG, are no frames."""
    image = open_header(io.BytesIO(data))
    if image.format in ("MPO", "PSD") or not getattr(image, "is_animated", False):
        return
    first = image.convert("RGBA") if image.mode in ("P", "RGB") else image.copy()
    for frame in ImageSequence.Iterator(image):
        if frame.width * frame.height < first.width * first.height:
            continue
        check_size(*frame.size)
        if frame.size != first.size or frame.convert(first.mode).tobytes() != first.tobytes():
            raise BadImage("has several frames, and a sample is one image. Save the frame that you mean")


def decode(data: bytes, reduction: int = 1) -> Pixels:
    """A JPEG can come out 2, 4 or 8 times smaller."""
    if not data:
        raise BadImage("is empty")
    if is_array(data):
        return from_array(_read_array(data))
    image = open_header(io.BytesIO(data))
    if reduction > 1:
        image.draft(None, (image.width // reduction, image.height // reduction))
    return upright(image)


def is_plain_jpeg(image: Image.Image) -> bool:
    return image.format == "JPEG" and image.mode in ("L", "RGB") and _turn(image) is None


def upright(image: Image.Image) -> Pixels:
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255
        white = TWELVE_BITS if has_twelve_bits(image) else SIXTEEN_BITS
        return windowed(np.asarray(turned(image)), (0, white), inverted=is_inverted(image))
    image = turned(image)
    if image.mode == "F":
        return from_array(np.asarray(image))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(
            "RGB"
        )
    return image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB")


def turned(image: Image.Image) -> Image.Image:
    """Not by `ImageOps.exif_transpose`, which rewrites all the EXIF data, and fails on any odd tag in it."""
    image.load()
    return image if (turn := _turn(image)) is None else image.transpose(turn)


def _tiff_tag(image: Image.Image, tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def has_twelve_bits(image: Image.Image) -> bool:
    return _tiff_tag(image, ExifTags.Base.BitsPerSample) == (12,)


def is_inverted(image: Image.Image) -> bool:
    """A TIFF in which 0 is white. Pillow turns those of up to 8 bits itself."""
    return _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == 0


def deep_values(data: bytes) -> NDArray[Any] | None:
    """The upright, stored numbers of an image with more than 8 bits to a channel."""
    if is_array(data):
        return None if (array := _read_array(data)).dtype == np.uint8 else array
    image: Any = open_header(io.BytesIO(data))
    if image.mode.startswith(("I", "F")):
        return np.asarray(turned(image))
    if image.format not in ("PNG", "TIFF"):
        return None
    layouts = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in image.tile]
    if not layouts or not re.fullmatch(r"RGBA?;16[BLN]", raw_mode := str(layouts[0][0])):
        return None
    # Pillow keeps a colour's high byte alone. Told the other byte order, it keeps the low one.
    swapped = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
    image.tile = [
        tile._replace(args=(swapped, *layout[1:])) for tile, layout in zip(image.tile, layouts, strict=True)
    ]
    low, high = (np.asarray(turned(half))[:, :, :3] for half in (image, open_header(io.BytesIO(data))))
    return high.astype(np.int32) << 8 | low


def windowed(values: NDArray[Any], pixel_range: Range, *, inverted: bool = False) -> Pixels:
    """8-bit pixels. Values beyond the range become black or white."""
    if not np.isfinite(values).all():
        raise BadImage("has pixels that are not finite")
    black, white = pixel_range[::-1] if inverted else pixel_range
    shares = (values.astype(np.float32) - np.float32(black)) / np.float32(white - black)
    return from_array(np.rint(shares.clip(0, 1) * 255).astype(np.uint8))


def from_array(array: NDArray[Any]) -> Pixels:
    if array.ndim == 3 and array.shape[2] not in (1, 3) and array.shape[0] in (1, 3):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,)) or array.size == 0:
        raise BadImage(f"has the shape {array.shape}, which is neither (H, W) nor (H, W, 3)")
    check_size(array.shape[1], array.shape[0])
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    if array.dtype.kind != "f":
        raise BadImage(
            f"has pixels of type {array.dtype}, which is neither uint8 nor float; see --pixel-range"
        )
    floats = np.array(array, np.float32, order="C")
    if not np.isfinite(floats).all():
        raise BadImage("has pixels that are not finite")
    return floats


def size_of(pixels: Pixels) -> tuple[int, int]:
    """Height and width."""
    return (
        (pixels.height, pixels.width) if isinstance(pixels, Image.Image) else (len(pixels), pixels.shape[1])
    )


def for_display(pixels: Pixels) -> Image.Image:
    """RGB. Float pixels outside 0 to 1, such as z-scores, are stretched over their own range."""
    if isinstance(pixels, np.ndarray):
        low, high = float(pixels.min()), float(pixels.max())
        if low < 0 or high > 1:
            pixels = (pixels - low) / (high - low or 1)
        pixels = Image.fromarray(np.rint(pixels * 255).astype(np.uint8))
    return pixels.convert("RGB")


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show an image with broken EXIF data as it is stored
        return None


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"has {width} x {height} pixels, past the limit of {MAX_PIXELS:,}")


def _check_array_header(file: IO[bytes]) -> None:
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, _, _ = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    if math.prod(shape) > 3 * MAX_PIXELS:
        raise BadImage(f"has the shape {shape}, past the limit of {MAX_PIXELS:,} pixels")


def _read_array(data: bytes) -> NDArray[Any]:
    file: IO[bytes] = io.BytesIO(data)
    if data.startswith(_NPZ):
        archive = zipfile.ZipFile(file)
        names = archive.namelist()
        if len(names) != 1 or not names[0].endswith(".npy"):
            raise BadImage("is an archive, and not one that holds a single array")
        file = archive.open(names[0])
    _check_array_header(file)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)
