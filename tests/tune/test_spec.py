import re
import shutil

import pytest

from conceptry.trainer.config.documents import parse_overrides
from conceptry.trainer.config.loading import dotted_fields
from conceptry.tune.run import prepare
from conceptry.tune.spec import PRESETS, Options, load_spec
from conceptry.utils.errors import UserError
from tests.running import ROOT
from tests.shards.data import sample, source_of, write
from tests.tune.searches import finish, planned, write_search

GRID = {"space": {"model.residual_size": [1, 2]}}
PRESET_TRIALS = {
    "crbm-paper": 93,
    "crbm-residual": 78,
    "digits": 8,
    "eecbm-ablations": 20,
    "eecbm-corrections": 32,
    "eecbm-weights": 40,
}


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_presets_plan_their_trials(preset, digits, tmp_path):
    if preset == "eecbm-corrections":  # it varies the gates of graded concepts
        samples = [sample(at, split="train" if at % 6 else "val") for at in range(90)]
        digits = write(source_of(samples), tmp_path / "graded").location
    folder = planned(preset, {"data.path": str(digits), "search.dir": str(tmp_path / "search")})
    while folder.grow():
        pass
    configs = {folder.space.config(group.setting).model_dump_json() for group in folder.groups}
    assert len(configs) == len(folder.groups) > 1
    assert len(folder.trials) == PRESET_TRIALS.get(preset, len(folder.trials))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search.space.model.residual_sise=[1]", "Did you mean 'model.residual_size'"),
        ("search.space.model.residual_size=[1,-2]", "model.residual_size=-2"),
        ("search.space.model.disentangler.name=[none,hisc]", "model.disentangler.name=hisc"),
        ("search.space.model.lambda_e=[1]", "Unknown config key 'model.lambda_e' for model.name=crbm"),
        ("search.space.train.lr=0.1", "must be a list"),
        ("search.space.train.lr=[]", "must be a list"),
        ("search.space.train.lr.log_uniform=[1,2]", "Did you mean 'loguniform'"),
        ("search.space.train.lr.loguniform=[0,1]", "must start above 0"),
        ("search.space.train.lr.uniform=[2,1]", "low < high"),
        ("search.space.train.lr.uniform=[1,inf]", "finite ends"),
        ("search.space.train.lr.uniform=[1,2,3]", "two numbers"),
        ("search.space.train.lr.uniform=[1,2]", "Set search.trials"),
        ("search.space.train.lr.uniform=[1,2] search.space.train.lr=[1]", "several kinds"),
        ("search.space.train.momentum.uniform=[0,2] search.trials=2", "train.momentum=2.0"),
        ("search.space.train.batch_size=[64,100000]", "exceeds the"),
        ("search.space.run.seed=[1,2]", "Use search.seeds"),
        ("search.space.base=[digits-cbm]", "search.variants"),
        ("search.space.model.residual_size=null", "nothing to search"),
        ("search.variants.a.model.lamda_c=1", "Variant a: Unknown config key 'model.lamda_c'"),
        ("search.variants.a=null", "no variant 'a'"),
        ("search.variants.a=3", "must hold config keys"),
        ("run.dir=x", "Use search.dir"),
        ("train.epoks=2", "Did you mean 'train.epochs'"),
        ("base=digits-crbn", "Did you mean 'digits-crbm'"),
        ("data.path=/nowhere", "/nowhere"),
        ("search.trails=2", "Did you mean 'search.trials'"),
        ("search.workers=2", "Did you mean 'search.resources.workers'"),
        ("search.trials=0", "search.trials=0"),
        ("search.trials=1 search.seeds=[0,1]", "does not cover"),
        ("search.seeds=[1,1]", "repeats a seed"),
        ("search.sampler=optuna", "nothing to draw"),
        ("search.objective=task_accuracy", "max METRIC"),
        ("search.constraints=test_task_accuracy>0.5", "test data"),
        ("search.constraints=random_concept<0.1", "Did you mean 'random_concepts'"),
        ("search.constraints=random_concepts=0.1", "not of the form"),
        ("search.resources.cpus=4096", "4096 CPU(s)"),
        ("search.resources.workers=4096", "4096 worker(s)"),
        ("search.resources.workers=2 search.resources.gpus=0.5", "cannot share a GPU"),
        ("search.resources.gpus=0 train.device=cuda", "gpus above 0"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(arguments, message, digits, tmp_path):
    path = write_search(tmp_path, digits, GRID)
    with pytest.raises(UserError, match=re.escape(message)):
        prepare(load_spec(path, parse_overrides(arguments.split())))
    assert not (tmp_path / "out").exists()


def test_asha_refuses_a_pareto_front():
    with pytest.raises(UserError, match="one objective"):
        load_spec("digits", {"search.asha.grace_epochs": 1})


def test_the_command_line_pins_replaces_and_drops_axes():
    arguments = [
        "model.lambda_c=5",
        "search.space.model.lambda_y=null",
        "search.space.model.lambda_e=[0, 1]",
        "search.space.train.clip_norm.choice=[null, 1]",
    ]
    spec = load_spec("eecbm-weights", parse_overrides(arguments))
    assert {key: axis.kind for key, axis in spec.axes.items()} == {
        "model.lambda_e": "grid",
        "model.lambda_mmd": "loguniform",
        "model.langevin.step_size": "loguniform",
        "train.clip_norm": "choice",
    }
    assert spec.axes["train.clip_norm"].values == (None, "1")
    assert spec.fixed["model.lambda_c"] == "5"


def test_a_base_is_found_beside_the_search(digits, tmp_path):
    (tmp_path / "mine.yaml").write_text("base: digits-crbm\ntrain.epochs: 7\n")
    folder = planned(write_search(tmp_path, digits, GRID, base="mine.yaml"))
    assert folder.space.config(folder.groups[0].setting).train.epochs == 7


def test_a_search_that_a_preset_began_goes_on_from_a_copy_of_its_file(digits, tmp_path):
    keys = {"data.path": str(digits), "search.dir": str(tmp_path / "out")}
    begun = planned("eecbm-ablations", keys)
    finish(begun.trials[0], {"task_accuracy": 0.5})
    begun.save()
    resumed = planned(shutil.copy(PRESETS / "eecbm-ablations.yaml", tmp_path / "copy.yaml"), keys)
    assert [group.setting for group in resumed.groups] == [group.setting for group in begun.groups]
    assert [trial.ended for trial in resumed.trials] == [True] + [False] * 19


def test_the_manual_names_every_key_and_preset():
    manual = (ROOT / "docs/search.md").read_text()
    names = [f"search.{key}" for key in dotted_fields(Options)] + [
        path.stem for path in PRESETS.glob("*.yaml")
    ]
    assert [name for name in names if f"`{name}`" not in manual] == []
