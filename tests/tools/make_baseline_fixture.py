"""Stores tests/fixtures/version-1-baselines.tar.gz: runs of the baselines whose form has since changed, and
every preset as it resolved. Run it with a checkout of version 1 on PYTHONPATH, from another folder."""

import json
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import conceptry
from conceptry.trainer.config.loading import load_config

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
PLACE = Path("/tmp/conceptry-examples")  # stored configs name it
KEYS = {"data.path": "features", "train.batch_size": 8, "train.epochs": 4, "train.tensorboard_extras": False}
BASELINES = {
    "ecbm": KEYS | {"model.embedding_size": 2},
    "coopcbm": KEYS | {"model.hidden_size": 4},
    "probcbm": KEYS | {"model.embedding_size": 2, "model.class_embedding_size": 4},
}

if __name__ == "__main__":
    with tarfile.open(FIXTURES / "version-1.tar.gz") as archive:
        archive.extractall(
            PLACE, [member for member in archive if "/features" in member.name[:11]], filter="data"
        )
    with chdir(PLACE):
        presets = sorted((Path(conceptry.__file__).parents[1] / "configs").glob("*.yaml"))
        expected = {
            "presets": {preset.stem: load_config(preset.stem).model_dump(mode="json") for preset in presets}
        }
        for name, keys in BASELINES.items():
            conceptry.train(f"digits-{name}", keys | {"run.dir": name, "train.max_steps": 5})
            unbroken = conceptry.train(f"digits-{name}", keys | {"run.dir": "more", "train.max_steps": 8})
            expected[name] = unbroken["test"]["task_loss"]
            shutil.rmtree("more")
            shutil.rmtree(Path(name, "tensorboard"))
        Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(FIXTURES / "version-1-baselines.tar.gz", "x:gz") as archive:
        archive.add(PLACE, ".")
    shutil.rmtree(PLACE)
