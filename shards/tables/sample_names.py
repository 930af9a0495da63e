"""Finds the sample that a table's cell names, also after a spreadsheet has saved the table."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from conceptry.utils.text import tidy


class SampleNames:
    """A cell is a sample's name, or an end of that, or a longer path that ends in it, or its id."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._whole: dict[str, list[int]] = defaultdict(list)
        self._by_end: dict[str | int, list[int]] = defaultdict(list)
        self._endings: set[str] = set()
        for at, name in enumerate(names):
            ends = endings(name)
            stem = PurePosixPath(ends[-1]).stem
            self._exact[tidy(name)].append(at)
            self._whole[ends[0]].append(at)
            self._endings.update(ends)
            for end in {*ends, stem, stem if (number := id_number(stem)) is None else number}:
                self._by_end[end].append(at)

    def exactly(self, cell: str) -> list[int]:
        return self._exact.get(cell) or self._exact.get(unguarded(cell), [])

    def only_by_ending(self, cell: str) -> bool:
        """Whether it fits a name that has more or fewer folders, and so may mean another image."""
        whole, *shorter = endings(unguarded(cell))
        if self.exactly(cell) or whole in self._whole:
            return False
        return whole in self._endings or any(end in self._whole for end in shorter)

    def matches(self, cell: str) -> list[int]:
        """The positions of those that fit best."""
        whole, *shorter = endings(unguarded(cell))
        number = id_number(whole)
        return (
            self.exactly(cell)
            or self._whole.get(whole)
            or self._by_end.get(whole)
            or (number is not None and self._by_end.get(number))
            or next((self._whole[end] for end in shorter if end in self._whole), [])
        )


def endings(name: str) -> list[str]:
    """From the whole path down to the file's name."""
    parts = PurePosixPath(tidy(name).replace("\\", "/").casefold()).parts
    return ["/".join(parts[start:]) for start in range(len(parts))] or ["?"]  # a blank, or a dot


def unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running or converting a text."""
    return cell.removeprefix("'")


def id_number(text: str) -> int | None:
    """A spreadsheet turns the id 007 into 7, and pandas into 7.0."""
    return int(match[1]) if (match := re.fullmatch(r"([0-9]{1,30})([.,]0+)?", text)) else None
