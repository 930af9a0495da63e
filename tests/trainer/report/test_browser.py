"""The page itself, in Chromium."""

import pytest

from conceptry.trainer.evaluation.verdict import MEANINGS
from tests.trainer.report.making import CLASSES, CONCEPTS, cut_off, open_tab

pytestmark = pytest.mark.slow


def test_names_stay_text_and_every_picture_loads(page, examples):
    assert page.locator("h2").first.text_content() == "Verdict"
    table = open_tab(page, "eecbm").locator("table").first
    assert table.locator("tbody td:first-child").all_text_contents() == CONCEPTS
    card = open_tab(examples, "eecbm").locator(".card").first
    assert set(card.locator(".name").all_text_contents()) == set(CONCEPTS)
    guesses = set(examples.locator(".guess bdi").all_text_contents())
    assert "<img src=x onerror=alert(1)>" in guesses <= set(CLASSES)
    for shown, pictures in ((page, 5), (examples, 10)):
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


def test_nothing_is_cut_off_on_a_phone_or_on_paper(page, examples):
    assert (cut_off(page, 360), cut_off(examples, 360)) == ([], [])
    page.get_by_role("link", name="Audit").click()
    assert page.locator("nav").bounding_box()["y"] < 0 < page.locator("#audit h2").bounding_box()["y"]
    curves = page.locator("[data-figure=interventions]")
    assert [plot.bounding_box()["width"] > 300 for plot in curves.locator("img").all()] == [True] * 3
    assert "by uncertainty" in curves.locator(".legend li").all_inner_texts()
    for shown in (page, examples):
        shown.emulate_media(media="print")
        assert cut_off(shown, 720) == []


def test_the_page_names_its_subject_and_explains_its_names_and_columns(page):
    assert page.title() == "3 models on digits · conceptry report"
    page.get_by_text("What the verdicts mean").click()
    assert page.locator("#verdict details dd:visible").all_inner_texts() == list(MEANINGS.values())
    page.get_by_text("What the verdicts mean").click()
    page.get_by_text("What the names mean").click()
    assert page.locator("#verdict dt:visible bdi").all_inner_texts() == ["cbm", "crbm", "eecbm", "+ hsic"]
    assert "Concept-residual model" in page.locator(".verdict", has_text="crbm + hsic").inner_text()
    unexplained = page.evaluate(
        """[...document.querySelectorAll("th.number")].filter(heading =>
          ![...heading.closest(".panel").querySelectorAll("dt")].some(term =>
            heading.textContent.startsWith(term.textContent) && term.nextSibling.textContent)
        ).map(heading => heading.textContent)"""
    )
    assert set(unexplained) == {"Samples", "Parameters", "Value"}
