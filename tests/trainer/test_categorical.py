"""Categorical concepts, from the loss to the export."""

import json

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from sklearn.metrics import f1_score

import conceptry
from conceptry.shards.format.source import Concept
from conceptry.shards.loading.batch import Batch
from conceptry.shards.reader import ShardSet
from conceptry.trainer.cli.predict import predict
from conceptry.trainer.evaluation.evaluate import evaluate
from conceptry.trainer.inference.export import export
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.task import ConceptSpace, Task
from tests.running import run

NAMES = ["a::x", "b::u", "a::y", "lone", "a::z", "b::v"]
TASK = Task(
    concepts=[Concept(name=name, group=name.partition("::")[0]) for name in NAMES],
    classes=["0", "1"],
    concept_mean=[0.5, 0.2, 0.25, 0.5, 0.25, 0.8],
    concept_std=[0.5] * 6,
    class_counts=[1, 1],
    categorical=["a", "b"],
)
A, B = [0, 2, 4], [1, 5]


@pytest.mark.parametrize("weighting", ["none", "balanced"])
def test_the_loss_is_a_cross_entropy_for_each_concept(weighting):
    torch.manual_seed(0)
    logits, truth = torch.randn(2, 6), torch.tensor([[0.0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1]])
    known = torch.tensor([[True] * 6, [False, True, False, True, False, True]])
    batch, exact = (
        Batch(logits, truth, known, torch.tensor([1, -1]), torch.arange(2)),
        logits.double().numpy(),
    )
    y, u, v = (1 / 0.75, 1 / 0.4, 1 / 1.6) if weighting == "balanced" else (1, 1, 1)
    total = (
        -y * log_softmax(exact[0, A])[1] - u * log_softmax(exact[0, B])[0] - v * log_softmax(exact[1, B])[1]
    )
    total += np.logaddexp(0, -exact[0, 3]) + np.logaddexp(0, exact[1, 3])
    criterion = Criterion(TASK, concept_weights=weighting)
    assert float(criterion.concepts(logits, batch)) == pytest.approx(total / 12, rel=1e-5)
    assert float(criterion.label(logits[:, :2], batch)) == pytest.approx(
        -log_softmax(exact[0, :2])[1] / 2, rel=1e-5
    )


def test_any_correction_leaves_a_sum_of_one():
    torch.manual_seed(0)
    space, logits, mask = ConceptSpace(TASK), 30 * torch.randn(4000, 6), torch.rand(4000, 6) < 0.5
    values = torch.tensor([0, 0.3, 1, 7, -1])[torch.randint(5, (4000, 6))].where(mask, torch.nan)
    corrected = space.corrected(logits, mask, values)
    for group in (A, B):
        assert corrected[:, group].min() >= 0
        torch.testing.assert_close(corrected[:, group].sum(1), torch.ones(4000))
    odds, first = torch.tensor([[1.0, 1, 1, 1, 3, 1]]), torch.arange(6)[None] == 0
    for value, expected in ((1, [1, 0, 0]), (0, [0, 0.25, 0.75]), (0.6, [0.6, 0.1, 0.3])):
        assert space.corrected(odds.log(), first, value * torch.ones(1, 6))[0, A].tolist() == pytest.approx(
            expected
        )


@pytest.fixture(scope="module")
def image(worded, tmp_path_factory):
    ShardSet(worded).split("test").image(0).save(path := tmp_path_factory.mktemp("image") / "digit.png")
    return path


@pytest.mark.parametrize("model", [*BUILT_IN, "cbm-bool", "eecbm-sealed"])
def test_every_model_learns_them_and_corrects_them_as_one(worded, image, tmp_path, model):
    keys = {"train.epochs": 5, "train.validate_every": 5, "train.monitor": "last"}
    test = run(f"digits-{model}", worded, tmp_path, keys).metrics()["test"]
    assert test["concept_accuracy"] > test["baselines"]["concept_accuracy"] + 0.1
    loaded = conceptry.load(tmp_path)
    for settings in ({"third": "B", "size": "very high"}, {"third::b": 1, "size::low": 0}):
        prediction = loaded.predict(image, settings)
        assert [(reading.name, reading.value, reading.intervened) for reading in prediction.categorical] == [
            ("third", "b", True),
            ("size", "very_high", True),
        ]
        assert [concept.value for concept in prediction.concepts if concept.name != "loop"] == [0, 1, 0, 0, 1]


@pytest.fixture(scope="module")
def trained(worded, tmp_path_factory):
    return run(
        "digits-cbm",
        worded,
        tmp_path_factory.mktemp("run"),
        {"train.epochs": 3, "train.tensorboard_extras": True},
    )


def test_the_audit_counts_each_as_one(trained, worded):
    audit, split, network = (
        evaluate(trained.path),
        ShardSet(worded).split("test").labelled(),
        trained.network(),
    )
    assert [(concept.name, concept.kind) for concept in audit.concepts] == [
        ("third", "categorical"),
        ("loop", "binary"),
        ("size", "categorical"),
    ]
    assert (audit.samples, audit.curves.singly["shares"]) == (len(split), [0, 1 / 3, 2 / 3, 1])
    pixels = torch.from_numpy(np.stack([split.image(at) for at in range(len(split))])).permute(0, 3, 1, 2)
    logits, known = network.encode(pixels).concept_logits.detach().numpy(), split.known
    pairs = [
        (split.concepts[known[:, 0], :3].argmax(1), logits[known[:, 0], :3].argmax(1)),
        (split.concepts[:, 3] > 0.5, logits[:, 3] > 0),
        (split.concepts[:, 4:].argmax(1), logits[:, 4:].argmax(1)),
    ]
    assert audit["concept_accuracy"] == pytest.approx(np.concatenate([a == b for a, b in pairs]).mean())
    scores = [
        f1_score(*pair, average=kind) for pair, kind in zip(pairs, ["macro", "binary", "macro"], strict=True)
    ]
    assert audit["concept_f1"] == pytest.approx(np.mean(scores))


def test_the_command_shows_one_row_for_each(trained, image, capsys):
    predict(trained.path, [image], ["third=c", "loop=yes"])
    printed = capsys.readouterr().out
    assert ("c 1.00" in printed, "third was set" in printed, "::" in printed) == (True, True, False)
    for settings, message in (({"third": "d"}, "a, b, c"), ({"third::a": 1, "third::b": 1}, "sum to 1")):
        with pytest.raises(conceptry.UserError, match=message):
            conceptry.load(trained.path).predict(image, settings)


@pytest.mark.slow
def test_the_exported_program_switches_the_other_values_off(trained, tmp_path):
    export(trained.path, tmp_path)
    columns = json.loads((tmp_path / "export.json").read_text())["categorical"]["third"]
    mask = torch.arange(6)[None] == columns["b"]
    _, concepts = torch.export.load(tmp_path / "model.pt2").module()(
        torch.rand(1, 3, 8, 8), mask, torch.ones(1, 6)
    )
    assert concepts[0, :3].tolist() == [0, 1, 0]
    assert float(concepts[0, 4:].sum()) == pytest.approx(1)


def test_independent_columns_on_request_still_take_a_word(worded, image, tmp_path):
    trained = run("digits-cbm", worded, tmp_path, {"train.max_steps": 1, "data.exclusive_groups": False})
    prediction = conceptry.load(trained.path).predict(image, {"third": "c"})
    assert ([concept.value for concept in prediction.concepts[:3]], prediction.categorical) == ([0, 0, 1], [])
