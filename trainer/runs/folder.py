"""A run's folder: where each file lies, who may write there, and whether a command may resume it."""

import logging
import os
import shlex
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from conceptry.shards.reader import ShardSet
from conceptry.trainer.backbones.backbone import TimmRecord
from conceptry.trainer.config.changes import flat, refused_changes, settled_values
from conceptry.trainer.config.loading import view_config
from conceptry.trainer.config.schema import Config
from conceptry.trainer.config.stored import (
    CONFIG_FILE,
    RUN_FILE,
    RUN_VERSION,
    code_record,
    config_text,
    read_run_config,
)
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.network.plugins import PlugIn
from conceptry.trainer.network.trust import kept_copy, remember
from conceptry.trainer.runs.checkpoints import CHECKPOINT_STEM, Checkpoint, checkpoint_paths, save_checkpoint
from conceptry.trainer.runs.migrations.levels import with_levels
from conceptry.trainer.runs.migrations.origin import first_request
from conceptry.trainer.runs.weights import load_model, save_model
from conceptry.utils.errors import UserError
from conceptry.utils.files import json_text, locked, read_json, replacing, write_file, write_json

log = logging.getLogger(__name__)
FORMAT_VERSION, METRICS_VERSION = RUN_VERSION, 1
LOCK_PATIENCE = 2.0  # seconds; a job that was just killed may not have let go yet
# All that a run may replace, rename or delete. A folder that holds one of these and no run is not ours.
_WRITTEN = (
    CONFIG_FILE,
    "model.safetensors",
    "metrics.json",
    "trained-images.safetensors",
    f"checkpoints/{CHECKPOINT_STEM}.*",
    "tensorboard/events.out.tfevents.*",
    "tensorboard/projector_config.pbtxt",
    f"tensorboard/{'[0-9]' * 5}*",
    "audits/*.json",
)
# What a killed save leaves: our temporary files, and those of safetensors.
_LEFTOVERS = (
    *(f".{name}.*.partial" for name in (RUN_FILE, CONFIG_FILE, "metrics.json", "*.safetensors")),
    f"checkpoints/.{CHECKPOINT_STEM}.*.partial",
    f"checkpoints/.tmp{'[0-9A-Za-z]' * 6}",
)


class RunFolder:
    """A run's files. An export's folder has the model alone."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / CONFIG_FILE
        self.record_file = self.path / RUN_FILE
        self.model_file = self.path / "model.safetensors"
        self.metrics_file = self.path / "metrics.json"
        self.next_model_file = self.path / ".next-model.safetensors"  # while it is being scored
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"

    @property
    def finished(self) -> bool:
        return self.metrics_file.exists()

    def record(self) -> dict[str, Any]:
        """The data's fingerprint, and under `starts` the versions, hardware and layout of each start."""
        if not self.record_file.exists():
            raise UserError(f"{self.path} is not a run's folder: it has no {self.record_file.name}.")
        return read_json(self.record_file, FORMAT_VERSION)

    def config(self) -> Config:
        """Reading it imports no code."""
        self.record()
        return view_config(read_run_config(self.path))

    def timm_record(self, backbone: str) -> TimmRecord | None:
        stored = self.record().get("timm") if self.has_progress else None
        return TimmRecord.model_validate(stored) if stored and stored["name"] == backbone else None

    def metrics(self) -> dict[str, Any]:
        self.record()
        if not self.finished:
            raise UserError(f"The run in {self.path} has not finished. Its training command resumes it.")
        return read_json(self.metrics_file, METRICS_VERSION)

    def network(self, device: torch.device | str = "cpu", *, may_be_edited: bool = False) -> Network:
        if not self.model_file.exists():
            self.record()
            raise UserError(
                f"The run in {self.path} has saved no model yet. Its training command resumes it."
            )
        network = load_model(self.model_file, device, may_be_edited=may_be_edited)
        network.config = with_levels(network.config, self.local_shards)
        return network

    def local_shards(self) -> ShardSet | None:
        """Those that the run was trained on, if they still lie in their folder."""
        with suppress(UserError):
            if Path(data := self.config().data.path).is_dir():
                shards = ShardSet(data)
                if shards.manifest.fingerprint == self.record()["fingerprint"]:
                    return shards
        return None

    def finish(self, config: Config, metrics: Mapping[str, Any]) -> None:
        """Takes up `next_model_file`. An earlier result gives way only once all of the new one is on disk."""
        with replacing(self.config_file) as config_file, replacing(self.metrics_file) as metrics_file:
            config_file.write_bytes(config_text(config).encode())
            metrics_file.write_bytes(json_text({"format_version": METRICS_VERSION, **metrics}).encode())
            self.next_model_file.replace(self.model_file)

    def settled_values(self, config: Config) -> dict[str, Any]:
        """What the run goes on with, where its preset or a default has changed since it began."""
        if not self.has_progress:
            return {}
        stored = flat(self.config())
        began = first_request(self.record().get("origin"), stored, config)
        if settled := settled_values(stored, began, config):
            listed = ", ".join(f"{key}={value}" for key, value in settled.items())
            log.info("The run keeps %s, with which it began.", listed)
        return settled

    @property
    def has_progress(self) -> bool:
        """Whether a start has saved anything that a change of the config could spoil."""
        return self.record_file.exists() and bool(
            checkpoint_paths(self.checkpoints) or self.model_file.exists()
        )

    def check_resumable(self, config: Config, fingerprint: str) -> None:
        if not self.record_file.exists():
            for file in (file for pattern in _WRITTEN for file in self.path.glob(pattern)):
                raise UserError(
                    f"{file} is not a run's, and would be overwritten. Set run.dir to a new folder."
                )
            return
        if (stored_fingerprint := self.record().get("fingerprint")) is None:
            raise UserError(f"{self.record_file} is not a run's. Set run.dir to a new folder.")
        if self.finished and "best_step" not in read_json(self.metrics_file, METRICS_VERSION):
            raise UserError(f"{self.metrics_file} is not the run's, and would be overwritten. Move it away.")
        if not self.has_progress:
            return
        if changes := refused_changes(self.config(), config):
            raise UserError(
                f"{self.path} holds a run with another config:\n  " + "\n  ".join(changes) + "\n"
                "Set run.dir to a new folder, or undo the change to resume."
            )
        self.check_code(config.request.plug_in)
        if stored_fingerprint != fingerprint:
            raise UserError(
                f"The shards in {config.data.path} have changed since the run in {self.path} began "
                f"(fingerprint {stored_fingerprint[:12]} -> {fingerprint[:12]}). Set run.dir to a new folder."
            )

    def check_code(self, plug_in: PlugIn | None, folder_key: str = "run.dir") -> None:
        """Weights of one code must not go on under another, whoever trusts it."""
        if plug_in is None or not self.has_progress or (code := code_record(self.record())).fits(plug_in):
            return
        copy = kept_copy(plug_in.source, code)
        raise UserError(
            f"{code.changed_files(plug_in)} has changed since the run in {self.path} began. To train the new "
            f"code, set {folder_key} to a new folder. To resume, restore the earlier code"
            + (f", of which {shlex.quote(str(copy))} holds a copy." if copy else ".")
        )

    def begin(
        self, config: Config, fingerprint: str, timm: TimmRecord | None, start: Mapping[str, Any]
    ) -> None:
        """A finished run keeps its config, model and metrics while it is being lengthened."""
        earlier = self.record()["starts"] if self.record_file.exists() else []
        if plug_in := config.request.plug_in:
            remember(plug_in)
        if not self.model_file.exists():
            self.metrics_file.unlink(missing_ok=True)
        record = {
            "format_version": FORMAT_VERSION,
            "fingerprint": fingerprint,
            "origin": self.record().get("origin") if self.has_progress else config.request.record(),
            "timm": timm and timm.model_dump(),
            "code": plug_in and plug_in.digests,
            "starts": [*earlier, dict(start)],
        }
        write_json(self.record_file, record)
        if not self.finished:
            write_file(self.config_file, config_text(config))
        for leftover in (file for pattern in _LEFTOVERS for file in self.path.glob(pattern)):
            with suppress(OSError):  # someone else's folder, or a file that NFS still holds
                leftover.unlink()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out. A killed job's lock is taken over."""
        owner = self.path / ".lock-owner"
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / ".lock", LOCK_PATIENCE))
            except TimeoutError:
                holder = f" ({owner.read_text().strip()})" if owner.exists() else ""
                raise UserError(
                    f"Another job{holder} is training in {self.path}. "
                    "Wait for it to end, or set run.dir to a new folder."
                ) from None
            except OSError as error:
                raise UserError(f"run.dir={self.path} cannot be written: {error.strerror}.") from error
            write_file(owner, f"process {os.getpid()} on {socket.gethostname()}\n")
            yield


class CheckpointWriter:
    """Writes on a thread, so that training waits only for the copy to host memory."""

    def __init__(self, folder: RunFolder, network_config: NetworkConfig, keep: int) -> None:
        self.folder, self.network_config, self.keep = folder, network_config, keep
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.pending: Future[None] | None = None
        self.published_step: int | None = None

    def start(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self.pending = self.thread.submit(self._write, checkpoint)

    def wait(self) -> None:
        """Raises what the last save raised."""
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.result()

    def poll(self) -> None:
        if self.pending is not None and self.pending.done():
            self.wait()

    def close(self) -> None:
        self.thread.shutdown()

    def _write(self, checkpoint: Checkpoint) -> None:
        save_checkpoint(self.folder.checkpoints, checkpoint, self.keep)
        # An unfinished run can then be evaluated too.
        best_step = checkpoint.state.best_step
        if best_step is not None and best_step != self.published_step and not self.folder.finished:
            config, state = self.network_config, checkpoint.state
            if config.threshold is not None:
                config = config.with_threshold(state.best_threshold, state.best_corrected_threshold)
            save_model(self.folder.model_file, config, checkpoint.best, best_step)
            self.published_step = best_step
