"""Turns a `Source` into a folder of shards."""

import hashlib
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from conceptry.shards.format.index import name_bytes
from conceptry.shards.format.manifest import (
    FORMAT_VERSION,
    SPLITS,
    FeatureInfo,
    Manifest,
    fingerprint_of,
)
from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.images.depth import DepthCheck
from conceptry.shards.images.pixels import Range
from conceptry.shards.writing.encoded import (
    EncodedSample,
    EncodedSource,
    encode_samples,
    is_unchanged,
    sample_members,
)
from conceptry.shards.writing.folder import JOURNAL_NAME, RECIPE_NAME, OutputFolder, output_folder
from conceptry.shards.writing.identical import Picture, common_digests, united_splits
from conceptry.shards.writing.journal import Journal, key_of
from conceptry.shards.writing.screening import describe, screen
from conceptry.shards.writing.split_writer import SplitWriter
from conceptry.utils.console import progress_bar
from conceptry.utils.errors import UserError
from conceptry.utils.launch import allocated_cpus

_MOST_WORKERS = 16  # by default; one process writes the tars, and more would wait for it
_PROBLEMS_SHOWN = 100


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
    """Checks every sample and writes them as shards. If it was stopped, the same call goes on from there.

    Args:
        source: The samples, with their concepts and classes.
        out: A folder that is new, is empty, or holds the same data already.
        seed: Seeds the order of the samples in the shards.
        max_side: Shrink images whose longer side has more pixels than this.
        skip_bad: Leave out bad samples and count them. Otherwise they raise a `UserError`.
        pixel_range: The values of black and white in images of more than 8 bits, such as `(0, 4095)`.
        workers: How many processes read the images. By default that follows the number of CPUs.
        progress: Show a progress bar.

    Returns:
        The content of the shards' `manifest.json`.
    """
    if max_side is not None and max_side < 1:
        raise UserError(f"The longest side must be at least 1 pixel, not {max_side}.")
    if pixel_range and not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
        raise UserError(f"The pixel range must rise from black to white, as 0:4095 does, not {pixel_range}.")
    samples, faults = screen(source)
    features = source.features if isinstance(source, EncodedSource) else None
    columns = tuple(dict.fromkeys(name for sample in samples for name in sample.columns or ()))
    depth = DepthCheck()
    problems = [*source.problems, *faults]
    if problems and not skip_bad and isinstance(source, EncodedSource) and source.inherited:
        raise _refusal(source, problems, skip_bad)  # stored images have no problems to add
    # Shuffled by name, so that the order in which a source lists its samples does not matter.
    samples.sort(key=lambda sample: hashlib.sha256(name_bytes(f"{seed}/{sample.name}")).digest())
    workers = min(allocated_cpus(), _MOST_WORKERS) if workers is None else workers
    workers = workers if workers > 1 else 0

    with output_folder(Path(out)) as folder, ExitStack() as stack:
        earlier = _claim(folder, source, seed)
        stack.enter_context(_discarded_if_refused(folder))
        journal = stack.enter_context(
            closing(Journal(folder.partial / JOURNAL_NAME, _recipe(max_side, pixel_range)))
        )

        def split_writers() -> dict[str, SplitWriter]:
            return {
                name: stack.enter_context(closing(SplitWriter(folder.partial, name, columns, features)))
                for name in SPLITS
            }

        splits = split_writers()
        kept = _resumed(samples, splits, journal, max_side, pixel_range)
        if kept and progress:
            print(f"Going on after {len(kept):,} of {len(samples):,} samples.", file=sys.stderr)
        stored: list[Sample] = []
        pictures: list[Picture] = []
        rest = stack.enter_context(
            closing(encode_samples(samples[len(kept) :], max_side, pixel_range, workers))
        )
        with progress_bar("Sharding", len(samples), done=len(kept), shown=progress) as advance:
            for at, (sample, result) in enumerate(zip(samples, chain(kept, rest), strict=True)):
                if isinstance(result, str):
                    problems.append(result)
                elif skip_bad or not problems:  # otherwise only the remaining problems are of interest
                    if at >= len(kept):
                        journal.add(sample.split, result, splits[sample.split].add(sample, result))
                    stored.append(sample)
                    pictures.append(result.picture)
                    depth.add(describe(sample), result.payload)
                advance(int(at >= len(kept)))
        if (problems and not skip_bad) or not stored:
            raise _refusal(source, problems, skip_bad)
        depth.check()
        digests = [picture.digest for picture in pictures]
        if not isinstance(source, EncodedSource):
            digests = common_digests(stored, pictures, pixel_range, workers)
        united = united_splits(stored, digests, source.drawn_splits)
        if united != [sample.split for sample in stored] or digests != [
            picture.digest for picture in pictures
        ]:
            # Only now is it known which images are identical. They are copied over, not decoded again.
            taken_back = {name: split.take_back() for name, split in splits.items()}
            splits = split_writers()
            for sample, split, digest in zip(stored, united, digests, strict=True):
                splits[split].add(
                    replace(sample, split=split), next(taken_back[sample.split]).known_as(digest)
                )
        written = {name: split for name, split in splits.items() if split.samples}
        settings = {"seed": seed, "max_side": max_side, "pixel_range": pixel_range, "columns": columns}
        manifest = _manifest(source, written, skipped=len(problems), **settings)
        if earlier and earlier.fingerprint != manifest.fingerprint:
            raise _other_data(folder)
        folder.publish(manifest)
    if progress:
        _mention(manifest, problems)
    return manifest


def _claim(folder: OutputFolder, source: Source, seed: int) -> Manifest | None:
    """Refuses, before any work, a folder that plainly holds something else. Gives its manifest, if any."""
    earlier = folder.finished()
    if earlier and (_outline(earlier), earlier.seed) != (_outline(source), seed):
        raise _other_data(folder)
    if (folder.partial / RECIPE_NAME).exists():
        raise _other_data(folder)
    folder.partial.mkdir(exist_ok=True)
    return earlier


@contextmanager
def _discarded_if_refused(folder: OutputFolder) -> Iterator[None]:
    """Bad data or a full disk leave nothing behind. After any other stop, the same command goes on."""
    try:
        yield
    except (UserError, OSError):
        folder.discard_partial()
        raise


def _recipe(max_side: int | None, pixel_range: Range | None) -> dict[str, Any]:
    return {
        "versions": [FORMAT_VERSION, PIL.__version__, np.__version__],
        "max_side": max_side,
        "pixel_range": pixel_range and list(map(float, pixel_range)),
    }


def _resumed(
    samples: Sequence[Sample],
    splits: dict[str, SplitWriter],
    journal: Journal,
    max_side: int | None,
    pixel_range: Range | None,
) -> list[EncodedSample | str]:
    """The results for the first samples, as far as a stopped job wrote them and they are still the same."""
    results: list[EncodedSample | str] = []
    lines = journal.earlier()
    noted = next(lines, None)
    for sample in samples:
        if noted is None:
            break
        labels = sample_members(sample)
        if key_of(sample.split, labels) != noted.key:
            (result,) = encode_samples([sample], max_side, pixel_range, workers=0)
            if not isinstance(result, str):
                break
            results.append(result)  # a bad sample has no line
        elif is_unchanged(sample.image, noted.image, pixel_range) and splits[sample.split].keep(
            sample, noted.image._replace(labels=labels), noted.record
        ):
            journal.keep()
            results.append(noted.image)
            noted = next(lines, None)
        else:
            break
    journal.drop_the_rest()
    return results


def _outline(data: Source | Manifest) -> tuple[object, ...]:
    concepts = [concept.identity for concept in data.concepts]
    return not getattr(data, "features", None), list(data.classes), concepts


def _manifest(source: Source, splits: dict[str, SplitWriter], **settings: Any) -> Manifest:
    infos = {name: split.finish() for name, split in splits.items()}
    content: dict[str, Any] = {
        "concepts": [concept.model_dump(include={"name", "group", "kind"}) for concept in source.concepts],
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
        concepts=_with_levels(source.concepts, splits),
        classes=tuple(source.classes),
        ordinal=source.ordinal,
        splits=infos,
        identical_images=sum(info.count for info in infos.values()) - len(seen),
        identical_across_splits=across,
        fingerprint=fingerprint_of(content),
        **settings,
    )


def _with_levels(concepts: Sequence[Concept], splits: dict[str, SplitWriter]) -> tuple[Concept, ...]:
    if all(concept.kind != "graded" for concept in concepts):
        return tuple(concepts)
    values = np.array([sample.concepts for split in splits.values() for sample in split.samples], np.float32)
    return tuple(concept.covering(column) for concept, column in zip(concepts, values.T, strict=True))


def _measured(features: FeatureInfo, splits: dict[str, SplitWriter]) -> FeatureInfo:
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
