"""Writes shards whose concepts are phrases. Each image is embedded once, whatever their number."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from conceptry.shards.format.manifest import MANIFEST_NAME, Agreement, Annotator, Manifest, fingerprint_of
from conceptry.shards.format.source import UNLABELLED, Concept, Sample, Source
from conceptry.shards.loading.loader import LoaderOptions, evaluation_batches
from conceptry.shards.reader import ShardSet, Split
from conceptry.shards.sources.stored import StoredImage, derived
from conceptry.shards.tables.table import name_key
from conceptry.shards.writing.folder import EMBEDDINGS, output_folder
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.annotation.calibration import LEAST_OF_EACH, calibrate, own_labels
from conceptry.trainer.annotation.phrases import (
    CHUNK_ROWS,
    OPENAI_LEAST_SCORE,
    UNRELATED,
    Cutoffs,
    Embedded,
    Phrase,
    class_text,
    read_phrases,
    reasons_to_drop,
)
from conceptry.trainer.backbones.backbone import BackboneConfig, Precision, precision_on
from conceptry.trainer.backbones.clip import OPEN_CLIP, Clip, clip_name
from conceptry.trainer.distributed.ranks import Ranks, join_ranks
from conceptry.trainer.inference.embed import embed_with
from conceptry.trainer.runs.data import image_shards, open_shards
from conceptry.trainer.runs.extractor import frozen_backbone, weights_digest
from conceptry.utils.console import progress_bar
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)
STEPS_IN_A_DEVIATION = 64  # scores are rounded to these, which makes them short to write
PRESENT_FROM = 1.0  # deviations above the mean, for a binary concept that is not calibrated
POOR_AUROC = 0.7


@dataclass(frozen=True)
class Options:
    """The options of `conceptry annotate`."""

    model: str  # a CLIP or SigLIP, by any name that `clip_name` takes
    labels: Path | None = None  # the user's table, by which phrases are calibrated
    binary: bool = False  # store 0 or 1, in place of scores
    features: bool = False  # store the model's embeddings, in place of what the shards hold
    cutoffs: Cutoffs = Cutoffs()  # noqa: RUF009  (immutable)
    batch_size: int = 64
    precision: Precision = "auto"
    progress: bool = True
    encoding: str | None = None  # of the phrases and the labels


def annotate(data: str, phrase_file: Path, out: Path, options: Options) -> Manifest | None:
    """Under a launcher the ranks share the images, and all but rank 0 get None."""
    phrases, shards = read_phrases(phrase_file, options.encoding), open_shards(data)
    name = clip_name(options.model)
    if Path(shards.location) == (out / EMBEDDINGS).resolve():
        raise UserError(f"{data} is removed once {out} is finished. Give --out another folder.")
    shards.check()
    labels = own_labels(shards, phrases, options.labels, options.encoding)
    recipe = _recipe(shards, phrases, labels, name, options)
    with join_ranks() as ranks:
        if finished := ranks.broadcast(_finished(out, recipe) if ranks.is_main else None):
            return finished if ranks.is_main else None
        clip, classes = Clip(name), shards.manifest.classes
        tokens = torch.cat(
            [
                clip.tokens([phrase.text for phrase in phrases]),
                clip.tokenizer([*map(class_text, classes), *UNRELATED]),
            ]
        )
        embeddings = _embeddings(clip, shards, out / EMBEDDINGS, options, ranks)
        if not ranks.is_main:
            return None
    with progress_bar("Reading phrases", len(tokens), shown=options.progress) as advance:
        bf16 = precision_on(ranks.device, options.precision) == "bf16"
        texts = clip.embed_texts(tokens, ranks.device, advance, bf16)
    stored = shards.everything()
    vectors = _in_order_of(stored, embeddings.everything())
    images = _read_vectors(vectors)
    splits = [split for split in shards.splits for _ in range(len(shards.split(split)))]
    fitted = torch.tensor([split == "train" or "train" not in shards.splits for split in splits])
    parts = texts.split([len(phrases), len(classes), len(UNRELATED)])
    tested = torch.tensor([split == "test" for split in splits])  # their labels must not choose the phrases
    seen_labels = torch.from_numpy(stored.labels).masked_fill(tested, UNLABELLED)
    embedded = Embedded(images[fitted], seen_labels[fitted], *parts)
    trusted = {place for place, given in labels.items() if (given >= 0.5).any()}
    cutoffs = options.cutoffs
    if cutoffs.least_score is None and name.endswith(".openai"):
        cutoffs = replace(cutoffs, least_score=OPENAI_LEAST_SCORE)
    dropped = reasons_to_drop(phrases, classes, embedded, cutoffs, trusted)
    if not (kept := [place for place in range(len(phrases)) if place not in dropped]):
        reasons = [f"'{phrases[place].text}' {reason}" for place, reason in dropped.items()][:20]
        remedy = "Write others, or change --similarity or --least-score. The images need no second pass."
        raise UserError("\n  ".join(["No phrase is left.", *reasons]) + f"\n{remedy}")
    kept_labels = {column: labels[place] for column, place in enumerate(kept) if place in labels}
    scores = _standardised(images @ embedded.phrases[kept].T, fitted)
    names = [phrases[place].name for place in kept]
    concepts, agreement = _as_concepts(names, scores, kept_labels, options.binary)
    annotator = Annotator(
        model=name,
        phrases=dict(phrases[place] for place in kept),
        dropped={phrases[place].text: reason for place, reason in dropped.items()},
        agreement=agreement,
        recipe=recipe,
    )
    _mention_replaced(shards.manifest, concepts)
    samples = _samples(stored, vectors if options.features else stored, splits, scores)
    base = shards.manifest
    if options.features:
        base = base.model_copy(update={"features": embeddings.manifest.features})
    source = derived(base, Source(base.source, concepts, classes, samples), annotator=annotator)
    manifest = write_shards(source, out, seed=base.seed, progress=options.progress)
    _remove_embeddings(out / EMBEDDINGS)
    return manifest


def _recipe(
    shards: ShardSet, phrases: Sequence[Phrase], labels: dict[int, Tensor], model: str, options: Options
) -> str:
    digests = {
        place: hashlib.sha256(given.nan_to_num(-1).numpy().tobytes()).hexdigest()
        for place, given in labels.items()
    }
    asked = {"model": model, "binary": options.binary, "features": options.features} | asdict(options.cutoffs)
    return fingerprint_of(
        {"shards": shards.manifest.fingerprint, "phrases": phrases, "labels": digests} | asked
    )


def _finished(out: Path, recipe: str) -> Manifest | None:
    with output_folder(out) as folder:
        if (manifest := folder.finished()) is None:
            return None
    if manifest.annotator is None or manifest.annotator.recipe != recipe:
        raise UserError(
            f"{out} already holds shards of other data, phrases or options. Give --out a new folder, or "
            "delete that one."
        )
    ShardSet(out).check()
    _remove_embeddings(out / EMBEDDINGS)
    return manifest


def _remove_embeddings(folder: Path) -> None:
    """Only the files that were written there. A link to the user's own features is left alone."""
    if folder.is_symlink():
        return
    with suppress(UserError, OSError):
        for file in ShardSet(folder).manifest.files():
            (folder / file.name).unlink(missing_ok=True)
        (folder / MANIFEST_NAME).unlink()
    with suppress(OSError):
        folder.rmdir()


def _embeddings(clip: Clip, shards: ShardSet, scratch: Path, options: Options, ranks: Ranks) -> ShardSet:
    """`shards` themselves, if they hold this model's."""
    preprocessing, features = clip.preprocessing, shards.manifest.features
    config = BackboneConfig(name=OPEN_CLIP + clip.name)
    backbone = frozen_backbone(config, preprocessing.image_size, clip=clip)
    if features and features.extractor.get("sha256") == weights_digest(backbone):
        return shards
    workers = ranks.loader_workers(None, images=True)
    settings = preprocessing, options.batch_size, options.precision
    embed_with(backbone, image_shards(shards), scratch, *settings, ranks, workers, progress=options.progress)
    return ShardSet(scratch) if ranks.is_main else shards


def _in_order_of(stored: Split, others: Split) -> Split:
    place = {name: row for row, name in enumerate(others.names)}
    return others.select(torch.tensor([place[name] for name in stored.names]).numpy())


def _read_vectors(split: Split) -> Tensor:
    assert split.manifest.features is not None
    options = LoaderOptions(split.manifest.features.preprocessing, CHUNK_ROWS)
    with closing(evaluation_batches(split, options)) as batches:
        return torch.cat([functional.normalize(batch.inputs) for batch in batches])


def _standardised(cosines: Tensor, fitted: Tensor) -> Tensor:
    """In place. A cosine means little alone: each phrase has its own level and spread."""
    for columns in cosines.split(256, dim=1):
        deviation, mean = torch.std_mean(columns[fitted], 0, correction=0)
        columns.sub_(mean).div_(deviation.clamp(min=1e-6))
    return cosines


def _as_concepts(
    names: Sequence[str], scores: Tensor, labels: dict[int, Tensor], binary: bool
) -> tuple[list[Concept], dict[str, Agreement]]:
    """Turns `scores` into the values to store, in place."""
    agreement, calibrated = {}, {}
    for column, given in labels.items():
        probabilities, agreement[names[column]] = calibrate(scores[:, column], given)
        if probabilities is not None:
            calibrated[column] = (probabilities > 0.5) if binary else probabilities
    if binary:
        scores.gt_(PRESENT_FROM)
    else:
        scores.mul_(STEPS_IN_A_DEVIATION).round_().div_(STEPS_IN_A_DEVIATION)
    for column, values in calibrated.items():
        scores[:, column] = values
    if few := [name for name, scored in agreement.items() if scored.accuracy is None]:
        log.warning(
            "Calibration needs %d present and %d absent labels outside the test split. These lack them: %s.",
            LEAST_OF_EACH,
            LEAST_OF_EACH,
            ", ".join(few),
        )
    if poor := [
        name for name, scored in agreement.items() if scored.auroc is not None and scored.auroc < POOR_AUROC
    ]:
        log.warning("These agree poorly with your labels, so reword or remove them: %s.", ", ".join(poor))
    concepts = [
        Concept(name=name, group=name, kind="binary" if binary or column in calibrated else "continuous")
        for column, name in enumerate(names)
    ]
    return concepts, agreement


def _mention_replaced(manifest: Manifest, concepts: Sequence[Concept]) -> None:
    names = {name_key(concept.name) for concept in concepts}
    if gone := sum(name_key(concept.name) not in names for concept in manifest.concepts):
        log.info("%d stored concept(s) name no phrase, and are not in the new shards.", gone)


def _samples(stored: Split, payloads: Split, splits: Sequence[str], values: Tensor) -> list[Sample]:
    return [
        Sample(
            name,
            StoredImage(payloads, index),
            None if label == UNLABELLED else label,
            row,
            splits[index],
            columns={key: column[index] for key, column in stored.columns.items()},
        )
        for index, (name, label, row) in enumerate(
            zip(stored.names, stored.labels.tolist(), values.numpy(), strict=True)
        )
    ]
