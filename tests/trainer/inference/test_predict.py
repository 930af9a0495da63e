"""`predict` and `export`, for a run on images and one on cached features."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import typer
from PIL import Image
from safetensors.torch import save_file

import conceptry as api
from conceptry.shards.images.preparing import prepare_image
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.cli.predict import predict
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.inference.export import export
from tests.running import conceptry, run

WITHOUT_CONCEPTRY = """
import sys
sys.modules.update(dict.fromkeys(["conceptry", "timm", "torchvision"]))
import torch
for folder in sys.argv[1:]:
    model = torch.export.load(f"{folder}/model.pt2").module()
    inputs = torch.load(f"{folder}/inputs.pt")
    torch.save([model(*inputs), model(*(part[:1] for part in inputs))], f"{folder}/outputs.pt")
"""


@pytest.fixture(scope="module")
def pictures(digits, tmp_path_factory):
    folder, split = tmp_path_factory.mktemp("pictures"), ShardSet(digits).split("test")
    for at in range(len(split)):
        split.image(at).save(folder / f"{at:03}.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def runs(digits, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    save_file(timm.create_model("test_resnet").state_dict(), root / "backbone.safetensors")
    backbone = BackboneConfig(name="test_resnet", weights=str(root / "backbone.safetensors"))
    embed(str(digits), root / "features", backbone, Preprocessing(image_size=16))
    return {
        "images": run("digits-eecbm", digits, root / "a", {"train.epochs": 3}),
        "features": run("digits-crbm", root / "features", root / "b", {"train.epochs": 3}),
        "bottleneck": run("digits-cbm", digits, root / "c", {"train.epochs": 3}),
    }


@pytest.mark.parametrize("kind", ["images", "features"])
def test_predictions_agree_with_the_evaluation(runs, pictures, digits, kind):
    split, expected = ShardSet(digits).split("test"), runs[kind].metrics()["test"]
    model = api.load(runs[kind].path)
    predictions = list(model.predict_all(pictures))
    truth = [model.classes[label] for label in split.labels]
    right = [prediction.label == name for prediction, name in zip(predictions, truth, strict=True)]
    likelihoods = torch.tensor([p.probabilities[name] for p, name in zip(predictions, truth, strict=True)])
    values = torch.tensor([[concept.value for concept in p.concepts] for p in predictions])
    assert sum(right) / len(right) == pytest.approx(expected["task_accuracy"])
    assert -likelihoods.log().mean().item() == pytest.approx(expected["task_loss"], abs=1e-4)
    assert ((values > 0.5).numpy() == split.concepts).mean() == pytest.approx(expected["concept_accuracy"])


def test_a_linear_heads_contributions_are_its_weights_times_the_concepts(runs, pictures):
    network = runs["bottleneck"].network()
    prediction = api.load(runs["bottleneck"].path).predict(pictures[0], {"open_curve": 1})
    weights = network.model.head.weight.detach()
    slopes = weights[int(prediction.label)] - weights.mean(0)
    for concept, slope, mean in zip(
        prediction.concepts, slopes, network.config.task.concept_mean, strict=True
    ):
        assert concept.contribution == pytest.approx(float(slope) * (concept.value - mean), abs=1e-5)
        assert concept.intervened == (concept.name == "open_curve") == (concept.value == 1)
    assert prediction.side_channel_share == 0
    assert api.load(runs["images"].path).predict(pictures[0]).side_channel_share > 0.1


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"closed_lop": 1}, "Did you mean 'closed_loop'"), ({"closed_loop": 4.6}, "give 0, 1 or a probability")],
)
def test_a_bad_intervention_is_refused(runs, pictures, settings, message):
    with pytest.raises(api.UserError, match=message):
        api.load(runs["images"].path).predict(pictures[0], settings)


@pytest.mark.slow
def test_an_unreadable_image_costs_only_its_own_prediction(runs, pictures, tmp_path):
    (tmp_path / "a.png").write_bytes(pictures[0].read_bytes()[:40])
    (tmp_path / "b [red].PNG").write_bytes(pictures[0].read_bytes())
    (tmp_path / "notes.txt").write_text("not an image")
    folder, options = runs["images"].path, ("--set", "closed_loop=1", "--json")
    result = json.loads(
        conceptry("predict", folder, tmp_path, tmp_path / "gone.jpg", *options, status=2).stdout
    )
    assert [error["image"] for error in result["errors"]] == [
        str(tmp_path / "a.png"),
        str(tmp_path / "gone.jpg"),
    ]
    (prediction,) = result["predictions"]
    expected = api.load(folder).predict(pictures[0], {"closed_loop": 1})
    assert (prediction["class"], prediction["probabilities"]) == (expected.label, expected.probabilities)


def test_a_folder_gives_every_kind_of_image_and_refuses_the_rest_by_name(runs, pictures, tmp_path, capsys):
    image = Image.open(pictures[0])
    image.save(tmp_path / "a.jfif", "JPEG")
    np.save(tmp_path / "b.npy", np.asarray(image, np.float32) / 255)
    image.save(tmp_path / "c", "TGA")
    for name in ("d.heic", "README.md", "Thumbs.db"):
        (tmp_path / name).touch()
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 16).save(tmp_path / "e.png")
    with pytest.raises(typer.Exit):
        predict(runs["images"].path, [tmp_path], as_json=True)
    found, (unread, deep) = json.loads(capsys.readouterr().out).values()
    assert [row["image"] for row in found] == [str(tmp_path / name) for name in ("a.jfif", "b.npy", "c")]
    assert "d.heic cannot be read as an image" in unread["error"]
    assert "would leave it dark" in deep["error"]
    expected = api.load(runs["images"].path).predict(pictures[0]).probabilities
    assert found[1]["probabilities"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_narrow_terminal_cuts_no_concept_name(runs, pictures):
    narrow = os.environ | {"COLUMNS": "36"}
    printed = conceptry(
        "predict", runs["images"].path, pictures[0], "--set", "closed_loop=1", env=narrow
    ).stdout
    assert "…" not in printed
    assert "closed_loop was set; the model said" in printed


@pytest.mark.slow
def test_the_exported_program_needs_only_torch(runs, pictures, tmp_path):
    kinds = ("images", "features")
    for kind in kinds:
        export(runs[kind].path, tmp_path / kind)
        description = json.loads((tmp_path / kind / "export.json").read_text())
        preprocessing = Preprocessing(**description["preprocessing"])
        pixels = torch.stack([prepare_image(path, preprocessing) for path in pictures[:5]]) / 255
        mask = torch.tensor([concept["name"] == "round_base" for concept in description["concepts"]])
        torch.save((pixels, mask.repeat(5, 1), torch.ones(5, len(mask))), tmp_path / kind / "inputs.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_CONCEPTRY, *kinds], cwd=tmp_path, check=True)
    for kind in kinds:
        (probabilities, concepts), (alone, _) = torch.load(tmp_path / kind / "outputs.pt")
        for source in (runs[kind].path, tmp_path / kind):
            expected = list(api.load(source).predict_all(pictures[:5], {"round_base": 1}))
            assert torch.allclose(
                probabilities, torch.tensor([[*p.probabilities.values()] for p in expected]), atol=1e-5
            )
            assert torch.allclose(
                concepts, torch.tensor([[c.value for c in p.concepts] for p in expected]), atol=1e-5
            )
        assert torch.allclose(alone, probabilities[:1], atol=1e-5)


def test_an_export_overwrites_no_run(runs):
    with pytest.raises(api.UserError, match="would be overwritten"):
        export(runs["images"].path, runs["images"].path)


def test_a_backbone_that_has_changed_is_refused(runs):
    file = runs["features"].path.parent / "backbone.safetensors"
    original = file.read_bytes()
    try:
        save_file(timm.create_model("test_resnet").state_dict(), file)
        with pytest.raises(api.UserError, match="not those that made"):
            api.load(runs["features"].path)
    finally:
        file.write_bytes(original)
