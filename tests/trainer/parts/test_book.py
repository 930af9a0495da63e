"""No vector that a model stores is an individual's annotations."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import conceptry
from conceptry.shards.format.source import Concept
from conceptry.trainer.models.codebook import ClassBranch
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.book import concept_vectors
from conceptry.trainer.parts.task import ConceptSpace, Task
from tests.running import assert_identical_runs, run
from tests.shards.data import write

WIDTH = 4


def annotated(rows):
    """Each row is (cells as text with ? for unknown, label, group, copies)."""
    rows = [row[:3] for row in rows for _ in range(row[3])]
    concepts = torch.tensor([[cell == "1" for cell in cells] for cells, _, _ in rows]).float()
    known = torch.tensor([[cell != "?" for cell in cells] for cells, _, _ in rows])
    label = torch.tensor([label for _, label, _ in rows])
    group = torch.tensor([at + 100 if group is None else group for at, (*_, group) in enumerate(rows)])
    task = Task(
        concepts=[Concept(name=str(at), group=str(at)) for at in range(WIDTH)],
        classes=list(map(str, range(int(label.max()) + 1))),
        concept_mean=[0.5] * WIDTH,
        concept_std=[0.5] * WIDTH,
        class_counts=label[label >= 0].bincount().tolist(),
    )
    return ConceptSpace(task), Annotations(concepts, known, label, group), task.class_counts


def stored(rows):
    vectors = concept_vectors(*annotated(rows))
    return {"".join(str(int(cell)) for cell in row) for row in vectors.values[vectors.storable]}


MIXED_CLASS = [("1100", 0, None, 5), ("1010", 0, None, 4)]


@pytest.mark.parametrize(
    ("rows", "more"),
    [
        ([], set()),
        ([("1010", -1, None, 1)], {"1010"}),
        ([("0001", 1, None, 2)], {"0001"}),
        ([("0001", 1, None, 2), ("0011", 1, None, 1)], set()),
        ([("0111", 0, 7, 9)], set()),
        ([("0111", 1, None, 1), ("????", 1, None, 30)], set()),
        ([("0111", 1, None, 1), ("0???", 1, None, 30)], set()),
        ([("01??", 1, None, 5), ("??11", 1, None, 5)], {"0111"}),
    ],
    ids=[
        "four are too few",
        "an unlabelled sample counts",
        "a whole class",
        "most of a class",
        "nine images of one patient",
        "the only annotated member of a class",
        "one sample that fills the gaps of thirty",
        "five witnesses for each cell",
    ],
)
def test_a_vector_needs_five_people_or_a_whole_class(rows, more):
    assert stored(MIXED_CLASS + rows) == {"1100", *more}


def test_concepts_that_are_given_for_each_class_need_no_five_annotated_members():
    vectors = [f"{number:04b}" for number in range(6)]
    rows = [(cells, label, None, 2) for label, cells in enumerate(vectors)]
    assert stored(rows + [("????", label, None, 20) for label in range(6)]) == set(vectors)


def test_the_class_branch_keeps_no_rates_of_a_few_members():
    branch = ClassBranch(2, 0, WIDTH, 3)
    branch.fit(*annotated([*MIXED_CLASS, ("0111", 1, None, 1), ("????", 1, None, 9), ("0001", 2, None, 2)]))
    overall, whole_class = torch.tensor([9, 6, 5, 3]) / 12, torch.tensor([0.0, 0, 0, 1])
    torch.testing.assert_close(branch.rates[1:], torch.stack([overall, whole_class]), rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Shards in which every sample has its own vector of 112 concepts."""
    random = np.random.default_rng(0)
    means, samples = random.random((3, 112)) < 0.5, []
    for at in range(100):
        concepts = np.float32(means[at % 3] ^ (random.random(112) < 0.1))
        pixels = np.uint8(random.random((8, 8)) * 80 + 80 * (at % 3))
        split = ("train", "train", "train", "val", "test")[at % 5]
        samples.append(conceptry.Sample(str(at), pixels, at % 3, concepts, split))
    concepts = [Concept(name=f"c{at}", group=f"c{at}") for at in range(112)]
    source = conceptry.Source("noisy", concepts, list("abc"), samples)
    return write(source, tmp_path_factory.mktemp("noisy") / "shards")


def test_a_model_of_noisy_concepts_has_an_empty_book_and_still_resumes_and_obeys(noisy, tmp_path, caplog):
    caplog.set_level("INFO", "conceptry")
    for name, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
        keys = {"train.batch_size": 20, "train.max_steps": steps}
        trained = run("digits-codebook", noisy.location, tmp_path / name, keys)
    assert_identical_runs(tmp_path / "whole", trained.path)
    assert load_file(trained.model_file)["model.book"].shape == (0, 112)
    assert "model.class_branch.rates" in load_file(trained.model_file)  # which takes the book's place
    assert caplog.text.index("only 0% of the training samples") < caplog.text.index("Training codebook")
    scores = trained.metrics()["test"]
    assert (scores["book_coverage"], scores["true_concepts"]) == (0, 1)
