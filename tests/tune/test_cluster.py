import socket
import subprocess
import sys

import pytest

from conceptry.tune.cluster import address_towards, count_slots
from conceptry.utils.errors import UserError
from tests.running import OFFLINE, require

# A head and a second node, each with an actor that is asked to end, as Tune asks, and takes long over it.
SLOW_EXITS = """
import atexit, os, subprocess, sys, time
import psutil
from conceptry.tune import cluster, ray_internals

def alive():
    return [worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers]

class Slow:
    def pid(self):
        atexit.register(lambda: (open(f"{os.getpid()}.exiting", "w"), time.sleep(600)))
        return os.getpid()

bystander = subprocess.Popen(["sleep", "600"])
with cluster.connected(None):
    import ray

    del os.environ[ray_internals.MANY_NODES]
    head = ray.get_runtime_context().gcs_address
    node = subprocess.Popen([sys.executable, "-Pm", "conceptry.tune.node", head], stdin=subprocess.PIPE)
    while len(cluster.live_nodes()) < 2 and node.poll() is None:
        time.sleep(0.1)
    places = [{"ray.io/node-id": one["NodeID"]} for one in ray.nodes()]
    actors = [ray.remote(Slow).options(label_selector=place).remote() for place in places]
    workers = [psutil.Process(ray.get(actor.pid.remote())) for actor in actors]
    workers.sort(key=lambda worker: worker.parent().ppid() == os.getpid())  # the head's comes last
    for actor in actors:
        actor.__ray_terminate__.remote()
    while len(os.listdir()) < 2:
        time.sleep(0.1)
    node.communicate()
    print(*alive())
print(*alive(), bystander.poll() is None)
"""


@pytest.mark.parametrize(
    ("nodes", "workers", "cpus", "gpus", "slots"),
    [
        ([(3, 0), (3, 0)], 1, 2, 0, 2),
        ([(3, 0), (3, 0)], 4, 1, 0, 1),
        ([(16, 2)], 1, 1, 0.4, 4),
        ([(16, 1)], 1, 1, 0.1, 10),
        ([(2, 4), (16, 0)], 1, 1, 0.5, 2),
        ([(8, 2), (8, 2)], 2, 2, 1, 2),
    ],
)
def test_trials_that_fit_at_once(nodes, workers, cpus, gpus, slots):
    assert count_slots([{"CPU": cores, "GPU": cards} for cores, cards in nodes], workers, cpus, gpus) == slots


@pytest.mark.parametrize(("workers", "cpus", "gpus"), [(1, 4, 0), (3, 2, 0), (1, 1, 0.25)])
def test_a_trial_that_fits_on_no_nodes_is_refused(workers, cpus, gpus):
    with pytest.raises(UserError, match="cannot hold"):
        count_slots([{"CPU": 3}, {"CPU": 3}], workers, cpus, gpus)


@pytest.mark.parametrize("address", ["auto", "head", ":6379", "ray://head:10001", "head:99999"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(UserError, match="is not HOST:PORT"):
        address_towards(address)


def test_an_address_where_nothing_listens_is_refused():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="No Ray cluster answers"):
            address_towards(f"127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.slow
def test_no_worker_outlives_its_node(tmp_path):
    require("unshare", "ip", root=True)
    command = [OFFLINE, sys.executable, "-Pc", SLOW_EXITS]
    result = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    assert result.stdout.splitlines() == ["False True", "False False True"]
