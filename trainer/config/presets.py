"""The presets. `<data>-<model>` is composed of configs/data/<data>.yaml and configs/model/<model>.yaml.

Nothing here imports torch, and each file is parsed once.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from conceptry.trainer.config.documents import flatten, read_yaml
from conceptry.trainer.shipped import CONFIGS


@dataclass(frozen=True)
class ModelRecipe:
    """A file in configs/model/, or an entry under a data recipe's `variants`."""

    description: str
    base: str | None  # the model recipe that this one changes
    values: Mapping[str, Any]  # by dotted key

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> Self:
        values = flatten(document)
        return cls(values.pop("description"), values.pop("base", None), values)


@dataclass(frozen=True)
class DataRecipe:
    """A file in configs/data/."""

    description: str
    values: Mapping[str, Any]  # by dotted key, for every model
    pairs: Mapping[str, Mapping[str, Any]]  # by model, the values for it alone
    variants: Mapping[str, ModelRecipe]  # the model recipes that only this data has
    tuned: Mapping[str, str]  # by model, how the pair's values were chosen on this data

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> Self:
        config = dict(document)
        description, tuned = config.pop("description"), config.pop("tuned", {})
        variants = {name: ModelRecipe.parse(entry) for name, entry in config.pop("variants", {}).items()}
        pairs: dict[str, dict[str, Any]] = {}
        for models, values in config.pop("models", {}).items():
            for model in models.split(", "):
                pairs.setdefault(model, {}).update(flatten(values))
        return cls(description, flatten(config), pairs, variants, tuned)


@dataclass(frozen=True)
class Preset:
    """A data recipe with a model recipe, or with one of its own variants."""

    data: str
    model: str

    @property
    def name(self) -> str:
        return f"{self.data}-{self.model}"

    def values(self) -> dict[str, Any]:
        """Those of the model's base on this data, or else the data's; then the model's; then the pair's."""
        data = data_recipe(self.data)
        model = data.variants.get(self.model) or model_recipe(self.model)
        inherited = Preset(self.data, model.base).values() if model.base else data.values
        return {**inherited, **model.values, **data.pairs.get(self.model, {})}


@cache
def data_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in (CONFIGS / "data").glob("*.yaml")))


@cache
def model_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in (CONFIGS / "model").glob("*.yaml")))


@cache
def data_recipe(name: str) -> DataRecipe:
    return DataRecipe.parse(read_yaml(CONFIGS / "data" / f"{name}.yaml"))


@cache
def model_recipe(name: str) -> ModelRecipe:
    return ModelRecipe.parse(read_yaml(CONFIGS / "model" / f"{name}.yaml"))


def find_preset(name: str) -> Preset | None:
    data, _, model = name.partition("-")
    return Preset(data, model) if data in data_names() and model in _models_for(data) else None


def preset_names() -> list[str]:
    return [Preset(data, model).name for data in data_names() for model in _models_for(data)]


def _models_for(data: str) -> tuple[str, ...]:
    return (*model_names(), *data_recipe(data).variants)
