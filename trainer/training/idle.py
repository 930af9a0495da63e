"""Refuses a key that the user has set and that would do nothing.

Each section of the config names the keys that its own values make idle. This module adds those that the
data, the network's layers and `train.init_from` make idle.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from conceptry.shards.format.manifest import FeatureInfo
from conceptry.shards.images.settings import Augmentation, Preprocessing
from conceptry.trainer.backbones.backbone import BackboneConfig, has_batch_norm
from conceptry.trainer.config.changes import flat
from conceptry.trainer.config.documents import flatten, read_yaml
from conceptry.trainer.config.loading import config_keys
from conceptry.trainer.config.schema import Config
from conceptry.trainer.migrations.config import refuse_retired
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.parts.idle import Conditions, Idle, all_idle
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.training.optimizer import role_of
from conceptry.utils.errors import UserError

_OFF = (None, 0, "none", "auto")  # and False, which equals 0
_BATCH_NORM_KEYS = ("backbone.batch_norm", "backbone.batch_norm_group")
_LOADED_KEYS = ("backbone.weights", "backbone.pretrained", "backbone.mean", "backbone.std")


def with_keys_judged(config: Config) -> Config:
    """For a search's trial: the search has judged its keys, over all trials."""
    judged = config.model_copy()
    judged._request = replace(config.request, typed=frozenset(), retired={})
    return judged


def refuse_idle_keys(config: Config, network_config: NetworkConfig, conditions: Conditions) -> None:
    """A run that has begun goes on with the values that it has stored, whatever they do."""
    folder, values, keys = RunFolder(config.run.dir), flat(config), set(config.typed_keys)
    if not folder.has_progress:
        refuse_retired(config.request.retired)
    if folder.record_file.exists() and folder.config_file.exists():
        stored = flatten(read_yaml(folder.config_file))
        keys = {key for key in keys if key not in stored or stored[key] != values.get(key)}
    idle = config.idle_keys(conditions) | idle_in_network(config, network_config, keys)
    refusals = [
        refusal(f"{key}={shown(values[key])}", idle[key])
        for key in sorted(keys & idle.keys())
        if not states_what_is_so(config, key, idle[key])
    ]
    if refusals:
        raise UserError("\n".join(refusals))


def refusal(setting: str, idle: Idle, removal: str = "Leave it out") -> str:
    remedy = f"{removal}, or {idle.remedy}" if idle.remedy else removal
    return f"{setting} would do nothing, because {idle.reason}. {remedy}."


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def states_what_is_so(config: Config, key: str, idle: Idle) -> bool:
    value = flat(config)[key]
    if idle.accepted is None:
        return value in (*_OFF, config_keys(config.model.name)[key].default)
    return (_absolute(value) if key == "backbone.weights" else value) in idle.accepted


def idle_in_network(config: Config, network_config: NetworkConfig, keys: Collection[str]) -> dict[str, Idle]:
    """Builds or reads a network only if one of `keys` depends on it."""
    idle: dict[str, Idle] = {}
    asked = set(keys)
    of_layers = set() if config.model.name in BUILT_IN else {"train.head_lr"}
    if network_config.features is None:
        of_layers |= set(_BATCH_NORM_KEYS)
    if asked & of_layers:
        with torch.random.fork_rng(devices=[]):
            idle |= _idle_in_layers(Network(network_config))
    if (count := len(network_config.task.classes)) != 2:
        needs_two = Idle(f"it is for two classes, and the data has {count}")
        idle["train.threshold"] = needs_two
        idle["train.positive_class"] = needs_two._replace(accepted=(None,))
    if network_config.features is not None:
        idle |= _idle_on_features(network_config.features)
    elif asked & set(_LOADED_KEYS) and (backbone := starting_backbone(config)):
        reason = f"the backbone comes from train.init_from={config.train.init_from}"
        idle |= _fixed_at(_loaded_values(backbone.model_dump(mode="json")), Idle(reason))
    return idle


def starting_backbone(config: Config) -> BackboneConfig | None:
    """That of `train.init_from`, if there is such a run and it holds one."""
    run = config.train.init_from
    return None if run is None else RunFolder(run).network().config.backbone


def _idle_in_layers(network: Network) -> dict[str, Idle]:
    idle, backbone = {}, network.backbone
    if not any(role_of(name) == "head" for name, _ in network.named_parameters()):
        idle["train.head_lr"] = Idle("the model has no submodule named `head` or `critic`", "set train.lr")
    if backbone is not None and not has_batch_norm(backbone):
        idle |= dict.fromkeys(_BATCH_NORM_KEYS, Idle(f"{backbone.config.name} has no BatchNorm"))
    return idle


def _idle_on_features(features: FeatureInfo) -> dict[str, Idle]:
    reason = f"data.path holds the cached features of {features.origin}"
    needs_images = Idle(reason, "train on image shards")
    made = Idle(reason, "make the features with it by `conceptry embed`, or train on image shards", (None,))
    idle = all_idle("backbone", BackboneConfig, made) | all_idle("data", Preprocessing, made)
    idle |= all_idle("data.augment", Augmentation, needs_images)
    for key in ("backbone_lr", "compile", "workers"):
        idle[f"train.{key}"] = needs_images
    idle |= dict.fromkeys(("data.gpu_decode", *_BATCH_NORM_KEYS), needs_images)
    idle["backbone.batch_norm"] = needs_images._replace(accepted=("grouped", "frozen"))
    idle["backbone.frozen"] = needs_images._replace(accepted=(True,))
    idle["train.precision"] = made._replace(accepted=("auto", "fp32", features.extractor.get("precision")))
    if features.own:
        return idle
    name = str(features.extractor.get("name"))
    idle["backbone.name"] = made._replace(accepted=(name, name.partition(".")[0]))  # with no tag
    idle |= _fixed_at(flatten(features.preprocessing.model_dump(), "data."), made)
    return idle | _fixed_at(_loaded_values(features.extractor), made)


def _loaded_values(backbone: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: backbone.get(key.removeprefix("backbone.")) for key in _LOADED_KEYS}
    return values | {"backbone.weights": _absolute(values["backbone.weights"])}


def _fixed_at(values: Mapping[str, Any], idle: Idle) -> dict[str, Idle]:
    return {key: idle._replace(accepted=(value, None)) for key, value in values.items()}


def _absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().resolve())
