"""The elastic-net path, the models that use it, and the audit's random control."""

import itertools

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

import conceptry
from conceptry.shards.sources.feature_table import read_own_features
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.parts.elastic_net import (
    L1_SHARE,
    Problem,
    effective_concepts,
    first_penalty,
    solve,
)
from conceptry.trainer.parts.sparse_head import (
    EXCHANGED_VARIANCE,
    LEAST_VARIANCE,
    LOGIT_VARIANCE,
    Sparsity,
    exchange_gains,
    fit_sparse,
)
from conceptry.utils.errors import UserError
from tests.running import run


@pytest.fixture(scope="module")
def problem():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(300, 12)) @ random.normal(size=(12, 12)) + 3
    label = (inputs[:, :3] + 3 * random.normal(size=(300, 3))).argmax(1)
    return Problem.of(torch.tensor(inputs), torch.tensor(label), torch.tensor(random.uniform(1, 3, 300)))


def test_the_solution_is_scikit_learns(problem):
    penalty = 0.02
    ours = solve(problem, problem.start(3), L1_SHARE * penalty, (1 - L1_SHARE) * penalty, 1e-9)
    theirs = LogisticRegression(
        C=1 / (300 * penalty), l1_ratio=L1_SHARE, solver="saga", tol=1e-10, max_iter=9999
    )
    theirs.set_params(**{"penalty": "elasticnet"} if theirs.get_params().get("penalty") == "l2" else {})
    theirs.fit(problem.inputs[:, :-1], problem.label, 300 * problem.shares.numpy())
    assert ours[:, :-1].numpy() == pytest.approx(theirs.coef_, abs=1e-5)
    assert 0 < effective_concepts(ours[:, :-1]) < 8


def test_the_path_starts_where_the_first_weight_appears(problem):
    errors = np.eye(3)[problem.label] - np.bincount(problem.label, problem.shares)
    largest = np.abs((problem.shares.numpy()[:, None] * errors).T @ problem.inputs[:, :-1].numpy()).max()
    assert L1_SHARE * first_penalty(problem, 3) == pytest.approx(largest)
    above, below = (solve(problem, problem.start(3), largest * factor, 0, 1e-9) for factor in (1.001, 0.99))
    assert (int(above[:, :-1].count_nonzero()), int(below[:, :-1].count_nonzero())) == (0, 1)


@pytest.mark.parametrize("exchanges", [False, True])
@pytest.mark.parametrize("per_class", [1, 2, 5])
def test_the_path_ends_at_the_number_asked_for(problem, per_class, exchanges):
    assert effective_concepts(fit_sparse(problem, 3, Sparsity(per_class, exchanges))[:, :-1]) == per_class


@pytest.mark.parametrize("exchanges", [False, True])
def test_the_chosen_weights_are_fitted_again_with_a_ridge_alone(problem, monkeypatch, exchanges):
    monkeypatch.setattr("conceptry.trainer.parts.sparse_head.MOST_SWEEPS", 40)
    solution, inputs = fit_sparse(problem, 3, Sparsity(2, exchanges)).numpy(), problem.inputs.numpy()
    errors = softmax(inputs @ solution.T, axis=1) - np.eye(3)[problem.label]
    gradient, weight = ((problem.shares.numpy()[:, None] * errors).T @ inputs)[:, :-1], solution[:, :-1]
    correlations = np.cov(inputs[:, :-1].T, aweights=problem.shares.numpy(), bias=True)
    lenient = sqrtm(correlations + LEAST_VARIANCE * np.eye(12)) / EXCHANGED_VARIANCE
    ridge = 2 / problem.samples * (lenient if exchanges else np.eye(12) / LOGIT_VARIANCE)
    assert np.abs(gradient + weight @ ridge)[weight != 0].max() < 2e-4
    assert np.abs(gradient)[weight == 0].max() > 1e-2  # so the others were held at 0


def test_an_exchange_gains_what_solving_again_would():
    random = np.random.default_rng(0)
    roots, linear, used = random.normal(size=(20, 7)), random.normal(size=7), [5, 0, 3]
    hessian = roots.T @ roots

    def least(columns):
        return -linear[columns] @ np.linalg.solve(hessian[np.ix_(columns, columns)], linear[columns]) / 2

    gains = exchange_gains(*map(torch.tensor, (hessian[used], np.diag(hessian).copy(), linear, used)))
    for place, column in itertools.product(range(3), range(7)):
        exchanged = [*used[:place], column, *used[place + 1 :]]
        expected = -np.inf if column in used else least(used) - least(exchanged)
        assert float(gains[place, column]) == pytest.approx(expected)


def test_exchanges_find_the_pair_that_the_path_passes_over():
    """Concept 1 says nothing alone, and cancels the noise in concept 0. The rest echo the signal, faintly."""
    random = np.random.default_rng(0)
    signal, noise = random.normal(size=(2, 2000, 1))
    inputs = np.hstack([signal + noise, noise, signal + 1.5 * random.normal(size=(2000, 3))])
    label = torch.tensor(signal[:, 0] > 0).long()
    problem = Problem.of(torch.tensor(inputs), label, torch.ones(2000))
    path, exchanged = (fit_sparse(problem, 2, Sparsity(2, exchanges)) for exchanges in (False, True))
    assert not path[:, 1].any()
    assert ((problem.inputs @ exchanged.T).argmax(1) == label).double().mean() > 0.97


@pytest.mark.parametrize("exchanges", [False, True])
def test_constant_columns_an_absent_class_and_too_few_concepts(exchanges):
    label = torch.arange(40) % 2
    problem = Problem.of(torch.stack([torch.full((40,), 0.1), 5.0 * label], 1), label, torch.ones(40))
    weight, bias = problem.in_data_units(fit_sparse(problem, 3, Sparsity(9, exchanges)))
    assert weight[:, 0].tolist() == [0, 0, 0]
    assert (torch.tensor([[0.1, 0], [0.1, 5]]) @ weight.T + bias).argmax(1).tolist() == [0, 1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A class is the largest of 4 features among 40. Concepts `c0` to `c3` are those, and the rest others."""
    folder, features = tmp_path_factory.mktemp("sparse"), np.random.default_rng(0).normal(size=(900, 40))
    rows = [
        ",".join([f"class {row[:4].argmax()}", *(f"{value:.3f}" for value in row[:12])]) for row in features
    ]
    (folder / "t.csv").write_text("\n".join([",".join(["label", *(f"c{at}" for at in range(12))]), *rows]))
    np.save(folder / "x.npy", features)
    options = TableOptions(continuous=[f"c{at}" for at in range(12)])
    write_shards(
        read_own_features([folder / "t.csv"], [folder / "x.npy"], options), folder / "s", progress=False
    )
    return folder / "s"


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"model.mode": "sequential"},
        {"model.name": "crbm"},
        {"model.name": "codebook"},
        {"model.head_exchanges": True},
    ],
    ids=str,
)
def test_a_sparse_head_finds_each_classs_concept_and_beats_random_directions(data, tmp_path, keys):
    run("phrases-cbm", data, tmp_path, {"model.head_concepts": 1, "train.lr": 0.01} | keys)
    head = conceptry.evaluate(tmp_path)["concept_head"]
    assert {name: list(weights) for name, weights in head["weights"].items()} == {
        f"class {at}": [f"c{at}"] for at in range(4)
    }
    control = head["control"]
    assert (head["effective_concepts"], control["effective_concepts"], control["directions"]) == (1, 1, 12)
    assert (head["accuracy"] > 0.75, control["accuracy"] < 0.5, control["beaten"]) == (True, True, True)


def test_the_user_is_told_when_random_directions_do_as_well(data, tmp_path):
    run("phrases-cbm", data, tmp_path / "poor", {"data.concepts": [f"c{at}" for at in range(4, 12)]})
    assert "The concepts do no better than random ones" in conceptry.report(tmp_path / "poor").read_text()


def test_a_dense_head_gets_a_dense_control_only_among_many_concepts(data, tmp_path, monkeypatch):
    run("phrases-cbm", data, tmp_path, {"model.head_concepts": None, "train.epochs": 2})
    assert conceptry.evaluate(tmp_path)["concept_head"]["control"] is None
    monkeypatch.setattr("conceptry.trainer.evaluation.concept_head.MANY_CONCEPTS", 12)
    head = conceptry.evaluate(tmp_path)["concept_head"]
    assert (head["effective_concepts"], head["control"]["effective_concepts"]) == (12, 12)
    assert 0.35 < head["control"]["accuracy"] < 0.7  # 12 directions hold three tenths of the 40 features


@pytest.mark.parametrize(
    "keys",
    [{"mode": "joint"}, {"head_layers": 2}, {"name": "crbm", "disentangler.name": "iternorm"}],
    ids=str,
)
def test_heads_that_cannot_be_sparse_are_refused(keys):
    with pytest.raises(UserError, match="head_concepts needs"):
        load_config("phrases-cbm", {f"model.{key}": value for key, value in keys.items()})


def test_exchanges_are_refused_for_a_dense_head():
    with pytest.raises(UserError, match="head_exchanges needs head_concepts"):
        load_config("phrases-cbm", {"model.head_concepts": None, "model.head_exchanges": True})
