"""Concepts that a user sets by name: for all images, and for each image in a file of corrections."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from conceptry.shards.format.attributes import Attribute, value_groups
from conceptry.shards.format.source import Concept
from conceptry.shards.tables.corrections import read_corrections
from conceptry.shards.tables.numbers import readings
from conceptry.shards.tables.table import name_key
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Intervention
from conceptry.trainer.parts.ranges import bounds
from conceptry.trainer.parts.task import Task
from conceptry.utils.errors import UserError, suggestion

log = logging.getLogger(__name__)
Settings = Mapping[str, float | str]
Cells = dict[int, float]  # values in the data's units, by their concepts' columns


class Interventions:
    """`settings` hold for every image. `corrections` is a file whose rows name some of the `images`, and
    an image's own correction of a concept takes the place of a setting."""

    def __init__(
        self,
        network: Network,
        settings: Settings,
        corrections: str | Path | None = None,
        images: Iterable[str] = (),
    ) -> None:
        self.task, self.device = network.config.task, network.device
        self.shared = _cells_of(settings, self.task) if settings else {}
        self.by_image = {} if corrections is None else self._corrected(Path(corrections), images)

    def of(self, images: Sequence[str]) -> Intervention | None:
        """A row for each name, or None if nothing is set in any of them."""
        rows = [self.by_image.get(image, self.shared) for image in images]
        if not any(rows):
            return None
        values = torch.full((len(rows), len(self.task.concepts)), math.nan)
        for row, cells in zip(values, rows, strict=True):
            row[list(cells)] = torch.tensor(list(cells.values()), dtype=row.dtype)
        return Intervention(values.isfinite().to(self.device), values.nan_to_num().to(self.device))

    def _corrected(self, file: Path, images: Iterable[str]) -> dict[str, Cells]:
        """A corrected class is no input of a model, and a cell set to `unknown` is left to the model."""
        names, concepts = list(dict.fromkeys(images)), self.task.concepts
        matched, unmatched = read_corrections(file, concepts, self.task.classes).of(names)
        if unmatched and not matched:
            raise UserError(
                f"{file} corrects none of these images: it names {next(iter(unmatched))}"
                + (f", and the first image is {names[0]}." if names else ".")
                + " Give the images that were reviewed, under the same file names."
            )
        if unmatched:
            log.warning(
                "%s also corrects %d image(s) that were not given, such as %s.",
                file,
                len(unmatched),
                next(iter(unmatched)),
            )
        found = {}
        for position, corrected in matched.items():
            try:
                cells = {
                    column: _number(concepts[column], value)
                    for column, value in corrected.values.items()
                    if not math.isnan(value)
                }
                _check_sums(cells, self.task)
            except UserError as error:
                raise UserError(f"{corrected.origin}: {error}") from None
            groups = {concepts[column].group for column in cells}.intersection(self.task.categorical)
            kept = {at: value for at, value in self.shared.items() if concepts[at].group not in groups}
            found[names[position]] = kept | cells
        return found


def _cells_of(settings: Settings, task: Task) -> Cells:
    columns = {concept.name: column for column, concept in enumerate(task.concepts)}
    groups = value_groups(task.concepts)
    known = dict.fromkeys([*columns, *groups])
    chosen: Cells = {}
    for given, value in settings.items():
        alike = (other for other in known if name_key(other) == name_key(given))
        name = given if given in known else next(alike, None)
        if name is None:
            hint = suggestion(
                given, dict.fromkeys([*(concept.name for concept in task.attributes), *columns])
            )
            raise UserError(f"The model has no concept '{given}'. {hint}")
        if name in columns:
            new = {columns[name]: _number(task.concepts[columns[name]], value)}
        else:
            new = _one_hot(groups[name], value)
        if any(chosen.get(column, number) != number for column, number in new.items()):
            raise UserError(f"'{given}' contradicts another setting of the same concept.")
        chosen |= new
    _check_sums(chosen, task)
    return chosen


def _check_sums(cells: Cells, task: Task) -> None:
    for concept in task.attributes if task.categorical else ():
        shares, name = [cells[column] for column in concept.columns if column in cells], concept.name
        whole = len(shares) == len(concept.columns)
        if concept.values and (sum(shares) > 1.001 or (whole and sum(shares) < 0.999)):
            raise UserError(f"The values of '{name}' must sum to 1, not {sum(shares):g}. Give {name}=VALUE.")


def _number(concept: Concept, value: float | str) -> float:
    """Text may also be yes or no."""
    number = readings(value.strip()).get("point", math.nan) if isinstance(value, str) else float(value)
    lowest, highest = bounds(concept)
    # In float32, as a prediction's own values are, so that those can be given back.
    stored, floor, ceiling = torch.tensor([number, lowest, highest], dtype=torch.float32).tolist()
    if math.isfinite(stored) and floor <= stored <= ceiling:
        return number
    if concept.kind == "binary":
        raise UserError(f"'{concept.name}' is binary: give 0, 1 or a probability, not {value}.")
    if concept.levels:
        raise UserError(
            f"'{concept.name}' is graded: give a grade from {lowest:g} to {highest:g}, not {value}."
        )
    raise UserError(f"'{concept.name}' needs a finite number, not {value}.")


def _one_hot(concept: Attribute, value: float | str) -> Cells:
    word = value if isinstance(value, str) else f"{value:g}"
    matches = [option for option in concept.values if option == word]
    if not matches:
        matches = [option for option in concept.values if name_key(option) == name_key(word)]
    if len(matches) != 1:
        raise UserError(f"'{concept.name}' has no value '{word}'. It has: {', '.join(concept.values[:50])}.")
    return {
        column: float(option == matches[0])
        for column, option in zip(concept.columns, concept.values, strict=True)
    }
