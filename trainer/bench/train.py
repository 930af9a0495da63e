"""Whole training steps, with loading, logging and checkpoints, against a bare PyTorch loop."""

import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.loading.batch import Batch
from conceptry.shards.loading.loader import LoaderOptions, training_batches
from conceptry.shards.reader import ShardSet
from conceptry.shards.writing.features import write_features
from conceptry.shards.writing.writer import write_shards
from conceptry.trainer.backbones.backbone import precision_on
from conceptry.trainer.bench.loader import made_photo
from conceptry.trainer.bench.timing import Row, measure, summarize
from conceptry.trainer.config.loading import build_config
from conceptry.trainer.config.schema import Config
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.runs.data import make_network_config
from conceptry.trainer.training.optimizer import Schedule
from conceptry.trainer.training.run import train
from conceptry.trainer.training.setup import build_engine, build_network
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch, meeting_place
from conceptry.utils.process import keep_freed_memory

WIDTH, CONCEPTS, CLASSES = 512, 112, 200
_COMMON: dict[str, Any] = {
    "model.name": "cbm",
    "train.epochs": 100_000,
    "train.validate_every": 100_000,
    "train.schedule": "constant",
    "train.tensorboard_extras": False,
}
_RESNET: dict[str, Any] = {
    "backbone.name": "resnet18",
    "backbone.pretrained": False,
    "data.interpolation": "bilinear",
    "data.augment.crop_scale": 0.08,
    "data.augment.flip": True,
    "train.batch_size": 32,
}


def cached_head(device: torch.device, repeats: int) -> list[Row]:
    """A linear CBM on cached features, where the loop's own cost shows most."""
    with tempfile.TemporaryDirectory() as scratch:
        images = _write_data(Path(scratch) / "images", 4096, _numbered_image)
        write_features(
            images,
            Path(scratch) / "data",
            lambda pixels: torch.randn(len(pixels), WIDTH),
            extractor={"name": "random"},
            preprocessing=Preprocessing(image_size=1),
            progress=False,
        )
        config = _config(scratch, device, {"train.batch_size": 128})
        bare = _bare_steps(nn.Identity(), list(islice(_batches(config), 32)), device)
        # Each turn holds a save, which ends before the bare loop is timed.
        seconds = _take_turns(config, {"bare": bare}, config.train.checkpoint_every, repeats)
    return summarize("cached-head", seconds)


def resnet(device: torch.device, repeats: int) -> list[Row]:
    """`decoding` is the loader alone, which the bare loop is spared."""
    with tempfile.TemporaryDirectory() as scratch:
        _write_data(Path(scratch) / "data", 64, made_photo)
        config = _config(scratch, device, _RESNET)
        in_memory = [batch._replace(inputs=batch.inputs / 255) for batch in islice(_batches(config), 2)]
        bare = _bare_steps(timm.create_model("resnet18", num_classes=0), in_memory, device)
        with closing(_batches(config)) as stream:
            others = {"bare": bare, "decoding": lambda: next(stream)}
            seconds = _take_turns(config, others, 20 if device.type == "cuda" else 1, repeats)
    rows = summarize("resnet18", seconds)
    if device.type == "cuda":  # workers decode while the GPU trains, so there is nothing to take off
        return rows
    rounds = zip(seconds["conceptry"], seconds["decoding"], seconds["bare"], strict=True)
    beyond = statistics.median((ours - decoding) / bare for ours, decoding, bare in rounds)
    return [*rows[:-1], replace(rows[-1], details={"ratio_beyond_decoding": beyond})]


def two_ranks(device: torch.device, repeats: int) -> list[Row]:
    """One rank against two, on one thread each and with the same global batch.

    `two-unconnected` is two runs with half the batch each: the most that this machine lets two ranks gain.
    """
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        raise UserError("The case resnet18-ranks needs two GPUs, or --device cpu.")
    half = _RESNET["train.batch_size"]
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        _write_data(Path(scratch) / "data", 64, made_photo)

        def run(name: str, batch_size: int) -> Config:
            settings = {"train.batch_size": batch_size, "run.dir": f"{scratch}/{name}"}
            return _config(scratch, device, _RESNET | settings)

        jobs = {
            "one-rank": [(run("one", 2 * half), Launch())],
            "two-ranks": [(run("two", 2 * half), Launch(rank, 2, rank, 2)) for rank in range(2)],
            "two-unconnected": [(run(f"half-{slot}", half), Launch(0, 1, slot, 2)) for slot in range(2)],
        }
        steps = {name: stack.enter_context(stepped(job)) for name, job in jobs.items()}
        rows = measure("resnet18-ranks", steps, repeats=repeats, warmup=2)
    return [replace(row, details={"speed_up": 1 / row.ratio}) for row in rows]


def batch_norm(device: torch.device, repeats: int) -> list[Row]:
    """The engine's step on ResNet-18 with local BatchNorm, and with grouped."""
    size, ranks = 128 if device.type == "cuda" else 64, Ranks(device)
    with tempfile.TemporaryDirectory() as scratch:
        shards, steps = _write_data(Path(scratch) / "data", size, made_photo), {}
        for kind in ("local", "grouped"):
            settings = {"train.batch_size": size, "backbone.batch_norm": kind}
            config = _config(scratch, device, _RESNET | settings)
            engine = build_engine(
                config, ranks, build_network(config, make_network_config(config, shards), ranks)
            )
            batch = next(_batches(config)).to(device)
            steps[kind] = partial(engine.step, [batch], 0, Schedule(config.train, 1).rates(0))
        return measure("batch-norm", steps, repeats=repeats, warmup=2, device=device)


CASES = {
    "cached-head": cached_head,
    "resnet18": resnet,
    "resnet18-ranks": two_ranks,
    "batch-norm": batch_norm,
}


class _Turns(threading.Event):
    """The loop asks before each step whether to stop. Every so many steps, the other variants get a turn."""

    def __init__(self, others: Mapping[str, Callable[[], object]], steps: int, on_gpu: bool) -> None:
        super().__init__()
        self.others, self.steps, self.on_gpu = others, steps, on_gpu
        self.asked = count()
        self.seconds: dict[str, list[float]] = {name: [] for name in (*others, "conceptry")}
        self.since = self._now()

    def is_set(self) -> bool:
        step = next(self.asked)
        if step and step % self.steps == self.steps // 2:
            self._lap("conceptry")
            for name, variant in self.others.items():
                for _ in range(self.steps):
                    variant()
                self._lap(name)
        return False

    def _lap(self, name: str) -> None:
        before, self.since = self.since, self._now()
        self.seconds[name].append((self.since - before) / self.steps)

    def _now(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


def _take_turns(
    config: Config, others: Mapping[str, Callable[[], object]], steps: int, repeats: int
) -> dict[str, list[float]]:
    """Each variant's seconds for a step, in each round after a first one that warms up."""
    turns = _Turns(others, steps, config.train.device == "cuda")
    length = config.train.model_copy(update={"max_steps": steps * repeats + max(2, steps // 2 + 1)})
    train(config.model_copy(update={"train": length}), stop=turns)
    return {name: seconds[1:] for name, seconds in turns.seconds.items()}


def _bare_steps(backbone: nn.Module, batches: list[Batch], device: torch.device) -> Callable[[], None]:
    """The same layers, losses, precision, memory format and optimiser, on tensors that are already there."""
    layers = nn.ModuleList([backbone, nn.Linear(WIDTH, CONCEPTS), nn.Linear(CONCEPTS, CLASSES)])
    layers = layers.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    _, concept_layer, head = layers
    optimizer = torch.optim.AdamW(layers.parameters(), fused=True)
    ready = [batch._replace(inputs=_channels_last(batch.inputs)).to(device) for batch in batches]
    steps, halved = count(), precision_on(device, "auto") == "bf16" and not isinstance(backbone, nn.Identity)
    autocast: Callable[[], Any] = (
        partial(torch.autocast, device.type, torch.bfloat16) if halved else nullcontext
    )

    def step() -> None:
        batch = ready[next(steps) % len(ready)]
        with autocast():
            features = backbone(batch.inputs)
        logits = concept_layer(features.float() if halved else features)
        loss = CONCEPTS * functional.binary_cross_entropy_with_logits(logits, batch.concepts)
        loss = loss + functional.cross_entropy(head(batch.concepts), batch.label)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def _channels_last(inputs: Tensor) -> Tensor:
    return inputs.contiguous(memory_format=torch.channels_last) if inputs.ndim == 4 else inputs


def _config(scratch: str, device: torch.device, settings: Mapping[str, Any]) -> Config:
    places = {"data.path": f"{scratch}/data", "run.dir": f"{scratch}/run", "train.device": device.type}
    return build_config({**_COMMON, **places, **settings})


def _batches(config: Config) -> Generator[Batch, None, None]:
    split = ShardSet(config.data.path).split("train")
    loader_options = LoaderOptions(config.data.preprocessing, config.train.batch_size)
    return training_batches(split, loader_options, config.data.augment, seed=0, start_step=0, stop_step=10**6)


def _numbered_image(row: int) -> NDArray[np.uint8]:
    """Two pixels that no other row has: a validation image that is also a training image is not scored."""
    return np.array([divmod(row, 256)], np.uint8)


def _write_data(folder: Path, training_samples: int, image: Callable[[int], Any]) -> ShardSet:
    random = np.random.default_rng(0)
    samples = [
        Sample(
            str(row),
            image(row),
            int(random.integers(CLASSES)),
            (random.random(CONCEPTS) < 0.2).astype(np.float32),
            "train" if row < training_samples else "val",
        )
        for row in range(training_samples + 2)
    ]
    concepts = [Concept(name=f"concept {column}", group="all") for column in range(CONCEPTS)]
    write_shards(Source("made", concepts, list(map(str, range(CLASSES))), samples), folder, progress=False)
    return ShardSet(folder)


@contextmanager
def stepped(job: Sequence[tuple[Config, Launch]]) -> Iterator[Callable[[], None]]:
    """Starts a one-thread process for each entry, and gives a function that has them all take one step."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="conceptry-") as folder, ExitStack() as stack:
        pipes = []
        for config, launch in job:
            ours, theirs = context.Pipe()
            environment = meeting_place(folder) | launch.environment() | {"OMP_NUM_THREADS": "1"}
            process = context.Process(target=_train, args=(config, environment, theirs))
            process.start()
            theirs.close()  # or its death would go unnoticed
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(ours)

        def wait() -> None:
            try:
                for pipe in pipes:
                    pipe.recv()
            except EOFError:
                raise RuntimeError("a training process of the benchmark ended early") from None

        def step() -> None:
            for pipe in pipes:
                pipe.send(None)
            wait()

        wait()
        yield step


class _WaitsToBeTold(threading.Event):
    """The loop asks before each step whether to stop."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self.pipe = pipe

    def is_set(self) -> bool:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.pipe.send(None)
        self.pipe.recv()
        return False


def _train(config: Config, environment: dict[str, str], pipe: Connection) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    keep_freed_memory()
    train(config, stop=_WaitsToBeTold(pipe))
