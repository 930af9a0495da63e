"""ROC curves of two-class models: on each data set, and by subgroup."""

import numpy as np

from conceptry.trainer.evaluation.results import Audit, Subgroup
from conceptry.trainer.report import drawing
from conceptry.trainer.report.contents import other_data_name
from conceptry.trainer.report.drawing import COLOURS, GREY, Picture
from conceptry.trainer.report.settings import Study
from conceptry.trainer.report.subgroups import subgroup_rows

# By a panel's title and then by a legend's label, the scores of each run.
Panels = dict[str, dict[str, list[Audit | Subgroup]]]


def roc_curves(study: Study) -> Picture | None:
    panels: Panels = {}
    for setting in study.featured:
        for run in setting.runs:
            scored = [(f"{'Test' if run.split == 'test' else 'Validation'} split", run.audit)]
            scored += [(f"{other_data_name(audit.data)}, {audit.split}", audit) for audit in run.other_data]
            for title, audit in scored:
                if audit and audit.roc:
                    panels.setdefault(title, {}).setdefault(setting.label, []).append(audit)
    return _drawn("roc", panels) if panels else None


def subgroup_curves(study: Study) -> dict[str, Picture]:
    """By column. A group has a curve if it may be passed on and is large enough to be ranked."""
    columns: dict[str, Panels] = {}
    for setting in study.featured:
        for row in subgroup_rows(setting):
            if row.ranked and not row.private and all(run.roc for run in row.runs):
                columns.setdefault(row.column, {}).setdefault(setting.label, {})[row.value] = [*row.runs]
    return {
        column: _drawn(f"roc-by-{number}", panels)
        for number, (column, panels) in enumerate(columns.items(), start=1)
        if len(_labels(panels)) <= len(COLOURS)
    }


def _labels(panels: Panels) -> list[str]:
    return list(dict.fromkeys(label for curves in panels.values() for label in curves))


def _drawn(name: str, panels: Panels) -> Picture:
    figure, plots = drawing.panels(len(panels), 3, (3.6, 3.6))
    labels = _labels(panels)
    for plot, (title, curves) in zip(plots, panels.items(), strict=True):
        for label, runs in curves.items():
            look = drawing.mark(labels.index(label))
            for run in runs:
                plot.plot(*np.transpose(run.roc or []), color=look["color"], linewidth=1.4 / len(runs) ** 0.5)
                point = 1 - (run["specificity"] or 0), run["sensitivity"] or 0
                plot.plot(*point, label=drawing.short(label), markersize=7, mec="white", zorder=3, **look)
        plot.plot([0, 1], [0, 1], ":", color=GREY, label="guessing")
        plot.set(title=drawing.short(title, 36), xlabel="1 - specificity", ylabel="Sensitivity")
        plot.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return drawing.finished(name, figure, plots)
