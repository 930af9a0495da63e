"""Our loader against stock webdataset with PIL and torchvision: the same shards, workers and augmentation."""

import io
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.images.settings import Augmentation, Preprocessing
from conceptry.shards.loading.loader import LoaderOptions, training_batches
from conceptry.shards.reader import ShardSet, Split
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.bench.timing import Row, measure
from conceptry.utils.errors import UserError

IMAGE_SIZE = 224
CASES = {
    "crop-flip": Augmentation(crop_scale=0.08, flip=True),
    "crop-flip-jitter": Augmentation(crop_scale=0.08, flip=True, color_jitter=0.2),
}
_BATCH_SIZE = 32
_MADE_IMAGES = 64
_IMAGE_KEYS = "jpg;png;webp;bmp;tiff;gif;ppm"


def benchmark_loader(
    data: Path | None, *, workers: int, repeats: int, batches: int = 16, device: torch.device | None = None
) -> list[Row]:
    """A call starts a loader, takes `batches` batches for each worker, and ends it.

    Without `data` it reads JPEGs made here. With a GPU as `device`, decoding there is a third variant.
    """
    with tempfile.TemporaryDirectory() as scratch:
        split = _training_split(data or write_photos(Path(scratch)))
        options = LoaderOptions(
            Preprocessing(image_size=IMAGE_SIZE, reduced_jpeg=True),
            min(_BATCH_SIZE, len(split)),
            workers=workers,
        )
        steps = batches * max(1, workers)
        images = steps * options.batch_size
        rows = []
        for case, augmentation in CASES.items():
            variants = {
                "webdataset": partial(_read_stock, split, options, augmentation, steps),
                "conceptry": partial(_read_ours, split, options, augmentation, steps),
            }
            if device is not None and device.type == "cuda":
                on_gpu = replace(options, decode_device=device)
                variants["conceptry-gpu"] = partial(_read_ours, split, on_gpu, augmentation, steps)
            rows += measure(case, variants, repeats=repeats, device=device)
    return [
        replace(row, details={"images_per_second": images / row.seconds, "workers": workers}) for row in rows
    ]


def _training_split(folder: Path) -> Split:
    shards = ShardSet(folder)
    if shards.manifest.features or shards.manifest.float_pixels:
        raise UserError(f"{folder} holds features or float pixels. Give --data shards of ordinary images.")
    shards.check()
    return shards.split("train")


def _read_ours(split: Split, options: LoaderOptions, augmentation: Augmentation, steps: int) -> None:
    batches = training_batches(split, options, augmentation, seed=0, start_step=0, stop_step=steps)
    _drain((batch.inputs for batch in batches), steps * options.batch_size)


def _read_stock(split: Split, options: LoaderOptions, augmentation: Augmentation, steps: int) -> None:
    """At its best: it stops at bytes as ours does, and has no shuffle buffer to fill."""
    jitter = augmentation.color_jitter
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(IMAGE_SIZE, scale=(augmentation.crop_scale, 1)),
            v2.RandomHorizontalFlip(),
            *([v2.ColorJitter(brightness=jitter, saturation=jitter)] if jitter else []),
            v2.PILToTensor(),
        ]
    )
    tars = [split.store.where(shard.name) for shard in split.shards]
    dataset = (
        webdataset.WebDataset(tars, resampled=True, shardshuffle=False)  # any worker may read any shard
        .decode("pil")
        .to_tuple(_IMAGE_KEYS, "json", "cls")
        .map_tuple(transform, _concept_values, None)
        .batched(options.batch_size)
        .with_epoch(steps // max(1, options.workers))
    )
    loader = DataLoader(dataset, batch_size=None, num_workers=options.workers)
    _drain((inputs for inputs, _, _ in loader), steps * options.batch_size)


def _concept_values(description: dict[str, Any]) -> np.ndarray:
    return np.array(description["concepts"], np.float32)


def _drain(batches: Iterable[torch.Tensor], expected: int) -> None:
    delivered = sum(len(inputs) for inputs in batches if inputs.shape[1:] == (3, IMAGE_SIZE, IMAGE_SIZE))
    if delivered != expected:
        raise RuntimeError(f"a loader delivered {delivered} images instead of {expected}")


def write_photos(folder: Path) -> Path:
    concepts = [Concept(name=f"concept {number}", group="all") for number in range(112)]
    values = np.zeros(len(concepts), np.float32)
    samples = [
        Sample(f"photo {number}", partial(made_photo, number), 0, values, "train")
        for number in range(_MADE_IMAGES)
    ]
    write_shards(Source("made photos", concepts, ["photo"], samples), folder, progress=False)
    return folder


def made_photo(seed: int) -> bytes:
    """A JPEG of a typical web photo's size, whose detail fades with frequency as a photo's does."""
    random = np.random.default_rng(seed)
    size = (500, 375) if seed % 4 else (375, 500)
    pixels = np.full((size[1], size[0], 3), 128.0, np.float32)
    for cells, strength in ((4, 0.5), (16, 0.25), (64, 0.12), (256, 0.06)):
        noise = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
        pixels += strength * (np.asarray(noise.resize(size, Image.Resampling.BICUBIC), np.float32) - 128)
    buffer = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
