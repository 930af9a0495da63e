import argparse
import collections
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from conceptry.trainer.backbones.backbone import Backbone, BackboneConfig
from conceptry.trainer.config.schema import TrainConfig
from conceptry.trainer.training.optimizer import build_optimizer
from conceptry.utils.errors import UserError
from tests.running import run

SMALL = "test_resnet"


def backbone(size=32, **settings):
    return Backbone(BackboneConfig(**{"name": SMALL, "pretrained": False} | settings), size)


@pytest.mark.parametrize("file", ["weights.safetensors", "weights.pth"])
def test_local_weights_give_timms_own_features(tmp_path, file):
    original = timm.create_model(SMALL).eval()
    state = original.state_dict()
    wrapped = {"state_dict": {f"module.{key}": value for key, value in state.items()}}
    save_file(state, tmp_path / file) if file.endswith("safetensors") else torch.save(
        wrapped, tmp_path / file
    )
    pixels = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    mean, std = (torch.tensor(original.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = original.forward_head(original.forward_features((pixels / 255 - mean) / std), pre_logits=True)
    loaded = backbone(weights=str(tmp_path / file), pretrained=True).eval()
    assert torch.allclose(loaded(pixels), expected, atol=1e-5)
    assert torch.allclose(loaded(pixels / 255), expected, atol=1e-5)


class AttributeDict(dict):
    """As Lightning keeps its hyperparameters."""


class Recipe:
    """Of the user's own training script."""

    def __setstate__(self, state):
        raise AssertionError("a checkpoint's own class was run")


def behind(prefix, state):
    return {prefix + key: value for key, value in state.items()}


CHECKPOINTS = {
    "timm": lambda state: {"state_dict": state, "args": argparse.Namespace(lr=0.1), "epoch": 3},
    "numpy": lambda state: {"model": state, "best": np.float64(0.9), "random": np.random.get_state()},
    "compiled": lambda state: behind("module._orig_mod.", state),
    "compiled-in-part": lambda state: {
        key.replace("layer1.", "layer1._orig_mod."): value for key, value in state.items()
    },
    "lightning": lambda state: {
        "state_dict": behind("model.", state) | {"criterion.weight": torch.ones(2)},
        "hyper_parameters": AttributeDict(root=Path("data"), seen=collections.defaultdict(list, a=[1])),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(2, 2)}}}],
    },
    "any-name": lambda state: {"net": state, "model": {"depth": 1}, "accuracy": torch.tensor(0.9)},
    "own-class": lambda state: {"state_dict": state, "recipe": (vars(made := Recipe()).update(a=1), made)},
}


@pytest.mark.parametrize(
    ("kind", "zipped"), [*((kind, True) for kind in CHECKPOINTS), ("timm", False), ("numpy", False)]
)
def test_a_training_checkpoint_gives_its_weights(tmp_path, kind, zipped):
    state = timm.create_model(SMALL, num_classes=0).state_dict()
    torch.save(CHECKPOINTS[kind](state), tmp_path / "last.ckpt", _use_new_zipfile_serialization=zipped)
    loaded = backbone(weights=str(tmp_path / "last.ckpt")).body.state_dict()
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_a_checkpoint_of_two_networks_is_not_guessed_at(tmp_path):
    state = timm.create_model(SMALL).state_dict()
    torch.save({"student": state, "teacher": state}, tmp_path / "both.pth")
    with pytest.raises(UserError, match=r"under both 'student\.' and 'teacher\.'"):
        backbone(weights=str(tmp_path / "both.pth"))


def test_a_call_beside_the_weights_is_not_made(tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    torch.save({"state_dict": timm.create_model(SMALL).state_dict(), "x": Payload()}, tmp_path / "w.pth")
    backbone(weights=str(tmp_path / "w.pth"))
    assert not (tmp_path / "ran").exists()


def test_a_weights_file_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "weights.pth").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(UserError, match="plain tensors"):
        backbone(weights=str(tmp_path / "weights.pth"))
    assert not (tmp_path / "ran").exists()


def test_bad_backbones_are_named(tmp_path):
    torch.save({"other": torch.ones(1)}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="does not fit test_resnet"):
        backbone(weights=str(tmp_path / "other.pth"))
    with pytest.raises(UserError, match="does not exist"):
        backbone(weights=str(tmp_path / "absent.pth"))
    with pytest.raises(UserError, match="Did you mean 'resnet18'"):
        backbone(name="resnte18")


@pytest.mark.parametrize(
    ("settings", "learns", "tracks"),
    [({}, True, True), ({"batch_norm": "frozen"}, True, False), ({"frozen": True}, False, False)],
)
def test_freezing(settings, learns, tracks):
    module = backbone(**settings).train()
    before = module.body.bn1.running_mean.clone()
    assert module(torch.rand(4, 3, 32, 32)).requires_grad == learns
    assert (not module.body.bn1.running_mean.equal(before)) == tracks


@pytest.mark.parametrize(("name", "size"), [("test_vit", 64), ("tiny", 8), ("tiny", 37), ("tiny", 1)])
def test_any_image_size(name, size):
    module = backbone(size, name=name)
    assert module(torch.rand(2, 3, size, size)).shape == (2, module.width)


@pytest.mark.parametrize("prefix", ["backbone.", "model.encoder."])
def test_a_whole_models_file_gives_its_backbone(tmp_path, prefix):
    state = timm.create_model(SMALL).state_dict()
    whole = {prefix + key: value for key, value in state.items()} | {"neck.weight": torch.ones(1)}
    torch.save({"model": whole, "epoch": 3}, tmp_path / "whole.pth")
    assert backbone(weights=str(tmp_path / "whole.pth")).body.conv1[0].weight.equal(state["conv1.0.weight"])


def test_a_deeper_networks_weights_are_refused(tmp_path):
    save_file(timm.create_model("resnet34").state_dict(), tmp_path / "deep.safetensors")
    with pytest.raises(UserError, match=r"no place for 80 of its tensors: layer1\.2\."):
        backbone(name="resnet18", weights=str(tmp_path / "deep.safetensors"))


@pytest.mark.parametrize("name", ["test_vit", "swin_tiny_patch4_window7_224"])
def test_position_tensors_follow_the_image_size(tmp_path, name):
    original = timm.create_model(name).state_dict()
    save_file(original, tmp_path / "w.safetensors")
    loaded = backbone(64, name=name, weights=str(tmp_path / "w.safetensors")).body.state_dict()
    resized = [key for key in loaded if loaded[key].shape != original[key].shape]
    assert resized
    assert all(loaded[key].equal(original[key]) for key in loaded if key not in resized)
    assert all("pos" in key for key in resized)


def test_what_timm_freezes_stays_frozen(monkeypatch):
    create = timm.create_model

    def partly_frozen(*arguments, **options):
        (model := create(*arguments, **options)).bn1.requires_grad_(False)
        return model

    monkeypatch.setattr(timm, "create_model", partly_frozen)
    assert [name for name, p in backbone().body.named_parameters() if not p.requires_grad] == [
        "bn1.weight",
        "bn1.bias",
    ]


def test_a_new_run_follows_timm_and_outlives_a_local_folder(digits, tmp_path):
    settings = {"crop_pct": 0.75, "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}
    arguments = {"img_size": 16, "depth": 1}
    (folder := tmp_path / "vit").mkdir()
    described = {"architecture": "test_vit", "model_args": arguments, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(described))
    keys = {"backbone.name": f"local-dir:{folder}", "backbone.pretrained": False, "data.image_size": 16}
    run("digits-cbm", digits, tmp_path / "run", keys | {"train.max_steps": 1})
    shutil.rmtree(folder)
    network = run("digits-cbm", digits, tmp_path / "run", keys | {"train.max_steps": 2}).network()
    assert (network.config.preprocessing.crop_fraction, network.config.preprocessing.interpolation) == (
        0.75,
        "bicubic",
    )
    for decay in (False, True):
        groups = build_optimizer(network, TrainConfig(decay_embeddings=decay)).param_groups
        (group,) = (g for g in groups if any(p is network.backbone.body.pos_embed for p in g["params"]))
        assert (group["weight_decay"] > 0) == decay
