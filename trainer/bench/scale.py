"""What one rank computes and communicates in a step, on 1 rank and on 64.

The real step runs on tensors that have shapes and no values, in torch's fake process group. So these are
counts, which hold for any hardware, and not timings.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from conceptry.shards.format.manifest import FeatureInfo
from conceptry.shards.format.source import Concept
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.backbones.backbone import Backbone
from conceptry.trainer.config.loading import build_config, load_config
from conceptry.trainer.config.schema import Config
from conceptry.trainer.distributed import batch_norm
from conceptry.trainer.distributed.batch_norm import average_running_statistics, rank_local_statistics
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.internals.torch import CollectiveCounter, TrafficCounter, fake_process_group
from conceptry.trainer.kernels.batch_norm import BatchNormKernels, Layout
from conceptry.trainer.network.network import NetworkConfig
from conceptry.trainer.network.registry import BUILT_IN, model_class
from conceptry.trainer.parts.contract import ModelConfig
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.task import Task
from conceptry.trainer.training.loss import TrainingLoss
from conceptry.trainer.training.setup import build_network
from conceptry.utils.launch import Launch
from conceptry.utils.process import patched

WORLDS, ROWS, IMAGE_SIZE, WIDTH, CONCEPTS, CLASSES = (1, 64), 128, 224, 2048, 112, 200
META = torch.device("meta")
TASK = Task(
    concepts=tuple(Concept(name=str(number), group=str(number)) for number in range(CONCEPTS)),
    classes=tuple(map(str, range(CLASSES))),
    concept_mean=(0.2,) * CONCEPTS,
    concept_std=(0.4,) * CONCEPTS,
    class_counts=(30,) * CLASSES,
)


def cases() -> dict[str, ModelConfig]:
    models = {name: model_class(name).Config(name=name) for name in BUILT_IN}
    for name in ("iternorm", "decorrelation", "club", "hsic"):
        models[f"crbm-{name}"] = load_config("cub-crbm", {"model.disentangler.name": name}).model
    models["crbm-sealed"] = load_config("cifar100-crbm-sealed").model
    models["eecbm-sealed"] = load_config("cub-eecbm-sealed").model
    return models


def count_steps() -> list[dict[str, Any]]:
    """`flops` are those of matrix products and convolutions. `bytes` is the size of every collective's
    result, DDP's gradient among them."""
    rows, models = [], cases()
    for world in WORLDS:
        config, ranks = _config(world), Ranks(META, Launch(world=world))
        with fake_process_group(world):
            backbone = _backbone_counts(config, ranks)  # the same in every case, and slow to trace
            for case, model in models.items():
                head = _model(config.model_copy(update={"model": model}), ranks)
                counts = {key: backbone[key] + head[key] for key in head}
                rows.append({"case": case, "ranks": world, **counts, "model_flops": head["flops"]})
    return sorted(rows, key=lambda row: list(models).index(row["case"]))


def count_batch_norm() -> list[dict[str, Any]]:
    """The `operations` that the backbone's two passes launch on a GPU in bf16, and the `bytes` that these
    read and write, with plain BatchNorm and with grouped."""
    rows: list[dict[str, Any]] = []
    for variant, kind in (("plain", "local"), ("grouped", "grouped")):
        body = _backbone(_config(1, kind), Ranks(META)).laid_out().body
        for layer in body.modules():
            if isinstance(layer, nn.Conv2d):  # as autocast would, which passes over this device
                layer.bfloat16()
        pixels = torch.empty(ROWS, IMAGE_SIZE, IMAGE_SIZE, 3, device=META, dtype=torch.bfloat16)
        with _as_on_a_gpu() as traffic:
            body(pixels.movedim(-1, 1)).sum().backward()
        rows.append({"case": "batch-norm", "variant": variant, **traffic.counts})
    return [row | {"bytes_ratio": row["bytes"] / rows[0]["bytes"]} for row in rows]


class _CountedKernels(BatchNormKernels):
    def __init__(self, traffic: TrafficCounter) -> None:
        self.traffic = traffic

    def launch(self, kernel: str, layout: Layout, **tensors: Tensor) -> None:
        self.traffic.add(tensors)


@contextmanager
def _as_on_a_gpu() -> Iterator[TrafficCounter]:
    """Grouped BatchNorm takes its CUDA kernels, whose launches go to the counter that this gives."""
    kernels = _CountedKernels(TrafficCounter())
    with patched(batch_norm, kernels_on=lambda device: kernels), kernels.traffic:
        yield kernels.traffic


def _config(world: int, statistics: str = "grouped") -> Config:
    backbone = {"backbone.name": "resnet50", "backbone.pretrained": False, "backbone.batch_norm": statistics}
    places = {"run.dir": "-", "data.path": "-"}
    return build_config(backbone | places | {"model.name": "cbm", "train.batch_size": ROWS * world})


def _backbone(config: Config, ranks: Ranks) -> Backbone:
    preprocessing = config.data.preprocessing
    network_config = NetworkConfig(
        model=config.model, task=TASK, preprocessing=preprocessing, backbone=config.backbone
    )
    backbone = build_network(config, network_config, ranks).backbone
    assert backbone is not None
    return backbone


def _backbone_counts(config: Config, ranks: Ranks) -> dict[str, int]:
    backbone = _backbone(config, ranks).laid_out()

    def step() -> None:
        backbone(torch.empty(ROWS, 3, IMAGE_SIZE, IMAGE_SIZE, device=META)).sum().backward()
        if ranks.world > 1:
            average_running_statistics(rank_local_statistics(backbone), ranks.world)

    with _as_on_a_gpu():
        return _count(step, backbone, ranks)


def _model(config: Config, ranks: Ranks) -> dict[str, int]:
    preprocessing = config.data.preprocessing
    features = FeatureInfo(
        width=WIDTH,
        mean=(0,) * WIDTH,
        std=(1,) * WIDTH,
        extractor={},
        preprocessing=preprocessing,
        source_path="",
        source_fingerprint="",
    )
    network_config = NetworkConfig(
        model=config.model, task=TASK, preprocessing=preprocessing, features=features
    )
    network = build_network(config, network_config, ranks)
    network.standardizer.fixed = False  # as behind a backbone
    loss = TrainingLoss(network, Criterion(TASK).to(META), ranks, 0, config.train.batch_size)
    concepts, ids = torch.empty(ROWS, CONCEPTS, device=META), torch.arange(ROWS, device=META)
    batch = Batch(torch.empty(ROWS, WIDTH, device=META, requires_grad=True), concepts, concepts > 0, ids, ids)
    return _count(lambda: torch.dot(*loss(batch, 0, 0)).backward(), network, ranks)


def _count(step: Callable[[], None], module: nn.Module, ranks: Ranks) -> dict[str, int]:
    with FlopCounterMode(display=False) as flops, CollectiveCounter() as collectives:
        step()
    gradient = sum(weight.nbytes for weight in module.parameters()) if ranks.world > 1 else 0
    return {
        "flops": flops.get_total_flops(),
        "bytes": collectives.counts["bytes"] + gradient,
        "gradient_bytes": gradient,
        "other_collectives": collectives.counts["calls"],
    }
