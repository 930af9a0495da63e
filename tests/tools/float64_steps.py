"""`float64_steps.py FOLDER CASES`: one rank of test_global_batch.py.

Takes real optimiser steps in float64 on made-up batches, where any fault stands far above the rounding.
"""

import json
import sys
from unittest.mock import patch

import timm
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from conceptry.shards.format.source import Concept
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.distributed.ranks import join_ranks
from conceptry.trainer.network.network import NetworkConfig
from conceptry.trainer.parts.task import Task
from conceptry.trainer.training.optimizer import Schedule
from conceptry.trainer.training.setup import build_engine, build_network

TASK = Task(
    concepts=[
        Concept(name=kind, group=kind, kind=kind.rstrip("2")) for kind in ("binary", "binary2", "graded")
    ],
    classes=list("abc"),
    concept_mean=[0.5] * 3,
    concept_std=[0.5] * 3,
    class_counts=[1] * 3,
)


default_cfgs = {"swin_with_dropout": {}}  # timm looks for this beside a model


@timm.models.register_model
def swin_with_dropout(pretrained=False, **_):
    rates = {"drop_rate": 0.2, "proj_drop_rate": 0.2, "attn_drop_rate": 0.2, "drop_path_rate": 0.5}
    sizes = {"img_size": 16, "embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2), "window_size": 2}
    return timm.models.SwinTransformer(num_classes=0, **sizes, **rates)


def made_batch(size, side, step, rows):
    generator = torch.Generator().manual_seed(step)
    pixels = torch.rand(size, 3, side, side, generator=generator, dtype=torch.float64)
    concepts, chance = torch.rand(2, size, 3, generator=generator, dtype=torch.float64)
    known, ids = chance < 0.8, torch.arange(size)
    return Batch(*(part[rows] for part in (pixels, concepts.round() * known, known, ids % 3, ids)))


def take_steps(ranks, preset, overrides):
    config = load_config(preset, {"train.optimizer": "sgd", "train.max_steps": 2} | overrides)
    network_config = NetworkConfig(
        model=config.model, task=TASK, preprocessing=config.data.preprocessing, backbone=config.backbone
    )
    network = build_network(config, network_config, ranks).double()
    network.model.prepare_kernels(ranks.device)
    if sampler := getattr(network.model, "sampler", None):  # the chain is float32 by design
        network.model.sampler = lambda *arguments, **options: sampler(*arguments, **options).double()
    engine, size = build_engine(config, ranks, network), config.train.batch_size
    in_forward = []

    def counted(module, arguments, forward=network.backbone.forward):
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            features = forward(*arguments)
        in_forward.append(all_reduce.call_count)
        return features

    network.backbone.forward = lambda *arguments: counted(network.backbone, arguments)
    for step in range(config.train.max_steps):
        batch = made_batch(size, config.data.image_size, step, ranks.share(size))
        terms = engine.step([batch], step, Schedule(config.train, 100).rates(step))
    terms = ranks.sum(terms * engine.loss.row_share)
    return engine.network_state() | {"terms": terms, "collectives in forward": torch.tensor(in_forward)}


if __name__ == "__main__":
    with join_ranks("cpu") as ranks:
        for name, case in json.loads(sys.argv[2]).items():
            state = take_steps(ranks, *case)
            if ranks.is_main:
                save_file(state, f"{sys.argv[1]}/{name}.safetensors")
