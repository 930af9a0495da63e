"""Which samples a step takes, and their random numbers: pure functions of seed, step and manifest."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

WINDOW = 8192  # samples shuffled together: several shards, and few enough that a cache holds them
_SHARDS, _SAMPLES, _AUGMENTATION = range(3)  # independent random streams
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def steps_per_epoch(count: int, batch_size: int) -> int:
    """Whole batches only. The samples left over differ from epoch to epoch."""
    return count // batch_size


def rank_slice(size: int, rank: int, world: int) -> slice:
    """A rank's contiguous share. Sizes differ by at most one, and earlier ranks get the larger."""
    if not 0 <= rank < world:
        raise ValueError(f"rank {rank} is not among {world}")
    each, extra = divmod(size, world)
    start = rank * each + min(rank, extra)
    return slice(start, start + each + (rank < extra))


def epoch_order(
    shard_counts: Sequence[int], seed: int, epoch: int, window: int = WINDOW
) -> NDArray[np.int64]:
    """Every sample id once: the shards are shuffled, then the samples within each window."""
    starts = np.cumsum([0, *shard_counts])
    shards = np.argsort(_hashes((_SHARDS, seed, epoch), np.arange(len(shard_counts))))
    order = np.concatenate([np.arange(starts[shard], starts[shard + 1], dtype=np.int64) for shard in shards])
    # Windows of equal size: a short last one would hardly mix, and it supplies the samples left over.
    for ids in np.array_split(order, -(-len(order) // window)):
        ids[:] = ids[np.argsort(_hashes((_SAMPLES, seed, epoch), ids))]
    return order


def step_samples(
    shard_counts: Sequence[int], batch_size: int, seed: int, steps: range
) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each step with the ids of its global batch."""
    per_epoch = steps_per_epoch(sum(shard_counts), batch_size)
    ordered_epoch = None
    for step in steps:
        epoch, batch = divmod(step, per_epoch)
        if epoch != ordered_epoch:
            ordered_epoch, order = epoch, epoch_order(shard_counts, seed, epoch)
        yield step, order[batch * batch_size : (batch + 1) * batch_size]


def uniforms(seed: int, step: int, ids: NDArray[np.int64], count: int) -> NDArray[np.float64]:
    """(len(ids), count) numbers in [0, 1). A sample's row does not depend on the other samples."""
    states = _hashes((_AUGMENTATION, seed, step), ids)
    bits = _mix(states[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    return (bits >> np.uint64(11)) * 2.0**-53


def _hashes(key: tuple[int, ...], counters: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Distinct for distinct counters. Not NumPy's generators, whose streams may change between releases."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = _mix(state + _GOLDEN + np.uint64(int(part) % 2**64))
    return _mix(state + counters.astype(np.uint64) * _GOLDEN)


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function (Steele, Lea and Flood 2014), a bijection."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
