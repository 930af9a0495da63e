import numpy as np
import pytest
import torch
from pytest import approx  # noqa: PT013
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.metrics import mutual_info_score

from conceptry.trainer.evaluation.concept_leakage import concept_leakage, information
from conceptry.trainer.parts.annotations import Annotations

torch.manual_seed(0)
TRUTH, LABEL = (torch.rand(1500, 4) < 0.5).float(), torch.randint(8, (1500,))


def measured(values, known=None, impurity=True):
    known = torch.ones_like(TRUTH, dtype=torch.bool) if known is None else known
    return concept_leakage(values, Annotations(TRUTH * known, known, LABEL), torch.ones(4) > 0, impurity)


@pytest.mark.parametrize("share", [1, 0.7])
def test_true_concepts_leak_nothing(share):
    found = measured(TRUTH, torch.rand(TRUTH.shape, generator=torch.Generator().manual_seed(0)) < share)
    assert (found["ctl"], found["icl"]) == (0, 0)
    assert found["ois"] == approx(0, abs=0.05 if share == 1 else 0.1)
    assert found["nis"] == approx(0.475, abs=0.04)


def test_a_label_in_the_probabilities():
    found = measured((TRUTH + LABEL[:, None] / 8) / 2, impurity=False)
    assert (found["ctl"], found["ois"]) == (approx(1, abs=0.03), None)


def test_concepts_that_carry_their_neighbours():
    found = measured(0.8 * TRUTH + 0.2 * TRUTH.roll(1, 1))
    assert found["icl"] == approx(4 / 6 * 0.5, abs=0.01)  # four of six pairs share one of their two bits
    assert found["ois"] > 0.35
    assert found["ctl"] < 0.01


def test_niches_miss_a_copy_that_no_correlation_shows():
    """Each value says whether its concept equals the next, and the first is true."""
    chained = torch.cat([TRUTH[:, :2], (TRUTH[:, :2] == TRUTH[:, 2:]).float()], 1)
    assert measured(chained)["nis"] > 0.6


def test_the_estimators_agree_with_scikit_learn():
    generator = np.random.RandomState(0)
    labels = np.concatenate([generator.randint(4, size=497), [4, 5, 5]])
    noisy = labels + generator.randn(500)
    other, few = np.sin(noisy) + 0.3 * generator.randn(500), labels % 2 + (generator.rand(500) < 0.2)
    # Its search for a class of two samples rounds differently, by one neighbour.
    assert information(noisy, labels) == approx(
        mutual_info_classif(noisy[:, None], labels, random_state=0)[0], abs=2e-3
    )
    assert information(noisy, other) == approx(
        mutual_info_regression(noisy[:, None], other, random_state=0)[0]
    )
    assert information(few, labels) == approx(mutual_info_score(few, labels))
