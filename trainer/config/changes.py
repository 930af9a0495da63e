"""Which changes to its config a run can resume under."""

import math
from collections.abc import Mapping
from typing import Any

from conceptry.trainer.config.documents import flatten
from conceptry.trainer.config.loading import build_config, config_keys, load_config, preset_names
from conceptry.trainer.config.request import Request
from conceptry.trainer.config.schema import Config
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


def settled_values(stored: Mapping[str, Any], began: Request | None, new: Config) -> dict[str, Any]:
    """The stored values that take the place of `new`'s, because the user has said nothing of their keys.

    `began` is the request that stored them, if it is known. What it gave cannot be dropped unnoticed.
    """
    request, values = new.request, flat(new)
    if short_model_name(str(stored.get("model.name"))) != short_model_name(new.model.name):
        return {}
    asked = {"model.name", *FREE_KEYS, *request.given, *(began.given if began else ())}
    unasked = {key: stored[key] for key in values if key in stored and key not in asked}
    settled = {key: value for key, value in unasked.items() if value != values[key]}
    if began is not None:
        return settled if began.preset == request.preset else {}
    return {} if settled and request.preset and _fits_another_preset(unasked, new) else settled


def _fits_another_preset(stored: Mapping[str, Any], named: Config) -> bool:
    """Tells that a run which does not record its preset began with another than that of `named`."""
    keys = config_keys(named.model.name)

    def misfits(config: Config) -> tuple[int, int]:
        """In a tie, a stored value that is no default weighs more, since some preset chose it."""
        values = flat(config)
        unfit = [key for key, value in stored.items() if values[key] != value]
        return len(unfit), sum(stored[key] != keys[key].default for key in unfit)

    presets, least = map(load_config, preset_names()), misfits(named)
    return any(misfits(preset) < least for preset in presets if preset.model.name == named.model.name)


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
