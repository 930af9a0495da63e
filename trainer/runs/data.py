"""Opens a run's shards, and takes from them what a model is built and fitted to."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch

from conceptry.shards.format.attributes import attributes, exclusive_groups
from conceptry.shards.format.manifest import FORMAT_VERSION, MANIFEST_NAME, FeatureInfo, Manifest
from conceptry.shards.format.source import UNLABELLED, Concept
from conceptry.shards.images.depth import float_range
from conceptry.shards.loading.batch import Batch
from conceptry.shards.reader import ShardSet, Split
from conceptry.trainer.backbones.backbone import TimmRecord
from conceptry.trainer.config.schema import BUILT_IN_DIGITS, Config
from conceptry.trainer.metrics.statistics import seeded_rows
from conceptry.trainer.network.network import NetworkConfig
from conceptry.trainer.parts.annotations import Annotations, stratified_rows
from conceptry.trainer.parts.book import recurring_share
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.alignment import Alignment, respelled
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.errors import UserError, suggestion
from conceptry.utils.files import cache_folder

MOST_CELLS, LEAST_ANNOTATED = 10_000_000, 10_000  # of the training annotations that are fitted to


def open_shards(location: str) -> ShardSet:
    return ShardSet(_built_in_digits() if location == BUILT_IN_DIGITS else location)


def absolute_location(location: str) -> str:
    if location == BUILT_IN_DIGITS or "://" in location:
        return location
    return str(Path(location).expanduser().absolute())


def _built_in_digits() -> Path:
    folder = cache_folder() / f"digits-{FORMAT_VERSION}"
    if not (folder / MANIFEST_NAME).exists():
        from conceptry.shards.sources.benchmarks.digits import read_digits
        from conceptry.shards.writing.writer import write_shards

        folder.parent.mkdir(parents=True, exist_ok=True)
        # Every rank may get here at once, and the file system may have no locks. The first rename wins.
        with tempfile.TemporaryDirectory(prefix=".digits-", dir=folder.parent) as scratch:
            write_shards(read_digits(), Path(scratch, "shards"), workers=1, progress=False)
            try:
                Path(scratch, "shards").rename(folder)
            except OSError as error:
                if not (folder / MANIFEST_NAME).exists():
                    raise UserError(f"{folder} holds unfinished shards. Delete it.") from error
    return folder


def make_network_config(config: Config, shards: ShardSet) -> NetworkConfig:
    """Takes the model's sizes from the shards."""
    manifest, split = shards.manifest, shards.split("train")
    every_split = map(shards.split, shards.splits)
    exclusive = exclusive_groups(manifest.concepts, every_split) if config.data.exclusive_groups else ()
    columns = _chosen_columns(manifest.concepts, exclusive, config.data.concepts, config.run.seed)
    divided = {
        manifest.concepts[column].group for column in set(range(len(manifest.concepts))) - set(columns)
    }
    moments = [_moments(split.concepts[:, column][split.known[:, column]]) for column in columns]
    task = Task(
        concepts=tuple(manifest.concepts[column] for column in columns),
        classes=manifest.classes,
        concept_mean=tuple(mean for mean, _ in moments),
        concept_std=tuple(std for _, std in moments),
        class_counts=tuple(
            np.bincount(split.labels[split.labels != UNLABELLED], minlength=len(manifest.classes)).tolist()
        ),
        known_share=float(split.known.mean(0)[columns].mean()),
        recurring_share=_recurring_share(split, columns),
        categorical=tuple(name for name in exclusive if name not in divided),
        labelled_by=manifest.labelled_by(manifest.concepts[column] for column in columns),
        scoring_recipe=manifest.annotator and manifest.annotator.recipe,
        ordered=manifest.ordinal,
    )
    threshold = None
    if task.positive is not None:
        name = _class_named(config.train.positive_class or task.classes[task.positive], task.classes)
        task = task.model_copy(update={"positive_class": name})
        rule = config.train.threshold
        threshold = 0.5 if isinstance(rule, str) else rule  # until validation has chosen one
    features, timm = manifest.features, None
    if features is None:
        timm = RunFolder(config.run.dir).timm_record(config.backbone.name)
        timm = timm or TimmRecord.of(config.backbone.name, config.data.image_size)
    return NetworkConfig(
        model=config.model,
        task=task,
        preprocessing=features.preprocessing
        if features
        else config.data.preprocessing_for(cast(TimmRecord, timm)),
        backbone=None if features else config.backbone,
        features=features,
        precision=config.train.precision,
        timm=timm,
        pixel_range=manifest.pixel_range,
        float_pixels=manifest.float_pixels,
        float_range=float_range(shards),
        source=manifest.source,
        threshold=threshold,
    )


def _class_named(name: str, classes: Sequence[str]) -> str:
    if (found := respelled([name], classes).get(name)) is None:
        raise UserError(f"train.positive_class={name} is no class. Give '{classes[0]}' or '{classes[1]}'.")
    return found


def training_annotations(shards: ShardSet, task: Task, least: int = LEAST_ANNOTATED) -> Annotations:
    """In a random order that is the same for every run; of a very large split, a draw with every class."""
    split = shards.split("train")
    annotated = torch.from_numpy(split.known.any(1))
    order = seeded_rows(len(split), len(split))
    rows = order[annotated[order]]
    rows = rows[stratified_rows(torch.from_numpy(split.labels)[rows], annotation_limit(task, least))]
    concepts, known, label = (
        torch.from_numpy(array[rows.numpy()]) for array in (split.concepts, split.known, split.labels)
    )
    batch = Alignment.between(shards, task)(Batch(torch.empty(0), concepts, known, label, rows))
    group = None if (numbers := split.group_numbers()) is None else torch.from_numpy(numbers)[rows]
    return Annotations(batch.concepts, batch.known, batch.label, group)


def annotation_limit(task: Task, least: int = LEAST_ANNOTATED) -> int:
    return max(least, MOST_CELLS // len(task.concepts))


def _recurring_share(split: Split, columns: Sequence[int]) -> float:
    """Measurements stay out of a book. Shards are shuffled, so their first rows stand for all."""
    discrete = [column for column in columns if split.manifest.concepts[column].kind != "continuous"]
    cells = slice(max(LEAST_ANNOTATED, MOST_CELLS // len(columns))), discrete
    return recurring_share(torch.from_numpy(split.concepts[cells]), torch.from_numpy(split.known[cells]))


def _moments(values: np.ndarray) -> tuple[float, float]:
    mean = float(values.mean(dtype=np.float64)) if len(values) else 0.0
    return mean, float(values.std(ddof=1, dtype=np.float64)) if len(values) > 1 else 0.0


def _chosen_columns(
    concepts: Sequence[Concept], categorical: Sequence[str], choice: int | Sequence[str] | None, seed: int
) -> list[int]:
    if not concepts or choice == ():
        remedy = "Check data.concepts." if concepts else "Add some with `conceptry annotate` or `relabel`."
        raise UserError(f"There are no concepts to train on. {remedy}")
    if choice is None:
        return list(range(len(concepts)))
    if isinstance(choice, int):
        if choice > len(units := attributes(concepts, categorical)):
            raise UserError(f"data.concepts={choice}, but the data has only {len(units)} concepts.")
        # The legacy generator's stream never changes. A smaller subset lies inside each larger one.
        drawn = np.random.RandomState(seed % 2**32).permutation(len(units))[:choice]
        return sorted(column for at in drawn for column in units[at].columns)
    known = dict.fromkeys(name for concept in concepts for name in (concept.name, concept.group))
    for name in choice:
        if name not in known:
            raise UserError(
                f"data.concepts: the data has no concept or group '{name}'. {suggestion(name, known)}"
            )
    return [column for column, concept in enumerate(concepts) if {concept.name, concept.group} & set(choice)]


def require_same_inputs(network_config: NetworkConfig, manifest: Manifest, location: str) -> None:
    """A model trained on cached features can only read features made in the same way."""
    trained, given = network_config.features, manifest.features
    if trained is None and given is not None:
        raise UserError(
            f"{location} holds cached features, but the model takes images. Give the image shards."
        )
    if trained is None:
        return
    if given is None or _recipe(given) != _recipe(trained):
        command = "shard table --features" if trained.own else "embed"
        raise UserError(
            f"The model takes features of {trained.origin}, which {location} does not hold. "
            f"Make them with `conceptry {command}` and the same options."
        )
    if given.preprocessing != trained.preprocessing and _may_hold_large_jpegs(given):
        raise UserError(
            f"The model's features and those in {location} differ in how JPEGs were decoded. Make them with "
            f"`conceptry embed` {'and' if trained.preprocessing.reduced_jpeg else 'but no'} --reduced-jpeg."
        )


def require_same_scoring(task: Task, shards: ShardSet) -> None:
    """For other shards than the model's. A phrase's score is relative to the images annotated with it."""
    annotator = shards.manifest.annotator
    if task.labelled_by and annotator and annotator.recipe != task.scoring_recipe:
        raise UserError(
            f"{shards.location} was annotated apart from the model's data, so its scores have another scale. "
            "Shard those images as the test split of the training data, annotate that, and train on it. "
            "`conceptry predict --out` needs no annotation."
        )


def _may_hold_large_jpegs(features: FeatureInfo) -> bool:
    """Only those are decoded at a reduced size."""
    try:
        records = ShardSet(features.source_path).everything().records
    except UserError:
        return True
    large = np.minimum(records["height"], records["width"]) >= 2 * features.preprocessing.image_size
    return bool((large & records["plain_jpeg"]).any())


def _recipe(features: FeatureInfo) -> tuple[object, ...]:
    """The weights count by their digest, since their file may have moved."""
    return (
        features.extractor["name"],
        features.extractor.get("sha256"),
        features.preprocessing.model_dump(exclude={"reduced_jpeg"}),
        features.width,
    )


def image_shards(shards: ShardSet) -> ShardSet:
    """For cached features, the images that they were made from."""
    features = shards.manifest.features
    if features is None:
        return shards
    if features.own:
        raise UserError("These are the user's own embeddings, which come without images.")
    try:
        source = ShardSet(features.source_path)
        source.check()
    except UserError:
        raise UserError(
            f"The images behind these features are no longer at {features.source_path}."
        ) from None
    if source.manifest.fingerprint != features.source_fingerprint:
        raise UserError(f"The images at {features.source_path} have changed since the features were made.")
    return source


def image_split(shards: ShardSet, name: str) -> Split:
    """The images of a split, under the same ids."""
    if shards.manifest.features is None:
        return shards.split(name)
    images = image_shards(
        shards
    ).everything()  # a fold, or other labels, may have moved samples between splits
    place = {sample: at for at, sample in enumerate(images.names)}
    return images.select(np.array([place[sample] for sample in shards.split(name).names]))
