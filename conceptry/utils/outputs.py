"""The one rule on outputs: a command replaces or deletes only what conceptry wrote there and nobody has
changed since. Anything else needs `--overwrite`, and the command's own inputs are never given up.

A record of digests in the user's cache tells what conceptry wrote. A folder that is made to be passed on
vouches for its own files too, so that it is still known after a move.
"""

import hashlib
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from conceptry.utils.errors import UserError
from conceptry.utils.files import cache_folder, sync, unwritten
from conceptry.utils.process import before_termination, uninterrupted

log = logging.getLogger(__name__)
BLANK_SEAL = "conceptry-seal:" + "0" * 64
_SEAL = re.compile(rb"conceptry-seal:[0-9a-f]{64}")
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)


def digest_of(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sealed(content: bytes) -> bytes:
    """With its own digest in place of its first seal, such as `BLANK_SEAL`."""
    blank = _SEAL.sub(BLANK_SEAL.encode(), content, count=1)
    return _SEAL.sub(f"conceptry-seal:{digest_of(blank)}".encode(), blank, count=1)


def is_unchanged(content: bytes) -> bool | None:
    """Whether it is as it was sealed; None if it has no seal."""
    return sealed(content) == content if _SEAL.search(content) else None


class Outputs:
    """Files in one folder, by their relative names. Making it checks `names` and touches nothing.

    `vouched` has digests of files that are known to be conceptry's. `record` takes the place of the cache.
    """

    def __init__(
        self,
        folder: Path,
        names: Iterable[str],
        *,
        overwrite: bool = False,
        inputs: Iterable[Path] = (),
        vouched: Mapping[str, str] | None = None,
        record: Path | None = None,
    ) -> None:
        self.folder, self._names, self._overwrite = folder, list(names), overwrite
        self._inputs, self._vouched = list(inputs), dict(vouched or {})
        self._record = record or cache_folder() / "written" / digest_of(bytes(folder.resolve()))
        self._marks: set[str] = set()
        with suppress(OSError):
            self._marks = set(self._record.read_text("ascii", errors="replace").split())
        self._staging: dict[Path, Path] = {}  # by the folder that its files go to
        self._staged: dict[str, Path] = {}
        self._made: list[Path] = []
        self.check(self._names)

    def is_ours(self, name: str) -> bool:
        """Also true of a file that is absent or empty, where there is nothing to lose."""
        path = self.folder / name
        if not os.path.lexists(path):
            return True
        with suppress(OSError):
            if path.is_file():
                digest = digest_of(path)
                known = digest in (self._vouched.get(name), digest_of(b""))
                return known or _mark(name, digest) in self._marks
        return False

    def check(self, names: Iterable[str]) -> None:
        paths = {name: self.folder / name for name in names}
        for folder in {path.parent for path in paths.values()}:
            nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
            if not nearest.is_dir():
                raise UserError(f"{nearest} is a file, so nothing can be written in it. Name another folder.")
        foreign = [path for name, path in paths.items() if not self.is_ours(name)]
        inputs = {path.resolve() for path in self._inputs} if foreign else set()
        for path in foreign:
            if path.exists() and not path.is_file():
                raise UserError(f"{path} is not a plain file, and is in the way. Name another output.")
            if path.resolve() in inputs:
                raise UserError(
                    f"{path} is an input of this command, and would be overwritten. Name another output."
                )
        if foreign and not self._overwrite:
            others = f", with {len(foreign) - 1:,} more like it" * (len(foreign) > 1)
            raise UserError(
                f"{foreign[0]} would be overwritten{others}. conceptry did not write it there, or it has "
                "changed since. Move it or write elsewhere, or pass --overwrite (overwrite=True in Python)."
            )

    def adopt(self, names: Iterable[str]) -> None:
        """Records these files, as they are now, as conceptry's to replace."""
        self._remember({name: self.folder / name for name in names})

    @contextmanager
    def writing(self, obsolete: Iterable[str] = ()) -> Iterator[None]:
        """What is staged within takes its place at the end, in order. After a failure or SIGTERM nothing is
        left. Those of `obsolete` that are not written again are deleted, if the rule allows it."""
        with before_termination(self._discard):
            try:
                yield
                self._publish([name for name in obsolete if name not in self._staged])
            except OSError as error:
                raise unwritten(self.folder / next(reversed(self._staged), self._names[0]), error) from error
            finally:
                self._discard()

    def staged(self, name: str) -> Path:
        """Where to write that file for now."""
        path = self.folder / name
        if path.parent not in self._staging:
            self._made += [place for place in reversed(path.parents) if not place.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            self._remove_leftovers(path.parent)
            label = Path(self._names[0]).name
            self._staging[path.parent] = path.with_name(f".{label}.{secrets.token_hex(4)}.partial")
            self._staging[path.parent].mkdir()
        self._staged[name] = self._staging[path.parent] / path.name
        return self._staged[name]

    def write(self, name: str, content: str | bytes) -> None:
        self.staged(name).write_bytes(content.encode() if isinstance(content, str) else content)

    def _remove_leftovers(self, folder: Path) -> None:
        """Those of a killed command with the same outputs."""
        labels = {Path(name).name for name in self._names}
        for entry in folder.iterdir():
            if (found := _PARTIAL.fullmatch(entry.name)) and found[1] in labels:
                with suppress(OSError):
                    shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    def _publish(self, obsolete: list[str]) -> None:
        self.check(self._staged)  # again, since somebody may have edited one meanwhile
        given_up = set(self._names) if self._overwrite else set()
        obsolete = [name for name in obsolete if name in given_up or self.is_ours(name)]
        for path in self._staged.values():
            sync(path)
        # The old files and the new are on record before any moves, so a kill leaves none that is unknown.
        self.adopt([name for name in self._vouched if self.is_ours(name)])
        self._remember(self._staged)
        with uninterrupted():
            for name in obsolete:
                (self.folder / name).unlink(missing_ok=True)
            for name, path in self._staged.items():
                path.replace(self.folder / name)
        for folder in self._staging:
            sync(folder)

    def _remember(self, files: Mapping[str, Path]) -> None:
        marks = {_mark(name, digest_of(path)) for name, path in files.items() if path.is_file()}
        if not (new := marks - self._marks):
            return
        self._marks |= new
        try:
            self._record.parent.mkdir(parents=True, exist_ok=True)
            with self._record.open("a", encoding="ascii") as file:
                file.write("".join(f"\n{mark}" for mark in sorted(new)))
        except OSError as error:
            log.warning(
                "%s cannot be written (%s), so repeating this command may need --overwrite. Set "
                "CONCEPTRY_CACHE to a writable folder.",
                *(self._record.parent, error.strerror),
            )

    def _discard(self) -> None:
        for folder in self._staging.values():
            shutil.rmtree(folder, ignore_errors=True)
        for folder in reversed(self._made):
            with suppress(OSError):  # it holds what was published
                folder.rmdir()
        self._staging, self._staged, self._made = {}, {}, []


def _mark(name: str, digest: str) -> str:
    """It hides the name, which may be a patient's."""
    return digest_of(os.fsencode(f"{digest} {name}"))
