"""Lets every source take an archive where it takes a folder."""

import hashlib
import os
import shutil
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from conceptry.shards.sources.files.layout import is_litter
from conceptry.shards.sources.files.members import (
    ARCHIVE_ERRORS,
    followed,
    link_target,
    open_tar,
    open_zip,
    same_name,
    tar_members,
)
from conceptry.shards.tables.compressed import DECOMPRESSORS, uncompressed
from conceptry.shards.tables.table import is_table
from conceptry.utils.errors import UserError
from conceptry.utils.process import before_termination
from conceptry.utils.text import file_type, first_bytes


def is_archive(path: Path) -> bool:
    """Of a path that is given as a table: whether it is rather an archive with tables and images inside."""
    suffix = path.suffix.lower()
    if suffix in DECOMPRESSORS:
        return uncompressed(path).suffix.lower() == ".tar" or (not is_table(path) and is_tar(path))
    return suffix in (".zip", ".tar", ".tgz", ".tbz2", ".txz") and not is_table(path)


def is_tar(path: Path) -> bool:
    try:
        return tarfile.is_tarfile(path)
    except ARCHIVE_ERRORS:
        return False


@contextmanager
def unpacking_folder(scratch: Path | None) -> Iterator[str]:
    """A temporary one. It may hold a whole data set, so it also goes when a time limit ends the job."""
    temporary = tempfile.TemporaryDirectory(prefix=".conceptry-unpacked-", dir=scratch)
    with temporary as folder, before_termination(temporary.cleanup):
        yield folder


@contextmanager
def as_folder(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """The folder itself, or a temporary one under `scratch` that holds the archive's files."""
    if path.is_dir():
        yield path
        return
    with unpacking_folder(scratch) as folder:
        _unpack(path, Path(folder))
        try:
            yield Path(folder)
        except UserError as error:
            raise UserError(str(error).replace(folder, str(path))) from None


def _unpack(archive: Path, target: Path) -> None:
    head = first_bytes(archive)
    files = _Unpacked(archive, target)
    try:
        if tarfile.is_tarfile(archive):
            _unpack_tar(archive, files)
        elif head.startswith(b"PK"):
            _unpack_zip(archive, files)
        else:
            looks = f" (it seems to be {kind})" if (kind := file_type(head)) else ""
            raise UserError(
                f"{archive} is not a folder, a tar or a zip archive{looks}. "
                "Give the data set's folder, or download the archive again."
            )
        files.finish_links()
    except ARCHIVE_ERRORS as error:
        raise UserError(
            f"Cannot unpack {archive}: {error}. If it is damaged or cut short, download it again."
        ) from None


class _Unpacked:
    """The files of an archive. No symbolic link is made, so none can lead a member outside the folder.

    tarfile's `data` filter would not do: it lets one member replace another, and does not cover zip.
    """

    def __init__(self, archive: Path, target: Path) -> None:
        self._archive, self._target = archive, target
        self._files: dict[str, Path] = {}  # by `same_name`
        self._links: list[tuple[str, str]] = []

    def add_folder(self, name: str) -> None:
        self._path(name).mkdir(parents=True, exist_ok=True)

    def add_file(self, name: str, size: int, content: IO[bytes]) -> None:
        path = self._path(name)
        earlier = self._files.get(same_name(name), path)
        if earlier.exists():  # also under another letter case, where the file system ignores that
            with earlier.open("rb") as file:
                if _digest(file) != _digest(content) and not _is_litter(name):
                    raise UserError(
                        f"{self._archive} holds '{name}' twice, with different contents. Make the archive "
                        "again with the right one, or unpack it yourself and give the folder."
                    )
            return
        if size > shutil.disk_usage(self._target).free:
            raise UserError(
                f"There is no room to unpack {self._archive} in {self._target.parent}. "
                "Choose --out on a larger disk, or unpack it yourself and give the folder."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as copy:
            shutil.copyfileobj(content, copy)
        self._files[same_name(name)] = path

    def add_link(self, name: str, link: str, *, symbolic: bool) -> None:
        self._links.append((name, link_target(name, link, symbolic=symbolic)))

    def finish_links(self) -> None:
        """A link to a file of the archive becomes a copy of it."""
        links = {same_name(name): target for name, target in self._links}
        for name, target in self._links:
            if original := self._files.get(target) or self._files.get(followed(target, links)):
                with original.open("rb") as file:
                    self.add_file(name, original.stat().st_size, file)
            else:
                self.refuse_special(name)

    def refuse_special(self, name: str) -> None:
        if not _is_litter(name):
            raise UserError(
                f"{self._archive} holds '{name}', a link or device that is none of its own files, and is not "
                "unpacked for safety. If you trust the archive, unpack it yourself and give the folder."
            )

    def _path(self, name: str) -> Path:
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise UserError(
                f"{self._archive} holds '{name}', which would be written outside the folder it is unpacked "
                "in. Get the archive from a source that you trust."
            )
        return self._target / name.replace("\\", "/")


def _is_litter(name: str) -> bool:
    return any(map(is_litter, same_name(name).split("/")))


def _digest(file: Any) -> bytes:
    return hashlib.file_digest(file, "sha256").digest()


def _unpack_tar(archive: Path, files: _Unpacked) -> None:
    with open_tar(archive) as tar:
        for member in tar_members(tar, archive):
            if member.isdir():
                files.add_folder(member.name)
            elif member.islnk() or member.issym():
                files.add_link(member.name, member.linkname, symbolic=member.issym())
            elif member.isfile() and (content := tar.extractfile(member)):
                files.add_file(member.name, member.size, content)
            else:
                files.refuse_special(member.name)


def _unpack_zip(archive: Path, files: _Unpacked) -> None:
    with open_zip(archive) as bundle:
        for member in bundle.infolist():
            if member.filename.endswith(("/", "\\")):
                files.add_folder(member.filename)
            elif stat.S_ISLNK(member.external_attr >> 16):
                files.add_link(member.filename, os.fsdecode(bundle.read(member)), symbolic=True)
            else:
                with bundle.open(member) as content:
                    files.add_file(member.filename, member.file_size, content)
