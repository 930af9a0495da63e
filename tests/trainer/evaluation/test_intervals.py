"""Intervals on patients who each have five nearly equal images."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from conceptry.trainer.metrics.concepts import CategoricalColumn, ConceptColumn
from conceptry.trainer.metrics.intervals import intervals, mean_interval
from conceptry.trainer.metrics.table import METRICS, Predictions, measure


def study(patients, seed, images=5):
    generator = np.random.RandomState(seed)

    def look(signal, noise=1.0):
        each = np.repeat(signal + noise * generator.randn(*signal.shape), images, 0)
        return each + 0.05 * generator.randn(*each.shape)

    sick, grade = generator.rand(patients) < 0.3, generator.randint(4, size=patients)
    log_odds, corrected, finding = look(2.0 * sick - 1), look(3.0 * sick - 1.5), look(2.0 * (grade > 1) - 1)
    words, graded = look(2 * np.eye(4)[grade]), look(grade.astype(float), 0.5)
    label, grade, known = np.repeat(sick, images).astype(int), np.repeat(grade, images), look(0.0 * sick) > -1
    columns = [
        ConceptColumn("binary", special.expit(finding), finding, (grade > 1).astype(float), known),
        ConceptColumn("graded", graded, graded, grade.astype(float), known),
        CategoricalColumn("categorical", special.softmax(words, 1), words, np.eye(4)[grade], known),
    ]
    return Predictions(
        label,
        special.log_expit([-log_odds, log_odds]),
        {"task_accuracy": (log_odds > 0).astype(int), "true_concepts": (corrected > 0).astype(int)},
        lambda: columns,
        ordered=True,
        positive=1,
        group=np.repeat(np.arange(patients), images),
    )


def test_they_cover_the_truth_in_200_studies_and_would_not_by_image():
    truth = measure(study(100_000, 1000, images=1))
    covered, by_image = {name: 0 for name, value in truth.items() if value is not None}, 0
    for seed in range(200):
        predictions = study(80, seed)
        figures = measure(predictions)
        for name, (low, high) in intervals(predictions, figures).items():
            covered[name] += low <= truth[name] <= high
        ((low, high),) = intervals(
            replace(predictions, group=None), {"task_auroc": figures["task_auroc"]}
        ).values()
        by_image += low <= truth["task_auroc"] <= high
    assert {"task_auroc", "correction_gain", "task_kappa", "task_mae", "sensitivity"} < set(covered)
    assert min(covered.values()) >= 180, covered
    assert by_image < 150


def test_they_are_as_wide_as_a_bootstrap_of_the_patients():
    predictions, generator = study(400, 0), np.random.RandomState(0)
    draws = (5 * generator.randint(400, size=(400, 1)) + np.arange(5) for _ in range(400))
    resampled = [measure(predictions.take(rows.flatten())) for rows in draws]
    for name, (low, high) in intervals(predictions, measure(predictions)).items():
        spread = np.std([figures[name] for figures in resampled])
        assert (high - low) / 2 == pytest.approx(1.96 * spread, rel=0.2), name
        assert METRICS[name].limits[0] <= low < high <= METRICS[name].limits[1]


@pytest.mark.parametrize(("hits", "count", "expected"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))])
def test_without_groups_a_share_has_wilsons_interval(hits, count, expected):
    """Table I of Newcombe (1998)."""
    found = mean_interval(np.arange(count) < hits, np.ones(count), None, (0, 1))
    assert found == pytest.approx(expected, abs=5e-5)


def test_copies_of_a_patient_who_agree_add_no_certainty():
    right, group = np.ones(100), np.arange(100) // 5
    assert mean_interval(right, right, group, (0, 1)) == mean_interval(right[:20], right[:20], None, (0, 1))
