"""Two validation scores of each setting against each other, and their Pareto front."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from sklearn.isotonic import isotonic_regression

from conceptry.trainer.metrics.statistics import pareto_front
from conceptry.trainer.metrics.table import METRICS
from conceptry.trainer.report import drawing
from conceptry.trainer.report.drawing import GREY, Picture
from conceptry.trainer.report.searches import Goal
from conceptry.trainer.report.settings import Study, grouped
from conceptry.trainer.report.tables import Number

RELIANCE, ACCURACY = Goal(metric="random_concepts", mode="min"), Goal(metric="task_accuracy", mode="max")
RING = 12  # points across


class Point(NamedTuple):
    """A setting's two scores."""

    label: str
    series: str  # what shares its colour
    x: Number
    y: Number
    eligible: bool = True  # for the front, which a setting that misses a search's constraint is not


@dataclass(frozen=True)
class TradeOff:
    """At least two points."""

    name: str  # of its figure's file
    axes: tuple[Goal, Goal]
    points: list[Point]

    @classmethod
    def of(cls, study: Study) -> "TradeOff | None":
        points = [
            Point(setting.label, name, x, y)
            for name, series in study.series
            for setting in series
            if (x := setting.validation(RELIANCE.metric)) and (y := setting.validation(ACCURACY.metric))
        ]
        return cls("pareto", (RELIANCE, ACCURACY), points) if len(points) > 1 else None

    @property
    def front(self) -> list[Point]:
        """The points that no other beats on one axis without losing on the other, from left to right."""
        across, up = (axis.sign for axis in self.axes)
        gains = {
            point: (across * point.x.value, up * point.y.value) for point in self.points if point.eligible
        }
        return sorted(pareto_front(gains), key=lambda point: point.x.value)

    @cached_property
    def picture(self) -> Picture:
        figure, (panel,) = drawing.panels(1, 1, (4.6, 3.6))
        self.draw(panel)
        return drawing.finished(self.name, figure, [panel])

    def draw(self, panel: Axes) -> None:
        for index, series in enumerate(grouped(self.points, lambda point: point.series)):
            rows = [(x.value, y.value, y.deviation or 0, x.deviation or 0) for _, _, x, y, _ in series]
            look: dict[str, Any] = {"linestyle": "none", "markersize": 5.5, **drawing.mark(index)}
            panel.errorbar(*np.transpose(rows), label=drawing.short(series[0].series), elinewidth=0.8, **look)
        x_label, y_label = (
            f"{METRICS[axis.metric].title} ({'higher' if axis.mode == 'max' else 'lower'} is better)"
            for axis in self.axes
        )
        panel.set(xlabel=x_label, ylabel=y_label)
        panel.margins(0.08)
        if places := [(point.x.value, point.y.value) for point in self.front]:
            steps = "steps-post" if self.axes[0].mode == "min" else "steps-pre"
            look = {"color": GREY, "linewidth": 1, "marker": "o", "markersize": RING, "fillstyle": "none"}
            panel.plot(*np.transpose(places), drawstyle=steps, label="Pareto front", **look)
            _number(panel, places, above=self.axes[1].mode == "max")


def _number(panel: Axes, places: Sequence[tuple[float, float]], *, above: bool) -> None:
    """The numbers stand in a row at the better edge, where no point can be, each with a line to its own."""
    (left, right), (bottom, top) = panel.get_xlim(), panel.get_ylim()
    margin = 0.12 * (top - bottom)
    panel.set_ylim((bottom, top + margin) if above else (bottom - margin, top))
    spacing = np.arange(len(places)) * min(0.045, 0.94 / len(places))
    wanted = np.array([(x - left) / (right - left) for x, _ in places])
    spread = isotonic_regression(wanted - spacing, y_min=0.03, y_max=0.97 - spacing[-1]) + spacing
    for number, (place, across) in enumerate(zip(places, spread, strict=True), start=1):
        panel.annotate(
            str(number),
            place,
            (across, 0.97 if above else 0.03),
            textcoords="axes fraction",
            ha="center",
            va="center",
            fontsize=8,
            arrowprops={"arrowstyle": "-", "linewidth": 0.7, "linestyle": ":", "shrinkB": RING / 2},
        )
