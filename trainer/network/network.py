"""A backbone and a concept model, joined; and the description from which both can be rebuilt."""

import math
from typing import Annotated, Any, Self

import torch
from pydantic import BeforeValidator, Field, SerializeAsAny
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
    source: str | None = None  # of the training shards, such as `nih` or `table`
    # The probability above which `task.positive` is predicted. With None, the likeliest class is.
    threshold: float | None = Field(None, gt=0, lt=1)
    # The same once every concept is corrected, if validation chose one. A head that learnt from true
    # concepts is on another scale with them than with predicted ones.
    corrected_threshold: float | None = Field(None, gt=0, lt=1)

    def with_threshold(self, threshold: float | None, corrected: float | None = None) -> Self:
        return self.model_copy(update={"threshold": threshold, "corrected_threshold": corrected})

    @property
    def decision_offsets(self) -> list[float]:
        """The predicted class is the one whose logit, or log-probability, is largest once these are added."""
        return self._offsets(self.threshold)

    @property
    def corrected_offsets(self) -> list[float]:
        """The same with every concept corrected. With a share of them, the offsets move by that share."""
        return self._offsets(self.corrected_threshold or self.threshold)

    def _offsets(self, threshold: float | None) -> list[float]:
        offsets = [0.0] * len(self.task.classes)
        if threshold is not None and (positive := self.task.positive) is not None:
            offsets[positive] = math.log((1 - threshold) / threshold)
        return offsets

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

    def decide(self, label_logits: Tensor, corrected: Tensor | None = None) -> Tensor:
        """The predicted class, from logits or log-probabilities of (..., classes), and the (..., K) mask of
        the intervention behind them. Every answer comes from here: it need not be the likeliest class."""
        if self.config.threshold is not None:
            label_logits = label_logits + self.offsets(corrected).to(label_logits.device)
        return label_logits.max(-1).indices  # quicker than argmax on a CPU

    def thresholds(self, corrected: Tensor) -> Tensor | None:
        """(...,) the probabilities that `decide` holds against the positive class, if the model has any."""
        return None if self.config.threshold is None else (-self.offsets(corrected).sum(-1)).sigmoid()

    def offsets(self, corrected: Tensor | None = None) -> Tensor:
        """(..., classes) what `decide` adds to the logits."""
        start = torch.tensor(self.config.decision_offsets, device=self.device)
        if corrected is None:
            return start
        share = self.model.concepts.touched(corrected.to(self.device)).float().mean(-1, keepdim=True)
        # Validation could correct only the cells that are known, and chose the second threshold with those.
        share = (share / (self.config.task.known_share or 1)).clamp(max=1)
        return start + share * (start.new_tensor(self.config.corrected_offsets) - start)
