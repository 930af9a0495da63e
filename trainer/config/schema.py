"""Every config key but those of the backbone and the models, which stand beside their code."""

import re
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, PrivateAttr, field_validator, model_validator

from conceptry.shards.images.settings import Augmentation, Preprocessing
from conceptry.trainer.backbones.backbone import BackboneConfig, Precision, TimmRecord
from conceptry.trainer.config.request import Request
from conceptry.trainer.metrics.table import METRICS
from conceptry.trainer.metrics.threshold import checked_rule
from conceptry.trainer.migrations.config import RetiredTrainKeys
from conceptry.trainer.network.network import AnyModelConfig
from conceptry.trainer.network.registry import admit
from conceptry.trainer.parts.criterion import Weighting
from conceptry.trainer.parts.idle import Conditions, Idle
from conceptry.utils.frozen import Frozen
from conceptry.utils.urls import without_secrets

BUILT_IN_DIGITS = "builtin:digits"
_SCORES = tuple(name for name, metric in METRICS.items() if metric.direction)


class RunConfig(Frozen):
    """The `run` section: where a run is stored, and its seed."""

    dir: str = Field(
        min_length=1, description="The run's folder. By default it is `runs/NAME`, after the config's name."
    )
    seed: int = Field(
        0,
        ge=0,
        lt=2**63,
        description="Seeds the first weights, the order of the samples, the augmentation and all noise.",
    )


class DataConfig(Preprocessing):
    """The `data` section: which samples and concepts a run sees, and how their images are read."""

    crop_fraction: float | None = Field(  # type: ignore[assignment]
        None,
        gt=0,
        le=1,
        description="Share of the short side that `crop` keeps. Null takes timm's value for the backbone.",
    )
    interpolation: Literal["bilinear", "bicubic"] | None = Field(  # type: ignore[assignment]
        None, description="How images are scaled. Null takes timm's method for the backbone."
    )
    reduced_jpeg: bool = Field(
        False,
        description="Always decode a large JPEG at a half, quarter or eighth of its size, and not only for "
        "random resized crops. It is faster, but a PNG copy of an image then gets another answer.",
    )
    path: str = Field(
        min_length=1, description=f"Folder or URL of the shards; `{BUILT_IN_DIGITS}` makes the digits."
    )
    concepts: PositiveInt | tuple[str, ...] | None = Field(
        None,
        description="Train on only some concepts. Give a list of concepts or groups, or how many to draw at "
        "random by `run.seed`.",
    )
    exclusive_groups: bool = Field(
        True,
        description="Treat concepts such as `shape::round` and `shape::oval` as one categorical concept, if "
        "every sample has exactly one of them.",
    )
    concept_share: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Share of the training samples that keep their concept labels. They are drawn by "
        "`run.seed`.",
    )
    fold: str | None = Field(
        None,
        description="For cross-validation. `2/5` cuts the training and validation splits together into five "
        "folds, validates on the second, and trains on the rest.",
    )
    augment: Augmentation = Augmentation()
    gpu_decode: bool = Field(False, description="Decode JPEGs on the GPU.")

    _path_without_secrets = field_validator("path")(without_secrets)

    @field_validator("fold", mode="before")
    @classmethod
    def _fold_of_several(cls, fold: object) -> str | None:
        found = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", str(fold))
        if fold is not None and not (
            found and 1 <= int(found[1]) <= int(found[2]) and 2 <= int(found[2]) <= 1000
        ):
            raise ValueError("should be K/N, such as 2/5, with K from 1 to N, and N from 2 to 1000")
        return found and f"{int(found[1])}/{int(found[2])}"

    def idle_keys(self) -> dict[str, Idle]:
        idle, resized_crops = {}, self.augment.crop_scale < 1
        if self.resize != "crop":
            idle["data.crop_fraction"] = Idle(
                f"data.resize is {self.resize}", "set data.resize=crop", accepted=(None, 1)
            )
        if self.resize == "pad" and not resized_crops:
            idle["data.interpolation"] = Idle("data.resize=pad scales no image")
        if resized_crops:
            idle["data.augment.random_crop"] = Idle(
                "data.augment.crop_scale crops at a random place anyway", accepted=(True,)
            )
        elif self.resize == "squash":
            idle["data.augment.random_crop"] = Idle(
                "data.resize=squash keeps the whole image", "set data.augment.crop_scale"
            )
        return idle

    def preprocessing_for(self, backbone: TimmRecord) -> Preprocessing:
        return Preprocessing(
            image_size=self.image_size,
            resize=self.resize,
            crop_fraction=self.crop_fraction or (backbone.crop_fraction if self.resize == "crop" else 1.0),
            interpolation=self.interpolation or backbone.interpolation,
            reduced_jpeg=self.reduced_jpeg,
        )

    @property
    def preprocessing(self) -> Preprocessing:
        """For a backbone that prefers nothing."""
        return self.preprocessing_for(TimmRecord(name=""))


class ZeroConfig(Frozen):
    """The `train.zero` section, for the strategies that DeepSpeed runs."""

    offload_optimizer: bool = Field(False, description="Keep the optimiser's state in host memory.")
    offload_parameters: bool = Field(False, description="Under `zero3`, keep the weights in host memory too.")
    persistence_threshold: int = Field(
        10_000, ge=0, description="Under `zero3`, tensors with fewer elements stay whole on every rank."
    )


class TrainConfig(RetiredTrainKeys):
    """The `train` section: the optimiser, its schedule, validation, and where the run goes."""

    batch_size: int = Field(
        128, ge=2, le=2**20, description="Samples in one training step, on all ranks together."
    )
    accumulation: int = Field(
        1, ge=1, description="Cut each step's batch into this many parts, to save memory."
    )
    epochs: int = Field(
        20,
        ge=1,
        le=10**6,
        description="Passes over the training split. The learning rate's schedule spans them.",
    )
    max_steps: int | None = Field(
        None,
        ge=1,
        description="Stop after this many steps at the latest. The schedule still follows `train.epochs`.",
    )
    init_from: str | None = Field(
        None, description="A run or an export to start from. Concepts and classes are matched by name."
    )

    optimizer: Literal["adamw", "sgd"] = Field("adamw", description="The optimiser.")
    lr: float = Field(1e-3, gt=0, description="Peak learning rate.")
    backbone_lr: float | None = Field(
        None, ge=0, description="The backbone's learning rate. Null means `train.lr`."
    )
    head_lr: float | None = Field(
        None,
        ge=0,
        description="The learning rate of the label head, and of `club`'s critic. Null means `train.lr`.",
    )
    weight_decay: float = Field(
        0.01, ge=0, description="Weight decay. It acts on matrices, and not on biases and scales."
    )
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum, or AdamW's β₁.")
    adam_eps: float = Field(
        1e-8, gt=0, description="AdamW's ε. A larger one keeps rounding noise from growing."
    )
    schedule: Literal["cosine", "linear", "step", "constant", "plateau"] = Field(
        "cosine",
        description="How the learning rate falls. `step` divides it by 10 after each third of the run.",
    )
    plateau_patience: int = Field(
        10,
        ge=1,
        description="The `plateau` schedule divides the rate by 10 after this many validations with no gain.",
    )
    warmup_steps: int = Field(0, ge=0, le=10**9, description="Steps of linear warm-up.")
    clip_norm: float | None = Field(None, gt=0, description="Bound on the norm of the whole gradient.")
    class_weights: Weighting = Field(
        "none",
        description="Weights of the classes in the label loss: `none`, `balanced`, or a list with a number "
        "for each class.",
    )
    concept_weights: Weighting = Field(
        "none",
        description="Weights in the concept loss: `none`, `balanced`, or a list with a number for each "
        "concept. `balanced` gives more weight to the samples that have a rare concept.",
    )

    threshold: float | str | None = Field(
        "auto",
        description="With two classes, the positive one is predicted above this probability. Give a number, "
        "or a rule that chooses it on the validation split: `balanced`, `sensitivity:0.9` or "
        "`specificity:0.9`. `auto` means `balanced` if there are two classes. Null predicts the likeliest "
        "class.",
    )
    positive_class: str | None = Field(
        None,
        description="Which of two classes is the positive one. Null chooses by their names and counts.",
    )
    monitor: Literal["auto", *_SCORES, "last"] = Field(  # type: ignore[valid-type]
        "auto",
        description="The validation metric that chooses the weights to keep. `auto` is `balanced_accuracy` "
        "where validation chooses the threshold, and otherwise `task_accuracy`.",
    )
    validate_every: int = Field(1, ge=1, description="Epochs between validations.")
    patience: int | None = Field(
        None,
        ge=1,
        description="Stop after this many validations with no gain in the monitored metric. If "
        "`train.monitor` is `last`, the metric of `auto` is watched.",
    )

    strategy: Literal["ddp", "zero1", "zero2", "zero3"] = Field(
        "ddp", description="How ranks share the work."
    )
    zero: ZeroConfig = ZeroConfig()
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` takes a GPU if there is one.")
    precision: Precision = Field(
        "auto",
        description="The precision in which the backbone computes, in training and in all later use. `auto` "
        "is bf16 on GPUs that have it. Weights, concept layers and losses stay float32.",
    )
    deterministic: bool | Literal["auto"] = Field(
        "auto",
        description="On GPUs, `true` takes kernels that give the same result every time, and torch warns of "
        "any that do not. `auto` does the same, but keeps fused attention. `false` takes the fastest "
        "kernels.",
    )
    compile: bool = Field(False, description="Run the backbone through `torch.compile`.")
    workers: int | None = Field(
        None,
        ge=0,
        le=256,
        description="Processes that load images for each rank. Null means none when training on a CPU. On a "
        "GPU it means one fewer than the rank's CPUs, and at most 64.",
    )
    checkpoint_every: int = Field(500, ge=1, description="Steps between checkpoints.")
    keep_checkpoints: int = Field(2, ge=2, description="How many of the newest checkpoints stay.")
    log_every: int = Field(20, ge=1, description="Each point in TensorBoard is the mean of this many steps.")
    tensorboard_extras: bool = Field(
        True,
        description="At the end of the run, add intervention curves, example images and embeddings to "
        "TensorBoard.",
    )

    _threshold_is_a_rule = field_validator("threshold", mode="before")(checked_rule)

    @property
    def validation_chooses(self) -> bool:
        """Whether the validation split has a say in which weights are kept."""
        return self.monitor != "last" or self.patience is not None

    @field_validator("positive_class", mode="before")
    @classmethod
    def _class_as_text(cls, name: object) -> object:
        """YAML reads 1 as a number, and yes as true."""
        return str(name) if isinstance(name, int | float) else name

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.batch_size % self.accumulation or self.batch_size < 2 * self.accumulation:
            raise ValueError("batch_size must divide into `accumulation` equal parts of at least 2 samples")
        if self.zero.offload_optimizer and self.strategy == "ddp":
            raise ValueError("zero.offload_optimizer needs train.strategy=zero1, zero2 or zero3")
        if self.zero.offload_parameters and self.strategy != "zero3":
            raise ValueError("zero.offload_parameters needs train.strategy=zero3")
        return self

    def idle_keys(self) -> dict[str, Idle]:
        idle = {}
        if self.optimizer != "adamw":
            idle["train.adam_eps"] = Idle(f"the optimiser is {self.optimizer}", "set train.optimizer=adamw")
        if self.schedule != "plateau":
            idle["train.plateau_patience"] = Idle(
                f"the schedule is {self.schedule}", "set train.schedule=plateau"
            )
        if self.strategy != "zero3":
            idle["train.zero.persistence_threshold"] = Idle(
                f"{self.strategy} keeps all weights whole", "set train.strategy=zero3"
            )
        return idle


class Config(Frozen):
    """A run's checked settings, with every key resolved."""

    run: RunConfig
    data: DataConfig
    backbone: BackboneConfig = BackboneConfig()
    model: AnyModelConfig
    train: TrainConfig = TrainConfig()
    _request: Request = PrivateAttr(Request())

    @property
    def request(self) -> Request:
        return self._request

    @property
    def typed_keys(self) -> frozenset[str]:
        """Those that the user set, on the command line or in their own YAML: not a preset's or a run's."""
        return self._request.typed

    def idle_keys(self, conditions: Conditions) -> dict[str, Idle]:
        """The keys that would do nothing beside these values, whatever the data holds."""
        general = self.data.idle_keys() | self.train.idle_keys() | self.backbone.idle_keys()
        return general | self.model.idle_keys(conditions)

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain values, since the process that receives it may not have imported the model's file."""
        return _restored, (self.model_dump(mode="json"), self._request)


def _restored(values: dict[str, Any], request: Request) -> Config:
    if request.plug_in is not None:
        admit(values["model"]["name"], request.plug_in)
    config = Config.model_validate(values)
    config._request = request
    return config
