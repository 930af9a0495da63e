"""What the report says of a search: its trials, and the validation scores that chose among them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conceptry.trainer.metrics.table import METRICS
from conceptry.trainer.report.contents import verdict_badge
from conceptry.trainer.report.glossary import key_terms, metric_term
from conceptry.trainer.report.searches import COMPLETED, Goal, Search, Trial
from conceptry.trainer.report.settings import Study, grouped, over_runs, shown_value
from conceptry.trainer.report.tables import Badge, Cell, Number, Table, count
from conceptry.trainer.report.trade_off import ACCURACY, RELIANCE, Point, TradeOff


@dataclass(frozen=True)
class Candidate:
    """A setting of a search, with the trials whose mean it competed with."""

    search: Search
    trials: list[Trial]

    @property
    def completed(self) -> bool:
        return all(trial.status == COMPLETED for trial in self.trials)

    @property
    def within_constraints(self) -> bool:
        means = [(limit, self.mean(limit.metric)) for limit in self.search.record.constraints]
        return all(mean and limit.holds(mean.value) for limit, mean in means)

    def mean(self, metric: str) -> Number | None:
        return over_runs((trial.validation.get(metric) for trial in self.trials), METRICS[metric].format)

    def rank(self) -> list[float]:
        """The chosen one sorts first."""
        means = [(goal, self.mean(goal.metric)) for goal in self.search.record.objectives]
        faults = (self.trials[0].name not in self.search.record.best, not self.completed)
        losses = [-goal.sign * mean.value if mean else float("inf") for goal, mean in means]
        return [*faults, not self.within_constraints, *losses]

    def outcome(self) -> Badge | None:
        record, name = self.search.record, self.trials[0].name
        if name in record.best:
            return Badge("chosen", "best")
        if name in record.winners:
            return Badge("best of its variant", "pareto")
        if name in record.pareto and len(record.objectives) > 1:
            return Badge("Pareto front", "pareto")
        if not self.completed:
            return Badge("incomplete", "plain")
        return None if self.within_constraints else Badge("misses a constraint", "plain")


def search_section(search: Search, study: Study, prefix: str) -> dict[str, Any]:
    competing = grouped(filter(search.competed, search.trials), lambda trial: trial.setting)
    candidates = sorted((Candidate(search, trials) for trials in competing), key=Candidate.rank)
    terms = key_terms(study.runs, search.record.keys)
    terms |= {_heading(metric): metric_term(metric) for metric in _metrics(search)}
    has_means = any(len(candidate.trials) > 1 for candidate in candidates)
    return {
        "search": search,
        "aim": _aim(search),
        "candidates": candidates,
        "sounder": _sounder(search, candidates),
        "settings": _settings_table(f"{prefix}settings", candidates, terms) if has_means else None,
        "trials": _trials_table(f"{prefix}trials", search, candidates, terms),
        "trade_off": _trade_off(f"{prefix}pareto", search, candidates),
    }


def _aim(search: Search) -> str:
    goals = " and then ".join(
        f"the {'highest' if goal.mode == 'max' else 'lowest'} {METRICS[goal.metric].meaning}"
        for goal in search.record.objectives
    )
    limits = " and ".join(
        f"{METRICS[limit.metric].meaning} {limit.comparison} {limit.bound:g}"
        for limit in search.record.constraints
    )
    return f"{goals}, among the settings with {limits}" if limits else goals


def _sounder(search: Search, candidates: Sequence[Candidate]) -> list[str]:
    """The settings that use their concepts in every trial, if the chosen one is flagged in any."""
    if not search.record.best:
        return []
    if not any((verdict := trial.verdict()) and verdict.flagged for trial in candidates[0].trials):
        return []
    return [
        candidate.trials[0].setting
        for candidate in candidates[1:]
        if all((verdict := trial.verdict()) and verdict.kind == "uses" for trial in candidate.trials)
    ]


def _metrics(search: Search) -> list[str]:
    """Those that chose, and those of the trade-off's figure."""
    aims: Iterable[Any] = (*search.record.objectives, *search.record.constraints, *_axes(search))
    return list(dict.fromkeys(aim.metric for aim in aims))


def _axes(search: Search) -> tuple[Goal, Goal]:
    """The first objective is weighed against the second, or else against a constraint."""
    first, *others = search.record.objectives
    others += [
        Goal(metric=limit.metric, mode="min" if "<" in limit.comparison else "max")
        for limit in search.record.constraints
    ]
    return next(goal for goal in (*others, RELIANCE, ACCURACY) if goal.metric != first.metric), first


def _heading(metric: str) -> str:
    return f"{METRICS[metric].title}, validation"


def _value_cells(search: Search, trial: Trial) -> dict[str, Cell]:
    cells: dict[str, Cell] = {"Variant": trial.variant or None} | dict.fromkeys(search.record.keys)
    for key, value in trial.values.items():
        style = {int: ".0f", float: ".4g"}.get(type(value))
        cells[key] = Number(value, style=style) if style else shown_value(key, value)
    return cells


def _settings_table(name: str, candidates: Sequence[Candidate], terms: Mapping[str, str]) -> Table:
    rows: list[dict[str, Cell]] = [
        {"Setting": candidate.trials[0].setting, "Outcome": candidate.outcome()}
        | _value_cells(candidate.search, candidate.trials[0])
        | {"Seeds": count(len(candidate.trials))}
        | {_heading(metric): candidate.mean(metric) for metric in _metrics(candidate.search)}
        for candidate in candidates
    ]
    return Table.of(name, rows, terms=terms)


def _trials_table(
    name: str, search: Search, candidates: Sequence[Candidate], terms: Mapping[str, str]
) -> Table:
    rows: list[dict[str, Cell]] = []
    for candidate in candidates:
        for trial in (trial for trial in search.trials if trial.setting == candidate.trials[0].setting):
            outcome = candidate.outcome() if search.competed(trial) else Badge("retrained", "plain")
            alone = Candidate(search, [trial])
            rows.append(
                {"Trial": trial.name, "Outcome": outcome if alone.completed else Badge(trial.status, "plain")}
                | _value_cells(search, trial)
                | {_heading(metric): alone.mean(metric) for metric in _metrics(search)}
                | {"Verdict, validation": verdict_badge(trial.verdict())}
            )
    return Table.of(name, rows, terms=terms)


def _trade_off(name: str, search: Search, candidates: Sequence[Candidate]) -> TradeOff | None:
    axes, points = _axes(search), []
    for candidate in candidates:
        trial = candidate.trials[0]
        x, y = (candidate.mean(axis.metric) for axis in axes)
        if candidate.completed and x and y:
            values = {key: f"{key}={shown_value(key, value)}" for key, value in trial.values.items()}
            words = [text for key, text in values.items() if isinstance(trial.values[key], str)]
            label = ", ".join(filter(None, [trial.variant, *values.values()]))
            chosen = ", chosen" if trial.name in search.record.best else ""
            points.append(
                Point(
                    label=f"{label} (setting {trial.setting}{chosen})",
                    series=trial.variant or ", ".join(words) or "a setting",
                    x=x,
                    y=y,
                    eligible=candidate.within_constraints,
                )
            )
    return TradeOff(name, axes, points) if len(points) > 1 else None
