"""What the readers of radiographs share: splits by patient, and one spelling of sex, age and view."""

import re
from collections.abc import Mapping
from dataclasses import replace

from conceptry.shards.format.source import Source
from conceptry.utils.splits import draw_splits, drawn_splits

_SEXES = {"f": "female", "female": "female", "m": "male", "male": "male"}
_UNITS_IN_A_YEAR = {"": 1, "y": 1, "m": 12, "w": 52, "d": 365}
_OLDEST = 120  # NIH's first table has ages up to 414


def split_by_patient(source: Source, shares: Mapping[str, float], seed: int) -> Source:
    """Draws the `shares` of val and test out of training. A sample's column `group` is its patient."""
    samples = sorted(source.samples, key=lambda sample: sample.name)
    splits = draw_splits(
        [sample.label or 0 for sample in samples],
        [sample.split for sample in samples],
        **shares,
        seed=seed,
        groups=[(sample.columns or {})["group"] for sample in samples],
    )
    fractions = {f"{name}_fraction": share for name, share in shares.items()}
    return replace(
        source,
        samples=[replace(sample, split=split) for sample, split in zip(samples, splits, strict=True)],
        protocol=source.protocol | fractions | {"split_by": "patient", "seed": seed},
        drawn_splits=drawn_splits(**shares),
    )


def chest_columns(patient: str, sex: str, age: str, view: str) -> dict[str, str]:
    """What is kept with a chest radiograph. Whatever is not known is empty."""
    return {"group": patient, "sex": _SEXES.get(sex.lower(), ""), "age": _years(age), "view": view.lower()}


def _years(age: str) -> str:
    """From a number, or from DICOM's form, such as 058Y or 013M."""
    if not (found := re.fullmatch(r"(\d{1,4})(?:[.,]\d*)?([ymwd]?)", age.lower())):
        return ""
    years = int(found[1]) // _UNITS_IN_A_YEAR[found[2]]
    return str(years) if years <= _OLDEST else ""
