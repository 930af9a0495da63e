"""A backbone and a concept model, joined; and the description from which both can be rebuilt."""

from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor, nn

from conceptry.shards.format.manifest import FeatureInfo
from conceptry.shards.images.depth import PixelScale
from conceptry.shards.images.settings import Preprocessing
from conceptry.trainer.backbones.backbone import Backbone, BackboneConfig, Precision, TimmRecord
from conceptry.trainer.network.registry import build_model, configured_class
from conceptry.trainer.parts.contract import Encoding, Intervention, ModelConfig, Output
from conceptry.trainer.parts.layers import Standardizer
from conceptry.trainer.parts.task import Task
from conceptry.utils.frozen import Frozen


def _config_of_named_model(value: Any) -> Any:
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        return configured_class(value).Config.model_validate(value)
    return value


AnyModelConfig = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(_config_of_named_model)]


class NetworkConfig(Frozen):
    """All that inference needs beside the weights. Exactly one of `backbone` and `features` is set."""

    model: AnyModelConfig
    task: Task
    preprocessing: Preprocessing
    backbone: BackboneConfig | None = None
    features: FeatureInfo | None = None
    precision: Precision = "fp32"
    timm: TimmRecord | None = None
    pixel_range: tuple[float, float] | None = None  # of the shards' images with more than 8 bits
    float_pixels: bool | None = None  # whether the shards had any; None if that is unknown
    float_range: tuple[float, float] | None = None  # of those floats, if it is known

    @property
    def pixel_scale(self) -> PixelScale:
        return PixelScale(self.pixel_range, self.float_pixels, self.float_range)


class Network(nn.Module):
    """A backbone, unless the inputs are cached features; their standardisation; and a concept model."""

    def __init__(self, config: NetworkConfig, *, load_backbone: bool = False) -> None:
        super().__init__()
        self.config = config
        self.backbone = None
        if config.backbone is not None:
            size = config.preprocessing.image_size
            self.backbone = Backbone(config.backbone, size, load_weights=load_backbone, record=config.timm)
            self.backbone.precision = config.precision
            self.standardizer = Standardizer(self.backbone.width)
        else:
            assert config.features is not None
            self.standardizer = Standardizer(config.features.width, fixed=True)
            self.standardizer.mean.copy_(torch.tensor(config.features.mean))
            self.standardizer.variance.copy_(torch.tensor(config.features.std).square())
        width = len(self.standardizer.mean)
        self.model = build_model(config.model, config.task, width)

    @property
    def device(self) -> torch.device:
        return self.standardizer.mean.device

    def features(self, inputs: Tensor) -> Tensor:
        """The backbone's output, not yet standardised; cached features pass through."""
        return inputs if self.backbone is None else self.backbone(inputs)

    def encode(self, inputs: Tensor) -> Encoding:
        return self.model.encode(self.standardizer(self.features(inputs)))

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        return self.model.predict(encoding, intervention)
