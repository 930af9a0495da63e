"""Finds the runs that a report is about, and gives each its audit."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from conceptry.trainer.config.documents import flatten
from conceptry.trainer.distributed.devices import choose_device, torch_settings
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.evaluation.evaluate import FORMAT_VERSION as AUDIT_VERSION
from conceptry.trainer.evaluation.evaluate import Extras, audit_run, stored_audits
from conceptry.trainer.evaluation.results import RunAudit, Scores
from conceptry.trainer.metrics.table import Figures
from conceptry.trainer.report.searches import COMPLETED, SEARCH_FILE, Search
from conceptry.trainer.runs.folder import RunFolder
from conceptry.utils.console import progress_bar
from conceptry.utils.errors import DamagedFile, UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run, with its config and its scores."""

    folder: RunFolder
    config: dict[str, Any]  # by dotted key
    fingerprint: str
    split: str  # test, or val where the data has no test split
    validation: Figures
    scores: Scores  # the whole audit, unless that could not be computed
    other_data: list[RunAudit]

    @property
    def audit(self) -> RunAudit | None:
        return self.scores if isinstance(self.scores, RunAudit) else None

    @property
    def replicate(self) -> tuple[str, int]:
        """Its fold and seed, in which alone a setting's runs differ."""
        return self.config.get("data.fold") or "", self.config["run.seed"]

    @property
    def name(self) -> str:
        """Among its setting's runs."""
        fold, seed = self.replicate
        return f"seed {seed} on fold {fold}" if fold else f"seed {seed}"

    @property
    def images_fingerprint(self) -> str:
        """Runs on images and on any features of those images can be compared."""
        return self.value("data.images_fingerprint") or self.fingerprint

    def value(self, key: str) -> Any:
        """A figure of the audit by its dotted key; None if it is undefined or was not measured."""
        found: Any = self.scores
        for part in key.split("."):
            found = found.get(part) if isinstance(found, dict) else getattr(found, part, None)
        return found


class Remark(NamedTuple):
    """Why a run is left out, or lacks something."""

    folder: Path
    summary: str  # in words that may be passed on
    detail: str = ""  # an error's text, which may name paths and samples

    def __str__(self) -> str:
        return f"{self.folder}: {self.summary} {self.detail}".rstrip()


@dataclass
class Sources:
    """All that a report is about, and what it must say of the runs that it lacks."""

    runs: list[Run] = field(default_factory=list)
    searches: list[Search] = field(default_factory=list)
    left_out: list[Remark] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)


def gather(paths: Sequence[Path]) -> Sources:
    """Each path is a run, a search, or a folder with either somewhere below it."""
    sources, folders = Sources(), []
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. Give a run, a search or a folder of runs.")
        if not (found := list(_run_folders(path))):
            raise UserError(f"There is no run in {path} or below it. `conceptry train` makes one.")
        for folder in found:
            folders += _completed_trials(folder, sources) if (folder / SEARCH_FILE).exists() else [folder]
    distinct = {folder.resolve(): folder for folder in folders}.values()
    with (
        torch_settings(choose_device()),
        progress_bar("Auditing", len(distinct), shown=log.isEnabledFor(logging.INFO)) as advance,
    ):
        for folder in distinct:
            _add_run(RunFolder(folder), sources)
            advance(1)
    if not sources.runs:
        reasons = "".join(f"\n  {remark}" for remark in sources.left_out[:10])
        raise UserError(f"There is no finished run to report on.{reasons}")
    return sources


def _run_folders(root: Path) -> Iterator[Path]:
    visited = set()
    for parent, children, files in os.walk(root, followlinks=True):
        is_run = SEARCH_FILE in files or RunFolder(parent).record_file.name in files
        place = Path(parent).resolve()
        if is_run:
            yield Path(parent)
        if is_run or place in visited:
            children.clear()
        visited.add(place)
        children[:] = sorted(name for name in children if not name.startswith("."))


def _completed_trials(path: Path, sources: Sources) -> list[Path]:
    search = Search.read(path)
    sources.searches.append(search)
    trials = search.trials
    if winners := search.record.winners:  # the others are only listed, so their test scores stay unread
        trials = [
            trial for trial in trials if trial.name in winners or trial.status not in (COMPLETED, "stopped")
        ]
    sources.left_out += [
        Remark(trial.folder, f"Its status is {trial.status}.", trial.reason)
        for trial in trials
        if trial.status != COMPLETED
    ]
    completed = [trial.folder for trial in trials if trial.status == COMPLETED]
    return [*completed, *_run_folders(path / "retrained")]


def _add_run(folder: RunFolder, sources: Sources) -> None:
    """A run that cannot be read costs only its own row."""
    if folder.record_file.exists() and not folder.finished:
        sources.left_out.append(Remark(folder.path, "It has not finished. Its training command resumes it."))
        return
    try:
        metrics, fingerprint = folder.metrics(), folder.record()["fingerprint"]
        config = flatten(folder.config().model_dump(mode="json"))
        stored = stored_audits(folder) if folder.model_file.exists() else []
    except UserError as error:
        sources.left_out.append(Remark(folder.path, "It cannot be read.", str(error)))
        return
    split = "test" if metrics["test"] else "val"
    matching = [audit for audit in stored if (audit.split, audit.data.fingerprint) == (split, fingerprint)]
    try:
        is_current = matching and matching[0].format_version == AUDIT_VERSION
        audit: Scores | None = matching[0] if is_current else audit_run(folder, split, Ranks(choose_device()))
    except DamagedFile as error:
        sources.left_out.append(Remark(folder.path, "It cannot be read.", str(error)))
        return
    except UserError as error:
        kept = "an outdated audit" if matching else "its headline scores"
        sources.notes.append(Remark(folder.path, f"It has only {kept}.", str(error)))
        audit = matching[0] if matching else Scores.model_validate(metrics[split])
    assert audit is not None
    elsewhere = [other for other in stored if other.data.fingerprint != fingerprint]
    others = [current for other in elsewhere if (current := _renewed(other, folder, sources))]
    sources.runs.append(
        Run(folder, config, fingerprint, split, Scores.model_validate(metrics["val"]).metrics, audit, others)
    )


def _renewed(audit: RunAudit, folder: RunFolder, sources: Sources) -> RunAudit | None:
    """An audit on other data, computed again if its measures have changed since."""
    if audit.format_version == AUDIT_VERSION:
        return audit
    try:
        extras = Extras(rename=audit.data.renamed)
        return audit_run(folder, audit.split, Ranks(choose_device()), audit.data.location, extras=extras)
    except UserError as error:
        sources.notes.append(Remark(folder.path, "Its outdated audit on other data is left out.", str(error)))
        return None
