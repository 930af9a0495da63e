"""conceptry's Python API. These names stay as they are; those of its subpackages may change."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conceptry.api import (
        Batch,
        Concept,
        ConceptModel,
        ConceptReading,
        Diverged,
        Encoding,
        Interrupted,
        Intervention,
        ModelConfig,
        Output,
        Prediction,
        Predictor,
        Sample,
        Source,
        Step,
        Task,
        Unreadable,
        UserError,
        embed,
        evaluate,
        load,
        report,
        search,
        train,
        write_shards,
    )

__all__ = [
    "Batch",
    "Concept",
    "ConceptModel",
    "ConceptReading",
    "Diverged",
    "Encoding",
    "Interrupted",
    "Intervention",
    "ModelConfig",
    "Output",
    "Prediction",
    "Predictor",
    "Sample",
    "Source",
    "Step",
    "Task",
    "Unreadable",
    "UserError",
    "embed",
    "evaluate",
    "load",
    "report",
    "search",
    "train",
    "write_shards",
]


def __getattr__(name: str) -> object:
    """The API loads torch, which `conceptry --help` and most `shard` commands do without."""
    if name not in __all__:
        raise AttributeError(f"module 'conceptry' has no attribute '{name}'")
    return getattr(import_module("conceptry.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
