"""Which cases a review takes, and in which order it asks."""

import base64
import io
import json
import re
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import expit, logit

import conceptry
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.trainer.parts.contract import Encoding
from conceptry.trainer.report.cases import picture
from conceptry.trainer.review import choice
from conceptry.trainer.review.page import write_review
from conceptry.utils.errors import UserError
from tests.trainer.evaluation.constructed import linear, make_task
from tests.trainer.report.cases import image_named
from tests.trainer.report.making import short_run


def cases_in(review):
    return json.loads(re.search(r'id="review">(.*?)</script>', review.page.read_text("utf-8"))[1])["examples"]


def names_in(review):
    return [case["name"] for case in cases_in(review)]


def encoded(probabilities):
    logits = torch.as_tensor(probabilities).float().logit()
    return Encoding(logits, logits[:, :0])


@pytest.fixture
def network():
    """The class is the second concept. The first does nothing, and the third a little."""
    task = make_task(torch.eye(3), torch.tensor([0, 0, 1]), 2)
    weights = torch.tensor([[0, 0], [0, 8], [0, 0.5]])
    return linear(task, weights, bias=torch.tensor([4.25, 0])).requires_grad_(False)


@pytest.mark.parametrize(("threshold", "order"), [(None, [2, 1]), (0.03, [2, 0])])
def test_worth_is_how_far_the_answer_is_expected_to_move(network, threshold, order):
    concepts = np.array([[0.5, 0.1, 0.5], [0.5, 0.8, 0.5], [0.99, 0.4, 0.99]])
    network.config = network.config.with_threshold(threshold)

    def second_class(values):
        return expit(values @ [0, 8, 0.5] - 4.25 - logit(threshold or 0.5))

    expected = np.zeros((3, 3))
    for concept, value in product(range(3), (0, 1)):
        corrected = np.where(np.arange(3) == concept, value, concepts)
        chance = 1 - np.abs(value - concepts[:, concept])
        expected[:, concept] += chance * np.abs(second_class(corrected) - second_class(concepts))
    np.testing.assert_allclose(choice.worth(network, encoded(concepts)), expected, atol=1e-6)
    samples, asked = choice.choose(network, [encoded(concepts)], 2)
    assert (samples.tolist(), asked.tolist()) == (order, [[1, 2, 0]] * 2)


def test_a_shortlist_of_many_batches_keeps_the_best_cases(network, monkeypatch):
    probabilities = torch.full((500, 3), 0.999)
    probabilities[[3, 250, 499], 1] = torch.tensor([0.7, 0.5, 0.85])
    monkeypatch.setattr(choice, "MOST_CELLS", 30)
    assert choice.choose(network, map(encoded, probabilities.split(16)), 3).samples.tolist() == [250, 3, 499]


def test_it_takes_training_images_unless_told_otherwise(clinic, clinic_runs, tmp_path):
    for split in (None, "test"):
        names = names_in(write_review(clinic_runs["codebook"], tmp_path, split=split, count=20))
        assert len(set(names) & set(ShardSet(clinic).split(split or "train").names)) == 20


def test_cached_features_show_their_images_while_those_exist(clinic, tmp_path, caplog):
    images = shutil.copytree(clinic, tmp_path / "images")
    backbone = {"backbone.name": "tiny", "backbone.pretrained": False, "data.image_size": 8}
    features = conceptry.embed(images, tmp_path / "features", backbone)
    run = short_run("features-cbm", features, tmp_path / "run", {"train.epochs": 1}).path
    cases = cases_in(write_review(run, tmp_path / "out", count=3))
    for case in cases:
        shown = Image.open(io.BytesIO(base64.b64decode(case["image"].partition(",")[2])))
        assert shown.convert("RGB").tobytes() == image_named(clinic, case["name"]).tobytes()
        assert case["maps"]
    shutil.rmtree(images)
    blind = cases_in(write_review(run, tmp_path / "out", count=3))
    assert [(case["name"], case["image"]) for case in blind] == [(case["name"], None) for case in cases]
    assert "The review has no pictures." in caplog.text


def test_an_unreadable_or_repeated_file_is_no_case(clinic, clinic_runs, tmp_path):
    ShardSet(clinic).split("val").image(0).save(good := tmp_path / "good.png")
    (bad := tmp_path / "bad.png").write_bytes(b"no picture")
    review = write_review(clinic_runs["codebook"], tmp_path / "out", images=[bad, good, good])
    assert (names_in(review), [fault.image for fault in review.faults]) == ([str(good)], [str(bad)])
    with pytest.raises(UserError, match="No image can be read"):
        write_review(clinic_runs["codebook"], tmp_path / "none", images=[bad])
    moved = shutil.copytree(tmp_path / "out", tmp_path / "moved")
    write_review(clinic_runs["codebook"], moved, images=[good]).page.write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        write_review(clinic_runs["codebook"], moved, images=[good])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": ["a.png"], "data": "shards"}, "either images or --data"),
        ({"count": 0}, "--count takes 1 to"),
        ({"split": "tset"}, "no split 'tset'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(clinic_runs, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        write_review(clinic_runs["codebook"], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_picture_is_whole_and_marks_the_models_crop():
    shown = picture(Image.new("RGB", (2000, 1000)), 1000, Preprocessing(resize="crop", crop_fraction=0.5))
    assert (shown["size"], shown["box"]) == ((1000, 500), [0.25, 0.375, 0.5, 0.25])


@pytest.mark.parametrize("colour", ["gray", "red"])
@pytest.mark.parametrize("side", [8, 600])  # shown as a PNG, and as a JPEG
def test_a_picture_has_none_of_its_files_metadata(colour, side):
    file, notes = io.BytesIO(), {"comment": b"patient 4711", "icc_profile": b"scanner 4711"}
    Image.new("RGB", (side, side), colour).save(file, "JPEG", **notes)
    image = Image.open(file).convert("RGB")
    assert notes.items() <= image.info.items()
    data = base64.b64decode(picture(image, side, Preprocessing())["image"].partition(",")[2])
    assert not notes.keys() & Image.open(io.BytesIO(data)).info.keys()
