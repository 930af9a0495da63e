"""`python -m conceptry.tune.overhead data.path=FEATURES [KEY=VALUE ...]`: a search's cost beyond training.

Times a 24-trial grid twice on the same cores. First as bare trainings, back to back in one warm process a
core; then as the whole search command, with the start and end of Python and Ray. Prints JSON.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path

from conceptry.trainer.config.documents import parse_overrides
from conceptry.trainer.config.schema import Config
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.training.run import train
from conceptry.tune.run import prepare
from conceptry.tune.spec import load_spec
from conceptry.utils.console import reported_once
from conceptry.utils.launch import allocated_cpus
from conceptry.utils.process import keep_freed_memory

PRESET = "crbm-paper"
GRID = (
    "search.variants.bottleneck=null",
    "search.seeds=[0]",
    "search.space.model.disentangler.name=[none, decorrelation, club, hsic]",
    "train.device=cpu",
)


def _warm_up(config: Config, everyone_warm: Barrier) -> None:
    keep_freed_memory()  # as a trial does
    with tempfile.TemporaryDirectory() as folder:
        run, length = config.run.model_copy(update={"dir": folder}), {"max_steps": 2}
        train(config.model_copy(update={"run": run, "train": config.train.model_copy(update=length)}))
    everyone_warm.wait()


def _time_bare(configs: list[Config], processes: int) -> float:
    context = multiprocessing.get_context("spawn")
    warm = context.Barrier(processes)
    with ProcessPoolExecutor(processes, context, _warm_up, (configs[0], warm)) as pool:
        list(pool.map(time.sleep, [0] * processes))  # starts the processes, and returns once all are warm
        started = time.perf_counter()
        list(pool.map(train, configs))
        return time.perf_counter() - started


def _time_search(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-Pm", "conceptry", "search", PRESET, *arguments], stdout=2, check=True)
    return time.perf_counter() - started


def compare(overrides: list[str]) -> dict[str, float]:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        bare = prepare(load_spec(PRESET, parse_overrides([*GRID, *overrides, f"search.dir={scratch}/bare"])))
        with bare.opened():
            configs = [bare.config(group, trial) for group in bare.groups for trial in group.trials]
        bare_seconds = _time_bare(configs, allocated_cpus())
        search_seconds = _time_search([*GRID, *overrides, f"search.dir={scratch}/search"])
        same = sum(
            trial.run.metrics() == RunFolder(Path(scratch, "search/trials", trial.name)).metrics()
            for trial in bare.trials
        )
    return {
        "trials": len(configs),
        "trials_with_equal_metrics": same,
        "cores": allocated_cpus(),
        "bare_seconds": bare_seconds,
        "search_seconds": search_seconds,
        "ratio": search_seconds / bare_seconds,
    }


if __name__ == "__main__":
    with reported_once():
        print(json.dumps(compare(sys.argv[1:]), indent=2))
