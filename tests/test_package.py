"""conceptry as it arrives on a user's machine: from a wheel or a git URL, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.running import OFFLINE, ROOT, conceptry, documented_model, installed_conceptry, require
from tests.tune.searches import rows, write_search

LINKED = ("shards", "trainer", "tune", "configs", "slurm")  # into conceptry/
PIP = [sys.executable, "-m", "pip", "--quiet"]
LOCAL = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with what a clone would hold."""
    require("git")
    folder = tmp_path_factory.mktemp("source")
    for name in ("conceptry", *LINKED):
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for words in (["init"], ["add", "."], ["commit", "--message", "source"]):
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
    return folder


def assert_holds_the_source(wheel, source):
    files = map(Path, subprocess.check_output(["git", "ls-files"], cwd=source, text=True).splitlines())
    expected = {
        str(file) if file.parts[0] == "conceptry" else f"conceptry/{file}"
        for file in files
        if len(file.parts) > 1 and not (source / file).is_symlink()
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    """A folder with the installed wheel, which was built from a git URL."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *LOCAL, f"git+{source.as_uri()}"], cwd=folder, check=True)
    (wheel,) = folder.glob("*.whl")
    assert_holds_the_source(wheel, source)
    subprocess.run([*PIP, "install", *LOCAL, "--target", folder / "site", wheel], check=True)
    return folder / "site"


@pytest.fixture
def project(tmp_path):
    """A user's working folder, whose own modules have the names of conceptry's folders."""
    for name in ("trainer", "tune", "shards"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('imported the user\\'s {name}.py')")
    (tmp_path / "my_models.py").write_text(documented_model())
    return tmp_path


def run_from(site, folder, *command):
    environment = os.environ | {"PYTHONPATH": str(site)}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


@pytest.mark.slow
def test_a_wheel_that_is_built_from_the_sdist_lacks_nothing(source, tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", tmp_path]
    subprocess.run([*build, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert_holds_the_source(wheel, source)


@pytest.mark.slow
def test_the_demo_runs_from_the_wheel(site, tmp_path):
    """With fewer epochs in the installed recipe, which also shows that the wheel's own is read."""
    recipe = site / "conceptry/configs/data/digits.yaml"
    recipe.write_text(recipe.read_text().replace("epochs: 30", "epochs: 2"))
    table = run_from(site, tmp_path, site / "bin/conceptry", "demo")
    assert all(name in table for name in ("CBM", "CRBM + HSIC", "EE-CBM", "trivial baseline", "tensorboard"))
    metrics = [json.loads(file.read_text()) for file in tmp_path.glob("demo/runs/*/metrics.json")]
    assert [run["steps"] for run in metrics] == [2 * 18] * 5
    assert list(tmp_path.glob("demo/**/report.html"))


@pytest.mark.slow
def test_the_wheel_trains_searches_and_loads_a_users_model_beside_clashing_modules(site, project, digits):
    require("unshare", "ip", root=True)
    os.environ["SLURM_CPUS_ON_NODE"] = "1"  # so that one of Ray's actors trains both trials
    command = (site, project, OFFLINE, site / "bin/conceptry")
    keys = {"model.name": "my_models.py:DropoutCBM", "train.max_steps": 3}
    words = ["digits-cbm", *(f"{key}={value}" for key, value in keys.items()), f"data.path={digits}"]
    run_from(*command, "train", *words, "run.dir=run", "--nproc=2")
    search = write_search(project, digits, {"space": {"model.dropout": [0.1, 0.3]}}, **keys)
    run_from(*command, "search", search)
    assert [row["status"] for row in rows(project / "out")] == ["completed"] * 2
    elsewhere = conceptry("evaluate", "../run", "--json", cwd=project / "out").stdout
    stored = json.loads((project / "run/metrics.json").read_text())["test"]
    assert json.loads(elsewhere)["task_loss"] == pytest.approx(stored["task_loss"])


@pytest.mark.slow
def test_a_script_called_tune_trains_beside_clashing_modules(site, project, digits):
    keys = {
        "data.path": str(digits),
        "run.dir": "run",
        "train.max_steps": 2,
        "train.tensorboard_extras": False,
    }
    (project / "tune.py").write_text(
        f"import conceptry\nprint(conceptry.train('digits-cbm', {keys})['steps'])"
    )
    assert run_from(site, project, sys.executable, "tune.py") == "2\n"


def test_the_version(project):
    printed = installed_conceptry("--version", cwd=project).stdout
    assert printed == f"conceptry {metadata.version('conceptry')}\n"


def test_the_search_script_is_the_command(project):
    printed = subprocess.check_output([sys.executable, ROOT / "tune/search.py", "--help"], cwd=project)
    assert b"Search hyperparameters" in printed


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("conceptry.trainer.cli.main", {"torch", "ray", "sklearn"}),
        ("conceptry.trainer.network.network", {"accelerate", "deepspeed", "ray", "timm"}),
    ],
)
@pytest.mark.slow
def test_heavy_libraries_load_only_when_used(module, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True
    )
    assert unwanted.isdisjoint(loaded.split())
