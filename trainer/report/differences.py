"""Paired differences between settings: on the same samples, and in runs of the same fold and seed."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import stats

from conceptry.trainer.evaluation.audit import PAIRED
from conceptry.trainer.metrics.intervals import by_group
from conceptry.trainer.metrics.statistics import Array, unpacked
from conceptry.trainer.metrics.table import METRICS
from conceptry.trainer.report.settings import Setting, Study, grouped
from conceptry.trainer.report.sources import Run
from conceptry.trainer.report.tables import Cell, Number, Table, count


class Difference(NamedTuple):
    """One model's accuracy less another's, with its 95% interval."""

    mean: float
    low: float
    high: float


def paired_difference(folds: list[Array], groups: Sequence[Array | None] | None = None) -> Difference:
    """Each array is (runs, samples): one model's right answers less the other's, on one set of samples.
    `groups` numbers each set's samples by person, since one person's images are not independent.

    The 95% interval adds the variance from drawing other samples to that from training other runs, with
    Satterthwaite's degrees of freedom.
    """
    runs = np.concatenate([fold.mean(1) for fold in folds])
    parts = []
    for fold, group in zip(folds, groups or [None] * len(folds), strict=True):
        errors = by_group(fold.mean(0) - fold.mean(), group) / fold.shape[1] * len(fold) / len(runs)
        if len(errors) > 1:
            parts.append((errors.var(ddof=1) * len(errors), len(errors) - 1))
    if len(runs) > 1:
        parts.append((runs.var(ddof=1) / len(runs), len(runs) - 1))
    mean, margin = float(runs.mean()), 0.0
    if variance := sum(part for part, _ in parts):
        freedom = variance**2 / sum(part**2 / count for part, count in parts)
        margin = float(stats.t.ppf(0.975, freedom) * variance**0.5)
    return Difference(mean, max(mean - margin, -1), min(mean + margin, 1))


def differences_table(study: Study) -> Table | None:
    rows: list[dict[str, Cell]] = []
    for setting, other in combinations(study.featured, 2):
        if not (pairs := _pairs(setting, other)):
            continue
        rows.append({"Model": setting.label, "Less": other.label, "Pairs": count(len(pairs))})
        # All folds share the test split, and each has its own validation split.
        folds = grouped(
            pairs, lambda pair: (pair[0].split == "val" and pair[0].replicate[0], _samples(pair[0]))
        )
        groups = [audit.group_numbers() if (audit := fold[0][0].audit) else None for fold in folds]
        for name in PAIRED:
            mean, low, high = paired_difference([_gains(fold, name) for fold in folds], groups)
            rows[-1][METRICS[name].title] = Number(mean, style="+.3f", interval=(low, high))
    return Table.of("differences", rows, keys=2) if rows else None


def _pairs(first: Setting, second: Setting) -> list[tuple[Run, Run]]:
    first_runs, second_runs = (
        {(run.replicate, _samples(run)): run for run in setting.runs if run.value("right_answers")}
        for setting in (first, second)
    )
    return [(run, second_runs[key]) for key, run in first_runs.items() if key in second_runs]


def _samples(run: Run) -> tuple[int, str | None]:
    """Two runs' answers are in the same order if this is the same."""
    return run.scores.samples, run.value("group_starts")


def _gains(pairs: list[tuple[Run, Run]], condition: str) -> Array:
    """(pairs, samples): 1 where only the first run is right, and -1 where only the second is."""
    return np.array([_right(first, condition) - _right(second, condition) for first, second in pairs])


def _right(run: Run, condition: str) -> Array:
    return unpacked(run.value(f"right_answers.{condition}"), run.scores.samples).astype(float)
