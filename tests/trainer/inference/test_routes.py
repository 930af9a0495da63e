"""The same pixels give the same answer by every route."""

import csv
import io
import re
from contextlib import chdir
from dataclasses import replace
from itertools import product

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from pydicom import dcmread
from pydicom.pixels import apply_voi_lut
from typer.testing import CliRunner

import conceptry
from conceptry.shards.images.preparing import prepare_image
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.trainer.cli.main import app
from conceptry.trainer.inference.export import _programs, export
from conceptry.trainer.inference.resize import Resize
from tests.running import run
from tests.shards.images.dicom_files import dicom_bytes
from tests.trainer.models.test_contract import KINDS, Case


@pytest.fixture(scope="module")
def photos(worded, tmp_path_factory):
    """Large, noisy JPEGs of digits, which a decoder could reduce; and a run on them with a crop."""
    folder, shards = tmp_path_factory.mktemp("photos"), ShardSet(worded)
    generator, samples = np.random.RandomState(0), []
    for name in shards.splits:
        (folder / name).mkdir()
        split = shards.split(name)
        for at in range(min(len(split), 64 if name == "train" else 6)):
            pixels = np.asarray(split.image(at).resize((141, 150))) // 2 + generator.randint(
                128, size=(150, 141, 3)
            )
            Image.fromarray(pixels.astype(np.uint8)).save(path := folder / name / f"{at}.jpg")
            values = np.where(split.known[at], split.concepts[at], np.nan)
            samples.append(conceptry.Sample(f"{name}{at}", path, max(0, int(split.labels[at])), values, name))
    source = conceptry.Source("photos", shards.manifest.concepts, shards.manifest.classes, samples)
    conceptry.write_shards(source, folder / "shards", workers=1, progress=False)
    keys = {
        "data.crop_fraction": 0.95,
        "data.interpolation": "bicubic",
        "train.batch_size": 16,
        "train.epochs": 3,
    }
    run("digits-codebook", folder / "shards", folder / "run", keys | {"train.tensorboard_extras": False})
    return folder


def probabilities(results):
    return np.array([list(result.probabilities.values()) for result in results])


@pytest.mark.parametrize(
    ("resize", "interpolation"), list(product(["crop", "squash", "pad"], ["bilinear", "bicubic"]))
)
def test_the_exported_scaling_is_the_loaders_to_the_bit(resize, interpolation):
    generator = np.random.RandomState(0)
    for height, width, size in [
        (363, 360, 64),
        (32, 32, 128),
        (20, 500, 21),
        (1, 1, 5),
        (28, 36, 24),
        (64, 64, 64),
    ]:
        settings = Preprocessing(
            image_size=size, resize=resize, interpolation=interpolation, crop_fraction=0.875
        )
        pixels = generator.randint(256, size=(height, width, 3), dtype=np.uint8)
        assert Resize(settings)(torch.from_numpy(pixels)[None])[0].equal(
            prepare_image(pixels, settings) / 255
        )
        floats = generator.randn(height, width, 3).astype(np.float32)
        found = Resize(settings)(torch.from_numpy(floats)[None])[0]
        torch.testing.assert_close(found, prepare_image(floats, settings, None, True), rtol=0, atol=1e-4)


def test_files_bytes_images_arrays_and_tensors_agree_with_the_evaluation(photos):
    model, paths = conceptry.load(photos / "run"), sorted((photos / "test").iterdir())
    expected, arrays = (
        probabilities(model.predict_all(photos / "test")),
        np.stack(list(map(Image.open, paths))),
    )
    labels = (
        ShardSet(photos / "shards")
        .split("test")
        .labels[np.argsort(list(ShardSet(photos / "shards").split("test").names))]
    )
    loss = conceptry.evaluate(photos / "run")["task_loss"]
    assert -np.log(expected[range(6), labels]).mean() == pytest.approx(loss, abs=1e-5)

    def as_png(array):
        Image.fromarray(array).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2)
    for images in (map(as_png, arrays), map(Image.open, paths), arrays, tensors, tensors / 255):
        assert np.array_equal(probabilities(model.predict_all(images)), expected)
    with pytest.raises(conceptry.UserError, match="not normalised"):
        model.predict(tensors[0] / 255 - 0.5)


def test_jpegs_are_reduced_only_on_request(photos):
    path, settings = photos / "test/0.jpg", Preprocessing(image_size=8)
    reduced, exact = (
        prepare_image(path, settings.model_copy(update={"reduced_jpeg": on})) for on in (True, False)
    )
    assert not reduced.equal(exact)
    assert prepare_image(path, settings).equal(exact)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["pt2", "onnx"])
def test_an_export_used_as_its_readme_says(photos, tmp_path, form):
    export(photos / "run", tmp_path, form)
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (tmp_path / "README.md").read_text())
    Image.open(photos / "test/1.jpg").crop((0, 9, 141, 140)).save(tmp_path / "image.jpg")
    corrected = code.replace(
        "values = np.zeros(mask.shape, np.float32)", "mask[:, 1] = 1; values = np.float32(mask)"
    )
    for program, settings in ((code, {}), (corrected, {"third": "b"})):
        with chdir(tmp_path):
            exec(program, names := {})
        expected = conceptry.load(tmp_path).predict(tmp_path / "image.jpg", settings)
        assert np.asarray(names["class_probabilities"]) == pytest.approx(probabilities([expected]), abs=1e-5)
        assert names["concepts"][0].tolist() == pytest.approx(
            [concept.value for concept in expected.concepts], abs=1e-5
        )


def test_a_table_of_predictions_has_a_row_for_every_image(photos, tmp_path):
    (tmp_path / "=broken.jpg").write_bytes((photos / "test/0.jpg").read_bytes()[:2000])
    words = [
        photos / "run",
        tmp_path / "=broken.jpg",
        photos / "test",
        "--set",
        "size=low",
        "--out",
        tmp_path / "p.csv",
    ]
    result = CliRunner().invoke(app, ["predict", *map(str, words)])
    with (tmp_path / "p.csv").open(newline="") as file:
        broken, *rows = csv.DictReader(file)
    assert (result.exit_code, broken["label"], list(broken)) == (
        2,
        "",
        ["image", "label", "confidence", "third", "loop", "size"],
    )
    for row, prediction in zip(
        rows, conceptry.load(photos / "run").predict_all(photos / "test", {"size": "low"}), strict=True
    ):
        assert [row[key] for key in ("image", "label", "third", "size")] == [
            prediction.image,
            prediction.label,
            prediction.categorical[0].value,
            "low",
        ]
        assert (float(row["confidence"]), float(row["loop"])) == pytest.approx(
            (prediction.confidence, prediction.concepts[3].value), rel=1e-5
        )


def test_explain_draws_a_picture_for_each_image_of_one_name(photos, tmp_path):
    words = [
        photos / "run",
        photos / "test/0.jpg",
        photos / "val/0.jpg",
        "--concept",
        "third",
        "--out",
        tmp_path,
    ]
    assert CliRunner().invoke(app, ["explain", *map(str, words)], catch_exceptions=False).exit_code == 0
    first, second = (Image.open(tmp_path / f"{stem}-concepts.png") for stem in ("0", "0 (2)"))
    assert first.tobytes() != second.tobytes()


def test_a_prediction_in_a_notebook_keeps_names_as_text(photos):
    prediction = conceptry.load(photos / "run").predict(photos / "test/0.jpg", {"third": "b"})
    page = replace(prediction, label="<script>")._repr_html_()
    assert "&lt;script&gt;" in page
    assert page.count("<tr>") == 7  # a heading, three concepts, the side channel, the base and the total
    assert "b 1.00 (set; the model said" in page


def test_the_api_embeds_and_reports(photos, tmp_path):
    features = conceptry.embed(
        photos / "shards", tmp_path / "f", {"backbone.name": "tiny", "data.image_size": 8}
    )
    keys = {
        "train.epochs": 1,
        "train.batch_size": 16,
        "train.tensorboard_extras": False,
    }
    trained = run("digits-cbm", features, tmp_path / "run", keys)
    assert not ShardSet(features).manifest.features.preprocessing.reduced_jpeg
    assert '"maps"' in conceptry.report(trained.path).with_name("examples.html").read_text()


def test_an_array_of_paths_is_many_images(photos):
    paths, model = sorted(map(str, (photos / "test").iterdir())), conceptry.load(photos / "run")
    assert [prediction.image for prediction in model.predict_all(np.array(paths))] == paths


@pytest.mark.parametrize("pixel_range", [None, (0, 4095)])
def test_deep_and_transparent_pixels_in_memory_equal_their_files(pixel_range):
    generator, settings = np.random.RandomState(0), Preprocessing(image_size=4)
    exif = Image.Exif()
    exif[0x112] = 6
    deep, clear = (
        generator.randint(8000 if pixel_range else 60_000, size=(6, 9), dtype=np.uint16),
        generator.randint(256, size=(6, 9, 4), dtype=np.uint8),
    )
    for array, form, options in (
        (deep, "PNG", {}),
        (clear, "PNG", {}),
        (deep, "PNG", {"exif": exif}),
        (deep, "TIFF", {"tiffinfo": {262: 0}}),
    ):
        Image.fromarray(array).save(file := io.BytesIO(), form, **options)
        expected = prepare_image(file.getvalue(), settings, pixel_range, False)
        for given in (Image.open(file), *([] if options else [array, array[None]][: array.ndim - 1])):
            assert prepare_image(given, settings, pixel_range, False).equal(expected)
    plain = clear[:, :, :3]
    assert prepare_image(plain / 255, settings, pixel_range, False).equal(prepare_image(plain, settings))


@pytest.mark.slow
def test_onnx_stays_finite_where_a_model_is_very_sure():
    case = Case("codebook", KINDS["binary"])
    network, inputs = case.network.eval(), 3000 * case.batch.inputs
    session = onnxruntime.InferenceSession(_programs(network, "onnx")["model.onnx"])
    given = dict(zip(("inputs", "mask", "values"), map(np.asarray, (inputs, *case.truth)), strict=True))
    assert network.encode(inputs).concept_logits.min() < -100
    expected = network.predict(network.encode(inputs), case.truth).label_logits.softmax(1)
    assert session.run(None, given)[0] == pytest.approx(expected.numpy(), abs=1e-3)


def test_a_dicom_file_and_a_png_of_what_its_window_shows_get_the_same_answer(photos, tmp_path):
    for at in range(6):
        stored = 4000 - 15 * np.asarray(Image.open(photos / f"test/{at}.jpg").convert("L"), np.uint16)
        data = dicom_bytes(stored, "MONOCHROME1", WindowCenter=2100, WindowWidth=2500)
        (tmp_path / f"IM{at}").write_bytes(data)
        shown = apply_voi_lut(stored, dcmread(io.BytesIO(data)))  # from 0 to 4,095
        Image.fromarray((255 - shown / 4095 * 255).astype(np.uint8)).save(tmp_path / f"shown{at}.png")
    dicom, png = np.split(probabilities(conceptry.load(photos / "run").predict_all(tmp_path)), 2)
    assert np.abs(dicom - png).max() < min(0.01, np.ptp(png, axis=0).max() / 5)
