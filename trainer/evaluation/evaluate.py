"""Audits a stored run on a split of its own data, or of other data with the same names; keeps the result."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from conceptry.shards.images.depth import require_same_scale
from conceptry.shards.loading.loader import LoaderOptions
from conceptry.shards.reader import ShardSet
from conceptry.trainer.distributed.ranks import Ranks, join_ranks
from conceptry.trainer.evaluation.audit import audit
from conceptry.trainer.evaluation.breakdown import check_samples, subgroup_values, subgroups, write_samples
from conceptry.trainer.evaluation.concept_head import random_projections
from conceptry.trainer.evaluation.corruption import corrupted_curves
from conceptry.trainer.evaluation.encoded import encode_split
from conceptry.trainer.evaluation.reference import Reference
from conceptry.trainer.evaluation.results import AuditedData, RunAudit
from conceptry.trainer.evaluation.scores import own_reference, predict_split
from conceptry.trainer.migrations.audit import migrated_audit
from conceptry.trainer.runs.alignment import Alignment
from conceptry.trainer.runs.data import image_split, open_shards, require_same_scoring, training_annotations
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.migrations.images import overlap_is_ruled_out
from conceptry.trainer.runs.renaming import renamed
from conceptry.trainer.runs.splits import as_divided, as_scored
from conceptry.trainer.runs.trained import (
    Unseen,
    trained_by_run,
    unseen_samples,
    without_trained,
)
from conceptry.utils.errors import DamagedFile, UserError
from conceptry.utils.files import read_json, write_json
from conceptry.utils.outputs import digest_of

log = logging.getLogger(__name__)
FORMAT_VERSION = 4  # raise it when a measure changes, and stored audits are computed again where they can be
BATCH_SIZE = 256


@dataclass(frozen=True)
class Extras:
    """What an audit does only on request."""

    by: Sequence[str] = ()  # columns or concepts that name subgroups
    samples: Path | None = None  # a CSV file to write
    corrupt: Sequence[float] = ()  # levels of salt and pepper
    impurity: bool = False  # OIS and NIS
    overwrite: bool = False  # `samples`, even if it is not a file that conceptry wrote
    rename: Mapping[str, str] = field(default_factory=dict)  # the model's names for those of other data

    def __post_init__(self) -> None:
        if wrong := [level for level in self.corrupt if not 0 <= level <= 1]:
            raise UserError(f"--corrupt takes a share from 0 to 1, such as 0.05, not {wrong[0]:g}.")
        if self.samples is not None and (self.samples.suffix.lower() != ".csv" or self.samples.is_dir()):
            raise UserError(f"--samples takes the name of a .csv file to write, not {self.samples}.")


NO_EXTRAS = Extras()


def evaluate(
    run: str | Path,
    split: str = "test",
    data: str | None = None,
    batch_size: int = BATCH_SIZE,
    extras: Extras = NO_EXTRAS,
) -> RunAudit | None:
    """Audits, and stores the result in the run's folder.

    Under a launcher the ranks share the split, and all but rank 0 get None.
    """
    with join_ranks() as ranks:
        return audit_run(RunFolder(run), split, ranks, data, batch_size, extras)


def audit_run(
    folder: RunFolder,
    split: str,
    ranks: Ranks,
    data: str | None = None,
    batch_size: int = BATCH_SIZE,
    extras: Extras = NO_EXTRAS,
) -> RunAudit | None:
    if extras.samples is not None and ranks.is_main:
        check_samples(extras.samples, extras.overwrite)
    network, digest = folder.network(ranks.device), digest_of(folder.model_file)
    earlier = stored_audits(folder)  # refuses to go on if it would overwrite a newer format
    if ranks.is_main and not folder.finished:
        log.warning("The run in %s has not finished: these are its best weights so far.", folder.path)
    (shards, unseen), task = _scored(folder, split, data), network.config.task
    if not (is_own := _is_own(folder, shards.manifest.fingerprint)):
        require_same_scale(network.config.pixel_scale, shards)
        require_same_scoring(task, shards)
    elif extras.rename:
        raise UserError("--rename is for other shards than the run's own. Name them with --data.")
    shards = renamed(shards, task, extras.rename)
    lacking, spare = Alignment.between(shards, task).unmatched(shards, task)
    earlier = [stored for stored in earlier if _is_of(stored, split, shards, extras.rename)]
    outdated = [name for old in earlier if old.format_version < FORMAT_VERSION for name in old.subgroups]
    values = {name: subgroup_values(shards.split(split), name) for name in [*outdated, *extras.by]}
    images = image_split(shards, split) if extras.corrupt else None
    workers = ranks.loader_workers(None, images=network.backbone is not None)
    options = LoaderOptions(
        network.config.preprocessing,
        batch_size,
        ranks.rank,
        ranks.world,
        workers,
        ranks.device.type == "cuda",
    )
    projections = random_projections(network, shards, split, options, ranks)
    if (encoded := encode_split(network, shards, split, options, ranks)) is None:
        return None
    if split != "train" and "train" in shards.splits:
        training = training_annotations(renamed(_in_runs_fold(folder, data), task, extras.rename), task)
        reference = Reference(task, training, "train" if is_own else "other data's train")
    else:
        reference = own_reference(task, encoded)
    predictions = predict_split(network, encoded, reference)
    if extras.samples is not None:
        write_samples(extras.samples, shards.split(split), task, predictions, overwrite=extras.overwrite)
    result = RunAudit(
        format_version=FORMAT_VERSION,
        split=split,
        data=_described(shards),
        model_sha256=digest,
        **dict(
            audit(network, encoded, reference, predictions, impurity=extras.impurity, projections=projections)
        ),
    )
    result.left_out, result.training_images_known = unseen.left_out, unseen.certain
    result.chose_weights = is_own and split == "val" and folder.config().train.validation_chooses
    result.data.seen_in_training = unseen.left_out if unseen.certain else None
    result.data.renamed = dict(extras.rename)
    result.data.lacking_concepts, result.data.spare_concepts = lacking, spare
    result.subgroups = {name: subgroups(predictions, cells) for name, cells in values.items()}
    if images is not None:
        whole = network if network.backbone else load_whole_network(folder.path).to(ranks.device)
        for level in sorted(set(extras.corrupt)):
            result.corrupted[f"{level:g}"] = corrupted_curves(whole, images, encoded, reference, level)
    store(folder, _with_earlier_extras(result, earlier))
    return result


def _described(shards: ShardSet) -> AuditedData:
    manifest = shards.manifest
    scored = AuditedData(location=shards.location, source=manifest.source, fingerprint=manifest.fingerprint)
    if features := manifest.features:
        scored.features = features.origin
        if not features.own and "relabelled_from" not in manifest.protocol:
            scored.images_fingerprint = features.source_fingerprint
    return scored


def _is_of(stored: RunAudit, split: str, shards: ShardSet, rename: Mapping[str, str]) -> bool:
    scored = (stored.split, stored.data.fingerprint, stored.data.renamed)
    return scored == (split, shards.manifest.fingerprint, dict(rename))


def _with_earlier_extras(result: RunAudit, earlier: Sequence[RunAudit]) -> RunAudit:
    """So that a report shows all that was ever asked of these weights."""
    merged = result.model_copy()
    for old in earlier:
        if old.samples == result.samples:
            merged.subgroups = old.subgroups | result.subgroups
            merged.corrupted = old.corrupted | result.corrupted
            if old.concept_leakage and old.concept_leakage["ois"] is not None:
                merged.concept_leakage = old.concept_leakage
    return merged


def run_shards(folder: RunFolder, split: str = "test") -> ShardSet:
    """The run's own shards, with the samples of that split which its audit scores."""
    return _scored(folder, split, None)[0]


def _scored(folder: RunFolder, split: str, data: str | None) -> tuple[ShardSet, Unseen]:
    """The labelled samples of `data`, or of the run's shards, without those of `split` that it trained on."""
    shards = as_scored(_in_runs_fold(folder, data))
    shards.check()
    if _is_own(folder, shards.manifest.fingerprint) and (
        split == "train" or overlap_is_ruled_out(folder.config(), shards)
    ):
        return shards, Unseen.all_of(shards.split(split))
    trained = trained_by_run(folder, None if data is None else open_shards(data))
    unseen = unseen_samples(shards, [split], trained)
    return without_trained(shards, unseen), unseen[split]


def _is_own(folder: RunFolder, fingerprint: str) -> bool:
    return folder.record_file.exists() and fingerprint == folder.record()["fingerprint"]


def _in_runs_fold(folder: RunFolder, data: str | None = None) -> ShardSet:
    if data is not None and not folder.record_file.exists():  # an export
        return open_shards(data)
    config = folder.config()
    shards = open_shards(data or config.data.path)
    if shards.manifest.fingerprint == folder.record()["fingerprint"]:
        return as_divided(shards, config)
    if data is None:
        raise UserError(
            f"The shards in {shards.location} have changed since the run in {folder.path} was trained. "
            "To evaluate on them all the same, name them with --data."
        )
    return shards


def store(folder: RunFolder, result: RunAudit) -> None:
    """Other data than the run's own has its fingerprint in the file's name."""
    fingerprint = result.data.fingerprint
    name = result.split if _is_own(folder, fingerprint) else f"{result.split}-{fingerprint[:12]}"
    path = folder.path / "audits" / f"{re.sub(r'[^A-Za-z0-9-]', '_', name)}.json"
    try:
        write_json(path, result.model_dump())
    except UserError as error:
        log.warning("The audit was not kept in %s: %s.", path, getattr(error.__cause__, "strerror", error))


def stored_audits(folder: RunFolder) -> list[RunAudit]:
    """Those that describe the run's present weights."""
    digest, current = digest_of(folder.model_file), []
    for path in sorted((folder.path / "audits").glob("*.json")):
        try:
            stored = read_json(path, FORMAT_VERSION)
            if stored.get("model_sha256") == digest:
                current.append(RunAudit.model_validate(migrated_audit(stored)))
        except DamagedFile as error:
            log.warning("%s It is ignored.", error)
        except ValidationError:
            log.warning("%s is not a whole audit. It is ignored.", path)
    return current
