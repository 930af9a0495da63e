"""Reads a search's folder: what it looked for, and how each of its trials did on validation data."""

import csv
import json
import operator
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from conceptry.trainer.config.stored import SEARCH_VERSION
from conceptry.trainer.evaluation.results import Scores, Verdict
from conceptry.trainer.metrics.table import METRICS, Figures
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.errors import UserError
from conceptry.utils.files import read_json

SEARCH_FILE = "search.json"
COMPLETED = "completed"


class Goal(BaseModel):
    """A metric, and the direction in which it is better."""

    metric: str
    mode: Literal["max", "min"]

    @property
    def sign(self) -> int:
        return 1 if self.mode == "max" else -1


class Constraint(BaseModel):
    """A bound that the chosen setting had to keep."""

    metric: str
    comparison: Literal["<", "<=", ">", ">="]
    bound: float

    def holds(self, value: float) -> bool:
        compare = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
        return bool(compare[self.comparison](value, self.bound))


class SearchRecord(BaseModel):
    """What a report reads of search.json. `best`, `pareto` and `winners` hold trials' names."""

    keys: list[str]  # of the config, that tell its settings apart
    objectives: list[Goal]
    constraints: list[Constraint]
    best: list[str]
    pareto: list[str]
    winners: list[str] = []  # under `search.retrain`, the trials of each variant's best setting
    definition: dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """A row of results.csv."""

    folder: Path
    status: str
    reason: str  # which may name paths and samples
    seed: int
    setting: str
    variant: str
    values: dict[str, Any]  # of the searched keys that act in it
    validation: Figures

    @property
    def name(self) -> str:
        return self.folder.name

    def verdict(self) -> Verdict | None:
        """On validation data. A trial that has not finished, or cannot be read, has none."""
        with suppress(UserError):
            return Scores.model_validate(RunFolder(self.folder).metrics()["val"]).verdict
        return None


@dataclass(frozen=True)
class Search:
    """A search that the report covers."""

    path: Path
    record: SearchRecord
    trials: list[Trial]

    @classmethod
    def read(cls, path: Path) -> "Search":
        try:
            record = SearchRecord.model_validate(read_json(path / SEARCH_FILE, SEARCH_VERSION))
            with (path / "results.csv").open(encoding="utf-8-sig", newline="") as file:
                return cls(
                    path, record, [_trial(path, record, row) for row in csv.DictReader(file, restval="")]
                )
        except (ValueError, OSError, KeyError, csv.Error) as error:
            raise UserError(
                f"The search in {path} lacks a whole {SEARCH_FILE} or results.csv ({type(error).__name__}). "
                f"Its command writes them again; or report on {path / 'trials'}."
            ) from error

    def competed(self, trial: Trial) -> bool:
        """A winner's further seeds took no part in the choice."""
        return trial.seed in self.record.definition["search.seeds"]

    def holds(self, folder: Path) -> bool:
        return folder.resolve().is_relative_to(self.path.resolve())


def _trial(path: Path, record: SearchRecord, row: Mapping[str, str]) -> Trial:
    return Trial(
        folder=path / "trials" / row["trial"],
        status=row["status"],
        reason=row["reason"],
        seed=int(row["seed"]),
        setting=row["setting"],
        variant=row.get("variant", ""),
        values={key: _value(row[key]) for key in record.keys if row.get(key)},
        validation={name: float(cell) for name in METRICS if (cell := row.get(f"val_{name}"))},
    )


def _value(cell: str) -> Any:
    """A text is written as it is, and any other value as JSON."""
    with suppress(ValueError):
        return json.loads(cell)
    return cell
