"""What people watch: a live table or log lines on standard error, and the result on standard output."""

import logging
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from conceptry.trainer.metrics.table import METRICS, Figures
from conceptry.tune.channel import Status
from conceptry.tune.folder import SearchFolder
from conceptry.tune.trials import Group, Trial, candidates
from conceptry.utils.console import figure

log = logging.getLogger(__name__)
_ROWS = 12


class Display:
    """Shows a search's trials while they run, and its best settings at the end."""

    def __init__(self, folder: SearchFolder) -> None:
        self.folder, self.console = folder, Console(stderr=True)
        self.metrics = list(dict.fromkeys([*folder.spec.objective.metrics, "task_accuracy"]))

    @contextmanager
    def live(self) -> Iterator[None]:
        if not self.console.is_terminal:
            yield
            return
        with Live(
            console=self.console, get_renderable=self.trial_table, refresh_per_second=1, transient=True
        ):
            yield

    def ended(self, trial: Trial) -> None:
        if self.console.is_terminal:
            return
        scores = ", ".join(
            f"{name} {figure(trial.val.get(name), METRICS[name].format)}" for name in self.metrics
        )
        done = sum(other.ended for other in self.folder.trials)
        log.info("[%d/%d] %s %s: %s", done, self._total(), trial.name, trial.status, trial.reason or scores)

    def trial_table(self) -> Table:
        """The running trials, and below them the best so far."""
        groups = {trial: group for group in list(self.folder.groups) for trial in group.trials}
        running = [trial for trial in groups if trial.status is Status.RUNNING]
        completed = {trial: trial.val for trial in groups if trial.status is Status.COMPLETED}
        table = self._table("trial", "status", caption=f"{self.tally()}, of {self._total()}")
        for trial in [*running[:_ROWS], *self.folder.spec.objective.ranking(completed)[: _ROWS // 2]]:
            status = f"epoch {trial.epoch}" if trial in running else trial.status
            table.add_row(*self._cells([trial.name, status], groups[trial], trial.val))
        return table

    def tally(self) -> str:
        counts = Counter(trial.status for trial in self.folder.trials)
        return ", ".join(f"{counts[status]} {status}" for status in Status if counts[status]) or "starting"

    def conclude(self) -> None:
        folder, objective, console = self.folder, self.folder.spec.objective, Console()
        means, front = candidates(folder.groups), folder.front()
        shown = list(dict.fromkeys([*front, *objective.ranking(means)]))[: max(_ROWS, len(front))]
        seeds = len(folder.spec.options.seeds)
        caption = f"validation, mean of {seeds} seeds" if seeds > 1 else "validation"
        table = self._table("setting", "", caption=caption)
        for group in shown:
            mark = "best" if group in front[:1] else "front" if group in front else ""
            table.add_row(*self._cells([group.name, mark], group, means[group]))
        if not console.is_terminal:
            console.width = 200  # a log file need not wrap
        if shown:
            console.print(table)
        for trial in folder.trials:
            if trial.status in (Status.DIVERGED, Status.FAILED):
                print(f"{trial.name} {trial.status}: {trial.reason}")
        print(f"Trials: {self.tally()}. Each is a row of {folder.path / 'results.csv'}")
        if front:
            test = front[0].mean("test").get("task_accuracy")
            accuracy = "" if test is None else f", with a test accuracy of {test:.3f}"
            print(f"Best for {objective}: setting {front[0].name}{accuracy}.")
            seed = max(trial.seed for trial in front[0].trials) + 1
            place = folder.path / "retrained" / f"{front[0].name}-seed{seed}"
            words = str(folder.path / "best.yaml"), f"run.seed={seed}", f"run.dir={place}"
            print(f"Train it with another seed: conceptry train {shlex.join(words)}")
        elif means:
            why = "meets the constraints" if shown else "has all the metrics"
            print(f"No setting {why} of `{objective}`, so there is no best.yaml.")
        if folder.winners:
            print(f"Each variant's best, over its seeds: {folder.path / 'winners.csv'}")
        print(f"Curves: tensorboard --logdir {shlex.quote(str(folder.path))}")

    def _total(self) -> int:
        return len(self.folder.trials) + self.folder.settings_left * len(self.folder.spec.options.seeds)

    def _keys(self) -> list[str]:
        """A variant's name stands for its keys."""
        return list(self.folder.space.axes)

    def _table(self, *first: str, caption: str) -> Table:
        table = Table(
            *first, box=box.SIMPLE_HEAD, caption=Text(caption), pad_edge=False, collapse_padding=True
        )
        names = [key.removeprefix("model.").replace(".", "\n") for key in self._keys()]
        if any(self.folder.spec.variants):
            names.insert(0, "variant")
        for name in names:
            table.add_column(Text(name), overflow="fold")
        for name in self.metrics:
            table.add_column(name.replace("_", "\n"), justify="right")
        return table

    def _cells(self, first: Sequence[str], group: Group, scores: Figures) -> list[Text]:
        variant = [group.setting.variant] if any(self.folder.spec.variants) else []
        values = [_short(group.values.get(key, "")) for key in self._keys()]
        cells = (
            *first,
            *variant,
            *values,
            *(figure(scores.get(name), METRICS[name].format) for name in self.metrics),
        )
        return [Text(cell) for cell in cells]


def _short(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else "null" if value is None else str(value)
