"""`conceptry bench`: speed beside honest baselines, on this machine."""

import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conceptry.trainer.cli.annotate import DEFAULT_MODEL
from conceptry.utils.console import figure, figure_table, print_json
from conceptry.utils.errors import UserError
from conceptry.utils.process import keep_freed_memory

if TYPE_CHECKING:
    import torch

    from conceptry.trainer.bench.timing import Row

app = typer.Typer(
    help="Measure speed on this machine, beside baselines.\n\nExample: conceptry bench train --quick",
    no_args_is_help=True,
)

JsonOption = Annotated[bool, typer.Option("--json", help="Print the rows and the hardware as JSON.")]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="CPU threads; torch's own choice by default.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]


@app.command()
def langevin(
    case: Annotated[
        list[str] | None, typer.Option(help="celeba, chexpert, chexpert-wide or cub; repeat it for several.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Three rounds, and no torch.compile.")] = False,
    threads: ThreadsOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time the Langevin chain. Ratios are to the floor: the chain's matrix products alone, by torch.

    Example: conceptry bench langevin --case cub --threads 1 --quick
    """
    from conceptry.trainer.bench.langevin import CASES, run_case

    names = _chosen(case or CASES, CASES)
    target = set_up(device, threads)
    rows = []
    for name in names:
        print(f"Timing {name}", file=sys.stderr)
        rows += run_case(name, target, repeats=3 if quick else 15, compiled=not quick)
    show(rows, target, as_json)


@app.command()
def loader(
    data: Annotated[Path | None, typer.Option(help="Shards of images; made-up photos by default.")] = None,
    workers: Annotated[int, typer.Option(min=0, help="Worker processes of each loader.")] = 0,
    quick: Annotated[bool, typer.Option("--quick", help="Two short rounds.")] = False,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time augmented 224-pixel batches. Ratios are to stock webdataset with PIL and torchvision.

    Example: conceptry bench loader --data data/cub --workers 2
    """
    from conceptry.trainer.bench.loader import benchmark_loader

    target = set_up(device, threads=1)  # as in a worker of either loader
    repeats, batches = (2, 1) if quick else (7, 16)
    print("Timing the loaders", file=sys.stderr)
    rows = benchmark_loader(data, workers=workers, repeats=repeats, batches=batches, device=target)
    show(rows, target, as_json)


@app.command()
def train(
    case: Annotated[
        list[str] | None,
        typer.Option(help="cached-head, resnet18, resnet18-ranks or batch-norm; by default the first two."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Two rounds.")] = False,
    threads: ThreadsOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time whole training steps. Ratios are to a bare PyTorch loop on tensors in memory.

    Example: conceptry bench train --case cached-head --quick
    """
    from conceptry.trainer.bench.train import CASES

    names = _chosen(case or ["cached-head", "resnet18"], CASES)
    target = set_up(device, threads)
    keep_freed_memory()  # as `conceptry train` does; the bare loop gains as much
    show([row for name in names for row in CASES[name](target, 2 if quick else 21)], target, as_json)


@app.command()
def predict(
    model: Annotated[str, typer.Option(metavar="NAME", help="As `conceptry presets` lists it.")] = "codebook",
    quick: Annotated[bool, typer.Option("--quick", help="Three rounds.")] = False,
    threads: ThreadsOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time one prediction. Ratios are to decoding and a bare ResNet-18, or to a tenth of the concepts.

    Example: conceptry bench predict --model cbm --threads 1
    """
    from conceptry.trainer.bench.predict import benchmark_predict

    target = set_up(device, threads)
    show(benchmark_predict(model, target, 3 if quick else 21), target, as_json)


@app.command()
def head(
    classes: Annotated[int, typer.Option(min=2, max=2000, help="Each has 20 samples.")] = 1000,
    quick: Annotated[bool, typer.Option("--quick", help="One round, and not three.")] = False,
    threads: ThreadsOption = None,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Time the fit of a head on true concepts. Ratios are to L-BFGS with autograd in float64.

    Example: conceptry bench head --classes 200 --threads 1
    """
    from conceptry.trainer.bench.head import benchmark_head

    target = set_up(device, threads)
    show(benchmark_head(classes, target, 1 if quick else 3), target, as_json)


@app.command()
def annotate(
    model: Annotated[str, typer.Option(metavar="NAME", help="As for `conceptry annotate`.")] = DEFAULT_MODEL,
    images: Annotated[int, typer.Option(min=1, help="How many made-up photos.")] = 2048,
    precision: Annotated[Literal["auto", "fp32", "bf16"], typer.Option(help="As train.precision.")] = "auto",
    quick: Annotated[bool, typer.Option("--quick", help="One round, and not three.")] = False,
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time `annotate` with 100 and 4,500 phrases. Ratios are to a bare open_clip loop with 100.

    Example: conceptry bench annotate --images 512 --quick
    """
    from conceptry.trainer.bench.annotate import benchmark_annotate

    target = set_up("auto", threads)
    keep_freed_memory()
    show(benchmark_annotate(model, images, precision, 1 if quick else 3), target, as_json)


@app.command()
def jobs(
    case: Annotated[
        list[str] | None, typer.Option(help="embed, predict or shard; repeat it for several.")
    ] = None,
    photos: Annotated[
        int | None,
        typer.Option(min=8, max=100_000, help="How many made-up photos; a thousand or two by default."),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="One round, and not three.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Time commands on two ranks, and when repeated after a kill at 70%. Ratios are to one unbroken rank.

    Example: conceptry bench jobs --case predict --quick
    """
    from conceptry.trainer.bench.jobs import CASES, benchmark_jobs

    names, target = _chosen(case or CASES, CASES), set_up("cpu", threads=1)
    show(benchmark_jobs(names, photos, 1 if quick else 3), target, as_json)


@app.command()
def scale(as_json: Annotated[bool, typer.Option("--json", help="Print the rows as JSON.")] = False) -> None:
    """Count one rank's operations and traffic in a step, on 1 rank and on 64. Needs no GPU.

    Example: conceptry bench scale --json
    """
    from conceptry.trainer.bench.scale import count_batch_norm, count_steps

    rows, batch_norm = count_steps(), count_batch_norm()
    if as_json:
        print_json({"rows": rows, "batch_norm": batch_norm})
        return
    table = figure_table("case", "ranks", "GFLOP", "ratio", "model", "MB", "gradient", show_edge=False)
    alone = {row["case"]: row["flops"] for row in rows if row["ranks"] == 1}
    for row in rows:
        units = {"flops": 1e9, "model_flops": 1e9, "bytes": 1e6, "gradient_bytes": 1e6}
        flops, *rest = (f"{row[key] / unit:,.1f}" for key, unit in units.items())
        table.add_row(row["case"], str(row["ranks"]), flops, figure(row["flops"] / alone[row["case"]]), *rest)
    Console().print(table)
    print("ResNet-50 at 224 pixels, 128 samples a rank, 112 concepts and 200 classes, under DDP.")
    print("`model` is the concept model's part of the operations, and `gradient` DDP's part of the bytes.")
    table = figure_table("BatchNorm", "launches", "GB moved", "ratio", show_edge=False)
    for row in batch_norm:
        cells = f"{row['operations']:,}", f"{row['bytes'] / 1e9:.1f}", figure(row["bytes_ratio"])
        table.add_row(row["variant"], *cells)
    Console().print("", table)
    print("The backbone's forward and backward passes on a GPU, in bf16.")


def _chosen(names: Iterable[str], cases: Collection[str]) -> list[str]:
    if unknown := [name for name in names if name not in cases]:
        raise UserError(f"there is no case {unknown[0]!r}: choose from {', '.join(cases)}")
    return list(dict.fromkeys(names))


def set_up(device: str, threads: int | None) -> "torch.device":
    """Apply --threads, and make the device that --device names the current one."""
    import torch

    from conceptry.trainer.distributed.devices import choose_device

    if threads is not None:
        torch.set_num_threads(threads)
    target = choose_device(device)
    if target.type == "cuda":
        torch.cuda.set_device(target)
    return target


def show(rows: list["Row"], device: "torch.device", as_json: bool) -> None:
    from conceptry.trainer.bench.timing import hardware

    machine = hardware(device)
    if as_json:
        print_json({"rows": [row.as_json() for row in rows], "hardware": machine})
        return
    details = list(dict.fromkeys(name for row in rows for name in row.details))
    table = Table("case", "variant", box=None)
    for heading in ("median ms", "20-80% ms", "ratio", *details):
        table.add_column(heading.replace("_", " "), justify="right")
    for row in rows:
        spread = f"{row.p20 * 1e3:.2f}-{row.p80 * 1e3:.2f}"
        cells = [row.case, row.variant, row.seconds * 1e3, spread, row.ratio]
        cells += [row.details.get(name, "") for name in details]
        table.add_row(*(Text(f"{cell:.2f}" if isinstance(cell, float) else str(cell)) for cell in cells))
    console = Console()
    console.print(table)
    console.print(Text(", ".join(f"{name}: {value}" for name, value in machine.items() if value is not None)))
