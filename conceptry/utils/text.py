"""Reads a text file as it was saved, or names what else it is; and tidies and orders names."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from conceptry.utils.errors import UserError

_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or an xlsx workbook",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed with gzip",
    b"%PDF": "a PDF document",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"<!doctype html": "a web page",
    b"<html": "a web page",
    b"version https://git-lfs": "a Git LFS pointer",
}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u2060\u200e\u200f\x1a"))


def tidy(text: str) -> str:
    """The text without surrounding space and invisible marks, with accents in one Unicode form."""
    if text.isascii():
        return text.strip(" \t\r\n\x1a")
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE)).strip()


def natural_order(name: str, *, decimals: bool = False) -> tuple[list[str | Decimal], str]:
    """A sort key that puts class 2 before class 10, and with `decimals` 0.25 before 0.5.

    It numbers the classes, so it must never change. natsort would move accented names and digits such as ².
    """
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)" if decimals else r"([0-9]+)", name)
    return [Decimal(part) if position % 2 else part for position, part in enumerate(parts)], name


def first_bytes(path: Path, count: int = 4096) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def file_type(head: bytes) -> str | None:
    """What a file that begins with `head` really is, if that is a well-known thing other than text."""
    for signature, kind in _SIGNATURES.items():
        if head.startswith(signature) or (
            signature.islower() and head.lstrip().lower().startswith(signature)
        ):
            return kind
    return None


def read_text(path: Path) -> str:
    """For a file that must be UTF-8, since its command has no --encoding."""
    return decode_text(first_bytes(path, -1), path, has_option=False)


def decode_text(data: bytes, origin: object, encoding: str | None = None, *, has_option: bool = True) -> str:
    """With every kind of line end turned into a line feed. No encoding is guessed: a wrong guess garbles
    names without a sign."""
    if kind := file_type(data[:4096]):
        raise UserError(f"{origin} should be text, but is {kind}. Export it again, or correct its extension.")
    encoding = encoding or ("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8")
    option = ", or name its encoding with --encoding NAME, such as {}" * has_option
    try:
        text = _with_line_feeds(data.decode(encoding).removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        line = _with_line_feeds(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        examples = "cp1252 (Western Windows), gbk (Chinese), shift_jis (Japanese) or utf-16"
        raise UserError(
            f"{origin}, line {line}: the byte 0x{error.object[error.start]:02x} is not valid {encoding}. "
            f"Save the file as UTF-8{option.format(examples)}."
        ) from None
    except (LookupError, UnicodeError):
        raise UserError(f"--encoding {encoding} names no text encoding. Try cp1252, gbk or utf-16.") from None
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise UserError(
            f"{origin}, line {line}: the byte 0x00 is no text, so the file is damaged or is not {encoding}. "
            f"Save it as UTF-8{option.format('utf-16-le, utf-16-be or utf-32')}."
        )
    return text


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_lines(text: str) -> Iterator[str]:
    """With their line feeds. `splitlines` would also split at form feeds and the like."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))
