"""The training loop: steps, validation, checkpoints, and the ways to stop."""

import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conceptry.shards.loading.batch import Batch
from conceptry.shards.loading.loader import RepeatedPass, training_batches
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.evaluation.encoded import encode_batches
from conceptry.trainer.evaluation.scores import validation_figures
from conceptry.trainer.metrics.table import METRICS, Figures
from conceptry.trainer.runs.alignment import Alignment
from conceptry.trainer.runs.checkpoints import Checkpoint, TrainerState
from conceptry.trainer.runs.folder import CheckpointWriter
from conceptry.trainer.training.engine import Engine
from conceptry.trainer.training.logger import TrainingLogger
from conceptry.trainer.training.optimizer import Schedule
from conceptry.trainer.training.setup import RunSetup
from conceptry.trainer.training.threshold import choose_threshold
from conceptry.utils.errors import Diverged, Interrupted, UserError

# Called on every rank with the epoch and its validation scores. True from any rank ends the run there.
ValidationHook = Callable[[int, Figures], bool | None]


@dataclass(frozen=True)
class Outputs:
    """Where a run writes its curves and checkpoints. Only rank 0 has them."""

    logger: TrainingLogger
    checkpoints: CheckpointWriter


class Loop:
    """Takes a run from `start`, or from step 0, to its last step. Every rank runs one.

    The engine takes each step; the loop decides when to log, validate, save and stop. `state` is the
    position that a checkpoint stores, and `best` holds, on rank 0, the weights that validation has chosen.
    """

    def __init__(
        self, setup: RunSetup, engine: Engine, outputs: Outputs | None, start: Checkpoint | None
    ) -> None:
        self.setup, self.engine, self.outputs = setup, engine, outputs
        self.config, self.ranks = setup.config.train, engine.ranks
        self.state = start.state if start else TrainerState()
        self.best = start.best if start else {}
        self.saved_step = self.state.step
        self.stored_optimizer = start.optimizer if start else None
        encoder_steps = engine.network.model.encoder_epochs * setup.steps_per_epoch
        self.schedule = Schedule(self.config, setup.scheduled_steps, encoder_steps)
        engine.loss.scheduled_steps = setup.scheduled_steps
        self.meter = LossMeter(self.config.batch_size, self.ranks, engine.loss.row_share)
        self.validation = RepeatedPass(setup.shards.split("val"), setup.loader_options)
        self.stop_vote: Callable[[], bool] = lambda: False

    def run(self, stop: threading.Event, on_validation: ValidationHook | None) -> None:
        """Returns at the last step, or when validation ends the run. `stop` makes it save and raise."""
        config, setup, meter = self.config, self.setup, self.meter
        if self._out_of_patience():
            return
        validation_period = config.validate_every * setup.steps_per_epoch
        last_step = setup.last_step
        first_step = step = self.state.step
        with closing(self._batches()) as stream:
            for batches in stream:
                # At least one step, or a job that is always signalled as it starts would never end.
                if self._agreed_to_stop(stop) and step > first_step:
                    self._interrupt(step)
                if self.stored_optimizer is not None:
                    self.engine.resume(self.stored_optimizer, batches, step)
                    self.stored_optimizer = None
                head_only = 0 < self.schedule.encoder_steps <= step
                terms = self.engine.step(
                    batches, step, self.schedule.rates(step, self.state.rate_cuts), head_only=head_only
                )
                meter.terms.append(terms)
                meter.weights.append(self.engine.loss.term_weights)
                step += 1
                if step % config.log_every == 0:
                    self._log(step)
                ended = step % validation_period == 0 and self._validate(step, on_validation)
                if ended or step == last_step or step % config.checkpoint_every == 0:
                    self._save(step)
                if ended:
                    break
        self.stop_vote()  # leaves no collective under way

    def _agreed_to_stop(self, stop: threading.Event) -> bool:
        """Ranks read the vote that they began a step ago, so that none waits for another."""
        if self.ranks.world == 1:
            return stop.is_set()
        if not (agreed := self.stop_vote()):
            self.stop_vote = self.ranks.any_later(stop.is_set())
        return agreed

    def chosen_weights(self) -> tuple[dict[str, Tensor], int]:
        """The best weights on rank 0, and their step.

        A run that ends between validations gets one more. That one stays out of the checkpoint, so the
        run, if lengthened, chooses as an unbroken one would.
        """
        state = self.state
        validated = state.step % (self.config.validate_every * self.setup.steps_per_epoch) == 0
        if not validated or state.best_step is None:
            state = after_validation(state, self._score(state.step), self.setup)
            if state.best_step == state.step:
                return self.engine.network_state(), state.step
        assert state.best_step is not None
        return self.best, state.best_step

    def _batches(self) -> Generator[list[Batch], None, None]:
        setup, device, parts = self.setup, self.ranks.device, self.config.accumulation
        align = Alignment.between(setup.shards, setup.network_config.task)
        stream = training_batches(
            setup.shards.split("train"),
            setup.loader_options,
            setup.config.data.augment,
            seed=setup.config.run.seed,
            start_step=self.state.step,
            stop_step=setup.last_step,
            micro_batches=parts,
        )
        with closing(stream):
            for _ in range(self.state.step, setup.last_step):
                asked = time.perf_counter()
                batches = [align(next(stream)) for _ in range(parts)]
                self.meter.waited += time.perf_counter() - asked
                yield batches if device.type == "cpu" else [batch.to(device) for batch in batches]

    def _log(self, step: int) -> None:
        """Also checks that the losses are finite, so it comes before any validation or save."""
        self.state = replace(self.state, step=step)
        if not self.meter.terms:
            return
        engine = self.engine
        scalars = self.meter.close(step, engine.loss.term_names)
        if self.outputs is not None:
            rates = self.schedule.rates(step - 1, self.state.rate_cuts)
            for group in engine.optimizer.param_groups:
                scalars[f"learning_rate/{group['role']}"] = rates[group["role"]]
            self.outputs.logger.trained(step, scalars)
            self.outputs.checkpoints.poll()

    def _score(self, step: int) -> Figures:
        with self.engine.whole_network() as network:
            shards = self.setup.shards
            encoded = encode_batches(network, shards, len(shards.split("val")), self.validation, self.ranks)
            if encoded is not None and self.setup.threshold_rule:
                choose_threshold(network, self.setup.threshold_rule, encoded)
            scores = self.ranks.broadcast(
                {} if encoded is None else validation_figures(network, encoded, self.setup.reference)
            )
        if scores["task_loss"] is None:
            raise Diverged(f"After step {step} the model's outputs on the validation split are not finite.")
        if self.outputs is not None:
            self.outputs.logger.scored(step, "val", scores)
        return scores

    def _validate(self, step: int, on_validation: ValidationHook | None) -> bool:
        """Returns whether the run ends here."""
        self._log(step)
        scores = self._score(step)
        if step > self.schedule.encoder_steps:  # before that the head is untrained
            self.state = after_validation(self.state, scores, self.setup)
            waited = self.state.validations_without_gain
            if self.config.schedule == "plateau" and waited and waited % self.config.plateau_patience == 0:
                self.state = replace(self.state, rate_cuts=self.state.rate_cuts + 1)
            if self.state.best_step == step:
                self.best = self.engine.network_state()
        else:
            scores = dict.fromkeys(scores)  # so that a search does not judge the run yet
        told_to_end = on_validation is not None and on_validation(step // self.setup.steps_per_epoch, scores)
        self.meter.restart_clock()
        return self.ranks.any(bool(told_to_end)) or self._out_of_patience()

    def _out_of_patience(self) -> bool:
        patience = self.config.patience
        return patience is not None and self.state.validations_without_gain >= patience

    def _save(self, step: int) -> None:
        self._log(step)
        checkpoint = Checkpoint(
            self.state, self.engine.network_state(), self.engine.optimizer_state(), self.best
        )
        # A finite loss can still have a gradient that is not, and that must not displace a good checkpoint.
        tensors = checkpoint.network | checkpoint.optimizer
        non_finite = self.ranks.broadcast(
            [name for name, value in tensors.items() if not value.isfinite().all()]
        )
        if non_finite:
            raise Diverged(f"After step {step} {non_finite[0]} is not finite.")
        if self.outputs is not None:
            self.outputs.logger.writer.flush()  # or a kill could leave a gap in the curves before this step
            self.outputs.checkpoints.start(checkpoint)
        self.saved_step = step

    def _interrupt(self, step: int) -> None:
        if step > self.saved_step:
            self._save(step)
        if self.outputs is not None:
            self.outputs.checkpoints.wait()
        self.ranks.barrier()
        raise Interrupted(f"Stopped by a signal, and saved at step {step}. The same command resumes the run.")


class LossMeter:
    """The loss terms since the last log. They stay on the device, so that no step waits for its own."""

    def __init__(self, batch_size: int, ranks: Ranks, row_share: float) -> None:
        self.batch_size, self.ranks, self.row_share = batch_size, ranks, row_share
        self.terms: list[Tensor] = []
        self.weights: list[list[float]] = []
        self.restart_clock()

    def restart_clock(self) -> None:
        self.opened = time.perf_counter()
        self.waited = 0.0

    def close(self, step: int, names: Sequence[str]) -> dict[str, float]:
        """The means, by TensorBoard tag, of the steps up to `step`. Every rank gets the same sums, so all
        of them raise together if a term is not finite."""
        terms = self.ranks.sum(torch.stack(self.terms).cpu().double() * self.row_share)
        seconds = time.perf_counter() - self.opened
        if not (finite := terms.isfinite()).all():
            row = int((~finite).any(1).nonzero()[0])
            bad = [
                f"'{name}' is {value}"
                for name, value in zip(names, terms[row].tolist(), strict=True)
                if not math.isfinite(value)
            ]
            raise Diverged(f"At step {step - len(terms) + row + 1} the loss term {', '.join(bad)}.")
        means = dict(zip(names, terms.mean(0).tolist(), strict=True))
        scalars = {
            "loss/total": float((terms * terms.new_tensor(self.weights)).sum(1).mean()),
            **{name if "/" in name else f"loss/{name}": mean for name, mean in means.items()},
            "speed/images_per_second": len(terms) * self.batch_size / seconds,
            "speed/data_wait_share": self.waited / seconds,
        }
        self.terms, self.weights = [], []
        self.restart_clock()
        return scalars


def after_validation(state: TrainerState, scores: Figures, setup: RunSetup) -> TrainerState:
    """Chooses the weights to keep. A tie goes to the later ones, but is no gain for early stopping.

    `last` always keeps the latest weights, and early stopping then watches the metric of `auto`.
    """
    monitor, metric = setup.config.train.monitor, METRICS[setup.watched_metric]
    if (value := scores[metric.name]) is None:
        raise UserError(
            f"train.monitor={monitor} is undefined on this validation split. Choose another metric."
        )
    score = value if metric.direction == "max" else -value
    keeping = replace(
        state,
        best_step=state.step,
        best_threshold=scores["threshold"],
        best_corrected_threshold=scores["corrected_threshold"],
    )
    if state.best_score is None or score > state.best_score:
        return replace(keeping, best_score=score, validations_without_gain=0)
    return replace(
        keeping if monitor == "last" or score == state.best_score else state,
        validations_without_gain=state.validations_without_gain + 1,
    )
