"""Turns a `Source` into a folder of shards."""

import hashlib
import math
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.index import Index, Names, name_bytes
from conceptry.shards.format.manifest import (
    SPLITS,
    FeatureInfo,
    Manifest,
    ShardInfo,
    SplitInfo,
    fingerprint_of,
)
from conceptry.shards.format.source import UNLABELLED, Sample, Source
from conceptry.shards.format.tars import Payload, ShardFile, index_name, label_members, shard_name
from conceptry.shards.images.depth import DepthCheck
from conceptry.shards.images.encoding import encode_image
from conceptry.shards.images.pixels import BadImage, Range
from conceptry.shards.writing.folder import RECIPE_NAME, OutputFolder, output_folder, store_file
from conceptry.shards.writing.identical import Picture, common_digests, picture_of, united_splits
from conceptry.shards.writing.screening import describe, screen
from conceptry.utils.console import progress_bar
from conceptry.utils.errors import UserError
from conceptry.utils.launch import allocated_cpus
from conceptry.utils.workers import ordered_map

SHARD_SAMPLES = 2048
SHARD_BYTES = 128 << 20
_CHUNK = 32  # samples in a worker's job
_MOST_WORKERS = 16  # by default; one process writes the tars, and more would wait for it
_PROBLEMS_SHOWN = 100


@dataclass(frozen=True)
class EncodedSource(Source):
    """Each image is a function that gives a `Payload`, which is stored as it is."""

    features: FeatureInfo | None = None  # if the payloads are vectors; the writer measures their moments
    inherited: dict[str, Any] = field(default_factory=dict)  # the manifest's record of how they were encoded


class _Encoded(NamedTuple):
    payload: Payload
    labels: dict[str, bytes]
    digest: bytes
    picture: Picture

    def known_as(self, digest: int) -> "_Encoded":
        """Under the digest of the same pixels in another file format."""
        if digest == self.picture.digest:
            return self
        return self._replace(
            payload=self.payload._replace(digest=digest), picture=self.picture._replace(digest=digest)
        )


def write_shards(
    source: Source,
    out: Path,
    *,
    seed: int = 0,
    max_side: int | None = None,
    skip_bad: bool = False,
    pixel_range: Range | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Manifest:
    """Checks every sample and writes `out`, which must be new, empty, or hold the same data already."""
    if max_side is not None and max_side < 1:
        raise UserError(f"The longest side must be at least 1 pixel, not {max_side}.")
    if pixel_range and not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
        raise UserError(f"The pixel range must rise from black to white, as 0:4095 does, not {pixel_range}.")
    samples, faults = screen(source)
    features = source.features if isinstance(source, EncodedSource) else None
    columns = tuple(dict.fromkeys(name for sample in samples for name in sample.columns or ()))
    depth = DepthCheck()
    problems = [*source.problems, *faults]
    # Shuffled by name, so that the order in which a source lists its samples does not matter.
    samples.sort(key=lambda sample: hashlib.sha256(name_bytes(f"{seed}/{sample.name}")).digest())
    workers = min(allocated_cpus(), _MOST_WORKERS) if workers is None else workers
    workers = workers if workers > 1 else 0

    with output_folder(Path(out)) as folder, ExitStack() as stack:
        earlier = _claim(folder, source, seed)
        stack.callback(folder.discard_partial)

        def split_writers() -> dict[str, _SplitWriter]:
            return {
                name: stack.enter_context(closing(_SplitWriter(folder.partial, name, columns, features)))
                for name in SPLITS
            }

        splits = split_writers()
        stored: list[Sample] = []
        pictures: list[Picture] = []
        results = stack.enter_context(closing(_encode_all(samples, max_side, pixel_range, workers)))
        with progress_bar("Sharding", len(samples), shown=progress) as advance:
            for sample, result in zip(samples, results, strict=True):
                if isinstance(result, str):
                    problems.append(result)
                elif skip_bad or not problems:  # otherwise only the remaining problems are of interest
                    splits[sample.split].add(sample, result)
                    stored.append(sample)
                    pictures.append(result.picture)
                    depth.add(describe(sample), result.payload)
                advance(1)
        if (problems and not skip_bad) or not stored:
            raise _refusal(source, problems, skip_bad)
        depth.check()
        digests = [picture.digest for picture in pictures]
        if not isinstance(source, EncodedSource):
            digests = common_digests(stored, pictures, pixel_range, workers)
        united = united_splits(stored, digests, source.drawn_splits)
        if united != [sample.split for sample in stored] or digests != [p.digest for p in pictures]:
            # Only now is it known which images are identical. They are copied over, not decoded again.
            first = {name: split.take_back() for name, split in splits.items()}
            splits = split_writers()
            for sample, split, digest in zip(stored, united, digests, strict=True):
                splits[split].add(replace(sample, split=split), next(first[sample.split]).known_as(digest))
        written = {name: split for name, split in splits.items() if split.samples}
        settings = {"seed": seed, "max_side": max_side, "pixel_range": pixel_range, "columns": columns}
        manifest = _finish(source, written, skipped=len(problems), **settings)
        if earlier and earlier.fingerprint != manifest.fingerprint:
            raise _other_data(folder)
        folder.publish(manifest)
    if progress:
        _mention(manifest, problems)
    return manifest


def _claim(folder: OutputFolder, source: Source, seed: int) -> Manifest | None:
    """Refuses, before any work, a folder that plainly holds something else. Gives its manifest, if any."""
    earlier = folder.finished()
    expected = (not getattr(source, "features", None), tuple(source.classes), tuple(source.concepts), seed)
    if earlier and (not earlier.features, earlier.classes, earlier.concepts, earlier.seed) != expected:
        raise _other_data(folder)
    if (folder.partial / RECIPE_NAME).exists():
        raise _other_data(folder)
    folder.discard_partial()
    folder.partial.mkdir()
    return earlier


def _encode_all(
    samples: Sequence[Sample], max_side: int | None, pixel_range: Range | None, workers: int
) -> Generator[_Encoded | str, None, None]:
    """For each sample what to store, or else its problem."""

    def encode(sample: Sample) -> _Encoded | str:
        try:
            payload, digest = encode_image(sample.image, max_side, pixel_range)
        except BadImage as error:
            file = f": {sample.image}" if isinstance(sample.image, Path) else ""
            return f"{describe(sample)}{file} {error}"
        except UserError as error:
            return f"{describe(sample)}: {error}"
        return _Encoded(payload, _label_members(sample), digest, picture_of(payload, digest))

    starts = range(0, len(samples), _CHUNK)
    workers = min(workers, len(starts))
    chunks = ordered_map(
        lambda start: [encode(sample) for sample in samples[start : start + _CHUNK]],
        lambda: starts,
        workers if workers > 1 else 0,
    )
    with closing(chunks):
        yield from chain.from_iterable(chunks)


def _label(sample: Sample) -> int:
    return UNLABELLED if sample.label is None else sample.label


def _label_members(sample: Sample) -> dict[str, bytes]:
    return label_members(sample.name, _label(sample), sample.concepts)


class _SplitWriter:
    def __init__(self, folder: Path, name: str, columns: Sequence[str], features: FeatureInfo | None) -> None:
        self._columns = columns
        self.sums = np.zeros((2, features.width)) if features else None  # of the vectors, and their squares
        self._folder = folder
        self._name = name
        self._open: ShardFile | None = None
        self._shards: list[tuple[ShardInfo, NDArray[np.void]]] = []
        self.samples: list[Sample] = []
        self.images: list[_Encoded] = []  # without their data and labels
        self.float_pixels = False
        self.content = hashlib.sha256()

    def add(self, sample: Sample, encoded: _Encoded) -> None:
        if self._open is None:
            self._open = ShardFile(self._folder / shard_name(self._name, len(self._shards)))
        payload = encoded.payload
        self._open.add(len(self.samples), payload, encoded.labels)
        self.samples.append(sample)
        self.images.append(encoded._replace(payload=payload._replace(data=b""), labels={}))
        if self.sums is None:
            self.float_pixels |= payload.extension == "npy"
        else:
            vector = np.frombuffer(payload.data[-4 * self.sums.shape[1] :], np.float32).astype(np.float64)
            self.sums += vector, vector**2
        self.content.update(name_bytes((sample.columns or {}).get("fold", "")))
        self.content.update(encoded.digest + b"%d %d " % (payload.height, payload.width))
        self.content.update(encoded.labels["cls"] + encoded.labels["json"])
        if len(self._open) >= SHARD_SAMPLES or self._open.size >= SHARD_BYTES:
            self._finish_shard()

    def _finish_shard(self) -> None:
        if self._open is not None:
            self._shards.append(self._open.finish())
            self._open = None

    def take_back(self) -> Iterator[_Encoded]:
        """What was added, in order. The shards free their names at once, and their space as they are read."""
        self._finish_shard()
        paths = [
            (self._folder / info.name).rename(self._folder / f"{info.name}.old") for info, _ in self._shards
        ]

        def read() -> Iterator[_Encoded]:
            added = zip(self.samples, self.images, strict=True)
            for path, (_, records) in zip(paths, self._shards, strict=True):
                data = path.read_bytes()
                path.unlink()
                places = records[["offset", "payload_offset", "payload_size"]].tolist()
                for (offset, start, size), (sample, image) in zip(places, added, strict=False):
                    payload = image.payload._replace(data=data[offset + start : offset + start + size])
                    yield image._replace(payload=payload, labels=_label_members(sample))

        return read()

    def finish(self) -> SplitInfo:
        self._finish_shard()
        index = Index(
            records=np.concatenate([records for _, records in self._shards]),
            labels=np.array([_label(sample) for sample in self.samples], np.int64),
            concepts=np.array([sample.concepts for sample in self.samples], np.float32),
            names=Names.pack(sample.name for sample in self.samples),
            columns=[
                Names.pack((sample.columns or {}).get(name, "") for sample in self.samples)
                for name in self._columns
            ],
        )
        stored = store_file(self._folder / index_name(self._name), index.to_bytes())
        return SplitInfo(
            count=len(self.samples), shards=tuple(info for info, _ in self._shards), index=stored
        )

    def close(self) -> None:
        if self._open is not None:
            self._open.close()


def _finish(source: Source, splits: dict[str, _SplitWriter], **settings: Any) -> Manifest:
    infos = {name: split.finish() for name, split in splits.items()}
    content: dict[str, Any] = {
        "concepts": [concept.model_dump() for concept in source.concepts],
        "classes": list(source.classes),
        "samples": {name: split.content.hexdigest() for name, split in splits.items()},
        "shards": {name: [shard.count for shard in info.shards] for name, info in infos.items()},
    }
    if settings["pixel_range"]:
        content["pixel_range"] = list(map(float, settings["pixel_range"]))
    settings["float_pixels"] = any(split.float_pixels for split in splits.values())
    if isinstance(source, EncodedSource):
        settings |= source.inherited | {"features": source.features and _measured(source.features, splits)}
    seen: set[int] = set()
    across = 0
    for split in splits.values():
        across += sum(image.picture.digest in seen for image in split.images)
        seen.update(image.picture.digest for image in split.images)
    return Manifest(
        source=source.name,
        protocol=source.protocol,
        concepts=tuple(source.concepts),
        classes=tuple(source.classes),
        splits=infos,
        identical_images=sum(info.count for info in infos.values()) - len(seen),
        identical_across_splits=across,
        fingerprint=fingerprint_of(content),
        **settings,
    )


def _measured(features: FeatureInfo, splits: dict[str, _SplitWriter]) -> FeatureInfo:
    used = [splits["train"]] if "train" in splits else list(splits.values())
    sums = np.sum([split.sums for split in used if split.sums is not None], 0)
    mean, mean_square = sums / sum(len(split.samples) for split in used)
    std = np.sqrt((mean_square - mean**2).clip(0))
    return features.model_copy(update={"mean": mean.tolist(), "std": std.tolist()})


def _other_data(folder: OutputFolder) -> UserError:
    return UserError(
        f"{folder.path} already holds shards of other data or other settings. "
        "Give --out a new folder, or delete that one."
    )


def _listing(problems: Sequence[str]) -> str:
    lines = [f"  {problem}" for problem in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > _PROBLEMS_SHOWN:
        lines.append(f"  ... and {len(problems) - _PROBLEMS_SHOWN:,} more")
    return "\n".join(lines)


def _refusal(source: Source, problems: Sequence[str], skip_bad: bool) -> UserError:
    if not problems:
        return UserError(f"The source '{source.name}' has no samples. Check its path and options.")
    remedy = "No sample is left." if skip_bad else "Fix them, or leave them out with --skip-bad."
    return UserError(f"Nothing was written. Bad samples ({len(problems):,}):\n{_listing(problems)}\n{remedy}")


def _mention(manifest: Manifest, problems: Sequence[str]) -> None:
    if problems:
        print(f"Skipped bad samples ({len(problems):,}):\n{_listing(problems)}", file=sys.stderr)
    if manifest.identical_images:
        across = manifest.identical_across_splits
        print(
            f"Kept {manifest.identical_images:,} images that are identical to one with another name. "
            + (
                f"The given splits put {across:,} of them apart from their twin; one that is trained on "
                "is left out of the scores."
                if across
                else "Each is in the same split as its twin."
            ),
            file=sys.stderr,
        )
