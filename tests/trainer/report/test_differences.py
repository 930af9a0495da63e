import numpy as np
import pytest
from scipy import stats

from conceptry.trainer.report.differences import paired_difference
from conceptry.trainer.report.page import write_report
from tests.trainer.report.making import read_table, short_run


def test_one_pair_of_runs_has_the_interval_of_a_paired_t_test():
    better, other = (np.random.RandomState(0).rand(2, 200) < [[0.8], [0.7]]).astype(float)
    expected = stats.ttest_rel(better, other).confidence_interval()
    assert paired_difference([(better - other)[None]])[1:] == pytest.approx(expected)


@pytest.mark.parametrize("by_seed", [0, 0.1])
def test_the_interval_covers_the_truth_whether_samples_or_seeds_vary_most(by_seed):
    generator, covered = np.random.RandomState(0), 0
    for _ in range(300):
        gaps = 0.05 + 0.4 * generator.randn(300) + by_seed * generator.randn(4, 1)
        found = paired_difference([gaps + 0.1 * generator.randn(4, 300)])
        covered += found.low < 0.05 < found.high
    assert 0.9 < covered / 300 < 0.99


@pytest.mark.slow
def test_a_report_pools_folds_and_seeds_and_pairs_them(worded, tmp_path):
    accuracies = {"digits-cbm": [], "digits-blackbox": []}
    for preset, scores in accuracies.items():
        for fold, seed in (("1/3", 0), ("2/3", 0), ("2/3", 1)):
            keys = {"data.fold": fold, "run.seed": seed, "train.epochs": 2}
            trained = short_run(preset, worded, tmp_path / f"{preset}-{len(scores)}", keys)
            scores.append(trained.metrics()["test"]["task_accuracy"])
    report = write_report([tmp_path])
    rows = {row["Model"]: row for row in read_table(report, "audit")}
    assert (rows["cbm"]["Seeds"], rows["cbm"]["Folds"]) == ("2", "2")
    assert float(rows["cbm"]["Task accuracy"]) == pytest.approx(np.mean(accuracies["digits-cbm"]))
    (row,) = read_table(report, "differences")
    gap = np.mean(accuracies["digits-blackbox"]) - np.mean(accuracies["digits-cbm"])
    assert (row["Model"], row["Less"], row["Pairs"]) == ("blackbox", "cbm", "3")
    assert float(row["Task accuracy, from"]) < float(row["Task accuracy"]) == pytest.approx(gap)
    assert float(row["Task accuracy, to"]) > gap
