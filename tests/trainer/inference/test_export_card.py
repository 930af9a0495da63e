"""An export of a two-class model with a graded concept: its class, its refusals, and its own account."""

import json
import re
from contextlib import chdir
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import conceptry
from conceptry.shards.format.source import Concept
from conceptry.shards.images.preparing import prepare_image
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.trainer.inference.export import export
from conceptry.trainer.inference.export_card import card_of
from conceptry.trainer.inference.export_folder import INSTRUCTIONS
from conceptry.trainer.runs.folder import RunFolder
from tests.running import run
from tests.shards.data import write
from tests.shards.images.dicom_files import dicom_bytes


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home, source = tmp_path_factory.mktemp("graded"), read_digits()
    samples = [
        replace(
            sample, label=int(sample.label == 9), concepts=np.float32([sample.label // 3, sample.label % 2])
        )
        for sample in source.samples[::3]
    ]
    concepts = [Concept(name="grade", group="grade", kind="graded"), Concept(name="odd", group="odd")]
    classes = ["normal", "<b>ill</b> | *very*"]
    shards = write(
        replace(source, name="/wards/north", concepts=concepts, classes=classes, samples=samples),
        home / "data",
    )
    shards.split("test").image(0).save(home / "image.jpg", "PNG")
    return run("digits-cbm", home / "data", home / "run", {"train.epochs": 5, "train.threshold": 1e-6})


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pt2", "onnx"])
def test_its_program_follows_the_threshold_and_refuses_a_value_out_of_range(trained, tmp_path, form):
    export(trained.path, tmp_path, form)
    image = (trained.path.parent / "image.jpg").read_bytes()
    (tmp_path / "image.jpg").write_bytes(image)
    readme = (tmp_path / "README.md").read_text()
    code = re.findall(r"(?s)```python\n(.*?)```", readme)[0]
    with chdir(tmp_path):
        exec(code, names := {})
    assert names["class_probabilities"][0, 1] < 0.5
    assert names["predicted_class"].tolist() == [1]
    assert conceptry.load(tmp_path).predict(image).label.startswith("<b>ill")

    def call(mask, values):
        names["mask"][0, :], names["values"][0, 0], names["values"][0, 1] = mask, *values
        exec(code.splitlines()[-1], names)
        return names["concepts"][0].tolist()

    assert call(True, [3, 0.5]) == pytest.approx([3, 0.5])
    call(False, [9, 9])
    for values in ([4, 0], [-1, 0], [np.nan, 0], [0, 2]):
        with pytest.raises(Exception, match="outside its concept's range"):
            call(True, values)

    description, test = json.loads((tmp_path / "export.json").read_text()), trained.metrics()["test"]
    assert description["concepts"][0]["levels"] == [0, 1, 2, 3]
    assert (description["threshold"], description["trained_on"]["source"]) == (1e-6, "north")
    assert description["scores"]["test"]["task_auroc"] == test["task_auroc"]
    assert "| grade | 0 to 3 |" in readme
    assert f"| {test['task_auroc']:.3f} |" in readme
    assert r"| 1 | \<b\>ill\</b\> \| \*very\* |" in readme
    passed_on = card_of(RunFolder(tmp_path), RunFolder(tmp_path).network().config)
    assert passed_on["scores"] == description["scores"]


@pytest.mark.parametrize("pixel_range", [None, (500.0, 3000.0)])
def test_its_lines_for_a_dicom_file_give_the_picture_that_conceptry_reads(trained, tmp_path, pixel_range):
    config = trained.network().config.model_copy(update={"pixel_range": pixel_range})
    (code,) = re.findall(r"(?s)```py\n(.*?)```", INSTRUCTIONS.render(config=config))
    stored = np.random.RandomState(0).randint(4096, size=(9, 7)).astype(np.uint16)
    file = dicom_bytes(
        stored, "MONOCHROME1", WindowCenter=900, WindowWidth=1200, RescaleSlope=0.5, RescaleIntercept=3
    )
    (tmp_path / "image.dcm").write_bytes(file)
    with chdir(tmp_path):
        exec(code, names := {"np": np, "Image": Image})
    settings = Preprocessing(image_size=7, resize="squash")
    ours, theirs = (prepare_image(image, settings, pixel_range).int() for image in (file, names["image"]))
    assert (ours - theirs).abs().max() <= 1
