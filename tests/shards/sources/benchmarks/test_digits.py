from collections import Counter, defaultdict

import numpy as np
from sklearn.datasets import load_digits

from conceptry.shards.sources.benchmarks.digits import read_digits
from tests.shards.sources.trees import labelled


def test_pixels_and_labels_are_scikit_learns():
    samples, digits = read_digits().samples, load_digits()
    assert [sample.label for sample in samples] == digits.target.tolist()
    assert np.abs(np.array([sample.image for sample in samples]) / 255 - digits.images / 16).max() < 0.002


def test_concepts_alone_cap_accuracy_near_six_in_ten():
    by_vector = defaultdict(Counter)
    for sample in read_digits().samples:
        by_vector[sample.concepts.tobytes()][sample.label] += 1
    assert 0.55 < sum(max(counts.values()) for counts in by_vector.values()) / 1797 < 0.62


def test_the_seed_decides_the_splits():
    assert labelled(read_digits(1)) == labelled(read_digits(1)) != labelled(read_digits(2))
