"""Data with every kind of concept, and ways to read a case off a page."""

from dataclasses import replace

import numpy as np
import pytest

from conceptry.shards.format.source import Concept
from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards

WORDS = ["a", "=b", "1-2"]
NAMES = ["00{}", "{}e5", '=ann, "{}".png', "翼/{}.png"]  # a spreadsheet would change the first three


def write_clinic(folder):
    """A third of the digits in two classes, which follow from a grade."""
    source, samples = read_digits(), []
    for at, sample in enumerate(source.samples[::3]):
        grade = sample.label // 3
        values = np.float32(
            [*np.eye(3)[sample.label % 3], sample.concepts[0], grade, np.mean(sample.image) / 9]
        )
        values[: 3 * (at % 7 == 0)] = np.nan
        name = NAMES[at % len(NAMES)].format(at)
        samples.append(replace(sample, name=name, concepts=values, label=int(grade > 1)))
    concepts = [
        *(Concept(name=f"third::{word}", group="third") for word in WORDS),
        Concept(name="loop", group="loop"),
        Concept(name="grade", group="grade", kind="graded"),
        Concept(name="width", group="width", kind="continuous"),
    ]
    source = replace(source, concepts=concepts, classes=["healthy", "ill"], samples=samples)
    write_shards(source, folder, workers=1, progress=False)
    return folder


def image_named(shards, name):
    samples = ShardSet(shards).everything()
    return samples.image(list(samples.names).index(name))


def shown_probabilities(place):
    pairs = place.locator(".guess").evaluate_all(
        "rows => rows.map(row => [row.querySelector('bdi').textContent, Number(row.dataset.probability)])"
    )
    return dict(pairs)


def assert_shows(place, prediction):
    shown, expected = shown_probabilities(place), prediction.probabilities
    assert shown.keys() >= set(sorted(expected, key=expected.get)[-3:])
    assert shown == pytest.approx({name: expected[name] for name in shown}, abs=2e-5)
    assert place.locator(".guess.answer bdi").text_content() == prediction.label
    return shown
