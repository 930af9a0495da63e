"""The gallery, in Chromium."""

import json

import pytest
from typer.testing import CliRunner

import conceptry
from conceptry.shards.reader import ShardSet
from conceptry.trainer.cli.main import app
from conceptry.trainer.report.page import write_report
from tests.trainer.report.making import CONCEPTS, open_tab, short_run

pytestmark = pytest.mark.slow


def shown_probabilities(card):
    return {
        guess.locator("bdi").text_content(): float(guess.get_attribute("data-probability"))
        for guess in card.locator(".guess").all()
    }


@pytest.mark.parametrize("label", ["crbm + hsic", "eecbm"])
def test_a_correction_gives_the_probabilities_of_predict(examples, runs, awkward, tmp_path, label):
    card = open_tab(examples, label).locator(".card").nth(2)
    split = ShardSet(awkward).split("test")
    sample = list(split.names).index(card.get_attribute("data-name"))
    split.image(sample).save(tmp_path / "digit.png")

    def assert_as_predict(settings):
        words = [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]
        result = CliRunner().invoke(
            app, ["predict", str(runs[label]), str(tmp_path / "digit.png"), *words, "--json"]
        )
        expected = json.loads(result.stdout)["predictions"][0]["probabilities"]
        shown = shown_probabilities(card)
        assert shown.keys() >= set(sorted(expected, key=expected.get)[-3:])
        assert shown == pytest.approx({name: expected[name] for name in shown}, abs=2e-5)
        return shown

    before = assert_as_predict({})
    card.get_by_role("button", name="Set =1+1 to 1").click()
    assert assert_as_predict({"=1+1": 1}) != pytest.approx(before, abs=1e-3)
    card.get_by_role("button", name="Set a_b% to 0").click()
    card.locator("input").fill("2")
    assert_as_predict({"=1+1": 1, "a_b%": 0, CONCEPTS[-1]: 2})
    card.get_by_role("button", name="Set =1+1 to 1").click()
    assert_as_predict({"a_b%": 0, CONCEPTS[-1]: 2})
    card.get_by_role("button", name="Correct all").click()
    assert_as_predict(dict(zip(CONCEPTS, split.concepts[sample].tolist(), strict=True)))
    card.get_by_role("button", name="Reset").click()
    assert shown_probabilities(card) == before


def test_a_head_that_is_not_linear_says_so_and_offers_no_correction(examples):
    panel = open_tab(examples, "cbm")
    assert "not linear in its concepts" in panel.text_content()
    assert panel.locator(".card").count() > 0
    assert panel.locator(".controls").count() == 0


@pytest.mark.parametrize("preset", ["digits-cbm-bool", "digits-eecbm", "digits-codebook"])
def test_a_categorical_concept_is_one_choice(browser, worded, tmp_path, preset):
    trained, page = short_run(preset, worded, tmp_path / "run"), browser.new_page()
    page.goto(write_report([trained.path]).examples.as_uri())
    card, split = page.locator(".card").first, ShardSet(worded).split("test")
    assert sorted(card.locator(".name").all_text_contents()) == ["loop", "size", "third"]
    split.image(list(split.names).index(card.get_attribute("data-name"))).save(tmp_path / "digit.png")
    predicted, before = card.locator(".predicted").all_text_contents(), shown_probabilities(card)
    for word in "abc":
        card.get_by_label("Set third").select_option(label=word)
        expected = conceptry.load(trained.path).predict(tmp_path / "digit.png", {"third": word}).probabilities
        shown = shown_probabilities(card)
        assert shown == pytest.approx({name: expected[name] for name in shown}, abs=2e-5)
    assert card.locator(".predicted").all_text_contents() == predicted
    assert f"{max(before.values()):.1%} → " in card.locator(".before").all_text_contents()


def test_a_picture_zooms_with_the_chosen_concepts_map(examples):
    card = open_tab(examples, "eecbm").locator(".card").first
    card.locator("button.name").first.click()
    small = card.locator("canvas").bounding_box()
    assert small == pytest.approx(card.locator("img").bounding_box(), abs=1)
    card.get_by_role("button", name="Zoom").click()
    assert examples.locator("dialog canvas").bounding_box()["width"] > 2.5 * small["width"]
    examples.keyboard.press("Escape")
    card.locator("button.name").first.click()
    assert examples.locator("canvas").count() == 0


def test_a_correction_that_acts_is_never_hidden(examples):
    shown = examples.evaluate(
        """() => {
          const concept = at => ({name: `c${at}`, kind: "binary", columns: [at], values: []});
          const concepts = [...Array(40).keys()].map(concept);
          const bytes = new Uint8Array(Float32Array.from(concepts.keys(), at => at / 40).buffer);
          const values = btoa(String.fromCharCode(...bytes));
          const example = {values, truth: values, label: 0, name: ""};
          const card = new Card({concepts, classes: ["a"]}, example, () => [1]);
          card.corrections.set(20, 1);
          return card.shownConcepts();
        }"""
    )
    assert shown == [0, 1, 2, 20, 37, 38, 39]
