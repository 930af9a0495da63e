"""A line for each sample that is in a tar already, so that a stopped job goes on where it was."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from conceptry.shards.format.tars import Payload, Record
from conceptry.shards.writing.encoded import EncodedSample
from conceptry.shards.writing.identical import picture_with


class Noted(NamedTuple):
    """What a line says of its sample."""

    key: str  # of its name, split and labels
    record: Record
    image: EncodedSample  # without its data and labels


class Journal:
    """`recipe` holds all that shapes a sample's bytes, besides the sample. Under another, no line counts.

    Nothing is synced to disk: each line has the checksum of its sample's bytes, which a resumed job tests.
    """

    def __init__(self, path: Path, recipe: dict[str, Any]) -> None:
        path.touch()
        self._file = path.open("r+b")
        if self._file.readline() != (heading := _line(recipe)):
            self._file.seek(0)
            self._file.truncate()
            self._file.write(heading)
        self._kept = self._file.tell()

    def earlier(self) -> Iterator[Noted]:
        """An earlier job's lines, up to the first that is not whole."""
        with suppress(ValueError, TypeError):
            while (line := self._file.readline()).endswith(b"\n"):
                key, record, stamp, digest, extension, form, extremes = json.loads(line)
                record, digest = Record(*record), bytes.fromhex(digest)
                described = record.height, record.width, record.plain_jpeg, record.digest
                payload = Payload(extension, b"", *described, extremes and tuple(extremes))
                picture = picture_with(payload, digest, form)
                yield Noted(key, record, EncodedSample(payload, {}, digest, picture, stamp))

    def keep(self) -> None:
        """The line that `earlier` gave last still holds."""
        self._kept = self._file.tell()

    def drop_the_rest(self) -> None:
        self._file.seek(self._kept)
        self._file.truncate()

    def add(self, split: str, image: EncodedSample, record: Record) -> None:
        payload = image.payload
        facts = image.stamp, image.digest.hex(), payload.extension, image.picture.form, payload.extremes
        self._file.write(_line([key_of(split, image.labels), record, *facts]))
        self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # the disk may be full
            self._file.close()


def key_of(split: str, labels: dict[str, bytes]) -> str:
    return hashlib.sha256(b" ".join([split.encode(), *labels.values()])).hexdigest()[:32]


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
