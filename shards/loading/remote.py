"""Shards at an fsspec URL. A rank asks for its own samples by byte range, and retries what fails."""

import hashlib
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import Any, NamedTuple, TypeVar

import fsspec

from conceptry.shards.format.manifest import MANIFEST_NAME, ShardInfo, StoredFile
from conceptry.shards.loading.cache import ShardCache
from conceptry.shards.loading.store import REMEDY, Span, Store, by_shard
from conceptry.utils.errors import UserError
from conceptry.utils.urls import VARIABLE, scrubbed, with_secrets

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")

# Seconds to wait before each further attempt. A mistyped address should fail soon; a running job should
# outlast a server's restart.
OPENING_WAITS = (0.0, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0)
READING_WAITS = (*OPENING_WAITS, 4.0, 8.0, 15.0, 30.0)
_CHECKSUM_ATTEMPTS = 3
_CONNECTIONS = 8
_HTTP = ("http://", "https://")
_REQUEST_BYTES = 1 << 20  # neighbouring samples share a request up to this size
_SILENT_SECONDS = 30
_LONGEST_PAUSE = 300  # seconds that a server may ask for

_thread = threading.local()


class _Run(NamedTuple):
    """Adjacent samples of one shard, fetched by one request."""

    shard: ShardInfo
    start: int
    stop: int
    spans: list[Span]


class _Mismatch(Exception):
    """The bytes came, but are not the ones written."""


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        self.location = url
        self._cache = ShardCache.from_environment()
        self._serves_ranges = False  # until it has been seen to
        self._unsigned = False  # S3 without credentials

    def read_manifest(self) -> bytes | None:
        try:
            return self._retried(MANIFEST_NAME, self._get, OPENING_WAITS)
        except FileNotFoundError:
            return None

    def read_file(self, file: StoredFile) -> bytes:
        def get(name: str) -> bytes:
            data = self._get(name)
            if hashlib.sha256(data).hexdigest() != file.sha256:
                raise self._wrong(file, len(data), file.size)
            return data

        return self._required(file, get)

    def is_intact(self, file: StoredFile) -> bool:
        try:
            self.read_file(file)
        except UserError as error:
            if isinstance(error.__context__, _Mismatch):
                return False
            raise
        return True

    def sizes(self, files: Sequence[StoredFile]) -> list[int | None]:
        def size(file: StoredFile) -> int | None:
            try:
                found = self._retried(file.name, self._size, READING_WAITS)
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
                raise _Mismatch
            return start, data

        return self._required(run.shard, get)

    def _wrong(self, file: StoredFile, received: int, expected: int) -> Exception:
        """A short answer is a dropped connection, unless the file itself has the wrong size."""
        if received != expected and self.sizes([file]) == [file.size]:
            return ConnectionError(f"{received:,} bytes came instead of {expected:,}")
        return _Mismatch()

    def _required(self, file: StoredFile, get: Callable[[str], Result]) -> Result:
        try:
            return self._retried(file.name, get, READING_WAITS)
        except FileNotFoundError:
            raise UserError(f"{self.where(file.name)} is missing. {REMEDY}") from None
        except _Mismatch:
            raise self.damaged(file) from None

    def _retried(self, name: str, attempt: Callable[[str], Result], waits: Sequence[float]) -> Result:
        mismatches, pause = 0, 0.0
        reason = "another request failed"
        abandoned = getattr(_thread, "abandoned", None) or threading.Event()
        for wait in waits:
            if abandoned.wait(max(wait, pause)):
                break
            try:
                return attempt(name)
            except UserError:
                raise
            except _Mismatch:
                mismatches += 1
                if mismatches == _CHECKSUM_ATTEMPTS:
                    raise
                reason = "it does not match its checksum"
            except Exception as error:  # each file system has exceptions of its own
                reason = scrubbed(str(_cause(error))) or type(_cause(error)).__name__
                if type(_cause(error)).__name__ == "NoCredentialsError" and not self._unsigned:
                    log.info("There are no AWS credentials, so %s is read as a public bucket.", self.location)
                    self._unsigned = True
                elif (pause := _retry_after(_cause(error))) > _LONGEST_PAUSE:
                    reason += f", and the server asks for a pause of {pause:,.0f} seconds"
                    break
                elif _is_final(error):
                    break
        signing = f" A password or signature is never stored: give it again, or in {VARIABLE}."
        raise UserError(
            f"Cannot read {self.where(name)}: {reason}. Check the address, the network and the credentials."
            + signing * reason.startswith(("401", "403"))
        )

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

        timeout = ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        # A range of compressed bytes would not be the range asked for. `trust_env` honours proxies.
        headers = {"Accept-Encoding": "identity"}
        options = {"client_kwargs": {"timeout": timeout, "headers": headers, "trust_env": True}}
    try:
        return fsspec.url_to_fs(url, skip_instance_cache=True, **options)
    except (ImportError, ValueError) as error:
        remedy = " For S3: pip install 'conceptry[s3]'." if url.startswith("s3") else ""
        raise UserError(scrubbed(f"Cannot open {url} ({str(error).rstrip('.')}).{remedy}")) from None


def _cause(error: BaseException) -> BaseException:
    # Asked for a size over HTTP, fsspec calls every failure "not found", and chains the real one.
    hidden = error.__cause__
    if isinstance(error, FileNotFoundError) and hidden and not hasattr(hidden, "response"):
        return hidden
    return error


def _retry_after(error: BaseException) -> float:
    """The seconds that the server asks for, as a number or as a date."""
    asked = (getattr(error, "headers", None) or {}).get("Retry-After", "").strip()
    if date := parsedate_tz(asked):
        return mktime_tz(date) - time.time()
    return float(asked) if asked.isdecimal() else 0.0


def _is_final(error: Exception) -> bool:
    """Whether another attempt is pointless. A missing file is raised as FileNotFoundError."""
    cause = _cause(error)
    status = getattr(cause, "status", None)
    if isinstance(cause, FileNotFoundError) or status in (404, 410):
        raise FileNotFoundError from error
    if status == 416:  # the range lies past the end of a cut file
        raise _Mismatch from error
    if isinstance(status, int) and 400 <= status < 500:
        return status not in (408, 429)
    return isinstance(cause, PermissionError) or "Credential" in type(cause).__name__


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
