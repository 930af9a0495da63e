"""Every data recipe composes with every model."""

import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from conceptry.shards.images.settings import Augmentation, Preprocessing
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.config import presets
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.config.presets import data_names, data_recipe, model_names, preset_names
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.parts import dense_head
from conceptry.trainer.shipped import CONFIGS
from conceptry.utils.errors import Interrupted, UserError
from tests.running import run

TINY = {"backbone.name": "tiny", "backbone.pretrained": False}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("presets") / "images", read_digits()
    samples = [sample for sample in source.samples[::5] if sample.label < 3]
    source = replace(source, classes=source.classes[:3], samples=samples)
    write_shards(source, folder, workers=1, progress=False)
    return folder


@pytest.fixture(scope="module")
def features(images):
    folder = images.with_name("features")
    embed(str(images), folder, BackboneConfig(name="tiny", pretrained=False), Preprocessing(image_size=8))
    return folder


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr(dense_head, "MOST_ITERATIONS", 5)


def take_a_step(preset, data, folder, overrides=None):
    """A step whose loss is not finite would raise `Diverged`."""
    stop = threading.Event()
    stop.set()
    with pytest.raises(Interrupted, match="saved at step 1"):
        run(preset, data, folder, {"train.batch_size": 4} | (overrides or {}), stop=stop)


@pytest.mark.parametrize("model", model_names())
def test_a_model_takes_a_step_with_its_values_for_every_data_recipe(model, features, tmp_path):
    distinct = {}  # pairs that differ only in rates, epochs or images run the same code on features
    for data in data_names():
        config = load_config(f"{data}-{model}")
        assert config.model.name == model.partition("-")[0]
        distinct[config.model, config.train.optimizer, config.train.clip_norm, config.train.monitor] = data
    for data in distinct.values():
        preset = f"{data}-{model}"
        weighted = data == "knees" and model.endswith("-sealed")  # for the knees' four classes alone
        overrides = {"train.class_weights": "balanced"} if weighted else {}
        take_a_step(preset, features, tmp_path / data, overrides)


@pytest.mark.parametrize(
    "preset", [f"{data}-{model}" for data in data_names() for model in ("cbm", *data_recipe(data).variants)]
)
def test_a_data_recipe_or_a_variant_takes_a_step_on_images(preset, images, tmp_path):
    take_a_step(preset, images, tmp_path, TINY)


def test_every_model_has_a_recipe_and_the_data_recipes_name_no_other():
    assert BUILT_IN.keys() <= set(model_names())
    for data in data_names():
        recipe = data_recipe(data)
        assert "-" not in data  # a preset's name is split at its first
        assert not recipe.variants.keys() & set(model_names()), data
        assert {*recipe.pairs, *recipe.tuned} <= {*model_names(), *recipe.variants}, data


@pytest.mark.parametrize("data", data_names())
def test_no_data_recipe_unseals_a_model(data):
    eecbm, crbm = (load_config(f"{data}-{name}-sealed").model for name in ("eecbm", "crbm"))
    assert (eecbm.context, eecbm.intervention_rate, eecbm.unknown_hsic) == (False, 1, 0.1)
    assert eecbm.fitted_head == (data != "cifar100")  # where one gate is open at a time
    assert (crbm.fitted_head, crbm.disentangler.name, crbm.disentangler.weight) == (True, "hsic", 0.1)
    assert crbm.joint_unknowns


def test_photos_are_neither_cropped_nor_mirrored():
    for model in model_names():
        data = load_config(f"photos-{model}").data
        assert (data.resize, data.augment) == ("squash", Augmentation())


def test_a_file_starts_from_any_pair(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: oai-eecbm-sealed\ntrain.epochs: 3")
    config = load_config(tmp_path / "mine.yaml")
    assert (config.data.image_size, config.model.context, config.train.epochs) == (512, False, 3)
    assert (config.request.preset, config.typed_keys) == ("oai-eecbm-sealed", {"train.epochs"})


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("photo-codebook", "photos-codebook"),
        ("chexpert-eecbm-seald", "chexpert-eecbm-sealed"),
        ("wbcatt-publised", "wbcatt-published"),
        ("configs/cub-eecbm.yaml", "cub-eecbm"),
    ],
)
def test_a_misspelt_preset_gets_the_nearest(name, meant):
    with pytest.raises(UserError, match=f"Did you mean '{meant}'.*`conceptry presets`"):
        load_config(name)


def test_a_variant_belongs_to_its_data_alone():
    with pytest.raises(UserError, match="neither a file nor a preset"):
        load_config("cub-published")


def test_each_file_is_parsed_once(monkeypatch):
    read, read_yaml = [], presets.read_yaml
    monkeypatch.setattr(presets, "read_yaml", lambda path: read.append(path) or read_yaml(path))
    presets.data_recipe.cache_clear()
    presets.model_recipe.cache_clear()
    for name in preset_names():
        presets.find_preset(name).values()
    assert sorted(read) == sorted([*CONFIGS.glob("data/*"), *CONFIGS.glob("model/*")])


def test_the_command_lists_recipes_and_tuned_pairs_without_torch():
    script = (
        "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('conceptry', run_name='__main__')"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, "presets"], text=True)
    recipes, _, tuned = (part.split() for part in printed.partition("Tuned on real data"))
    assert {*data_names(), *model_names(), "wbcatt-published"} <= set(recipes)
    assert "cifar100-codebook" in tuned
    assert not [word for word in tuned if word.startswith(("photos-", "chexpert-"))]
