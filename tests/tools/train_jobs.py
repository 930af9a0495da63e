"""`train_jobs.py COMMANDS`: one rank that runs each `conceptry train` of a JSON list in turn."""

import gc
import json
import sys

from conceptry.trainer.cli.main import app
from conceptry.trainer.distributed.ranks import join_ranks

if __name__ == "__main__":
    with join_ranks():
        for words in json.loads(sys.argv[1]):
            assert not app(["train", *words], standalone_mode=False)
            gc.collect()
            gc.freeze()  # DeepSpeed collects at every start, and would walk all that has been imported
