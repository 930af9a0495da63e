"""Equal-sized samples kept as the rows of one array, so that a batch is a single gather."""

import math
import mmap
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from conceptry.shards.loading.store import REMEDY, LocalStore
from conceptry.shards.reader import Split
from conceptry.utils.errors import UserError

Rows = Callable[[NDArray[np.int64]], NDArray[Any]]  # from sample ids to a new array with a row for each

MEMORY_BYTES = 512 << 20  # for one split's rows; a larger split is read from its shards
_SPLITS_KEPT = 4


def shared_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that forked workers share. They take memory only once written, and none of /dev/shm."""
    size = math.prod(shape)
    return np.frombuffer(mmap.mmap(-1, max(1, size * np.dtype(dtype).itemsize)), dtype, size).reshape(shape)


class RowCache:
    """Loads each row when first asked. Workers that race write the same bytes, so there is no lock."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._rows = shared_array(shape, dtype)
        self._ready = shared_array(shape[:1], np.bool_)

    def take(self, ids: NDArray[np.int64], load: Rows) -> NDArray[Any]:
        ready = self._ready[ids]
        if not ready.all():
            missing = ids[~ready]
            self._rows[missing] = load(missing)
            self._ready[missing] = True
        return self._rows.take(ids, axis=0)


_kept: dict[object, Rows] = {}


def feature_rows(split: Split, width: int) -> Rows:
    """Shared by every opening of the same unchanged shards in this process."""
    samples = hash((split.shard_numbers.tobytes(), split.records["offset"].tobytes()))  # folds share shards
    key = (split.store.location, split.shards, samples, _modification_times(split))
    rows = _kept.pop(key, None) or _open_features(split, width)
    _kept[key] = rows
    for stale in list(_kept)[:-_SPLITS_KEPT]:
        _kept.pop(stale, None)
    return rows


def _modification_times(split: Split) -> tuple[int, ...]:
    times = []
    if isinstance(split.store, LocalStore):
        for shard in split.shards:
            with split.store.reading(shard.name) as path:
                times.append(path.stat().st_mtime_ns)
    return tuple(times)


def _open_features(split: Split, width: int) -> Rows:
    fits = len(split) * width * 4 <= MEMORY_BYTES
    if isinstance(split.store, LocalStore):
        read = _LocalFeatures(split, split.store, width).take
        if not fits:
            return read
        matrix = read(np.arange(len(split)))
        return lambda ids: matrix.take(ids, axis=0)

    # From a URL only the rows that this rank needs are fetched.
    def fetch(ids: NDArray[np.int64]) -> NDArray[np.float32]:
        values = bytearray().join(payload[-4 * width :] for payload in split.payloads(ids))
        return np.frombuffer(values, np.float32).reshape(len(ids), width)

    return partial(RowCache((len(split), width), np.float32).take, load=fetch) if fits else fetch


class _LocalFeatures:
    """Reads vectors straight from the tars, each of which is checked at its first use.

    They are not memory-mapped: a mapped file that is cut short ends the process with SIGBUS.
    """

    def __init__(self, split: Split, store: LocalStore, width: int) -> None:
        self._split, self._store, self._width = split, store, width
        records: Any = split.records  # the values end an .npy member
        self._starts = records["offset"] + records["payload_offset"] + records["payload_size"] - 4 * width
        self._checked = shared_array((len(split.shards),), np.bool_)

    def take(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        numbers = self._split.shard_numbers[ids]
        rows = np.empty((len(ids), self._width), np.float32)
        size, target = 4 * self._width, rows.data.cast("B")
        for number in np.unique(numbers).tolist():
            shard, places = self._split.shards[number], np.flatnonzero(numbers == number)
            if not self._checked[number] and not self._store.is_intact(shard):
                raise self._store.damaged(shard)
            self._checked[number] = True
            with self._store.reading(shard.name) as path, path.open("rb", buffering=0) as file:
                descriptor = file.fileno()
                for at, start in zip(
                    (places * size).tolist(), self._starts[ids[places]].tolist(), strict=True
                ):
                    if os.preadv(descriptor, [target[at : at + size]], start) != size:
                        raise UserError(f"{path} has been cut short while it was in use. {REMEDY}")
        return rows
