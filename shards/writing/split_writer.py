"""Writes one split's shards and its index."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.index import Index, Names, name_bytes
from conceptry.shards.format.manifest import (
    FeatureInfo,
    ShardInfo,
    SplitInfo,
)
from conceptry.shards.format.source import Sample
from conceptry.shards.format.tars import Record, ShardFile, index_name, shard_name
from conceptry.shards.writing.encoded import EncodedSample, sample_members, stored_label
from conceptry.shards.writing.folder import store_file

SHARD_SAMPLES = 2048
SHARD_BYTES = 128 << 20


class SplitWriter:
    """Takes samples in order, and begins a new shard when one is full. `content` digests what it took."""

    def __init__(self, folder: Path, name: str, columns: Sequence[str], features: FeatureInfo | None) -> None:
        self._columns = columns
        self.sums = np.zeros((2, features.width)) if features else None  # of the vectors, and their squares
        self._folder = folder
        self._name = name
        self._open: ShardFile | None = None
        self._shards: list[tuple[ShardInfo, NDArray[np.void]]] = []
        self.samples: list[Sample] = []
        self.images: list[EncodedSample] = []  # without their data and labels
        self.float_pixels = False
        self.content = hashlib.sha256()

    def add(self, sample: Sample, encoded: EncodedSample) -> Record:
        record = self._shard().add(len(self.samples), encoded.payload, encoded.labels)
        self._count(sample, encoded)
        return record

    def keep(self, sample: Sample, encoded: EncodedSample, record: Record) -> bool:
        """In place of `add`, if an earlier job left it whole in the shard. `encoded` needs no data."""
        if (data := self._shard().keep(record)) is not None:
            self._count(sample, encoded._replace(payload=encoded.payload._replace(data=data)))
        return data is not None

    def _shard(self) -> ShardFile:
        if self._open is None:
            self._open = ShardFile(self._folder / shard_name(self._name, len(self._shards)))
        return self._open

    def _count(self, sample: Sample, encoded: EncodedSample) -> None:
        payload = encoded.payload
        self.samples.append(sample)
        self.images.append(encoded._replace(payload=payload._replace(data=b""), labels={}))
        if self.sums is None:
            self.float_pixels |= payload.extension == "npy"
        else:
            vector = np.frombuffer(payload.data[-4 * self.sums.shape[1] :], np.float32).astype(np.float64)
            self.sums += vector, vector**2
        self.content.update(name_bytes((sample.columns or {}).get("fold", "")))
        self.content.update(encoded.digest + b"%d %d " % (payload.height, payload.width))
        self.content.update(encoded.labels["cls"] + encoded.labels["json"])
        if len(self._shard()) >= SHARD_SAMPLES or self._shard().size >= SHARD_BYTES:
            self._finish_shard()

    def _finish_shard(self) -> None:
        if self._open is not None and len(self._open):
            self._shards.append(self._open.finish())
        self.close()
        self._open = None

    def take_back(self) -> Iterator[EncodedSample]:
        """What was added, in order. The shards free their names at once, and their space as they are read."""
        self._finish_shard()
        paths = [
            (self._folder / info.name).rename(self._folder / f"{info.name}.old") for info, _ in self._shards
        ]

        def read() -> Iterator[EncodedSample]:
            added = zip(self.samples, self.images, strict=True)
            for path, (_, records) in zip(paths, self._shards, strict=True):
                data = path.read_bytes()
                path.unlink()
                places = records[["offset", "payload_offset", "payload_size"]].tolist()
                for (offset, start, size), (sample, image) in zip(places, added, strict=False):
                    payload = image.payload._replace(data=data[offset + start : offset + start + size])
                    yield image._replace(payload=payload, labels=sample_members(sample))

        return read()

    def finish(self) -> SplitInfo:
        self._finish_shard()
        index = Index(
            records=np.concatenate([records for _, records in self._shards]),
            labels=np.array([stored_label(sample) for sample in self.samples], np.int64),
            concepts=np.array([sample.concepts for sample in self.samples], np.float32),
            names=Names.pack(sample.name for sample in self.samples),
            columns=[
                Names.pack((sample.columns or {}).get(name, "") for sample in self.samples)
                for name in self._columns
            ],
        )
        stored = store_file(self._folder / index_name(self._name), index.to_bytes())
        return SplitInfo(
            count=len(self.samples), shards=tuple(info for info, _ in self._shards), index=stored
        )

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
