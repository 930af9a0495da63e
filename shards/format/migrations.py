"""Brings shards and cached features of earlier formats to today's, as they are read."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.images.settings import Preprocessing
from conceptry.utils.errors import UserError

if TYPE_CHECKING:
    from conceptry.shards.format.index import Index
    from conceptry.shards.format.manifest import Manifest, StoredFile

# How images were read before a stored preprocessing could say so.
_FIRST_DECODING = {"interpolation": "bilinear", "reduced_jpeg": True}
_FIRST_KNEE_CLASSES = ["KL 0-1", "KL 2", "KL 3", "KL 4"]
# Stored with the user's own embeddings. It reads no image, but their fingerprints have always covered it.
UNUSED_PREPROCESSING = Preprocessing.model_validate(_FIRST_DECODING)


def migrated_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """It may be damaged, which is for the schema to say."""
    migrated = dict(manifest)
    features, protocol = manifest.get("features"), manifest.get("protocol")
    if isinstance(features, dict) and isinstance(features.get("preprocessing"), dict):
        migrated["features"] = features | {"preprocessing": migrated_preprocessing(features["preprocessing"])}
    if (manifest.get("source"), manifest["format_version"]) == ("oai", 1) and isinstance(protocol, dict):
        migrated["protocol"] = {"split_by": "patient"} | protocol
    if manifest.get("source") == "oai" and manifest["format_version"] < 3:
        migrated["ordinal"] = manifest.get("classes") == _FIRST_KNEE_CLASSES  # unless they were relabelled
    return migrated


def with_levels(manifest: "Manifest", read_index: "Callable[[StoredFile], Index]") -> "Manifest":
    """Before format 3, a graded concept's levels were not stored. They are those that its samples show."""
    if manifest.format_version >= 3 or all(concept.kind != "graded" for concept in manifest.concepts):
        return manifest
    try:
        values = np.concatenate([read_index(split.index).concepts for split in manifest.splits.values()])
        concepts = tuple(
            concept.covering(column) for concept, column in zip(manifest.concepts, values.T, strict=True)
        )
    except (UserError, ValueError):  # damage is for the reader of that split to report
        return manifest
    return manifest.model_copy(update={"concepts": concepts})


def migrated_records(stored: NDArray[np.void], fields: np.dtype[np.void]) -> NDArray[np.void]:
    """An index of format 1 has no digests of pixels. They become 0, which stands for none."""
    records = np.zeros(len(stored), fields)
    for name in stored.dtype.names or ():
        records[name] = stored[name]
    return records


def stand_in_digest(pixel_digest: int, file_digest: bytes) -> int:
    """For a sample that is copied from shards of format 1, its file stands for its pixels."""
    return pixel_digest or int.from_bytes(file_digest[:8])


def migrated_preprocessing(stored: Mapping[str, Any]) -> dict[str, Any]:
    """From a manifest, a model or a recipe of features."""
    return _FIRST_DECODING | dict(stored)


def recipe_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    """As a recipe of features states it. It leaves out what format 1 did, so that fingerprints stay."""
    values = preprocessing.model_dump()
    return {key: value for key, value in values.items() if (key, value) not in _FIRST_DECODING.items()}
