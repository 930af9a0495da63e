"""The tutorial's commands and the notebook's cells run, and show what their texts say."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.running import ROOT, blocks
from tests.trainer.cli.commands import run_in_process

# Added to a `train` of each preset, so that it ends soon and downloads nothing.
BRIEFLY = {
    "digits-codebook": ["train.epochs=3", "train.tensorboard_extras=false"],
    "photos-codebook": [
        "backbone.name=tiny",
        "data.image_size=8",
        "train.max_steps=2",
        "train.tensorboard_extras=false",
    ],
}


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = "".join(blocks("docs/tutorial.md", "sh"))
    (make_folder,) = re.findall(r"(?ms)<<'END'\n(.*?)^END$", script)
    exec(make_folder, {})
    table = Path("my-digits/labels.csv").read_text().splitlines(keepends=True)
    assert "".join(table[:4]) in blocks("docs/tutorial.md", "text")
    Path("my-photos").mkdir()
    Path("my-photos/images").symlink_to("../my-digits/images")
    Path("my-photos/labels.csv").write_text("".join(table[:101]))

    for line in re.findall(r"(?m)^conceptry (.*)", script):
        words = shlex.split(line, comments=True)
        run_in_process(words + (BRIEFLY[words[1]] if words[0] == "train" else []))

    printed = capsys.readouterr().out
    assert "Samples: 1,258 train, 180 val, 359 test. Classes: 10. Concepts: 4 binary." in printed
    assert "Verdict: Uses its concepts" in printed
    assert "set; the model said" in printed
    assert "images/985.png" in Path("samples.csv").read_text()  # so the mistake is a test image
    assert Path("runs/my-digits/report/examples.html").exists()
    assert Path("runs/my-photos/metrics.json").exists()


def test_the_notebook_corrects_a_mistake(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for cell in json.loads((ROOT / "examples/digits.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), variables)
    assert "Verdict: uses" in capsys.readouterr().out
    assert variables["mistaken"].label != variables["corrected"].label == variables["digit"]
