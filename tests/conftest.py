import os
import re
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest

from conceptry.utils.process import collect_garbage_less_often

# Before torch loads: tests share few cores, and the thread count decides a sum's last bits.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
# A variable of the launcher that runs the tests could stand in for one that conceptry forgot to set.
_LAUNCHERS = (
    r"(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_|ACCELERATE_|DS_|SLURM|SBATCH_|RAY_|GLOO_"
)
for name in [name for name in os.environ if re.match(_LAUNCHERS, name)]:
    del os.environ[name]


def pytest_configure(config):
    collect_garbage_less_often()
    # All other tests state what holds on a CPU, and start more ranks than a machine may have GPUs.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    from tests.tools.thrift import share_work_between_runs

    share_work_between_runs()


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker is left alone with one at the end."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    total = Counter(item.path for item in items)
    items.sort(key=lambda item: -slow[item.path] / total[item.path])


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["CONCEPTRY_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("user-data"))


@pytest.fixture(autouse=True)
def _environment_restored():
    """What one test's run exports must not reach the commands that the next one starts."""
    with patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The digits as shards. Shared, so copy them before changing anything."""
    from conceptry.shards.sources.benchmarks.digits import read_digits
    from conceptry.shards.writing.writer import write_shards

    folder = tmp_path_factory.mktemp("data") / "digits"
    write_shards(read_digits(), folder, workers=1, progress=False)
    return folder


@pytest.fixture(scope="session")
def worded(tmp_path_factory):
    """Half of the digits, with two categorical concepts around a binary one, gaps, and groups of three."""
    import numpy as np

    from conceptry.shards.format.source import Concept
    from conceptry.shards.sources.benchmarks.digits import read_digits
    from conceptry.shards.writing.writer import write_shards

    source, samples = read_digits(), []
    names = ["third::a", "third::b", "third::c", "loop", "size::low", "size::very_high"]
    for at, sample in enumerate(source.samples[::2]):
        values = np.float32([*np.eye(3)[sample.label % 3], sample.concepts[0], *np.eye(2)[sample.label // 5]])
        values[: 3 * (at % 7 == 0)] = np.nan
        label, group = None if at % 11 == 0 else sample.label, f"{sample.split}{at // 3}"
        samples.append(replace(sample, concepts=values, label=label, columns={"group": group}))
    concepts = [Concept(name=name, group=name.partition("::")[0]) for name in names]
    folder = tmp_path_factory.mktemp("data") / "worded"
    write_shards(replace(source, concepts=concepts, samples=samples), folder, workers=1, progress=False)
    return folder


@pytest.fixture(scope="session")
def screened(tmp_path_factory):
    """The digits as a screening task: an eight is a `Finding`, which is rare, and the first class."""
    from conceptry.shards.sources.benchmarks.digits import read_digits
    from conceptry.shards.writing.writer import write_shards

    source = read_digits()
    samples = [
        replace(sample, label=int(sample.label != 8), columns={"view": "lateral" if at % 4 else "frontal"})
        for at, sample in enumerate(source.samples)
    ]
    folder = tmp_path_factory.mktemp("data") / "screened"
    source = replace(source, classes=["Finding", "No Finding"], samples=samples)
    write_shards(source, folder, workers=1, progress=False)
    return folder
