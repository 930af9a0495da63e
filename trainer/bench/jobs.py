"""Whole commands on a folder of photos: on one rank and on two, and repeated after a kill."""

import csv
import io
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from PIL import Image

from conceptry.trainer.bench.loader import made_photo
from conceptry.trainer.bench.timing import Row, summarize
from conceptry.utils.errors import UserError
from conceptry.utils.launch import Launch, meeting_place
from conceptry.utils.outputs import digest_of

IMAGE_SIZE, KILLED_AT = 128, 0.7
# For each case, its command, the number of photos that it takes by default, and its variants.
CASES = {
    "embed": (
        f"embed shards --backbone resnet18 --no-pretrained --image-size {IMAGE_SIZE} --out out",
        1024,
        ("two-ranks",),
    ),
    "predict": ("predict run photos --out out/predictions.csv", 1024, ("two-ranks", "resumed")),
    "shard": ("shard table photos.csv --max-side 256 --out out", 2048, ("resumed",)),
}
_TRAIN = (
    "train photos-cbm data.path=shards run.dir=run backbone.name=resnet18 backbone.pretrained=false "
    f"data.image_size={IMAGE_SIZE} train.batch_size=2 train.max_steps=1 train.tensorboard_extras=false"
)
_IMPORTED = [
    "timm",
    *(
        f"conceptry.trainer.{name}"
        for name in ("cli.main", "inference.embed", "inference.table", "bench.jobs")
    ),
]


def benchmark_jobs(cases: Iterable[str], photos: int | None, repeats: int) -> list[Row]:
    """Each process has one CPU thread, and starts with Python's imports done: those
    take the same time for any number of photos, and are given apart as `import_seconds`."""
    multiprocessing.set_forkserver_preload(_IMPORTED)
    rows = []
    with tempfile.TemporaryDirectory(prefix="conceptry-") as scratch:
        import_seconds = _Commands(Path(scratch)).run("--version")
        prepared = cache(lambda count: _Commands(_write_photos(Path(scratch, str(count)), count)))
        for case in cases:
            print(f"Timing {case}", file=sys.stderr)
            command, count, variants = CASES[case]
            commands = prepared(photos or count)
            if case != "shard":
                commands.run_once("shard table photos.csv --out shards", "shards")
            if case == "predict":
                commands.run_once(_TRAIN, "run")
            rows += _time_case(case, commands, command, variants, repeats)
    return [replace(row, details=row.details | {"import_seconds": import_seconds}) for row in rows]


def _time_case(
    case: str, commands: "_Commands", command: str, variants: Sequence[str], repeats: int
) -> list[Row]:
    seconds: dict[str, list[float]] = {name: [] for name in ("one-rank", *variants)}
    outputs: dict[str, list[dict[str, str]]] = {name: [] for name in seconds}
    out = commands.folder / "out"
    for name in list(seconds) * repeats:
        if name == "resumed":
            commands.run(command, kill_after=KILLED_AT * seconds["one-rank"][-1])
        seconds[name].append(commands.run(command, ranks=2 if name == "two-ranks" else 1))
        outputs[name].append({path.name: digest_of(path) for path in out.iterdir() if path.is_file()})
        shutil.rmtree(out)
    return [
        replace(
            row,
            details={"speed_up": 1 / row.ratio, "same_bytes": outputs[row.variant] == outputs["one-rank"]},
        )
        for row in summarize(case, seconds)
    ]


class _Commands:
    """Runs conceptry's commands in a folder, as forks of a server that has done the imports."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run_once(self, command: str, result: str) -> None:
        if not (self.folder / result).exists():
            self.run(command)

    def run(self, command: str, *, ranks: int = 1, kill_after: float | None = None) -> float:
        """Returns the seconds that it took."""
        context, log = multiprocessing.get_context("forkserver"), self.folder / "log"
        log.write_text("")
        with tempfile.TemporaryDirectory(prefix="conceptry-") as place:
            shared = meeting_place(place) | {
                "OMP_NUM_THREADS": "1",
                "CUDA_VISIBLE_DEVICES": "",
                "CONCEPTRY_CACHE": f"{self.folder}/cache",
            }
            processes = [
                context.Process(
                    target=_run,
                    args=(command, log, shared | Launch(rank, ranks, rank, ranks).environment()),
                )
                for rank in range(ranks)
            ]
            started = time.perf_counter()
            try:
                for process in processes:
                    process.start()
                for process in processes:
                    process.join(kill_after)
                    if process.exitcode:
                        raise UserError(f"`conceptry {command}` failed:\n{log.read_text()}")
                    if kill_after and process.exitcode == 0:
                        raise UserError(f"`conceptry {command}` ended before its kill. Raise --photos.")
                return time.perf_counter() - started
            finally:
                for process in filter(lambda process: process.is_alive(), processes):
                    process.kill()
                    process.join()


def _run(command: str, log: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.chdir(log.parent)
    torch.set_num_threads(1)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["conceptry", *command.split()]
    runpy.run_module("conceptry", run_name="__main__")


def _write_photos(folder: Path, count: int) -> Path:
    """A few made-up photos, cropped so that no two files are alike, and their table."""
    (folder / "photos").mkdir(parents=True)
    originals = [Image.open(io.BytesIO(made_photo(seed))) for seed in range(16)]
    with (folder / "photos.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "label", "split", "striped"])
        for number in range(count):
            crop, original = divmod(number, len(originals))
            name, photo = f"photos/{number:06d}.jpg", originals[original]
            photo.crop((*divmod(crop, 64), *photo.size)).save(folder / name, quality=85)
            table.writerow([name, "ab"[number % 2], "val" if number < 4 else "train", int(number % 3 == 0)])
    return folder
