import numpy as np
import pytest
from scipy import stats

from conceptry.trainer.report.differences import paired_difference


def test_one_pair_of_runs_has_the_interval_of_a_paired_t_test():
    better, other = (np.random.RandomState(0).rand(2, 200) < [[0.8], [0.7]]).astype(float)
    expected = stats.ttest_rel(better, other).confidence_interval()
    assert paired_difference([(better - other)[None]])[1:] == pytest.approx(expected)


def test_copies_of_a_patients_image_do_not_narrow_the_interval():
    gaps = np.random.RandomState(0).randint(-1, 2, (1, 60)).astype(float)
    copied = paired_difference([gaps.repeat(5, 1)], [np.arange(60).repeat(5)])
    assert copied == pytest.approx(paired_difference([gaps]))


@pytest.mark.parametrize("by_seed", [0, 0.1])
def test_the_interval_covers_the_truth_whether_samples_or_seeds_vary_most(by_seed):
    generator, covered = np.random.RandomState(0), 0
    for _ in range(300):
        gaps = 0.05 + 0.4 * generator.randn(300) + by_seed * generator.randn(4, 1)
        found = paired_difference([gaps + 0.1 * generator.randn(4, 300)])
        covered += found.low < 0.05 < found.high
    assert 0.9 < covered / 300 < 0.99
