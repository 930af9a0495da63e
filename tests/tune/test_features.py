from pathlib import Path

import pytest
import torch

from conceptry.trainer.backbones.backbone import Backbone, BackboneConfig
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.runs.data import open_shards
from conceptry.tune.features import SharedFeatures
from conceptry.utils.errors import UserError
from tests.running import run


def config(data, changes=None):
    return load_config("digits-crbm", {"data.path": str(data), "backbone.frozen": True} | (changes or {}))


@pytest.mark.parametrize("changes", [{"backbone.frozen": False}, {"data.augment.flip": True}])
def test_features_that_would_change_are_not_cached(changes, digits, tmp_path):
    assert SharedFeatures(tmp_path).substitute(config(digits, changes)).data.path == str(digits)
    assert not any(tmp_path.iterdir())


def test_each_preprocessing_is_embedded_once(digits, tmp_path):
    changes = [{}, {"train.lr": 1, "run.seed": 1}, {"data.image_size": 12}]
    first, same, other = (
        SharedFeatures(tmp_path).substitute(config(digits, change)).data.path for change in changes
    )
    assert first == same != other
    assert open_shards(other).manifest.features.preprocessing.image_size == 12
    assert SharedFeatures(tmp_path).substitute(config(first)).data.path == first


def shared(folder, data, changes=None):
    return SharedFeatures(folder).substitute(config(data, changes)).data.path


def test_each_precision_has_its_own_features(digits, tmp_path):
    features = SharedFeatures(tmp_path)
    paths = [
        features.substitute(config(digits, {"train.precision": name})).data.path for name in ("bf16", "fp32")
    ]
    made_in = [open_shards(path).manifest.features.extractor.get("precision", "fp32") for path in paths]
    assert made_in == ["bf16", "fp32"]


def test_a_stored_searchs_features_serve_only_their_own_precision(digits, tmp_path):
    made = Path(shared(tmp_path, digits, {"train.precision": "bf16"}))
    stored = str(made.rename(str(made).removesuffix("-bf16")))
    found = [shared(tmp_path, digits, {"train.precision": name}) for name in ("auto", "bf16", "fp32")]
    assert found == [stored, stored, f"{stored}-fp32"]


def test_trials_never_share_the_features_of_weights_that_have_changed(digits, tmp_path):
    weights, tiny = {"backbone.weights": str(tmp_path / "w.pth")}, BackboneConfig(name="tiny")
    torch.save(Backbone(tiny, 8).body.state_dict(), tmp_path / "w.pth")
    shared(tmp_path, digits, weights)
    torch.save(Backbone(tiny, 8).body.state_dict(), tmp_path / "w.pth")
    with pytest.raises(UserError, match=r"Give search\.dir a new folder"):
        shared(tmp_path, digits, weights)


def test_a_backbone_that_another_run_trained_is_not_replaced_by_features(digits, tmp_path):
    first = run("digits-crbm", digits, tmp_path / "first", {"train.max_steps": 1})
    assert shared(tmp_path, digits, {"train.init_from": str(first.path)}) == str(digits)
