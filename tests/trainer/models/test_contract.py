"""What the loop, the evaluator and the exporter rely on, checked for every model and its variants."""

import threading
from contextlib import closing
from dataclasses import replace
from typing import Literal, get_args, get_origin

import pytest
import torch

from conceptry.shards.format.manifest import FeatureInfo
from conceptry.shards.format.source import Concept
from conceptry.shards.loading.batch import Batch
from conceptry.shards.reader import ShardSet
from conceptry.shards.sources.benchmarks.digits import read_digits
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.config.changes import FREE_KEYS, flat
from conceptry.trainer.config.loading import config_keys, load_config
from conceptry.trainer.config.presets import model_names
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.models.scbm import SCBM
from conceptry.trainer.network.network import Network, NetworkConfig
from conceptry.trainer.network.registry import BUILT_IN
from conceptry.trainer.parts import dense_head
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import Encoding, Intervention, Step
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.idle import Conditions
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.weights import load_model, save_model
from conceptry.trainer.training.idle import refuse_idle_keys
from conceptry.trainer.training.optimizer import Schedule
from conceptry.trainer.training.setup import build_engine, build_network
from conceptry.utils.errors import Interrupted, UserError
from conceptry.utils.process import patched
from tests.running import assert_identical_runs, job, run, run_on_ranks, weight_gap

CHAIN = {"model.langevin.steps": 2}
PRESETS = {model: (f"digits-{model}", CHAIN if "eecbm" in model else {}) for model in model_names()}
VARIANTS = PRESETS | {
    "ecbm": ("digits-ecbm", {"model.inference_steps": 5}),
    "cbm-sequential": ("digits-cbm", {"model.mode": "sequential", "model.concept_epochs": 1}),
    "codebook-class-branch": ("digits-codebook", {"model.lambda_class": 1}),
    "crbm-fitted-head": ("digits-crbm", {"model.fitted_head": True}),
    "hybridcbm-probabilities": ("digits-hybridcbm", {"model.reads": "probabilities"}),
    "scbm-global": ("digits-scbm", {"model.covariance": "global"}),
    **{
        f"{name}-simplified": (f"digits-{name}", {"model.form": "simplified"})
        for name in ("ecbm", "coopcbm", "probcbm")
    },
    "crbm-iternorm": ("digits-crbm", {"model.disentangler.name": "iternorm"}),
    "crbm-decorrelation": ("digits-crbm", {"model.disentangler.name": "decorrelation"}),
    "crbm-dropout": ("digits-crbm", {"model.dropout": 0.1, "model.concept_scale": 10}),
    "crbm-club": ("digits-crbm", {"model.disentangler.name": "club"}),
    "eecbm-iternorm": ("digits-eecbm", CHAIN | {"model.disentangler.name": "iternorm"}),
    "eecbm-no-branch": ("digits-eecbm", CHAIN | {"model.probability_branch": False}),
}
ROWS, WIDTH, CLASSES = 24, 12, 3
KINDS = {"binary": ("binary",) * 4, "mixed": ("binary", "graded", "continuous", "binary")}


class Case:
    """A model on cached features, with a batch that has soft and unknown concepts."""

    def __init__(self, variant, kinds, known_share=0.8):
        torch.manual_seed(0)
        self.binary = torch.tensor([kind == "binary" for kind in kinds])
        concepts = torch.where(self.binary, torch.rand(ROWS, 4).round(), torch.randint(40, 60, (ROWS, 4)))
        concepts[0, 0] = 0.7
        self.task = Task(
            concepts=[
                Concept(name=f"c{k}", group=f"c{k}", kind=kind).covering(concepts[:, k].numpy())
                for k, kind in enumerate(kinds)
            ],
            classes=[f"y{m}" for m in range(CLASSES)],
            concept_mean=concepts.mean(0).tolist(),
            concept_std=concepts.std(0).tolist(),
            class_counts=[ROWS // CLASSES] * CLASSES,
            known_share=known_share,
        )
        known, ids = torch.rand(ROWS, 4) < known_share, torch.arange(ROWS)
        self.batch = Batch(torch.randn(ROWS, WIDTH), concepts * known, known, ids % CLASSES, ids)
        self.truth = Intervention(known, self.batch.concepts)
        # Five times over, so that a book may hold the vectors.
        self.training = training = Annotations(*(torch.cat([part] * 5) for part in self.batch[1:4]))
        config = load_config(*VARIANTS[variant])
        features = FeatureInfo(
            width=WIDTH,
            mean=[0] * WIDTH,
            std=[1] * WIDTH,
            extractor={},
            preprocessing=config.data.preprocessing,
            source_path="",
            source_fingerprint="",
        )
        self.network = Network(
            NetworkConfig(
                model=config.model, task=self.task, preprocessing=config.data.preprocessing, features=features
            )
        )
        self.model = self.network.model
        self.model.fit_annotations(training, Criterion(self.task))

    def terms(self, batch):
        torch.manual_seed(1)
        return self.model.train()(batch, Step(Criterion(self.task)))

    def total(self, batch):
        weights = self.model.loss_weights
        return sum(weights.get(name, 0) * term for name, term in self.terms(batch).items())

    def gradients(self, loss):
        """Raises if a parameter takes no part, which would hang DDP."""
        names, parameters = zip(*self.model.named_parameters(), strict=True)
        return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))

    def outputs(self, rows=slice(None), network=None):
        """Everything that inference gives, without and with the true concepts, as (rows, values)."""
        network = (network or self.network).eval()
        with torch.no_grad():
            return torch.cat(Inference(network)(self.batch.inputs[rows], *(t[rows] for t in self.truth)), 1)


class Inference(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, inputs, mask, values):
        encoding = self.network.encode(inputs)
        corrected = self.network.predict(encoding, Intervention(mask, values))
        return *encoding, *self.network.predict(encoding), *corrected


@pytest.fixture(scope="module", autouse=True)
def _short_search():
    """test_baselines.py checks where SCBM's search ends."""
    with patched(SCBM, SEARCH_STEPS=3):
        yield


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture(params=KINDS)
def case(request, variant):
    return Case(variant, KINDS[request.param])


def test_gradients_reach_every_parameter_and_the_features(case):
    inputs = case.batch.inputs.clone().requires_grad_()
    assert torch.autograd.grad(case.total(case.batch._replace(inputs=inputs)), inputs)[0].any()
    gradients = case.gradients(case.total(case.batch))
    assert [name for name, value in gradients.items() if not 1e-6 < value.abs().max() < torch.inf] == []


def test_losses_never_read_a_value_on_the_host(case, variant):
    """Meta tensors have no values, so whatever would synchronise with a GPU raises."""
    batch = case.batch.to("meta")
    step = Step(Criterion(case.task).to("meta"))
    case.model.prepare_kernels(torch.device("meta"))
    terms = case.model.to("meta")(batch, step)
    assert {name: term.shape for name, term in terms.items()} == dict.fromkeys(terms, ())
    assert case.model.loss_weights.keys() <= terms.keys() | {"energy"}


def test_what_an_unknown_cell_holds_changes_no_gradient(case):
    batch = case.batch
    filled = batch._replace(concepts=batch.concepts.where(batch.known, torch.where(case.binary, 1.0, 70.0)))
    expected = case.gradients(case.total(batch))
    torch.testing.assert_close(case.gradients(case.total(filled)), expected, rtol=0, atol=0)


def test_a_batch_with_no_known_concept_has_no_concept_gradient(case):
    blank = case.batch._replace(concepts=case.batch.concepts * 0, known=case.batch.known & False)
    assert all(value.isfinite().all() for value in case.gradients(case.total(blank)).values())
    case.terms(blank)["concept"].backward()
    assert {bool(p.grad.any()) for p in case.model.parameters() if p.grad is not None} == {False}


def test_concepts_are_learnt_in_the_units_of_the_data(variant):
    """The features hold the concepts, and grades near 50 are far from any untrained output."""
    case = Case(variant, KINDS["mixed"])
    batch, space = case.batch, case.model.concepts
    batch.inputs[:, :4] = 3 * torch.where(
        case.binary, batch.concepts - 0.5, space.from_data(batch.concepts) / 3
    )
    batch.inputs[:, :4] *= batch.known
    batch.inputs[:, 4:] *= 0.1
    optimizer = torch.optim.Adam(case.model.parameters(), 0.02, fused=True)
    for _ in range(60):
        optimizer.zero_grad()
        case.total(batch).backward()
        optimizer.step()
    predicted = case.network.eval().predict(case.network.encode(batch.inputs)).concepts
    spread = torch.tensor(case.task.concept_std)
    errors = ((predicted - batch.concepts) / spread * batch.known).abs().sum(0) / batch.known.sum(0)
    assert errors.max() < 0.4  # answering the mean errs by about 0.9


def test_an_empty_intervention_changes_nothing(case):
    network = case.network.eval()
    encoding = network.encode(case.batch.inputs)
    empty = Intervention(case.batch.known & False, case.batch.concepts * torch.nan)
    plain = network.predict(encoding)
    assert (plain.label_logits.shape, plain.concepts.shape) == ((ROWS, CLASSES), (ROWS, 4))
    torch.testing.assert_close(network.predict(encoding, empty), plain, rtol=0, atol=0)


def test_an_intervention_replaces_the_prediction(case, variant):
    network, (mask, values) = case.network.eval(), case.truth
    encoding = network.encode(case.batch.inputs)
    corrected = network.predict(encoding, case.truth)
    torch.testing.assert_close(corrected.concepts[mask], values[mask])
    overruled = Encoding(encoding.concept_logits + 5 * mask, encoding.side)
    rows = mask.all(1) if variant.startswith("scbm") else slice(None)  # a surprise there moves the others
    torch.testing.assert_close(
        *([part[rows] for part in output] for output in (network.predict(overruled, case.truth), corrected))
    )
    moved = not corrected.label_logits.equal(network.predict(encoding).label_logits)
    assert moved == (variant != "blackbox")


def test_the_label_follows_from_the_encoding_alone(case, variant):
    """The audit swaps each channel between rows, so each must matter and nothing may go round them."""
    network = case.network.eval()
    logits, side = network.encode(case.batch.inputs)
    expected = network.predict(Encoding(logits, side)).label_logits
    network.encode(torch.randn(ROWS, WIDTH))

    def unchanged(*encoding):
        return network.predict(Encoding(*encoding)).label_logits.equal(expected)

    assert unchanged(logits, side)
    assert unchanged(-logits, side) == (variant == "blackbox")
    assert unchanged(logits, side.flip(0)) == (side.shape[1] == 0)


def test_inference_is_repeatable_and_ignores_other_rows(case):
    case.terms(case.batch)  # moves any running statistics
    generator = torch.get_rng_state()
    together = case.outputs()
    assert case.outputs().equal(together)
    assert torch.get_rng_state().equal(generator)
    alone = torch.cat([case.outputs(slice(row, row + 1)) for row in range(4)])
    torch.testing.assert_close(alone, together[:4])


def test_a_saved_model_loads_with_the_same_outputs(case, tmp_path):
    case.terms(case.batch)
    save_model(tmp_path / "model.safetensors", case.network.config, case.network.state_dict(), step=1)
    assert case.outputs(network=load_model(tmp_path / "model.safetensors")).equal(case.outputs())


@pytest.mark.parametrize(
    "variant", [*(name for name in BUILT_IN if name != "codebook"), "cbm-bool"]
)  # see test_routes.py
@pytest.mark.slow
def test_an_exported_model_takes_any_batch_size(variant):
    case = Case(variant, KINDS["mixed"])
    example = (case.batch.inputs, *case.truth)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Inference(case.network).eval(), example, dynamic_shapes=[rows] * 3)
    exported = torch.cat(program.module()(*(tensor[:5] for tensor in example)), 1)
    torch.testing.assert_close(exported, case.outputs(slice(5)))


# Each value that makes other keys idle, beside those that the variants have.
SETTINGS = {name: (name, {}) for name in VARIANTS if "simplified" not in name} | {
    "cbm-sparse": ("cbm-sequential", {"model.head_concepts": 1, "model.concept_epochs": 10}),
    "cbm-deep": ("cbm", {"model.head_layers": 2}),
    "crbm-sparse": ("crbm", {"model.head_concepts": 1, "model.fitted_head": True}),
    "crbm-no-residual": ("crbm", {"model.residual_size": 0}),
    "crbm-no-residual-no-gaps": ("crbm", {"model.residual_size": 0}),
    "codebook-sparse": ("codebook", {"model.head_concepts": 1}),
    "codebook-no-residual": ("codebook", {"model.residual_size": 0}),
    "codebook-no-residual-no-gaps": ("codebook", {"model.residual_size": 0}),
    "eecbm-no-energy-loss": ("eecbm", {"model.lambda_e": 0}),
    "cem-no-concept-loss": ("cem", {"model.lambda_c": 0}),
}
TRAIN_KEYS = {
    "train.lr": [0.02],
    "train.head_lr": [0.5],
    "train.weight_decay": [0.1],
    "train.class_weights": [[1, 2, 3]],
    "train.concept_weights": [[1, 2, 3, 4]],
}
# SGD, because Adam would undo a loss weight but for its ε.
FEW_STEPS = {"train.optimizer": "sgd", "train.lr": 0.05, "train.epochs": 3, "train.batch_size": ROWS}


def other_values(field, value):
    """Every other choice, or another number. A whole one is small, so that a bound is felt."""
    if get_origin(field.annotation) is Literal:
        return [choice for choice in get_args(field.annotation) if choice != value]
    kinds = get_args(field.annotation) or (field.annotation,)
    if bool in kinds:
        return [not value]
    if int in kinds:
        least = max([1, *(getattr(bound, "ge", 1) for bound in field.metadata)])
        return [least + (value == least)]
    assert float in kinds, f"teach this test to vary {field}"
    return [0.01 if value is None else 0.4 * value or 0.3]


def after_training(case, config, network_config):
    """The weights and all the outputs, after a step for each epoch."""
    ranks = Ranks(torch.device("cpu"))
    network = build_network(config, network_config, ranks)
    model, train = network.model, config.train
    model.fit_annotations(case.training, Criterion(case.task, train.class_weights, train.concept_weights))
    model.prepare_kernels(ranks.device)
    schedule = Schedule(train, train.epochs, model.encoder_epochs)
    with closing(build_engine(config, ranks, network)) as engine:
        for step in range(train.epochs):  # numbered as late steps, by which IntCEM's rollouts have grown
            engine.step([case.batch], 1000 + step, schedule.rates(step))
    if model.calibration_split:
        with torch.no_grad():
            model.calibrate(network.eval().encode(case.batch.inputs), Annotations(*case.batch[1:4]))
    return torch.cat([part.flatten() for part in (case.outputs(network=network), *model.parameters())])


@pytest.mark.parametrize("setting", SETTINGS)
def test_every_key_either_acts_or_is_refused(setting, monkeypatch):
    monkeypatch.setattr(dense_head, "MOST_ITERATIONS", 3)
    (variant, more), no_gaps = SETTINGS[setting], setting.endswith("no-gaps")
    case = Case(variant, KINDS["binary"], known_share=1 if no_gaps else 0.8)
    preset, keys = VARIANTS[variant][0], VARIANTS[variant][1] | more | FEW_STEPS
    if variant.startswith("codebook"):  # the preset's is too slight to show after so few iterations
        keys |= {"model.head_penalty": 1}
    if variant.startswith("eecbm"):  # nothing to compile
        keys |= {"model.langevin.backend": "reference"}

    def outcome(change):
        """Whether the change is refused, and what training gives if it can run."""
        try:
            config = load_config(preset, keys | change)
            network_config = case.network.config.model_copy(update={"model": config.model})
            result = after_training(case, config, network_config)
        except UserError:
            return True, None
        try:
            refuse_idle_keys(config, network_config, Conditions(False, no_gaps, case.task))
        except UserError as error:
            return any(
                f"{key}=" in line.split()[0] for key in change for line in str(error).splitlines()
            ), result
        return False, result

    values, (_, before) = flat(load_config(preset, keys)), outcome({})
    assert before.equal(outcome({})[1])
    changes = TRAIN_KEYS | {
        key: other_values(field, values[key])
        for key, field in config_keys(values["model.name"]).items()
        if key.startswith("model.") and key not in ("model.name", *FREE_KEYS)
    }
    ignored, wrongly_refused = [], []
    for key, others in changes.items():
        outcomes = [outcome({key: other}) for other in others]
        unmoved = [not refused and after.equal(before) for refused, after in outcomes]
        # `auto` is one of the other choices, and naming that one states what is so.
        if sum(unmoved) > (values[key] == "auto" or "none" in others):
            ignored.append(key)
        if any(refused and after is not None and not after.equal(before) for refused, after in outcomes):
            wrongly_refused.append(key)
    assert (ignored, wrongly_refused) == ([], [])


# Whole runs are slow, so of the variants only those with state or weights of their own kind take part.
TRAINED = [*BUILT_IN, "codebook-class-branch", "eecbm-sealed", "crbm-club", "crbm-iternorm"]
# Four steps an epoch, so five cross a validation.
SHORT = {"train.batch_size": 64, "train.epochs": 2, "train.max_steps": 5, "train.monitor": "last"}
SHORT |= {"train.tensorboard_extras": False}
STRATEGIES = {"ddp": {}, "zero3": {"train.strategy": "zero3", "train.zero.persistence_threshold": 0}}
# test_global_batch.py takes every model's steps under DDP, but fits nothing beforehand and changes no stage.
# test_ranks.py has EE-CBM and CLUB under ZeRO-3.
ON_TWO_RANKS = [
    *((variant, "zero3") for variant in TRAINED if variant not in ("eecbm", "crbm-club")),
    *((variant, "ddp") for variant in ("codebook", "codebook-class-branch", "eecbm-sealed", "probcbm")),
]


def short_job(variant, data, folder, extra=None):
    preset, overrides = VARIANTS[variant]
    return preset, data, folder, overrides | SHORT | (extra or {})


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """A quarter of them."""
    source, folder = read_digits(), tmp_path_factory.mktemp("data") / "digits"
    write_shards(replace(source, samples=source.samples[::4]), folder, workers=1, progress=False)
    assert len(ShardSet(folder).split("train")) // SHORT["train.batch_size"] == 4
    return folder


@pytest.fixture(scope="module")
def alone(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for variant in TRAINED:
        run(*short_job(variant, digits, folder / variant))
    return folder


@pytest.fixture(scope="module")
def on_two_ranks(digits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    jobs = [
        job(*short_job(variant, digits, folder / strategy / variant, STRATEGIES[strategy]))
        for variant, strategy in ON_TWO_RANKS
    ]
    run_on_ranks(2, jobs)
    return folder


@pytest.fixture(scope="module")
def twice_stopped(digits, tmp_path_factory):
    """The variants take turns, since a run waits for a second to pass between two of its starts."""
    folder, stop = tmp_path_factory.mktemp("stopped"), threading.Event()
    stop.set()  # a run takes one step before it heeds this
    for variant in TRAINED * 2:
        with pytest.raises(Interrupted):
            run(*short_job(variant, digits, folder / variant), stop=stop)
    return folder


@pytest.mark.parametrize("variant", TRAINED)
@pytest.mark.slow
def test_a_resumed_run_is_identical(variant, digits, alone, twice_stopped):
    resumed = run(*short_job(variant, digits, twice_stopped / variant))
    assert [start["step"] for start in resumed.record()["starts"]] == [0, 1, 2]
    assert_identical_runs(resumed.path, alone / variant)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "strategy"), ON_TWO_RANKS)
def test_two_ranks_match_one_process(variant, strategy, alone, on_two_ranks):
    assert weight_gap(on_two_ranks / strategy / variant, alone / variant) < 1e-5
