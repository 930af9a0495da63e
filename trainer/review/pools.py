"""What a review chooses its cases from: a split of some shards, or new image files."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.images.depth import require_same_scale
from conceptry.shards.images.preparing import viewable_image
from conceptry.shards.loading.batch import Batch
from conceptry.shards.loading.loader import LoaderOptions, evaluation_batches
from conceptry.shards.reader import ShardSet, Split
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.inference import inputs
from conceptry.trainer.inference.inputs import Unreadable
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.runs.alignment import Alignment
from conceptry.trainer.runs.data import image_split, open_shards, require_same_inputs
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.splits import in_fold
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)
FEATURE_ROWS = 1024


class Cases(NamedTuple):
    """Some samples of a pool, in the order in which they were asked for."""

    network: Network  # takes `inputs`; with a backbone wherever there are pictures and one can be had
    names: list[str]
    inputs: Iterable[Tensor]  # in batches
    pictures: Iterable[Image.Image] | None
    annotations: Annotations


class StoredSamples:
    """A split of these shards, or with None of the run's own, under the run's fold."""

    def __init__(self, run: Path, data: str | None, split: str, device: torch.device) -> None:
        self._run, self._name, self._shards = run, split, _shards_of(RunFolder(run), data)
        self._shards.check()
        self._split, manifest = self._shards.split(split), self._shards.manifest
        self.network = (RunFolder(run).network() if manifest.features else load_whole_network(run)).to(device)
        require_same_inputs(self.network.config, manifest, self._shards.location)
        require_same_scale(self.network.config.pixel_scale, self._shards)
        try:
            self._align = Alignment.between(self._shards, self.network.config.task)
        except UserError as error:  # its remedy is an option of `evaluate`
            raise UserError(
                f"The classes or concepts of {self._shards.location} are not the model's. "
                "`conceptry evaluate RUN --data SHARDS` says how they differ. Or give the images' files."
            ) from error
        self.faults: list[Unreadable] = []

    def __len__(self) -> int:
        return len(self._split)

    def batches(self) -> Iterator[Tensor]:
        images = self.network.backbone is not None
        workers = Ranks(self.network.device).loader_workers(None, images=images)
        return self._inputs(self._split, inputs.BATCH_SIZE if images else FEATURE_ROWS, workers)

    def take(self, samples: Tensor, batch_size: int) -> Cases:
        """Cached features are rounded, so where it can, it reads the images as `predict` would."""
        network, chosen, pictures = self.network, self._split.select(samples.numpy()), None
        concepts, known, label = map(torch.from_numpy, (chosen.concepts, chosen.known, chosen.labels))
        stored = self._align(Batch(torch.empty(0), concepts, known, label, samples))
        try:
            images = image_split(self._shards, self._name).select(samples.numpy())
            pictures = map(images.image, range(len(images)))
            if network.backbone is None:
                network, chosen = load_whole_network(self._run).to(network.device), images
        except UserError as error:
            log.warning("The review has no %s. %s", "maps" if pictures else "pictures", error)
        annotations = Annotations(stored.concepts, stored.known, stored.label)
        return Cases(network, list(chosen.names), self._inputs(chosen, batch_size), pictures, annotations)

    def _inputs(self, split: Split, batch_size: int, workers: int = 0) -> Iterator[Tensor]:
        options = LoaderOptions(self.network.config.preprocessing, batch_size, workers=workers)
        with closing(evaluation_batches(split, options)) as batches:
            yield from (batch.inputs for batch in batches)


def _shards_of(run: RunFolder, data: str | None) -> ShardSet:
    if not run.record_file.exists():
        if data is None:
            raise UserError(f"{run.path} is no run's folder, so it names no shards. Give images, or --data.")
        return open_shards(data)
    config = run.config().data
    shards = open_shards(data or config.path)
    return (
        in_fold(shards, config.fold) if shards.manifest.fingerprint == run.record()["fingerprint"] else shards
    )


class NewImages:
    """Files, and the images in folders. `batches` leaves out those that it adds to `faults`."""

    def __init__(self, run: Path, paths: Sequence[Path], device: torch.device) -> None:
        self.network = load_whole_network(run).to(device)
        # An image that is named twice is one case.
        named = inputs.named(paths, self.network.config)
        self._given = list({Path(name).resolve(): (name, image) for name, image in named}.values())
        self._readable: list[str] = []
        self.faults: list[Unreadable] = []

    def __len__(self) -> int:
        return len(self._given)

    def batches(self) -> Iterator[Tensor]:
        for batch in inputs.batches(self._given):
            results, pixels = inputs.read(batch, self.network.config)
            self._readable += [result for result in results if isinstance(result, str)]
            self.faults += [result for result in results if isinstance(result, Unreadable)]
            if len(pixels):
                yield torch.from_numpy(pixels)
        if not self._readable:
            raise UserError(
                "\n  ".join(["No image can be read.", *(fault.error for fault in self.faults[:5])])
            )

    def take(self, samples: Tensor, batch_size: int) -> Cases:
        config, names = self.network.config, [self._readable[sample] for sample in samples.tolist()]
        batches = inputs.batches(inputs.named(names, config), batch_size)
        pixels = (torch.from_numpy(inputs.read(batch, config)[1]) for batch in batches)
        pictures = None if config.features else (viewable_image(name, config.pixel_range) for name in names)
        nothing = torch.zeros(len(names), len(config.task.concepts))
        annotations = Annotations(nothing, nothing.bool(), torch.full((len(names),), UNLABELLED))
        return Cases(self.network, names, pixels, pictures, annotations)
