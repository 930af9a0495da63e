"""A used folder resumes from its own config, and a user's files in it stay."""

import json
import shutil

import pytest

from conceptry.trainer.config.changes import with_values
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.errors import UserError
from tests.running import job, run

KEYS = {"train.max_steps": 1, "train.warmup_steps": 3}


@pytest.fixture(scope="module")
def trained(digits, tmp_path_factory):
    return run("digits-cbm", digits, tmp_path_factory.mktemp("run"), KEYS)


@pytest.fixture
def folder(trained, tmp_path):
    return RunFolder(shutil.copytree(trained.path, tmp_path / "run"))


def resumed(folder, source="digits-cbm", keys=KEYS):
    config = load_config(*job(source, "unused", folder.path, keys))
    config = with_values(config, folder.settled_values(config))
    folder.check_resumable(config, folder.record()["fingerprint"])
    return config


@pytest.mark.parametrize("records_its_preset", [True, False])
def test_only_typed_keys_are_compared_with_the_stored_config(folder, records_its_preset):
    if not records_its_preset:
        folder.record_file.write_text(json.dumps(folder.record() | {"origin": None}))
    stored = folder.config_file.read_text()
    folder.config_file.write_text(stored.replace("momentum: 0.9", "momentum: 0.7"))  # an earlier default
    assert resumed(folder).train.momentum == 0.7
    assert resumed(folder, folder.config_file, {}).train.momentum == 0.7
    for source, keys, difference in [
        ("digits-cbm", KEYS | {"train.momentum": 0.9}, r"train\.momentum: 0\.7 -> 0\.9"),
        ("digits-cem", KEYS, r"model\.name: cbm -> cem"),
        ("digits-cbm-bool", KEYS, r"model\.hard: False -> True"),
    ]:
        with pytest.raises(UserError, match=difference):
            resumed(folder, source, keys)


def test_a_dropped_key_and_an_edited_copy_of_the_config_are_refused(folder, tmp_path):
    with pytest.raises(UserError, match=r"train\.warmup_steps: 3 -> 0"):
        resumed(folder, keys={"train.max_steps": 1})
    (copy := tmp_path / "copy.yaml").write_text(folder.config_file.read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(UserError, match=r"run\.seed: 0 -> 1"):
        resumed(folder, copy, {})


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "metrics.json",
        "trained-images.safetensors",
        "checkpoints/step-000000100.safetensors",
        "tensorboard/projector_config.pbtxt",
    ],
)
def test_a_users_file_with_a_name_of_ours_is_refused(digits, tmp_path, name):
    (mine := tmp_path / name).parent.mkdir(exist_ok=True)
    mine.write_text('{"format_version": 1}')
    with pytest.raises(UserError, match="is not a run's"):
        run("digits-cbm", digits, tmp_path, KEYS)
    assert mine.read_text() == '{"format_version": 1}'


def test_only_what_a_killed_save_left_is_cleared(folder, digits):
    mine = ["checkpoints/.gitignore", "checkpoints/best.safetensors", ".thesis.pdf.partial"]
    leftovers = [
        ".model.safetensors.0a1b2c3d.partial",
        "checkpoints/.step-000000002.safetensors.0a1b.partial",
    ]
    for name in mine + leftovers:
        (folder.path / name).touch()
    run("digits-cbm", digits, folder.path, KEYS | {"train.max_steps": 2})
    assert [name for name in mine + leftovers if (folder.path / name).exists()] == mine
