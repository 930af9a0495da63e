"""The members of a tar or a zip archive: all of them, under their right names."""

import lzma
import posixpath
import shlex
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

from conceptry.utils.errors import UserError

ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,  # zipfile's answer to encryption and to unknown compression
)
_ZIP_MEMBER = b"PK\x03\x04"


class _StrictHeader(tarfile.TarInfo):
    """Told to skip the zeros between joined tars, `tarfile` would skip damaged headers too."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(str(error)) from None


def open_tar(path: Path) -> tarfile.TarFile:
    """It reads on past an end-of-archive mark, where `cat a.tar b.tar` has left more."""
    return tarfile.open(path, ignore_zeros=True, tarinfo=_StrictHeader, encoding="utf-8")


def tar_members(tar: tarfile.TarFile, archive: Path) -> Iterator[tarfile.TarInfo]:
    end = 0
    for member in tar:
        end = tar.offset
        try:
            member.name.encode()
        except UnicodeEncodeError:
            program = (
                "import sys, tarfile; tarfile.open(sys.argv[1], encoding='gbk').extractall('unpacked', "
                "filter='data')"
            )
            command = f'python -c "{program}" {shlex.quote(str(archive))}'
            raise _legacy_name(archive, member.name.encode(errors="surrogateescape"), command) from None
        yield member
    if tar.offset == end:  # no zeros followed, so it was cut between two members
        raise tarfile.ReadError("the end-of-archive mark is missing")


def open_zip(path: Path) -> zipfile.ZipFile:
    """Names are UTF-8 also where the flag for that is missing, as macOS leaves it."""
    try:
        bundle = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError as error:
        command = f"python -m zipfile --metadata-encoding gbk -e {shlex.quote(str(path))} unpacked"
        raise _legacy_name(path, error.object, command) from None
    with path.open("rb") as file:
        begins_with_member = file.read(len(_ZIP_MEMBER)) == _ZIP_MEMBER
    if begins_with_member and all(member.header_offset for member in bundle.infolist()):
        bundle.close()
        raise UserError(
            f"{path} is several zip archives joined end to end, and only the last could be read. Unpack "
            "the original archives into one folder, and give that."
        )
    return bundle


def _legacy_name(archive: Path, name: bytes, command: str) -> UserError:
    return UserError(
        f"{archive} holds '{name.decode(errors='backslashreplace')}', a name that is not UTF-8. Unpack it "
        f"with the encoding of its names, such as cp437, cp1252 or gbk, and use those files:\n  {command}"
    )


def same_name(name: str) -> str:
    """What all spellings of one member's name have in common."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def link_target(name: str, link: str, *, symbolic: bool) -> str:
    """As `same_name` gives it. A symbolic link starts from its own folder, and a hard one from the top."""
    return same_name(posixpath.join(posixpath.dirname(same_name(name)), link) if symbolic else link)


def followed(name: str, links: Mapping[str, str]) -> str:
    """The name at the end of a chain of links. A loop ends on a link."""
    seen = set()
    while name in links and name not in seen:
        seen.add(name)
        name = links[name]
    return name
