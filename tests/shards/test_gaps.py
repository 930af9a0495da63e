import json

import numpy as np
import pytest

from conceptry.shards.gaps import gap_signal
from tests.shards.data import sample, source_of, write
from tests.trainer.cli.commands import run_in_process


def test_gaps_in_one_class_give_the_accuracy_that_they_should():
    generator = np.random.default_rng(0)
    labels = generator.choice([-1, 0, 1, 2, 3], 4000, p=[0.1, 0.5, 0.25, 0.1, 0.05])
    known = np.ones((4000, 10), bool)
    known[(labels == 0) & (generator.random(4000) < 0.6), 2:] = False
    signal = gap_signal(known, labels)
    assert (signal.chance, signal.samples) == (0.25, (labels >= 0).sum())
    assert signal.balanced_accuracy == pytest.approx((0.6 + 1) / 4, abs=0.03)


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.97, 0.03], 1 / np.arange(1, 201)])
def test_gaps_at_random_say_nothing_even_if_each_patient_repeats_them(shares):
    alarms = 0
    for seed in range(60):
        generator = np.random.default_rng(seed)
        labels = generator.choice(len(shares), 300, p=shares / np.sum(shares))
        columns = generator.random((300, 12)) > 0.4, labels, np.arange(300)
        alarms += gap_signal(*(column.repeat(5, 0) for column in columns)) is not None
    assert alarms <= 1


def test_complete_concepts_and_too_few_samples_say_nothing():
    assert gap_signal(np.ones((50, 3), bool), np.arange(50) % 2) is None
    assert gap_signal(np.eye(4, dtype=bool), np.arange(4) % 2) is None
    assert gap_signal(np.eye(4, dtype=bool), np.full(4, -1)) is None


@pytest.mark.parametrize("telling", [True, False])
def test_inspect_says_so(tmp_path, capsys, telling):
    # The second concept is unknown in every third sample.
    write(source_of([sample(at, label=int(at % (3 if telling else 2) == 0)) for at in range(90)]), tmp_path)
    run_in_process(["inspect", tmp_path])
    assert ("The gaps in the concepts predict the label" in capsys.readouterr().out) == telling
    run_in_process(["inspect", tmp_path, "--json"])
    expected = {"balanced_accuracy": 1, "chance": 0.5, "samples": 90} if telling else None
    assert json.loads(capsys.readouterr().out)["gaps_predict_label"] == expected
