"""Every `conceptry` command of the manual is one that conceptry accepts, and the guides' run on tiny data."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.config.loading import load_config
from conceptry.tune.space import Space
from conceptry.tune.spec import load_spec
from tests.command_lines import check_command, check_mention, commands_in
from tests.running import ROOT, blocks, run
from tests.shards.images.dicom_files import dicom_bytes
from tests.shards.sources.benchmarks.test_nih import nih_tree
from tests.shards.sources.benchmarks.test_oai import grade_folders
from tests.shards.sources.trees import chexpert_tree, picture, put
from tests.trainer.cli.commands import run_in_process

PAGES = [str(page.relative_to(ROOT)) for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
# Added to each `train`, so that it downloads nothing and ends at once.
BRIEFLY = [
    "backbone.name=tiny",
    "data.image_size=8",
    "train.batch_size=4",
    "train.max_steps=2",
    "train.tensorboard_extras=false",
]


def shown_commands(page):
    return list(commands_in("".join(blocks(page, "sh"))))


def run_commands(page):
    """As a shell would, but in this process."""
    for _, *words in shown_commands(page):
        # These take seconds each, and the README's run in tests/test_docs.py.
        if words[0] == "export" or (words[0] == "report" and "--out" not in words):
            continue
        expanded = [path for word in words for path in (sorted(Path().glob(word)) if "*" in word else [word])]
        run_in_process(expanded + BRIEFLY * (words[0] == "train"))


def test_commands_are_found_behind_launchers_and_before_pipes():
    script = """\
python - <<'END'
import conceptry
END
A=1 conceptry train a 'b=[1, 2]' > log  # conceptry demo
sbatch --nodes=2 \\
    slurm/tune.sh b && .venv/bin/conceptry presets | head
sbatch --wrap "srun conceptry doctor"
pip install conceptry
"""
    assert [words[1:] for words in commands_in(script)] == [
        ["train", "a", "b=[1, 2]"],
        ["search", "b"],
        ["presets"],
        ["doctor"],
    ]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_options_presets_and_keys_exist(page, tmp_path):
    for words in shown_commands(page):
        check_command(words)
    prose = re.sub(r"(?ms)^ *```.*?^ *```", "", (ROOT / page).read_text())
    for mention in re.findall(r"`(conceptry [^`]*)`", prose):
        check_mention(shlex.split(mention))
    for block in blocks(page, "yaml"):
        file = put(tmp_path / "shown.yaml", block.encode())
        Space(load_spec(file)) if re.search(r"(?m)^search\b", block) else load_config(file)


@pytest.mark.slow
def test_the_guides_to_radiographs_and_reviews(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nih_tree(Path("downloads/nih"))
    chexpert_tree(Path("downloads/chexpert"))
    grade_folders(Path("downloads/knees"))
    rows = ["image,label,patient,sex,concepts"]
    for at, pixels in enumerate(np.random.default_rng(0).integers(4096, size=(40, 8, 8), dtype=np.uint16)):
        put(Path(f"{at}.dcm"), dicom_bytes(pixels))
        label, findings = ("abnormal", "Effusion|Mass") if at % 2 else ("normal", "No Finding")
        rows.append(f"{at}.dcm,{label},P{at // 2},female,{findings}")
    put(Path("chest.csv"), rows)
    run_commands("docs/radiographs.md")
    assert Path("paper/report.html").exists()
    assert Path("runs/chest/metrics.json").exists()

    knees = ShardSet("data/knees").manifest
    put(Path("new-images/new.png"), picture(99, "PNG", "L"))
    put(
        Path("corrections.csv"),
        ["image,concept,value", f"new.png,{knees.concepts[0].name},1", f"new.png,label,{knees.classes[1]}"],
    )
    run_commands("docs/review.md")
    assert "new.png" in Path("review/review.html").read_text()
    assert ShardSet("data/knees-2").manifest.splits["train"].count == knees.splits["train"].count + 1
    assert Path("runs/knees-2/metrics.json").exists()


@pytest.mark.slow
def test_the_guides_that_go_on_from_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = read_digits()
    write_shards(replace(source, samples=source.samples[::12]), Path("demo/shards"), workers=1)
    run("digits-crbm", "demo/shards", "demo/runs/crbm-hsic", {"train.max_steps": 2})
    for at, name in enumerate(["photo.png", "more-photos/3.png", "more-photos/7.png"]):
        put(Path(name), picture(at, "PNG", "L"))
    run_commands("docs/audit.md")
    assert Path("samples.csv").exists()
    run_commands("docs/deployment.md")
    assert len(Path("predictions.csv").read_text().splitlines()) == 3
    assert len(list(Path("maps").rglob("*.png"))) == 3
