"""A key that the user sets either acts or is refused. test_contract.py covers the models' own keys."""

import re

import pytest
import torch
import yaml

from conceptry.shards.images.settings import Preprocessing
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.config.documents import parse_overrides
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.training.setup import set_up_run
from conceptry.utils.errors import UserError
from tests.running import run
from tests.tools.plugins import WholeBatch

ONE_STEP = {"train.max_steps": 1}


class Headless(WholeBatch):
    def __init__(self, config, task, width):
        super().__init__(config, task, width)
        self.classifier = self.head
        del self.head


class Unweighted(WholeBatch):
    def __init__(self, config, task, width):
        super().__init__(config, task, width)
        del self.loss_weights["spread"]


class Logged(Unweighted):
    def spread(self, logits, step):
        return logits.detach().var()


@pytest.fixture(scope="module")
def features(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features") / "shards"
    embed(str(digits), folder, BackboneConfig(name="tiny", pretrained=False), Preprocessing(image_size=8))
    return folder


def set_up(data, words, preset="digits-cbm"):
    keys = {"data.path": str(data), "run.dir": str(data.with_name("unused"))} | parse_overrides(words.split())
    return set_up_run(load_config(preset, keys), Ranks(torch.device("cpu")))


def assert_last_is_refused(data, words):
    *others, last = words.split()
    with pytest.raises(UserError, match=f"^{re.escape(last)} would do nothing, because [^\n]*$"):
        set_up(data, words)
    set_up(data, " ".join(others))  # leaving it out is the remedy


@pytest.mark.parametrize(
    "words",
    [
        "model.name=codebook train.head_lr=0.5",
        "model.name=ecbm train.head_lr=0.5",
        f"model.name={__name__}:Headless train.head_lr=0.5",
        "train.optimizer=sgd train.adam_eps=0.1",
        "train.plateau_patience=3",
        "train.zero.persistence_threshold=5",
        "backbone.frozen=true train.backbone_lr=0.1",
        "backbone.pretrained=true",
        "backbone.batch_norm=frozen",
        "backbone.name=test_resnet backbone.batch_norm=local backbone.batch_norm_group=4",
        "backbone.name=test_resnet backbone.frozen=true backbone.batch_norm=local",
        "data.resize=squash data.crop_fraction=0.9",
        "data.resize=squash data.augment.random_crop=true",
        "data.resize=pad data.interpolation=bicubic",
    ],
)
def test_a_key_that_would_do_nothing_is_refused(words, digits):
    assert_last_is_refused(digits, words)


@pytest.mark.parametrize(
    "words",
    [
        "backbone.name=resnet18.a1_in1k",
        "backbone.weights=mine.pth",
        "backbone.frozen=false",
        "data.image_size=224",
        "data.resize=squash",
        "data.augment.flip=true",
        "train.precision=bf16",
        "train.backbone_lr=0.1",
        "train.compile=true",
    ],
)
def test_a_key_for_images_is_refused_on_features(words, features):
    assert_last_is_refused(features, words)


def test_a_value_that_states_what_is_so_is_accepted(features):
    words = (
        "backbone.name=tiny backbone.frozen=true backbone.pretrained=false data.image_size=8 "
        "data.resize=crop data.augment.flip=false train.precision=fp32 train.workers=0 train.head_lr=null"
    )
    assert set_up(features, words, "digits-codebook").network_config.backbone is None


def test_a_presets_values_are_never_refused(features):
    for preset in ("digits-codebook", "cub-codebook"):
        assert set_up(features, "", preset).config.train.head_lr is not None


def test_the_users_own_file_is_held_to_it_too(digits, tmp_path):
    (tmp_path / "mine.yaml").write_text("base: digits-ecbm\ntrain: {head_lr: 0.5}")
    with pytest.raises(UserError, match=r"train\.head_lr=0\.5 would do nothing.*set train\.lr"):
        set_up(digits, "", tmp_path / "mine.yaml")


def test_a_run_that_began_with_an_idle_key_goes_on(digits, tmp_path):
    begun = run("digits-ecbm", digits, tmp_path / "run", ONE_STEP)
    stored = yaml.safe_load(begun.config_file.read_text())
    stored["train"]["head_lr"] = 0.5
    begun.config_file.write_text(yaml.safe_dump(stored))
    longer = {"train.max_steps": 2, "train.head_lr": 0.5}
    assert run("digits-ecbm", digits, begun.path, longer).metrics()["steps"] == 2
    assert run(begun.config_file, digits, tmp_path / "again").metrics()["steps"] == 2


def test_what_init_from_would_overwrite_is_refused(digits, tmp_path):
    first = run("digits-cbm", digits, tmp_path / "first", ONE_STEP)
    assert_last_is_refused(digits, f"train.init_from={first.path} backbone.weights=other.pth")


def test_a_loss_term_needs_a_weight_unless_it_is_detached(digits, tmp_path):
    with pytest.raises(UserError, match="'spread' has no weight"):
        run("digits-cbm", digits, tmp_path / "a", ONE_STEP | {"model.name": f"{__name__}:Unweighted"})
    assert run("digits-cbm", digits, tmp_path / "b", ONE_STEP | {"model.name": f"{__name__}:Logged"}).finished


def test_a_run_cannot_end_before_its_head_has_learnt(digits, tmp_path):
    keys = {"train.batch_size": 400, "train.epochs": 2}
    with pytest.raises(UserError, match=r"untrained head\. Raise it above 2,"):
        run("digits-probcbm", digits, tmp_path, keys | {"train.max_steps": 2})
    assert run("digits-probcbm", digits, tmp_path, keys | {"train.max_steps": 3}).finished
