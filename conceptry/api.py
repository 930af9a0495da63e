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
    """Trains a model in this process, as `conceptry train` does. The same call again resumes the run.

    Args:
        config: A YAML file, or the name of a preset such as `digits-codebook`.
        overrides: Config keys to set, such as `{"data.path": "data/mine", "train.epochs": 5}`.
        trust_code: Run a model's own code although you did not train with it.

    Returns:
        The content of the run's `metrics.json`.

    Raises:
        Diverged: A loss or a weight is no longer finite.
        Interrupted: A signal stopped the run, after it was saved.
    """
    with trusting_code(trust_code):
        return training.train(load_config(config, overrides)).metrics()


def load(path: str | Path, device: str = "auto", *, trust_code: bool = False) -> Predictor:
    """Loads a trained model, ready to predict.

    Args:
        path: A run's folder, or an export's.
        device: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one.
        trust_code: Run a model's own code although you did not train with it.
    """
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
    """Audits a run's model, as `conceptry evaluate` does.

    Args:
        run: A run's folder.
        split: `train`, `val` or `test`.
        data: Other shards to score on. Their concepts and classes are matched by name.
        rename: Maps a name in `data` to the model's name for that concept or class.
        by: Kept columns or concepts. The audit also scores the subgroup of each of their values.
        samples: A CSV file to write, with a row for each sample.
        corrupt: Shares of salt-and-pepper noise, from 0 to 1. Each gives a further correction curve.
        impurity: Also compute the slow leakage scores OIS and NIS.
        overwrite: Replace `samples` even if conceptry did not write it, or you changed it.
        trust_code: Run a model's own code although you did not train with it.

    Returns:
        What `conceptry evaluate --json` prints. Under a launcher, every rank but the first gets None.
    """
    from conceptry.trainer.evaluation import evaluate as evaluation

    columns = [by] if isinstance(by, str) else by
    file = None if samples is None else Path(samples)
    extras = evaluation.Extras(columns, file, corrupt, impurity, overwrite, rename or {})
    with trusting_code(trust_code):
        audit = evaluation.evaluate(run, split, None if data is None else str(data), extras=extras)
    return None if audit is None else audit.model_dump(mode="json")


def embed(data: str | Path, out: str | Path, overrides: Mapping[str, Any] | None = None) -> Path:
    """Caches a frozen backbone's features as shards, as `conceptry embed` does and with its defaults.

    Args:
        data: Shards of images.
        out: The folder to write the shards of features to.
        overrides: The command's options as config keys, such as `backbone.name`, `data.image_size` and
            `train.batch_size`.

    Returns:
        The path of `out`.
    """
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
    """Searches hyperparameters, as `conceptry search` does. The same call again resumes the search.

    Args:
        config: A search's YAML file, or the name of a preset search such as `codebook`.
        overrides: `search.*` keys, and config keys for every trial.
        overwrite: Also replace files that conceptry did not write, or that you changed.
        trust_code: Run a model's own code although you did not train with it.

    Returns:
        The rows of `results.csv`, with the best setting's trials first. Each also has its folder, as `run`.
    """
    from conceptry.tune import results, run, spec

    with trusting_code(trust_code):
        loaded = spec.load_spec(config, flatten(overrides or {}))
        return results.trial_records(run.search(loaded, overwrite=overwrite))


def report(
    *paths: str | Path, out: str | Path | None = None, overwrite: bool = False, trust_code: bool = False
) -> Path:
    """Writes an offline page of verdicts, tables and figures, as `conceptry report` does.

    Args:
        paths: Runs, searches, or folders that hold them.
        out: The folder to write. By default it is `report`, inside the path if you give one, or else in the
            working folder.
        overwrite: Also replace files that conceptry did not write, or that you changed.
        trust_code: Run a model's own code although you did not train with it.

    Returns:
        The path of `report.html`.
    """
    from conceptry.trainer.report.page import write_report

    with trusting_code(trust_code):
        return write_report(paths, out, overwrite=overwrite).page
