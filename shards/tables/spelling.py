"""Asks where a word has two readings: by its letter case, or as a name that also means 'missing'."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from conceptry.shards.tables.numbers import MISSING, readings
from conceptry.shards.tables.options import TableOptions
from conceptry.utils.errors import UserError


def missing_words(
    cells: Iterable[str], options: TableOptions, where: str, markers: Collection[str] = MISSING
) -> set[str]:
    """The cells of a column of names that mean 'missing'."""
    words = set(cells) - {""}
    marked = {word for word in words if word.casefold() in markers}
    names = words - marked - {"None"}
    for word in sorted(words - names - {*options.missing, *options.not_missing}):
        if _could_be_either(word, names):
            raise UserError(
                f"{where} has '{word}', which could be a name, or mean that the value is missing. "
                f"Pass --not-missing {shlex.quote(word)} or --missing {shlex.quote(word)}."
            )
    return (marked | words.intersection(options.missing)) - set(options.not_missing)


def _could_be_either(word: str, names: set[str]) -> bool:
    if word == "None":  # a grade beside Mild and Severe, but Python's beside cat and dog, or 0 and 1
        return bool(names) and not any(name[0].isupper() and not readings(name) for name in names)
    if word in ("Na", "Nan", "Null") or word.casefold() == "missing":  # no program writes these for a gap
        return True
    if word not in ("NA", "na"):
        return False
    # North America beside EU and AS, or a syllable beside ka and ma.
    pairs = [name for name in names if re.fullmatch("[A-Z]{2}" if word == "NA" else "[a-z]{2}", name)]
    return 2 * sum(not readings(name) for name in pairs) >= max(1, len(names))


def case_variants(words: Iterable[str]) -> list[list[str]]:
    """The sets of spellings that differ only in letter case. Yes and YES are not among them."""
    spellings = defaultdict(set)
    for word in words:
        spellings[word.lower()].add(word)
    variants = (sorted(found) for found in spellings.values() if len(found) > 1)
    return sorted(
        found for found in variants if len(found[0]) == 1 or not readings(found[0]) or "Na" in found
    )


def is_ordinary_word(spellings: Sequence[str]) -> bool:
    """Such as round, Round and ROUND; and not a code in which case has a meaning, such as AaBb or Shh."""
    word = spellings[0].lower()
    capitalised = all(
        part in (part.lower(), part.upper(), part.capitalize())
        for spelt in spellings
        for part in re.findall(r"[^\W\d_]+", spelt)
    )
    genotype = re.fullmatch(r"(?:(\w)\1\W?)+", word)
    return (
        capitalised
        and len(word) > 2
        and not genotype
        and not re.fullmatch(r"[^aeiouy\x80-\U0010ffff]*", word)
    )
