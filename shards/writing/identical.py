"""Finds the samples whose images have the same pixels, and keeps them in one drawn split."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from conceptry.shards.format.migrations import stand_in_digest
from conceptry.shards.format.source import UNLABELLED, Sample
from conceptry.shards.format.tars import Payload
from conceptry.shards.images import pixels
from conceptry.shards.images.encoding import encode_image
from conceptry.utils.splits import joined_groups, reunited
from conceptry.utils.workers import ordered_map

_CHUNK = 64  # images in a worker's job


class Picture(NamedTuple):
    """What is remembered of a stored image."""

    digest: int
    size: tuple[int, int]
    form: str  # digests compare only within one: a JPEG's is of a quick, reduced decoding


def picture_of(payload: Payload, file_digest: bytes) -> Picture:
    form = payload.extension
    if form == "jpg":
        form += "" if payload.plain_jpeg else " turned or converted"
    elif form != "npy":
        with pixels.quietly():
            form += f" {pixels.open_header(io.BytesIO(payload.data)).mode}"
    return picture_with(payload, file_digest, form)


def picture_with(payload: Payload, file_digest: bytes, form: str) -> Picture:
    return Picture(stand_in_digest(payload.digest, file_digest), (payload.height, payload.width), form)


def common_digests(
    samples: Sequence[Sample], pictures: Sequence[Picture], pixel_range: pixels.Range | None, workers: int
) -> list[int]:
    """A digest for each picture, however saved. Only sizes with several forms are decoded again."""
    forms = defaultdict(set)
    for picture in pictures:
        forms[picture.size].add(picture.form)
    doubtful = [at for at, picture in enumerate(pictures) if len(forms[picture.size] - {"npy"}) > 1]
    doubtful.sort(key=lambda at: pictures[at].form != "jpg")  # a JPEG is the original, and keeps its digest
    starts = range(0, len(doubtful), _CHUNK)
    chunks = ordered_map(
        lambda start: [_rgb_digest(samples[at], pixel_range) for at in doubtful[start : start + _CHUNK]],
        lambda: starts,
        min(workers, len(starts)) if len(starts) > 1 else 0,
    )
    first: dict[Hashable, int] = {}
    replaced: dict[int, int] = {}
    with closing(chunks):
        for at, key in zip(doubtful, chain.from_iterable(chunks), strict=True):
            replaced.setdefault(pictures[at].digest, first.setdefault(key, pictures[at].digest))
    return [replaced.get(picture.digest, picture.digest) for picture in pictures]


def _rgb_digest(sample: Sample, pixel_range: pixels.Range | None) -> Hashable:
    with pixels.naming(sample.name):
        given = sample.image() if callable(sample.image) else sample.image
        if pixel_range or not isinstance(given, bytes | Path):
            given = encode_image(given, None, pixel_range)[0].data
        image = pixels.despite_metadata(pixels.decode, pixels.read_image(given))
        content = image.convert("RGB") if isinstance(image, Image.Image) else image
        return pixels.size_of(image), hashlib.sha256(content.tobytes()).digest()


def united_splits(samples: Sequence[Sample], digests: Sequence[int], drawn: Sequence[str]) -> list[str]:
    """Each sample's split, once no picture or group is divided among training and the `drawn` splits."""
    splits = [sample.split for sample in samples]
    if not drawn or len(set(digests)) == len(digests):
        return splits
    places = [at for at, split in enumerate(splits) if split == "train" or split in drawn]
    movable = [samples[at] for at in places]
    groups = joined_groups(
        [digests[at] for at in places], [(sample.columns or {}).get("group") or None for sample in movable]
    )
    labels = [UNLABELLED if sample.label is None else sample.label for sample in movable]
    for at, split in zip(places, reunited(labels, [splits[at] for at in places], groups), strict=True):
        splits[at] = split
    return splits
