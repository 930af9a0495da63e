"""Tells values that divide the rows as people or lesions do from those of a concept."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from conceptry.shards.tables.numbers import readings
from conceptry.shards.tables.table import name_key

_NAMED = re.compile(
    r"(^|_)(id|uid)$|^(patient|subject|participant)$"
    r"|^(patient|subject|participant|lesion|study|case)_?(id|no|number)$"
)
_SERIAL = re.compile(r"[^\W\d_]+[ _-]?\d+")
_FEW_ROWS = 20


def is_named_as_identifier(name: str, counts: Counter[str]) -> bool:
    return len(counts) > 2 and bool(_NAMED.search(name_key(name)))


def divides_like_people(counts: Counter[str], cells: Sequence[str], labels: Sequence[str] | None) -> bool:
    """Serial codes such as P07, or many values with few rows each. `counts` has the cells in lower case."""
    values, rows = len(counts), counts.total()
    if not 2 < values < rows or _follows_the_class(cells, labels):
        return False
    if _are_serial(counts):
        return True
    numbers = [next(iter(found.values())) for found in map(readings, counts) if found]
    if any(number % 1 for number in numbers):
        return False  # measured
    if max(counts.values()) > rows / 4:
        return False  # no person has so large a share
    if values >= 6 and rows >= 3 * values and sum(1 for _ in groupby(cells)) == values:
        return True  # listed one after the other
    return values >= 10 and rows / values <= 2 * (values - 5)  # ten with ten rows each, or twenty with thirty


def surely_people(
    name: str, counts: Counter[str], cells: Sequence[str], labels: Sequence[str] | None
) -> bool:
    """With enough evidence to keep its rows together unasked. Ages, years and notes fall short."""
    if not 8 <= len(counts) < counts.total() or _follows_the_class(cells, labels):
        return False
    if is_named_as_identifier(name, counts) or _are_serial(counts):
        return True
    if not divides_like_people(counts, cells, labels) or counts.total() > _FEW_ROWS * len(counts):
        return False
    if not all(word.isdecimal() for word in counts):
        return counts.total() >= max(0.9 * len(cells), 1.2 * len(counts))
    numbers = sorted(map(int, counts))
    consecutive = numbers[-1] - numbers[0] == len(numbers) - 1 and numbers[0] % 100 <= 1
    return consecutive or (numbers[0] >= 10_000 and counts.total() >= 1.2 * len(counts))


def _are_serial(counts: Counter[str]) -> bool:
    """T1 to T4 are stages. Codes that are padded, as P01 is, or more numerous, count something."""
    if not all(map(_SERIAL.fullmatch, counts)):
        return False
    stems = {word.rstrip("0123456789") for word in counts}
    padded = any(re.search(r"\D0\d", word) for word in counts)
    return len(counts) >= (3 if padded else 8) * len(stems)


def _follows_the_class(cells: Sequence[str], labels: Sequence[str] | None) -> bool:
    """A class's other name, or its attribute: the rows of a class share one value."""
    return labels is not None and len(set(zip(cells, labels, strict=True))) < 1.5 * len(set(labels))
