"""Keeps compiled kernels on disk, safely for many ranks on unlike nodes that share one folder.

There are no locks, which network file systems honour badly and killed jobs leave behind. Ranks that
miss together each compile. A file appears by an atomic rename, and its name holds a digest of its
recipe and one of its bytes, so a damaged file is passed over and is never loaded.
"""

import atexit
import functools
import hashlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from conceptry.trainer.kernels.chain import BackendUnavailable
from conceptry.utils.errors import UserError
from conceptry.utils.files import cache_folder, write_file

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
FORMAT_VERSION = 1


def cached_build(name: str, recipe: Sequence[str], build: Callable[[], bytes]) -> Path:
    """The file that `build` makes. `recipe` is all that determines it: sources, flags and target."""
    prefix = f"{name}-{_digest(repr([FORMAT_VERSION, *recipe]).encode())}"
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home folder
        for path in sorted(cache_folder().glob(f"kernels/{prefix}-*")):
            if path.name == f"{prefix}-{_digest(path.read_bytes())}":
                return path
    content = build()
    file_name = f"{prefix}-{_digest(content)}"
    try:
        return _publish(cache_folder() / "kernels" / file_name, content)
    except (OSError, RuntimeError, UserError) as error:
        logger.warning(
            "Cannot keep the compiled kernel (%s), so every run will compile it. "
            "Set CONCEPTRY_CACHE to a writable folder.",
            error.__cause__ or error,
        )
    try:
        return _publish(_private_folder() / file_name, content)
    except (OSError, UserError) as error:
        raise BackendUnavailable(f"there is nowhere to write the compiled kernel: {error}") from error


def _publish(path: Path, content: bytes) -> Path:
    # Replacing a good file would pull it from under ranks on other nodes that have it mapped.
    if not (path.exists() and path.read_bytes() == content):
        write_file(path, content)
    return path


@functools.cache
def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="conceptry-kernels-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
