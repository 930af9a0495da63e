"""Makes the image tensor of a batch from sample ids."""

import math
from functools import partial
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conceptry.shards.images import transform
from conceptry.shards.images.decoding import decode_box
from conceptry.shards.images.settings import Augmentation, Preprocessing
from conceptry.shards.images.transform import Box, Draws
from conceptry.shards.loading import rows
from conceptry.shards.reader import Split
from conceptry.utils.errors import UserError

_TINY_PIXELS = 64 * 64  # up to here decoding is mostly Python's overhead, so images are decoded only once

_decoded: WeakKeyDictionary[Split, rows.RowCache] = WeakKeyDictionary()


class Request(NamedTuple):
    """The samples of one batch, and the step that keys their augmentation."""

    ids: NDArray[np.int64]
    step: int = 0


class ImageInputs:
    """Decodes, crops and augments a split's images."""

    def __init__(
        self, split: Split, preprocessing: Preprocessing, augmentation: Augmentation, seed: int
    ) -> None:
        self._split = split
        self._preprocessing = preprocessing
        self._augmentation = augmentation
        self._seed = seed
        self._random_crop = augmentation.crop_scale < 1
        self._pad = preprocessing.resize == "pad" and not self._random_crop
        self._side = preprocessing.image_size
        # A random crop moves pixels far more than a reduced JPEG does.
        self._reduced_to = self._side if preprocessing.reduced_jpeg or self._random_crop else None
        self._fit = partial(transform.fit, interpolation=preprocessing.interpolation)
        self._sizes = np.stack([split.records["height"], split.records["width"]], axis=1).astype(np.int64)
        self._tiny = self._open_tiny()
        self.sample_shape = (3, self._side, self._side)
        self.dtype = np.float32 if split.manifest.float_pixels else np.uint8

    def _open_tiny(self) -> rows.RowCache | None:
        """A cache of decoded images, if they are small and of one size."""
        split = self._split
        height, width = self._sizes[0].tolist()
        shape = (len(split), height, width, 3)
        if (
            height * width > _TINY_PIXELS
            or math.prod(shape) > rows.MEMORY_BYTES
            or split.manifest.float_pixels
            or (self._sizes != self._sizes[0]).any()
        ):
            return None
        if split not in _decoded:
            _decoded[split] = rows.RowCache(shape, np.uint8)
        return _decoded[split]

    def load(self, request: Request, out: NDArray[Any] | None = None) -> Tensor:
        ids = request.ids
        images = torch.from_numpy(
            np.empty((len(ids), *self.sample_shape), self.dtype) if out is None else out
        )
        draws = self._draw(request)
        if self._tiny is None:
            self._decode_into(images, ids, self._split.payloads(ids), self._boxes(ids, draws))
        else:
            whole = torch.from_numpy(self._tiny.take(ids, self._decode_whole)).permute(0, 3, 1, 2)
            if self._random_crop or self._augmentation.random_crop:
                for image, box, place in zip(
                    whole.split(1), self._boxes(ids, draws), images.split(1), strict=True
                ):
                    self._fit(image, box, place, pad=self._pad)
            else:
                self._fit(whole, self._boxes(ids[:1], draws)[0], images, pad=self._pad)
        return self._augmented(images, draws)

    def load_on(self, device: torch.device, request: Request, payloads: list[bytes]) -> Tensor:
        """Decodes plain JPEGs together on `device` and other images here, and transforms all there."""
        ids = request.ids
        draws = self._draw(request)
        plain = self._split.records["plain_jpeg"][ids].tolist()
        decoded = iter(_decode_jpegs(list(compress(payloads, plain)), device))
        dtype = torch.float32 if self.dtype == np.float32 else torch.uint8
        images = torch.empty(len(ids), *self.sample_shape, dtype=dtype, device=device)
        for data, is_plain, box, place in zip(
            payloads, plain, self._boxes(ids, draws), images.split(1), strict=True
        ):
            image, within = (
                (next(decoded), box)
                if is_plain
                else decode_box(data, box, self._reduced_to, plain_jpeg=False)
            )
            self._fit(image[None].to(device), within, place, pad=self._pad)
        return self._augmented(images, draws)

    def _draw(self, request: Request) -> Draws | None:
        return transform.draw(self._seed, request.step, request.ids) if self._augmentation.active else None

    def _augmented(self, images: Tensor, draws: Draws | None) -> Tensor:
        if draws is not None:
            transform.augment(images, self._augmentation, draws)
        return images

    def _boxes(self, ids: NDArray[np.int64], draws: Draws | None) -> list[Box]:
        if draws is not None and self._random_crop:
            return transform.random_boxes(self._sizes[ids], self._augmentation.crop_scale, draws)
        sizes = self._sizes[ids].tolist()
        boxes = [transform.centre_box(height, width, self._preprocessing) for height, width in sizes]
        if draws is None or not self._augmentation.random_crop:
            return boxes
        return list(map(transform.moved_box, boxes, sizes, draws.corner))

    def _decode_into(
        self, images: Tensor, ids: NDArray[np.int64], payloads: list[bytes], boxes: list[Box]
    ) -> None:
        plain = self._split.records["plain_jpeg"][ids].tolist()
        for data, is_plain, box, place in zip(payloads, plain, boxes, images.split(1), strict=True):
            image, within = decode_box(data, box, self._reduced_to, plain_jpeg=is_plain)
            self._fit(image[None], within, place, pad=self._pad)

    def _decode_whole(self, ids: NDArray[np.int64]) -> NDArray[np.uint8]:
        whole = Box(0, 0, *self._sizes[0].tolist())
        decoded = np.empty((len(ids), whole.height, whole.width, 3), np.uint8)
        plain = self._split.records["plain_jpeg"][ids].tolist()
        for place, data, is_plain in zip(decoded, self._split.payloads(ids), plain, strict=True):
            image, _ = decode_box(data, whole, None, plain_jpeg=is_plain)
            place[:] = image.numpy().transpose(1, 2, 0)
        return decoded


def _decode_jpegs(files: list[bytes], device: torch.device) -> list[Tensor]:
    try:
        from torchcodec.decoders import decode_jpeg  # a slow import, which nothing else here needs
    except (ImportError, OSError, RuntimeError) as error:  # the last two, if it was built for another CUDA
        raise UserError(
            f"data.gpu_decode needs torchcodec, which does not load ({error}). Install it from the index "
            "that torch came from, or set data.gpu_decode=false."
        ) from None
    if device.type == "cuda":
        # nvJPEG writes into freed memory that queued kernels may still read (meta-pytorch/torchcodec#1634).
        torch.cuda.current_stream(device).synchronize()
    return list(decode_jpeg(files, mode="UNCHANGED", device=device)) if files else []
