"""Writes one shard, and notes where each sample lies in it."""

import hashlib
import io
import json
import os
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.index import RECORD
from conceptry.shards.format.manifest import ShardInfo

_BLOCK = tarfile.BLOCKSIZE


class Payload(NamedTuple):
    """An encoded image or feature vector."""

    extension: str
    data: bytes
    height: int = 0
    width: int = 0
    plain_jpeg: bool = False
    digest: int = 0  # of its pixels
    extremes: tuple[float, float] | None = None  # of a 16-bit or float image that had no pixel range


class Record(NamedTuple):
    """A row of the index, with the fields of `RECORD`."""

    offset: int
    size: int
    crc32: int
    payload_offset: int
    payload_size: int
    height: int
    width: int
    plain_jpeg: bool
    digest: int


def shard_name(split: str, number: int) -> str:
    return f"{split}-{number:06d}.tar"


def index_name(split: str) -> str:
    return f"{split}-index.npz"


def label_members(name: str, label: int, concepts: NDArray[np.float32]) -> dict[str, bytes]:
    """A sample's labels, for other readers of WebDataset tars. Ours takes them from the index."""
    # Adding zero turns -0.0 into 0.0, for the fingerprint's sake.
    distinct, places = np.unique(np.asarray(concepts, np.float32) + 0, return_inverse=True)
    # Printing a float is slow, and thousands of concepts share a few values.
    texts = np.array(json.dumps(distinct.tolist())[1:-1].replace("NaN", "null").split(", "), object)
    description = f'{{"name":{json.dumps(name)},"concepts":[{",".join(texts[places].tolist())}]}}'
    return {"cls": str(label).encode(), "json": description.encode()}


class ShardFile:
    """A tar file that is being written, one sample after another. It may `keep` what an earlier job wrote."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()
        self._file = path.open("r+b")
        self._records: list[Record] = []
        self._digest = hashlib.sha256()
        self.size = 0

    def __len__(self) -> int:
        return len(self._records)

    def add(self, sample_id: int, payload: Payload, labels: dict[str, bytes]) -> Record:
        members = {**labels, payload.extension: payload.data}
        data = _tar_members(f"{sample_id:09d}", members)
        before = [members[name] for name in sorted(members) if name < payload.extension]
        start = sum(_BLOCK + len(member) + -len(member) % _BLOCK for member in before) + _BLOCK
        place = self.size, len(data), zlib.crc32(data), start, len(payload.data)
        record = Record(*place, payload.height, payload.width, payload.plain_jpeg, payload.digest)
        self._file.write(data)
        self._file.flush()  # so that a kill loses nothing
        self._count(record, data)
        return record

    def keep(self, record: Record) -> bytes | None:
        """Takes the sample that the file holds next, and gives its payload. None if it is another."""
        data = self._file.read(record.size)
        if (self.size, len(data), zlib.crc32(data)) != (record.offset, record.size, record.crc32):
            self._file.seek(self.size)
            return None
        self._count(record, data)
        return data[record.payload_offset : record.payload_offset + record.payload_size]

    def _count(self, record: Record, data: bytes) -> None:
        self._records.append(record)
        self._digest.update(data)
        self.size += len(data)

    def finish(self) -> tuple[ShardInfo, NDArray[np.void]]:
        end = bytes(2 * _BLOCK + -(self.size + 2 * _BLOCK) % tarfile.RECORDSIZE)  # as `tarfile` ends one
        self._digest.update(end)
        with self._file as file:
            file.write(end)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
        size, digest = self.size + len(end), self._digest.hexdigest()
        info = ShardInfo(name=self._path.name, size=size, sha256=digest, count=len(self))
        return info, np.array(self._records, RECORD)

    def close(self) -> None:
        """Releases the file, also after a failure, which may be that the disk is full."""
        with suppress(OSError):
            self._file.close()


def _tar_members(key: str, members: dict[str, bytes]) -> bytes:
    """One sample's part of a tar. webdataset puts the members in the order of their names."""
    from webdataset import TarWriter  # not at the top: it imports torch

    buffer = io.BytesIO()
    with TarWriter(buffer, encoder=False, mtime=0) as writer:  # so that the same data gives the same bytes
        writer.tarstream.format = tarfile.USTAR_FORMAT  # one block for each header, and quicker
        writer.write({"__key__": key, **members})
        end = writer.tarstream.offset
    return buffer.getvalue()[:end]
