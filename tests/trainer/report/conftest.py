from dataclasses import replace

import pytest

from conceptry.shards.format.source import Concept
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards
from tests.trainer.report.making import CLASSES, CONCEPTS


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """A third of the digits under awkward names, with two concepts in a group and the last one graded."""
    source, out = read_digits(), tmp_path_factory.mktemp("data") / "awkward"
    groups, kinds = ["<b>", "<b>", *CONCEPTS[2:]], ["binary"] * 4 + ["graded"]
    concepts = [
        Concept(name=name, group=group, kind=kind)
        for name, group, kind in zip(CONCEPTS, groups, kinds, strict=True)
    ]
    source = replace(source, concepts=concepts, classes=CLASSES, samples=source.samples[::3])
    write_shards(source, out, workers=1, progress=False)
    return out
