"""A trial in the processes that train it: one of Ray Tune's actors, or several ranks of Ray Train."""

import logging
import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import ray
import ray.train
import torch
from ray import tune
from ray.train.collective import broadcast_from_rank_zero

from conceptry.trainer.config.changes import with_values
from conceptry.trainer.config.schema import Config
from conceptry.trainer.distributed.ranks import MOST_WORKERS
from conceptry.trainer.metrics.table import Figures
from conceptry.trainer.network.trust import trusting_code
from conceptry.trainer.training.run import train
from conceptry.tune.channel import Outcome, Status, TrialChannel
from conceptry.tune.ray_internals import data_parallel_trainer
from conceptry.utils.errors import Diverged, Interrupted, UserError
from conceptry.utils.launch import RENDEZVOUS_FILE, Launch
from conceptry.utils.process import keep_freed_memory

log = logging.getLogger(__name__)

SECONDS_BETWEEN_REPORTS = 1.0  # the search can halt a trial only between two of them


@dataclass(frozen=True)
class TrialRequest:
    """What the search asks of a worker."""

    config: Config
    judged: bool  # ASHA decides after each validation whether it goes on
    workers: int
    cpus: int
    gpus: float
    trust_code: bool = False  # that of `train.init_from`


def run_trial(request: TrialRequest, channel: TrialChannel) -> Outcome:
    """Runs on every rank."""
    torch.set_num_threads(request.cpus)
    keep_freed_memory()
    config, stop, is_main = request.config, threading.Event(), Launch.from_environment().rank == 0
    if not request.gpus:  # Ray leaves all of a node's GPUs visible to a trial that asks for none
        config = with_values(config, {"train.device": "cpu"})
    elif config.train.workers is None:  # the default would count the whole node's CPUs
        config = with_values(config, {"train.workers": min(MOST_WORKERS, request.cpus - 1)})

    def listen() -> None:
        channel.wait_for_end()
        stop.set()

    def on_validation(epoch: int, scores: Figures) -> None:
        if is_main and channel.validated(epoch, dict(scores)):
            stop.set()

    if is_main:
        threading.Thread(target=listen, daemon=True).start()
    with _logged(Path(config.run.dir) / "train.log", is_main) as warnings, trusting_code(request.trust_code):
        try:
            run = train(config, on_validation=on_validation, stop=stop)
            return Outcome(Status.COMPLETED, "", run.metrics() if is_main else {}, tuple(warnings))
        except Interrupted:
            return Outcome(Status.PENDING)
        except Diverged as error:
            return Outcome(Status.DIVERGED, str(error))
        except UserError as error:
            return Outcome(Status.FAILED, str(error))
        except Exception as error:  # such as running out of memory; the other trials go on
            log.exception("The trial failed.")
            return Outcome(Status.FAILED, f"{type(error).__name__}: {error}", crashed=True)


@contextmanager
def _logged(path: Path, is_main: bool) -> Iterator[list[str]]:
    """Sends the run's messages to a file, and gives its warnings so that the search can pass them on."""
    warnings: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            warnings.append(record.getMessage())
        return is_main or record.levelno >= logging.WARNING

    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.addFilter(note)
    logger = logging.getLogger("conceptry")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield warnings
    finally:
        logger.removeHandler(handler)
        handler.close()


class TrialActor(tune.Trainable):
    """Trains on a thread, and reports from Tune's steps. It stays warm from one trial to the next, unless
    that one crashed."""

    spoiled = False

    def setup(self, config: dict[str, Any]) -> None:
        request: TrialRequest = config["request"]
        if request.workers == 1:
            os.environ.update(Launch().environment())  # a node started by srun must not pass for a rank
            self.channel = TrialChannel(request.judged)
        else:
            self.channel = remote_channel(request.judged)
        self.thread = threading.Thread(target=self._run, args=(request,), daemon=True)
        self.thread.start()

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        if self.spoiled:  # the search has the outcome by now, and Tune replaces an actor whose step fails
            raise RuntimeError("A trial crashed in this process, so it takes no other.")
        news, outcome = self.channel.collect(SECONDS_BETWEEN_REPORTS)
        if outcome is not None:
            self.thread.join()
            self.spoiled = outcome.crashed
        return {"news": news, "outcome": outcome, "done": outcome is not None and not self.spoiled}

    def halt(self) -> None:
        """The trial saves and ends. Tune's own way to stop one would not wait for the save."""
        self.channel.halt()

    def _run(self, request: TrialRequest) -> None:
        try:
            if request.workers == 1:
                self.channel.finish(run_trial(request, self.channel))
            else:
                train_on_ranks(request, self.channel)
        except BaseException as error:  # or the search would wait for this thread for ever
            self.channel.finish(Outcome(Status.FAILED, f"{type(error).__name__}: {error}", crashed=True))


class _Remote:
    """Calls an actor's methods as if they were local."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments: ray.get(getattr(self.actor, name).remote(*arguments))


def remote_channel(judged: bool) -> TrialChannel:
    return cast(TrialChannel, _Remote(ray.remote(num_cpus=0, max_concurrency=8)(TrialChannel).remote(judged)))


def train_on_ranks(request: TrialRequest, channel: TrialChannel) -> None:
    folder = Path(request.config.run.dir)
    folder.mkdir(parents=True, exist_ok=True)
    resources = {"CPU": request.cpus} | ({"GPU": 1} if request.gpus else {})
    with (
        tempfile.TemporaryDirectory(prefix=".ray-", dir=folder, ignore_cleanup_errors=True) as scratch,
        # Ranks on one machine meet in a file that needs locks, which the search's folder may lack.
        tempfile.TemporaryDirectory(prefix="conceptry-") as local,
    ):
        data_parallel_trainer(
            lambda: _run_rank(request, channel, local),
            scaling_config=ray.train.ScalingConfig(
                num_workers=request.workers, use_gpu=bool(request.gpus), resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(name=folder.name, storage_path=scratch),
        ).fit()


def _run_rank(request: TrialRequest, channel: TrialChannel, scratch: str) -> None:
    context = ray.train.get_context()
    launch = Launch(
        context.get_world_rank(), request.workers, context.get_local_rank(), context.get_local_world_size()
    )
    os.environ.update(launch.environment())
    os.environ.update(broadcast_from_rank_zero(_meeting_place(scratch) if launch.rank == 0 else None))
    outcome = run_trial(request, channel)
    if launch.rank == 0 or outcome.status is Status.FAILED:
        channel.finish(outcome)
    if outcome.status is Status.FAILED:
        raise RuntimeError(outcome.reason)  # so that Ray Train ends the ranks that wait for this one


def _meeting_place(scratch: str) -> dict[str, str]:
    ip = ray.util.get_node_ip_address()
    if ip == "127.0.0.1":
        return {RENDEZVOUS_FILE: f"{scratch}/rendezvous"}
    with socket.socket() as probe:
        probe.bind((ip, 0))
        return {"MASTER_ADDR": ip, "MASTER_PORT": str(probe.getsockname()[1])}
