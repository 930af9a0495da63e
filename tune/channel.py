"""How the search follows and halts a running trial. Imports no torch, so it starts fast as an actor."""

import threading
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    """Where a trial stands, in the words of `results.csv`."""

    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    STOPPED = "stopped"  # by ASHA
    DIVERGED = "diverged"
    FAILED = "failed"  # for a reason outside its setting, perhaps, so the next start tries it again


@dataclass(frozen=True)
class Outcome:
    """How a trial ended: why, if it did not complete, and otherwise its `metrics.json` and warnings."""

    status: Status  # PENDING if it was halted, and saved
    reason: str = ""
    metrics: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    crashed: bool = False  # by an unforeseen error, such as a CUDA fault, which spoils its process for good


class TrialChannel:
    """Shared by the threads of a one-worker trial; for several workers it is a Ray actor."""

    def __init__(self, judged: bool) -> None:
        self._judged, self._changed = judged, threading.Condition()
        self._news: dict[str, Any] = {}
        self._awaiting_verdict = self._halted = False
        self._outcome: Outcome | None = None

    def validated(self, epoch: int, scores: dict[str, Any]) -> bool:
        """Returns whether to halt. A judged trial waits here for the verdict."""
        with self._changed:
            self._news, self._awaiting_verdict = {"epoch": epoch, "val": scores}, self._judged
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._awaiting_verdict or self._halted)
            return self._halted

    def collect(self, timeout: float) -> tuple[dict[str, Any], Outcome | None]:
        """The latest validation, if there is a new one. Asking again tells a waiting trial to go on."""
        with self._changed:
            if not self._news:
                self._awaiting_verdict = False
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._outcome or (self._judged and self._news), timeout)
            news, self._news = self._news, {}
            return news, self._outcome

    def halt(self) -> None:
        with self._changed:
            self._halted = True
            self._changed.notify_all()

    def wait_for_end(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._halted or self._outcome)

    def finish(self, outcome: Outcome) -> None:
        """The first word counts: when one rank fails, the others fail because of it."""
        with self._changed:
            self._outcome = self._outcome or outcome
            self._changed.notify_all()
