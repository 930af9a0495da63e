"""Which changes to its config a run can resume under."""

import math
from collections.abc import Mapping
from typing import Any

from conceptry.trainer.config.documents import flatten
from conceptry.trainer.config.loading import build_config
from conceptry.trainer.config.request import Request
from conceptry.trainer.config.schema import Config
from conceptry.trainer.migrations.config import retired_keys
from conceptry.trainer.network.registry import short_model_name

# These change where and how fast a run goes, and its result by rounding at most.
# The data may move, since its fingerprint is checked.
FREE_KEYS = (
    "run.dir",
    "data.path",
    "model.langevin.backend",
    "train.strategy",
    "train.zero.offload_optimizer",
    "train.zero.offload_parameters",
    "train.zero.persistence_threshold",
    "train.device",
    "train.deterministic",
    "train.compile",
    "train.workers",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.log_every",
    "train.tensorboard_extras",
)
LENGTH_KEYS = ("train.epochs", "train.max_steps", "train.patience")


def flat(config: Config) -> dict[str, Any]:
    return flatten(config.model_dump(mode="json"))


def settled_values(stored: Mapping[str, Any], began: Request, new: Config) -> dict[str, Any]:
    """The stored values that take the place of `new`'s, because the user has said nothing of their keys.

    `began` is the request that stored them. What it gave cannot be dropped unnoticed.
    """
    if not same_model(stored, new):
        return {}
    values = flat(new)
    unasked = unasked_values(stored, began, new) if began.preset == new.request.preset else {}
    kept = unasked | _retired_values(stored, new)
    return {key: value for key, value in kept.items() if key not in values or values[key] != value}


def same_model(stored: Mapping[str, Any], new: Config) -> bool:
    return short_model_name(str(stored.get("model.name"))) == short_model_name(new.model.name)


def unasked_values(stored: Mapping[str, Any], began: Request, new: Config) -> dict[str, Any]:
    """The stored values of the keys that neither command gave."""
    asked = {"model.name", *FREE_KEYS, *new.request.given, *began.given, *retired_keys(new.model.name)}
    return {key: stored[key] for key in flat(new) if key in stored and key not in asked}


def _retired_values(stored: Mapping[str, Any], new: Config) -> dict[str, Any]:
    """A retired key keeps its stored value, unless the user types another."""
    keys = retired_keys(new.model.name)
    wanted = {key: stored[key] for key in keys if key in stored} | dict(new.request.retired)
    return {key: value for key, value in flat(with_values(new, wanted)).items() if key in keys}


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    return build_config(flat(config) | dict(values), config.request) if values else config


def differences(stored: Config, new: Config) -> dict[str, tuple[object, object]]:
    """The keys that alter the result, with their stored and new values."""
    before, after = (
        flat(config) | {"model.name": short_model_name(config.model.name)} for config in (stored, new)
    )
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if key not in FREE_KEYS and before.get(key) != after.get(key)
    }


def refused_changes(stored: Config, new: Config) -> list[str]:
    return [
        f"{key}: {before} -> {after}"
        for key, (before, after) in differences(stored, new).items()
        if not (key in LENGTH_KEYS and _length(after) > _length(before))
    ]


def _length(limit: object) -> float:
    return limit if isinstance(limit, int) else math.inf
