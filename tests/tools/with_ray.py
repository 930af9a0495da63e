"""`with_ray.py SCRIPT`: runs a shell script beside a Ray cluster of four CPUs and one nominal GPU.

The script finds the cluster at $CLUSTER. Run this inside `offline`.
"""

import os
import subprocess
import sys
from unittest.mock import patch

from conceptry.tune import cluster

if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # the tests hide all GPUs, and Ray would refuse to claim one
    with patch.object(cluster, "this_machine", lambda: {"CPU": 4, "GPU": 1}), cluster.connected(None):
        import ray

        address = ray.get_runtime_context().gcs_address
        status = subprocess.call(["bash", "-c", sys.argv[1]], env=os.environ | {"CLUSTER": address})
    sys.exit(status)
