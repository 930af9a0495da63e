"""A text table that was compressed, or is alone in a zip archive."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from conceptry.utils.errors import UserError
from conceptry.utils.text import first_bytes

DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
_TEXT_TABLES = (".csv", ".tsv", ".tab", ".jsonl")
# zipfile's answer to encryption and to unknown compression is a RuntimeError.
DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError)


def uncompressed(path: Path) -> Path:
    """The path that the table would have if it were unpacked in place. Any other file keeps its own."""
    if path.suffix.lower() in DECOMPRESSORS:
        return path.with_suffix("")
    member = _lone_table(path)
    return path.with_name(PurePosixPath(member).name) if member else path


def table_bytes(path: Path) -> bytes:
    data = first_bytes(path, -1)
    try:
        if member := _lone_table(path):
            with zipfile.ZipFile(path) as bundle:
                return bundle.read(member)
        return DECOMPRESSORS.get(path.suffix.lower(), bytes)(data)
    except DAMAGE as error:
        raise UserError(
            f"Cannot unpack {path}: {error}. Download it again, or correct its extension."
        ) from None


def _lone_table(path: Path) -> str | None:
    if path.suffix.lower() != ".zip":
        return None
    try:
        with zipfile.ZipFile(path) as bundle:
            members = bundle.infolist()
    except DAMAGE:
        return None  # unpacking it as an archive names the damage
    if members and min(member.header_offset for member in members) > 0:
        return None  # and also several archives in one file
    names = [member.filename for member in members if not member.is_dir()]
    names = [name for name in names if not PurePosixPath(name).name.startswith(("._", ".DS_Store"))]
    return names[0] if len(names) == 1 and names[0].lower().endswith(_TEXT_TABLES) else None
