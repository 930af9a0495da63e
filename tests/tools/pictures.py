"""Makes all of docs/images/ from the demo's results.

Run `make demo`, and then `.venv/bin/python tests/tools/pictures.py demo`. The screenshots need Chromium.
"""

import io
import shutil
import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import sync_playwright

import conceptry
from conceptry.shards.sources.benchmarks.digits import STROKES, read_digits

IMAGES = Path(__file__).resolve().parents[2] / "docs/images"
INK, GREY, PALE, RED, GREEN, BLUE = "#1c2433", "#97a1b3", "#e9edf3", "#c0314a", "#14795a", "#2b6cd0"
MISREAD = 985  # a 3 that is legible, and in which the model sees a closed loop
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def save(png, name):
    """With a palette, which keeps the file small."""
    picture = Image.open(io.BytesIO(png)).convert("RGB")
    picture.quantize(dither=Image.Dither.NONE).save(IMAGES / name, optimize=True)


def save_figure(figure, name):
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130)
    save(png.getvalue(), name)


def canvas(width, height):
    """A figure, and axes that cover it and count inches from its top left corner."""
    figure = Figure((width, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return figure, axes


def write(axes, x, y, text, color=INK, size=11, **style):
    axes.text(x, y, text, color=color, size=size, va="center", **style)


def draw_digit(axes, sample, left, top, side):
    axes.imshow(sample.image, cmap="gray", extent=(left, left + side, top + side, top), aspect="auto")


def draw_prediction(axes, left, heading, prediction, corrected, right):
    write(axes, left, 0.3, heading, weight="bold")
    for row, reading in enumerate(prediction.concepts):
        y, marked = 0.72 + 0.31 * row, reading.name == corrected
        color = (BLUE if reading.intervened else RED) if marked else None
        weight = "bold" if marked else "normal"
        write(axes, left, y, reading.name.replace("_", " "), color or INK, weight=weight)
        axes.barh(y, 0.9, 0.13, left + 1.45, color=PALE)
        axes.barh(y, 0.9 * reading.value, 0.13, left + 1.45, color=color or GREY)
        write(axes, left + 2.9, y, f"{reading.value:.0%}", color or INK, ha="right", weight=weight)
    answer = f"Answer: {prediction.label}  ({prediction.confidence:.0%} sure)"
    box = {"boxstyle": "round,pad=0.45", "facecolor": GREEN if right else RED, "linewidth": 0}
    write(axes, left + 1.45, 2.5, answer, "white", 13, ha="center", weight="bold", bbox=box)


def draw_idea(model, samples):
    sample, corrected = samples[MISREAD], "closed_loop"
    before, after = model.predict(sample.image), model.predict(sample.image, {corrected: 0})
    if sample.split != "test" or not before.label != after.label == str(sample.label):
        sys.exit(
            "MISREAD must be a test digit that the model misreads until it is corrected. Choose another."
        )
    figure, axes = canvas(9.6, 2.9)
    write(axes, 0.2, 0.3, f"A handwritten {sample.label}", weight="bold")
    draw_digit(axes, sample, 0.2, 0.58, 1.55)
    draw_prediction(axes, 2.6, "The model predicts concepts", before, corrected, right=False)
    draw_prediction(axes, 6.4, "You correct one of them", after, corrected, right=True)
    for x in (1.95, 5.72):
        axes.annotate("", (x + 0.45, 1.34), (x, 1.34), arrowprops={"arrowstyle": "-|>", "color": INK})
    save_figure(figure, "idea.png")


def draw_concepts(samples):
    figure, axes = canvas(7.4, 2.35)
    for row, name in enumerate(STROKES):
        write(axes, 0.1, 0.95 + 0.3 * row, name)
        axes.barh(0.95 + 0.3 * row, 7.4, 0.3, color="white" if row % 2 else PALE)
    for digit in range(10):
        left = 1.6 + 0.58 * digit
        draw_digit(axes, next(sample for sample in samples if sample.label == digit), left, 0.25, 0.5)
        write(axes, left + 0.25, 0.13, str(digit), ha="center", weight="bold")
        for row, digits in enumerate(STROKES.values()):
            text, color = ("yes", INK) if digit in digits else ("–", GREY)
            write(axes, left + 0.25, 0.95 + 0.3 * row, text, color, ha="center")
    save_figure(figure, "concepts.png")


def take_screenshots(report):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page = browser.new_page(viewport={"width": 1200, "height": 900})

        page.goto((report / "report.html").as_uri())
        verdicts = page.locator(".verdicts").bounding_box()
        top = {"x": 0, "y": 0, "width": 1200, "height": verdicts["y"] + verdicts["height"] + 8}
        save(page.screenshot(full_page=True, clip=top), "report.png")

        page.goto((report / "examples.html").as_uri())
        page.get_by_role("tab", name="codebook").click()
        cards = page.locator(".model:visible .card")
        cards.first.get_by_role("button", name="Correct all").click()
        first = cards.first.bounding_box()
        row = {"x": 0, "y": first["y"] - 8, "width": 1200, "height": first["height"] + 16}
        save(page.screenshot(clip=row), "gallery.png")


if __name__ == "__main__":
    demo, digits = Path(sys.argv[1]).resolve(), read_digits().samples
    draw_idea(conceptry.load(demo / "runs/codebook"), digits)
    draw_concepts(digits)
    take_screenshots(demo / "report")
