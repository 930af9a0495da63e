"""Checkpoints hold whole tensors by name, so any strategy and any number of ranks can resume from them."""

import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor

from conceptry.trainer.migrations.model import migrated_weights
from conceptry.trainer.runs.weights import read_tensors, write_tensors
from conceptry.utils.errors import DamagedFile

log = logging.getLogger(__name__)
FORMAT_VERSION = 3
CHECKPOINT_STEM = f"step-{'[0-9]' * 9}"  # as a glob pattern
_SECTIONS = ("network", "optimizer", "best")


@dataclass(frozen=True)
class TrainerState:
    """How far a run is. Data order, schedule and noise all follow from `step`."""

    step: int = 0
    best_step: int | None = None
    best_score: float | None = None
    best_threshold: float | None = None  # of the network at `best_step`
    best_corrected_threshold: float | None = None
    validations_without_gain: int = 0
    rate_cuts: int = 0  # under the plateau schedule


@dataclass(frozen=True)
class Checkpoint:
    """All that resuming needs, as whole tensors in host memory."""

    state: TrainerState
    network: dict[str, Tensor]
    optimizer: dict[str, Tensor]  # "<parameter>/<state>"
    best: dict[str, Tensor] = field(default_factory=dict)  # the network at `state.best_step`


def checkpoint_paths(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted(folder.glob(f"{CHECKPOINT_STEM}.safetensors"), reverse=True)


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    tensors = {
        f"{section}/{name}": tensor
        for section in _SECTIONS
        for name, tensor in getattr(checkpoint, section).items()
    }
    path = folder / f"step-{checkpoint.state.step:09d}.safetensors"
    write_tensors(path, tensors, {"position": asdict(checkpoint.state)}, FORMAT_VERSION)
    for old in checkpoint_paths(folder)[keep:]:
        old.unlink()


def load_checkpoint(path: Path) -> Checkpoint:
    tensors, record = read_tensors(path, FORMAT_VERSION)
    sections: dict[str, dict[str, Tensor]] = {section: {} for section in _SECTIONS}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        sections[section][name] = tensor
    for section in ("network", "best"):
        sections[section] = migrated_weights(sections[section], record["format_version"])
    return Checkpoint(TrainerState(**record["position"]), **sections)


def newest_whole_checkpoint(folder: Path) -> tuple[Path, Checkpoint] | None:
    """Damaged ones are renamed, so that they are neither lost nor counted among those kept."""
    paths = checkpoint_paths(folder)
    for path in paths:
        try:
            return path, load_checkpoint(path)
        except DamagedFile as error:
            fallback = "the start" if path == paths[-1] else "the checkpoint before it"
            log.warning("%s Falling back to %s.", error, fallback)
            path.replace(path.with_suffix(".damaged"))
    return None
