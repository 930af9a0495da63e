"""What people watch during a run: a progress line, and TensorBoard's curves."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from conceptry.trainer.metrics.table import METRICS, Figures

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 30  # in a log file, where a bar cannot be redrawn
MOST_CLOCK_SKEW = 5  # seconds, between the nodes of two starts


class TrainingLogger:
    """Shows the losses and scores of the `steps` that this start takes. Only rank 0 has one."""

    def __init__(self, folder: Path, steps: range, steps_per_epoch: int) -> None:
        _wait_for_a_later_name(folder)
        # Points past the checkpoint belong to an attempt that was lost; `purge_step` hides them.
        self.writer = SummaryWriter(str(folder), purge_step=steps.start + 1, max_queue=1000, flush_secs=10)
        self.steps, self.steps_per_epoch = steps, steps_per_epoch
        self.started = time.perf_counter()
        self.last_line = -float("inf")
        self.validation = ""
        self.bar = None
        console = Console(stderr=True)
        if console.is_terminal and log.isEnabledFor(logging.INFO):
            columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}"))
            self.bar = Progress(*columns, console=console, refresh_per_second=2)
            self.task = self.bar.add_task("", total=steps.stop, completed=steps.start)
            self.bar.start()

    def trained(self, step: int, scalars: Mapping[str, float]) -> None:
        # As one event: each costs TensorBoard's thread a file operation and a checksum in pure Python.
        summary = Summary(
            value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        )
        self.writer.file_writer.add_summary(summary, step)  # type: ignore[attr-defined]
        now = time.perf_counter()
        if self.bar is None and now - self.last_line < SECONDS_BETWEEN_LINES and step < self.steps.stop:
            return
        self.last_line = now
        left = (now - self.started) / (step - self.steps.start) * (self.steps.stop - step)
        line = (
            f"epoch {-(-step // self.steps_per_epoch)}  loss {scalars['loss/total']:.3f}{self.validation}  "
            f"{scalars['speed/images_per_second']:,.0f} images/s  {timedelta(seconds=round(left))} left"
        )
        if self.bar is None:
            log.info("step %d/%d  %s", step, self.steps.stop, line)
        else:
            self.bar.update(self.task, completed=step, description=line)

    def scored(self, step: int, split: str, scores: Figures) -> None:
        for metric in METRICS.values():
            if (value := scores[metric.name]) is not None:
                self.writer.add_scalar(f"{split}/{metric.name}", value, step)
        self.validation = f"  {split} accuracy {scores['task_accuracy']:.3f}"
        sensitivity, specificity = scores["sensitivity"], scores["specificity"]
        if sensitivity is not None and specificity is not None:
            self.validation += f"  sensitivity {sensitivity:.2f}  specificity {specificity:.2f}"

    def close(self) -> None:
        if self.bar is not None:
            self.bar.stop()
        self.writer.close()


def _wait_for_a_later_name(folder: Path) -> None:
    """TensorBoard reads event files in the order of their names, which begin with a time in whole seconds.
    Read last, an earlier start's file would hide this one's points."""
    stamps = (file.name.split(".")[3] for file in folder.glob("events.out.tfevents.*"))
    newest = max(map(int, filter(str.isdecimal, stamps)), default=0)
    time.sleep(min(max(newest + 1 - time.time(), 0), MOST_CLOCK_SKEW))
