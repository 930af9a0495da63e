"""Files that are either whole or absent, locks on them, and JSON with a format version."""

import errno
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from conceptry.utils.errors import DamagedFile, UserError
from conceptry.utils.lease import leased


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` once it is safely on disk."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")  # writers may race
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    except OSError as error:
        raise unwritten(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """For writers that are not ours, such as TensorBoard's."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise unwritten(folder, error) from error


def unwritten(path: Path, error: OSError) -> UserError:
    return UserError(
        f"{path} could not be written: {error.strerror or error}. What was saved before is whole. "
        "Free some space or mend the permissions, and run the same command again."
    )


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def json_text(document: Mapping[str, Any]) -> str:
    return json.dumps(document, indent=2, allow_nan=False, ensure_ascii=False) + "\n"


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    write_file(path, json_text(document))


def read_json(path: Path, version: int) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedFile(f"{path} cannot be read: {error}.") from error
    return check_version(document, version, path)


def check_version(document: Any, version: int, path: Path | str) -> dict[str, Any]:
    if not isinstance(document, dict) or not isinstance(document.get("format_version"), int):
        raise DamagedFile(f"{path} was not written by conceptry: it has no format version.")
    if document["format_version"] > version:
        raise UserError(
            f"{path} has format version {document['format_version']}, and this conceptry reads up to "
            f"{version}. Upgrade conceptry."
        )
    return document


@contextmanager
def locked(path: Path, patience: float = -1) -> Iterator[None]:
    """Waits for the lock, which a killed holder gives up. Raises TimeoutError after `patience` seconds.

    The system's lock may be missing, or hold on one node only, so a lease always goes with it.
    """
    from filelock import FileLock  # not at the top: the kernels use this module, and need only torch

    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            # A soft lock would outlive a job that is killed on another node.
            stack.enter_context(FileLock(path, patience, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        stack.enter_context(leased(path, patience))
        yield


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "conceptry")
    return Path(os.environ.get("CONCEPTRY_CACHE") or default).expanduser().absolute()
