"""What a search leaves for people and tools. All of it follows from the trials' folders."""

import json
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from conceptry.trainer.config.stored import config_text
from conceptry.trainer.metrics.table import METRICS
from conceptry.tune.channel import Status
from conceptry.tune.features import SharedFeatures
from conceptry.tune.folder import SearchFolder
from conceptry.tune.migrations import keep_unrecorded_results
from conceptry.tune.trials import Group, Trial, candidates
from conceptry.utils.files import replacing
from conceptry.utils.outputs import Outputs
from conceptry.utils.spreadsheets import csv_text

log = logging.getLogger(__name__)
_SPLITS = ("val", "test")
_RESULTS = ("results.csv", "settings.csv", "winners.csv", "best.yaml")
_RECORD = ".written"  # in the search's folder, which may move


def claim_results(folder: SearchFolder, overwrite: bool = False) -> None:
    """Before any trial, refuses results that somebody has changed, or takes them over."""
    record = folder.path / _RECORD
    present = [name for name in _RESULTS if (folder.path / name).exists()]
    if not overwrite and folder.record_file.exists():
        overwrite = keep_unrecorded_results(folder.path, present, record)
    Outputs(folder.path, _RESULTS, overwrite=overwrite, record=record).adopt(present)


def write_results(folder: SearchFolder, features: SharedFeatures) -> None:
    folder.save()
    variant = ["variant"] if any(folder.spec.variants) else []
    scores = [f"{split}_{name}" for split in _SPLITS for name in METRICS]
    columns = ["trial", "status", "reason", "seed", "setting", *variant, *folder.space.keys, *scores]
    rows = [_trial_row(group, trial) for group in folder.groups for trial in group.trials]
    texts = {"results.csv": _table(columns, rows)}
    front = folder.front()
    columns = ["setting", "pareto", *variant, *folder.space.keys, *scores, *(f"{name}_sd" for name in scores)]
    rows = [_setting_row(group, group in front) for group in folder.groups if group.completed]
    texts["settings.csv"] = _table(columns, rows)
    if folder.spec.options.retrain:
        winners = [group.with_retrained() for group in folder.winners or ()]
        rows = [_setting_row(group, False) | {"seeds": len(group.seeds)} for group in winners]
        texts["winners.csv"] = _table(["setting", "seeds", *columns[2:]], rows)
    if front:
        texts["best.yaml"] = _best_config(folder, features, front[0])
    _replace_results(folder, texts)
    for group in folder.groups:
        for trial in group.trials:
            if trial.ended and trial.status is not Status.FAILED:
                _write_hyperparameters(folder.path / "hparams" / trial.name, group, trial)


def trial_records(folder: SearchFolder) -> list[dict[str, Any]]:
    """The rows of results.csv and each trial's folder, best first."""
    ranked = dict.fromkeys([*folder.spec.objective.ranking(candidates(folder.groups)), *folder.groups])
    return [_trial_row(group, trial) | {"run": trial.run.path} for group in ranked for trial in group.trials]


def _described(group: Group) -> dict[str, Any]:
    values = {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in group.values.items()
    }
    numbers = {key: value for key, value in group.values.items() if type(value) in (int, float)}
    variant = {"variant": group.setting.variant} if group.setting.variant else {}
    return {"setting": group.name} | variant | values | numbers


def _scores(trial: Trial) -> dict[str, float | None]:
    return {f"{split}_{name}": value for split in _SPLITS for name, value in getattr(trial, split).items()}


def _trial_row(group: Group, trial: Trial) -> dict[str, Any]:
    state = {"trial": trial.name, "status": trial.status.value, "reason": trial.reason, "seed": trial.seed}
    return state | _described(group) | _scores(trial)


def _setting_row(group: Group, on_front: bool) -> dict[str, Any]:
    row = _described(group) | {"pareto": json.dumps(on_front)}
    for split in _SPLITS:
        row |= {f"{split}_{name}": value for name, value in group.mean(split).items()}
        row |= {f"{split}_{name}_sd": value for name, value in group.deviation(split).items()}
    return row


def _table(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    return csv_text([columns, *(map(row.get, columns) for row in rows)])


def _best_config(folder: SearchFolder, features: SharedFeatures, group: Group) -> str:
    trial = group.seeds[0]
    config = features.substitute(folder.space.config(group.setting, trial.seed))
    heading = f"# Trial {trial.name}, chosen on validation data for {folder.spec.objective}.\n"
    return heading + config_text(config, with_folder=False)


def _replace_results(folder: SearchFolder, texts: Mapping[str, str]) -> None:
    """A file that is edited while trials run is left alone: a refusal would end them."""
    record = folder.path / _RECORD
    is_ours = Outputs(folder.path, (), record=record).is_ours
    if edited := [name for name in texts if not is_ours(name)]:
        log.warning(
            "You have changed %s, so the search no longer updates it. Move it, and repeat the command.",
            " and ".join(str(folder.path / name) for name in edited),
        )
    if names := [name for name in texts if name not in edited]:
        outputs = Outputs(folder.path, names, record=record)
        with outputs.writing(obsolete=["best.yaml"]):
            for name in names:
                outputs.write(name, texts[name])


def _write_hyperparameters(run: Path, group: Group, trial: Trial) -> None:
    """A TensorBoard run of one point, for the HParams view: a curve's last point is not the kept weights'."""
    path = run / f"events.out.tfevents.{trial.status}"
    if path.exists():
        return
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    values = _described(group) | {"seed": trial.seed, "status": trial.status.value}
    scalars = [
        Summary.Value(tag=f"search/{name}", simple_value=value)
        for name, value in _scores(trial).items()
        if value is not None
    ]
    for status in Status:
        (run / f"events.out.tfevents.{status}").unlink(missing_ok=True)
    with replacing(path) as partial, partial.open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for summary in (hparams_pb(values, trial_id=trial.name), Summary(value=scalars)):
            writer.write(Event(wall_time=time.time(), summary=summary).SerializeToString())
