"""Each source's shards train for a few steps with its presets."""

import math

import pytest

from conceptry.shards.sources.benchmarks.awa2 import read_awa2
from conceptry.shards.sources.benchmarks.celeba import read_celeba
from conceptry.shards.sources.benchmarks.chexpert import read_chexpert
from conceptry.shards.sources.benchmarks.cifar100 import read_cifar100
from conceptry.shards.sources.benchmarks.cub import read_cub, read_travelingbirds
from conceptry.shards.sources.benchmarks.oai import read_oai
from conceptry.shards.sources.benchmarks.protocols import CelebaProtocol, ChexpertProtocol, CubProtocol
from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.sources.webdataset import read_webdataset
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.writing.writer import write_shards
from tests.running import final_state, run
from tests.shards.sources import trees
from tests.shards.sources.benchmarks.test_cifar100 import binary_form
from tests.shards.sources.test_webdataset import FORMS, write_tar

SOURCES = {
    "awa2": lambda root: read_awa2(trees.awa2_tree(root)),
    "celeba": lambda root: read_celeba(trees.celeba_tree(root), CelebaProtocol(one_in=4)),
    "chexpert": lambda root: read_chexpert(
        trees.chexpert_tree(root), ChexpertProtocol("unknown", val_fraction=0.3)
    ),
    "cifar100": lambda root: read_cifar100(binary_form(root)),
    "cub": lambda root: read_cub(trees.cub_tree(root), CubProtocol("soft")),
    "oai": lambda root: read_oai(trees.oai_tree(root)),
    "travelingbirds": lambda root: read_travelingbirds(trees.travelingbirds_tree(root), root, CubProtocol()),
    "table": lambda root: read_own_images(trees.own_tree(root), TableOptions()),
    "webdataset": lambda root: read_webdataset(
        write_tar(root / "a.tar", FORMS["list"], range(20)), TableOptions(), root
    ),
}
SMALL = {
    "backbone.name": "tiny",
    "data.image_size": 8,
    "train.batch_size": 6,
    "train.max_steps": 3,
    "train.tensorboard_extras": False,
}


@pytest.fixture(scope="module", params=SOURCES)
def shards(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    return root / "shards", write_shards(
        SOURCES[request.param](root / "download"), root / "shards", workers=1
    )


@pytest.mark.parametrize("model", ["cbm", "crbm", "eecbm"])
def test_a_few_steps(shards, model, tmp_path):
    folder, manifest = shards
    family = "cub" if manifest.source in ("table", "webdataset") else manifest.source
    scores = run(f"{family}-{model}", folder, tmp_path / "run", SMALL).metrics()["test"]
    assert scores["samples"] == manifest.splits["test"].count
    assert math.isfinite(scores["task_loss"])
    assert all(tensor.isfinite().all() for tensor in final_state(tmp_path / "run").values())
