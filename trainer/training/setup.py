"""Checks a config against its data, and builds the run's network and the engine that trains it."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import nn

from conceptry.shards.loading.loader import LoaderOptions
from conceptry.shards.loading.order import steps_per_epoch
from conceptry.shards.reader import ShardSet
from conceptry.trainer.backbones.backbone import Backbone, has_batch_norm
from conceptry.trainer.config.schema import Config, TrainConfig
from conceptry.trainer.distributed.batch_norm import Groups, group_batch_norms, refuse_single_values
from conceptry.trainer.distributed.rank_batch import key_dropout_by_sample
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.evaluation.encoded import encode_split
from conceptry.trainer.evaluation.reference import Reference
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.network.registry import BUILT_IN, build_model
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import ConceptModel, Encoding, sparsity_of
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.fitted_head import SPARSE_SAMPLES, FittedHead, Solution, Solve
from conceptry.trainer.parts.idle import Conditions
from conceptry.trainer.runs.checkpoints import Checkpoint
from conceptry.trainer.runs.data import (
    annotation_limit,
    make_network_config,
    open_shards,
    training_annotations,
)
from conceptry.trainer.runs.splits import as_divided, as_trained, seeded_share
from conceptry.trainer.runs.trained import Unseen, without_trained
from conceptry.trainer.training.engine import Engine
from conceptry.trainer.training.idle import refuse_idle_keys
from conceptry.trainer.training.loss import TrainingLoss
from conceptry.trainer.training.threshold import require_both_classes
from conceptry.trainer.training.transfer import start_from
from conceptry.utils.errors import UserError
from conceptry.utils.process import patched

log = logging.getLogger(__name__)
MOST_WEIGHTS = 2_000_000_000
CALIBRATION_SAMPLES, COVERAGE_SAMPLES = 10_000, 2_000


@dataclass(frozen=True)
class RunSetup:
    """All that follows from a run's config and data."""

    config: Config
    shards: ShardSet
    network_config: NetworkConfig
    loader_options: LoaderOptions
    steps_per_epoch: int
    annotated: ShardSet  # with the concepts that `data.concept_share` hides from training
    # For each split but `train`, the samples that are scored. `scoring_only` fills it in.
    unseen: Mapping[str, Unseen] = field(default_factory=dict)

    def scoring_only(self, unseen: dict[str, Unseen]) -> "RunSetup":
        """Without the samples of other splits that are training images too."""
        return replace(self, shards=without_trained(self.shards, unseen), unseen=unseen)

    @cached_property
    def annotations(self) -> Annotations:
        """Of the training split, as the model may see them."""
        return training_annotations(self.shards, self.network_config.task)

    @cached_property
    def reference(self) -> Reference:
        task, hidden = self.network_config.task, self.config.data.concept_share < 1
        samples = training_annotations(self.annotated, task) if hidden else self.annotations
        return Reference(task, samples, "train")

    @property
    def threshold_rule(self) -> str | None:
        """How validation chooses the threshold, if it does."""
        rule = self.config.train.threshold
        return rule if isinstance(rule, str) and self.network_config.threshold else None

    @property
    def watched_metric(self) -> str:
        """Under a chosen threshold, plain accuracy would favour weights that give up the rare class."""
        if (monitor := self.config.train.monitor) not in ("auto", "last"):
            return str(monitor)
        return "balanced_accuracy" if self.threshold_rule else "task_accuracy"

    @property
    def scheduled_steps(self) -> int:
        return self.config.train.epochs * self.steps_per_epoch

    @property
    def last_step(self) -> int:
        return min(self.scheduled_steps, self.config.train.max_steps or self.scheduled_steps)


def set_up_run(config: Config, ranks: Ranks) -> RunSetup:
    train = config.train
    shards = open_shards(config.data.path)
    if "train" not in shards.splits:
        raise UserError(
            f"{shards.location} has no training split. `conceptry evaluate RUN --data` scores a run on it."
        )
    annotated = as_divided(shards, config)
    shards = as_trained(annotated, config)
    if ranks.is_main:
        shards.check()
    network_config = make_network_config(config, shards)
    _check_model_size(network_config)
    count, images = len(shards.split("train")), network_config.backbone is not None
    on_gpu = ranks.device.type == "cuda"
    all_known = bool(shards.split("train").known.all())
    refuse_idle_keys(config, network_config, Conditions(on_gpu, all_known, network_config.task))
    if "val" not in shards.splits:
        raise UserError(
            f"{shards.location} has no validation split. Shard the data again with one, or set data.fold."
        )
    if count < train.batch_size:
        raise UserError(
            f"train.batch_size={train.batch_size} exceeds the {count} training samples. Lower it."
        )
    if train.batch_size // train.accumulation < ranks.world:
        raise UserError(
            f"train.batch_size={train.batch_size} in {train.accumulation} part(s) leaves some of the "
            f"{ranks.world} ranks without a sample. Raise it, or use fewer ranks."
        )
    if images and not on_gpu and config.backbone.batch_norm == "sync" and ranks.world > 1:
        raise UserError(
            "backbone.batch_norm=sync needs GPUs. On CPUs, `frozen` is as independent of the ranks."
        )
    if config.data.gpu_decode and not on_gpu:
        raise UserError("data.gpu_decode=true needs a GPU.")
    loader_options = LoaderOptions(
        network_config.preprocessing,
        train.batch_size,
        ranks.rank,
        ranks.world,
        workers=ranks.loader_workers(train.workers, images=images),
        pin_memory=on_gpu,
        decode_device=ranks.device if config.data.gpu_decode else None,
    )
    setup = RunSetup(
        config, shards, network_config, loader_options, steps_per_epoch(count, train.batch_size), annotated
    )
    if setup.threshold_rule:
        require_both_classes(setup.threshold_rule, network_config.task, shards.split("val"))
    return setup


def _check_model_size(network_config: NetworkConfig) -> None:
    """Sizes that are each within their limit can still multiply beyond any memory."""
    model, features = network_config.model, network_config.features
    if model.name in BUILT_IN:  # a user's model may not build without values
        with torch.device("meta"):
            built = build_model(model, network_config.task, features.width if features else 1)
        if (size := sum(tensor.numel() for tensor in built.state_dict().values())) > MOST_WEIGHTS:
            raise UserError(
                f"The concept model would have at least {size:,} weights, past the limit of "
                f"{MOST_WEIGHTS:,}. Lower its sizes, or train on fewer concepts."
            )


def build_network(
    config: Config, network_config: NetworkConfig, ranks: Ranks, checkpoint: Checkpoint | None = None
) -> Network:
    torch.default_generator.manual_seed(config.run.seed)
    if checkpoint is None and config.train.init_from is not None:
        network = start_from(config.train.init_from, network_config)
    else:
        network = Network(network_config, load_backbone=checkpoint is None)
    if checkpoint is not None:
        network.load_state_dict(checkpoint.network)
    model, epochs = network.model, config.train.epochs
    if model.encoder_share:
        model.encoder_epochs = min(round(model.encoder_share * epochs), epochs - 1)
    if model.encoder_epochs >= config.train.epochs:
        raise UserError(
            f"The model trains its concepts alone for {model.encoder_epochs} epochs, which leaves "
            f"none of train.epochs={config.train.epochs} for its head. Lower model.concept_epochs."
        )
    if model.own_rows_only:
        if has_batch_norm(model):
            raise UserError(
                f"{config.model.name} sets own_rows_only, so its BatchNorm would see one rank's rows. "
                "Standardise by step.global_batch.moments, or drop own_rows_only."
            )
        key_dropout_by_sample(model)
    if (backbone := network.backbone) is not None:
        if has_batch_norm(backbone) and not config.backbone.frozen:
            _set_up_batch_norm(backbone, config.train, ranks)
        key_dropout_by_sample(backbone)
        if config.train.compile:
            nn.Module.compile(backbone)
    return network.to(ranks.device).train()


def require_trained_head(setup: RunSetup, network: Network) -> None:
    """A run that ended before its head's stage would store and score a head of random weights."""
    if setup.last_step <= (concept_steps := network.model.encoder_epochs * setup.steps_per_epoch):
        raise UserError(
            f"The model trains its concepts alone for {concept_steps} steps, so train.max_steps="
            f"{setup.last_step} would end the run with an untrained head. Raise it above {concept_steps}, "
            "or shorten the run by train.epochs and model.concept_epochs instead."
        )


def fit_annotations(network: Network, setup: RunSetup, ranks: Ranks) -> None:
    task, train = network.config.task, setup.config.train
    if sparsity_of(network.model) and annotation_limit(task) < min(SPARSE_SAMPLES, sum(task.class_counts)):
        training = training_annotations(setup.shards, task, SPARSE_SAMPLES)
    else:
        training = setup.annotations

    def once_for_all(solve: Solve) -> Solution:
        return ranks.broadcast(solve(ranks.device) if ranks.is_main else (torch.empty(0), torch.empty(0)))

    with _fitting(network, once_for_all) as model:
        model.fit_annotations(training, Criterion(task, train.class_weights, train.concept_weights))
        if ranks.is_main:
            _report_small_book(model, training.drawn(COVERAGE_SAMPLES))


def _report_small_book(model: ConceptModel, training: Annotations) -> None:
    inside = model.in_book(training.concepts, training.known)
    if inside is not None and (covered := float(inside.float().mean())) < 0.5:
        log.warning(
            "The book holds the concept vectors of only %.0f%% of the training samples. For the others, "
            "a correction will move no other concept.",
            100 * covered,
        )


def calibrate(network: Network, setup: RunSetup, ranks: Ranks) -> None:
    """Every rank encodes its share of a seeded draw, and rank 0's model is changed."""
    name = str(network.model.calibration_split)
    drawn = seeded_share(
        setup.shards, name, SPARSE_SAMPLES if sparsity_of(network.model) else CALIBRATION_SAMPLES
    )
    if (encoded := encode_split(network, drawn, name, setup.loader_options, ranks)) is not None:
        with _fitting(network, lambda solve: solve(ranks.device)) as model, torch.no_grad():
            model.calibrate(Encoding(encoded.concept_logits, encoded.side), encoded.annotations)


@contextmanager
def _fitting(network: Network, runner: Callable[[Solve], Solution]) -> Iterator[ConceptModel]:
    """The model on one thread of the CPU, so that every layout of ranks gets the same bits. Its fitted
    heads, which are the long part, are solved by `runner`."""
    device, threads = network.device, torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ExitStack() as stack:
            for module in network.model.modules():
                if isinstance(module, FittedHead):
                    stack.enter_context(patched(module, runner=runner))
            yield network.model.cpu()
    finally:
        torch.set_num_threads(threads)
        network.model.to(device)


def _set_up_batch_norm(backbone: Backbone, train: TrainConfig, ranks: Ranks) -> None:
    config, size = backbone.config, train.batch_size // train.accumulation
    if config.batch_norm == "sync" and ranks.world > 1:
        from timm.layers import convert_sync_batchnorm  # torch's would drop timm's fused activations

        backbone.body = convert_sync_batchnorm(backbone.body)
    elif config.batch_norm == "grouped":
        groups = Groups.of(size, config.batch_norm_group, ranks)
        group_batch_norms(backbone.body, groups)
        if groups.span_ranks and ranks.is_main:
            log.warning(
                "%d samples on %d ranks do not give each rank whole groups of backbone.batch_norm_group=%d, "
                "so every BatchNorm layer exchanges its sums. The result is the same, but steps are slower. "
                "A train.batch_size that is a multiple of %d needs no exchange.",
                *(size, ranks.world, config.batch_norm_group),
                config.batch_norm_group * ranks.world * train.accumulation,
            )
    elif config.batch_norm == "local" and len(range(size)[ranks.share(size)]) == 1:
        refuse_single_values(backbone.body)


def build_engine(config: Config, ranks: Ranks, network: Network) -> Engine:
    train = config.train
    if ranks.device.type == "cuda":
        choose_gpu_kernels(train)
    criterion = Criterion(network.config.task, train.class_weights, train.concept_weights).to(ranks.device)
    loss = TrainingLoss(network, criterion, ranks, config.run.seed, train.batch_size // train.accumulation)
    if train.strategy == "ddp":
        return Engine(loss, train, ranks)
    from conceptry.trainer.training.zero import ZeroEngine

    return ZeroEngine(loss, train, ranks)


def choose_gpu_kernels(train: TrainConfig) -> None:
    repeatable, fused_attention = train.deterministic is not False, train.deterministic is not True
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(repeatable, warn_only=True)
    torch.backends.cudnn.benchmark = not repeatable
    # Under warn_only, fused attention keeps a backward pass that does not repeat itself.
    torch.backends.cuda.enable_flash_sdp(fused_attention)
    torch.backends.cuda.enable_mem_efficient_sdp(fused_attention)
    torch.backends.cuda.enable_cudnn_sdp(fused_attention)
    warnings.filterwarnings("ignore", r".*[Aa]ttention defaults to a non-deterministic algorithm")
