import pytest

from conceptry.trainer.config.changes import FREE_KEYS, LENGTH_KEYS, refused_changes
from conceptry.trainer.config.documents import parse_overrides, to_yaml
from conceptry.trainer.config.loading import config_keys, load_config
from conceptry.trainer.config.presets import model_names
from conceptry.trainer.config.stored import config_text
from conceptry.utils.errors import UserError

TEXT = "# Größe\nbase: digits-crbm\ntrain:\n  lr: 1e-2\nmodel.residual_size: 7\nbackbone:\n"


def load(*arguments, source="digits-eecbm"):
    return load_config(source, parse_overrides(arguments))


@pytest.mark.parametrize("preset", [f"travelingbirds-{model}" for model in model_names()])
def test_a_preset_of_each_model_survives_being_stored(preset, tmp_path):
    config = load(source=preset)
    assert config.run.dir == f"runs/{preset}"
    (tmp_path / "config.yaml").write_text(config_text(config))
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "mine.yaml").write_text(TEXT, encoding=encoding, newline=newline)
    config = load_config(tmp_path / "mine.yaml")
    assert (config.train.lr, config.model.residual_size, config.train.batch_size) == (0.01, 7, 64)


def test_a_legacy_encoding_is_not_guessed(tmp_path):
    (tmp_path / "mine.yaml").write_text(TEXT, encoding="cp1252")
    with pytest.raises(UserError, match="as UTF-8"):
        load_config(tmp_path / "mine.yaml")


def test_no_choice_of_keys_makes_a_file_pass_for_an_old_one(tmp_path):
    keys = {"data.gpu_decode": False, "train.keep_checkpoints": 2, "train.zero.persistence_threshold": 10_000}
    (tmp_path / "config.yaml").write_text(to_yaml({"base": "digits-ecbm", "run.dir": "x"} | keys))
    assert load_config(tmp_path / "config.yaml") == load_config("digits-ecbm", {"run.dir": "x"})


def test_typed_keys_are_those_of_the_users_files_and_overrides(tmp_path):
    (tmp_path / "mine.yaml").write_text(TEXT)
    config = load("run.seed=3", source=tmp_path / "mine.yaml")
    assert config.typed_keys == {"train.lr", "model.residual_size", "run.seed"}


def test_another_model_refuses_the_users_key_that_it_lacks(tmp_path):
    (tmp_path / "mine.yaml").write_text(TEXT)
    (tmp_path / "derived.yaml").write_text("base: mine.yaml\nmodel.name: cem")
    for source, arguments in (("mine.yaml", ["model.name=cem"]), ("derived.yaml", [])):
        with pytest.raises(UserError, match=r"'model\.residual_size' for model\.name=cem"):
            load(*arguments, source=tmp_path / source)


def test_overrides_take_their_keys_types():
    config = load(
        "run.dir=2024",
        "data.path=a: b #c=d",
        "train.lr=1e-4",
        "model.context=false",
        "model.disentangler.name=none",
        "train.clip_norm=null",
        "data.concepts=[no, 1]",
        "train.class_weights=[1, 2.5]",
    )
    assert (config.run.dir, config.data.path, config.data.concepts) == ("2024", "a: b #c=d", ("no", "1"))
    assert (config.train.lr, config.train.clip_norm, config.train.class_weights) == (1e-4, None, (1, 2.5))
    assert config.model.context is False
    assert load("data.concepts=3").data.concepts == 3


def test_another_model_keeps_the_keys_that_both_have():
    config = load("model.name=eecbm", source="digits-crbm")
    assert (config.model.name, config.model.disentangler.name) == ("eecbm", "hsic")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("train.epoch=3", "Unknown config key 'train.epoch'. Did you mean 'train.epochs'"),
        ("epochs=3", "Did you mean 'train.epochs'"),
        ("model.langevin.stepsize=3", "Did you mean 'model.langevin.step_size'"),
        ("model.disentangler=hsic", "Did you mean 'model.disentangler.name'"),
        ("model.residual_size=3", "for model.name=eecbm"),
        ("model.name=ecbmm", "is not a model. Did you mean"),
        ("model.name=os:getcwd", "not a subclass"),
        ("train.epochs=many", "train.epochs=many: should be a valid integer"),
        ("train.lr=nan", "train.lr=nan: should be a finite number"),
        ("model.langevin.backend=gpu", "model.langevin.backend=gpu: should be 'auto'"),
        ("train.accumulation=5", "batch_size must divide"),
        ("train.zero.offload_optimizer=true", "needs train.strategy"),
        ("train.epochs", "KEY=VALUE"),
    ],
)
def test_a_bad_override_is_named(argument, message):
    with pytest.raises(UserError, match=message):
        load(argument)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {lr: 1}\ntrain: {epochs: 2}", "'train' is given twice"),
        ("train: {lr: 1}\ntrain.lr: 2", "train.lr is given twice"),
        ("train: [", "not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("", "must hold keys"),
        ("base: mine.yaml", "its own base"),
        ("base: digit-cbm", "Did you mean 'digits-cbm'"),
        ("data: {path: x}", "no model.name"),
        ("model: {name: cbm}", "data.path: Field required"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "mine.yaml")


def test_a_run_may_be_moved_or_lengthened_but_not_changed():
    stored = load("train.max_steps=10")
    assert not refused_changes(stored, load("train.epochs=99", "train.strategy=zero2", "train.workers=2"))
    assert refused_changes(stored, load("train.max_steps=9", "run.seed=1")) == [
        "run.seed: 0 -> 1",
        "train.max_steps: 10 -> 9",
    ]
    assert {*FREE_KEYS, *LENGTH_KEYS} <= config_keys("eecbm").keys()
