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

    dir: str = Field(min_length=1, description="The run's folder; by default `runs/` and the config's name.")
    seed: int = Field(0, ge=0, lt=2**63, description="Seeds weights, order, augmentation and noise.")


class DataConfig(Preprocessing):
    """The `data` section: which samples and concepts a run sees, and how their images are read."""

    crop_fraction: float | None = Field(  # type: ignore[assignment]
        None, gt=0, le=1, description="Share of the short side that `crop` keeps; null takes timm's."
    )
    interpolation: Literal["bilinear", "bicubic"] | None = Field(  # type: ignore[assignment]
        None, description="How images are scaled; null takes timm's."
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
        None, description="Train on a subset: a list of concepts or groups, or a number drawn by `run.seed`."
    )
    exclusive_groups: bool = Field(
        True, description="Concepts `a::b` of which every sample has exactly one are one categorical concept."
    )
    concept_share: float = Field(
        1.0,
        gt=0,
        le=1,
        description="Share of the training samples, drawn by `run.seed`, that keep their concepts.",
    )
    fold: str | None = Field(
        None,
        description="`2/5` validates on the second of five folds of train and val, and trains on the rest.",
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

    batch_size: int = Field(128, ge=2, le=2**20, description="Samples in a step, over all ranks.")
    accumulation: int = Field(1, ge=1, description="Micro-batches into which each step's batch is cut.")
    epochs: int = Field(20, ge=1, le=10**6, description="Length of the run and of its schedule.")
    max_steps: int | None = Field(None, ge=1, description="Stop here at the latest; the schedule ignores it.")
    init_from: str | None = Field(
        None, description="A run or an export to start from. Concepts and classes are matched by name."
    )

    optimizer: Literal["adamw", "sgd"] = Field("adamw", description="Both run as fused kernels.")
    lr: float = Field(1e-3, gt=0, description="Peak learning rate.")
    backbone_lr: float | None = Field(None, ge=0, description="The backbone's; null is `train.lr`.")
    head_lr: float | None = Field(
        None, ge=0, description="The label head's and critic's; null is `train.lr`."
    )
    weight_decay: float = Field(0.01, ge=0, description="On matrices, not on biases and scales.")
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum, or AdamW's β₁.")
    adam_eps: float = Field(1e-8, gt=0, description="AdamW's ε. Larger keeps rounding noise from growing.")
    schedule: Literal["cosine", "linear", "step", "constant", "plateau"] = Field(
        "cosine", description="Decay of the learning rate; `step` divides by 10 at each third of the run."
    )
    plateau_patience: int = Field(
        10, ge=1, description="Validations with no gain after which `plateau` divides the rate by 10."
    )
    warmup_steps: int = Field(0, ge=0, le=10**9, description="Steps of linear warm-up.")
    clip_norm: float | None = Field(None, gt=0, description="Bound on the norm of the whole gradient.")
    class_weights: Weighting = Field("none", description="`balanced`, or a list with one for each class.")
    concept_weights: Weighting = Field(
        "none", description="`balanced` weighs up a rare concept's positives; or a list with one for each."
    )

    threshold: float | str | None = Field(
        "auto",
        description="With two classes, the probability above which the positive one is predicted: a number, "
        "or `balanced`, `sensitivity:0.9` or `specificity:0.9` to choose it on the validation split. `auto` "
        "is `balanced` for two classes, and null predicts the likeliest class.",
    )
    positive_class: str | None = Field(
        None, description="Which of two classes is the positive one; null judges by their names and counts."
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
        description="Stop after this many validations with no gain; under `monitor=last`, in `auto`'s.",
    )

    strategy: Literal["ddp", "zero1", "zero2", "zero3"] = Field(
        "ddp", description="How ranks share the work."
    )
    zero: ZeroConfig = ZeroConfig()
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` takes a GPU if there is one.")
    precision: Precision = Field(
        "auto",
        description="Of the backbone's arithmetic, in training and ever after; `auto` is bf16 on GPUs that "
        "have it. Weights, concept layers and losses stay float32.",
    )
    deterministic: bool | Literal["auto"] = Field(
        "auto",
        description="On GPUs, `true` takes kernels that repeat their results, and torch warns of any that "
        "do not. `auto` does too, but keeps fused attention. `false` takes the fastest.",
    )
    compile: bool = Field(False, description="Run the backbone through `torch.compile`.")
    workers: int | None = Field(
        None,
        ge=0,
        le=256,
        description="Loader processes for each rank. Null is 0 on a CPU; beside a GPU it is the rank's CPUs "
        "less one, up to 64.",
    )
    checkpoint_every: int = Field(500, ge=1, description="Steps between checkpoints.")
    keep_checkpoints: int = Field(2, ge=2, description="How many of the newest checkpoints stay.")
    log_every: int = Field(20, ge=1, description="Steps whose mean makes one point in TensorBoard.")
    tensorboard_extras: bool = Field(
        True, description="At the end, give TensorBoard intervention curves, example images and embeddings."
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
