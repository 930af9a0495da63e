"""Reads the files of a folder of shards. Every sample that comes back has passed its checksum."""

import hashlib
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from conceptry.shards.format.manifest import MANIFEST_NAME, ShardInfo, StoredFile
from conceptry.utils.errors import UserError

REMEDY = "Copy the folder again, or make it again."


class Span(NamedTuple):
    """One sample's record."""

    shard: ShardInfo
    offset: int
    size: int
    crc32: int

    def matches(self, data: bytes) -> bool:
        return len(data) == self.size and zlib.crc32(data) == self.crc32


class Store(ABC):
    """The files of one folder of shards, at `location`."""

    location: str

    @abstractmethod
    def read_manifest(self) -> bytes | None:
        """None if there is none."""

    @abstractmethod
    def read_file(self, file: StoredFile) -> bytes: ...

    @abstractmethod
    def read_spans(self, spans: Sequence[Span]) -> list[bytes]: ...

    @abstractmethod
    def sizes(self, files: Sequence[StoredFile]) -> list[int | None]:
        """None for a missing file."""

    @abstractmethod
    def is_intact(self, file: StoredFile) -> bool: ...

    def where(self, name: str) -> str:
        return f"{self.location}/{name}"

    def damaged(self, file: StoredFile, offset: int | None = None) -> UserError:
        part = "it" if offset is None else f"the sample at byte {offset:,}"
        return UserError(f"{self.where(file.name)} is damaged: {part} does not match its checksum. {REMEDY}")


class LocalStore(Store):
    """A folder on a disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.location = str(folder)

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.folder / name
        except OSError as error:
            raise UserError(f"Cannot read {self.where(name)}: {error.strerror}. {REMEDY}") from None

    def read_manifest(self) -> bytes | None:
        with self.reading(MANIFEST_NAME) as path:
            return path.read_bytes() if path.is_file() else None

    def read_file(self, file: StoredFile) -> bytes:
        with self.reading(file.name) as path:
            data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise self.damaged(file)
        return data

    def read_spans(self, spans: Sequence[Span]) -> list[bytes]:
        records = [b""] * len(spans)
        for shard, positions in by_shard(spans):
            with self.reading(shard.name) as path, path.open("rb", buffering=0) as file:
                for at in positions:
                    records[at] = os.pread(file.fileno(), spans[at].size, spans[at].offset)
                    if not spans[at].matches(records[at]):
                        raise self.damaged(shard, spans[at].offset)
        return records

    def sizes(self, files: Sequence[StoredFile]) -> list[int | None]:
        paths = [self.folder / file.name for file in files]
        return [path.stat().st_size if path.is_file() else None for path in paths]

    def is_intact(self, file: StoredFile) -> bool:
        with self.reading(file.name) as path, path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256


def by_shard(spans: Sequence[Span]) -> list[tuple[ShardInfo, list[int]]]:
    """Each shard with the positions of its spans."""
    groups: dict[str, tuple[ShardInfo, list[int]]] = {}
    for at, span in enumerate(spans):
        groups.setdefault(span.shard.name, (span.shard, []))[1].append(at)
    return list(groups.values())
