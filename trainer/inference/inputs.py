"""From whatever a user holds to a network's inputs: files, folders, bytes, PIL images, arrays and tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from conceptry.shards.images.preparing import AnyImage, prepare_image
from conceptry.shards.sources.files.layout import list_images
from conceptry.trainer.network.network import NetworkConfig
from conceptry.utils.errors import UserError

BATCH_SIZE = 64


@dataclass(frozen=True)
class Unreadable:
    """An image that gets no answer, and why. `Predictor.predict_all` yields it in place of a `Prediction`.

    Attributes:
        image: The image's name, as in `Prediction.image`.
        error: What is wrong with it, in words for the user.
    """

    image: str
    error: str


Named = tuple[str, AnyImage | Unreadable]


def named(images: AnyImage | Iterable[AnyImage], config: NetworkConfig) -> Iterator[Named]:
    """A folder gives all but its litter and notes. What has no file name is named by its position."""
    alone = isinstance(images, str | Path | bytes | Image.Image)
    if isinstance(images, np.ndarray | Tensor):  # a batch has one more dimension than a colour image
        paths = isinstance(images, np.ndarray) and images.dtype.kind in "OU"
        alone = not paths and images.ndim < (2 if config.features else 4)
    given: Any = [images] if alone else images
    for position, image in enumerate(given):
        if isinstance(image, str | Path) and Path(image).is_dir():
            yield from _in_folder(Path(image))
        elif isinstance(image, str | Path):
            yield str(image), image
        elif isinstance(image, bytes | Image.Image | np.ndarray | Tensor):
            yield getattr(image, "filename", None) or f"image {position}", image
        else:
            raise UserError(
                f"An image is a path, bytes, a PIL image, an array or a tensor, not a {type(image).__name__}."
            )


def _in_folder(folder: Path) -> list[Named]:
    images, refused = listing = list_images(folder)
    if not images:
        raise UserError("\n  ".join([f"The folder {folder} holds no image.", *listing.problems[:5]]))
    return [
        (str(file), Unreadable(str(file), f"{file} {refused[file]}.") if file in refused else file)
        for file in sorted([*images, *refused])
    ]


def batches(images: Iterable[Named], size: int = BATCH_SIZE) -> Iterator[list[Named]]:
    stream = iter(images)
    return iter(lambda: list(islice(stream, size)), [])


def read(batch: Sequence[Named], config: NetworkConfig) -> tuple[list[str | Unreadable], np.ndarray]:
    """Each image's name or its fault, and the inputs of those that have a name."""
    results: list[str | Unreadable] = []
    inputs = []
    for name, image in batch:
        if isinstance(image, Unreadable):
            results.append(image)
            continue
        try:
            if config.features is not None:
                inputs.append(_vector(name, image, config.features.width))
            else:
                inputs.append(prepare_image(image, config.preprocessing, *config.pixel_scale))
            results.append(name)
        except UserError as error:
            results.append(Unreadable(name, str(error)))
    if len({pixels.dtype for pixels in inputs}) > 1:
        inputs = [pixels if pixels.is_floating_point() else pixels / 255 for pixels in inputs]
    return results, np.array([pixels.numpy() for pixels in inputs])


def _vector(name: str, given: AnyImage, width: int) -> Tensor:
    try:
        stored = np.lib.format.open_memmap(given, "r") if isinstance(given, str | Path) else given
        vector = np.asarray(
            stored.numpy(force=True) if isinstance(stored, Tensor) else stored, np.float32
        ).reshape(width)
    except (OSError, ValueError, EOFError):
        vector = None
    if vector is None or not np.isfinite(vector).all():
        raise UserError(
            f"The model takes your own embeddings, and {name} is no .npy file or array of "
            f"{width} finite numbers."
        )
    return torch.tensor(vector)
