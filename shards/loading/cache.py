"""A bounded cache of remote shards on local disk, which any number of processes may share.

Each shard has a sparse file that holds the samples fetched so far, at their own offsets. Nothing records
which those are: a sample is present if its bytes match its checksum, so a torn write is only a miss.
"""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from conceptry.shards.format.manifest import ShardInfo
from conceptry.shards.loading.store import Span
from conceptry.utils.errors import UserError
from conceptry.utils.files import cache_folder, locked

_DEFAULT_GB = 20
_SUFFIX = ".shard"
_BLOCK = 4096


class ShardCache:
    """The samples fetched so far, in `folder`, which holds at most `limit` bytes."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._unchecked = math.inf  # bytes that this process wrote since it last measured the cache

    @staticmethod
    def from_environment() -> "ShardCache":
        setting = os.environ.get("CONCEPTRY_CACHE_GB") or _DEFAULT_GB
        with suppress(ValueError, OverflowError):
            if (limit := int(float(setting) * 1e9)) >= 0:
                return ShardCache(cache_folder() / "shards", limit)
        raise UserError(
            f"CONCEPTRY_CACHE_GB is '{setting}'. Set it to a number of gigabytes, or 0 for no cache."
        )

    def _path(self, shard: ShardInfo) -> Path:
        return self._folder / (shard.sha256 + _SUFFIX)

    def read(self, shard: ShardInfo, spans: Sequence[Span]) -> list[bytes | None]:
        try:
            with self._path(shard).open("rb", buffering=0) as file:
                records = [os.pread(file.fileno(), span.size, span.offset) for span in spans]
                with suppress(OSError):
                    os.utime(file.fileno())
        except OSError:
            return [None] * len(spans)
        return [record if span.matches(record) else None for span, record in zip(spans, records, strict=True)]

    def write(self, shard: ShardInfo, pieces: Sequence[tuple[int, bytes]]) -> None:
        """Stores (offset, bytes) pieces. Reading goes on without the cache if that fails."""
        size = sum(len(data) + 2 * _BLOCK for _, data in pieces)  # a piece may touch a block at either end
        if size > self._limit:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._make_room(size)
            with os.fdopen(os.open(self._path(shard), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                for offset, data in pieces:
                    file.seek(offset)
                    file.write(data)
        except OSError as error:
            warnings.warn(
                f"Shards are not cached: cannot write to {self._folder} ({error.strerror}). "
                "Set CONCEPTRY_CACHE to a writable folder.",
                stacklevel=1,
            )

    @contextmanager
    def downloading(self, shard: ShardInfo) -> Iterator[None]:
        """Lets one process at a time download a whole shard, so that the others find it here."""
        with ExitStack() as stack:
            if shard.size < self._limit:
                with suppress(OSError):  # `write` reports a cache that cannot be written
                    stack.enter_context(locked(self._path(shard).with_suffix(".lock")))
            yield

    def _make_room(self, size: int) -> None:
        """Drops the least recently used shards. It measures only now and then, and leaves room till then."""
        margin = self._limit // 64
        self._unchecked += size
        if self._unchecked <= margin:
            return
        self._unchecked = 0
        files = []
        for path in self._folder.glob("[0-9a-f]" * 64 + _SUFFIX):
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_blocks * 512, path))
        excess = sum(used for _, used, _ in files) + size + margin - self._limit
        for _, used, path in sorted(files):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= used
