"""Settings, the points of a search's space, and the config that each stands for."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conceptry.trainer.config.changes import flat
from conceptry.trainer.config.loading import config_keys, load_config
from conceptry.trainer.config.presets import Preset
from conceptry.trainer.config.schema import Config
from conceptry.trainer.migrations.config import retired_keys
from conceptry.trainer.network.registry import admit_typed
from conceptry.trainer.parts.idle import Conditions
from conceptry.trainer.runs.data import absolute_location
from conceptry.tune.spec import Spec
from conceptry.utils.errors import UserError


@dataclass(frozen=True)
class Setting:
    """A variant with a value for each axis. It runs once with each seed."""

    draw: int  # its place among all proposals, counting those dropped as duplicates
    variant: str
    values: dict[str, Any]  # by the axis's key


class Space:
    """Building one checks every key, and every listed value and end of a range, against the schema."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.axes = spec, dict(spec.axes)
        # By variant and model: the values that a resumed search began with, where a preset has changed.
        self.settled: dict[tuple[str, str], dict[str, Any]] = {}
        self._model_of_base: dict[Path | Preset | None, str] = {}
        names = self.axes["model.name"].values if "model.name" in self.axes else ()
        choices: list[dict[str, Any]] = [{"model.name": name} for name in names] or [{}]
        starts = [(variant, choice) for variant in spec.variants for choice in choices]
        self.models = {self._model_name(self._layers(*start)) for start in starts}
        self._known = {name: set(config_keys(name)) | retired_keys(name) for name in self.models}
        first = {key: axis.values[0] for key, axis in self.axes.items()}
        self.firsts = {variant: self.config(Setting(0, variant, first)) for variant in spec.variants}
        self.probes_of = {variant: [config] for variant, config in self.firsts.items()}
        for (variant, choice), (key, axis) in itertools.product(starts, spec.axes.items()):
            points = (first | choice | {key: value} for value in axis.values)
            configs = [self.config(Setting(0, variant, point)) for point in points]
            self.probes_of[variant] += configs
            if axis.is_range and key not in spec.variants[variant] and type(flat(configs[0]).get(key)) is int:
                self.axes[key] = replace(axis, values=tuple(map(int, axis.values)), whole=True)

    @property
    def probes(self) -> list[Config]:
        """A config for every listed value and end of a range, in every variant."""
        return [config for configs in self.probes_of.values() for config in configs]

    @property
    def keys(self) -> list[str]:
        """The config keys that tell settings apart."""
        varied = [key for keys in self.spec.variants.values() for key in keys if key != "base"]
        return list(dict.fromkeys([*(["model.name"] if len(self.models) > 1 else []), *varied, *self.axes]))

    def cells(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Every variant with every point of the grid axes that it does not set itself."""
        for variant, variant_keys in self.spec.variants.items():
            grids = {
                key: axis.values[:1] if key in variant_keys else axis.values
                for key, axis in self.axes.items()
                if axis.kind == "grid"
            }
            for values in itertools.product(*grids.values()):
                yield variant, dict(zip(grids, values, strict=True))

    def config(self, setting: Setting, seed: int = 0, folder: str = "unset") -> Config:
        values = self._layers(setting.variant, setting.values)
        values |= {"run.seed": seed, "run.dir": folder}
        try:
            foreign: set[str] = set()
            if len(self.models) > 1:
                # Where models are compared, a key that only some of them have applies to those.
                name = self._model_name(values)
                foreign = set().union(*self._known.values()) - self._known[name]
                foreign -= self.spec.variants[setting.variant].keys()
            else:
                (name,) = self.models
            keys = {key: value for key, value in values.items() if key != "base" and key not in foreign}
            settled = self.settled.get((setting.variant, name))
            return _with_absolute_paths(
                load_config(values.get("base"), keys, settled=settled, optional=foreign)
            )
        except UserError as error:
            raise UserError(f"Variant {setting.variant}: {error}" if setting.variant else error) from error

    def acting_config(self, setting: Setting) -> dict[str, Any]:
        """The setting's config, less the keys that its other values make idle."""
        config = self.config(setting)
        idle = config.idle_keys(Conditions())
        return {key: value for key, value in flat(config).items() if key not in idle}

    def acting_values(self, setting: Setting) -> dict[str, Any]:
        """Of `keys`, those that the setting's model has and that act in it."""
        acting = self.acting_config(setting)
        return {key: acting[key] for key in self.keys if key in acting}

    def _layers(self, variant: str, values: Mapping[str, Any]) -> dict[str, Any]:
        return self.spec.fixed | dict(values) | self.spec.variants[variant]

    def _model_name(self, values: Mapping[str, Any]) -> str:
        if "model.name" in values:
            return admit_typed(str(values["model.name"]))
        if (base := values.get("base")) not in self._model_of_base:
            self._model_of_base[base] = load_config(base, {"data.path": "unset"}).model.name
        return self._model_of_base[base]


def _with_absolute_paths(config: Config) -> Config:
    """A trial may run in another working folder."""
    weights = config.backbone.weights and str(Path(config.backbone.weights).absolute())
    start = config.train.init_from and str(Path(config.train.init_from).expanduser().absolute())
    return config.model_copy(
        update={
            "train": config.train.model_copy(update={"init_from": start}),
            "data": config.data.model_copy(update={"path": absolute_location(config.data.path)}),
            "backbone": config.backbone.model_copy(update={"weights": weights}),
        }
    )
