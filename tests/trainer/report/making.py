"""Short runs to report on, and ways to read a report back."""

import csv
import html
import json
import re
import shutil

from tests.running import run

CONCEPTS = ["</script><script>window.injected=1</script>", "=1+1", "a_b%", "翼の色 $\\frac{$", "size|\ngrade"]
CLASSES = [
    "<script>",
    "<img src=x onerror=alert(1)>",
    "=1+1",
    "_a_b%",
    "$x^{$",
    "数字",
    "شش",
    "{{ 7 }}",
    "8\x07",
    "9",
]


def short_run(preset, data, folder, overrides=None):
    return run(
        preset, data, folder, {"train.epochs": 4, "train.tensorboard_extras": False, **(overrides or {})}
    )


def read_table(report, name):
    with (report.page.parent / "tables" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def galleries(report):
    found = re.findall(r'<script type="application/json">(.*?)</script>', report.examples.read_text("utf-8"))
    return list(map(json.loads, found))


def page_text(page):
    markup = re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", page.read_text("utf-8"))
    return " ".join(html.unescape(markup).split())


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


def open_tab(page, label):
    page.get_by_role("tab", name=label, exact=True).click()
    return page.locator(".model:visible")
