"""What all figures share. For a paper a figure is one PDF. For the page it is an SVG for each panel, and a
legend in words, so that both wrap on a narrow screen."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure

from conceptry.trainer.report.tables import one_line

COLOURS = "#2f6fd0 #e8822a #1f9e78 #d1495b #8659c4 #8c613c #d670b5 #5d6b7c #a9a419 #22b1cc".split()  # noqa: SIM905
SOFT, GREY, LIGHT = "#5b6575", "#8a94a3", "#e1e5ec"
MARKERS = {"o": "●", "s": "■", "D": "◆", "^": "▲", "v": "▼", "P": "✚", "X": "✖"}
_LINES = {"-": "solid", "--": "dashed", ":": "dotted"}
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
    "xtick.color": SOFT,
    "ytick.color": SOFT,
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.fonttype": "none",  # the browser's fonts cover every script
    "svg.hashsalt": "conceptry",
}


class Key(NamedTuple):
    """An entry of a legend."""

    label: str
    colour: str
    line: str  # as a CSS border style
    marker: str  # as a character


class Panel(NamedTuple):
    """One plot of a figure."""

    title: str
    svg: bytes
    inches: float  # its width


@dataclass(frozen=True)
class Picture:
    """A finished figure, in both of its forms."""

    name: str  # of its file
    panels: list[Panel]
    legend: list[Key]
    pdf: bytes


@contextmanager
def styled() -> Iterator[None]:
    """Draw every figure inside this."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not support")
        yield


def mark(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": list(MARKERS)[index % len(MARKERS)]}


def short(text: str, width: int = 48) -> str:
    # matplotlib leaves out of a legend any label that starts with an underscore.
    return textwrap.fill(" " * text.startswith("_") + one_line(text), width, max_lines=3, placeholder="…")


def panels(count: int, columns: int, inches: tuple[float, float] = (3.3, 2.8)) -> tuple[Figure, list[Axes]]:
    """`inches` is each panel's size. One of up to 4.6 across is legible on a phone."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((inches[0] * columns, inches[1] * rows), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    return figure, [figure.add_subplot(grid[divmod(place, columns)]) for place in range(count)]


def finished(name: str, figure: Figure, plots: Sequence[Axes]) -> Picture:
    entries = {
        label: handle
        for plot in plots
        for handle, label in zip(*plot.get_legend_handles_labels(), strict=True)
    }
    if entries:
        lines = [label.splitlines() or [""] for label in entries]
        longest = max(len(line) for label in lines for line in label)
        columns = max(1, min(8, int(figure.get_figwidth() * 13 / (longest + 8))))
        height = 0.22 * math.ceil(len(entries) / columns) * max(map(len, lines))
        figure.set_figheight(figure.get_figheight() + height)
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    figure.set_layout_engine(None)  # laying out once is enough, and takes most of the time
    figure.legends.clear()
    legend = [_key(label, handle) for label, handle in entries.items()]
    return Picture(name, [_alone(figure, plot) for plot in plots], legend, pdf.getvalue())


def _alone(figure: Figure, plot: Axes) -> Panel:
    for other in figure.axes:
        other.set_visible(other is plot)
    extent, svg = plot.get_tightbbox(), io.BytesIO()
    assert extent is not None
    box = extent.transformed(figure.dpi_scale_trans.inverted()).padded(0.06)
    figure.savefig(svg, format="svg", bbox_inches=box, metadata={"Date": None})
    return Panel(" ".join(plot.get_title().split()), svg.getvalue(), box.width)


def _key(label: str, handle: Any) -> Key:
    line = handle.lines[0] if isinstance(handle, ErrorbarContainer) else handle
    marker = "○" if line.get_fillstyle() == "none" else MARKERS.get(line.get_marker(), "")
    return Key(label, to_hex(line.get_color()), _LINES.get(line.get_linestyle(), "none"), marker)
