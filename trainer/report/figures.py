"""The figures of the audits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from conceptry.trainer.evaluation.corrections import CURVES, POLICIES
from conceptry.trainer.metrics.table import CONDITIONS, METRICS
from conceptry.trainer.report import drawing
from conceptry.trainer.report.contents import LEAKAGE_SHOWN, LEAST_RUNS_FOR_CORRELATION
from conceptry.trainer.report.drawing import COLOURS, GREY, LIGHT, Picture, finished, mark, short
from conceptry.trainer.report.gallery import Examples
from conceptry.trainer.report.settings import RESIDUAL_KEY, Setting, Study, validation_accuracy
from conceptry.trainer.report.tables import one_line

MOST_CONFUSED, MOST_NAMED = 1000, 20  # classes in a confusion matrix
SMALL = (2.8, 2.5)  # inches of a panel, of which a row has four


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
                _curve(panel, seeds, policy, label + words, linestyle=line, markersize=size, **mark(index))
            _curve(panel, seeds, "learned", CURVES["learned"] + words, linestyle=line, **mark(3))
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
            _curve(panel, seeds, "random", f"noise {level}", **mark(index))
            _curve(panel, seeds, "bayes_control", "_", linestyle=":", color=mark(index)["color"])
        panel.plot([], [], ":", color=GREY, label="Bayes control")
    return _on_one_scale("corruption", figure, panels)


def _curve_panels(settings: Sequence[Setting]) -> tuple[Figure, list[Axes]]:
    columns = 3 if len(settings) in (3, 5, 6, 9) else 4
    size = (4.6, 3.3) if len(settings) < 3 else (3.4, 2.8) if columns == 3 else SMALL
    figure, panels = drawing.panels(len(settings), columns, size)
    for panel, setting in zip(panels, settings, strict=True):
        panel.set(title=short(setting.label, 30), xlabel="Concepts corrected", ylabel="Task accuracy")
        panel.xaxis.set_major_formatter(PercentFormatter(1))
    return figure, panels


def _curve(panel: Axes, seeds: Sequence[dict[str, list[float]]], key: str, label: str, **look: Any) -> None:
    """The mean over runs, in a band of their deviation."""
    if seeds := [seed for seed in seeds if key in seed and seed["shares"] == seeds[0]["shares"]]:
        values, shares = np.array([seed[key] for seed in seeds]), seeds[0]["shares"]
        mean, spread = values.mean(0), values.std(0, ddof=min(1, len(seeds) - 1))
        panel.plot(shares, mean, label=label, **look)
        panel.fill_between(shares, mean - spread, mean + spread, color=look["color"], alpha=0.13, linewidth=0)


def _on_one_scale(name: str, figure: Figure, panels: Sequence[Axes]) -> Picture:
    limits = [limit for panel in panels for limit in panel.get_ylim()]
    widening = max(0, 0.05 - (max(limits) - min(limits))) / 2  # or one sample would look like a leap
    for panel in panels:
        panel.set_ylim(max(min(limits) - widening, -0.01), min(max(limits) + widening, 1.01))
    return finished(name, figure, panels)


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
    side = 4.4 if len(names) <= 10 else 5.5
    figure, (panel,) = drawing.panels(1, 1, (side + 0.3, side - 0.4))
    shades = panel.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    figure.colorbar(shades, panel.inset_axes((1.04, 0, 0.04, 1)), label="Share of the true class")
    panel.set(xlabel="Predicted class", ylabel="True class")
    panel.grid(visible=False)
    if named:
        labels = [one_line(text)[:18] + "…" * (len(text) > 18) for text in names]
        slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        panel.set_xticks(range(len(names)), labels, **(slanted if len("  ".join(labels)) > 32 else {}))
        panel.set_yticks(range(len(names)), labels)
        for row, column in np.argwhere(counts):
            look = {
                "color": "white" if shares[row, column] > 0.5 else "black",
                "size": 7 if names[6:] else 10,
            }
            panel.text(column, row, f"{counts[row, column]:,}", look, ha="center", va="center")
    else:  # the classes' places could be taken for their names
        panel.set(xticks=[], yticks=[], ylabel="True class, in the order of the table")
    return finished(name, figure, [panel])


def residual_size(study: Study) -> Picture | None:
    sized = [setting for setting in study.settings if RESIDUAL_KEY in setting.runs[0].config]
    sizes = sorted({setting.runs[0].config[RESIDUAL_KEY] for setting in sized})
    of_models = {
        (setting.runs[0].config["model.name"], setting.runs[0].config[RESIDUAL_KEY]) for setting in sized
    }
    if len(of_models) == len({name for name, _ in of_models}):  # no model was tried with two sizes
        return None
    titles = {name: METRICS[name].title for name in CONDITIONS}
    titles |= {f"leakage.{key}": title for key, title in LEAKAGE_SHOWN.items()}
    titles = {key: title for key, title in titles.items() if any(setting.number(key) for setting in sized)}
    figure, panels = drawing.panels(len(titles), 4, SMALL)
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
                look: dict[str, Any] = {"linestyle": line, "linewidth": 1.4, "elinewidth": 0.8, **mark(index)}
                panel.errorbar(places, means, deviations, label=short(label), **look)
        panel.set_title(title)
        panel.set_xticks(range(len(sizes)), map(str, sizes))
        panel.set(xlabel="Residual size", xlim=(-0.4, len(sizes) - 0.6))
    return finished("residual-size", figure, panels)


def correlation(study: Study) -> Picture | None:
    measures = {
        f"leakage.{key}": title
        for key, title in LEAKAGE_SHOWN.items()
        if sum(run.value(f"leakage.{key}") is not None for run in study.runs) >= LEAST_RUNS_FOR_CORRELATION
    }
    if not measures:
        return None
    figure, panels = drawing.panels(2 * len(measures), len(measures), SMALL)
    cells = [(condition, key) for condition in ("true_concepts", "random_concepts") for key in measures]
    for panel, (condition, key) in zip(panels, cells, strict=True):
        for index, (label, series) in enumerate(study.series):
            runs = [run for setting in series for run in setting.runs if run.value(key) is not None]
            if runs:
                xs, ys = ([run.value(name) for run in runs] for name in (key, condition))
                panel.plot(xs, ys, label=short(label), linestyle="none", alpha=0.8, **mark(index))
        panel.set_xlabel(measures[key])
        panel.set_ylabel(METRICS[condition].title)
    return finished("correlation", figure, panels)


def maps(examples: Examples, name: str) -> Picture | None:
    if not examples.maps:
        return None
    figure, panels = drawing.panels(len(examples.maps), 2, (4.2, 3.6))
    classes = np.array(examples.mapped_classes)
    for panel, (title, points) in zip(panels, examples.maps.items(), strict=True):
        for colour, label in zip(COLOURS, sorted(set(examples.mapped_classes)), strict=False):
            panel.plot(*points[classes == label].T, "o", color=colour, alpha=0.8, label=short(label, 28))
        panel.set(title=title, xticks=[], yticks=[])
        panel.spines[:].set(visible=True, color=LIGHT)
    return finished(name, figure, panels)
