"""Ranks that hold only their own rows take the step of the global batch: in float64, on real ranks."""

import copy
import json

import pytest
import timm
import torch
from safetensors.torch import load_file

from conceptry.shards.reader import ShardSet
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.distributed.batch_norm import Groups, group_batch_norms
from conceptry.trainer.distributed.rank_batch import KeyedDropout, RankBatch
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.parts.global_batch import within
from conceptry.trainer.runs.data import make_network_config
from conceptry.trainer.training.setup import build_network
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch
from tests.running import run
from tests.warm import python_on_ranks

# 302 rows are uneven on four ranks, and the last rank's lie in two blocks of random numbers.
ODD = {"train.batch_size": 302, "data.image_size": 2}
MODELS = {
    **{name: (f"digits-{name}", ODD) for name in (*BUILT_IN, "crbm-sealed", "eecbm-sealed")},
    **{
        f"{model}-{name}": (f"digits-{model}", ODD | {"model.disentangler.name": name})
        for model in ("crbm", "eecbm")
        for name in ("iternorm", "decorrelation", "club")
    },
    "crbm-dropout": ("digits-crbm", ODD | {"model.dropout": 0.3}),
    **{
        name: ("digits-cbm", ODD | {"model.name": f"tests.tools.plugins:{name}"})
        for name in ("WholeBatch", "OwnRows", "Derived")
    },
    "one-sample-each": ("digits-eecbm-sealed", {"train.batch_size": 4}),
    "swin": (
        "digits-cbm",
        {"backbone.name": "swin_with_dropout", "data.image_size": 16, "train.batch_size": 22},
    ),
}
SMALL_RESNET = {"backbone.name": "test_resnet", "data.image_size": 16}
RESNETS = {
    "resnet18": {
        "backbone.name": "resnet18",
        "data.image_size": 16,
        "train.batch_size": 32,
        "backbone.batch_norm_group": 8,
    },
    "groups-span-ranks": SMALL_RESNET | {"train.batch_size": 50},
    "group-of-all-ranks": SMALL_RESNET | {"train.batch_size": 4},
    "fused-activations": SMALL_RESNET | {"backbone.name": "test_efficientnet"},
    "local": SMALL_RESNET | {"backbone.batch_norm": "local"},
}
CASES = MODELS | {name: ("digits-cbm", settings) for name, settings in RESNETS.items()}


@pytest.fixture(scope="module")
def stepped(tmp_path_factory):
    folders = {}
    for count, cases in ((1, CASES), (2, {"resnet18": CASES["resnet18"]}), (4, CASES)):
        folders[count] = tmp_path_factory.mktemp("ranks")
        python_on_ranks(count, "-m", "tests.tools.float64_steps", folders[count], json.dumps(cases))
    return lambda case, count: load_file(folders[count] / f"{case}.safetensors")


def gap(first, second):
    assert first.keys() == second.keys()
    differences = [(first[key] - second[key]).flatten() for key in first if key != "collectives in forward"]
    return float(torch.cat(differences).abs().max())  # as one, since a book may be empty


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"local"}))
@pytest.mark.slow
def test_four_ranks_reach_the_weights_statistics_and_losses_of_one(stepped, case):
    # The chain's float32 rounds features that differ in their last bits of float64.
    assert gap(stepped(case, 1), stepped(case, 4)) < (1e-7 if "eecbm" in CASES[case][0] else 1e-9)


@pytest.mark.slow
def test_resnet18_needs_no_collective_in_its_forward_pass_on_two_ranks_or_four(stepped):
    assert gap(stepped("resnet18", 1), stepped("resnet18", 2)) < 1e-9
    assert not any(stepped("resnet18", count)["collectives in forward"].any() for count in (2, 4))
    assert stepped("groups-span-ranks", 4)["collectives in forward"].all()


@pytest.mark.slow
def test_local_batch_norm_does_depend_on_the_ranks(stepped):
    assert gap(stepped("local", 1), stepped("local", 4)) > 1e-3


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
@pytest.mark.parametrize("span_ranks", [False, True])
def test_each_group_is_normalised_as_a_batch_of_its_own(name, span_ranks):
    torch.manual_seed(0)
    plain, pixels = timm.create_model(name).double(), torch.randn(14, 3, 16, 16, dtype=torch.float64)
    grouped, copies = copy.deepcopy(plain), [copy.deepcopy(plain) for _ in range(3)]
    groups = Groups.of(14, 4, Ranks(torch.device("cpu")))
    assert groups.sizes == groups.held == (5, 5, 4)
    group_batch_norms(grouped, Groups(groups.sizes, 0, groups.held, span_ranks))
    expected = torch.cat([model(part) for model, part in zip(copies, pixels.split(5), strict=True)])
    found = grouped(pixels)
    torch.testing.assert_close(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    for weight, *others in zip(*(model.parameters() for model in (grouped, *copies)), strict=True):
        torch.testing.assert_close(weight.grad, sum(other.grad for other in others))
    for buffer, *others in zip(*(model.buffers() for model in (grouped, *copies)), strict=True):
        torch.testing.assert_close(buffer.double(), sum(others) / 3, check_dtype=False)
    plain.load_state_dict(grouped.state_dict())
    torch.testing.assert_close(grouped.eval()(pixels), plain.eval()(pixels))


def test_local_batch_norm_on_a_single_value_is_refused_with_a_remedy(digits):
    def backbone(batch_size):
        keys = {"backbone.name": "test_resnet", "backbone.batch_norm": "local", "data.path": str(digits)}
        config = load_config("digits-cbm", keys | {"train.batch_size": batch_size})
        ranks = Ranks(torch.device("cpu"), Launch(1, 2))
        return build_network(config, make_network_config(config, ShardSet(digits)), ranks).backbone

    lone = backbone(3)
    with pytest.raises(UserError, match=r"single value to normalise\. .* raise train.batch_size"):
        lone(torch.rand(1, 3, 8, 8))
    assert lone(torch.rand(1, 3, 64, 64)).isfinite().all()  # the last grid still has four cells
    assert backbone(4)(torch.rand(2, 3, 8, 8)).isfinite().all()


def test_a_rank_draws_no_more_numbers_in_a_larger_cluster():
    def drawn(world):
        counts = []
        batch = RankBatch(Ranks(torch.device("cpu"), Launch(world - 1, world)), 128 * world, 256, lambda n: n)
        batch.draw(lambda numbers, generator: counts.append(numbers.numel()) or numbers, torch.empty(128, 5))
        return sum(counts)

    assert drawn(2) == drawn(64) == 256 * 5


@pytest.mark.parametrize("whole_samples", [False, True])
def test_keyed_dropout_keeps_the_mean_and_differs_between_blocks(whole_samples):
    with within(RankBatch(Ranks(torch.device("cpu")), 4000, 2000, lambda block: block)):
        kept = KeyedDropout(0.25, whole_samples=whole_samples)(torch.ones(4000, 2, 3))
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(kept.mean()) == pytest.approx(1, abs=0.03)
    assert bool((kept == kept[:, :1, :1]).all()) == whole_samples
    assert not kept[:2000].equal(kept[2000:])


def test_what_would_depend_on_the_ranks_is_named(digits, tmp_path, caplog):
    def train(name):
        run(
            "digits-cbm",
            digits,
            tmp_path / name,
            {"model.name": f"tests.tools.plugins:{name}", "train.max_steps": 2},
        )

    train("OwnRows")
    assert "not keyed" not in caplog.text
    train("UnkeyedDraws")
    assert caplog.text.count("The model draws random numbers that are not keyed by sample") == 1
    with pytest.raises(UserError, match="its BatchNorm would see one rank's rows"):
        train("LocalBatchNorm")
