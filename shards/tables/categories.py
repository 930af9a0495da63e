"""Tells a column of a few repeated words, which is one categorical concept, from slips and identifiers."""

import math
import re
from collections import Counter
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.tables.numbers import MISSING, readings
from conceptry.shards.tables.table import name_key, plain_word

MOST_VALUES, MOST_GUESSED_VALUES = 1000, 30
UNKNOWN = MISSING | {"", "unknown", "missing"}
_DASHES = {"-", "--", "–", "—"}
_YES_AND_NO = ({"y", "n"}, {"t", "f"}, {"x"})


def word_counts(cells: list[str], names: Collection[str] = ()) -> Counter[str]:
    """Without the cells that mean unknown, but for the `names`. A dash does, unless beside plus signs."""
    spelt, counts = Counter(cells), Counter[str]()
    unknown = UNKNOWN if "+" in spelt else UNKNOWN | _DASHES
    for cell, count in spelt.items():
        if cell in names or cell.casefold() not in unknown:
            counts[cell.casefold()] += count
    return counts


def is_categorical(counts: Counter[str]) -> bool:
    spelt: Counter[str] = Counter()
    for word, count in counts.items():
        spelt[_key(word)] += count
    if not 2 <= len(spelt) <= MOST_GUESSED_VALUES:
        return False
    if all(len(word) == 1 and word.isalpha() for word in counts):  # F and M, or N and T
        return not any(counts.keys() <= pair for pair in _YES_AND_NO)
    meanings = {word: next(iter(readings(word).values()), None) for word in counts}
    others = [count for word, count in spelt.items() if not readings(word)]
    has_number = any(meaning is not None and re.search(r"\d", word) for word, meaning in meanings.items())
    numbered = all(re.search(r"\d\d\d", word) for word in counts)
    joined = any(len(parts := re.split(r" *[;|,] *", word)) > 1 and parts[0] in counts for word in counts)
    if has_number or numbered or joined or max(others, default=0) < 2 or 2 * len(spelt) > counts.total():
        return False
    # Among yes and no, a rare third word is a slip.
    return not {0.0, 1.0} <= set(meanings.values()) or sum(others) >= counts.total() / 10


def one_hot(cells: list[str], counts: Counter[str]) -> tuple[list[str], NDArray[np.float32]]:
    """The values, sorted, and a column for each. Spellings that differ by a space or a hyphen are one."""
    keys = {word: _key(word) for word in counts}
    names: dict[str, str] = {}
    for word in sorted(counts, key=plain_word):
        names.setdefault(keys[word], keys[word] if readings(word) else plain_word(word))
    values = sorted(names.values())
    places = {word: values.index(names[key]) for word, key in keys.items()}
    codes = np.array([places.get(cell.casefold(), -1) for cell in cells])[:, None]
    return values, np.where(codes < 0, math.nan, codes == np.arange(len(values))).astype(np.float32)


def _key(word: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", word) if readings(word) else name_key(word)
