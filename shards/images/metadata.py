"""Takes the metadata out of a PNG or a JPEG, so that an oversized or broken part cannot hide its pixels."""

import zlib
from collections.abc import Iterator
from contextlib import suppress

from PIL import ExifTags, Image

PNG, JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
_EXIF = b"Exif\0\0"
_APP1, _SCAN = 0xE1, 0xDA
_NOTES = {*range(0xE0, 0xF0), 0xFE} - {0xEE}  # Adobe's segment says how the colours are coded


def without_metadata(data: bytes) -> bytes:
    """A readable orientation stays. Any other format comes back as it is."""
    if data.startswith(PNG):
        return PNG + b"".join(_png_chunks(data))
    return JPEG + b"".join(_jpeg_segments(data)) if data.startswith(JPEG) else data


def _png_chunks(data: bytes) -> Iterator[bytes]:
    start = len(PNG)
    while start < len(data):
        stop = start + 12 + int.from_bytes(data[start : start + 4])
        kind = data[start + 4 : start + 8]
        if kind in _PIXEL_CHUNKS:
            yield data[start:stop]
        elif kind == b"eXIf" and (exif := _orientation_alone(data[start + 8 : stop - 4]).removeprefix(_EXIF)):
            yield len(exif).to_bytes(4) + kind + exif + zlib.crc32(kind + exif).to_bytes(4)
        start = stop


def _jpeg_segments(data: bytes) -> Iterator[bytes]:
    start = len(JPEG)
    while start + 4 < len(data) and data[start] == 0xFF and (marker := data[start + 1]) not in (_SCAN, 0xFF):
        stop = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if marker not in _NOTES:
            yield data[start:stop]
        elif marker == _APP1 and (exif := _orientation_alone(data[start + 4 : stop])):
            yield data[start : start + 2] + (len(exif) + 2).to_bytes(2) + exif
        start = stop
    yield data[start:]


def _orientation_alone(stored: bytes) -> bytes:
    whole, brief = Image.Exif(), Image.Exif()
    with suppress(Exception):  # viewers show an image with broken EXIF data as it is stored
        whole.load(stored)
        brief[ExifTags.Base.Orientation] = whole[ExifTags.Base.Orientation]
        return brief.tobytes()
    return b""
