"""large_audit.py SAMPLES CONCEPTS CLASSES WIDTH: audits random encodings, and prints the memory that took.

It counts the process's own pages. Those of temporary files are not counted: the system can drop them.
"""

import json
import re
import sys
import threading
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[3]))
from conceptry.trainer.evaluation.encoded import allocate
from tests.trainer.evaluation.constructed import audit, linear, make_task, split_of


def own_megabytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def audit_noise(samples, concepts, classes, width):
    truth, label = torch.empty(samples, concepts).bernoulli_(), torch.randint(classes, (samples,))
    side = allocate((samples, width)).uniform_()
    network = linear(
        make_task(truth, label, classes), torch.randn(concepts, classes), torch.randn(width, classes)
    )
    return audit(network, split_of(truth, label, side))


def watch(readings):
    while True:
        readings.append(own_megabytes())
        time.sleep(0.005)


audit_noise(30, 2, 2, 2)  # loads what torch imports late
readings, start = [own_megabytes()], time.thread_time()
threading.Thread(target=watch, args=[readings], daemon=True).start()
result = audit_noise(*map(int, sys.argv[1:]))
peak, seconds = max(readings) - readings[0], time.thread_time() - start
print(json.dumps({"samples": result["samples"], "peak_megabytes": round(peak), "seconds": round(seconds, 1)}))
