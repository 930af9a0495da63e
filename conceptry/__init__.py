"""conceptry's Python API. These names stay as they are; the other packages' may change."""

# ruff: noqa: E402

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

for _name in ("shards", "trainer"):
    _spec = find_spec(_name)
    if _spec and _spec.origin != str(Path(__file__).parents[1] / _name / "__init__.py"):
        _theirs = _spec.origin or next(iter(_spec.submodule_search_locations or [_name]))
        raise ImportError(
            f"{_theirs} hides conceptry's own package `{_name}`. Rename it, start Python with -P, or use "
            "the `conceptry` command, which works beside it."
        )

from conceptry_utils.errors import Diverged, Interrupted, UserError
from shards.batch import Batch
from shards.source import Concept, Sample, Source
from shards.writer import write_shards
from trainer.config.documents import flatten
from trainer.config.loading import build_config, load_config
from trainer.inference.inputs import Unreadable
from trainer.inference.predictor import ConceptReading, Prediction, Predictor
from trainer.models.base import ConceptModel, Encoding, Intervention, ModelConfig, Output, Step
from trainer.models.task import Task
from trainer.models.trust import trusting_code as _trusting_code
from trainer.training import run as _run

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


def train(
    config: str | Path, overrides: Mapping[str, Any] | None = None, *, trust_code: bool = False
) -> dict[str, Any]:
    """What `conceptry train` does, in this process. Returns the run's `metrics.json`."""
    with _trusting_code(trust_code):
        return _run.train(load_config(config, overrides)).metrics()


def load(path: str | Path, device: str = "auto", *, trust_code: bool = False) -> Predictor:
    """The model of a run's folder or an export's, ready to predict."""
    return Predictor(path, device, trust_code=trust_code)


def evaluate(
    run: str | Path,
    split: str = "test",
    data: str | Path | None = None,
    *,
    by: str | Sequence[str] = (),
    samples: str | Path | None = None,
    corrupt: Sequence[float] = (),
    impurity: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> dict[str, Any] | None:
    """What `conceptry evaluate --json` prints. Under a launcher, all ranks but 0 get None."""
    from trainer.evaluation import evaluate as evaluation

    columns, file = [by] if isinstance(by, str) else by, None if samples is None else Path(samples)
    extras = evaluation.Extras(columns, file, corrupt, impurity, overwrite=overwrite)
    with _trusting_code(trust_code):
        audit = evaluation.evaluate(run, split, None if data is None else str(data), extras=extras)
    return None if audit is None else audit.model_dump(mode="json")


def embed(data: str | Path, out: str | Path, overrides: Mapping[str, Any] | None = None) -> Path:
    """What `conceptry embed` does, with its defaults. `overrides` has config keys for its options."""
    from trainer.inference import embed as embedding

    defaults = {"data.crop_fraction": 1, "data.interpolation": "bilinear", "train.batch_size": 64}
    known = [
        *defaults,
        "data.image_size",
        "data.resize",
        "data.reduced_jpeg",
        "train.precision",
        "train.device",
    ]
    known += [f"backbone.{key}" for key in ("name", "weights", "pretrained", "mean", "std")]
    for key in (given := flatten(overrides or {})).keys() - known:
        raise UserError(f"embed has no option '{key}'. It has: {', '.join(sorted(known))}.")
    config = build_config(
        defaults | given | {"data.path": str(data), "model.name": "cbm", "run.dir": "unused"}
    )
    weights = config.backbone.weights and str(Path(config.backbone.weights).absolute())
    embedding.embed(
        config.data.path,
        Path(out),
        config.backbone.model_copy(update={"weights": weights}),
        config.data.preprocessing,
        config.train.batch_size,
        precision=config.train.precision,
        device=config.train.device,
    )
    return Path(out)


def search(
    config: str | Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    overwrite: bool = False,
    trust_code: bool = False,
) -> list[dict[str, Any]]:
    """What `conceptry search` does. Returns a record for each trial, with the best setting's first."""
    from tune import results, run, spec

    with _trusting_code(trust_code):
        loaded = spec.load_spec(config, flatten(overrides or {}))
        return results.trial_records(run.search(loaded, overwrite=overwrite))


def report(
    *paths: str | Path, out: str | Path | None = None, overwrite: bool = False, trust_code: bool = False
) -> Path:
    """What `conceptry report` does. Returns the page's path."""
    from trainer.report.page import write_report

    with _trusting_code(trust_code):
        return write_report(paths, out, overwrite=overwrite).page
