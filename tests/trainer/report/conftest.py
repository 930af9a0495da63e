import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from conceptry.shards.format.source import Concept
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.report.page import write_report
from tests.running import require
from tests.trainer.report.cases import write_clinic
from tests.trainer.report.making import CLASSES, CONCEPTS, opened, short_run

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


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """A third of the digits under awkward names, with two concepts in a group and the last one graded."""
    source, out = read_digits(), tmp_path_factory.mktemp("data") / "awkward"
    groups, kinds = ["<b>", "<b>", *CONCEPTS[2:]], ["binary"] * 4 + ["graded"]
    concepts = [
        Concept(name=name, group=group, kind=kind)
        for name, group, kind in zip(CONCEPTS, groups, kinds, strict=True)
    ]
    source = replace(source, concepts=concepts, classes=CLASSES, samples=source.samples[::3])
    write_shards(source, out, workers=1, progress=False)
    return out


@pytest.fixture(scope="session")
def runs(awkward, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return {
        label: short_run(preset, awkward, root / label, keys).path for label, (preset, keys) in RUNS.items()
    }


@pytest.fixture(scope="session")
def report(runs, tmp_path_factory):
    return write_report(list(runs.values()), tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    return write_clinic(tmp_path_factory.mktemp("data") / "clinic")


@pytest.fixture(scope="session")
def clinic_runs(clinic, tmp_path_factory):
    """A model whose concepts move each other, with a threshold; and one that no page can replay."""
    root = tmp_path_factory.mktemp("runs")
    keys = {"codebook": {"train.threshold": 0.2}, "scbm": {"train.epochs": 1}}
    return {name: short_run(f"digits-{name}", clinic, root / name, keys[name]).path for name in keys}


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running, in which no other test could start one."""
    require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def page(report, browser, tmp_path_factory):
    yield from opened(browser, report.page, tmp_path_factory.mktemp("alone"))


@pytest.fixture
def examples(report, browser, tmp_path_factory):
    yield from opened(browser, report.examples, tmp_path_factory.mktemp("alone"))
