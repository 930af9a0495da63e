"""A search spends no trial on a key that does nothing."""

import re
from collections import Counter

import pytest

from conceptry.trainer.config.documents import parse_overrides
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.config.stored import config_text
from conceptry.tune import spec
from conceptry.utils.errors import UserError
from tests.tune.searches import finish, planned, write_search

RATES = {"space": {"train.lr": [0.01, 0.02]}}


@pytest.mark.parametrize(
    ("words", "refused", "remedy"),
    [
        (
            "model.name=codebook search.space.train.head_lr=[0.1,1]",
            "search.space.train.head_lr",
            "search.space.train.head_lr=null",
        ),
        (
            "search.variants.a.model.name=ecbm search.variants.b.model.name=cem "
            "search.space.train.head_lr=[0.1,1]",
            "search.space.train.head_lr, in the variant a,",
            "search.variants.a.train.head_lr=null",
        ),
        ("search.variants.a.model.head_size=9", "search.variants.a.model.head_size=9", "model.head_layers=2"),
        ("train.plateau_patience=3", "train.plateau_patience=3", "train.schedule=plateau"),
        (
            "search.space.backbone.batch_norm=[local,frozen]",
            "search.space.backbone.batch_norm",
            "backbone.name=test_resnet",
        ),
        ("search.variants.a.train.lr=1", "train.lr", "search.variants.b.train.epochs=3"),
        ("search.asha.reduction=2", "search.asha.reduction", "search.asha.grace_epochs=1"),
        ("search.trials=2 search.trials_per_variant=1", "search.trials_per_variant", "search.trials=null"),
    ],
)
def test_what_would_do_nothing_is_refused(words, refused, remedy, digits, tmp_path):
    path = write_search(tmp_path, digits, RATES)
    with pytest.raises(UserError, match=f"^{re.escape(refused)} would do nothing"):
        planned(path, parse_overrides(words.split()))
    assert not (tmp_path / "out").exists()
    assert planned(path, parse_overrides(words.split()) | parse_overrides([remedy])).groups


def test_settings_that_differ_only_in_an_idle_key_run_once(digits, tmp_path):
    space = {
        "model.residual_size": [0, 4],
        "model.disentangler.name": ["none", "hsic"],
        "model.disentangler.weight": [2, 3],
    }
    groups = planned(write_search(tmp_path, digits, {"space": space})).groups
    found = [tuple(group.values.values()) for group in groups]
    assert found == [(0,), (4, "none"), (4, "hsic", 2), (4, "hsic", 3)]


def test_a_stored_config_is_no_search(tmp_path):
    (tmp_path / "best.yaml").write_text(config_text(load_config("digits-cbm")))
    with pytest.raises(UserError, match="is a stored config, not a search"):
        spec.load_spec(tmp_path / "best.yaml")


def comparison(digits, folder, changes=None):
    keys = {"data.path": str(digits), "search.dir": str(folder), "search.trials_per_variant": 2}
    return planned("compare-models", keys | (changes or {}))


def test_the_comparison_tunes_only_rates_that_reach_the_label(digits, tmp_path):
    folder = comparison(digits, tmp_path)
    assert set(Counter(group.setting.variant for group in folder.groups).values()) == {2}
    tuned = {
        variant: [
            key
            for key in ("train.lr", "train.head_lr")
            if len({group.values.get(key) for group in folder.groups if group.setting.variant == variant}) > 1
        ]
        for variant in folder.spec.variants
    }
    one_rate = {"blackbox": ["train.head_lr"], "codebook": ["train.lr"], "ecbm": ["train.lr"]}
    assert tuned == {variant: ["train.lr", "train.head_lr"] for variant in tuned} | one_rate


def test_a_comparison_that_began_with_idle_rates_goes_on_with_them(digits, tmp_path, monkeypatch):
    as_released = spec.read_yaml(spec.PRESETS / "compare-models.yaml")
    variants = as_released["search"]["variants"]
    variants |= {name: {"base": keys["base"]} for name, keys in variants.items()}
    others = {f"search.variants.{name}": None for name in variants.keys() - {"blackbox", "codebook", "ecbm"}}
    with monkeypatch.context() as released:
        released.setattr(spec, "read_yaml", lambda _: as_released)
        released.setattr("conceptry.tune.idle.begun_record", lambda _: {})
        begun = comparison(digits, tmp_path, others)
    finish(begun.trials[0], {"task_accuracy": 0.5})
    begun.save()
    then, now = (
        [folder.config(group, group.seeds[0]).train for group in folder.groups]
        for folder in (begun, comparison(digits, tmp_path, others))
    )
    assert then == now
