"""Turns a source's samples into the bytes to store, in several processes."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from conceptry.shards.format.manifest import (
    FeatureInfo,
)
from conceptry.shards.format.source import UNLABELLED, ImageRef, Sample, Source
from conceptry.shards.format.tars import Payload, label_members
from conceptry.shards.images.encoding import encode_image, source_digest
from conceptry.shards.images.pixels import BadImage, Range
from conceptry.shards.writing.identical import Picture, picture_of
from conceptry.shards.writing.screening import describe
from conceptry.utils.errors import UserError
from conceptry.utils.workers import ordered_map

_CHUNK = 32  # samples in a worker's job


@dataclass(frozen=True)
class EncodedSource(Source):
    """Each image is a function that gives a `Payload`, which is stored as it is."""

    features: FeatureInfo | None = None  # if the payloads are vectors; the writer measures their moments
    inherited: dict[str, Any] = field(default_factory=dict)  # the manifest's record of how they were encoded


class EncodedSample(NamedTuple):
    """What is stored of a sample: its payload and its label members. `digest` is of the image as it came."""

    payload: Payload
    labels: dict[str, bytes]
    digest: bytes
    picture: Picture
    stamp: str = ""  # `stamp_of` the image, before it was read

    def known_as(self, digest: int) -> "EncodedSample":
        """Under the digest of the same pixels in another file format."""
        if digest == self.picture.digest:
            return self
        return self._replace(
            payload=self.payload._replace(digest=digest), picture=self.picture._replace(digest=digest)
        )


def encode_samples(
    samples: Sequence[Sample], max_side: int | None, pixel_range: Range | None, workers: int
) -> Generator[EncodedSample | str, None, None]:
    """For each sample what to store, or else its problem."""

    def encode(sample: Sample) -> EncodedSample | str:
        stamp = stamp_of(sample.image)
        try:
            payload, digest = encode_image(sample.image, max_side, pixel_range)
        except BadImage as error:
            file = f": {sample.image}" if isinstance(sample.image, Path) else ""
            return f"{describe(sample)}{file} {error}"
        except UserError as error:
            return f"{describe(sample)}: {error}"
        return EncodedSample(payload, sample_members(sample), digest, picture_of(payload, digest), stamp)

    starts = range(0, len(samples), _CHUNK)
    workers = min(workers, len(starts))
    chunks = ordered_map(
        lambda start: [encode(sample) for sample in samples[start : start + _CHUNK]],
        lambda: starts,
        workers if workers > 1 else 0,
    )
    with closing(chunks):
        yield from chain.from_iterable(chunks)


def stamp_of(image: ImageRef) -> str:
    """Changes whenever the image does, and is known without reading it. Empty if there is no such thing."""
    if not isinstance(image, Path):
        return getattr(image, "stamp", "")
    try:
        status = image.stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_unchanged(image: ImageRef, earlier: EncodedSample, pixel_range: Range | None) -> bool:
    """By its stamp; or by its content, if it has none, or was copied or unpacked again."""
    try:
        is_stamped = bool(earlier.stamp) and stamp_of(image) == earlier.stamp
        return is_stamped or source_digest(image, pixel_range) == earlier.digest
    except UserError:
        return False


def stored_label(sample: Sample) -> int:
    return UNLABELLED if sample.label is None else sample.label


def sample_members(sample: Sample) -> dict[str, bytes]:
    return label_members(sample.name, stored_label(sample), sample.concepts)
