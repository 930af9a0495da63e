"""WBCAtt (Tsutsui, Pang and Wen 2023): three tables, which describe cells of the PBC data set."""

from dataclasses import replace
from pathlib import Path

from conceptry.shards.format.source import Source
from conceptry.shards.sources.files.layout import require
from conceptry.shards.sources.image_table import read_own_images
from conceptry.shards.tables.options import TableOptions


def read_wbcatt(root: Path) -> Source:
    tables = [
        require(root, f"pbc_attr_v1_{split}.csv", of="WBCAtt's tables") for split in ("train", "val", "test")
    ]
    images = require(root, "PBC_dataset_normal_DIB", of="the PBC data set's images")
    images = images if (images / images.name).is_dir() else images.parent  # its archive repeats the folder
    return replace(
        read_own_images(tables, TableOptions({"path": "image"}, ["img_name"]), images), name="wbcatt"
    )
