from hypothesis import given, settings
from hypothesis import strategies as st

from conceptry.tune.objective import Objective
from tests.tune.searches import finish, planned, write_search

TWO_GOALS = ["max task_accuracy", "min val_random_concepts"]


def scored(*pairs):
    return {
        at: {"task_accuracy": accuracy, "random_concepts": other}
        for at, (accuracy, other) in enumerate(pairs)
    }


def test_a_constraint_excludes_the_most_accurate():
    candidates = scored((0.9, 0.5), (0.8, 0.1), (0.7, 0.05), (0.6, 0.01))
    strict = Objective.parse(["max task_accuracy"], ["random_concepts < 0.1"])
    assert strict.front(candidates) == [2]
    assert strict.ranking(candidates) == [2, 3, 1, 0]
    assert Objective.parse(["max task_accuracy"], ["random_concepts<=.1"]).front(candidates) == [1]
    assert Objective.parse(["max task_accuracy"], ["random_concepts < 1e-3"]).front(candidates) == []


def test_an_undefined_metric_does_not_compete():
    assert Objective.parse(TWO_GOALS).front(scored((0.9, None), (0.1, 0.9))) == [1]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=10))
def test_the_front_is_what_nothing_dominates(pairs):
    def dominated(candidate):
        return any(
            other != candidate and other[0] >= candidate[0] and other[1] <= candidate[1] for other in pairs
        )

    front = Objective.parse(TWO_GOALS).front(scored(*pairs))
    assert sorted(front) == [at for at, pair in enumerate(pairs) if not dominated(pair)]
    assert [pairs[at][0] for at in front] == sorted((pairs[at][0] for at in front), reverse=True)


def test_under_a_chosen_threshold_the_default_goal_is_balanced_accuracy(digits, screened, tmp_path):
    def objective(data, search, **config):
        path = write_search(tmp_path, data, {"space": {"train.epochs": [1, 2]}, **search}, **config)
        return str(planned(path).spec.objective)

    assert objective(screened, {}) == "max balanced_accuracy"
    assert objective(screened, {"objective": "max task_accuracy"}) == "max task_accuracy"
    assert objective(screened, {}, **{"train.threshold": None}) == "max task_accuracy"
    assert objective(digits, {}) == "max task_accuracy"


def test_a_shipped_search_follows_the_threshold_unless_it_began_with_plain_accuracy(screened, tmp_path):
    def opened(name, **keys):
        return planned("digits", {"data.path": str(screened), "search.dir": str(tmp_path / name), **keys})

    for name, keys, goal in (
        ("new", {}, "balanced_accuracy"),
        ("begun", {"search.objective": TWO_GOALS}, "task_accuracy"),
    ):
        folder = opened(name, **keys)
        finish(folder.trials[0], {"task_accuracy": 0.5})
        folder.save()
        for found in (folder, opened(name)):
            assert str(found.spec.objective) == f"max {goal} and min random_concepts"
