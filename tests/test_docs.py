"""The manual's commands run as written, and its reference and links are current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conceptry.trainer.config.changes import FREE_KEYS
from tests.running import OFFLINE, ROOT, blocks, require
from tests.tools import config_reference
from tests.trainer.report.making import assert_search_is_shown
from tests.warm import with_warm_commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_shell(script, folder, *wrapper):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = [*wrapper, "bash", "-euo", "pipefail", "-c", script]
    return with_warm_commands(*command, cwd=folder, env=os.environ | {"PATH": path}).stdout


@pytest.mark.slow
def test_the_readmes_commands(tmp_path):
    require("unshare", "ip", "make", root=True)
    first, tour = blocks("README.md", "sh")
    # `make test` is what runs this test, and tests/test_package.py runs the demo.
    planned = subprocess.check_output(
        first.replace("make ", "make --dry-run "), shell=True, cwd=ROOT, text=True
    )
    assert "conceptry demo" in planned
    assert "pytest" in planned
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").touch()  # the real one would hide the warm commands
    (tmp_path / "tune").symlink_to(ROOT / "tune")
    os.environ["SLURM_CPUS_ON_NODE"] = "1"  # so that one of Ray's actors trains all trials
    run_shell(tour, tmp_path, OFFLINE)
    assert list(tmp_path.glob("runs/search/best.yaml"))
    assert list(tmp_path.rglob("report.html"))
    assert_search_is_shown(tmp_path / "runs/search")


@pytest.mark.slow
def test_the_own_data_tutorial(tmp_path):
    printed = run_shell("".join(blocks("docs/own-data.md", "sh")), tmp_path)
    assert "images/0.png: 0 (" in printed
    assert "set; the model said" in printed
    assert (tmp_path / "data/by-class/manifest.json").exists()


@pytest.mark.slow
def test_the_python_examples(tmp_path):
    module, training = blocks("docs/own-model.md", "python")
    (tmp_path / "my_models.py").write_text(module)
    (tmp_path / "examples.py").write_text("".join([*blocks("docs/python.md", "python"), training]))
    with (tmp_path / "examples.py").open("a") as script:
        script.write(
            'print("own model:", conceptry.load("runs/mine").predict("zero.png").concepts[0].name)\n'
        )
    accuracy, label, *_, last_line = run_shell("python examples.py", tmp_path).splitlines()
    assert (float(accuracy) > 0.7, label, last_line) == (True, "0", "own model: odd")


def test_the_config_reference_is_current():
    introduction, _, tables = config_reference.PAGE.read_text().partition(config_reference.MARK)
    assert tables == config_reference.reference(), "run tests/tools/config_reference.py"
    for key in FREE_KEYS:
        assert re.sub(r"^train\.", "", re.sub(r"zero\.\w+", "zero.*", key)) + "`" in introduction


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
