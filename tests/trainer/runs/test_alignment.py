"""An external set is scored by a model's names, however its own table spelled them."""

import numpy as np
import pytest
import torch

import conceptry
from conceptry.shards.format.source import Concept
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.alignment import Alignment
from conceptry.trainer.runs.renaming import renamed
from conceptry.utils.errors import UserError
from tests.shards.data import write


def concepts(names):
    return [Concept(name=name, group=name.partition("::")[0]) for name in names]


def aligned(
    folder, ours, theirs, our_concepts=("a",), their_concepts=("a",), values=((0,), (1,)), renames=None
):
    """The labels and concepts of two samples, which have their first two classes."""
    samples = [
        conceptry.Sample(str(at), np.full((4, 4), at, np.uint8), at, np.float32(values[at]), "test")
        for at in range(2)
    ]
    shards = write(conceptry.Source("theirs", concepts(their_concepts), theirs, samples), folder)
    task = Task(
        concepts=concepts(our_concepts),
        classes=ours,
        concept_mean=[0.5] * len(our_concepts),
        concept_std=[0.5] * len(our_concepts),
        class_counts=[1] * len(ours),
        categorical=["a"] * (len(our_concepts) > 1),
    )
    split = shards.split("test")
    arrays = (
        torch.from_numpy(array[split.labels.argsort()])
        for array in (split.concepts, split.known, split.labels)
    )
    batch = Alignment.between(renamed(shards, task, renames), task)(
        Batch(torch.empty(0), *arrays, torch.arange(2))
    )
    return [ours[label] for label in batch.label], batch.concepts.tolist()


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (["no", "unsure", "yes"], ["0", "1"], ["no", "yes"]),
        (["0", "1"], ["True", "False"], ["1", "0"]),
        (["Dog", "Cat"], ["cat", "dog"], ["Cat", "Dog"]),
        (["A", "a"], ["a", "A"], ["a", "A"]),
    ],
)
def test_classes_match_across_letter_case_and_words_for_yes_and_no(tmp_path, ours, theirs, expected):
    assert aligned(tmp_path, ours, theirs)[0] == expected


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(["AA", "Aa", "b"], ["aa", "b"]), (["aa", "b"], ["AA", "Aa"]), (["aa", "b"], ["aa", "Aa"])],
)
def test_no_two_classes_are_merged_and_none_is_guessed(tmp_path, ours, theirs):
    with pytest.raises(UserError, match="which the model lacks"):
        aligned(tmp_path, ours, theirs)


@pytest.mark.parametrize(("values", "second"), [([[0], [1]], [0, 0, 1]), ([[0], [np.nan]], [0, 0, 0])])
def test_a_binary_concept_answers_a_categorical_one_that_also_has_unsure(tmp_path, values, second):
    ours = ["a::no", "a::unsure", "a::yes"]
    assert aligned(tmp_path, ["x", "y"], ["x", "y"], ours, ["a"], values)[1] == [[1, 0, 0], second]


def test_a_categorical_concept_and_its_values_are_renamed_but_never_merged(tmp_path):
    def concepts_under(folder, theirs, renames):
        given = ["x", "y"], ["x", "y"], ["a::low", "a::high"], theirs, [[1, 0], [0, 1]]
        return aligned(tmp_path / folder, *given, renames)[1]

    assert concepts_under("whole", ["b::high", "b::low"], {"b": "a"}) == [[0, 1], [1, 0]]
    assert concepts_under("value", ["A::up", "A::low"], {"A::up": "a::high", "A": "a"}) == [[0, 1], [1, 0]]
    assert concepts_under("aside", ["a::up", "a::low"], {"a": ""}) == [[0, 0], [0, 0]]
    with pytest.raises(UserError, match="with no value of 'a'"):
        concepts_under("merged", ["a::up", "a::high"], {"a::up": "a::high"})
