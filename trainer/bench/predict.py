"""One call of `Predictor.predict` against a bare forward pass, and with ten times the concepts."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from conceptry.shards.format.manifest import OWN_FEATURES, FeatureInfo
from conceptry.shards.format.source import Concept
from conceptry.shards.images.preparing import AnyImage, prepare_image
from conceptry.shards.images.settings import Preprocessing
from conceptry.trainer.backbones.backbone import Backbone, BackboneConfig
from conceptry.trainer.bench.loader import made_photo
from conceptry.trainer.bench.timing import Row, measure
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.inference.predictor import Predictor
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.book import LEAST_SHARED
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.weights import save_model

CONCEPTS, CLASSES, WIDTH, IMAGE_SIZE = 112, 200, 512, 224  # as on CUB, with a ResNet-18
BACKBONE = "resnet18"


def benchmark_predict(model: str, device: torch.device, repeats: int) -> list[Row]:
    """The weights are random. Growth is measured on cached features, so that no backbone hides it."""
    preprocessing = Preprocessing(image_size=IMAGE_SIZE)
    config = BackboneConfig(name=BACKBONE, pretrained=False)
    features = FeatureInfo(
        width=WIDTH,
        mean=[0.0] * WIDTH,
        std=[1.0] * WIDTH,
        extractor={"name": OWN_FEATURES},
        preprocessing=preprocessing,
        source_path="",
        source_fingerprint="",
    )
    photo, vector = made_photo(0), np.random.RandomState(0).randn(WIDTH).astype(np.float32)
    body = Backbone(config, IMAGE_SIZE).laid_out().body.to(device).eval()

    @torch.no_grad()
    def bare() -> None:
        pixels = prepare_image(photo, preprocessing)[None].to(device)
        body(pixels.contiguous(memory_format=torch.channels_last) / 255).cpu()

    made = partial(_predictor, model, device, preprocessing=preprocessing)
    whole = made(CONCEPTS, backbone=config)
    by_size = {f"{count}-concepts": made(count, features=features) for count in (CONCEPTS, 10 * CONCEPTS)}
    cases: dict[str, dict[str, Callable[[], object]]] = {
        BACKBONE: {
            "bare": bare,
            "conceptry": partial(whole.predict, photo),
            "contributions": partial(_explained, whole, photo),
        },
        "features": {name: partial(predictor.predict, vector) for name, predictor in by_size.items()},
        "contributions": {
            name: partial(_explained, predictor, vector) for name, predictor in by_size.items()
        },
    }
    return [
        row
        for case, variants in cases.items()
        for row in measure(case, variants, repeats=repeats, device=device)
    ]


def _explained(predictor: Predictor, image: AnyImage) -> list[float]:
    return [concept.contribution for concept in predictor.predict(image).concepts]


def _predictor(model: str, device: torch.device, count: int, **inputs: Any) -> Predictor:
    """Each class has its own random vector of `count` concepts, to which heads and books are fitted."""
    torch.manual_seed(0)
    label = torch.arange(CLASSES).repeat(LEAST_SHARED)
    concepts = (torch.rand(CLASSES, count) < 0.2).float()[label]
    task = Task(
        concepts=tuple(Concept(name=str(number), group=str(number)) for number in range(count)),
        classes=tuple(map(str, range(CLASSES))),
        concept_mean=tuple(concepts.mean(0).tolist()),
        concept_std=tuple(concepts.std(0).tolist()),
        class_counts=(LEAST_SHARED,) * CLASSES,
    )
    network = Network(NetworkConfig(model=load_config(f"cub-{model}").model, task=task, **inputs))
    network.model.fit_annotations(Annotations(concepts, concepts >= 0, label), Criterion(task))
    with tempfile.TemporaryDirectory() as scratch:
        save_model(file := Path(scratch, "model.safetensors"), network.config, network.state_dict(), None)
        return Predictor(file, str(device))
