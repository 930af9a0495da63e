"""Writing into a folder that another process may share, and that a kill must not leave looking whole."""

import errno
import hashlib
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from conceptry.shards.format.manifest import MANIFEST_NAME, Manifest, StoredFile
from conceptry.utils.errors import UserError
from conceptry.utils.files import locked, sync, write_file
from conceptry.utils.process import before_termination, uninterrupted

RECIPE_NAME = "recipe.json"  # in the partial folder of a job that can be resumed
JOURNAL_NAME = "journal.jsonl"  # likewise, of a job that writes a source's samples
EMBEDDINGS = ".conceptry-embeddings"  # what `annotate` keeps until it has finished
_PARTIAL = ".conceptry-partial"
_LOCK = ".conceptry-lock"
_LITTER = (_LOCK, _PARTIAL, EMBEDDINGS, ".DS_Store")  # how their names start
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EFBIG)


def store_file(path: Path, data: bytes) -> StoredFile:
    write_file(path, data)
    return StoredFile(name=path.name, size=len(data), sha256=hashlib.sha256(data).hexdigest())


class OutputFolder:
    """Files are made in `partial`, and `publish` moves them up, the manifest last."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.partial = path / _PARTIAL

    def finished(self) -> Manifest | None:
        """The manifest of an earlier job. A folder that holds anything but our own work is refused."""
        manifest = self.path / MANIFEST_NAME
        if manifest.exists():
            with suppress(UserError):  # some other program's
                return Manifest.from_bytes(manifest.read_bytes(), str(manifest))
        resumable = self.partial.is_dir() and not manifest.exists()
        if not resumable and self.holds_files():
            raise UserError(f"{self.path} already holds other files. Give --out a new or empty folder.")
        return None

    def holds_files(self) -> bool:
        return any(not entry.name.startswith(_LITTER) for entry in self.path.iterdir())

    def publish(self, manifest: Manifest) -> None:
        store_file(self.partial / MANIFEST_NAME, manifest.to_bytes())
        with uninterrupted():
            (self.path / MANIFEST_NAME).unlink(missing_ok=True)
            for name in (*(file.name for file in manifest.files()), MANIFEST_NAME):
                (self.partial / name).replace(self.path / name)
            sync(self.path)
            self.discard_partial()

    def discard_partial(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)


@contextmanager
def output_folder(path: Path) -> Iterator[OutputFolder]:
    """Holds the folder against other writers. A folder made here is removed again if it stays empty."""
    if re.match(r"\w+:/", str(path)):
        raise UserError(
            "Shards are written to a local folder, not to a URL. Write them, then upload the folder."
        )
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file. Give --out a new or empty folder.")
    existed, folder = path.exists(), OutputFolder(path)

    def remove_if_empty() -> None:
        with suppress(OSError):
            if not existed:
                path.rmdir()

    def abandon() -> None:
        """What a later job resumes from stays, and so does the sign that the files beside it are ours."""
        (path / _LOCK).unlink(missing_ok=True)
        half_published = folder.holds_files() and not (path / MANIFEST_NAME).exists()
        resumable = any((folder.partial / name).exists() for name in (RECIPE_NAME, JOURNAL_NAME))
        if not half_published and not resumable:
            folder.discard_partial()

    try:
        with before_termination(remove_if_empty), locked(path / _LOCK), ExitStack() as stack:
            stack.callback((path / _LOCK).unlink, missing_ok=True)  # a waiting job then locks a new file
            stack.enter_context(before_termination(abandon))
            yield folder
    except OSError as error:
        if error.errno not in _UNWRITABLE:
            raise
        raise UserError(
            f"Cannot write to {path}: {error.strerror}. Make room there, or give --out another folder."
        ) from None
    finally:
        remove_if_empty()
