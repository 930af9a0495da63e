import pytest
import torch

from conceptry.shards.format.source import Concept
from conceptry.trainer.migrations.config import migrated_config
from conceptry.trainer.parts.gates import Gates

CONCEPTS = [
    Concept(name="seen", group="seen"),
    Concept(name="grade", group="grade", kind="graded", levels=(0, 1, 2, 4)),
    Concept(name="side", group="side", kind="graded", levels=(1, 2)),
    Concept(name="length", group="length", kind="continuous"),
]
ACTIVATIONS = torch.tensor([[0.25, -7.0, -8.0, -1.5]] * 2)
VALUES = torch.tensor([[0.25, 2.5, 1.0, 40.0], [0.25, -0.3, 2.6, 40.0]])


@pytest.mark.parametrize(
    ("kind", "graded"),
    [
        ("thresholds", [[[1, 1, 0.25], [0, 0, 0]], [[0, 0, 0], [1, 0, 0]]]),
        ("grades", [[[0, 0, 0.75, 0.25], [1, 0, 0, 0]], [[1, 0, 0, 0], [0, 1, 0, 0]]]),
        ("value", [[[-7], [-8]]] * 2),
    ],
)
def test_a_grade_opens_its_gates_and_other_concepts_have_one(kind, graded):
    gates = Gates(CONCEPTS, kind)(ACTIVATIONS, VALUES)
    assert gates[:, 1:3].tolist() == graded
    assert gates[:, [0, 3], 0].equal(ACTIVATIONS[:, [0, 3]])
    assert not gates[:, [0, 3], 1:].any()


def test_a_long_scale_has_ten_steps():
    score = Concept(name="score", group="score", kind="graded", levels=tuple(range(101)))
    assert (
        Gates([score], "thresholds")(torch.zeros(1, 1), torch.tensor([[25.0]])).flatten().tolist()
        == [1, 1, 0.5] + [0] * 7
    )


def test_a_stored_eecbm_keeps_its_single_gate():
    stored = {"model.name": "eecbm", "model.energy_penalty": 0.1, "model.probability_branch": True}
    assert migrated_config(stored)["model.gate"] == "value"
    assert "model.gate" not in migrated_config({"model.name": "cem"})
