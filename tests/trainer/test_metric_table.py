"""A new metric is one entry and one function."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from conceptry.trainer.evaluation.evaluate import evaluate
from conceptry.trainer.evaluation.terminal import print_audit
from conceptry.trainer.metrics.table import METRICS, Metric
from conceptry.trainer.report.page import write_report
from conceptry.trainer.training.run import train
from conceptry.tune.features import SharedFeatures
from conceptry.tune.results import write_results
from tests.running import run
from tests.tune.searches import planned, rows, write_search


@pytest.fixture(autouse=True)
def _error_rate(monkeypatch):
    def compute(predictions):
        return np.mean(predictions.predicted["task_accuracy"] != predictions.label)

    monkeypatch.setitem(
        METRICS, "mistakes", Metric("mistakes", "Mistakes", "error rate", "min", compute, ".1%")
    )


def test_it_reaches_metrics_json_tensorboard_the_terminal_and_the_report(digits, tmp_path, capsys):
    trained = run("digits-cbm", digits, tmp_path, {"train.epochs": 2})
    test = trained.metrics()["test"]
    assert test["mistakes"] == pytest.approx(1 - test["task_accuracy"])
    curve = EventAccumulator(str(trained.tensorboard)).Reload().Scalars("val/mistakes")
    assert trained.metrics()["val"]["mistakes"] == pytest.approx(min(point.value for point in curve))
    print_audit(evaluate(tmp_path))
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "error rate" in line)
    assert f"{test['mistakes']:.1%}" in line
    page = write_report([tmp_path]).page
    assert f"{test['mistakes']:.1%}" in page.read_text()
    assert float(rows(page.parent / "tables", "audit.csv")[0]["Mistakes"]) == test["mistakes"]


def test_a_search_chooses_by_it(digits, tmp_path):
    search = {"space": {"train.max_steps": [1, 30]}, "objective": "min mistakes"}
    folder = planned(write_search(tmp_path, digits, search))
    for group in folder.groups:
        (trial,) = group.trials
        trial.complete(train(folder.config(group, trial)).metrics())
    write_results(folder, SharedFeatures(tmp_path / "features"))
    brief, long = (float(row["val_mistakes"]) for row in rows(folder.path))
    assert brief > long
    assert "max_steps: 30" in (folder.path / "best.yaml").read_text()
