"""Hands a search's trials to Ray Tune, and records what comes back."""

import logging
import shutil
import threading
import time
from concurrent.futures import Future, wait
from contextvars import copy_context
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from conceptry.trainer.network.trust import code_is_trusted
from conceptry.tune.channel import Outcome, Status
from conceptry.tune.cluster import count_slots, live_nodes
from conceptry.tune.display import Display
from conceptry.tune.features import SharedFeatures
from conceptry.tune.folder import SearchFolder
from conceptry.tune.ray_internals import actor_of
from conceptry.tune.results import write_results
from conceptry.tune.spec import Spec
from conceptry.tune.trials import Group, Trial
from conceptry.tune.worker import TrialActor, TrialRequest
from conceptry.utils.files import write_file
from conceptry.utils.process import environment

log = logging.getLogger(__name__)
_SECONDS_BETWEEN_UPDATES = 5
_SECONDS_BETWEEN_WAKINGS = 0.1
_TUNE_SETTINGS = {
    # The trials' folders hold everything, so Tune need neither log nor save its own state.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_WARN_THRESHOLD_S": "1000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}
# Missing a constraint by 0.001 costs as much as the whole range of an accuracy.
_PENALTY = 1000
_MOST_EPOCHS = 10**6


class Dispatcher(tune.Callback):
    """Decides which trial starts next and which halts. Tune calls it on one thread."""

    def __init__(self, folder: SearchFolder, features: SharedFeatures, gpus: float, display: Display) -> None:
        self.folder, self.features, self.gpus, self.display = folder, features, gpus, display
        self.resources = folder.spec.options.resources
        self.halving = AshaScheduler(folder.spec, folder.trials) if folder.spec.halving else None
        self.active: dict[str, tuple[Trial, TrialRequest]] = {}  # by Tune's id
        self.stop = threading.Event()
        self._warned: set[str] = set()
        self._results_stale = False
        self._count_slots()

    def run(self, stop: threading.Event) -> None:
        """Returns when every trial has ended or, once `stop` is set, has saved."""
        self.stop = stop
        finished: Future[None] = Future()

        def fit() -> None:
            try:
                self._fit()
                finished.set_result(None)
            except BaseException as error:
                finished.set_exception(error)

        # On the main thread, Tune would take over SIGINT and SIGUSR1 and end trials unsaved.
        with environment(_TUNE_SETTINGS | {"TUNE_MAX_PENDING_TRIALS_PG": str(self.slots)}):
            threading.Thread(target=copy_context().run, args=(fit,), daemon=True).start()
            # Any of Ray's threads may take a signal, but its handler runs only once this one wakes.
            while wait([finished], _SECONDS_BETWEEN_WAKINGS).not_done:
                pass
            finished.result()

    def _fit(self) -> None:
        scratch = self.folder.path / ".ray"
        shutil.rmtree(scratch, ignore_errors=True)
        # With several workers, the actor only starts Ray Train, and must not take a CPU from them.
        bundle = (
            {"CPU": self.resources.cpus, "GPU": self.gpus}
            if self.resources.workers == 1
            else {"memory": 2**20}
        )
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # failures are reported with their trial
        try:
            tune.run(
                TrialActor,
                name="search",
                storage_path=str(scratch),
                search_alg=_Source(self),
                num_samples=-1,
                resources_per_trial=tune.PlacementGroupFactory([bundle]),
                reuse_actors=True,
                callbacks=[self],
                trial_dirname_creator=lambda trial: trial.trial_id,
                raise_on_failed_trial=False,
                verbose=0,
            )
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def next_request(self, tune_id: str) -> TrialRequest | None:
        if len(self.active) >= self.slots or self.stop.is_set():
            return None
        if not (ready := self._ready()) and self.folder.grow():
            self.folder.save()
            ready = self._ready()
        if not ready:
            self.folder.plan_retraining()
            ready = self._ready()
        if not ready:
            return None
        group, trial = ready
        config = self.features.substitute(self.folder.config(group, trial))
        judged = self.halving is not None and trial is group.seeds[0]
        workers, cpus = self.resources.workers, self.resources.cpus
        request = TrialRequest(config, judged, workers, cpus, self.gpus, code_is_trusted())
        trial.status, self.active[tune_id] = Status.RUNNING, (trial, request)
        return request

    @property
    def has_more(self) -> bool:
        waiting = any(trial.status is Status.PENDING for trial in self.folder.trials)
        return not self.stop.is_set() and (
            waiting or self.folder.settings_left > 0 or self.folder.retraining_due
        )

    def _ready(self) -> tuple[Group, Trial] | None:
        for group in self.folder.groups:
            on_probation = self.halving is not None and not group.seeds[0].ended
            for trial in group.trials[: 1 if on_probation else None]:
                if trial.status is Status.PENDING:
                    return group, trial
        return None

    def _count_slots(self) -> None:
        self.slots = count_slots(live_nodes(), self.resources.workers, self.resources.cpus, self.gpus)
        self._counted = time.monotonic()

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if time.monotonic() - self._counted > _SECONDS_BETWEEN_UPDATES:
            self._count_slots()  # nodes may have come or gone
            if self._results_stale:
                write_results(self.folder, self.features)
                self._results_stale = False

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: Any, **info: Any
    ) -> None:
        search_trial, request = self.active[trial.trial_id]
        if result["news"] and search_trial.status is Status.RUNNING:
            search_trial.epoch, search_trial.val = result["news"]["epoch"], result["news"]["val"]
            if (
                self.halving is not None
                and request.judged
                and search_trial.epoch < request.config.train.epochs
            ):
                if self.halving.should_stop(search_trial):
                    search_trial.status, search_trial.reason = (
                        Status.STOPPED,
                        f"ASHA stopped it after epoch {search_trial.epoch}.",
                    )
                search_trial.save()
        if result["outcome"] is not None:
            self._end(trial.trial_id, result["outcome"])
        elif search_trial.status is Status.STOPPED or self.stop.is_set():
            actor_of(trial).halt.remote()

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if trial.trial_id not in self.active:
            return
        run = self.active[trial.trial_id][0].run.path
        reason = "Its process was killed or could not start."
        if trial.error_file and Path(trial.error_file).exists():
            write_file(run / "ray-error.log", Path(trial.error_file).read_text(errors="replace"))
            reason += " Ray's account is in the trial's ray-error.log."
        self._end(trial.trial_id, Outcome(Status.PENDING if self.stop.is_set() else Status.FAILED, reason))

    def _end(self, tune_id: str, outcome: Outcome) -> None:
        trial, _ = self.active.pop(tune_id)
        for warning in set(outcome.warnings) - self._warned:
            log.warning("%s: %s", trial.name, warning)
        self._warned |= set(outcome.warnings)
        if outcome.status is Status.COMPLETED:
            trial.complete(outcome.metrics)
        elif trial.status is not Status.STOPPED:
            trial.status, trial.reason = outcome.status, outcome.reason
        if trial.ended:
            trial.save()
            self.display.ended(trial)
        self._results_stale = True


class _Source(Searcher):
    """Gives Tune the dispatcher's trials. It has no state of its own to save."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if request := self.dispatcher.next_request(trial_id):
            return {"request": request}
        return None if self.dispatcher.has_more else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class AshaScheduler:
    """Asks Ray's ASHA which trials to stop. It replays the trials' stored curves, so a search can resume."""

    def __init__(self, spec: Spec, trials: list[Trial]) -> None:
        asha, self.objective = spec.options.asha, spec.objective
        self.scheduler = ASHAScheduler(
            time_attr="epoch",
            metric="score",
            mode="max",
            max_t=_MOST_EPOCHS,
            grace_period=asha.grace_epochs,
            reduction_factor=asha.reduction,
            stop_last_trials=False,
        )
        for trial in trials:
            for epoch, score in trial.curve:
                self._record(trial, epoch, score)

    def should_stop(self, trial: Trial) -> bool:
        """Judges the trial's latest validation, unless it has been judged before a restart."""
        verdict = self.objective.judge(trial.val)
        if verdict is None or (trial.curve and trial.epoch <= trial.curve[-1][0]):
            return False
        (gain,), excess = verdict
        trial.curve.append((trial.epoch, gain - _PENALTY * excess))
        return self._record(trial, *trial.curve[-1])

    def _record(self, trial: Trial, epoch: int, score: float) -> bool:
        known = SimpleNamespace(trial_id=trial.name)
        self.scheduler.on_trial_add(None, known)
        decision = self.scheduler.on_trial_result(None, known, {"epoch": epoch, "score": score})
        return bool(decision == self.scheduler.STOP)
