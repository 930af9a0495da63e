import numpy as np
import pytest

from conceptry.trainer.report import drawing, figures
from conceptry.trainer.report.searches import Goal
from conceptry.trainer.report.tables import Number
from conceptry.trainer.report.trade_off import RELIANCE, Point, TradeOff

PLACES = {"a": (0.1, 0.5), "b": (0.101, 0.8), "c": (0.102, 0.801), "beaten": (0.11, 0.79), "d": (0.9, 0.9)}


@pytest.mark.parametrize("mode", ["max", "min"])
def test_each_number_of_a_front_leads_to_its_own_point_and_touches_no_other(mode):
    sign = 1 if mode == "max" else -1
    points = [Point(label, "series", Number(x), Number(sign * y)) for label, (x, y) in PLACES.items()]
    points.append(Point("misses a constraint", "series", Number(0), Number(sign * 0.85), eligible=False))
    trade_off = TradeOff("pareto", (RELIANCE, Goal(metric="task_loss", mode=mode)), points)
    assert [point.label for point in trade_off.front] == ["a", "b", "c", "d"]
    _, (panel,) = drawing.panels(1, 1)
    trade_off.draw(panel)
    assert [(text.get_text(), text.xy) for text in panel.texts] == [
        (str(number), (point.x.value, point.y.value)) for number, point in enumerate(trade_off.front, start=1)
    ]
    numbers = np.array([text.xyann for text in panel.texts])
    shares = panel.transLimits.transform([(point.x.value, point.y.value) for point in points])
    assert np.diff(numbers[:, 0]).min() > 0.04
    assert np.abs(numbers[:, None, 1] - shares[:, 1]).min() > 0.1


def test_curves_share_one_scale(monkeypatch):
    monkeypatch.setattr(figures, "finished", lambda *_: None)
    figure, panels = drawing.panels(2, 2)
    for panel, values in zip(panels, ([0.2, 0.3], [0.9, 0.95]), strict=True):
        panel.plot(values)
    figures._on_one_scale("curves", figure, panels)
    ((bottom, top),) = {panel.get_ylim() for panel in panels}
    assert bottom < 0.2 < 0.95 < top
