from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conceptry.utils.errors import UserError
from conceptry.utils.splits import draw_splits

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@quick
@given(st.lists(st.integers(4, 60), min_size=2, max_size=8), st.integers(0, 99))
def test_every_class_and_the_total_get_their_shares(sizes, seed):
    labels = [label for label, size in enumerate(sizes) for _ in range(size)]
    splits = draw_splits(labels, val=0.1, test=0.2, seed=seed)
    counts = Counter(zip(labels, splits, strict=True))
    for split, share in ("val", 0.1), ("test", 0.2):
        assert abs(splits.count(split) - share * len(labels)) <= 1.5
        assert all(abs(counts[label, split] - share * size) < 2 for label, size in enumerate(sizes))


@quick
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), max_size=80), st.integers(0, 99))
def test_groups_stay_whole_and_every_class_trains(pairs, seed):
    labels, groups = zip(*pairs, *((0, group) for group in range(40, 45)), strict=True)
    splits = draw_splits(labels, val=0.2, test=0.2, seed=seed, groups=groups)
    assert len(set(zip(groups, splits, strict=True))) == len(set(groups))
    assert {label for label, split in zip(labels, splits, strict=True) if split == "train"} == set(labels)
    assert set(splits) == {"train", "val", "test"}


def test_small_classes_still_fill_the_small_splits():
    splits = draw_splits([label for label in range(100) for _ in range(3)], val=0.1, test=0.2, seed=0)
    assert Counter(splits) == {"train": 210, "val": 30, "test": 60}


def test_too_little_data_is_refused():
    with pytest.raises(UserError, match="--val-fraction 0"):
        draw_splits([0, 1], val=0.1, seed=0)
    with pytest.raises(UserError, match="No samples are left"):
        draw_splits([0] * 9, val=0.5, test=0.5, seed=0)
