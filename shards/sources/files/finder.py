"""Finds the file that a table's cell names: by a path in any system's spelling, or by an id."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from conceptry.shards.sources.files.layout import IMAGE_SUFFIXES, entries, is_note, list_images
from conceptry.shards.tables.sample_names import id_number
from conceptry.utils.errors import UserError
from conceptry.utils.text import tidy

Located = tuple[str, Path, bool]  # the image's name, its file, and whether that exists
_SUFFIXES = (*IMAGE_SUFFIXES, ".npy", ".npz")


class ImageFinder:
    """Follows a path as Windows and macOS would, and names the image as the disk spells it."""

    def __init__(self, base: Path) -> None:
        self._base = base
        self._roots = (base.absolute(), base.resolve())
        self._listings: dict[Path, dict[str, list[str]]] = {}
        self._ids: dict[Path, dict[str | int, list[Path]]] = {}

    def locate_all(self, cells: Sequence[str]) -> list[Located]:
        """If no cell leads to a file, ids are looked for in every folder below."""
        located = [self._locate(cell) for cell in cells]
        if any(exists for *_, exists in located):
            return located
        for at, cell in enumerate(cells):
            if _could_be_id(cell) and self._base.is_dir() and (file := _only_fit(cell, self._ids_below)):
                located[at] = (tidy(file.relative_to(self._base).as_posix()), file, True)
        return located

    def _locate(self, cell: str) -> Located:
        written = Path(posixpath.normpath(cell.replace("\\", "/")))
        written = next(
            (written.relative_to(root) for root in self._roots if written.is_relative_to(root)), written
        )
        if not (exists := os.path.isfile(self._base / written)):  # noqa: PTH113 (Path's raises on a long name)
            respelled = self._respell(written)
            if exists := os.path.isfile(self._base / respelled):  # noqa: PTH113
                written = respelled
            elif _could_be_id(written.name) and (
                file := _only_fit(written.name, self._ids_in(self._base / respelled.parent))
            ):
                written, exists = respelled.parent / file.name, True
        return (tidy(written.as_posix()) if cell else ""), self._base / written, exists

    def _respell(self, written: Path) -> Path:
        spelled = Path()
        for part in written.parts:
            matches = self._listing(self._base / spelled).get(tidy(part).casefold(), [])
            spelled /= matches[0] if len(matches) == 1 else part
        return spelled

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for entry in entries(folder) if os.path.isdir(folder) else []:  # noqa: PTH112
                self._listings[folder][tidy(entry.name).casefold()].append(entry.name)
        return self._listings[folder]

    def _ids_in(self, folder: Path) -> dict[str | int, list[Path]]:
        if folder not in self._ids:
            files = (folder / name for names in self._listing(folder).values() for name in names)
            self._ids[folder] = _by_id(file for file in files if not is_note(file.name) and file.is_file())
        return self._ids[folder]

    @cached_property
    def _ids_below(self) -> dict[str | int, list[Path]]:
        return _by_id(list_images(self._base).images)


def _could_be_id(cell: str) -> bool:
    return bool(cell) and not cell.lower().endswith(_SUFFIXES)


def _by_id(files: Iterable[Path]) -> dict[str | int, list[Path]]:
    found: dict[str | int, list[Path]] = defaultdict(list)
    for file in files:
        found[tidy(file.stem).casefold()].append(file)
        if (number := id_number(file.stem)) is not None:
            found[number].append(file)
    return found


def _only_fit(cell: str, by_id: dict[str | int, list[Path]]) -> Path | None:
    fits = by_id.get(tidy(cell).casefold(), [])
    if not fits and (number := id_number(cell)) is not None:
        fits = by_id.get(number, [])
    fits = [file for file in fits if file.stem == cell] or fits
    if len(fits) > 1:
        raise UserError(
            f"The id '{cell}' fits both {fits[0]} and {fits[1]}. Write the whole name in the table, or give "
            "--images a folder that holds only one of them."
        )
    return fits[0] if fits else None
