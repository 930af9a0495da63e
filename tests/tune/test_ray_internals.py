"""Each use of a private interface of Ray, so that an upgrade names what it broke.

`serve_as_node` needs a second node: test_slurm.py starts one with it.
"""

import json
import subprocess
import sys

import pytest

from tests.running import OFFLINE, require

pytestmark = pytest.mark.slow
SCRIPT = """
import gc, json, os, sys, tempfile
import psutil, ray, ray.train
from ray import tune
from conceptry.tune import ray_internals as private

found = {}
os.environ[private.WORKER_HOOK] = "conceptry.utils.process.collect_garbage_less_often"
with private.own_address("127.0.0.7"):
    found["own_address"] = ray._private.services.node_ip_address_from_perspective("127.0.0.1:1")
with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
    found["head"] = private.start_head("127.0.0.1", scratch, num_cpus=2, job_config=private.job_config())
    found["processes"] = " ".join(word for one in psutil.Process().children() for word in one.cmdline()[:3])
    found["worker_path"] = ray.get(ray.remote(lambda: sys.path).remote())
    found["threshold"] = ray.get(ray.remote(lambda: gc.get_threshold()[0]).remote())

    class Look(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result):
            found["actor"] = isinstance(private.actor_of(trial), ray.actor.ActorHandle)

    tune.Tuner(lambda _: {"x": 1}, run_config=tune.RunConfig(storage_path=scratch, callbacks=[Look()])).fit()
    found["trainer"] = type(private.data_parallel_trainer(print).backend_config).__name__
    ray.shutdown()
json.dump(found, open("found.json", "w"))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    require("unshare", "ip", root=True)
    folder = tmp_path_factory.mktemp("ray")
    subprocess.run([OFFLINE, sys.executable, "-Pc", SCRIPT], cwd=folder, check=True)
    return json.loads((folder / "found.json").read_text()) | {"folder": str(folder)}


def test_ray_takes_the_address_that_it_is_given(found):
    assert (found["own_address"], found["head"].partition(":")[0]) == ("127.0.0.7", "127.0.0.1")


def test_the_head_has_no_api_server_and_no_monitors(found):
    started = [name in found["processes"] for name in ("gcs_server", "raylet", "dashboard.py", "monitor.py")]
    assert started == [True, True, False, False]


def test_workers_do_not_import_from_the_working_folder(found):
    assert {"", found["folder"]}.isdisjoint(found["worker_path"])


def test_workers_call_the_hook(found):
    assert found["threshold"] == 20_000


def test_a_trial_has_an_actor(found):
    assert found["actor"]


def test_the_trainer_opens_no_port_for_its_ranks(found):
    assert found["trainer"] == "BackendConfig"
