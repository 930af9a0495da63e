"""What a GPU demands, checked without one: no mixed devices, and no waiting in an ordinary step."""

import json
import threading
import weakref
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_default_timeout
from torch.utils._python_dispatch import TorchDispatchMode

from conceptry.shards.format.source import Concept
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.loading import retries
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.backbones.backbone import BackboneConfig, precision_on
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.config.schema import TrainConfig
from conceptry.trainer.distributed.devices import choose_device, torch_settings
from conceptry.trainer.distributed.ranks import Ranks, join_ranks
from conceptry.trainer.inference.embed import embed
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.training.setup import build_engine, choose_gpu_kernels
from conceptry.tune.channel import TrialChannel
from conceptry.tune.worker import TrialActor, TrialRequest, run_trial
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch
from tests.running import job, run
from tests.warm import python

CHAIN = {"model.langevin.steps": 1}
CASES = {
    "independent": ("digits-cbm", {"data.exclusive_groups": False}),
    **{name: (f"digits-{name}", CHAIN if name == "eecbm" else {}) for name in BUILT_IN},
    "ecbm": ("digits-ecbm", {"model.inference_steps": 2}),
    "probcbm": ("digits-probcbm", {"model.concept_epochs": 1, "train.max_steps": 5}),
    "eecbm-sealed": ("digits-eecbm-sealed", CHAIN | {"train.clip_norm": 1, "train.optimizer": "sgd"}),
    **{
        name: ("digits-crbm", {"model.disentangler.name": name, "model.dropout": 0.1})
        for name in ("iternorm", "decorrelation", "club")
    },
    "sparse": ("digits-cbm", {"model.head_concepts": 1, "model.mode": "sequential"}),
    "resnet": ("digits-cbm", {"backbone.name": "test_resnet", "backbone.batch_norm_group": 4}),
}
FAULTY = {
    name: ("digits-cbm", {"model.name": f"tests.tools.plugins:{name}"}) for name in ("Waiting", "Mixing")
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder, digits = tmp_path_factory.mktemp("other"), read_digits()
    splits = ("train", "train", "val", "test")
    samples = [replace(sample, split=splits[at % 4]) for at, sample in enumerate(digits.samples[:72])]
    # Two more columns, which make a categorical concept.
    samples = [
        replace(sample, concepts=np.float32([*sample.concepts, *np.eye(2)[sample.label % 2]]))
        for sample in samples
    ]
    concepts = [
        *digits.concepts,
        *(Concept(name=f"parity::{word}", group="parity") for word in ("even", "odd")),
    ]
    write_shards(
        replace(digits, concepts=concepts, samples=samples), folder / "shards", workers=1, progress=False
    )
    quick = {"train.tensorboard_extras": False}
    cases = {
        name: (preset, keys | ({} if name == "cbm" else quick))
        for name, (preset, keys) in (CASES | FAULTY).items()
    }
    python("-m", "tests.tools.other_device", folder / "shards", folder, json.dumps(cases))
    return json.loads((folder / "found.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_training_audit_and_prediction_keep_to_the_device_and_no_step_waits(found, case):
    assert "error" not in found[case], found[case]["error"]
    assert (found[case]["device"], found[case]["waits"]) == ("other:0", [])
    there, here = found[case]["probabilities"]
    assert there == pytest.approx(here, abs=1e-5)


@pytest.mark.slow
def test_the_pretended_device_catches_both_faults(found):
    assert [wait.partition(":")[0] for wait in found["Waiting"]["waits"]] == [
        "_local_scalar_dense at plugins.py"
    ] * 2
    assert "mixes devices" in found["Mixing"]["error"]


class OrdinarySteps(threading.Event):
    """Enters a context for steps 5 and 6, by which time DDP and ZeRO-3 have settled."""

    def __init__(self, context):
        super().__init__()
        self.context, self.asked, self.stack = context, 0, ExitStack()

    def is_set(self):
        self.asked += 1
        if self.asked == 5:
            self.entered = self.stack.enter_context(self.context)
        if self.asked == 7:
            self.stack.close()
        return False


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("strategy", ["zero1", "zero2", "zero3"])
@pytest.mark.slow
def test_deepspeed_reads_nothing_on_the_host_and_times_nothing(digits, tmp_path, strategy):
    settings = {"train.strategy": strategy, "train.max_steps": 7, "train.clip_norm": 1}
    steps = OrdinarySteps(Operations())
    with patch("conceptry.trainer.training.zero.ZeroEngine.close", autospec=True) as close:
        run("digits-crbm", digits, tmp_path, settings | {"train.tensorboard_extras": False}, stop=steps)
    (engine,) = close.call_args.args
    assert not engine.module.tput_timer.config.enabled
    engine.close()
    assert "_fused_adamw_" in steps.entered.names
    assert "_local_scalar_dense" not in steps.entered.names


@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
@pytest.mark.slow
def test_deepspeed_holds_on_to_no_weights_after_a_run(digits, tmp_path, strategy):
    weights = []

    def build(config, ranks, network):
        weights.extend(map(weakref.ref, network.parameters()))
        return build_engine(config, ranks, network)

    with patch("conceptry.trainer.training.run.build_engine", build):
        run("digits-cbm", digits, tmp_path, {"train.strategy": strategy, "train.max_steps": 2})
    assert {weight() is None for weight in weights} == {True}


def test_every_process_group_outlasts_the_pauses_that_a_server_may_ask_for():
    with join_ranks(need_group=True):
        group = dist.new_group([0])  # as DeepSpeed makes its own
        timeouts = group._get_backend(torch.device("cpu")).options._timeout, _get_default_timeout("nccl")
    dist.destroy_process_group(group)
    assert min(timeouts).total_seconds() > len(retries.READING_WAITS) * retries._LONGEST_PAUSE
    assert _get_default_timeout("nccl") < min(timeouts)


def test_the_stop_flag_is_not_waited_for_in_its_own_step():
    with patch.object(dist, "all_reduce") as all_reduce:
        outcome = Ranks(torch.device("cpu"), Launch(world=2)).any_later(True)
        assert all_reduce.call_args.kwargs["async_op"]
        all_reduce().wait.assert_not_called()
        assert outcome()
        all_reduce().wait.assert_called_once()


@pytest.fixture
def two_gpus(monkeypatch):
    """An older card, and one with bf16."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(7, 5), (8, 0)][device.index])


def test_a_named_gpu_is_the_one_used(two_gpus):
    assert [choose_device(name).index for name in ("auto", "cuda", "cuda:0", "cuda:1")] == [0, 0, 0, 1]
    assert choose_device("cuda", local_rank=3).index == 1
    for name, message in (("cuda:2", "only cuda:0 to cuda:1"), ("gpu", "not a device")):
        with pytest.raises(UserError, match=message):
            choose_device(name)


def test_auto_is_bf16_where_a_gpu_has_it(two_gpus):
    devices = [torch.device(name) for name in ("cpu", "cuda:0", "cuda:1")]
    assert [precision_on(device, TrainConfig().precision) for device in devices] == ["fp32", "fp32", "bf16"]
    assert precision_on(devices[2], "fp32") == "fp32"


@pytest.mark.parametrize(
    ("settings", "repeatable", "fused"),
    [({}, True, True), ({"deterministic": "true"}, True, False), ({"deterministic": "false"}, False, True)],
)
def test_attention_is_fused_unless_everything_must_repeat(settings, repeatable, fused):
    with patch.object(torch, "use_deterministic_algorithms") as deterministic, patch.dict("os.environ"):
        choose_gpu_kernels(TrainConfig(**settings))
    assert (deterministic.call_args.args, torch.backends.cuda.flash_sdp_enabled()) == ((repeatable,), fused)


def test_a_gpu_runs_settings_end_with_it(monkeypatch):
    def settings():
        cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
        switches = (cudnn.allow_tf32, cudnn.benchmark, cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled())
        return *switches, torch.are_deterministic_algorithms_enabled()

    for name in ("device", "get_rng_state", "set_rng_state"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    before = settings()
    for deterministic in ("true", "false"):
        with torch_settings(torch.device("cuda", 0)):
            choose_gpu_kernels(TrainConfig(deterministic=deterministic))
            assert settings() != before
        assert settings() == before


def test_workers_follow_the_allocation_and_their_lack_is_named(monkeypatch, caplog):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128))
    for cpus, workers in ((24, 23), (1, 0)):
        monkeypatch.setenv("SLURM_CPUS_PER_TASK", str(cpus))
        assert Ranks(torch.device("cuda")).loader_workers(None, images=True) == workers
        assert ("--cpus-per-task" in caplog.text) == (workers == 0)


def test_a_trial_that_asks_for_no_gpu_takes_none(two_gpus, digits, tmp_path):
    config = load_config(*job("digits-cbm", digits, tmp_path, {"train.max_steps": 1}))
    with patch("conceptry.tune.worker.train", side_effect=UserError) as train:
        run_trial(TrialRequest(config, judged=False, workers=1, cpus=1, gpus=0), TrialChannel(False))
    assert (config.train.device, train.call_args.args[0].train.device) == ("auto", "cpu")


@pytest.mark.parametrize(("error", "reused"), [(UserError, True), (torch.AcceleratorError, False)])
def test_an_actor_takes_no_trial_after_a_cuda_fault(error, reused, digits, tmp_path):
    """test_ray_internals.py shows that Tune replaces an actor whose step fails, and only that."""
    request = TrialRequest(load_config(*job("digits-cbm", digits, tmp_path)), False, 1, 1, 0)
    with patch("conceptry.tune.worker.train", side_effect=error("an illegal memory access")):
        actor = TrialActor({"request": request})
        while (result := actor.step())["outcome"] is None:
            pass
    assert "an illegal memory access" in result["outcome"].reason
    assert result["done"] == reused
    if not reused:
        with pytest.raises(RuntimeError, match="takes no other"):
            actor.step()


@pytest.mark.slow
def test_precision_governs_features_and_a_stored_model(digits, tmp_path):
    backbone, size = BackboneConfig(name="tiny"), Preprocessing(image_size=8)
    exact, rounded = (
        embed(str(digits), tmp_path / precision, backbone, size, precision=precision).features
        for precision in ("auto", "bf16")
    )
    assert ("precision" in exact.extractor, rounded.extractor["precision"]) == (False, "bf16")
    assert 0 < max(abs(mean - other) for mean, other in zip(exact.mean, rounded.mean, strict=True)) < 0.01
    trained = run("digits-cbm", digits, tmp_path / "run", {"train.max_steps": 1, "train.precision": "bf16"})
    features = trained.network().features(torch.rand(4, 3, 8, 8))
    assert features.equal(features.bfloat16().float())


def test_gpu_decoding_first_drains_its_stream():
    from conceptry.shards.loading.image_batches import _decode_jpegs

    calls = MagicMock()
    calls.decode.return_value = []
    with (
        patch("torch.cuda.current_stream", calls.stream),
        patch("torchcodec.decoders.decode_jpeg", calls.decode),
    ):
        _decode_jpegs([b"jpeg"], torch.device("cuda:1"))
    assert [name for name, *_ in calls.mock_calls] == ["stream", "stream().synchronize", "decode"]
    calls.stream.assert_called_once_with(torch.device("cuda:1"))
