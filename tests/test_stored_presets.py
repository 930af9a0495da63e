"""A released preset's name keeps its values."""

import json
import tarfile

from conceptry.trainer.config.changes import flat
from conceptry.trainer.config.documents import flatten
from conceptry.trainer.config.loading import load_config
from tests.running import ROOT


def test_every_preset_of_version_2_has_the_values_that_it_had():
    with tarfile.open(ROOT / "tests/fixtures/version-2-codebook.tar.gz") as archive:
        released = json.load(archive.extractfile("./expected.json"))["presets"]
    assert len(released) == 90
    for preset, document in released.items():
        deleted = {"train.decay_embeddings", "model.form"}
        if document["model"]["name"] == "ecbm":
            deleted.add("model.hidden_size")
        config = load_config(preset)
        expected = {key: value for key, value in flatten(document).items() if key not in deleted}
        expected |= {"train.threshold": "auto", "train.positive_class": None}
        if document["model"]["name"] == "eecbm":
            expected["model.gate"] = "thresholds"
        if expected.get("model.lambda_class") == 0:
            expected["model.lambda_class"] = None
        if config.train.monitor == "auto":  # which is this, but for two classes
            assert expected.pop("train.monitor") == "task_accuracy"
        assert flat(config) == {"train.monitor": "auto"} | expected
        assert config.request.preset == preset  # which its runs have stored
