import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from conceptry.shards.images.settings import Augmentation, Preprocessing
from conceptry.shards.loading import rows
from conceptry.shards.loading.loader import LoaderOptions, RepeatedPass, evaluation_batches
from conceptry.shards.reader import ShardSet
from conceptry.shards.writing import split_writer
from conceptry.utils.errors import UserError
from tests.shards.data import (
    EVERYTHING,
    assert_same,
    encoded,
    flip_byte,
    images_split,
    joined,
    noise,
    number_of,
    smooth,
    train,
)

READING = LoaderOptions(Preprocessing(image_size=8), batch_size=7)


def photo(number):
    image = smooth(number, 30 + 9 * number, 200 - number).convert("RGB" if number % 5 else "L")
    return encoded(image, "JPEG" if number % 4 else "PNG")


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(split_writer, "SHARD_SAMPLES", 10)
        kinds = {"tiny": noise, "photos": photo, "floats": lambda at: noise(at, 9, 11) / np.float32(50) - 2}
        return {
            kind: images_split(map(make, range(23)), tmp_path_factory.mktemp(kind))
            for kind, make in kinds.items()
        }


@pytest.fixture(params=["tiny", "photos", "floats"])
def split(request, splits):
    return splits[request.param]


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Takes the pinning path, with a copy in place of the one call that needs a driver."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    pinning_threads = set()
    monkeypatch.setattr(
        torch.Tensor, "pin_memory", lambda self: pinning_threads.add(threading.get_ident()) or self.clone()
    )
    return pinning_threads


def test_a_batch_pairs_each_image_with_its_labels(splits):
    batch = joined(train(splits["tiny"], READING, Augmentation()))
    assert [tensor.dtype for tensor in batch] == [
        torch.uint8,
        torch.float32,
        torch.bool,
        torch.int64,
        torch.int64,
    ]
    for image, concepts, known, label, sample_id in zip(*batch, strict=True):
        number = number_of(splits["tiny"].names[sample_id])
        assert np.array_equal(image.permute(1, 2, 0), noise(number))
        assert (label, concepts[2], known[1]) == (number % 5, number % 4, number % 3 != 0)
    assert len(set(batch.sample_id[:21].tolist())) == 21


@pytest.mark.parametrize(("world", "micro_batches", "workers"), [(1, 1, 3), (2, 1, 0), (3, 2, 1), (7, 1, 0)])
def test_ranks_workers_and_micro_batches_change_nothing(split, world, micro_batches, workers):
    readings = [replace(READING, rank=rank, world=world, workers=workers) for rank in range(world)]
    streams = [list(train(split, reading, micro_batches=micro_batches)) for reading in readings]
    assert len(streams[0]) == 8 * micro_batches
    assert_same([batch for parts in zip(*streams, strict=True) for batch in parts], train(split, READING))


def test_starting_later_continues_the_same_stream(split):
    assert_same(train(split, READING, start_step=4), list(train(split, READING))[4:])
    assert len(list(train(split, READING, start_step=10**12, stop_step=10**12 + 2))) == 2
    assert list(train(split, replace(READING, workers=1), start_step=8)) == []


def test_augmentation_differs_by_step_and_seed_and_leaves_global_generators_alone(splits):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()

    before = states()
    reading = replace(READING, batch_size=23)
    batches = [batch for seed in (1, 2) for batch in train(splits["tiny"], reading, seed=seed, stop_step=3)]
    assert len({batch.inputs[batch.sample_id == 0].numpy().tobytes() for batch in batches}) == 6
    assert states() == before


@pytest.mark.parametrize("augmentation", [EVERYTHING, Augmentation(flip=True)])
def test_the_cache_of_tiny_images_changes_nothing(splits, monkeypatch, augmentation):
    reading = LoaderOptions(Preprocessing(image_size=12), 7)
    cached = list(train(splits["tiny"], reading, augmentation))
    monkeypatch.setattr(rows, "MEMORY_BYTES", 0)
    assert_same(train(splits["tiny"], reading, augmentation), cached)


@pytest.mark.parametrize("world", [1, 3, 30])
def test_evaluation_sees_each_sample_once(splits, world):
    readings = [replace(READING, rank=rank, world=world) for rank in range(world)]
    batches = [batch for reading in readings for batch in evaluation_batches(splits["tiny"], reading)]
    assert joined(batches).sample_id.tolist() == list(range(23))
    assert max(len(batch.label) for batch in batches) == -(-7 // world)


def test_impossible_batch_sizes_are_refused_at_once(splits):
    with pytest.raises(UserError, match="only 23 samples"):
        train(splits["tiny"], replace(READING, batch_size=24))
    with pytest.raises(UserError, match="4 ranks and 2 micro-batches"):
        train(splits["tiny"], replace(READING, world=4), micro_batches=2)


@pytest.mark.parametrize(("workers", "pin"), [(0, False), (2, False), (2, True)])
def test_damage_stops_the_stream_with_one_message(tmp_path, pretend_gpu, workers, pin):
    images_split(map(noise, range(21)), tmp_path)
    flip_byte(tmp_path / "train-000000.tar", 60_000)
    with pytest.raises(UserError, match=r"^\S+train-000000.tar is damaged[^\n]*$"):
        list(
            evaluation_batches(
                ShardSet(tmp_path).split("train"), replace(READING, workers=workers, pin_memory=pin)
            )
        )


@pytest.mark.parametrize("pin", [False, True])
def test_one_set_of_workers_serves_every_epoch_and_ends_on_closing(splits, pretend_gpu, pin):
    def children():
        return set(psutil.Process().children()) - others

    others = set(psutil.Process().children())
    batches = train(splits["photos"], replace(READING, workers=2, pin_memory=pin), stop_step=10**9)
    with ThreadPoolExecutor(1) as thread:  # started off the main thread, which then ends
        taken = [thread.submit(next, batches).result()]
    workers = children()
    taken += [next(batches) for _ in range(7)]
    assert len(workers) == 2
    assert children() == workers
    batches.close()
    assert not children()
    assert_same(taken, train(splits["photos"], READING))
    assert bool(pretend_gpu) == pin
    assert threading.get_ident() not in pretend_gpu


@pytest.mark.filterwarnings("error::DeprecationWarning:(conceptry|torchvision|torchcodec)")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_decoding_on_a_device_gives_the_same_pictures(split, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    reading = LoaderOptions(Preprocessing(image_size=120), 7, workers=1)
    expected = joined(train(split, reading, stop_step=3))
    batch = joined(train(split, replace(reading, decode_device=torch.device(device)), stop_step=3))
    assert batch.inputs.device.type == device
    assert torch.equal(batch.sample_id, expected.sample_id)
    # A GPU's decoder interpolates colour in its own way.
    tolerance = 0 if device == "cpu" else 1e-4 if batch.inputs.is_floating_point() else 2
    assert (batch.inputs.cpu().float() - expected.inputs).abs().mean() <= tolerance


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_batches_are_pinned(split):
    batches = list(train(split, replace(READING, workers=2, pin_memory=True)))
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)
    assert_same(batches, train(split, READING))


def test_validation_workers_stay_from_one_pass_to_the_next(splits):
    split, reading = splits["photos"], LoaderOptions(Preprocessing(image_size=8), 4, workers=1)
    expected = torch.cat([batch.inputs for batch in evaluation_batches(split, replace(reading, workers=0))])
    others, workers = set(psutil.Process().children()), []
    with closing(RepeatedPass(split, reading)) as validation:
        for _ in range(2):
            assert torch.cat([batch.inputs for batch in validation]).equal(expected)
            workers.append(set(psutil.Process().children()) - others)
    assert workers[0] == workers[1] != set()
    assert set(psutil.Process().children()) == others
