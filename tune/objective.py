"""What a search looks for, and how it chooses. Only validation scores come in here."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from conceptry.trainer.metrics.statistics import pareto_front
from conceptry.trainer.metrics.table import METRICS, Figures
from conceptry.utils.errors import UserError, suggestion

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}

Key = TypeVar("Key")


@dataclass(frozen=True)
class Goal:
    """A validation metric to maximise or minimise, as in `max task_accuracy`."""

    metric: str
    mode: str  # "max" or "min"

    @classmethod
    def parse(cls, text: str) -> "Goal":
        if not (match := re.fullmatch(r"\s*(max|min)\s+(\S+)\s*", text)):
            raise UserError(f"search.objective: '{text}' is not of the form `max METRIC` or `min METRIC`.")
        return cls(_metric(match[2], "search.objective"), match[1])


@dataclass(frozen=True)
class Constraint:
    """A bound that a setting must keep, as in `random_concepts < 0.1`."""

    metric: str
    comparison: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        if not (match := re.fullmatch(r"\s*([\w./]+)\s*([<>]=?)\s*(-?\d*\.?\d+(?:[eE]-?\d+)?)\s*", text)):
            raise UserError(f"search.constraints: '{text}' is not of the form `random_concepts < 0.1`.")
        return cls(_metric(match[1], "search.constraints"), match[2], float(match[3]))

    def excess(self, value: float) -> float:
        """0 if the constraint holds, and otherwise above 0."""
        return 0.0 if _COMPARISONS[self.comparison](value, self.bound) else max(abs(value - self.bound), 1e-9)


def _metric(name: str, key: str) -> str:
    if name.startswith("test"):
        raise UserError(
            f"{key}: '{name}' would choose by test data. Name a validation metric, with no prefix."
        )
    if (metric := name.removeprefix("val_")) not in METRICS:
        raise UserError(f"{key}: there is no metric '{name}'. {suggestion(metric, METRICS)}")
    return metric


@dataclass(frozen=True)
class Objective:
    """A search's goals, in order of priority, and its constraints."""

    goals: tuple[Goal, ...]
    constraints: tuple[Constraint, ...] = ()

    @classmethod
    def parse(cls, goals: Sequence[str], constraints: Sequence[str] = ()) -> "Objective":
        return cls(tuple(map(Goal.parse, goals)), tuple(map(Constraint.parse, constraints)))

    def __str__(self) -> str:
        goals = " and ".join(f"{goal.mode} {goal.metric}" for goal in self.goals)
        limits = " and ".join(
            f"{limit.metric} {limit.comparison} {limit.bound:g}" for limit in self.constraints
        )
        return f"{goals} with {limits}" if limits else goals

    @property
    def metrics(self) -> list[str]:
        names = [goal.metric for goal in self.goals] + [constraint.metric for constraint in self.constraints]
        return list(dict.fromkeys(names))

    def judge(self, figures: Figures) -> tuple[tuple[float, ...], float] | None:
        """Each goal's gain (higher is better) and the constraints' excess; None if a metric is undefined."""
        known = {name: value for name, value in figures.items() if value is not None}
        if not known.keys() >= set(self.metrics):
            return None
        gains = tuple(known[goal.metric] * (1 if goal.mode == "max" else -1) for goal in self.goals)
        return gains, sum(constraint.excess(known[constraint.metric]) for constraint in self.constraints)

    def ranking(self, candidates: Mapping[Key, Figures]) -> list[Key]:
        """Best first: those within the constraints by their goals in turn, and then the nearest misses."""
        verdicts = {key: verdict for key, figures in candidates.items() if (verdict := self.judge(figures))}
        return sorted(verdicts, key=lambda key: (verdicts[key][1], [-gain for gain in verdicts[key][0]]))

    def front(self, candidates: Mapping[Key, Figures]) -> list[Key]:
        """Those within the constraints that no other beats on one goal without losing on another."""
        verdicts = {key: self.judge(candidates[key]) for key in self.ranking(candidates)}
        return pareto_front(
            {key: verdict[0] for key, verdict in verdicts.items() if verdict and not verdict[1]}
        )
