"""The report's figures: SVG for the page, and PDF for a paper."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from conceptry.trainer.evaluation.corrections import CURVES, POLICIES
from conceptry.trainer.metrics.table import CONDITIONS, METRICS
from conceptry.trainer.report.contents import LEAKAGE_SHOWN, LEAST_RUNS_FOR_CORRELATION
from conceptry.trainer.report.gallery import Examples
from conceptry.trainer.report.settings import RESIDUAL_KEY, Setting, Study, validation_accuracy
from conceptry.trainer.report.tables import one_line

COLOURS = "#2f6fd0 #e8822a #1f9e78 #d1495b #8659c4 #8c613c #d670b5 #5d6b7c #a9a419 #22b1cc".split()  # noqa: SIM905
MARKERS, GREY, LIGHT = "osD^vPX", "#8a94a3", "#e1e5ec"
MOST_CONFUSED, MOST_NAMED = 1000, 20  # classes in a confusion matrix
WIDTH = 11  # inches
_STYLE = {
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.08,
    "font.size": 9.5,
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": LIGHT,
    "xtick.color": "#5b6575",
    "ytick.color": "#5b6575",
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",  # the browser's fonts cover every script
    "svg.hashsalt": "conceptry",
}


@dataclass(frozen=True)
class Picture:
    """A finished figure, in both of its forms."""

    name: str  # of its file
    svg: bytes
    pdf: bytes


@contextmanager
def styled() -> Iterator[None]:
    """Draw every figure inside this."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not support")
        yield


def curves(study: Study) -> Picture | None:
    settings = [setting for setting in study.featured if any(run.audit for run in setting.runs)]
    if not settings:
        return None
    figure, panels = _curve_panels(settings)
    black_boxes = [
        setting for setting in study.settings if not setting.runs[0].folder.config().model.has_bottleneck
    ]
    best = max(black_boxes, key=validation_accuracy, default=None)
    for panel, setting in zip(panels, settings, strict=True):
        for unit, line, words in (("singly", "-", ""), ("by_group", "--", ", whole groups")):
            seeds = [curve for run in setting.runs if (curve := run.value(f"curves.{unit}"))]
            if unit == "by_group" and seeds and len(seeds[0]["shares"]) == 2:
                continue  # a lone group has only the two ends
            for index, (policy, label) in enumerate(POLICIES.items()):
                size = (4, 4.5, 2.5)[index]  # so that curves which coincide both show
                _curve(panel, seeds, policy, label + words, linestyle=line, markersize=size, **_mark(index))
            _curve(panel, seeds, "learned", CURVES["learned"] + words, linestyle=line, **_mark(3))
            _curve(panel, seeds, "bayes_control", CURVES["bayes_control"] + words, linestyle=line, color=GREY)
        if (
            best is not None
            and best is not setting
            and best.runs[0].config["data.concepts"] == setting.runs[0].config["data.concepts"]
        ):
            seeds = [curve for run in best.runs if (curve := run.value("curves.singly"))]
            _curve(
                panel, seeds, "bayes_control", "the black box's Bayes control", linestyle=":", color="black"
            )
    return _on_one_scale("interventions", figure, panels)


def corrupted_curves(study: Study) -> Picture | None:
    settings = [setting for setting in study.featured if any(run.value("corrupted") for run in setting.runs)]
    if not settings:
        return None
    figure, panels = _curve_panels(settings)
    audits = [[run.audit for run in setting.runs if run.audit] for setting in settings]
    levels = sorted(
        {level for of_setting in audits for audit in of_setting for level in audit.corrupted} | {"0"},
        key=float,
    )
    for panel, of_setting in zip(panels, audits, strict=True):
        for index, level in enumerate(levels):
            by_level = [{"0": audit.curves} | audit.corrupted for audit in of_setting]
            seeds = [measured[level].singly for measured in by_level if level in measured]
            _curve(panel, seeds, "random", f"noise {level}", **_mark(index))
            _curve(panel, seeds, "bayes_control", "_", linestyle=":", color=_mark(index)["color"])
        panel.plot([], [], ":", color=GREY, label="Bayes control")
    return _on_one_scale("corruption", figure, panels)


def _curve_panels(settings: Sequence[Setting]) -> tuple[Figure, list[Axes]]:
    columns = 3 if len(settings) in (5, 6, 9) else 4
    size = (6.5 + 2.2 * len(settings), 3.4) if len(settings) < 3 else None
    figure, panels = _panels(len(settings), columns, size=size)
    for panel, setting in zip(panels, settings, strict=True):
        panel.set(title=_short(setting.label, 34), xlabel="Share corrected")
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    for panel in panels[::columns]:
        panel.set_ylabel("Task accuracy")
    return figure, panels


def _curve(panel: Axes, seeds: Sequence[dict[str, list[float]]], key: str, label: str, **look: Any) -> None:
    """The mean over seeds, in a band of their deviation."""
    if seeds := [seed for seed in seeds if key in seed and seed["shares"] == seeds[0]["shares"]]:
        values, shares = np.array([seed[key] for seed in seeds]), seeds[0]["shares"]
        mean, spread = values.mean(0), values.std(0, ddof=min(1, len(seeds) - 1))
        panel.plot(shares, mean, label=label, **look)
        panel.fill_between(shares, mean - spread, mean + spread, color=look["color"], alpha=0.13, linewidth=0)


def _on_one_scale(name: str, figure: Figure, panels: Sequence[Axes]) -> Picture:
    span = max(0.05, *(float(np.ptp(panel.get_ylim())) for panel in panels))
    for panel in panels:
        bottom = min(max(sum(panel.get_ylim()) / 2 - span / 2, -0.005), 1.005 - span)
        panel.set_ylim(bottom, bottom + span)
    return _finished(name, figure, panels, beside=len(panels) < 3)


def confusion(setting: Setting, name: str) -> Picture | None:
    """Summed over the runs. A row's shade is its share of the true class."""
    runs = [run.audit.classes for run in setting.runs if run.audit and run.audit.classes]
    if not runs or len(runs[0]) > MOST_CONFUSED:
        return None
    names = [scores.name for scores in runs[0]]
    counts = np.zeros((len(names), len(names)), int)
    for classes in runs:
        counts += [[true.predicted_as.get(predicted, 0) for predicted in names] for true in classes]
    shares, named = counts / counts.sum(1, keepdims=True).clip(min=1), len(names) <= MOST_NAMED
    figure, (panel,) = _panels(1, 1, size=(7, 5.5))
    figure.colorbar(
        panel.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none"),
        label="Share of the true class",
    )
    panel.set(xlabel="Predicted class", ylabel="True class")
    panel.grid(visible=False)
    if named:
        labels = [one_line(text)[:23] + "…" * (len(text) > 23) for text in names]
        panel.set_xticks(range(len(names)), labels, rotation=45, ha="right", rotation_mode="anchor")
        panel.set_yticks(range(len(names)), labels)
        for row, column in np.argwhere(counts):
            shade = "white" if shares[row, column] > 0.5 else "black"
            panel.text(column, row, counts[row, column], ha="center", va="center", color=shade, fontsize=7)
    return _finished(name, figure, [panel])


def residual_size(study: Study) -> Picture | None:
    sized = [setting for setting in study.settings if RESIDUAL_KEY in setting.runs[0].config]
    sizes = sorted({setting.runs[0].config[RESIDUAL_KEY] for setting in sized})
    if len(sizes) < 2:
        return None
    titles = {name: METRICS[name].title for name in CONDITIONS}
    titles |= {f"leakage.{key}": title for key, title in LEAKAGE_SHOWN.items()}
    titles = {key: title for key, title in titles.items() if any(setting.number(key) for setting in sized)}
    figure, panels = _panels(len(titles), 4)
    for panel, (key, title) in zip(panels, titles.items(), strict=True):
        for index, (label, series) in enumerate(study.series):
            points = sorted(
                (sizes.index(setting.runs[0].config[RESIDUAL_KEY]), number.value, number.deviation or 0)
                for setting in series
                if setting in sized and (number := setting.number(key))
            )
            if points:
                line = "-" if len({setting.family for setting in series}) == 1 else "none"
                places, means, deviations = zip(*points, strict=True)
                panel.errorbar(places, means, deviations, label=_short(label), linestyle=line, **_look(index))
        panel.set_title(title)
        panel.set_xticks(range(len(sizes)), map(str, sizes))
        panel.set(xlabel="Residual size", xlim=(-0.4, len(sizes) - 0.6))
    return _finished("residual-size", figure, panels)


def pareto(study: Study) -> Picture | None:
    points = study.points
    if len(points) < 2:
        return None
    figure, (panel,) = _panels(1, 1, size=(10, 4))
    front_x, front_y = ([points[setting][axis].value for setting in study.front] for axis in (0, 1))
    steps = "steps-post" if study.axes[0].mode == "min" else "steps-pre"
    panel.plot(front_x, front_y, drawstyle=steps, color=GREY, linewidth=1, label="Pareto front")
    panel.scatter(front_x, front_y, s=150, facecolor="none", edgecolor=GREY)
    for number, corner in enumerate(zip(front_x, front_y, strict=True), start=1):
        offset = (-8, 6) if number % 2 else (14, -13)  # on alternate sides, for neighbours that touch
        panel.annotate(str(number), corner, offset, textcoords="offset points", ha="right", fontsize=8)
    panel.margins(0.07)
    for index, (name, series) in enumerate(study.series):
        of_series = [points[setting] for setting in series if setting in points]
        rows = [(x.value, y.value, x.deviation or 0, y.deviation or 0) for x, y in of_series]
        xs, ys, x_errors, y_errors = np.reshape(rows, (-1, 4)).T
        panel.errorbar(
            xs, ys, y_errors, x_errors, label=_short(name), linestyle="none", markersize=6, **_look(index)
        )
    x_label, y_label = (
        f"{METRICS[axis.metric].title}, validation ({'higher' if axis.mode == 'max' else 'lower'} is better)"
        for axis in study.axes
    )
    panel.set(xlabel=x_label, ylabel=y_label)
    return _finished("pareto", figure, [panel], beside=True)


def correlation(study: Study) -> Picture | None:
    measures = {
        f"leakage.{key}": title
        for key, title in LEAKAGE_SHOWN.items()
        if sum(run.value(f"leakage.{key}") is not None for run in study.runs) >= LEAST_RUNS_FOR_CORRELATION
    }
    if not measures:
        return None
    figure, panels = _panels(2 * len(measures), len(measures), size=(WIDTH, 5.2))
    cells = [(condition, key) for condition in ("true_concepts", "random_concepts") for key in measures]
    for panel, (condition, key) in zip(panels, cells, strict=True):
        for index, (label, series) in enumerate(study.series):
            runs = [run for setting in series for run in setting.runs if run.value(key) is not None]
            if runs:
                xs, ys = ([run.value(name) for run in runs] for name in (key, condition))
                panel.plot(xs, ys, label=_short(label), linestyle="none", alpha=0.8, **_mark(index))
        panel.set_xlabel(measures[key])
        panel.set_ylabel(METRICS[condition].title)
    return _finished("correlation", figure, panels)


def maps(examples: Examples, name: str) -> Picture | None:
    if not examples.maps:
        return None
    figure, panels = _panels(len(examples.maps), 2, size=(1.5 + 4.2 * len(examples.maps), 3.8))
    classes = np.array(examples.mapped_classes)
    for panel, (title, points) in zip(panels, examples.maps.items(), strict=True):
        for colour, label in zip(COLOURS, sorted(set(examples.mapped_classes)), strict=False):
            panel.plot(*points[classes == label].T, "o", color=colour, alpha=0.8, label=_short(label, 28))
        panel.set(title=title, xticks=[], yticks=[])
        panel.spines[:].set(visible=True, color=LIGHT)
    return _finished(name, figure, panels, beside=True)


def _mark(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def _look(index: int) -> dict[str, Any]:
    return _mark(index) | {"elinewidth": 0.8, "linewidth": 1.4}


def _short(text: str, width: int = 48) -> str:
    # matplotlib leaves out of a legend any label that starts with an underscore.
    return textwrap.fill(" " * text.startswith("_") + one_line(text), width, max_lines=3, placeholder="…")


def _panels(
    count: int, columns: int, *, size: tuple[float, float] | None = None
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(size or (min(WIDTH, 3 + 3 * columns), 0.3 + 2.6 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for unused in panels[count:]:
        unused.remove()
    return figure, panels[:count]


def _finished(name: str, figure: Figure, panels: Sequence[Axes], *, beside: bool = False) -> Picture:
    entries = {
        label: handle
        for panel in panels
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if entries:
        longest = max(len(line) for label in entries for line in label.splitlines() or [""])
        columns = 1 if beside else max(1, min(8, int(figure.get_figwidth() * 13 / (longest + 8))))
        if not beside:
            figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(entries) / columns))
        place = "outside right center" if beside else "outside lower center"
        figure.legend(entries.values(), entries, loc=place, ncols=columns)
    svg, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    figure.set_layout_engine("none")  # laying out once is enough, and takes most of the time
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return Picture(name, svg.getvalue(), pdf.getvalue())
