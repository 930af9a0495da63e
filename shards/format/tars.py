"""Writes one shard, and notes where each sample lies in it."""

import hashlib
import json
import os
import tarfile
import zlib
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.index import RECORD
from conceptry.shards.format.manifest import ShardInfo


class Payload(NamedTuple):
    """An encoded image or feature vector."""

    extension: str
    data: bytes
    height: int = 0
    width: int = 0
    plain_jpeg: bool = False
    digest: int = 0  # of its pixels
    extremes: tuple[float, float] | None = None  # of a 16-bit or float image that had no pixel range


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
    """A tar file that is being written, one sample after another."""

    def __init__(self, path: Path) -> None:
        from webdataset import TarWriter  # not at the top: it imports torch

        self._path = path
        self._file = path.open("w+b", buffering=1 << 20)
        # A fixed time, so that the same data gives the same bytes.
        self._writer = TarWriter(self._file, encoder=False, mtime=0)
        self._writer.tarstream.format = tarfile.USTAR_FORMAT  # one block for each header, and quicker
        self._payloads: list[Payload] = []  # without their data

    def __len__(self) -> int:
        return len(self._payloads)

    @property
    def size(self) -> int:
        return self._writer.tarstream.offset

    def add(self, sample_id: int, payload: Payload, labels: dict[str, bytes]) -> None:
        self._writer.write({"__key__": f"{sample_id:09d}", **labels, payload.extension: payload.data})
        self._payloads.append(payload._replace(data=b""))

    def finish(self) -> tuple[ShardInfo, NDArray[np.void]]:
        end = self.size
        self._writer.close()
        with self._file as file:
            file.flush()
            os.fsync(file.fileno())
            file.seek(0)
            with tarfile.open(fileobj=file) as tar:
                samples = [
                    list(members) for _, members in groupby(tar, lambda member: member.name.partition(".")[0])
                ]
            starts = [members[0].offset for members in samples]
            records = []
            for members, payload, (start, stop) in zip(
                samples, self._payloads, pairwise([*starts, end]), strict=True
            ):
                (stored,) = (member for member in members if member.name.endswith(f".{payload.extension}"))
                checksum = zlib.crc32(os.pread(file.fileno(), stop - start, start))
                place = (start, stop - start, checksum, stored.offset_data - start, stored.size)
                records.append((*place, payload.height, payload.width, payload.plain_jpeg, payload.digest))
        with self._path.open("rb") as written:
            digest = hashlib.file_digest(written, "sha256").hexdigest()
            info = ShardInfo(name=self._path.name, size=written.tell(), sha256=digest, count=len(self))
        return info, np.array(records, RECORD)

    def close(self) -> None:
        """Releases the file, also after a failure, which may be that the disk is full."""
        for stream in (self._writer, self._file):
            with suppress(OSError, ValueError):
                stream.close()
