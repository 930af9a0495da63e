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

found = {"processes of trials": []}
os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2"  # nominal
os.environ[private.WORKER_HOOK] = "conceptry.utils.process.collect_garbage_less_often"
with private.own_address("127.0.0.7"):
    found["own_address"] = ray._private.services.node_ip_address_from_perspective("127.0.0.1:1")
with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
    options = {"num_cpus": 2, "num_gpus": 3, "job_config": private.job_config()}
    found["head"] = private.start_head("127.0.0.1", scratch, **options)
    found["processes"] = " ".join(word for one in psutil.Process().children() for word in one.cmdline()[:3])
    found["worker_path"] = ray.get(ray.remote(lambda: sys.path).remote())
    found["threshold"] = ray.get(ray.remote(lambda: gc.get_threshold()[0]).remote())

    class Look(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result):
            found["actor"] = isinstance(private.actor_of(trial), ray.actor.ActorHandle)
            found["processes of trials"].append(result["pid"])

    class Trial(tune.Trainable):
        def reset_config(self, config):
            return True

        def step(self):
            assert self.iteration == 0
            return {"done": not self.config["crashes"]}

    options = {"reuse_actors": True, "resources_per_trial": {"cpu": 2}, "raise_on_failed_trial": False}
    crashes = {"crashes": tune.grid_search([False, True, False])}
    tune.run(Trial, config=crashes, storage_path=scratch, callbacks=[Look()], **options)

    def rank(folder=os.getcwd()):
        with open(f"{folder}/gpus", "a") as file:
            print(os.environ["CUDA_VISIBLE_DEVICES"], "MASTER_PORT" in os.environ, file=file)

    scaling = ray.train.ScalingConfig(num_workers=2, use_gpu=True)
    place = ray.train.RunConfig(storage_path=scratch)
    private.data_parallel_trainer(lambda: rank(), scaling_config=scaling, run_config=place).fit()
    found["ranks"] = [line.split() for line in open("gpus")]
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
    assert [port for _, port in found["ranks"]] == ["False"] * 2


def test_a_trials_ranks_see_each_others_gpus_and_no_more(found):
    (first, _), (second, _) = found["ranks"]
    assert (first, len(set(first.split(",")))) == (second, 2)


def test_tune_reuses_an_actor_unless_its_step_failed(found):
    first, crashed, after = found["processes of trials"]
    assert first == crashed != after
