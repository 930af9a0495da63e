"""A frozen backbone's features as shards."""

from pathlib import Path

import torch
from pydantic import JsonValue
from torch import Tensor

from conceptry.shards.format.manifest import Manifest
from conceptry.shards.format.migrations import migrated_preprocessing
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet
from conceptry.shards.writing.features import recorded_recipe, write_features
from conceptry.trainer.backbones.backbone import Backbone, BackboneConfig, Precision, precision_on
from conceptry.trainer.distributed.ranks import Ranks, join_ranks
from conceptry.trainer.runs.data import open_shards
from conceptry.trainer.runs.extractor import frozen_backbone, weights_digest
from conceptry.utils.errors import UserError


def embed(
    data: str,
    out: Path,
    config: BackboneConfig,
    preprocessing: Preprocessing,
    batch_size: int = 64,
    *,
    precision: Precision = "auto",
    device: str = "auto",
) -> Manifest:
    """Under a launcher the ranks share the images."""
    shards = open_shards(data)
    if shards.manifest.features is not None:
        raise UserError(f"{data} already holds features. Give the image shards.")
    shards.check()
    with join_ranks(device) as ranks:
        backbone = frozen_backbone(config, preprocessing.image_size)
        workers = ranks.loader_workers(None, images=True)
        return embed_with(backbone, shards, out, preprocessing, batch_size, precision, ranks, workers)


def embed_with(
    backbone: Backbone,
    shards: ShardSet,
    out: Path,
    preprocessing: Preprocessing,
    batch_size: int,
    precision: Precision,
    ranks: Ranks,
    workers: int,
    *,
    progress: bool = True,
) -> Manifest:
    target = ranks.device
    begun = ranks.broadcast(recorded_recipe(out) if ranks.is_main else None)
    if begun is not None:  # go on as the folder began
        reduced = preprocessing.reduced_jpeg or migrated_preprocessing(begun["preprocessing"])["reduced_jpeg"]
        preprocessing = preprocessing.model_copy(update={"reduced_jpeg": reduced})
        if precision == "auto":
            precision = "bf16" if begun["extractor"].get("precision") == "bf16" else "fp32"
    backbone.to(target).precision = precision_on(target, precision)

    @torch.inference_mode()
    def encode(pixels: Tensor) -> Tensor:
        return backbone(pixels.to(target)).cpu()

    extractor: dict[str, JsonValue] = backbone.config.for_features() | {"sha256": weights_digest(backbone)}
    if backbone.precision == "bf16":
        extractor["precision"] = "bf16"
    return write_features(
        shards,
        out,
        encode,
        extractor=extractor,
        preprocessing=preprocessing,
        batch_size=batch_size,
        workers=workers,
        progress=progress,
        team=ranks,
    )
