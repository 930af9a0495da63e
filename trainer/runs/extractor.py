"""The frozen backbone behind cached features, and a model that was trained on them joined to it again."""

import hashlib
from pathlib import Path

import torch
from torch import nn

from conceptry.shards.format.manifest import FeatureInfo
from conceptry.trainer.backbones.backbone import Backbone, BackboneConfig, TimmRecord
from conceptry.trainer.backbones.clip import Clip
from conceptry.trainer.network.network import Network
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.migrations.pixels import with_pixel_scale
from conceptry.trainer.runs.weights import from_cache_only, load_model
from conceptry.utils.errors import UserError


def recorded_backbone(features: FeatureInfo) -> Backbone:
    """The backbone that made these features, refused if its weights are no longer the same."""
    record = dict(features.extractor)
    if (digest := record.pop("sha256", None)) is None:
        raise UserError("The model's features do not record the backbone that made them.")
    record.pop("precision", None)
    config = BackboneConfig.model_validate(record)
    with from_cache_only(config.name):  # spare tensors are allowed, since the digest decides
        backbone = frozen_backbone(config, features.preprocessing.image_size, allow_spare=True)
    if weights_digest(backbone) != digest:
        raise UserError(
            f"The weights of {config.weights or config.name} are not those that made the model's features. "
            "Restore them, or embed and train again."
        )
    return backbone


def frozen_backbone(
    config: BackboneConfig, image_size: int, *, allow_spare: bool = False, clip: Clip | None = None
) -> Backbone:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # an untrained backbone must come out the same each time
        backbone = Backbone(config, image_size, allow_spare=allow_spare, clip=clip)
    return backbone.requires_grad_(False).eval().laid_out()


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def load_whole_network(path: str | Path) -> Network:
    """`path` is a run's folder, an export's, or a `model.safetensors`. It takes images, unless it was
    trained on the user's own embeddings."""
    folder = RunFolder(path)
    if folder.path.is_file():
        network = load_model(folder.path, may_be_edited=True)
    else:
        network = folder.network(may_be_edited=True)
    network.config = with_pixel_scale(network.config, folder)
    network_config = network.config
    if network_config.features is not None and not network_config.features.own:
        network.backbone = recorded_backbone(network_config.features)
        network.backbone.precision = network_config.precision
        record = TimmRecord.of(network.backbone.config.name, network_config.preprocessing.image_size)
        network.config = network_config.model_copy(
            update={"backbone": network.backbone.config, "features": None, "timm": record}
        )
    return network
