"""What `import conceptry` offers: the commands as functions, and the types that users' code needs."""

# ruff: noqa: F401  (conceptry.__all__ lists what is passed on from here)

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.loading.batch import Batch
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.config.documents import flatten
from conceptry.trainer.config.loading import build_config, load_config
from conceptry.trainer.inference.inputs import Unreadable
from conceptry.trainer.inference.prediction import ConceptReading, Prediction
from conceptry.trainer.inference.predictor import Predictor
from conceptry.trainer.network.trust import trusting_code
from conceptry.trainer.parts.contract import ConceptModel, Encoding, Intervention, ModelConfig, Output, Step
from conceptry.trainer.parts.task import Task
from conceptry.trainer.training import run as training
from conceptry.utils.errors import Diverged, Interrupted, UserError


def train(
    config: str | Path, overrides: Mapping[str, Any] | None = None, *, trust_code: bool = False
) -> dict[str, Any]:
    """What `conceptry train` does, in this process. Returns the run's `metrics.json`."""
    with trusting_code(trust_code):
        return training.train(load_config(config, overrides)).metrics()


def load(path: str | Path, device: str = "auto", *, trust_code: bool = False) -> Predictor:
    """The model of a run's folder or an export's, ready to predict."""
    return Predictor(path, device, trust_code=trust_code)


def evaluate(
    run: str | Path,
    split: str = "test",
    data: str | Path | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    by: str | Sequence[str] = (),
    samples: str | Path | None = None,
    corrupt: Sequence[float] = (),
    impurity: bool = False,
    overwrite: bool = False,
    trust_code: bool = False,
) -> dict[str, Any] | None:
    """What `conceptry evaluate --json` prints. Under a launcher, all ranks but 0 get None."""
    from conceptry.trainer.evaluation import evaluate as evaluation

    columns = [by] if isinstance(by, str) else by
    file = None if samples is None else Path(samples)
    extras = evaluation.Extras(columns, file, corrupt, impurity, overwrite, rename or {})
    with trusting_code(trust_code):
        audit = evaluation.evaluate(run, split, None if data is None else str(data), extras=extras)
    return None if audit is None else audit.model_dump(mode="json")


def embed(data: str | Path, out: str | Path, overrides: Mapping[str, Any] | None = None) -> Path:
    """What `conceptry embed` does, with its defaults. `overrides` has config keys for its options."""
    from conceptry.trainer.inference import embed as embedding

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
    given = flatten(overrides or {})
    if unknown := [key for key in given if key not in known]:
        raise UserError(f"embed has no option '{unknown[0]}'. It has: {', '.join(sorted(known))}.")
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
    from conceptry.tune import results, run, spec

    with trusting_code(trust_code):
        loaded = spec.load_spec(config, flatten(overrides or {}))
        return results.trial_records(run.search(loaded, overwrite=overwrite))


def report(
    *paths: str | Path, out: str | Path | None = None, overwrite: bool = False, trust_code: bool = False
) -> Path:
    """What `conceptry report` does. Returns the page's path."""
    from conceptry.trainer.report.page import write_report

    with trusting_code(trust_code):
        return write_report(paths, out, overwrite=overwrite).page
