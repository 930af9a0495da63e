"""Image encoders: any timm model, the image tower of a CLIP, and a tiny one for very small images."""

import json
import math
import shlex
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, cast

import torch
from pydantic import Field, JsonValue, PositiveFloat
from torch import Tensor, nn

from conceptry.trainer.backbones.clip import (
    OPEN_CLIP,
    OPENAI_PIXELS,
    Clip,
    ImageTower,
    clip_config,
    clip_name,
)
from conceptry.trainer.backbones.pretrained import from_cache_or_hub, load_local_weights
from conceptry.trainer.internals.torch import BatchNorm
from conceptry.trainer.parts.idle import Idle
from conceptry.utils.errors import UserError, suggestion
from conceptry.utils.frozen import Frozen

TINY = "tiny"
Channels = tuple[float, float, float]
Precision = Literal["auto", "fp32", "bf16"]


class BackboneConfig(Frozen):
    """The `backbone` section of a config: which image encoder, its weights, and how it trains."""

    name: str = Field("resnet18.a1_in1k", description="A timm model, `open_clip:MODEL` or `tiny`.")
    pretrained: bool = Field(True, description="Start from timm's weights, which are downloaded once.")
    weights: str | None = Field(
        None, description="A local safetensors or PyTorch file to start from instead."
    )
    frozen: bool = Field(
        False, description="Keep the backbone's weights fixed, and train only what follows it."
    )
    batch_norm: Literal["grouped", "local", "frozen", "sync"] = Field(
        "grouped",
        description="Where BatchNorm takes its statistics from: fixed groups of samples (`grouped`), each "
        "rank's own samples (`local`), the stored values (`frozen`), or all ranks' samples (`sync`, on GPUs "
        "only). Only `local` makes the result depend on the number of ranks.",
    )
    batch_norm_group: int = Field(
        16, ge=2, le=2**20, description="How many consecutive samples make one group of `grouped` BatchNorm."
    )
    mean: Channels | None = Field(
        None, description="The mean that is taken from the pixels, with white as 1. Null takes timm's value."
    )
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = Field(
        None, description="The standard deviation by which the pixels are divided. Null takes timm's value."
    )

    @property
    def downloads(self) -> bool:
        return self.name != TINY and self.pretrained and self.weights is None

    def idle_keys(self) -> dict[str, Idle]:
        idle = {}
        if self.name == TINY and self.weights is None:
            idle["backbone.pretrained"] = Idle(
                "`tiny` has no pretrained weights", "name a timm model", accepted=(False,)
            )
        if self.batch_norm != "grouped":
            idle["backbone.batch_norm_group"] = Idle(
                f"BatchNorm is {self.batch_norm}", "set backbone.batch_norm=grouped"
            )
        if self.frozen:
            frozen = Idle("the backbone is frozen", "set backbone.frozen=false")
            keys = ("train.backbone_lr", "backbone.batch_norm_group")
            idle |= dict.fromkeys(keys, frozen)
            idle["backbone.batch_norm"] = frozen._replace(accepted=("grouped", "frozen"))
        return idle

    def for_features(self) -> dict[str, Any]:
        """What cached features record. BatchNorm's keys matter in training alone, so they stay fixed."""
        return self.model_dump(mode="json", exclude={"batch_norm_group"}) | {"batch_norm": "local"}


class TimmRecord(Frozen):
    """What timm says of a backbone. A run keeps it, since timm may change and a local folder may move."""

    name: str
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    crop_fraction: float = 1.0
    architecture: str | None = None  # of a `local-dir:` or `open_clip:` backbone, with its `arguments`
    arguments: dict[str, JsonValue] = {}  # noqa: RUF012

    @classmethod
    def of(cls, name: str, image_size: int) -> Self:
        if name == TINY:
            return cls(name=name)
        if name.startswith(OPEN_CLIP):
            arguments = clip_config(clip_name(name))
            return cls(name=name, interpolation="bicubic", architecture=OPEN_CLIP, arguments=arguments)
        with torch.random.fork_rng(devices=[]):
            settings = _pretrained_settings(name, image_size)
        local = {}
        if name.startswith("local-dir:"):
            stored = json.loads(Path(name.partition(":")[2], "config.json").read_bytes())
            local = {"architecture": stored["architecture"], "arguments": stored.get("model_args") or {}}
        return cls(
            name=name,
            interpolation="bilinear" if settings.get("interpolation") == "bilinear" else "bicubic",
            crop_fraction=min(1.0, settings.get("crop_pct") or 1.0),
            **local,
        )


def precision_on(device: torch.device, precision: Precision) -> Literal["fp32", "bf16"]:
    """`auto` is bf16 on a GPU with tensor cores for it, from Ampere on; older ones only emulate it."""
    if precision != "auto":
        return precision
    return "bf16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) else "fp32"


class Backbone(nn.Module):
    """(B, 3, S, S) pixels, as uint8 or as floats with 1 for white, to (B, width) float32 features."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        config: BackboneConfig,
        image_size: int,
        *,
        load_weights: bool = True,
        record: TimmRecord | None = None,
        allow_spare: bool = False,
        clip: Clip | None = None,
    ) -> None:
        """`load_weights=False` leaves the weights random, for a caller that has stored ones. `clip` is the
        named model, if that is loaded already."""
        super().__init__()
        self.config = config
        self.precision: Precision = "fp32"
        if config.name == TINY:
            self.body, mean, std = _tiny(image_size), (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
        elif config.name.startswith(OPEN_CLIP) and load_weights and config.downloads:
            clip = clip or Clip(clip_name(config.name))
            self.body, mean, std = clip.tower, clip.mean, clip.std
        elif config.name.startswith(OPEN_CLIP):
            stored: Any = (record or TimmRecord.of(config.name, image_size)).arguments
            self.body = ImageTower.untrained(stored["model_cfg"])
            mean, std = (stored["preprocess_cfg"].get(key, OPENAI_PIXELS[key]) for key in ("mean", "std"))
        elif record is not None and record.architecture and not load_weights:
            self.body, mean, std = _timm_model(record.architecture, image_size, False, record.arguments)
        else:
            self.body, mean, std = _timm_model(config.name, image_size, load_weights and config.downloads)
        if load_weights and config.weights is not None:
            load_local_weights(self.body, Path(config.weights).expanduser(), config.name, allow_spare)
        self.register_buffer("mean", torch.tensor(config.mean or mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(config.std or std).view(3, 1, 1))
        if config.frozen:  # otherwise what timm freezes stays so
            self.body.requires_grad_(False)
        self.width = self._measure_width(image_size)

    def forward(self, pixels: Tensor) -> Tensor:
        white = 255 if pixels.dtype == torch.uint8 else 1
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        normalised = (pixels - self.mean * white) / (self.std * white)
        if precision_on(pixels.device, self.precision) == "fp32":
            return self.body(normalised)
        with torch.autocast(pixels.device.type, torch.bfloat16):
            return self.body(normalised).float()

    def laid_out(self, layout: torch.memory_format = torch.channels_last) -> Self:
        return cast(Any, self).to(memory_format=layout)  # older versions of torch have no type for this call

    def undecayed(self) -> set[str]:
        """The names of the parameters that timm spares from weight decay, such as position embeddings."""
        patterns: set[str] = getattr(self.body, "no_weight_decay", set)()
        return {
            f"body.{name}"
            for name, _ in self.body.named_parameters()
            if any(fnmatchcase(name, pattern) or name.startswith(f"{pattern}.") for pattern in patterns)
        }

    def train(self, mode: bool = True) -> Self:
        super().train(mode and not self.config.frozen)
        if self.config.batch_norm == "frozen":
            for module in self.modules():
                if isinstance(module, BatchNorm):
                    module.eval()
        return self

    @torch.no_grad()
    def _measure_width(self, image_size: int) -> int:
        try:
            width = self.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"The backbone {self.config.name} cannot take {image_size}-pixel images ({error}). "
                "Choose another image size."
            ) from error
        self.train()
        return width


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(layer, BatchNorm) for layer in module.modules())


def _tiny(image_size: int) -> nn.Module:
    """Two convolutions with no BatchNorm, so that it trains alike on any number of ranks."""
    halved = math.ceil(image_size / 2)
    pool = math.ceil(halved / 4)
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.SiLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.SiLU(),
        nn.AvgPool2d(pool) if pool > 1 else nn.Identity(),
        nn.Flatten(),
        # Standardisation follows, so a bias here would learn mostly from rounding noise.
        nn.Linear(32 * (halved // pool) ** 2, 64, bias=False),
        nn.SiLU(),
    )


def _pretrained_settings(name: str, image_size: int) -> dict[str, Any]:
    import timm

    with suppress(RuntimeError):  # an unknown tag, which building the model explains
        if ":" not in name and (known := timm.get_pretrained_cfg(name)):
            return known.to_dict()
    return cast(Any, _timm_model(name, image_size, False)[0]).pretrained_cfg


def _timm_model(
    name: str, image_size: int, download: bool, arguments: dict[str, Any] | None = None
) -> tuple[nn.Module, Channels, Channels]:
    import timm  # takes a second, which runs on cached features need not spend

    if ":" not in name and not timm.is_model(name):
        known = [TINY, *timm.list_models()]
        raise UserError(f"The backbone '{name}' is not a timm model. {suggestion(name.split('.')[0], known)}")
    try:
        fixed_size = ":" not in name and timm.get_pretrained_cfg_value(name, "fixed_input_size")
        sizes = {"img_size": image_size} if fixed_size else {}
        sizes = {key: value for key, value in (arguments or {}).items() if key != "num_classes"} | sizes
        model = from_cache_or_hub(partial(timm.create_model, name, download, num_classes=0, **sizes))
    except Exception as error:  # timm and the hub's client share no base class for theirs
        remedy = (
            f"\nIf this machine has no connection, run `conceptry fetch backbone.name={shlex.quote(name)}` "
            "on one that has, such as the login node, or set backbone.weights to a local file."
        )
        problem = f"The backbone '{name}' could not be loaded: {error}"
        raise UserError(problem + remedy if download else problem) from error
    preprocessing = timm.data.resolve_model_data_config(model)
    return model, preprocessing["mean"], preprocessing["std"]
