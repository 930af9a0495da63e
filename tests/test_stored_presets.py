"""A released preset's name keeps its values, apart from the changes that CHANGELOG.md gives."""

import json
import tarfile
from fnmatch import fnmatch

from conceptry.trainer.config.changes import flat
from conceptry.trainer.config.documents import flatten
from conceptry.trainer.config.loading import load_config
from tests.running import ROOT

CHANGED = {
    "*": {"train.threshold": "auto", "train.positive_class": None},
    "*-crbm-sealed": {"model.joint_unknowns": True},
    "*-eecbm": {"model.gate": "grades", "model.intervention_rate": 0.5},
    "*-eecbm-sealed": {"model.gate": "thresholds"},
    "celeba-cbm": {"train.head_lr": 1},
    "celeba-scbm": {"train.head_lr": 3},
    "celeba-intcem": {"train.head_lr": 0.3},
    "chexpert-*": {"data.resize": "squash", "data.crop_fraction": None},
}
# Defaults that now depend on the data: each key's former value, and its present one.
NOW_AUTOMATIC = {"train.monitor": ("task_accuracy", "auto"), "model.lambda_class": (0, None)}


def test_every_preset_of_version_2_has_the_values_that_it_had():
    with tarfile.open(ROOT / "tests/fixtures/version-2-codebook.tar.gz") as archive:
        released = json.load(archive.extractfile("./expected.json"))["presets"]
    assert len(released) == 90
    for preset, document in released.items():
        deleted = {"train.decay_embeddings", "model.form"}
        if document["model"]["name"] == "ecbm":
            deleted.add("model.hidden_size")
        config = load_config(preset)
        values = flat(config)
        expected = {key: value for key, value in flatten(document).items() if key not in deleted}
        if document["model"]["name"] == "crbm":
            expected["model.joint_unknowns"] = False  # a newer key
        for pattern, changes in CHANGED.items():
            expected |= changes if fnmatch(preset, pattern) else {}
        for key, (former, present) in NOW_AUTOMATIC.items():
            if expected.get(key) == former and values[key] == present:
                expected[key] = present
        assert values == expected, preset
        assert config.request.preset == preset  # which its runs have stored
