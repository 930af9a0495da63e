"""What `predict --out`, `explain` and `export` replace, and what an export gives away."""

import json
import os
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path
from signal import SIGKILL, SIGTERM

import pytest
import timm
from safetensors.torch import save_file

import conceptry
from conceptry.shards.reader import ShardSet
from conceptry.trainer.inference import table
from conceptry.trainer.inference.export import export
from conceptry.trainer.inference.export_folder import vouched
from conceptry.utils.errors import UserError
from tests.running import ROOT, run
from tests.trainer.cli.commands import run_in_process
from tests.utils.killing import contents, killed_at

FIRST_README = """\
# An exported concept model

`export.json` has the names of the classes and concepts, in the order of the outputs. `model.safetensors`
holds the same weights for `conceptry predict`.

```python
import numpy as np
import torch
from PIL import Image, ImageOps

image = ImageOps.exif_transpose(Image.open("image.jpg")).convert("RGB")
inputs = np.array(image)[None]  # uint8 of (batch, height, width, 3), in any size
mask = np.zeros((len(inputs), 5), bool)  # the concepts to replace
values = np.zeros(mask.shape, np.float32)  # their values: 0 to 1, a grade or a measurement
inputs, mask, values = map(torch.from_numpy, (inputs, mask, values))
model = torch.export.load("model.pt2").module()
preprocess = torch.export.load("preprocess.pt2").module()
inputs = preprocess(inputs)  # images of different sizes can be joined after this
class_probabilities, concepts = model(inputs, mask, values)
```

The export crops, scales and normalises an image exactly as conceptry does, so do none of that yourself.
Put a transparent image on white first.
"""
PLUG_IN = """
from conceptry.trainer.models.cbm import CBM

class Options(CBM.Config):
    notes: str = ""

class Mine(CBM):
    Config = Options

    def __init__(self, config, task, width):
        super().__init__(config, task, width)
        open(config.notes).close()

    def encode(self, features):
        return super().encode(features + 1)
"""


@pytest.fixture(scope="module")
def home(digits, tmp_path_factory):
    home = tmp_path_factory.mktemp("dr-who")
    ShardSet(digits).split("test").image(0).save(home / "a.png")
    run("digits-cbm", digits, home / "run", {"train.max_steps": 2})
    return home


@pytest.fixture(scope="module")
def exported(home):
    export(home / "run", home / "exported")
    return home / "exported"


def all_bytes(folder):
    found = [path.read_bytes() for path in folder.iterdir()]
    for path in folder.glob("*.pt2"):
        with zipfile.ZipFile(path) as archive:
            found += map(archive.read, archive.namelist())
    return b"\n".join(found)


def assert_no_places(folder, home):
    data = all_bytes(folder)
    places = (home.name, str(ROOT), sys.prefix, "site-packages", 'File \\"', 'File "')
    assert [place for place in places if place.encode() in data] == []


def test_predictions_replace_neither_annotations_nor_corrected_predictions(home, tmp_path):
    (out := tmp_path / "t.csv").write_text("image,label,a")
    words = ["predict", home / "run", home / "a.png", "--out", out]
    run_in_process(words, status=2)
    assert contents(tmp_path) == {"t.csv": b"image,label,a"}
    run_in_process([*words, "--overwrite"])
    run_in_process([*words, "--set", "closed_loop=1"])
    out.write_text(corrected := out.read_text().replace("1.0", "0.0"))
    run_in_process(words, status=2)
    assert contents(tmp_path) == {"t.csv": corrected.encode()}


def test_stopped_predictions_leave_nothing(home, tmp_path):
    def predict():
        table.write_predictions(home / "run", [home / "a.png"], tmp_path / "p.csv", {})

    killed_at(SIGTERM, table, "_rows", predict)
    assert contents(tmp_path) == {}
    killed_at(SIGKILL, table, "_rows", predict)
    predict()
    assert list(contents(tmp_path)) == ["p.csv"]


def test_explain_replaces_only_its_own_pictures_and_never_an_input(home, tmp_path):
    picture = shutil.copy(home / "a.png", tmp_path / "a-concepts.png")
    words = ["explain", home / "run", home / "a.png", "--concept", "closed_loop", "--out", tmp_path]
    run_in_process(words, status=2)
    run_in_process([*words, picture, "--overwrite"], status=2)
    assert contents(tmp_path) == {picture.name: (home / "a.png").read_bytes()}
    run_in_process([*words, "--overwrite"])
    run_in_process(words)
    assert picture.stat().st_size > 1000


def test_an_export_spares_a_foreign_model(home, tmp_path):
    for name in ("model.pt2", "model.onnx"):
        (tmp_path / name).write_text("mine")
    run_in_process(["export", home / "run", "--out", tmp_path], status=2)
    assert contents(tmp_path) == {"model.pt2": b"mine", "model.onnx": b"mine"}


def test_even_overwriting_spares_the_run(home):
    before = contents(home / "run")
    with pytest.raises(UserError, match="an input of this command"):
        export(home / "run", home / "run", overwrite=True)
    assert contents(home / "run") == before


@pytest.mark.parametrize("name", ["README.md", "export.json"])
def test_a_moved_export_is_known_until_it_is_edited(home, exported, tmp_path, name):
    moved = shutil.copytree(exported, tmp_path / "moved")
    assert vouched(moved).keys() == contents(moved).keys()
    (moved / name).write_text((moved / name).read_text() + "\n")
    with pytest.raises(UserError, match=f"{name} would be overwritten. conceptry"):
        export(home / "run", moved)


def test_an_export_that_lists_no_digests_is_known_until_it_is_edited(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/version-2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "export"
    (folder / "README.md").write_text(FIRST_README)
    assert vouched(folder).keys() == contents(folder).keys()
    (folder / "README.md").write_text("Our model card")
    (folder / "model.pt2").write_text("mine")
    assert vouched(folder).keys() == {"export.json", "model.safetensors"}


def test_an_export_names_no_place(home, exported):
    assert_no_places(exported, home)


@pytest.mark.slow
def test_an_onnx_export_that_was_killed_can_be_repeated_and_names_no_place(home, exported, tmp_path):
    out = shutil.copytree(exported, tmp_path / "out")
    export(home / "run", tmp_path / "imports", "onnx")  # so that the fork need not import the exporter
    # The first call saves the weights, and the second publishes model.onnx.
    killed_at(SIGKILL, Path, "replace", lambda: export(home / "run", out, "onnx"), call=3)
    assert (out / "model.onnx").exists()
    export(home / "run", out, "onnx")
    assert sorted(contents(out)) == ["README.md", "export.json", "model.onnx", "model.safetensors"]
    assert_no_places(out, home)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["backbone.weights", "backbone.name"])
def test_an_export_of_cached_features_needs_and_names_no_local_backbone(home, digits, tmp_path, key):
    (folder := home / "backbone").mkdir()
    save_file(timm.create_model("test_resnet").state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"architecture": "test_resnet", "pretrained_cfg": {"classifier": "fc"}})
    )
    local = f"local-dir:{folder}" if key == "backbone.name" else str(folder / "model.safetensors")
    features = conceptry.embed(
        digits, home / key, {"backbone.name": "test_resnet", "data.image_size": 16, key: local}
    )
    trained = run("digits-cbm", features, tmp_path / "run", {"train.max_steps": 2})
    expected = conceptry.load(trained.path).predict(home / "a.png").probabilities
    export(trained.path, tmp_path / "out")
    shutil.rmtree(folder)
    assert_no_places(tmp_path / "out", home)
    assert conceptry.load(tmp_path / "out").predict(home / "a.png").probabilities == pytest.approx(expected)


@pytest.mark.slow
def test_a_plug_ins_export_names_no_folder_and_a_stranger_must_trust_it(home, digits, tmp_path, monkeypatch):
    (home / "mine.py").write_text(PLUG_IN)
    keys = {"model.name": f"{home}/mine.py:Mine", "model.notes": str(home / "a.png"), "train.max_steps": 2}
    trained, out = run("digits-cbm", digits, tmp_path / "run", keys), tmp_path / "out"
    with pytest.raises(UserError, match=r"model\.notes=a\.png"):
        export(trained.path, out)
    monkeypatch.chdir(home)
    export(trained.path, out)
    assert_no_places(out, home)
    assert conceptry.load(out).predict("a.png") == conceptry.load(trained.path).predict("a.png")
    os.environ["CONCEPTRY_CACHE"] = os.environ["XDG_DATA_HOME"] = str(tmp_path / "stranger")
    with pytest.raises(UserError, match="trust"):
        conceptry.load(trained.path)
    assert conceptry.load(trained.path, trust_code=True).classes == list("0123456789")
