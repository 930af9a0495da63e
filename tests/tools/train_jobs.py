"""One rank of `tests.running.run_on_ranks`."""

import gc
import json
import sys

from thrift import share_work_between_runs

from conceptry.trainer.config.loading import load_config
from conceptry.trainer.distributed.ranks import join_ranks
from conceptry.trainer.training.run import train

if __name__ == "__main__":
    share_work_between_runs()
    with join_ranks("cpu"):
        for preset, overrides in json.loads(sys.argv[1]):
            train(load_config(preset, {"train.device": "cpu"} | overrides))
            gc.collect()
            gc.freeze()  # what that run imported
