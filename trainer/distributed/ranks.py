"""The processes of one job, and the little that they say to each other."""

import atexit
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from conceptry.shards.loading.order import rank_slice
from conceptry.shards.loading.retries import LONGEST_SECONDS
from conceptry.trainer.distributed.devices import choose_device, torch_settings
from conceptry.trainer.distributed.rendezvous import meet
from conceptry.trainer.internals.torch import default_timeout
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch

log = logging.getLogger(__name__)
T = TypeVar("T")
MOST_WORKERS = 64  # they decode more than any GPU takes, and each holds two batches
# How long ranks wait for one another. NCCL's ten minutes would end a job whose server has asked for pauses.
PATIENCE = timedelta(seconds=LONGEST_SECONDS, minutes=10)


@dataclass(frozen=True)
class Ranks:
    """This process's place in its job, and the collectives by which it talks to the others.

    Every rank must make the same collective calls in the same order. The default is a job of one process.
    """

    device: torch.device
    launch: Launch = Launch()  # noqa: RUF009  (immutable)
    # A gloo group for flags and objects, which must not make a GPU wait.
    control: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return self.launch.rank

    @property
    def world(self) -> int:
        return self.launch.world

    @property
    def is_main(self) -> bool:
        return self.launch.rank == 0

    def loader_workers(self, requested: int | None, *, images: bool) -> int:
        """Cached features need no workers, and on a CPU they would only take cores from the model."""
        if not images:
            return 0
        if requested is None:
            if self.device.type != "cuda":
                return 0
            if self.launch.cpus == 1 and self.is_main:
                log.warning(
                    "Each rank has one CPU and so no loader workers: the GPU will wait for its images. Under "
                    "SLURM, ask for more with --cpus-per-task."
                )
            return min(MOST_WORKERS, self.launch.cpus - 1)
        if "SLURM_JOB_ID" in os.environ and requested > self.launch.cpus:
            log.warning(
                "Using %d loader workers, not %d: a task has no more CPUs.", self.launch.cpus, requested
            )
            return self.launch.cpus
        return requested

    def barrier(self) -> None:
        if self.world > 1:
            dist.barrier(self.control)

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor([int(flag)]))) if self.world > 1 else flag

    def any_later(self, flag: bool) -> Callable[[], bool]:
        """Starts a vote without waiting for it. The function gives the outcome."""
        votes = torch.tensor([int(flag)])
        work: Any = dist.all_reduce(votes, group=self.control, async_op=True)

        def outcome() -> bool:
            work.wait()
            return bool(votes)

        return outcome

    def sum(self, values: Tensor) -> Tensor:
        """Over the ranks, in place, of a tensor on the CPU."""
        if self.world > 1:
            dist.all_reduce(values, group=self.control)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.world > 1:
            dist.broadcast_object_list(box, src=0, group=self.control)
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def collect(self, items: Iterable[T]) -> Iterator[T]:
        """Yields every rank's items on rank 0, in rank order and one at a time; nothing on the others."""
        if not self.is_main:
            finished = list(items)  # work while rank 0 does, not when it gets round to listening
            for item in [*finished, None]:
                dist.send_object_list([item], dst=0, group=self.control)
            return
        yield from items
        for source in range(1, self.world):
            while True:
                box: list[Any] = [None]
                dist.recv_object_list(box, src=source, group=self.control)
                if box[0] is None:
                    break
                yield box[0]

    def share(self, total: int) -> slice:
        return rank_slice(total, self.rank, self.world)

    def gather_rows(self, tensors: Sequence[Tensor], total: int) -> list[Tensor]:
        """From each rank's `share` of `total` rows to all of them, in one collective, with no gradient."""
        rows = len(tensors[0])
        columns = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in tensors]
        widths = [tensor.element_size() * tensor.shape[1:].numel() for tensor in tensors]
        longest = -(-total // self.world)
        sent = columns[0].new_zeros(longest, sum(widths))
        sent[:rows] = torch.cat(
            [part.view(rows, width) for part, width in zip(columns, widths, strict=True)], 1
        )
        received = list(sent.new_empty(self.world, *sent.shape))
        dist.all_gather(received, sent)
        shares = (rank_slice(total, rank, self.world) for rank in range(self.world))
        joined = torch.cat(
            [part[: share.stop - share.start] for part, share in zip(received, shares, strict=True)]
        )
        return [
            part.clone(memory_format=torch.contiguous_format)
            .view(tensor.dtype)
            .view(total, *tensor.shape[1:])
            for part, tensor in zip(joined.split(widths, dim=1), tensors, strict=True)
        ]


@contextmanager
def join_ranks(device_name: str = "auto", *, need_group: bool = False) -> Iterator[Ranks]:
    """Joins the launcher's ranks, or a process group that exists. `need_group` makes one for a lone rank."""
    launch = Launch.from_environment()
    if launch.world == 1 and {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys():
        log.warning("accelerate started one process only. Its --multi_gpu starts several, also on CPUs.")
    device = choose_device(device_name, launch.local_rank)
    with (
        torch_settings(device),
        default_timeout(PATIENCE),
        _process_group(device, launch, need_group) as ranks,
    ):
        yield ranks


@contextmanager
def _process_group(device: torch.device, launch: Launch, need_group: bool) -> Iterator[Ranks]:
    backend = "nccl" if device.type == "cuda" else "gloo"
    own_group = not dist.is_initialized() and launch.world > 1
    if own_group:
        # Imported later, it keeps the group in default arguments, and gloo's threads may abort the exit.
        import_module("torch.distributed.nn")
        with _killable():
            dist.init_process_group(backend, store=meet(launch), rank=launch.rank, world_size=launch.world)
    elif need_group and not dist.is_initialized():
        # This one stays, since DeepSpeed would take it up again in the process's next run.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (launch.rank, launch.world):
        raise UserError("torch.distributed's ranks disagree with RANK and WORLD_SIZE in the environment.")
    control: Any = (
        dist.new_group(backend="gloo") if launch.world > 1 and dist.get_backend() != "gloo" else None
    )
    ranks = Ranks(device, launch, control)
    if device.type == "cuda":
        require_own_gpus(ranks.all_gather(str(torch.cuda.get_device_properties(device).uuid)))
    yield ranks
    # Not after an error: closing the group would fail the other ranks before this one has said why.
    if own_group:
        dist.destroy_process_group()


def require_own_gpus(gpu_of_rank: Sequence[str]) -> None:
    if (distinct := len(set(gpu_of_rank))) < len(gpu_of_rank):
        raise UserError(
            f"{len(gpu_of_rank)} ranks would share {distinct} GPU(s), which NCCL does not allow. "
            "Start one rank for each GPU, or set train.device=cpu."
        )


@contextmanager
def _killable() -> Iterator[None]:
    """Python's handlers cannot run while torch waits for ranks, which may never come."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    previous = {number: signal.signal(number, signal.SIG_DFL) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
