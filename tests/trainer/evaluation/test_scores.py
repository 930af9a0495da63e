import json

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from conceptry.trainer.metrics.statistics import auroc, derangement, seeded_rows
from tests.trainer.evaluation.constructed import audit, linear, make_task, score, split_of

KINDS = ["binary", "binary", "binary", "graded", "continuous"]


@pytest.fixture(scope="module")
def mixed():
    """A hard, a soft, a never-present, a graded and a continuous concept; a fifth of the cells unknown."""
    torch.manual_seed(0)
    count = 1500  # more than one chunk
    truth = torch.stack(
        [
            (torch.rand(count) < 0.2).float(),
            torch.randint(5, (count,)) / 4,
            torch.zeros(count),
            torch.randint(4, (count,)).float(),
            50 + 10 * torch.randn(count),
        ],
        dim=1,
    )
    label = (truth[:, 3].long() + (torch.rand(count) < 0.3)) % 4  # the fifth class never occurs
    task = make_task(truth, label, 5, KINDS)
    network = linear(task, torch.randn(5, 5), torch.randn(2, 5))
    space = network.model.concepts
    logits = torch.where(space.binary, 3 * truth - 1.5, space.from_data(truth)) + torch.randn(count, 5)
    encoded = split_of(truth, label, torch.randn(count, 2), logits, torch.rand(count, 5) < 0.8)
    return network, encoded, audit(network, encoded)


def in_float64(network, encoded):
    """Predicted concepts in the data's units, and a function from such values to class probabilities."""
    task, head = network.config.task, network.model.head
    binary = np.array(KINDS) == "binary"
    mean, std = np.where(binary, 0, task.concept_mean), np.where(binary, 1, task.concept_std)
    logits = encoded.concept_logits.double().numpy()

    def probabilities(values, side=encoded.side):
        inputs = np.hstack([(values - mean) / std, side.double().numpy()])
        weights = np.exp(inputs @ head.weight.detach().double().numpy().T)
        return weights / weights.sum(1, keepdims=True)

    return np.where(binary, 1 / (1 + np.exp(-logits)), logits * std + mean), probabilities


def test_task_scores_match_scikit_learn(mixed):
    network, encoded, result = mixed
    values, probabilities = in_float64(network, encoded)
    predicted, label = probabilities(values), encoded.label.numpy()
    assert result["task_accuracy"] == reference.accuracy_score(label, predicted.argmax(1))
    assert result["task_f1"] == pytest.approx(reference.f1_score(label, predicted.argmax(1), average="macro"))
    assert result["task_loss"] == pytest.approx(
        reference.log_loss(label, predicted, labels=range(5)), rel=1e-5
    )
    areas = [reference.roc_auc_score(label == index, predicted[:, index]) for index in range(4)]
    assert result["task_auroc"] == pytest.approx(np.mean(areas), abs=1e-5)
    assert result["baselines"]["task_accuracy"] == np.bincount(label).max() / len(label)
    assert result["baselines"]["task_auroc"] == 0.5


def test_interventions_swap_one_channel_and_leave_unknown_concepts(mixed):
    network, encoded, result = mixed
    values, probabilities = in_float64(network, encoded)
    donors = derangement(len(encoded))
    expected = {
        "true_concepts": probabilities(np.where(encoded.known, encoded.concepts, values)),
        "random_concepts": probabilities(values[donors.numpy()]),
        "random_residual": probabilities(values, encoded.side[donors]),
    }
    for name, chances in expected.items():
        predicted, label = chances.argmax(1), encoded.label.numpy()
        assert result[name] == reference.accuracy_score(label, predicted)
        assert result["chance"][name] == pytest.approx((predicted[:, None] == label).mean())


def test_concept_scores_match_scikit_learn(mixed):
    network, encoded, result = mixed
    values, _ = in_float64(network, encoded)
    truth, known, table = encoded.concepts.numpy(), encoded.known.numpy(), result["concepts"]
    judged = known & np.array([True] * 4 + [False]) & (truth != 0.5)
    right = values.round() == truth.round()
    for index in range(4):
        assert table[index]["accuracy"] == pytest.approx(right[judged[:, index], index].mean())
    pairs = [(truth[judged[:, index], index] > 0.5, values[judged[:, index], index]) for index in range(3)]
    areas = [reference.roc_auc_score(*pair) for pair in pairs[:2]]
    assert [row["auroc"] for row in table] == [*map(pytest.approx, areas), None, None, None]
    assert result["concept_auroc"] == pytest.approx(np.mean(areas))
    assert result["concept_accuracy"] == pytest.approx(right[judged].mean())
    f1s = [reference.f1_score(positive, scores > 0.5) for positive, scores in pairs]
    assert result["concept_f1"] == pytest.approx(np.mean(f1s))
    assert result["all_concepts_right"] == pytest.approx((right | ~judged).all(1)[judged.any(1)].mean())
    cells = known[:, 3:]
    rmse = reference.root_mean_squared_error(truth[:, 3:][cells], values[:, 3:][cells])
    assert result["concept_rmse"] == pytest.approx(rmse, rel=1e-5)
    assert table[0]["baseline_accuracy"] == pytest.approx(1 - truth[known[:, 0], 0].mean())
    assert table[0]["known"] == known[:, 0].sum()

    observed, claimed = calibration_curve(*pairs[0], n_bins=10)
    counts = np.histogram(pairs[0][1], np.linspace(0, 1, 11))[0]
    error = np.average(abs(observed - claimed), weights=counts[counts > 0])
    assert table[0]["calibration_error"] == pytest.approx(error, rel=1e-5)


def test_causal_effects_match_a_direct_computation(mixed):
    network, encoded, result = mixed
    values, probabilities = in_float64(network, encoded)
    for index, row in enumerate(result["concepts"]):
        low, high, half = values.copy(), values.copy(), network.config.task.concept_std[index] / 2
        ends = (0, 1) if KINDS[index] == "binary" else (values[:, index] - half, values[:, index] + half)
        low[:, index], high[:, index] = ends
        low, high = probabilities(low), probabilities(high)
        assert row["causal_effect"] == pytest.approx(abs(low - high).sum(1).mean() / 2, abs=1e-5)
        assert row["changes_label"] == pytest.approx((low.argmax(1) != high.argmax(1)).mean())


def test_the_audit_extends_the_headline_and_leaves_no_trace(mixed):
    network, encoded, result = mixed
    network.train()
    weights, random_state = (
        {name: weight.clone() for name, weight in network.state_dict().items()},
        torch.get_rng_state(),
    )
    again = audit(network, encoded)
    assert network.training
    assert all(weight.requires_grad for weight in network.parameters())
    assert all(weight.equal(weights[name]) for name, weight in network.state_dict().items())
    assert torch.get_rng_state().equal(random_state)
    assert again | {"cost": None} == result | {"cost": None}
    assert score(network, encoded).items() <= result.items()


def test_cost_counts_weights_and_products(mixed):
    cost = mixed[2]["cost"]
    products = 3 * 5 + 3 * 2 + 7 * 5  # concepts, residual, head
    assert (cost["parameters"], cost["flops"]) == (products + 5 + 5, 2 * products)
    assert cost["latency_ms"] > 0
    assert not cost["includes_backbone"]


@pytest.mark.parametrize(("count", "known"), [(1, True), (2, True), (30, False)])
def test_what_is_undefined_is_null(count, known):
    truth, label = torch.ones(count, 2), torch.zeros(count, dtype=torch.long)
    network = linear(make_task(truth, label, 2), torch.eye(2), torch.eye(2))
    encoded = split_of(truth, label, torch.zeros(count, 2), known=torch.full((count, 2), known))
    result = json.loads(json.dumps(audit(network, encoded), allow_nan=False))
    assert result["concept_auroc"] is result["task_auroc"] is None
    assert (result["random_concepts"] is None) == (count == 1)
    assert (result["concept_accuracy"] is None) == (not known)
    assert result["verdict"]["kind"] == "undecided"


def test_outputs_that_are_not_finite_give_no_loss():
    truth, label = torch.eye(2).repeat(15, 1), torch.arange(30) % 2
    network = linear(make_task(truth, label, 2), torch.eye(2), torch.eye(2))
    encoded = split_of(truth, label, torch.full((30, 2), torch.nan), torch.full((30, 2), torch.nan))
    assert json.loads(json.dumps(audit(network, encoded), allow_nan=False))["task_loss"] is None


def test_auroc_counts_ties_as_half():
    generator = np.random.RandomState(0)
    scores, positive = generator.randint(4, size=200), generator.rand(200) < 0.3
    assert auroc(scores, positive) == pytest.approx(reference.roc_auc_score(positive, scores))


@pytest.mark.parametrize("count", [2, 3, 1000])
def test_every_sample_donates_once_and_never_to_itself(count):
    donors = derangement(count)
    assert sorted(donors.tolist()) == list(range(count))
    assert (donors != torch.arange(count)).all()


def test_a_smaller_draw_lies_inside_a_larger_one():
    assert seeded_rows(1000, 10).tolist() == seeded_rows(1000, 50)[:10].tolist()
    assert sorted(seeded_rows(7, 50).tolist()) == list(range(7))
