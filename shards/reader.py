"""Opens a folder of shards, on disk or at a URL. Needs no torch."""

import copy
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from conceptry.shards.format.index import Index, Names
from conceptry.shards.format.manifest import MANIFEST_NAME, Manifest
from conceptry.shards.format.migrations import with_levels
from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.images import pixels
from conceptry.shards.loading.store import REMEDY, LocalStore, Span, Store
from conceptry.utils.errors import UserError
from conceptry.utils.urls import withhold_secrets

_FAULTS_SHOWN = 20
_BY_SAMPLE = ("records", "shard_numbers", "labels", "known", "concepts")


class Split:
    """A sample's id is its position here. The labels come from the index, without reading the tars."""

    def __init__(self, store: Store, manifest: Manifest, name: str) -> None:
        self.store = store
        self.manifest = manifest
        self.name = name
        self.shards = manifest.splits[name].shards
        counts = [shard.count for shard in self.shards]
        self.shard_numbers = np.repeat(np.arange(len(counts), dtype=np.int32), counts)  # (N,)
        stored = manifest.splits[name].index
        index = Index.from_bytes(store.read_file(stored))
        expected = (manifest.splits[name].count, len(manifest.concepts))
        if index.concepts.shape != expected or index.labels.max() >= len(manifest.classes):
            raise UserError(f"{store.where(stored.name)} does not agree with {MANIFEST_NAME}. {REMEDY}")
        self.records = index.records
        self.names: Sequence[str] = index.names
        self.columns: dict[str, Sequence[str]] = dict(zip(manifest.columns, index.columns, strict=True))
        self.labels: NDArray[np.int64] = index.labels  # (N,), -1 where unlabelled
        self.known: NDArray[np.bool_] = ~np.isnan(index.concepts)  # (N, K)
        self.concepts: NDArray[np.float32] = index.concepts  # (N, K), 0 where unknown
        self.concepts[~self.known] = 0

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shard_counts(self) -> list[int]:
        return np.bincount(self.shard_numbers, minlength=len(self.shards)).tolist()

    def select(self, ids: NDArray[np.int64]) -> "Split":
        """A split of these samples, under new ids. To train on it, they must ascend."""
        chosen = copy.copy(self)
        for key in _BY_SAMPLE:
            setattr(chosen, key, getattr(self, key)[ids])
        chosen.names = Names.pack(self.names[at] for at in ids.tolist())
        chosen.columns = {
            key: Names.pack(cells[at] for at in ids.tolist()) for key, cells in self.columns.items()
        }
        return chosen

    def followed_by(self, other: "Split") -> "Split":
        both = copy.copy(self)
        for key in _BY_SAMPLE:
            setattr(both, key, np.concatenate([getattr(self, key), getattr(other, key)]))
        both.shard_numbers[len(self) :] += len(self.shards)
        both.shards, both.names = self.shards + other.shards, [*self.names, *other.names]
        both.columns = {key: [*cells, *other.columns[key]] for key, cells in self.columns.items()}
        return both

    def labelled(self) -> "Split":
        ids = np.flatnonzero(self.labels != UNLABELLED)
        return self if len(ids) == len(self) else self.select(ids)

    def group_numbers(self) -> NDArray[np.int64] | None:
        """(N,) equal for the samples of one `group`, such as a patient. A sample with none stands alone."""
        if (names := self.columns.get("group")) is None:
            return None
        numbers: dict[str | int, int] = {}
        return np.array([numbers.setdefault(name or at, len(numbers)) for at, name in enumerate(names)])

    def payloads(self, ids: NDArray[np.int64]) -> list[bytes]:
        """The encoded images or feature vectors."""
        records = self.records[ids]
        places = zip(
            self.shard_numbers[ids].tolist(), records[["offset", "size", "crc32"]].tolist(), strict=True
        )
        data = self.store.read_spans([Span(self.shards[number], *place) for number, place in places])
        extents = records[["payload_offset", "payload_size"]].tolist()
        return [record[start : start + size] for record, (start, size) in zip(data, extents, strict=True)]

    def image(self, sample_id: int) -> Image.Image:
        """Upright and RGB, for display."""
        if features := self.manifest.features:
            raise UserError(
                f"{self.store.location} holds only features. Its images are at {features.source_path}."
            )
        (payload,) = self.payloads(np.array([range(len(self))[sample_id]]))
        with pixels.naming(payload):
            return pixels.for_display(pixels.decode(payload))


class ShardSet:
    """A folder of shards: its manifest, and its splits, each of which is read when first asked for."""

    def __init__(self, location: str | Path) -> None:
        self._store = _open_store(str(location))
        self.location = self._store.location  # an absolute path or a URL
        data = self._store.read_manifest()
        if data is None:
            raise UserError(
                f"There are no shards at {self.location}: it has no {MANIFEST_NAME}. Check the path, make "
                "them with `conceptry shard`, or repeat the command that was making them if it was stopped."
            )
        manifest = Manifest.from_bytes(data, self._store.where(MANIFEST_NAME))
        self.manifest = with_levels(manifest, lambda file: Index.from_bytes(self._store.read_file(file)))
        self.splits = tuple(self.manifest.splits)
        self._splits: dict[str, Split] = {}

    def split(self, name: str) -> Split:
        if name not in self.splits:
            lacks = (
                f"no labelled sample in '{name}'" if name in self.manifest.splits else f"no split '{name}'"
            )
            raise UserError(f"{self.location} has {lacks}. It has: {', '.join(self.splits)}.")
        if name not in self._splits:
            self._splits[name] = Split(self._store, self.manifest, name)
        return self._splits[name]

    def everything(self) -> Split:
        return reduce(Split.followed_by, map(self.split, self.splits))

    def with_splits(self, splits: Mapping[str, Split]) -> "ShardSet":
        """The same files, with these in place of the stored splits. An empty one is left out."""
        view = copy.copy(self)
        view._splits = self._splits | dict(splits)
        names = dict.fromkeys([*self.splits, *splits])
        view.splits = tuple(name for name in names if name not in splits or len(splits[name]))
        return view

    def check(self) -> None:
        """Every shard and index is there, at its right size."""
        self._report(self._size_faults())

    def verify(self) -> None:
        """Every byte is as it was written."""
        faults = self._size_faults()
        for file in self.manifest.files():
            if file.name not in faults and not self._store.is_intact(file):
                faults[file.name] = "does not match its checksum"
        self._report(faults)

    def _size_faults(self) -> dict[str, str]:
        files = self.manifest.files()
        return {
            file.name: "is missing" if size is None else f"has {size:,} bytes instead of {file.size:,}"
            for file, size in zip(files, self._store.sizes(files), strict=True)
            if size != file.size
        }

    def _report(self, faults: dict[str, str]) -> None:
        if faults:
            lines = [f"{name} {fault}" for name, fault in faults.items()]
            if len(lines) > _FAULTS_SHOWN:
                lines[_FAULTS_SHOWN:] = [f"and {len(lines) - _FAULTS_SHOWN:,} more"]
            raise UserError(f"The shards at {self.location} are damaged: {'; '.join(lines)}. {REMEDY}")


def _open_store(location: str) -> Store:
    location = withhold_secrets(location).removeprefix("file://").removesuffix(f"/{MANIFEST_NAME}")
    if "://" in location:
        from conceptry.shards.loading.remote import RemoteStore

        return RemoteStore(location.rstrip("/"))
    return LocalStore(Path(location).expanduser().resolve())
