import math
import random
import statistics
from collections import Counter

import pytest

from conceptry.tune.channel import Status
from conceptry.tune.spec import Axis
from tests.tune.searches import planned, write_search


def test_variants_that_set_an_axis_run_once(digits, tmp_path):
    search = {
        "variants": {
            "bottleneck": {"model.residual_size": 0},
            "plain": None,
            "again": {"model.head_layers": 1},
        },
        "space": {"model": {"residual_size": {"grid": [1, 2, "2"]}}},
    }
    groups = planned(write_search(tmp_path, digits, search)).groups
    found = [(group.setting.variant, group.values["model.residual_size"]) for group in groups]
    assert found == [("bottleneck", 0), ("plain", 1), ("plain", 2)]


@pytest.mark.parametrize(
    "models",
    [
        {"variants": {name: {"base": f"digits-{name}"} for name in ("cbm", "crbm", "eecbm")}, "space": {}},
        {"space": {"model.name": ["cbm", "crbm", "eecbm"]}},
    ],
)
def test_an_axis_applies_to_the_models_that_have_its_key(models, digits, tmp_path):
    space = models["space"] | {"model.residual_size": [1, 2], "model.lambda_e": [0, 1]}
    groups = planned(write_search(tmp_path, digits, models | {"space": space})).groups
    assert [group.values for group in groups] == [
        {"model.name": "cbm"},
        {"model.name": "crbm", "model.residual_size": 1},
        {"model.name": "crbm", "model.residual_size": 2},
        {"model.name": "eecbm", "model.lambda_e": 0},
        {"model.name": "eecbm", "model.lambda_e": 1},
    ]


def test_draws_take_turns_over_the_grid_and_a_larger_budget_keeps_them(digits, tmp_path):
    space = {
        "model.disentangler.name": ["none", "hsic"],
        "model.residual_size": {"loguniform": [1, 64]},
        "train.lr": {"uniform": ["1e-3", 1]},
    }
    path = write_search(tmp_path, digits, {"space": space, "trials": 7, "seeds": [3, 4]})
    few, many = planned(path), planned(path, {"search.trials": 12})
    assert [group.setting for group in few.groups] == [group.setting for group in many.groups[:3]]
    assert [group.values["model.disentangler.name"] for group in many.groups] == ["none", "hsic"] * 3
    assert {type(group.setting.values["model.residual_size"]) for group in many.groups} == {int}
    assert len({group.values["train.lr"] for group in many.groups}) == 6
    assert [trial.seed for trial in few.trials] == [3, 4] * 3


def test_ranges_have_their_distributions():
    generator = random.Random(0)
    logs = [math.log10(Axis("loguniform", (1e-4, 1)).draw(generator)) for _ in range(3000)]
    assert statistics.quantiles(logs, n=4) == pytest.approx([-3, -2, -1], abs=0.12)
    counts = Counter(Axis("uniform", (1, 3), whole=True).draw(generator) for _ in range(3000))
    assert counts == pytest.approx({1: 1000, 2: 1000, 3: 1000}, abs=100)


@pytest.mark.parametrize("sampler", ["random", "optuna"])
def test_choices_run_out_instead_of_repeating(sampler, digits, tmp_path):
    search = {"space": {"model.residual_size": {"choice": [1, 2, 4]}}, "trials": 50, "sampler": sampler}
    folder = planned(write_search(tmp_path, digits, search))
    while folder.grow():
        pass
    assert sorted(group.values["model.residual_size"] for group in folder.groups) == [1, 2, 4]
    assert folder.settings_left == 0


def test_optuna_closes_in_on_the_best_that_meets_the_constraint(digits, tmp_path):
    """Accuracy rises with the momentum, the constraint fails above 0.3, and above 0.7 trials diverge."""
    search = {
        "space": {"train.momentum": {"uniform": [0, 0.99]}, "model.head_layers": [1, 2]},
        "trials": 60,
        "sampler": "optuna",
        "constraints": "random_concepts < 0.3",
    }
    folder = planned(write_search(tmp_path, digits, search))
    while folder.grow():
        (trial,), momentum = folder.groups[-1].trials, folder.groups[-1].values["train.momentum"]
        trial.complete({"val": {"task_accuracy": momentum, "random_concepts": momentum}, "test": None})
        if momentum > 0.7:
            trial.status = Status.DIVERGED
    late = [group.values["train.momentum"] for group in folder.groups[30:]]
    assert sum(0.15 < momentum < 0.4 for momentum in late) >= 15  # chance would give 7 or 8
    assert [group.values["model.head_layers"] for group in folder.groups] == [1, 2] * 30
