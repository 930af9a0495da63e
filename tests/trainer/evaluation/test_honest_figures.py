"""Baselines, counts, gaps, draws and subgroups, on labels as they really are."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rich.console import Console

from conceptry.shards.format.source import Concept
from conceptry.trainer.evaluation import leakage as leaking
from conceptry.trainer.evaluation import reference as referring
from conceptry.trainer.evaluation import swaps, terminal
from conceptry.trainer.evaluation.audit import audit
from conceptry.trainer.evaluation.breakdown import subgroup_values, subgroups
from conceptry.trainer.evaluation.reference import Reference
from conceptry.trainer.evaluation.results import ClassScores
from conceptry.trainer.evaluation.scores import own_reference, predict_split, score
from conceptry.trainer.metrics.statistics import unpacked
from conceptry.trainer.metrics.table import Predictions
from tests.trainer.evaluation.constructed import linear, make_task, split_of


def shown(table):
    with (console := Console(width=120)).capture() as capture:
        console.print(table)
    return " ".join(capture.get().split())


@pytest.fixture(scope="module")
def knees():
    """Two knees of each person. The grades are noise, and most healthy knees have only two of the four."""
    torch.manual_seed(0)
    label = torch.multinomial(torch.tensor([0.39, 0.21, 0.25, 0.15]), 4000, replacement=True)
    truth = (
        torch.multinomial(torch.tensor([0.7, 0.1, 0.1, 0.1]), 16_000, replacement=True).view(-1, 4).float()
    )
    known = (torch.arange(4) < 2) | ((label > 1) | (torch.rand(4000) < 0.1 + 0.7 * label))[:, None]
    task = make_task(truth, label, 4, ["graded"] * 4).model_copy(update={"ordered": True})
    whole = replace(
        split_of(truth, label, logits=torch.randn(4000, 4), known=known), group=torch.arange(4000) // 2
    )
    encoded, reference = (
        whole.take(torch.randperm(1000)),
        Reference(task, whole.annotations.take(slice(1000, None)), "train"),
    )
    network = linear(task, torch.randn(4, 4))
    return encoded, predict_split(network, encoded, reference), audit(network, encoded, reference), reference


def test_the_baseline_of_graded_concepts_is_the_best_constant(knees):
    encoded, _, result, _ = knees
    cells = encoded.concepts[encoded.known]
    assert result.baselines["concept_accuracy"] == pytest.approx(float((cells == 0).double().mean()))
    errors = [
        (column[rows] - column[rows].mean())
        for column, rows in zip(encoded.concepts.T, encoded.known.T, strict=True)
    ]
    assert result.baselines["concept_rmse"] == pytest.approx(float(torch.cat(errors).square().mean().sqrt()))
    vectors = torch.tensor(list(product(range(4), repeat=4)))[:, None]
    best = ((vectors == encoded.concepts) | ~encoded.known).all(2).double().mean(1).max()
    assert result.baselines["all_concepts_right"] == pytest.approx(float(best))
    assert result.baselines["task_mae"] == min(
        (encoded.label - grade).abs().double().mean() for grade in range(4)
    )


def test_the_baseline_of_an_external_set_is_its_own_majority():
    truth, label = (torch.arange(100)[:, None] < 16).float(), (torch.arange(100) >= 16).long()
    trained_on = make_task(truth, 1 - label, 2)
    baselines = score(linear(trained_on, torch.ones(1, 2)), split_of(truth, label)).baselines
    assert (baselines["task_accuracy"], baselines["correction_gain"]) == (0.84, 0)
    assert baselines["task_loss"] == pytest.approx(-0.84 * np.log(0.84) - 0.16 * np.log(0.16))
    assert baselines["concept_f1"] == pytest.approx(2 * 16 / 116)  # by always saying yes


def test_gaps_lend_the_classifier_nothing_and_the_audit_says_that_they_tell(knees, monkeypatch):
    encoded, _, result, reference = knees
    assert result.concept_classifier.accuracy <= result.baselines["task_accuracy"] + 0.01
    assert result["wrong_concepts"] is None
    assert result.remarks == [result.gaps]
    assert "gaps in the concepts predict the label" in result.gaps
    monkeypatch.setattr(referring, "telling_gaps", lambda _: None)
    assert Reference(reference.task, reference.fitted, "train").accuracy(encoded.annotations) > 0.52


def test_the_classifier_still_reads_the_concepts_beside_such_gaps(knees):
    encoded, _, _, reference = knees
    training, scored = (
        samples._replace(
            concepts=samples.concepts.index_copy(
                1, torch.tensor([3]), (samples.label * samples.known[:, 3]).float()[:, None]
            )
        )
        for samples in (reference.fitted, encoded.annotations)
    )
    assert Reference(reference.task, training, "train").accuracy(scored.take(scored.known[:, 3])) > 0.97


def test_each_figure_has_its_own_count(knees):
    encoded, predictions, result, _ = knees
    complete, label = encoded.known.all(1).numpy(), predictions.label
    before, after = (predictions.predicted[name] == label for name in ("task_accuracy", "true_concepts"))
    assert result["true_concepts_complete"] == after[complete].mean()
    assert result["correction_gain"] == pytest.approx(after.mean() - before.mean())
    assert result["correction_gain_complete"] == pytest.approx(
        after[complete].mean() - before[complete].mean()
    )
    assert (result.counts["true_concepts_complete"], result.counts["true_concepts"]) == (complete.sum(), 1000)
    assert result.baselines["true_concepts_complete"] == np.bincount(label[complete]).max() / complete.sum()
    assert (result.curves.correctable, result.curves.cells) == (encoded.known.sum(), 4000)
    assert [concept.positives for concept in result.concepts] == (encoded.concepts > 0).sum(0).tolist()
    assert result.intervals.keys() == result.counts.keys()
    assert "in 500 groups" in (scores := shown(terminal._scores(result, "test")))
    assert f" {complete.sum()} " in scores
    assert f"{encoded.known.sum():,} of their 4,000" in shown(terminal._curves(result.curves, "accuracy"))
    assert f"{result.concepts[0].positives}/1,000" in shown(terminal._concepts(result.concepts, 1000))


def test_wrong_concepts_count_only_the_samples_that_have_a_donor():
    """A finding rules health out. Its absence rules nothing out, since most of the sick lack it."""
    label = (torch.arange(400) >= 80).long()
    truth = ((label == 1) & (torch.arange(400) % 3 == 0)).float()[:, None]
    result = score(linear(make_task(truth, label, 2), torch.ones(1, 2)), split_of(truth, label))
    assert (result.counts["wrong_concepts"], result.counts["random_concepts"]) == (80, 400)
    assert {result.counts["sensitivity"], result.counts["specificity"]} == {80, 320}


def test_right_answers_are_stored_group_by_group(knees):
    _, predictions, result, _ = knees
    right = predictions.predicted["task_accuracy"] == predictions.label
    stored = unpacked(result.right_answers["task_accuracy"], 1000)
    assert (
        np.bincount(result.group_numbers(), stored).tolist() == np.bincount(predictions.group, right).tolist()
    )


def test_every_class_is_in_every_draw_and_keeps_its_share(monkeypatch):
    monkeypatch.setattr(referring, "MOST_SAMPLES", 600)
    monkeypatch.setattr(swaps, "POOL_SAMPLES", 60)
    torch.manual_seed(0)
    label = torch.cat([torch.zeros(20_000), torch.arange(1, 32).repeat(8)]).long()[torch.randperm(20_248)]
    truth = (label[:, None] >> torch.arange(5) & 1).float() * (label != 1)[:, None]  # class 1 looks like 0
    reference = own_reference(make_task(truth, label, 32), encoded := split_of(truth, label))
    assert len(reference.fitted.label) == 600
    assert reference.answers(encoded.annotations).equal(label * (label != 1))
    assert reference.prior[0] == pytest.approx(20_000 / 20_248, abs=0.001)
    assert len(label[swaps.pool_of(label)].unique()) == 32


def test_the_probe_is_not_scored_on_the_patients_that_it_was_fitted_to():
    torch.manual_seed(0)
    group = torch.arange(1000) // 10
    truth, side = (torch.rand(100, 3) < 0.5).float()[group], torch.randn(100, 64)[group]
    task, encoded = make_task(truth, group % 2, 2), split_of(truth, group % 2, side)
    assert leaking.leakage(task, encoded)["probe_auroc"] > 0.95
    assert leaking.leakage(task, replace(encoded, group=group))["probe_auroc"] < 0.65


def test_the_worst_subgroup_is_neither_a_tiny_one_nor_a_matter_of_prevalence():
    generator = np.random.RandomState(0)
    views = np.repeat(["AP", "PA", "lateral", "oblique"], [1000, 1000, 1000, 4])
    label = (generator.rand(3004) < np.repeat([0.5, 0.1, 0.05, 0.5], [1000, 1000, 1000, 4])).astype(int)
    log_odds = label * np.repeat([2, 2, 1, -9], [1000, 1000, 1000, 4]) + generator.randn(3004) - 2
    chances = -np.logaddexp(0, [log_odds, -log_odds])
    found = subgroups(
        Predictions(label, chances, {"task_accuracy": 1 * (log_odds > 0)}, list, positive=1), views
    )
    ap, _, lateral, oblique = found.groups
    assert ap["task_accuracy"] < lateral["task_accuracy"]
    assert (found.worst, found.ranked_by, oblique.ranked) == ("lateral", "task_auroc", False)
    text = shown(terminal._subgroups("view", found))
    assert all(
        words in text for words in ("Samples AUROC", "not ranked", "worst group by task AUROC is lateral")
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            [*map(str, range(1, 101)), "", "n/a"],
            ["under 26", "26 to under 51", "51 to under 76", "76 and over", "(unknown)", "n/a"],
        ),
        (["0"] * 100 + [f"{dose / 10}" for dose in range(1, 20)], ["under 0.1", "0.1 and over"]),
        (list("1231"), ["1", "2", "3"]),
    ],
)
def test_many_numbers_are_binned(cells, expected):
    split = SimpleNamespace(
        manifest=SimpleNamespace(concepts=[Concept(name="a", group="a")]), columns={"age": cells}
    )
    label = np.zeros(len(cells), int)
    predictions = Predictions(label, np.zeros((2, len(cells))), {"task_accuracy": label}, list)
    assert [group.value for group in subgroups(predictions, subgroup_values(split, "age")).groups] == expected


@pytest.mark.parametrize(("names", "heading"), [("012", "as 0 1 2"), (["normal", "effusion"], "as (a) (b)")])
def test_the_confusion_matrix_never_heads_a_class_with_another_number(names, heading):
    assert heading in shown(
        terminal._confusion([ClassScores(name=name, samples=0, predicted_as={}) for name in names])
    )
