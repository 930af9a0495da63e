"""A report of cross-validation: one model on three folds, and one with two seeds on two of them."""

import numpy as np
import pytest

from conceptry.trainer.evaluation.evaluate import Extras, evaluate
from conceptry.trainer.report.page import write_report
from tests.trainer.report.making import cut_off, opened, read_table, short_run, undrawn

pytestmark = pytest.mark.slow
REPLICATES = {"cbm": [("1/3", 0), ("2/3", 0), ("3/3", 0)], "blackbox": [("1/3", 0), ("2/3", 0), ("2/3", 1)]}


@pytest.fixture(scope="module")
def folds(worded, tmp_path_factory):
    root, runs = tmp_path_factory.mktemp("folds"), {}
    for model, replicates in REPLICATES.items():
        keys = [{"data.fold": fold, "run.seed": seed, "train.epochs": 2} for fold, seed in replicates]
        runs[model] = [
            short_run(f"digits-{model}", worded, root / f"{model}-{place}", run_keys)
            for place, run_keys in enumerate(keys)
        ]
    for run, columns in zip(runs["cbm"], (["third", "size"], ["third"]), strict=False):
        evaluate(run.path, extras=Extras(by=columns))
    return runs


@pytest.fixture(scope="module")
@undrawn()
def report(folds):
    return write_report([folds["cbm"][0].path.parent])


@pytest.fixture(scope="module")
def page(report, browser, tmp_path_factory):
    yield from opened(browser, report.page, tmp_path_factory.mktemp("alone"))


def test_folds_and_seeds_are_pooled_and_paired(folds, report):
    cbm, blackbox = ([run.metrics()["test"]["task_accuracy"] for run in runs] for runs in folds.values())
    rows = {row["Model"]: row for row in read_table(report, "audit")}
    assert [rows["blackbox"][heading] for heading in ("Seeds", "Folds", "Runs")] == ["2", "2", "3"]
    assert float(rows["cbm"]["Task accuracy"]) == pytest.approx(np.mean(cbm))
    (row,) = read_table(report, "differences")
    gap = np.mean(blackbox[:2]) - np.mean(cbm[:2])
    assert (row["Model"], row["Less"], row["Pairs"]) == ("blackbox", "cbm", "2")
    assert float(row["Task accuracy, from"]) < float(row["Task accuracy"]) == pytest.approx(gap)
    assert float(row["Task accuracy, to"]) > gap


def test_a_card_calls_folds_folds(page):
    blackbox, cbm = page.locator(".verdict").all_inner_texts()
    assert "3 folds" in cbm
    assert "seed" not in cbm
    assert "3 runs" in blackbox
    assert "2 seeds and 2 folds" in blackbox


def test_subgroups_say_their_runs_and_the_worst_stands_beside_its_name(page, report):
    rows = read_table(report, "subgroups")
    assert {(row["Column"], row["Runs"]) for row in rows} == {("third", "2"), ("size", "1")}
    assert all(bool(row["Task accuracy, to"]) == (row["Runs"] == "1") for row in rows)
    marked = page.locator("[data-table=subgroups] .rows").first.locator("tr:has(td:nth-child(4) .worst)")
    assert set(marked.locator("td:nth-child(2)").all_text_contents()) == {"third", "size"}


@pytest.mark.parametrize("width", [390, 800, 1024, 1280, 1920])
def test_every_column_is_on_the_screen(page, width):
    assert cut_off(page, width) == []
    if width >= 1024:
        assert page.locator(".stacked:visible").count() == 0
