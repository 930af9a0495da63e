"""Configs of formats 1 and 2, and the keys that have been retired since.

A retired key stays in a config only while it selects something: `model.form=simplified`, that ECBM's
`model.hidden_size`, and `train.decay_embeddings=true`. A run or a search that began with it goes on with it.
"""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from conceptry.trainer.backbones.backbone import Backbone
from conceptry.utils.errors import UserError
from conceptry.utils.frozen import Frozen

RETIRED = object()  # marks a field that is no key for users
_DECAY, _FORM, _HIDDEN_SIZE = "train.decay_embeddings", "model.form", "model.hidden_size"
_WITH_FORMS = ("ecbm", "coopcbm", "probcbm")
_STEPS = {
    _DECAY: "Leave it out. What timm spares, such as a ViT's position embeddings, never decays in a new run.",
    _FORM: "A new run trains the published model, so leave it out, or start from a preset if a stored "
    "config sets it.",
    _HIDDEN_SIZE: "Leave it out. ECBM has no hidden layer, and model.embedding_size sets its width.",
}
# Their configs state no version, and are known by the record beside them.
_RECORD_BESIDE = {"config.yaml": "run.json", "best.yaml": "search.json"}
# How a format behaved where it had no key, if that is not the key's default.
_BEFORE_THE_KEY = {
    "data.interpolation": "bilinear",
    "data.exclusive_groups": False,
    "data.reduced_jpeg": True,
    _DECAY: True,
    "train.threshold": None,
}


class RetiredTrainKeys(Frozen):
    """The base of the `train` section. Format 1 decayed every matrix, and format 2 could be asked to."""

    decay_embeddings: Annotated[bool, RETIRED] = Field(False, exclude=True)

    def undecayed(self, backbone: Backbone) -> set[str]:
        """The names of the backbone's matrices that weight decay spares."""
        return set() if self.decay_embeddings else backbone.undecayed()

    @model_serializer(mode="wrap")
    def _with_acting_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return serialize(self) | ({"decay_embeddings": True} if self.decay_embeddings else {})


def has_record_beside(path: Path) -> bool:
    """Whether a YAML file lies where a run or a search stores its config."""
    return path.name in _RECORD_BESIDE and path.with_name(_RECORD_BESIDE[path.name]).exists()


def migrated_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted keys of a config of format 1 or 2."""
    return acting_values(_BEFORE_THE_KEY | migrated_model_keys(values))


def migrated_model_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 had only the simplified baselines. Both formats could name a model by its former module, and
    gave a graded concept one gate."""
    name, migrated = values.get("model.name"), dict(values)
    if isinstance(name, str) and name.startswith("trainer.") and built_in_name(name) != name:
        migrated["model.name"] = f"conceptry.{name}"
    if {"model.energy_penalty", "model.probability_branch"} <= values.keys():  # an EE-CBM, or a subclass
        migrated.setdefault("model.gate", "value")
    return {_FORM: "simplified"} | migrated if _FORM in retired_keys(name) else migrated


def built_in_name(model_name: object) -> str:
    """`ecbm` also for `conceptry.trainer.models.ecbm:ECBM`."""
    found = re.fullmatch(r"(?:conceptry\.)?trainer\.models\.(\w+):(\w+)", str(model_name))
    return found[1] if found and found[1] == found[2].lower() else str(model_name)


def retired_keys(model_name: object) -> set[str]:
    """Those that a release had for this model."""
    name, keys = built_in_name(model_name), {_DECAY}
    if name in _WITH_FORMS:
        keys.add(_FORM)
    if name == "ecbm":
        keys.add(_HIDDEN_SIZE)
    return keys


def acting_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without the retired keys that select nothing."""
    idle = set() if values.get(_FORM) == "simplified" else {_FORM, _HIDDEN_SIZE}
    if values.get(_DECAY) is False:
        idle.add(_DECAY)
    idle &= retired_keys(values.get("model.name"))
    return {key: value for key, value in values.items() if key not in idle}


def asked_retired(values: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """The retired keys that the user typed, and the form of a stored config that they named."""
    asked = retired_keys(values.get("model.name")) & values.keys() & {*typed, _FORM}
    return {key: values[key] for key in sorted(asked)}


def refuse_retired(keys: Collection[str]) -> None:
    """For a run or a search that has not begun."""
    if keys:
        raise UserError("\n".join(f"{key} is no longer a key. {_STEPS[key]}" for key in sorted(keys)))
