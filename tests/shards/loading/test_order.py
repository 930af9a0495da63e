import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from conceptry.shards.loading.order import (
    _mix,
    epoch_order,
    rank_slice,
    step_samples,
    steps_per_epoch,
    uniforms,
)

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
shard_counts = st.lists(st.integers(1, 40), min_size=1, max_size=8)
seeds = st.integers(-(2**63), 2**64)


@quick
@given(shard_counts, seeds, st.integers(0, 10**9), st.integers(1, 100))
def test_an_epoch_has_each_sample_once(counts, seed, epoch, window):
    assert sorted(epoch_order(counts, seed, epoch, window)) == list(range(sum(counts)))


@quick
@given(st.integers(0, 200), st.integers(1, 20))
def test_ranks_tile_a_batch_with_the_larger_shares_first(size, world):
    shares = [range(size)[rank_slice(size, rank, world)] for rank in range(world)]
    sizes = [len(share) for share in shares]
    assert [at for share in shares for at in share] == list(range(size))
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] - sizes[-1] <= 1


@quick
@given(shard_counts, seeds, st.data())
def test_steps_walk_the_epochs_and_resume_anywhere(counts, seed, data):
    size = data.draw(st.integers(1, sum(counts)))
    per_epoch = steps_per_epoch(sum(counts), size)
    whole = [ids.tolist() for _, ids in step_samples(counts, size, seed, range(2 * per_epoch))]
    for epoch in range(2):
        seen = [at for ids in whole[epoch * per_epoch :][:per_epoch] for at in ids]
        assert seen == epoch_order(counts, seed, epoch)[: per_epoch * size].tolist()
    start = data.draw(st.integers(0, 2 * per_epoch))
    assert [
        ids.tolist() for _, ids in step_samples(counts, size, seed, range(start, 2 * per_epoch))
    ] == whole[start:]


def test_a_window_touches_few_shards_and_mixes_them():
    for window in epoch_order([100] * 40, 0, 0, window=400).reshape(-1, 400):
        assert len(set(window // 100)) == len(set(window[:100] // 100)) == 4


def test_seed_and_epoch_are_not_interchangeable():
    assert (
        len({epoch_order([30, 30], seed, epoch).tobytes() for seed in range(4) for epoch in range(4)}) == 16
    )


def test_every_sample_is_as_likely_to_be_left_over():
    last = [epoch_order([7, 7, 7], 0, epoch, window=10)[-1] for epoch in range(1000)]
    assert stats.chisquare(np.bincount(last, minlength=21)).pvalue > 0.001


def test_the_hash_is_splitmix64():
    states = np.array([0x9E3779B97F4A7C15, 2 * 0x9E3779B97F4A7C15 % 2**64], np.uint64)
    assert _mix(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]  # its first outputs for seed 0


def test_random_numbers_are_uniform_independent_and_keyed_by_sample():
    ids = np.arange(5000)
    numbers = np.hstack(
        [
            uniforms(0, 0, ids, 3),
            uniforms(0, 1, ids, 3),
            uniforms(1, 0, ids, 3),
            uniforms(0, 0, ids + 5000, 3),
        ]
    )
    assert stats.kstest(numbers.ravel(), "uniform").pvalue > 0.001
    assert np.abs(np.corrcoef(numbers.T) - np.eye(12)).max() < 0.06
    assert np.array_equal(uniforms(0, 0, np.array([9, 4]), 3), numbers[[9, 4], :3])
