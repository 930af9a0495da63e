"""Shards at an fsspec URL. A rank asks for its own samples by byte range."""

import hashlib
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, TypeVar

import fsspec

from conceptry.shards.format.manifest import MANIFEST_NAME, ShardInfo, StoredFile
from conceptry.shards.loading import retries
from conceptry.shards.loading.cache import ShardCache
from conceptry.shards.loading.retries import SILENT_SECONDS, Mismatch
from conceptry.shards.loading.store import REMEDY, Span, Store, by_shard
from conceptry.utils.errors import UserError
from conceptry.utils.urls import scrubbed, with_secrets

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")

_CONNECTIONS = 8
_HTTP = ("http://", "https://")
_REQUEST_BYTES = 1 << 20  # neighbouring samples share a request up to this size

_thread = threading.local()  # `abandoned`, in a thread whose request has siblings


class _Run(NamedTuple):
    """Adjacent samples of one shard, fetched by one request."""

    shard: ShardInfo
    start: int
    stop: int
    spans: list[Span]


class RemoteStore(Store):
    """A folder at a URL, behind this machine's cache."""

    def __init__(self, url: str) -> None:
        self.location = url
        self._cache = ShardCache.from_environment()
        self._serves_ranges = False  # until it has been seen to
        self._unsigned = False  # S3 without credentials

    def read_manifest(self) -> bytes | None:
        try:
            return self._retried(MANIFEST_NAME, self._get, retries.OPENING_WAITS)
        except FileNotFoundError:
            return None

    def read_file(self, file: StoredFile) -> bytes:
        if (data := self._read_if_intact(file)) is None:
            raise self.damaged(file)
        return data

    def is_intact(self, file: StoredFile) -> bool:
        return self._read_if_intact(file) is not None

    def _read_if_intact(self, file: StoredFile) -> bytes | None:
        def get(name: str) -> bytes:
            data = self._get(name)
            if hashlib.sha256(data).hexdigest() != file.sha256:
                raise self._wrong(file, len(data), file.size)
            return data

        try:
            return self._required(file, get)
        except Mismatch:
            return None

    def sizes(self, files: Sequence[StoredFile]) -> list[int | None]:
        def size(file: StoredFile) -> int | None:
            try:
                found = self._retried(file.name, self._size, retries.READING_WAITS)
            except FileNotFoundError:
                return None
            return file.size if found is None else found  # a server need not say; reading checks every byte

        return self._concurrently(size, files)

    def read_spans(self, spans: Sequence[Span]) -> list[bytes]:
        records: dict[tuple[str, int], bytes] = {}
        runs: list[_Run] = []
        for shard, positions in by_shard(spans):
            missing = self._from_cache(shard, [spans[at] for at in positions], records)
            if missing and not self._serves_ranges:
                with self._cache.downloading(shard):
                    missing = self._from_cache(shard, missing, records)
                    missing = missing and self._probe(shard, missing, records)
            runs += _runs(missing)
        self._keep(runs, self._concurrently(self._fetch, runs), records)
        return [records[span.shard.name, span.offset] for span in spans]

    def _concurrently(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """After one failure or an interrupt, the other requests stop retrying."""
        if len(items) < 2:
            return [function(item) for item in items]
        self._filesystem()  # made once, before the threads want it
        abandoned = threading.Event()
        with ThreadPoolExecutor(
            _CONNECTIONS, initializer=setattr, initargs=(_thread, "abandoned", abandoned)
        ) as pool:
            try:
                return list(pool.map(function, items))
            finally:
                abandoned.set()

    def _from_cache(
        self, shard: ShardInfo, spans: list[Span], records: dict[tuple[str, int], bytes]
    ) -> list[Span]:
        """Adds what is cached to `records`, and gives the rest."""
        found = self._cache.read(shard, spans)
        records.update(
            {(shard.name, span.offset): data for span, data in zip(spans, found, strict=True) if data}
        )
        return [span for span, data in zip(spans, found, strict=True) if data is None]

    def _probe(
        self, shard: ShardInfo, spans: list[Span], records: dict[tuple[str, int], bytes]
    ) -> list[Span]:
        """Makes one request alone, since a server that ignores ranges answers each with the whole shard."""
        first = spans[0]
        run = _Run(shard, first.offset, first.offset + first.size, [first])
        piece = self._fetch(run)
        self._serves_ranges = len(piece[1]) < shard.size
        if self._serves_ranges:
            self._keep([run], [piece], records)
            return spans[1:]
        warnings.warn(
            f"The server of {self.location} ignores range requests, so each machine downloads whole shards.",
            stacklevel=1,
        )
        self._keep([run._replace(spans=spans)], [piece], records)
        return []

    def _keep(
        self, runs: list[_Run], pieces: list[tuple[int, bytes]], records: dict[tuple[str, int], bytes]
    ) -> None:
        fetched: dict[ShardInfo, list[tuple[int, bytes]]] = {}
        for run, (start, data) in zip(runs, pieces, strict=True):
            fetched.setdefault(run.shard, []).append((start, data))
            for span in run.spans:
                record = _cut(span, start, data)
                if not span.matches(record):
                    raise self.damaged(run.shard, span.offset)
                records[run.shard.name, span.offset] = record
        for shard, its_pieces in fetched.items():
            self._cache.write(shard, its_pieces)

    def _fetch(self, run: _Run) -> tuple[int, bytes]:
        """The offset and the bytes of what the server sent: the run, or else the whole shard."""

        def get(name: str) -> tuple[int, bytes]:
            data = self._get(name, run.start, run.stop)
            if len(data) not in (run.stop - run.start, run.shard.size):
                raise self._wrong(run.shard, len(data), run.stop - run.start)
            start = 0 if len(data) == run.shard.size else run.start
            if not all(span.matches(_cut(span, start, data)) for span in run.spans):
                raise Mismatch
            return start, data

        try:
            return self._required(run.shard, get)
        except Mismatch:
            raise self.damaged(run.shard) from None

    def _wrong(self, file: StoredFile, received: int, expected: int) -> Exception:
        """A short answer is a dropped connection, unless the file itself has the wrong size."""
        if received != expected and self.sizes([file]) == [file.size]:
            return ConnectionError(f"{received:,} bytes came instead of {expected:,}")
        return Mismatch()

    def _required(self, file: StoredFile, get: Callable[[str], Result]) -> Result:
        try:
            return self._retried(file.name, get, retries.READING_WAITS)
        except FileNotFoundError:
            raise UserError(f"{self.where(file.name)} is missing. {REMEDY}") from None

    def _retried(self, name: str, get: Callable[[str], Result], waits: Sequence[float]) -> Result:
        def request() -> Result:
            try:
                return get(name)
            except Exception as error:
                if self._unsigned or not retries.lacks_credentials(error):
                    raise
            log.info("There are no AWS credentials, so %s is read as a public bucket.", self.location)
            self._unsigned = True
            return get(name)

        abandoned = getattr(_thread, "abandoned", None) or threading.Event()
        return retries.retried(request, self.where(name), waits, abandoned)

    def _get(self, name: str, start: int | None = None, stop: int | None = None) -> bytes:
        return self._filesystem()[0].cat_file(self._path(name), start=start, end=stop)

    def _size(self, name: str) -> int | None:
        return self._filesystem()[0].size(self._path(name))

    def _path(self, name: str) -> str:
        if self.location.startswith(_HTTP):
            return with_secrets(self.where(name))
        return f"{self._filesystem()[1]}/{name}"

    def _filesystem(self) -> tuple[Any, str]:
        return _connect(with_secrets(self.location), self._unsigned, os.getpid())


@cache  # also keeps a parent's connections alive in a forked worker, where finalising them would break them
def _connect(url: str, unsigned: bool, process: int) -> tuple[Any, str]:
    options: dict[str, Any] = {"anon": True} if unsigned else {}
    if url.startswith(_HTTP):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
        # A range of compressed bytes would not be the range asked for. `trust_env` honours proxies.
        headers = {"Accept-Encoding": "identity"}
        options = {"client_kwargs": {"timeout": timeout, "headers": headers, "trust_env": True}}
    try:
        return fsspec.url_to_fs(url, skip_instance_cache=True, **options)
    except (ImportError, ValueError) as error:
        remedy = " For S3: pip install 'conceptry[s3]'." if url.startswith("s3") else ""
        raise UserError(scrubbed(f"Cannot open {url} ({str(error).rstrip('.')}).{remedy}")) from None


def _cut(span: Span, start: int, data: bytes) -> bytes:
    """A sample's record, out of a shard's bytes from `start` on."""
    return data[span.offset - start : span.offset - start + span.size]


def _runs(spans: list[Span]) -> Iterator[_Run]:
    run = None
    for span in sorted(spans, key=lambda span: span.offset):
        stop = span.offset + span.size
        if run and run.stop == span.offset and stop - run.start <= _REQUEST_BYTES:
            run.spans.append(span)
            run = run._replace(stop=stop)
        else:
            if run:
                yield run
            run = _Run(span.shard, span.offset, stop, [span])
    if run:
        yield run
