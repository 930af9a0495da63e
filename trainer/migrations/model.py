"""Models, checkpoints and run records of formats 1 and 2."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from conceptry.shards.format.migrations import migrated_preprocessing
from conceptry.trainer.migrations.config import acting_values, migrated_model_keys


def migrated_blueprint(blueprint: Mapping[str, Any], version: int) -> dict[str, Any]:
    """What a model's file says of the network. Format 1 was scored in float32."""
    if version >= 3:
        return dict(blueprint)
    model = acting_values(
        migrated_model_keys({f"model.{key}": value for key, value in blueprint["model"].items()})
    )
    features = blueprint.get("features")
    return {
        "precision": "fp32",
        **blueprint,
        "model": {key.removeprefix("model."): value for key, value in model.items()},
        "task": {key: value for key, value in blueprint["task"].items() if key != "concept_vectors"},
        "preprocessing": migrated_preprocessing(blueprint["preprocessing"]),
        "features": features
        and features | {"preprocessing": migrated_preprocessing(features["preprocessing"])},
    }


def migrated_weights(weights: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    """A network's tensors. A codebook model's book was not screened for single samples' vectors."""
    has_book = {"model.book", "model.cooccurrence", "model.independent"} <= weights.keys()
    return {"model.screened": torch.zeros(1), **weights} if version < 3 and has_book else dict(weights)


def class_digest(run_record: Mapping[str, Any]) -> str | None:
    """Format 1 says nothing of a model's code. Format 2 has, for each start, the digest of the file that
    defines its class, of which the last counts."""
    digests = [start["model_sha256"] for start in run_record.get("starts", ()) if start.get("model_sha256")]
    return digests[-1] if digests else None
