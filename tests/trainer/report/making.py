"""Short runs to report on, and ways to read a report back."""

import csv
import html
import json
import re
import shutil
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from conceptry.trainer.training.run import train
from conceptry.tune.features import SharedFeatures
from conceptry.tune.results import write_results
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


@contextmanager
def undrawn():
    """Figures are most of a report's time, so a test that looks at none leaves them blank."""
    with (
        patch("matplotlib.figure.Figure.savefig"),
        patch("sklearn.manifold.TSNE.fit_transform", lambda _, vectors: np.zeros((len(vectors), 2))),
    ):
        yield


def finish_search(folder, finish=None):
    """Runs a planned search's trials in this process, and leaves what the search would."""
    while waiting := [(group, trial) for group in folder.groups for trial in group.trials if not trial.ended]:
        for group, trial in waiting:
            finish(trial) if finish else train(folder.config(group, trial))
            trial.load()
        folder.plan_retraining()
    write_results(folder, SharedFeatures(folder.path / "features"))
    return folder.path


def assert_search_is_shown(search):
    """Its report has every trial with its searched values and its score, and the winner's on a card."""
    record = json.loads((search / "search.json").read_text())
    markup = (search / "report/report.html").read_text("utf-8")
    table = markup.partition('data-table="trials"')[2].partition('class="foot"')[0]
    card = re.search(r"(?s)<article.*?</article>", markup)[0]
    with (search / "results.csv").open(newline="") as file:
        trials = list(csv.DictReader(file))
    assert len({trial["setting"] for trial in trials}) > 1
    for trial in trials:
        row = "".join(re.findall(rf"<tr>.*>{trial['trial']}<.*</tr>", table))
        assert f">{float(trial['val_task_accuracy']):.3f}<" in row
        assert ("chosen" in row or "retrained" in row) == (trial["trial"] in record["best"])
        for key in record["keys"]:
            value = f"{float(trial[key]):.4g}" if trial[key][0].isdigit() else trial[key]
            assert f">{value}<" in row
            assert f"{key}={value}<" in card or trial["trial"] not in record["best"]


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


def cut_off(page, width):
    """All that is wider or taller than the room that it has, or lies outside the window or its cell."""
    page.set_viewport_size({"width": width, "height": 700})
    return page.evaluate(
        """async () => {
          await new Promise(requestAnimationFrame);
          const boxes = "html, .rows, .panel, .verdict, .card, .legend li, .plots img, td";
          return [...document.querySelectorAll(boxes)].filter(box =>
            box.scrollWidth > box.clientWidth + 1 || box.getBoundingClientRect().right > innerWidth
            || box.matches(".rows, .panel") && box.scrollHeight > box.clientHeight + 1
          ).map(box => box.outerHTML.slice(0, 120));
        }"""
    )
