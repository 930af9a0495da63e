"""The gallery, in Chromium."""

import pytest

import conceptry
from conceptry.shards.reader import ShardSet
from conceptry.trainer.report.page import write_report
from tests.trainer.report.cases import WORDS, assert_shows, image_named, shown_probabilities
from tests.trainer.report.making import CONCEPTS, open_tab, opened

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clinic_report(clinic_runs, tmp_path_factory):
    return write_report(list(clinic_runs.values()), tmp_path_factory.mktemp("report"))


@pytest.fixture
def gallery(clinic_report, browser, tmp_path):
    yield from opened(browser, clinic_report.examples, tmp_path)


@pytest.fixture
def card(gallery):
    return open_tab(gallery, "codebook").locator(".card").first


def press(card, name, value):
    card.get_by_role("button", name=f"Set {name} to {value}").click()


def test_a_correction_gives_the_probabilities_of_predict(examples, runs, awkward):
    card, model = open_tab(examples, "eecbm").locator(".card").nth(2), conceptry.load(runs["eecbm"])
    split = ShardSet(awkward).split("test")
    sample = list(split.names).index(card.get_attribute("data-name"))

    def assert_as_predict(settings):
        return assert_shows(card, model.predict(split.image(sample), settings))

    before = assert_as_predict({})
    press(card, "=1+1", "yes")
    assert assert_as_predict({"=1+1": 1}) != pytest.approx(before, abs=1e-3)
    press(card, "a_b%", "no")
    press(card, "=1+1", "yes")
    assert_as_predict({"a_b%": 0})
    card.get_by_role("button", name="Correct all").click()
    assert_as_predict(dict(zip(CONCEPTS, split.concepts[sample].tolist(), strict=True)))
    card.get_by_role("button", name="Reset").click()
    assert shown_probabilities(card) == before


def test_the_true_class_is_listed_however_unlikely(examples):
    listed = examples.evaluate(
        """() => {
          const cases = JSON.parse(document.querySelector(".gallery + script").textContent);
          const [example] = cases.examples;
          example.label = descending(unpack(example.probabilities)).at(-1);
          const rows = [...new Card(new Case(cases, 0)).node.querySelectorAll(".guess")];
          return rows.map((row) => row.classList.contains("true"));
        }"""
    )
    assert listed == [False, False, False, True]


def test_every_kind_of_concept_takes_only_its_own_values(card, clinic, clinic_runs):
    model, image = (
        conceptry.load(clinic_runs["codebook"]),
        image_named(clinic, card.get_attribute("data-name")),
    )
    grades, words, width = (
        card.get_by_label("Set grade"),
        card.get_by_label("Set third"),
        card.get_by_label("Set width"),
    )
    assert grades.all_text_contents() == ["0", "1", "2", "3"]
    assert words.locator("option").all_text_contents() == ["–", *WORDS]
    press(card, "grade", 3)
    words.select_option(label="=b")
    width.fill("2,5")
    card.page.mouse.wheel(0, 1)
    assert_shows(card, model.predict(image, {"grade": 3, "third": "=b", "width": 2.5}))
    assert "The answer is ill above 20%." in card.text_content()
    for text, remedy in (
        ("1,234", "Write 1234 or 1.234."),
        ("1e99", "Write a number"),
        ("2 5", "Write a number"),
    ):
        width.fill(text)
        assert remedy in card.locator(".fault").text_content()
        assert_shows(card, model.predict(image, {"grade": 3, "third": "=b"}))


def test_concepts_that_a_correction_moves_show_their_new_values(card, clinic, clinic_runs):
    model, image = (
        conceptry.load(clinic_runs["codebook"]),
        image_named(clinic, card.get_attribute("data-name")),
    )
    row, shown = card.locator(".concept", has_text="loop"), set()
    for grade in range(4):
        press(card, "grade", grade)
        loop = next(
            found.value for found in model.predict(image, {"grade": grade}).concepts if found.name == "loop"
        )
        word = "yes" if loop > 0.5 else "no"
        assert row.locator(".now").text_content() == f"{word} {max(loop, 1 - loop):.0%}"
        assert ("mistaken" in row.get_attribute("class")) == (word != row.locator(".stored").text_content())
        shown.add(word)
    assert shown == {"yes", "no"}


def test_after_back_the_controls_agree_with_the_probabilities(browser, clinic_report):
    page = browser.new_page()
    page.goto(clinic_report.examples.as_uri())
    card = open_tab(page, "codebook").locator(".card").first
    before = shown_probabilities(card)
    card.get_by_label("Set third").select_option(label="a")
    card.get_by_label("Set width").fill("3")
    page.goto("about:blank")
    page.go_back()
    open_tab(page, "codebook")
    assert shown_probabilities(card) == before
    assert [card.get_by_label(f"Set {name}").input_value() for name in ("third", "width")] == ["–", ""]


def test_a_model_that_cannot_be_replayed_says_so_and_offers_no_correction(gallery):
    panel = open_tab(gallery, "scbm")
    assert "so corrections cannot be replayed here" in panel.locator(".lead").text_content()
    assert panel.locator(".card").count() > 0
    assert panel.locator(".controls").count() == 0


def test_a_map_says_what_it_shows_zooms_and_goes_with_reset(gallery, card):
    word = card.locator(".now").first.text_content().split()[0]
    card.get_by_role("button", name="third", exact=True).click()
    rows, columns = card.locator("canvas").evaluate("canvas => [canvas.height, canvas.width]")
    assert card.locator(".map-legend").text_content() == (
        f"third = {word} speaks for it speaks against it "
        f"{rows} × {columns} cells, over the part that the model sees (dashed)."
    )
    small = card.locator("canvas").bounding_box()
    assert small == pytest.approx(card.locator("img").bounding_box(), abs=1)
    card.get_by_role("button", name="Zoom").click()
    assert gallery.locator("dialog canvas").bounding_box()["width"] > 2.5 * small["width"]
    gallery.keyboard.press("Escape")
    card.get_by_role("button", name="grade", exact=True).click()
    assert card.locator(".map-legend").text_content().startswith("grade raises it lowers it")
    card.get_by_role("button", name="Reset").click()
    assert (gallery.locator("canvas").count(), card.locator(".map-legend").text_content()) == (0, "")


def test_a_correction_that_acts_is_never_hidden(examples):
    shown = examples.evaluate(
        """() => {
          const concept = at => ({name: `c${at}`, kind: "binary", columns: [at], values: []});
          const concepts = [...Array(40).keys()].map(concept);
          const bytes = new Uint8Array(Float32Array.from(concepts.keys(), at => at / 40).buffer);
          const values = btoa(String.fromCharCode(...bytes));
          const examples = [{values, truth: values, probabilities: btoa("aaaa"), label: 0, name: ""}];
          const cases = {concepts, examples, classes: ["a"], threshold: null};
          const card = new Card(new Case(cases, 0));
          card.current.set(20, 1);
          return card.shownConcepts();
        }"""
    )
    assert shown == [0, 1, 2, 20, 37, 38, 39]
