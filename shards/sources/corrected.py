"""Existing shards with a person's corrections, and with the corrected images that they lack."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from conceptry.shards.format.attributes import Attribute, attributes, exclusive_groups
from conceptry.shards.format.manifest import Manifest
from conceptry.shards.format.source import UNLABELLED, Sample, Source
from conceptry.shards.format.tars import Payload
from conceptry.shards.images import pixels
from conceptry.shards.images.depth import float_range
from conceptry.shards.images.encoding import encode_image
from conceptry.shards.images.preparing import prepare_image
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.reader import ShardSet, Split
from conceptry.shards.sources.files.layout import list_images
from conceptry.shards.sources.migrations import UndigestedImages
from conceptry.shards.sources.stored import StoredImage, derived
from conceptry.shards.tables.corrections import (
    LABEL,
    Corrected,
    Correction,
    corrections_in,
    merged,
    other_folder,
    refuse,
)
from conceptry.shards.tables.options import TableOptions
from conceptry.shards.tables.sample_names import SampleNames, unguarded
from conceptry.shards.tables.table import Table
from conceptry.shards.writing.encoded import EncodedSource
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)
_OPTIONS = ("decimal", "sheet", "encoding", "seed")  # those that act on corrections
_CELLS_SHOWN = 20


def read_corrected(
    shards: ShardSet, tables: Sequence[Table], options: TableOptions, images: Path | None = None
) -> EncodedSource:
    """Only the named cells change. An image that the shards lack joins training, if it is under `images`."""
    _refuse_idle(options)
    manifest, stored = shards.manifest, shards.everything()
    corrections = corrections_in(tables, manifest.concepts, manifest.classes, options.decimal)
    problems = corrections.problems
    before = list(_stored_samples(shards, stored))
    samples, finder = list(before), _Finder(shards, stored, images, tables[0].path.parent)
    rows_of: dict[int, list[Correction]] = defaultdict(list)
    for cell, rows in corrections.by_cell().items():
        try:
            rows_of[finder.place(cell, samples)] += rows
        except UserError as error:
            problems.append(f"{rows[0].origin}: {str(error).removesuffix('.')}")
    concepts = attributes(manifest.concepts, exclusive_groups(manifest.concepts, [stored]))
    for at, rows in rows_of.items():
        if at in finder.searched and (problem := other_folder(rows)):
            problems.append(problem)
        else:
            samples[at] = _corrected(samples[at], merged(rows, problems), concepts, problems)
    if not rows_of:
        refuse(problems)
        raise UserError(f"{tables[0].path} sets no cell. Fill in its column 'value'.")
    _mention_changes(manifest, concepts, [(before[at], samples[at]) for at in rows_of if at < len(before)])
    new = samples[len(before) :]
    added = [sample for sample in new if sample.label is not None or not np.isnan(sample.concepts).all()]
    if blank := len(new) - len(added):
        log.warning("%d new image(s) are left out, since no value is known for them.", blank)
    _mention_added(manifest, added)
    samples[len(before) :] = added
    return derived(
        manifest, Source(manifest.source, manifest.concepts, manifest.classes, samples, {}, problems)
    )


def _refuse_idle(options: TableOptions) -> None:
    for name in (option.name for option in fields(options) if option.name not in _OPTIONS):
        if getattr(options, name) != getattr(TableOptions(), name):
            raise UserError(
                f"--{'no-' * (name == 'guess_groups')}{name.replace('_', '-')} does not act on a file of "
                "corrections. Leave it out, or use it in a second relabel, with a row for each image."
            )


def _stored_samples(shards: ShardSet, stored: Split) -> Iterator[Sample]:
    splits = (name for name in shards.splits for _ in range(len(shards.split(name))))
    values = np.where(stored.known, stored.concepts, np.float32("nan"))
    for at, (name, label, split) in enumerate(zip(stored.names, stored.labels.tolist(), splits, strict=True)):
        image = StoredImage(stored, at)
        columns = {key: cells[at] for key, cells in stored.columns.items()}
        yield Sample(name, image, None if label == UNLABELLED else label, values[at], split, "", columns)


class _Finder:
    """Knows a corrected image by its pixels where its file is at hand, and otherwise by its whole name or id.

    So a new `1.png` does not correct a stored `1.png`, and a copy of a test image does not join training.
    """

    def __init__(self, shards: ShardSet, stored: Split, images: Path | None, beside: Path) -> None:
        self._shards, self._images, self._beside = shards, images, beside
        self._names = SampleNames(stored.names)
        self._digests: list[int] = stored.records["digest"].tolist()  # 0 where none is stored
        self._taken = set(stored.names)
        self._undigested = UndigestedImages(stored)
        features = shards.manifest.features
        self._knows_pixels = self._undigested.comparable and not (features and features.own)
        self.searched: set[int] = set()  # the samples whose files were not where the corrections say

    def place(self, cell: str, samples: list[Sample]) -> int:
        """Its position among `samples`, to which a new image is added."""
        matches = self._names.matches(cell)
        if self._knows_pixels and (file := (written := self._file(cell)) or self._search(cell)):
            payload = self._encoded(file)
            copies = [at for at, digest in enumerate(self._digests) if digest == payload.digest]
            copies += self._undigested.copies_of(payload)
            matches = [at for at in matches if at in copies] or copies
            if not matches:
                samples.append(self._new_sample(cell, file, payload))
                self._digests.append(payload.digest)
                matches = [len(samples) - 1]
            if not written:
                self.searched.update(matches)
        elif len(matches) == 1 and self._names.only_by_ending(cell):
            raise self._unconfirmed(cell, samples[matches[0]].name)
        if len(matches) > 1:
            first, second = (samples[at].name for at in matches[:2])
            raise UserError(f"'{cell}' fits both '{first}' and '{second}'; write the one that you mean")
        if not matches:
            where = f"is not under {self._images}" if self._images else "needs --images if it is new"
            raise UserError(f"'{cell}' names no sample, as '{samples[0].name}' does, and {where}")
        return matches[0]

    def _unconfirmed(self, cell: str, name: str) -> UserError:
        remedy = "pass --images and a folder that holds it" if self._knows_pixels else "remove its rows"
        return UserError(
            f"'{cell}' ends as the sample '{name}' does, but no pixels show that it is the same image; "
            f"write '{name}' if it is, and otherwise {remedy}"
        )

    def _file(self, cell: str) -> Path | None:
        path, exact = unguarded(cell).replace("\\", "/"), self._names.exactly(cell)
        if self._images and os.path.isfile(self._images / path):  # noqa: PTH113 (Path's may raise)
            return self._images / path
        if exact:
            return None
        for folder in Path(), self._beside:  # `review` names a new image as it was typed
            if os.path.isfile(folder / path):  # noqa: PTH113
                return folder / path
        return None

    def _search(self, cell: str) -> Path | None:
        """Under `images`, by the end of its path."""
        if self._names.exactly(cell):
            return None
        files, names = self._listing
        if len(found := names.matches(cell)) > 1:
            raise UserError(f"'{cell}' fits both {files[found[0]]} and {files[found[1]]}; add its folder")
        return files[found[0]] if found else None

    @cached_property
    def _listing(self) -> tuple[list[Path], SampleNames]:
        files = list_images(self._images).images if self._images else []
        return files, SampleNames(file.relative_to(self._images or "").as_posix() for file in files)

    def _encoded(self, file: Path) -> Payload:
        manifest = self._shards.manifest
        with pixels.naming(file):
            return encode_image(file, manifest.max_side, manifest.pixel_range)[0]

    @cached_property
    def _float_range(self) -> pixels.Range | None:
        return float_range(self._shards)

    def _new_sample(self, cell: str, file: Path, payload: Payload) -> Sample:
        manifest = self._shards.manifest
        if manifest.features:
            raise UserError(
                f"{file} is a new image, and these shards hold features; relabel the images' shards, "
                f"{manifest.features.source_path}, and embed them again"
            )
        if not self._images:
            raise UserError(f"{file} is a new image; pass --images and its folder to train on it")
        written = PureWindowsPath(unguarded(cell))
        is_local = not written.anchor and ".." not in written.parts and written.name == file.name
        name = PurePosixPath(*written.parts).as_posix() if is_local else file.name
        if name in self._taken:
            raise UserError(
                f"{file} is another picture than the sample '{name}'; rename it, here and on disk"
            )
        if payload.extension == "npy" and not manifest.float_pixels:
            raise UserError(f"{file} holds floats, and the shards' images do not; save it with 8 bits")
        # It must be on the scale of the others, as an image that is predicted must.
        prepare_image(
            file, Preprocessing(image_size=8), manifest.pixel_range, manifest.float_pixels, self._float_range
        )
        self._taken.add(name)
        image: Any = partial(self._encoded, file)
        unknown = np.full(len(manifest.concepts), np.nan, np.float32)
        columns = dict.fromkeys(manifest.columns, "")
        if "group" in columns:
            columns["group"] = name
        if "fold" in columns and "train" in self._shards.splits:
            columns["fold"] = self._shards.split("train").columns["fold"][0]
        return Sample(name, image, None, unknown, "train", "", columns)


def _corrected(
    sample: Sample, corrected: Corrected, concepts: Sequence[Attribute], problems: list[str]
) -> Sample:
    """A categorical concept keeps exactly one value, or is unknown."""
    values = sample.concepts.copy()
    values[list(corrected.values)] = list(corrected.values.values())
    for concept in (concept for concept in concepts if concept.values):
        others = [column for column in concept.columns if column not in corrected.values]
        if any(corrected.values.get(column) == 1 for column in concept.columns):
            values[others] = 0
        shares = values[concept.columns]
        if not (np.isnan(shares).all() or abs(shares.sum() - 1) < 1e-4):
            problems.append(
                f"{corrected.origin}: '{concept.name}' has exactly one value; give the concept "
                f"'{concept.name}' and that word"
            )
            values[concept.columns] = sample.concepts[concept.columns]
    label = sample.label if corrected.label is None else corrected.label
    return replace(sample, concepts=values, label=None if label == UNLABELLED else label)


def _cells(manifest: Manifest, concepts: Sequence[Attribute], sample: Sample) -> dict[str, str]:
    cells = {LABEL: "unknown" if sample.label is None else manifest.classes[sample.label]}
    for concept in concepts:
        values = sample.concepts[concept.columns]
        if np.isnan(values).all():
            cells[concept.name] = "unknown"
        elif concept.values and values.max() == 1:
            cells[concept.name] = concept.values[values.argmax()]
        else:
            cells[concept.name] = "/".join(str(value).removesuffix(".0") for value in values)
    return cells


def _mention_changes(
    manifest: Manifest, concepts: Sequence[Attribute], pairs: Sequence[tuple[Sample, Sample]]
) -> None:
    changes = []
    for before, after in pairs:
        was, now = (_cells(manifest, concepts, sample) for sample in (before, after))
        changes += [(after, name, was[name], now[name]) for name in was if was[name] != now[name]]
    splits = Counter(sample.split for sample, *_ in changes)
    where = f" ({', '.join(f'{count:,} in {split}' for split, count in splits.items())})" * bool(splits)
    lines = [f"Cells that change, in {len(pairs):,} stored sample(s): {len(changes):,}{where}."]
    lines += [f"  {name}: {count:,}" for name, count in Counter(name for _, name, *_ in changes).items()]
    lines += [f"They are{', among others' * (len(changes) > _CELLS_SHOWN)}:"] * bool(changes)
    lines += [
        f"  {sample.name}: {name} from {was} to {now}" for sample, name, was, now in changes[:_CELLS_SHOWN]
    ]
    log.info("%s", "\n".join(lines))


def _mention_added(manifest: Manifest, added: Sequence[Sample]) -> None:
    if not added:
        return
    log.info("%d new image(s) join the training split. What was not set for them is unknown.", len(added))
    if "group" in manifest.columns:
        log.warning(
            "Each new image is a group of its own. If one shows a person of the val or test split, that "
            "flatters the scores; a second relabel, with the columns image and group, lists such rows."
        )
