"""A search's trials and how each stands. Their folders are the truth, so a kill can lose nothing."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conceptry.trainer.metrics.table import METRICS, Figures
from conceptry.trainer.runs.folder import RunFolder
from conceptry.tune.channel import Status
from conceptry.tune.space import Setting
from conceptry.utils.files import read_json, write_json

FORMAT_VERSION = 1


def figures(scores: Mapping[str, Any] | None) -> Figures:
    return {name: scores.get(name) for name in METRICS} if scores else {}


@dataclass(eq=False)
class Trial:
    """`metrics.json` marks a completed one. `trial.json` holds any other ending, and what ASHA has seen."""

    run: RunFolder
    seed: int
    status: Status = Status.PENDING
    reason: str = ""
    epoch: int = 0
    val: Figures = field(default_factory=dict)  # of the kept weights if completed, else the latest
    test: Figures = field(default_factory=dict)
    curve: list[tuple[int, float]] = field(default_factory=list)  # (epoch, ASHA's score)

    @property
    def name(self) -> str:
        return self.run.path.name

    @property
    def ended(self) -> bool:
        return self.status not in (Status.PENDING, Status.RUNNING)

    def load(self) -> None:
        if (path := self.run.path / "trial.json").exists():
            record = read_json(path, FORMAT_VERSION)
            self.epoch, self.val, self.curve = record["epoch"], record["val"], record["curve"]
            if record["status"] in (Status.STOPPED, Status.DIVERGED):
                self.status, self.reason = Status(record["status"]), record["reason"]
        if self.run.finished:
            self.complete(self.run.metrics())

    def complete(self, metrics: Mapping[str, Any]) -> None:
        self.status, self.reason = Status.COMPLETED, ""
        self.val, self.test = figures(metrics["val"]), figures(metrics["test"])

    def save(self) -> None:
        record = {name: getattr(self, name) for name in ("status", "reason", "epoch", "val", "curve")}
        write_json(self.run.path / "trial.json", {"format_version": FORMAT_VERSION, **record})


@dataclass(eq=False)
class Group:
    """A setting's trials, one for each seed."""

    name: str
    setting: Setting
    values: dict[str, Any]  # of the searched keys that its model has, as the schema read them
    seeds: list[Trial]
    retrained: list[Trial] = field(default_factory=list)  # of a winner; they take no part in choosing

    @property
    def trials(self) -> list[Trial]:
        """ASHA judges a setting by its first seed, and the others of a stopped one never run."""
        return self.seeds[:1] if self.seeds[0].status is Status.STOPPED else self.seeds + self.retrained

    @property
    def completed(self) -> bool:
        return all(trial.status is Status.COMPLETED for trial in self.seeds)

    def with_retrained(self) -> "Group":
        done = [trial for trial in self.trials if trial.status is Status.COMPLETED]
        return Group(self.name, self.setting, self.values, done)

    def mean(self, split: str) -> Figures:
        return {name: statistics.fmean(values) for name, values in self._series(split).items()}

    def deviation(self, split: str) -> Figures:
        series = self._series(split) if len(self.seeds) > 1 else {}
        return {name: statistics.stdev(values) for name, values in series.items()}

    def _series(self, split: str) -> dict[str, list[float]]:
        series = {name: [getattr(trial, split).get(name) for trial in self.seeds] for name in METRICS}
        return {name: values for name, values in series.items() if None not in values}


def candidates(groups: Sequence[Group]) -> dict[Group, Figures]:
    """A setting competes once all its seeds have completed: the mean of the survivors would flatter it."""
    return {group: group.mean("val") for group in groups if group.completed}
