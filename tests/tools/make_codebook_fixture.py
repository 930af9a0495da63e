"""Stores tests/fixtures/version-2-codebook.tar.gz: codebook runs whose books have no rule on rare vectors,
and every preset as it resolved. Run it with a checkout of version 2 on PYTHONPATH, from another folder."""

import json
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import numpy as np

import conceptry

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
PLACE = Path("/tmp/conceptry-examples")  # stored configs name it
KEYS = {"train.batch_size": 8, "train.epochs": 4, "train.tensorboard_extras": False}
KEYS |= {"data.path": "features", "model.hidden_size": 0, "model.residual_size": 2}
# Each sample's own vector; one that twelve share; and those of whole classes of three.
BOOKS = {"rare": ["noise"], "common": ["odd"], "by-class": ["bit"]}


def make_examples():
    from conceptry.trainer.config.loading import load_config

    random, samples = np.random.default_rng(0), []
    for at in range(40):
        values = [*random.integers(2, size=6), at % 2, *(at % 8 >> bit & 1 for bit in range(3))]
        pixels = random.integers(256, size=(2, 2), dtype=np.uint8)
        split = ("train", "train", "train", "val", "test")[at // 8]
        samples.append(conceptry.Sample(str(at), pixels, at % 8, np.float32(values), split))
    groups = ["noise"] * 6 + ["odd"] + ["bit"] * 3
    concepts = [conceptry.Concept(name=f"{group}{at}", group=group) for at, group in enumerate(groups)]
    conceptry.write_shards(conceptry.Source("noise", concepts, list("abcdefgh"), samples), Path("shards"))
    conceptry.embed("shards", "features", {"backbone.name": "tiny", "data.image_size": 2})
    presets = sorted((Path(conceptry.__file__).parents[1] / "configs").glob("*.yaml"))
    expected = {"presets": {path.stem: load_config(path.stem).model_dump(mode="json") for path in presets}}
    for name, chosen in BOOKS.items():
        keys = KEYS | {"data.concepts": chosen}
        conceptry.train("digits-codebook", keys | {"run.dir": name, "train.max_steps": 5})
        unbroken = conceptry.train("digits-codebook", keys | {"run.dir": "more", "train.max_steps": 8})
        expected[name] = unbroken["test"]["task_loss"]
        shutil.rmtree("more")
        shutil.rmtree(Path(name, "tensorboard"))
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    PLACE.mkdir()
    with chdir(PLACE):
        make_examples()
    with tarfile.open(FIXTURES / "version-2-codebook.tar.gz", "x:gz") as archive:
        archive.add(PLACE, ".")
    shutil.rmtree(PLACE)
