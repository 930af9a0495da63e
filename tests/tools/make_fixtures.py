"""Stores a small example of each format, made from 40 digits, as tests/fixtures/NAME.tar.gz.

When a format changes, add an archive with `tests/tools/offline python tests/tools/make_fixtures.py NAME`.
The earlier ones stay as they are: they stand for what users have on disk.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import conceptry
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.trainer.backbones.backbone import BackboneConfig
from conceptry.trainer.evaluation.evaluate import evaluate
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.inference.export import export

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
PLACE = Path("/tmp/conceptry-examples")  # stored configs name it
SMALL = {"train.batch_size": 8, "train.epochs": 4, "train.max_steps": 5, "train.tensorboard_extras": False}
RUNS = {
    "eecbm": ("digits-eecbm", {"data.path": "shards", "data.image_size": 2, "model.feature_size": 2}),
    "crbm": ("digits-crbm", {"data.path": "features", "model.hidden_size": 0, "model.residual_size": 2}),
}
LENGTHENED = 8
SEARCH = """\
base: digits-cbm
data.path: features
train: {batch_size: 8, epochs: 1}
search: {dir: search, space: {train.lr: [0.01, 0.1]}}
"""


def make_examples():
    digits = read_digits()
    splits = ("train", "train", "train", "val", "test")
    samples = [replace(sample, split=splits[at // 8]) for at, sample in enumerate(digits.samples[:40])]
    conceptry.write_shards(replace(digits, samples=samples), Path("shards"), progress=False)
    embed("shards", Path("features"), BackboneConfig(name="tiny"), Preprocessing(image_size=2))
    ShardSet("shards").split("test").image(0).save("digit.png")
    expected = {}
    for name, (preset, overrides) in RUNS.items():
        conceptry.train(preset, SMALL | overrides | {"run.dir": name})
        evaluate(name)
        unbroken = conceptry.train(
            preset, SMALL | overrides | {"run.dir": "more", "train.max_steps": LENGTHENED}
        )
        shutil.rmtree("more")
        expected[name] = {"lengthened_loss": unbroken["test"]["task_loss"]}
    export("eecbm", Path("export"))
    for program in Path("export").glob("*.pt2"):  # torch's format, not ours
        program.unlink()
    expected["probabilities"] = conceptry.load("eecbm").predict("digit.png", {"open_curve": 1}).probabilities
    Path("expected.json").write_text(json.dumps(expected))
    Path("search.yaml").write_text(SEARCH)
    subprocess.run([sys.executable, "-m", "conceptry", "search", "search.yaml"], check=True)


if __name__ == "__main__":
    PLACE.mkdir()
    with chdir(PLACE):
        make_examples()
    with tarfile.open(FIXTURES / f"{sys.argv[1]}.tar.gz", "x:gz") as archive:
        archive.add(PLACE, ".")
    shutil.rmtree(PLACE)
