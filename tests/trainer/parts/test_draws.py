"""What is fitted to annotations sees every class at its true share, and learns nothing from gaps."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import conceptry
from conceptry.shards.format.source import Concept
from conceptry.trainer.config.loading import load_config
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.evaluation.evaluate import evaluate
from conceptry.trainer.parts import fitted_head
from conceptry.trainer.parts.annotations import Annotations, stratified_rows
from conceptry.trainer.parts.book import concept_vectors
from conceptry.trainer.parts.contract import CALIBRATION_SPLIT
from conceptry.trainer.parts.fitted_head import FittedHead
from conceptry.trainer.parts.task import ConceptSpace, Task
from conceptry.trainer.runs import data
from conceptry.trainer.runs.splits import as_divided, seeded_share
from conceptry.trainer.training import setup
from tests.running import job, run
from tests.shards.data import noise, write


def task_of(width, label):
    return Task(
        concepts=[Concept(name=str(at), group=str(at)) for at in range(width)],
        classes=list(map(str, range(int(label.max()) + 1))),
        concept_mean=[0.5] * width,
        concept_std=[0.5] * width,
        class_counts=label.bincount().tolist(),
    )


def head_for(task, training):
    head = FittedHead(task, 0.003)
    head.fit(ConceptSpace(task), training, None)
    return head


@pytest.fixture(scope="module")
def long_tail():
    """1,000 classes in 133,000 samples, of which the rarest has two."""
    sizes = (80_000 * torch.arange(1.0, 1001) ** -1.9).long() * 0.9 + 2
    label = torch.arange(1000).repeat_interleave(sizes.long())
    return label[torch.randperm(len(label), generator=torch.Generator().manual_seed(0))]


def test_a_draw_holds_every_class_and_its_weights_restore_their_shares(long_tail):
    counts, rows = long_tail.bincount(), stratified_rows(long_tail, 20_000)
    assert len(long_tail[:20_000].unique()) < 900  # as a plain draw would have it
    assert (len(rows), len(long_tail[rows].unique())) == (20_000, 1000)
    cells = torch.ones(len(rows), 1)
    weights = Annotations(cells, cells > 0, long_tail[rows]).weights(counts.tolist())
    torch.testing.assert_close(long_tail[rows].bincount(weights) / 20_000, counts.double() / counts.sum())


def test_a_head_knows_the_classes_at_the_end_of_a_long_tail(long_tail, monkeypatch):
    monkeypatch.setattr(FittedHead, "LEAST_SAMPLES", 1000)
    monkeypatch.setattr(FittedHead, "MOST_LOGITS", 0)
    label = long_tail[long_tail % 20 == 0] // 20
    codes = (torch.rand(50, 24, generator=torch.Generator().manual_seed(0)) < 0.5).float()
    head = head_for(task_of(24, label), Annotations(codes[label], codes[label] >= 0, label))
    assert head(codes).argmax(1).tolist() == list(range(50))


@pytest.mark.parametrize("annotated", [2, 0], ids=["most cells missing", "most samples not annotated"])
def test_gaps_that_follow_the_label_teach_a_head_and_a_book_nothing(annotated):
    torch.manual_seed(0)
    label = (torch.rand(6000) < 0.3).long()
    concepts, known = (torch.rand(6000, 6) < 0.5).float(), torch.ones(6000, 6, dtype=torch.bool)
    known[(label == 0) & (torch.rand(6000) < 0.7), annotated:] = False
    concepts[:, 0] = label  # which only the book gets
    task = task_of(5, label)
    head = head_for(task, Annotations((concepts * known)[:, 1:], known[:, 1:], label))
    assert float(head(concepts[:, 1:]).softmax(1)[:, 1].mean()) == pytest.approx(0.3, abs=0.02)
    assert not head(concepts[:, 1:]).argmax(1).any()
    task = task_of(6, label)
    vectors = concept_vectors(
        ConceptSpace(task), Annotations(concepts * known, known, label), task.class_counts
    )
    assert float(vectors.counts @ vectors.values[:, 0].double() / vectors.counts.sum()) == pytest.approx(
        0.3, abs=0.02
    )


@pytest.fixture(scope="module")
def coin_flips(tmp_path_factory):
    """Concepts that no image shows, two images for each person, and a class with one training sample."""
    random, samples = np.random.default_rng(0), []
    for at in range(160):
        split = "train" if at < 100 else "val"
        concepts, label = np.float32(random.random(40) < 0.5), at % 2 if at else 2
        samples.append(
            conceptry.Sample(str(at), noise(at), label, concepts, split, "", {"group": str(at // 2)})
        )
    concepts = [Concept(name=f"c{at}", group=f"c{at}") for at in range(40)]
    return write(
        conceptry.Source("coins", concepts, list("abc"), samples), tmp_path_factory.mktemp("coins") / "s"
    )


def test_draws_from_shards_hold_the_rarest_class(coin_flips, monkeypatch):
    assert set(seeded_share(coin_flips, "train", 6).split("train").labels) == {0, 1, 2}
    monkeypatch.setattr(data, "MOST_CELLS", 0)
    task = data.make_network_config(load_config("digits-cbm"), coin_flips).task
    assert data.training_annotations(coin_flips, task, 6).label.unique().tolist() == [0, 1, 2]


def test_no_score_includes_a_person_who_calibrated_the_model(coin_flips, tmp_path):
    trained = run("digits-mixcem", coin_flips.location, tmp_path, {"train.max_steps": 2})
    divided = as_divided(coin_flips, trained.config())
    scored, held = (set(divided.split(name).columns["group"]) for name in ("val", CALIBRATION_SPLIT))
    assert (len(scored), len(held), scored & held) == (15, 15, set())
    scores = trained.metrics()["val"]
    assert scores["samples"] == evaluate(trained.path, "val").samples == 30
    assert scores["concept_accuracy"] < 0.535  # a coin has 0.5


def test_only_the_first_rank_solves_a_head_and_the_annotations_are_read_once(
    coin_flips, tmp_path, monkeypatch
):
    reads, ranks = [], Ranks(torch.device("cpu"))
    monkeypatch.setattr(
        setup, "training_annotations", lambda *given: reads.append(1) or data.training_annotations(*given)
    )
    run_setup = setup.set_up_run(load_config(*job("digits-codebook", coin_flips.location, tmp_path)), ranks)
    first, second = (setup.build_network(run_setup.config, run_setup.network_config, ranks) for _ in range(2))
    setup.fit_annotations(first, run_setup, ranks)
    solution = tuple(first.model.fitted_head.buffers())
    monkeypatch.delattr(fitted_head, "fit_dense")
    setup.fit_annotations(second, run_setup, SimpleNamespace(is_main=False, broadcast=lambda _: solution))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert solution[0].any()
    assert len(run_setup.reference.fitted.label) == 100
    assert len(reads) == 1
