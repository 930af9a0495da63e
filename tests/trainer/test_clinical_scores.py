"""Scores of ordered classes and of two classes, against scikit-learn; and the choice of a threshold."""

import numpy as np
import pytest
from scipy.special import expit, log_expit
from sklearn import metrics

from conceptry.trainer.metrics.table import Predictions, measure
from conceptry.trainer.metrics.threshold import checked_rule, chosen_threshold
from conceptry.trainer.parts.positive import presumed_positive

OF_TWO, OF_ORDERED = ("task_auprc", "sensitivity", "specificity", "threshold"), ("task_mae", "task_kappa")


def skewed(seed, count=400, decimals=1):
    """Log-odds, with ties, and which samples are positive."""
    random = np.random.RandomState(seed)
    positive = random.rand(count) < 0.1
    return (random.randn(count) + 1.5 * positive - 3).round(decimals), positive


def of_two(log_odds, is_positive, positive=1):
    order = slice(None, None, 1 if positive else -1)
    label, predicted = (np.where(flag, positive, 1 - positive) for flag in (is_positive, log_odds > -2.05))
    chances = log_expit(np.stack([-log_odds, log_odds]))[order]
    return Predictions(label, chances, {"task_accuracy": predicted}, list, positive=positive, threshold=0.1)


def of_grades(predicted, label, ordered=True):
    chances = np.full((5, len(label)), np.log(0.2))
    return Predictions(
        np.array(label), chances, {"task_accuracy": np.array(predicted)}, list, ordered=ordered
    )


@pytest.mark.parametrize("positive", [0, 1])
def test_two_classes_agree_with_scikit_learn(positive):
    log_odds, truth = skewed(positive)
    scores = measure(of_two(log_odds, truth, positive))
    expected = [
        metrics.average_precision_score(truth, log_odds),
        *metrics.recall_score(truth, log_odds > -2.05, labels=[True, False], average=None),
        0.1,
    ]
    assert [scores[name] for name in OF_TWO] == pytest.approx(expected, abs=1e-12)
    assert [scores[name] for name in OF_ORDERED] == [None, None]


@pytest.mark.parametrize("grades", [[0, 1, 2, 3, 4], [0, 1, 4]])
def test_ordered_classes_agree_with_scikit_learn_also_where_some_do_not_occur(grades):
    random = np.random.RandomState(0)
    label, guess = random.choice(grades, (2, 300))
    predicted = np.where(random.rand(300) < 0.6, label, guess)
    scores = measure(of_grades(predicted, label))
    kappa = metrics.cohen_kappa_score(label, predicted, labels=range(5), weights="quadratic")
    assert scores["task_kappa"] == pytest.approx(kappa, abs=1e-12)
    assert scores["task_mae"] == pytest.approx(metrics.mean_absolute_error(label, predicted), abs=1e-12)
    assert {scores[name] for name in OF_TWO} == {None}


def test_what_is_undefined_is_null():
    healthy = of_two(np.float64([-3, 0]), np.zeros(2, bool))
    assert [measure(healthy)[name] for name in OF_TWO] == [None, None, 0.5, 0.1]
    assert healthy.roc() is None
    assert [measure(of_grades([2, 2], [2, 2]))[name] for name in OF_ORDERED] == [0, None]
    assert [measure(of_grades([1, 2], [2, 2], ordered=False))[name] for name in OF_ORDERED] == [None, None]


@pytest.mark.parametrize(("count", "decimals"), [(60, 1), (50_000, 0), (50_000, 6)])
def test_a_stored_roc_curve_is_short_and_lies_on_scikit_learns(count, decimals):
    log_odds, truth = skewed(0, count, decimals)
    points = of_two(log_odds, truth).roc()
    whole = np.stack(metrics.roc_curve(truth, log_odds, drop_intermediate=False)[:2], 1).round(4)
    assert set(points) <= set(map(tuple, whole.tolist()))
    assert (points[0], points[-1]) == ((0, 0), (1, 1))
    assert len(points) <= 401
    assert metrics.auc(*zip(*points, strict=True)) == pytest.approx(
        metrics.roc_auc_score(truth, log_odds), abs=1e-3
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rule", ["balanced", "sensitivity:0.9", "specificity:0.9", "sensitivity:1.0"])
def test_a_chosen_threshold_is_the_best_point_of_the_roc_curve(rule, seed):
    log_odds, truth = skewed(seed)
    threshold = chosen_threshold(rule, log_odds, truth)
    found = metrics.recall_score(truth, expit(log_odds) > threshold, labels=[True, False], average=None)
    alarms, sensitivity, _ = metrics.roc_curve(truth, log_odds, drop_intermediate=False)
    curve = np.stack([sensitivity, 1 - alarms])
    if rule == "balanced":
        assert found.sum() == pytest.approx(curve.sum(0).max())
    else:
        bound, target = int(rule.startswith("specificity")), float(rule.partition(":")[2])
        assert found[bound] >= target
        assert found[1 - bound] == pytest.approx(curve[1 - bound, curve[bound] >= target - 1e-12].max())
    assert np.abs(log_odds - np.log(threshold / (1 - threshold))).min() >= 0.049  # no sample lies on it


def test_rounding_errors_and_certainty_give_no_threshold():
    truth = np.array([False, False, True, True])
    assert chosen_threshold("balanced", np.float32([-9, -1, 3, 4]), truth) == 0.5
    assert chosen_threshold("balanced", np.float32([-2, -2, -2 + 1e-6, -2 + 1e-6]), truth) == 0.5
    assert 0.5 < chosen_threshold("specificity:1.0", np.float32([70, 80, 90, 100]), truth) < 1


@pytest.mark.parametrize(
    "rule", [0, 1, 50, True, "best", "sensitivity", "sensitivity:90", "specificity:nan", "recall:0.9", [0.2]]
)
def test_a_rule_that_means_nothing_is_refused(rule):
    with pytest.raises(ValueError, match="between 0 and 1"):
        checked_rule(rule)


@pytest.mark.parametrize(
    ("positive", "negative", "share"),
    [
        ("Finding", "No Finding", 0.9),
        ("1", "0", 0.9),
        ("1", "-1", 0.9),
        ("abnormal", "normal", 0.5),
        ("PNEUMONIA", "NORMAL", 0.75),
        ("malignant", "benign", 0.5),
        ("covid", "non-covid", 0.5),
        ("tumour", "no_tumour", 0.6),
        ("nodule", "other", 0.3),
        ("melanoma", "nevus", 0.1),
    ],
)
def test_the_positive_class_is_the_finding_in_either_order(positive, negative, share):
    assert presumed_positive([positive, negative], [100 * share, 100 - 100 * share]) == 0
    assert presumed_positive([negative, positive], [100 - 100 * share, 100 * share]) == 1
