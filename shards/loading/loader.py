"""Serves a split's batches. What a sample looks like depends on seed and step, never on rank or worker."""

import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conceptry.shards.images.settings import Augmentation, Preprocessing
from conceptry.shards.loading.batch import Batch
from conceptry.shards.loading.image_batches import ImageInputs, Request
from conceptry.shards.loading.order import rank_slice, step_samples
from conceptry.shards.loading.rows import Rows, feature_rows, shared_array
from conceptry.shards.reader import Split
from conceptry.utils.errors import UserError
from conceptry.utils.workers import AHEAD, ordered_map

_GATHERED_ROWS = 2048

Batches = Generator[Batch, None, None]
Requests = Callable[[], Iterable[Request]]  # a function, because every worker lists them for itself


@dataclass(frozen=True)
class LoaderOptions:
    """How batches are made, and which rank's share of them is served."""

    preprocessing: Preprocessing
    batch_size: int  # over all ranks
    rank: int = 0
    world: int = 1
    workers: int = 0  # features need none, and ignore this
    pin_memory: bool = False  # where there is a GPU
    decode_device: torch.device | None = None  # decodes JPEGs and transforms; `inputs` arrive on it


def training_batches(
    split: Split,
    options: LoaderOptions,
    augmentation: Augmentation,
    *,
    seed: int,
    start_step: int,
    stop_step: int,
    micro_batches: int = 1,
) -> Batches:
    """This rank's share of each micro-batch of each step, across epochs. Close it to end the workers."""
    size = options.batch_size
    if size > len(split):
        raise UserError(
            f"The batch size is {size}, but the split '{split.name}' has only {len(split)} samples. "
            "Lower train.batch_size."
        )
    if size < micro_batches * options.world:
        raise UserError(
            f"A batch of {size} cannot be divided among {options.world} ranks and {micro_batches} "
            "micro-batches. Raise train.batch_size."
        )
    shares = []
    for micro_batch in range(micro_batches):
        part = range(size)[rank_slice(size, micro_batch, micro_batches)]
        share = part[rank_slice(len(part), options.rank, options.world)]
        shares.append(slice(share.start, share.stop))
    counts = split.shard_counts

    def requests() -> Iterator[Request]:
        for step, ids in step_samples(counts, size, seed, range(start_step, stop_step)):
            for share in shares:
                yield Request(ids[share], step)

    return _serve(split, options, requests, augmentation, seed)


def evaluation_batches(split: Split, options: LoaderOptions) -> Batches:
    """This rank's contiguous share of the split, in order and without augmentation. It may be empty."""
    return batches_in_order(split, options, [_rank_share(split, options)])


class RepeatedPass:
    """`evaluation_batches` each time that it is iterated to its end, from workers that stay until `close`."""

    def __init__(self, split: Split, options: LoaderOptions) -> None:
        self._split, self._reading = split, options
        self._stream: Batches | None = None

    def __iter__(self) -> Iterator[Batch]:
        split, options = self._split, self._reading
        requests = list(_in_order([_rank_share(split, options)], options))
        if not options.workers or not requests:
            return evaluation_batches(split, options)
        if self._stream is None:
            options = replace(options, workers=min(options.workers, len(requests)))
            self._stream = _serve(split, options, lambda: cycle(requests), Augmentation(), seed=0)
        return islice(self._stream, len(requests))

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None


def batches_in_order(split: Split, options: LoaderOptions, ranges: list[range]) -> Batches:
    """The samples of each range, without augmentation. No batch spans two ranges."""
    return _serve(split, options, partial(_in_order, ranges, options), Augmentation(), seed=0)


def _in_order(ranges: list[range], options: LoaderOptions) -> Iterator[Request]:
    size = _rank_batch_size(options)
    for ids in ranges:
        for start in ids[::size]:
            yield Request(np.arange(start, min(start + size, ids.stop), dtype=np.int64))


def _rank_share(split: Split, options: LoaderOptions) -> range:
    return range(len(split))[rank_slice(len(split), options.rank, options.world)]


def _rank_batch_size(options: LoaderOptions) -> int:
    return -(-options.batch_size // options.world)


def _serve(
    split: Split, options: LoaderOptions, requests: Requests, augmentation: Augmentation, seed: int
) -> Batches:
    pin = options.pin_memory and torch.cuda.is_available()
    if features := split.manifest.features:
        rows = feature_rows(split, features.width)
        batches = _gathered(
            split, rows, iter(requests()), max(1, _GATHERED_ROWS // _rank_batch_size(options))
        )
        return (_pinned(batch) for batch in batches) if pin else batches  # too quick to be worth a thread
    images = ImageInputs(split, options.preprocessing, augmentation, seed)
    if options.decode_device is not None:
        return _decoded_on(options.decode_device, split, images, requests, options.workers)
    if options.workers:
        batches = _from_workers(split, images, requests, options, _pinned if pin else _copied)
    else:
        batches = (_labelled(split, request.ids, images.load(request)) for request in requests())
        batches = (_pinned(batch) for batch in batches) if pin else batches
    return (
        _prefetched(batches, partial(torch.cuda.set_device, torch.cuda.current_device())) if pin else batches
    )


def _labelled(split: Split, ids: NDArray[np.int64], inputs: Tensor) -> Batch:
    return Batch(
        inputs,
        torch.from_numpy(split.concepts.take(ids, axis=0)),
        torch.from_numpy(split.known.take(ids, axis=0)),
        torch.from_numpy(split.labels[ids]),
        torch.from_numpy(ids.copy()),
    )


def _gathered(split: Split, rows: Rows, requests: Iterator[Request], count: int) -> Batches:
    """`count` batches in one gather: between two steps, the cold caches cost more than the copying."""
    while parts := [request.ids for request in islice(requests, count)]:
        ids, sizes = np.concatenate(parts), [len(part) for part in parts]
        whole = _labelled(split, ids, torch.from_numpy(rows(ids)))
        yield from map(Batch, *(tensor.split_with_sizes(sizes) for tensor in whole))


def _pinned(batch: Batch) -> Batch:
    return Batch(*(tensor.pin_memory() for tensor in batch))


def _copied(batch: Batch) -> Batch:
    return batch._replace(inputs=torch.from_numpy(batch.inputs.numpy().copy()))


def _from_workers(
    split: Split,
    images: ImageInputs,
    requests: Requests,
    options: LoaderOptions,
    copy: Callable[[Batch], Batch],
) -> Batches:
    """Workers write into a ring of shared buffers, so the only copy of the pixels is the one out of it."""
    ring = shared_array(
        (options.workers * AHEAD, _rank_batch_size(options), *images.sample_shape), images.dtype
    )

    def fill(job: tuple[int, Request]) -> tuple[int, NDArray[np.int64]]:
        torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
        number, request = job
        slot = number % len(ring)
        images.load(request, ring[slot, : len(request.ids)])
        return slot, request.ids

    with closing(ordered_map(fill, lambda: enumerate(requests()), options.workers)) as filled:
        for slot, ids in filled:
            yield copy(_labelled(split, ids, torch.from_numpy(ring[slot, : len(ids)])))


def _decoded_on(
    device: torch.device, split: Split, images: ImageInputs, requests: Requests, workers: int
) -> Batches:
    """Workers only read and check bytes: a forked process cannot use the GPU."""
    # Decoding waits for its stream. On one of its own, it does not wait for the training step.
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    with closing(
        ordered_map(lambda request: (request, split.payloads(request.ids)), requests, workers)
    ) as read:
        for request, payloads in read:
            with nullcontext() if side is None else torch.cuda.stream(side):
                inputs = images.load_on(device, request, payloads)
            if side is not None:
                torch.cuda.current_stream(device).wait_stream(side)
                inputs.record_stream(torch.cuda.current_stream(device))
            yield _labelled(split, request.ids, inputs)


def _prefetched(batches: Batches, prepare_thread: Callable[[], None]) -> Batches:
    """Runs `batches` one ahead on a thread, which takes the copy into pinned memory off the training loop."""
    ready: queue.Queue[Batch | Exception | None] = queue.Queue(maxsize=1)
    stop = threading.Event()

    def produce() -> None:
        outcome = None
        try:
            with closing(batches):
                prepare_thread()
                for batch in batches:
                    ready.put(batch)
                    if stop.is_set():
                        return
        except Exception as error:
            outcome = error
        if not stop.is_set():
            ready.put(outcome)

    first = next(batches, None)  # here, so that workers are not forked while this thread holds a lock
    if first is None:
        return
    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        yield first
        while (item := ready.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        stop.set()
        with suppress(queue.Empty):
            ready.get_nowait()  # makes room for the one `put` that may still come
        if not sys.is_finalizing():
            thread.join(timeout=5)  # a stalled read must not hold up a job that is saving and leaving
