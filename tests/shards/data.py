"""Small sources and shards for the tests of the storage layer."""

import io
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.images.settings import Augmentation
from conceptry.shards.loading.batch import Batch
from conceptry.shards.loading.loader import training_batches
from conceptry.shards.reader import ShardSet
from conceptry.shards.writing.writer import write_shards

CONCEPTS = (
    Concept(name="wing", group="body"),
    Concept(name="tail", group="body"),
    Concept(name="grade", group="grade", kind="graded"),
)
EVERYTHING = Augmentation(crop_scale=0.3, flip=True, color_jitter=0.3, shift=0.1)


def noise(seed, height=8, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def smooth(seed, height, width):
    return Image.fromarray(noise(seed, 4, 5)).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, form, **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def sample(number, image=None, split="train", **changes):
    concepts = np.array([number % 2, np.nan if number % 3 == 0 else 0.25, number % 4], np.float32)
    image = noise(number) if image is None else image
    made = Sample(f"birds/{number}.v1.png", image, number % 5, concepts, split, f"table.csv row {number}")
    return replace(made, **changes)


def number_of(name):
    return int(name.removeprefix("birds/").removesuffix(".v1.png"))


def source_of(samples, **changes):
    return replace(Source("test", CONCEPTS, list("abcde"), samples), **changes)


def tiny_source(count=60):
    return source_of([sample(at, split="train" if at % 6 else "test") for at in range(count)])


def write(source, out, **options):
    write_shards(source, out, **{"workers": 0, "progress": False} | options)
    return ShardSet(out)


def images_split(images, out, **options):
    return write(source_of([sample(at, image) for at, image in enumerate(images)]), out, **options).split(
        "train"
    )


def train(split, reading, augmentation=EVERYTHING, **options):
    return training_batches(
        split, reading, augmentation, **{"seed": 1, "start_step": 0, "stop_step": 8} | options
    )


def joined(batches):
    return Batch(*map(torch.cat, zip(*batches, strict=True)))


def assert_same(first, second):
    torch.testing.assert_close(tuple(joined(first)), tuple(joined(second)), rtol=0, atol=0)


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
