"""A review in Chromium, and the way of its file back into predictions and training."""

import csv
import json

import numpy as np
import pytest
from typer.testing import CliRunner

import conceptry
from conceptry.shards.reader import ShardSet
from conceptry.trainer.cli.main import app
from conceptry.trainer.review.page import write_review
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.weights import save_model
from tests.trainer.report.cases import assert_shows, image_named, shown_probabilities
from tests.trainer.report.making import opened, short_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def written(clinic_runs, tmp_path_factory):
    return write_review(clinic_runs["codebook"], tmp_path_factory.mktemp("review"), count=12).page


def begun(browser, file, folder):
    for page in opened(browser, file, folder):
        page.get_by_role("button", name="Go to the cases").click()
        yield page


@pytest.fixture
def review(browser, written, tmp_path):
    yield from begun(browser, written, tmp_path)


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)))
    assert result.exit_code == 0, result.exception
    return result.stdout


def name_of(page):
    return page.locator("#answer small").first.text_content()


def press(page, name, value):
    page.get_by_role("button", name=f"Set {name} to {value}", exact=True).click()


def keys(page, *names):
    for name in names:
        page.keyboard.press(name)


def chosen(page):
    return page.locator(".controls [aria-pressed=true]").evaluate_all("all => all.map(one => one.ariaLabel)")


def saved(page, file):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections.csv").click()
    assert download.value.suggested_filename == "corrections.csv"
    download.value.save_as(file)
    with file.open(encoding="utf-8-sig", newline="") as text:
        return list(csv.reader(text))


def test_corrections_change_the_answer_and_go_back_into_training(review, clinic, clinic_runs, tmp_path):
    model, stored = conceptry.load(clinic_runs["codebook"]), ShardSet(clinic).split("train")
    expected, labels = np.where(stored.known, stored.concepts, np.nan), stored.labels.copy()
    for grade in range(3):
        name = name_of(review)
        press(review, "grade", grade)
        press(review, "third", "1-2")
        press(review, "loop", "?")
        press(review, "class", "ill")
        review.get_by_label("Set width").fill("1.125")
        settings = {"grade": grade, "third": "1-2", "width": 1.125}
        assert_shows(review, model.predict(image_named(clinic, name), settings))
        sample = list(stored.names).index(name)
        expected[sample], labels[sample] = [0, 0, 1, np.nan, grade, 1.125], 1
        keys(review, "Enter")
    assert review.locator("#progress").text_content() == "3 done, 9 left · 15 values set"
    assert review.locator("#unsaved").text_content() == "Not saved yet"
    header, *rows = saved(review, tmp_path / "corrections.csv")
    assert (header, len(rows), review.locator("#unsaved").text_content()) == (
        ["image", "concept", "value"],
        15,
        "Saved",
    )
    command("relabel", clinic, tmp_path / "corrections.csv", "--out", tmp_path / "new")
    new = ShardSet(tmp_path / "new").split("train")
    new = new.select(np.array([list(new.names).index(name) for name in stored.names]))
    np.testing.assert_array_equal(np.where(new.known, new.concepts, np.nan), expected)
    np.testing.assert_array_equal(new.labels, labels)
    start = {"train.init_from": str(clinic_runs["codebook"]), "train.epochs": 1}
    assert short_run("digits-codebook", tmp_path / "new", tmp_path / "run", start).finished


def test_text_that_a_spreadsheet_would_change_is_guarded(review):
    fragile = [
        "=1+1",
        "-2",
        "@a",
        "'a",
        "007",
        "1e5",
        "1-2",
        "1/2/20",
        "1.10",
        "12345678901",
        "TRUE",
        "Mar-1",
        "9:30",
    ]
    plain = ["9001695L.png", "3", "marked", "may", "train/2/1.png", "翼"]
    cells = review.evaluate("texts => texts.map(csvCell)", [*fragile, *plain, 'a,"b"', -1, 1.234])
    assert cells == [*(f"'{text}" for text in fragile), *plain, '"a,""b"""', "-1", "1.2340"]


def test_the_threshold_governs_the_answer(browser, clinic, clinic_runs, tmp_path):
    """It is 0.01 before any correction, and falls towards 1e-9 as the concepts are set."""
    network = RunFolder(clinic_runs["codebook"]).network()
    save_model(
        file := tmp_path / "model.safetensors",
        network.config.with_threshold(0.01, 1e-9),
        network.state_dict(),
        0,
    )
    for page in begun(
        browser, write_review(file, tmp_path / "out", data=str(clinic), count=1).page, tmp_path
    ):
        model, image = conceptry.load(file), image_named(clinic, name_of(page))
        assert "The answer is ill above 1%." in page.locator("#answer").text_content()
        settings, unlikely = {}, []
        for name, value in {"third": "a", "loop": "no", "grade": 1}.items():
            press(page, name, value)
            settings[name] = value
            prediction = model.predict(image, settings)
            assert_shows(page, prediction)
            unlikely.append(prediction.confidence < 0.5)
        assert any(unlikely)


def test_the_keyboard_is_enough(review, tmp_path):
    name, typed = name_of(review), {"third": "2", "loop": "1", "grade": "0", "class": "1"}
    for concept in review.locator(".name").all_text_contents():
        assert review.locator(".active .name").text_content() == concept
        keys(review, *([typed[concept]] if concept in typed else ["7", "ArrowDown"]))
    rows = saved(review, tmp_path / "corrections.csv")[1:]
    assert {row[0].removeprefix("'") for row in rows} == {name}
    assert dict(row[1:] for row in rows) == {
        "third": "'=b",
        "loop": "1",
        "grade": "0",
        "width": "7",
        "label": "healthy",
    }
    keys(review, "c", "Delete")
    assert len(chosen(review)) == 3
    keys(review, "Space")
    assert f"Set class to {review.locator('.verdict strong').text_content()}" in chosen(review)
    keys(review, "Enter")
    assert (review.url[-2:], chosen(review)) == ("#2", [])
    halves = "keysOf({kind: 'graded'}, [0, 0.5, 1].map(value => ({text: String(value), value})))"
    assert review.evaluate(halves) == ["0", "q", "1"]


def test_nothing_is_lost_on_a_reload_on_back_or_in_a_second_tab(browser, written):
    review = browser.new_context().new_page()
    review.goto(written.as_uri())
    keys(review, "Escape")
    press(review, "grade", 3)
    review.get_by_label("Set width").fill("4,5")

    def state():
        return chosen(review), review.get_by_label("Set width").input_value(), shown_probabilities(review)

    expected = (["Set grade to 3"], "4.5", shown_probabilities(review))
    review.get_by_role("button", name="Done, next case").click()
    review.go_back()
    assert state() == expected
    review.reload()
    assert state() == expected
    review.goto("about:blank")
    review.go_back()
    assert state() == expected
    assert review.locator("#cases .done").all_text_contents() == ["1"]
    assert not review.locator("#guide").is_visible()
    with review.expect_popup() as popup:
        review.evaluate("void open(location.href)")
    press(popup.value, "loop", "yes")
    review.get_by_role("button", name="Set loop to yes", pressed=True).wait_for()


def test_a_browser_that_keeps_nothing_is_warned_of(browser, written):
    page = browser.new_page()
    page.add_init_script("Storage.prototype.setItem = () => { throw new DOMException('full'); }")
    page.goto(written.as_uri())
    keys(page, "Escape")
    press(page, "grade", 3)
    assert chosen(page) == ["Set grade to 3"]
    assert page.locator("#no-storage").is_visible()


def test_the_whole_picture_fills_its_place_and_zooms(review):
    for width in (390, 1024, 1440):
        review.set_viewport_size({"width": width, "height": 800})
        keys(review, "c", "r")
        stage, image = (review.locator(selector).bounding_box() for selector in ("#stage", "#stage img"))
        assert image["width"] == pytest.approx(min(stage["width"], stage["height"]), abs=1)
        assert image["width"] >= min(width, 600) - 30
        assert review.evaluate("document.documentElement.scrollWidth") == width
    keys(review, "+", "+", "+")
    zoomed = review.locator("#stage img").bounding_box()
    assert zoomed["width"] > 2.5 * image["width"]
    review.locator("#stage").drag_to(review.locator("#stage"), target_position={"x": 300, "y": 300})
    assert review.locator("#stage img").bounding_box()["x"] < zoomed["x"] - 100


def test_new_images_are_corrected_as_predict_corrects_them(browser, clinic, clinic_runs, tmp_path):
    (folder := tmp_path / "new").mkdir()
    for sample in range(5):
        ShardSet(clinic).split("val").image(sample).save(folder / f"{sample}.png")
    run, file = clinic_runs["codebook"], tmp_path / "corrections.csv"
    assert "3 of 5 cases" in command("review", run, folder, "--count", 3, "--out", tmp_path / "review")
    shown = {}
    for page in begun(browser, tmp_path / "review/review.html", tmp_path):
        for grade in range(3):
            press(page, "grade", grade)
            shown[name_of(page)] = shown_probabilities(page)
            keys(page, "Enter")
        assert page.locator("#done").text_content() == "All done: save the file"
        saved(page, file)
    predictions = json.loads(command("predict", run, *shown, "--corrections", file, "--json"))["predictions"]
    for prediction, probabilities in zip(predictions, shown.values(), strict=True):
        assert probabilities == pytest.approx(prediction["probabilities"], abs=2e-5)


def test_without_a_replay_corrections_are_still_recorded(browser, clinic_runs, tmp_path):
    file = write_review(clinic_runs["scbm"], tmp_path / "review", count=1, split="val").page
    for page in begun(browser, file, tmp_path):
        press(page, "grade", 2)
        assert "cannot repeat the model's calculation" in page.locator("#answer").text_content()
        assert saved(page, tmp_path / "corrections.csv")[1][1:] == ["grade", "2"]
