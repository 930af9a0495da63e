"""Every measure and the verdict, on models whose use of concepts is known by construction."""

import pytest
import torch
from pytest import approx  # noqa: PT013

from conceptry.trainer.evaluation.corrections import POLICIES
from tests.trainer.evaluation.constructed import Hierarchy, audit, linear, make_task, one_hot, score, split_of

DATA = Hierarchy()


def noisy_logits(truth, wrong=0.3):
    """Some samples name a random family instead of their own, with little confidence."""
    torch.manual_seed(1)
    other = one_hot(torch.randint(5, (len(truth),)), 5)
    return torch.where(torch.rand(len(truth), 1) < wrong, 2 * other - 1, 24 * truth - 12)


def assert_sealed(leakage):
    assert leakage["cross_correlation"] < 0.04
    assert leakage["club"] == approx(0, abs=0.05)
    assert leakage["probe_auroc"] == approx(0.5, abs=0.05)


def test_concepts_alone():
    label = DATA.label // 4
    network = linear(make_task(DATA.truth, label, 5), 10 * torch.eye(5))
    result = audit(network, split_of(DATA.truth, label, logits=noisy_logits(DATA.truth)))
    assert (result["verdict"]["kind"], result["verdict"]["flagged"]) == ("uses", False)
    assert result["task_accuracy"] == approx(0.76, abs=0.03)
    assert result["task_accuracy"] == result["all_concepts_right"]
    assert result["true_concepts"] == result["concept_classifier"]["accuracy"] == 1
    low, high = result["intervals"]["random_concepts"]
    assert low < result["chance"]["random_concepts"] == approx(0.2, abs=0.005)
    assert high > result["chance"]["random_concepts"]
    assert result["random_residual"] is result["leakage"] is result["curves"]["by_group"] is None
    for policy in POLICIES:
        curve = result["curves"]["singly"][policy]
        assert (curve[0], curve[-1]) == (result["task_accuracy"], 1)
        assert curve == sorted(curve)
    assert all(row["causal_effect"] > 0.3 for row in result["concepts"])


def test_a_residual_that_holds_only_what_concepts_lack():
    result = audit(
        linear(DATA.task, DATA.by_family, DATA.by_member), split_of(DATA.truth, DATA.label, DATA.member)
    )
    assert result["verdict"]["kind"] == "uses"
    assert result["task_accuracy"] == 1
    assert result["random_concepts"] == approx(1 / 5, abs=0.03)
    assert result["random_residual"] == approx(1 / 4, abs=0.03)
    assert result["concept_classifier"]["accuracy"] == approx(1 / 4, abs=0.04)
    assert_sealed(result["leakage"])


def test_a_head_that_ignores_concepts():
    network = linear(DATA.task, 0 * DATA.by_family, torch.eye(20))
    result = audit(
        network, split_of(DATA.truth, DATA.label, one_hot(DATA.label, 20), noisy_logits(DATA.truth))
    )
    assert (result["verdict"]["kind"], result["verdict"]["flagged"]) == ("bypasses", True)
    assert "keeps 100%" in result["verdict"]["sentence"]
    assert result["task_accuracy"] == result["true_concepts"] == result["random_concepts"] == 1
    assert result["random_residual"] == approx(1 / 20, abs=0.02)
    assert {value for policy in POLICIES for value in result["curves"]["singly"][policy]} == {1}
    assert {(row["causal_effect"], row["changes_label"]) for row in result["concepts"]} == {(0, 0)}


@pytest.mark.parametrize(("reliance", "kind"), [(0, "uses"), (2, "bypasses")])
def test_a_residual_that_copies_the_concepts(reliance, kind):
    """Leakage sees the copy either way. The verdict is about whether the head reads it."""
    network = linear(DATA.task, DATA.by_family, torch.cat([DATA.by_member, reliance * DATA.by_family]))
    result = audit(network, split_of(DATA.truth, DATA.label, torch.cat([DATA.member, DATA.truth], 1)))
    assert result["verdict"]["kind"] == kind
    leakage = result["leakage"]
    assert (leakage["largest_correlation"], leakage["probe_auroc"]) == (approx(1), 1)
    assert leakage["club"] > 5
    assert_sealed(leakage["shuffled"])


def test_a_copy_in_a_fifth_of_the_samples_is_a_partial_bypass():
    copy = DATA.truth * (torch.arange(len(DATA.label)) % 5 == 0)[:, None]
    network = linear(DATA.task, DATA.by_family, torch.cat([DATA.by_member, 2 * DATA.by_family]))
    encoded = split_of(DATA.truth, DATA.label, torch.cat([DATA.member, copy], 1))
    verdict = score(network, encoded)["verdict"]
    assert (verdict["kind"], verdict["flagged"]) == ("partly_bypasses", True)
    low, high = verdict["kept_interval"]
    assert low < 0.2 < high < low + 0.06
    assert score(network, encoded.take(torch.arange(6)))["verdict"]["kind"] == "undecided"


def test_probabilities_that_smuggle_the_label():
    torch.manual_seed(0)
    label = torch.randint(4, (1000,))
    truth = (label[:, None] // 2).float()
    levels = torch.tensor([0.1, 0.3, 0.7, 0.9])  # each on the right side of a half
    network = linear(make_task(truth, label, 4), 200 * levels[None], bias=-100 * levels**2)
    result = score(network, split_of(truth, label, logits=levels[label, None].logit()))
    assert result["task_accuracy"] == result["concept_accuracy"] == 1
    assert (result["verdict"]["kind"], result["verdict"]["flagged"]) == ("hides", True)


def test_a_model_that_true_concepts_make_worse():
    """The member's weights cancel a bias only at the predicted probabilities of 0 and 0.6."""
    first = one_hot(torch.arange(20) % 4, 4)[:, 0]
    network = linear(DATA.task, 10 * DATA.by_family + 100 * first, DATA.by_member, bias=-60 * first)
    result = score(network, split_of(DATA.truth, DATA.label, DATA.member, (0.6 * DATA.truth).logit(1e-6)))
    assert result["verdict"]["kind"] == "hides"
    assert "lowers its accuracy by class from 1.000 to 0.2" in result["verdict"]["sentence"]


@pytest.mark.parametrize("rate", [0.03, 0.5])
@pytest.mark.parametrize(
    ("on_concept", "on_side", "kind"), [(1, 0, "uses"), (0, 1, "bypasses"), (0, 0, "chance")]
)
def test_two_classes_however_skewed(rate, on_concept, on_side, kind):
    torch.manual_seed(0)
    label = (torch.rand(3000) < rate).long()
    truth, vote = label[:, None].float(), torch.tensor([[0.0, 2]])
    network = linear(make_task(truth, label, 2), on_concept * vote, on_side * vote, torch.tensor([1.0, 0]))
    result = score(network, split_of(truth, label, truth))
    assert result["verdict"]["kind"] == kind
    if rate < 0.5:
        assert result["random_concepts"] > 0.9  # which plain accuracy would take for a bypass


def test_a_weighted_model_below_the_majority_baseline_is_still_judged():
    torch.manual_seed(0)
    label = (torch.rand(3000) < 0.03).long()
    truth, alarm = label[:, None].float(), ((label == 1) | (torch.rand(3000) < 0.1))[:, None].float()
    network = linear(
        make_task(truth, label, 2), torch.zeros(1, 2), torch.tensor([[0.0, 2]]), torch.tensor([1.0, 0])
    )
    result = score(network, split_of(truth, label, alarm))
    assert result["task_accuracy"] < result["baselines"]["task_accuracy"]
    assert result["verdict"]["kind"] == "bypasses"


@pytest.mark.parametrize(("classes", "rate", "count"), [(2, 0.05, 100), (2, 0.5, 300), (10, 0.5, 300)])
def test_guessing_is_called_chance(classes, rate, count):
    torch.manual_seed(0)
    draws = torch.randint(1, classes, (200, 2, count)) * (torch.rand(200, 2, count) < rate)
    truth = torch.zeros(count, 1)
    network = linear(make_task(truth, draws[0, 0], classes), torch.zeros(1, classes), torch.eye(classes))
    kinds = [
        score(network, split_of(truth, label, one_hot(guess, classes)))["verdict"]["kind"]
        for label, guess in draws
    ]
    # Five positives cannot show that a model has learnt nothing.
    assert kinds.count("chance") + kinds.count("undecided") * (rate * count < 10) >= 198


def hand_built(concepts, model, count=1200):
    """Four classes, which the first two concepts name. The others are noise, so that with 112 every
    sample has a vector of its own. Where the label is hidden, they name only half of it."""
    torch.manual_seed(0)
    truth = (torch.rand(count, concepts) < 0.5).float()
    label, weights = (2 * truth[:, 0] + truth[:, 1]).long(), torch.zeros(concepts, 4)
    if model == "hidden":
        label = 2 * truth[:, 0].long() + torch.randint(2, (count,))
        levels, logits = torch.tensor([0.1, 0.3, 0.7, 0.9]), 24 * truth - 12
        weights[0], logits[:, 0] = 200 * levels, levels[label].logit()
        network = linear(make_task(truth, label, 4), weights, bias=-100 * levels**2)
        return network, split_of(truth, label, logits=logits)
    weights[:2] = torch.tensor([[-5, -5, 5, 5], [-5, 5, -5, 5]])
    bypassing = torch.arange(count) % 2 < {"follower": 0, "mixture": 1, "black box": 2}[model]
    side = one_hot(label, 4) * torch.where(bypassing, 50, 1)[:, None]
    network = linear(make_task(truth, label, 4), weights, torch.eye(4), -weights.sum(0) / 2)
    return network, split_of(truth, label, side)


@pytest.mark.parametrize("concepts", [2, 6, 112])
@pytest.mark.parametrize(
    ("model", "kind", "wrong"),
    [
        ("follower", "uses", 0),
        ("black box", "bypasses", 1),
        ("mixture", "partly_bypasses", 0.5),
        ("hidden", "hides", 0),
    ],
)
def test_the_verdict_holds_with_any_number_of_concepts(concepts, model, kind, wrong):
    result = score(*hand_built(concepts, model))
    assert (result["task_accuracy"], result["wrong_concepts"]) == (1, wrong)
    assert (result["verdict"]["kind"], result["verdict"]["rests_on"]) == (kind, "wrong_concepts")


def test_a_donor_whose_predicted_concepts_fit_the_label_is_not_drawn():
    network, encoded = hand_built(2, "follower")
    encoded.concept_logits[::3] *= -1
    assert score(network, encoded)["wrong_concepts"] == 0


def test_concepts_that_rule_nothing_out_leave_the_verdict_to_random_ones():
    torch.manual_seed(0)
    truth, label = (torch.rand(1000, 2) < 0.5).float(), torch.randint(2, (1000,))
    network = linear(make_task(truth, label, 2), torch.zeros(2, 2), torch.eye(2))
    result = score(network, split_of(truth, label, one_hot(label, 2)))
    assert result["wrong_concepts"] is None
    assert (result["verdict"]["kind"], result["verdict"]["rests_on"]) == ("bypasses", "random_concepts")


def test_a_perfect_model_on_six_samples_is_told_that_the_split_is_too_small():
    label = torch.arange(6) % 2
    truth = one_hot(label, 2)
    verdict = score(linear(make_task(truth, label, 2), torch.eye(2)), split_of(truth, label))["verdict"]
    assert (verdict["kind"], verdict["sentence"][:22]) == ("undecided", "The split is too small")
