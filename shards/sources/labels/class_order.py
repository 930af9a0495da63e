"""Puts ordered classes in their order: by the numbers in their names, or as the user lists them."""

import csv
import re
import shlex
from collections.abc import Sequence

from conceptry.shards.format.source import TRUTHS
from conceptry.shards.sources.labels.classes import class_key
from conceptry.utils.errors import UserError

# The hyphen in `grade-1` is no minus sign.
_NUMBERED = re.compile(r"(?P<before>.*?)(?P<number>(?:(?<!\w)-)?\d*[.,]?\d+)(?P<after>.*)")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # 1,000 may be more than 500, or less
# Any other word after a number could be a unit, in some language: 2 weeks are less than 1 month.
_GRADE_WORDS = re.compile(
    r"[\W_]*(no|none|absent|normal|healthy|doubtful|minimal|slight|mild|moderate|marked|severe|very"
    r"|proliferative|low|medium|intermediate|high)(?![^\W_]).*"
)


def in_evident_order(classes: Sequence[str]) -> list[str]:
    """For names such as `-1` and `0.5`, `grade 2` and `grade 10`, or `0_none` and `1_mild`."""
    parts = [found for name in classes if (found := _NUMBERED.fullmatch(name.casefold().replace("−", "-")))]
    numbers = [float(part["number"].replace(",", ".")) for part in parts]
    if len(set(numbers)) == len(classes) and len({part["before"] for part in parts}) <= 1:
        units = {re.sub(r"[\d\s_.,+\u2013-]", "", part["after"]) for part in parts}
        graded = all(_GRADE_WORDS.fullmatch(part["after"]) for part in parts)
        counted = sorted(numbers) in ([*range(len(numbers))], [*range(1, len(numbers) + 1)])
        ordered = sorted(zip(numbers, classes, parts, strict=True))
        as_thousands = [
            number * (1000 if _THOUSANDS.fullmatch(part["number"]) else 1) for number, _, part in ordered
        ]
        if (len(units) <= 1 or (counted and graded)) and as_thousands == sorted(as_thousands):
            return [name for _, name, _ in ordered]
    listed = shlex.quote(",".join(f'"{name}"' if "," in name else name for name in classes[:30]))
    raise UserError(
        "The classes are to be ordered, but their names do not show which is the lowest. Put them in order, "
        f"from the lowest to the highest, in --class-order {listed}."
    )


def in_given_order(classes: Sequence[str], order: str) -> list[str]:
    """`order` may name further classes, so that one command serves a data set and its external test."""
    given = [name.strip() for name in next(csv.reader([order], skipinitialspace=True), [])]
    keys = [_key(name) for name in given]
    place_of = {}
    for name in classes:
        places = [at for at, other in enumerate(given) if other == name]
        places = places or [at for at, key in enumerate(keys) if key == _key(name)]
        if len(places) != 1:
            raise UserError(
                f"--class-order names the class '{name}' {len(places)} times. List each of these once, from "
                f"the lowest to the highest, with commas between them: {', '.join(classes[:30])}."
            )
        place_of[name] = places[0]
    return sorted(classes, key=place_of.__getitem__)


def _key(name: str) -> str:
    return TRUTHS.get(class_key(name), class_key(name))
