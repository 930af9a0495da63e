"""From a preset or file, and overrides, to a checked `Config`."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from conceptry.trainer.config.documents import MOST_DEPTH, flatten, nest, read_yaml
from conceptry.trainer.config.presets import Preset, find_preset, preset_names
from conceptry.trainer.config.request import Request
from conceptry.trainer.config.schema import Config
from conceptry.trainer.config.stored import StoredConfig, code_roots, read_stored
from conceptry.trainer.migrations.config import RETIRED, acting_values, asked_retired, retired_keys
from conceptry.trainer.network.registry import admit_stored, admit_typed, is_built_in, model_class, plug_in_of
from conceptry.trainer.parts.contract import ModelConfig
from conceptry.utils.errors import UserError, suggestion
from conceptry.utils.urls import withhold_secrets

log = logging.getLogger(__name__)


@dataclass
class _Layers:
    """The values of a file's bases, the file and the overrides, as far as they have been laid."""

    values: dict[str, Any] = field(default_factory=dict)
    preset: str | None = None
    typed: set[str] = field(default_factory=set)
    given: set[str] = field(default_factory=set)
    name_stored_in: StoredConfig | None = None
    of_earlier_model: set[str] = field(default_factory=set)  # `model.*` keys from before the last new name
    optional: Collection[str] = ()

    def lay(self, values: Mapping[str, Any]) -> None:
        before, after = self.values.get("model.name"), values.get("model.name")
        if "model.name" in values:
            self.name_stored_in = None
        if isinstance(before, str) and isinstance(after, str) and before != after:
            self.of_earlier_model = {key for key in self.values if key.startswith("model.")}
            if is_built_in(after):  # any other is imported only if it is the last to be named
                self.leave_out_all_but(config_keys(after))
        self.values |= values
        self.of_earlier_model -= values.keys()

    def lay_typed(self, values: Mapping[str, Any]) -> None:
        self.lay(values)
        self.typed |= values.keys()
        self.given |= values.keys()

    def leave_out_all_but(self, known: Collection[str]) -> None:
        """Another model does without the keys that only the earlier one has, unless the user set them."""
        for key in self.of_earlier_model.difference(known, self.typed.difference(self.optional)):
            self.values.pop(key, None)


def load_config(
    source: str | Path | Preset | None,
    overrides: Mapping[str, Any] | None = None,
    *,
    settled: Mapping[str, Any] | None = None,
    optional: Collection[str] = (),
) -> Config:
    """`source` is a YAML file or a preset's name; `overrides` has dotted keys or nested sections.

    For searches: `settled` values take the place of presets' and defaults, and the `optional` keys of a
    user's file are left out if the overrides name a model that lacks them.
    """
    layers = _Layers(optional=optional)
    if source is not None:
        found = source if isinstance(source, Preset) else find_config(str(source))
        layers.lay({"run.dir": f"runs/{found.name if isinstance(found, Preset) else found.stem}"})
        _lay_config(layers, found, ())
    inherited = set(layers.values)
    layers.lay_typed(flatten(overrides or {}))
    name = _model_name(layers.values)
    if stored := layers.name_stored_in:
        name = admit_stored(name, stored.code, stored.folder, code_roots(stored.folder), may_be_edited=True)
    else:
        name = admit_typed(name)
    known = config_keys(name)
    layers.leave_out_all_but(known)
    if left_out := inherited - layers.values.keys():
        _say_once(f"{name} has no {', '.join(sorted(left_out))}; leaving out.")
    values = layers.values | {"model.name": name}
    retired, open_keys = (
        asked_retired(values, layers.typed),
        (known.keys() | retired_keys(name)) - layers.given,
    )
    values |= {key: value for key, value in (settled or {}).items() if key in open_keys}
    typed, given = (frozenset(keys & values.keys() & known.keys()) for keys in (layers.typed, layers.given))
    return _validated(values, known, Request(layers.preset, typed, given, plug_in_of(name), retired))


@cache
def _say_once(message: str) -> None:
    """A search loads a config for every trial."""
    log.info("%s", message)


def find_config(name: str, relative_to: Path = Path()) -> Path | Preset:
    if (relative_to / name).is_file():
        return relative_to / name
    if preset := find_preset(name):
        return preset
    raise UserError(
        f"'{name}' is neither a file nor a preset. {suggestion(Path(name).stem, preset_names())} "
        "`conceptry presets` lists them all."
    )


def build_config(values: Mapping[str, Any], request: Request | None = None) -> Config:
    """Checks a mapping of dotted keys. Without a `request`, all of them are the user's own."""
    if request is None:
        return load_config(None, values)
    return _validated(values, config_keys(_model_name(values)), request)


class UnreadModelConfig(ModelConfig):
    """The stored keys of a model whose code has not been imported."""

    model_config = ConfigDict(extra="allow")


def view_config(stored: StoredConfig) -> Config:
    """For reading a stored config. It runs no code, whatever model it names."""
    if is_built_in(_model_name(stored.values)):
        return build_config(stored.values, Request())
    others = {key: value for key, value in stored.values.items() if not key.startswith("model.")}
    model = UnreadModelConfig.model_construct(**nest(stored.values)["model"])
    return _validated(others | {"model": model}, [*dotted_fields(Config, skip="model"), "model"], Request())


def _model_name(values: Mapping[str, Any]) -> str:
    if not isinstance(name := values.get("model.name"), str):
        raise UserError("The config has no model.name. Set it, or start from a preset with `base: NAME`.")
    return name


def _validated(values: Mapping[str, Any], known: Collection[str], request: Request) -> Config:
    sections = {key.rpartition(".")[0] for key in known}
    # YAML reads a section with nothing under it as null.
    values = {key: value for key, value in values.items() if not (key in sections and value is None)}
    values = withhold_secrets(values)
    values, retired = acting_values(values), retired_keys(values.get("model.name"))
    if unknown := [key for key in values if key not in known and key not in retired]:
        raise UserError("\n".join(_unknown_key(key, known, values.get("model.name", "")) for key in unknown))
    try:
        config = Config.model_validate({"data": {}} | nest(values))
    except ValidationError as error:
        raise UserError(describe_invalid(error, known)) from error
    config._request = request
    return config


def config_keys(model_name: str) -> dict[str, FieldInfo]:
    return dotted_fields(Config, skip="model") | dotted_fields(model_class(model_name).Config, "model.")


def dotted_fields(section: type[BaseModel], prefix: str = "", skip: str = "") -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = {}
    for name, info in section.model_fields.items():
        if name == skip or RETIRED in info.metadata:
            continue
        if isinstance(info.annotation, type) and issubclass(info.annotation, BaseModel):
            fields |= dotted_fields(info.annotation, f"{prefix}{name}.")
        else:
            fields[f"{prefix}{name}"] = info
    return fields


def describe_invalid(error: ValidationError, known: Iterable[str]) -> str:
    """One line for each bad key, though pydantic reports each branch of a union on its own."""
    keys = list(known)
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        location = ".".join(map(str, problem["loc"]))
        key = next((key for key in keys if f"{location}.".startswith(f"{key}.")), location)
        given = f"={problem['input']}" if key in keys and problem["type"] != "missing" else ""
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        reasons.setdefault(key + given, []).append(reason)
    return "\n".join(f"{key}: {', or '.join(dict.fromkeys(found))}." for key, found in reasons.items())


def key_hint(key: str, known: Iterable[str]) -> str:
    same_name = [other for other in known if other.endswith(f".{key.rpartition('.')[2]}")]
    likely = same_name if len(same_name) == 1 else [other for other in known if other.startswith(f"{key}.")]
    return f"Did you mean '{likely[0]}'?" if likely else suggestion(key, known)


def _unknown_key(key: str, known: Iterable[str], model_name: str) -> str:
    scope = f" for model.name={model_name}" if key.startswith("model.") else ""
    return f"Unknown config key '{key}'{scope}. {key_hint(key, known)}"


def _lay_config(layers: _Layers, source: Path | Preset, derived: tuple[Path, ...]) -> None:
    """`derived` are the files that have this one as their base, directly or not."""
    if isinstance(source, Preset):
        layers.lay(source.values())
        layers.preset = source.name
    else:
        _lay_file(layers, source, derived)


def _lay_file(layers: _Layers, path: Path, derived: tuple[Path, ...]) -> None:
    if path.resolve() in derived:
        raise UserError(f"{path} is its own base, through `base:` keys.")
    if len(derived) > MOST_DEPTH:
        raise UserError(f"{derived[0]} has more than the limit of {MOST_DEPTH} bases, one behind another.")
    if stored := read_stored(path):
        layers.lay(stored.values)
        layers.given |= stored.values.keys()
        layers.name_stored_in = stored
        return
    values = flatten(read_yaml(path))
    if (base := values.pop("base", None)) is not None:
        _lay_config(layers, find_config(str(base), path.parent), (*derived, path.resolve()))
    layers.lay_typed(values)
