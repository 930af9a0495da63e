"""Times the audit and report of an EE-CBM with 112 and with 1,120 concepts, on random embeddings."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import conceptry
from conceptry.trainer.report.page import write_report

SAMPLES, CLASSES, WIDTH = 4000, 200, 512


def trained(folder, concepts):
    generator = np.random.RandomState(0)
    labels, bits = np.arange(SAMPLES) // 4 % CLASSES, generator.randint(2, size=(CLASSES, concepts))
    np.save(folder / "x.npy", generator.randn(CLASSES, WIDTH)[labels] + generator.randn(SAMPLES, WIDTH))
    splits = np.resize(["train", "val", "test", "test"], SAMPLES)
    heading = ",".join(["label", "split", *(f"c{at}" for at in range(concepts))])
    table = np.column_stack([labels, splits, bits[labels]])
    np.savetxt(folder / "table.csv", table, "%s", ",", header=heading, comments="")
    words = ["shard", "table", "table.csv", "--features", "x.npy", "--out", "shards"]
    subprocess.run([sys.executable, "-m", "conceptry", *words], cwd=folder, check=True, capture_output=True)
    keys = {"train.epochs": 1, "model.lambda_e": 0, "train.tensorboard_extras": False}
    conceptry.train(
        "cifar100-eecbm", keys | {"data.path": str(folder / "shards"), "run.dir": str(folder / "run")}
    )
    return folder / "run"


if __name__ == "__main__":
    seconds = {}
    for concepts in (2, 112, 1120):  # the first only loads what is imported late
        with tempfile.TemporaryDirectory() as folder:
            run = trained(Path(folder), concepts)
            start = time.process_time()
            write_report([run])
            seconds[concepts] = time.process_time() - start
    print(f"{seconds[112]:.1f} and {seconds[1120]:.1f} CPU seconds: {seconds[1120] / seconds[112]:.1f} times")
