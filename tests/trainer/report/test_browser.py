"""The page itself, in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

import conceptry
from conceptry.shards.reader import ShardSet
from conceptry.trainer.cli.main import app
from conceptry.trainer.report.page import write_report
from tests.running import require
from tests.trainer.report.making import CLASSES, CONCEPTS, short_run

pytestmark = pytest.mark.slow
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
RUNS = {
    "crbm + hsic": ("digits-crbm", {}),
    "eecbm": ("digits-eecbm", {"model.intervention_rate": 0.5}),
    "cbm": ("digits-cbm", {"model.head_layers": 2}),
}


@pytest.fixture(scope="module")
def runs(awkward, tmp_path_factory):
    require("chromium")
    root = tmp_path_factory.mktemp("runs")
    return {
        label: short_run(preset, awkward, root / label, keys).path for label, (preset, keys) in RUNS.items()
    }


@pytest.fixture(scope="module")
def report(runs, tmp_path_factory):
    return write_report(list(runs.values()), tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def browser(report):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


def opened(browser, file, folder):
    """The page alone, away from the files that were written beside it. Every test also fails on a console
    message, an error, a dialog or a request."""
    page, faults, address = browser.new_page(), [], shutil.copyfile(file, folder / file.name).as_uri()
    for event in ("console", "pageerror", "dialog"):
        page.on(event, faults.append)
    page.on("request", lambda request: request.url == address or faults.append(request.url))
    page.goto(address)
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def page(browser, report, tmp_path_factory):
    yield from opened(browser, report.page, tmp_path_factory.mktemp("alone"))


@pytest.fixture
def examples(browser, report, tmp_path_factory):
    yield from opened(browser, report.examples, tmp_path_factory.mktemp("alone"))


def open_tab(page, label):
    page.get_by_role("tab", name=label, exact=True).click()
    return page.locator(".model:visible")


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


def test_names_stay_text_and_every_picture_loads(page, examples):
    assert page.locator("h2").first.text_content() == "Verdict"
    table = open_tab(page, "eecbm").locator("table").first
    assert table.locator("tbody td:first-child").all_text_contents() == CONCEPTS
    card = open_tab(examples, "eecbm").locator(".card").first
    assert set(card.locator(".name").all_text_contents()) == set(CONCEPTS)
    guesses = set(examples.locator(".guess bdi").all_text_contents())
    assert "<img src=x onerror=alert(1)>" in guesses <= set(CLASSES)
    for shown, pictures in ((page, 5), (examples, 25)):
        assert shown.evaluate("window.injected") is None
        widths = shown.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) > pictures
        assert min(widths) > 0


def test_the_report_links_to_examples_that_say_what_they_hold(browser, report):
    page = browser.new_page()
    page.goto(report.page.as_uri())
    assert page.locator(".card").count() == 0
    page.get_by_role("link", name="Examples", exact=True).click()
    assert page.locator("main > :first-child").text_content().startswith("This page holds the data")
    assert page.locator(".card").count() > 0


def test_a_heading_sorts_its_table(page):
    table = open_tab(page, "crbm + hsic").locator("table").first
    column = table.locator("th").all_text_contents().index("AUROC") + 1
    for descending in (True, False):
        table.get_by_role("button", name="AUROC").click()
        *values, undefined = table.locator(f"tbody td:nth-child({column})").all_text_contents()
        assert len(set(values)) > 1
        assert (list(map(float, values)), undefined) == (sorted(map(float, values), reverse=descending), "")


def test_tables_and_figures_download_from_the_page(page):
    for selector, link, start in (
        ("[data-table=audit]", "CSV", b"Model,Seeds"),
        ("[data-figure=pareto]", "PDF", b"%PDF"),
    ):
        with page.expect_download() as download:
            page.locator(selector).get_by_role("link", name=link).click()
        assert download.value.path().read_bytes().startswith(start)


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


@pytest.mark.parametrize(("media", "width"), [("screen", 375), ("print", 720)])
def test_nothing_is_cut_off_on_a_phone_or_on_paper(page, examples, media, width):
    overflowing = """[document.documentElement, ...document.querySelectorAll(".scroll, .card, .concept-list")]
        .filter(one => one.scrollWidth > one.clientWidth).length"""
    for shown in (page, examples):
        shown.set_viewport_size({"width": width, "height": 700})
        shown.emulate_media(media=media)
        assert shown.evaluate(overflowing) == 0
    if media == "screen":
        page.get_by_role("link", name="Audit").click()
        assert page.locator("nav").bounding_box()["y"] < 0 < page.locator("#audit h2").bounding_box()["y"]
        assert page.locator("[data-figure=interventions] img").bounding_box()["width"] > 2 * width
