"""The `shard` commands, one for each source. Readers are imported on use, to keep `--help` quick."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from conceptry.shards.sources.benchmarks.protocols import (
    CelebaProtocol,
    ChexpertProtocol,
    CubProtocol,
    TestFraction,
    ValFraction,
)
from conceptry.shards.tables.options import (
    ClassOrder,
    DrawnTest,
    DrawnVal,
    Ordinal,
    SplitNames,
    Subfolders,
    TableOptions,
    WholeSplit,
)
from conceptry.trainer.cli.option_groups import with_option_groups
from conceptry.trainer.cli.shard_output import ShardOutput
from conceptry.utils.errors import UserError

app = typer.Typer(
    help="Turn a data set, or your own images, into shards.\n\n"
    "Example: conceptry shard table my-data/labels.csv --out data/mine",
    no_args_is_help=True,
)

Tables = Annotated[
    list[Path], Argument(metavar="FILE...", help="CSV, TSV, xlsx, Parquet or JSON Lines files.")
]
Download = Annotated[Path, Argument(metavar="PATH", help="The data set's folder, or its tar or zip archive.")]


def source_command(function: Callable[..., None]) -> None:
    app.command()(with_option_groups(function))


@source_command
def digits(output: ShardOutput, val_fraction: ValFraction = 0.15, test_fraction: TestFraction = 0.2) -> None:
    """scikit-learn's 8x8 digits, with incomplete stroke concepts that this project defined.

    Example: conceptry shard digits --out data/digits
    """
    from conceptry.shards.sources.benchmarks.digits import read_digits

    output.write(read_digits(output.seed, val_fraction=val_fraction, test_fraction=test_fraction))


@source_command
def cifar100(path: Download, output: ShardOutput, val_fraction: ValFraction = 0.1) -> None:
    """CIFAR-100 in its binary or Python form, with the superclasses as concepts.

    Example: conceptry shard cifar100 cifar-100-python.tar.gz --out data/cifar100
    """
    from conceptry.shards.sources.benchmarks.cifar100 import read_cifar100

    with output.unpacked(path) as root:
        output.write(read_cifar100(root, val_fraction=val_fraction, seed=output.seed))


@source_command
def cub(path: Download, output: ShardOutput, protocol: CubProtocol) -> None:
    """CUB-200-2011, with the literature's 112 concepts.

    Example: conceptry shard cub CUB_200_2011.tgz --out data/cub
    """
    from conceptry.shards.sources.benchmarks.cub import read_cub

    with output.unpacked(path) as root:
        output.write(read_cub(root, replace(protocol, seed=output.seed)))


@source_command
def travelingbirds(
    path: Download,
    output: ShardOutput,
    protocol: CubProtocol,
    cub: Annotated[
        Path | None, Option(help="CUB's folder or archive, with the labels, if not in PATH.")
    ] = None,
) -> None:
    """CUB's birds on backgrounds that change between training and test.

    Example: conceptry shard travelingbirds TravelingBirds --cub CUB_200_2011.tgz --out data/birds
    """
    from conceptry.shards.sources.benchmarks.cub import read_travelingbirds

    with output.unpacked(path) as root, output.unpacked(cub or root) as labels:
        output.write(read_travelingbirds(root, labels, replace(protocol, seed=output.seed)))


@source_command
def awa2(
    path: Download,
    output: ShardOutput,
    concepts: Annotated[
        Literal["binary", "continuous"], Option(help="Which of the two predicate matrices to read.")
    ] = "binary",
    val_fraction: ValFraction = 0.1,
    test_fraction: TestFraction = 0.2,
) -> None:
    """Animals with Attributes 2, with each class's 85 predicates as concepts.

    Example: conceptry shard awa2 AwA2-data.zip --max-side 512 --out data/awa2
    """
    from conceptry.shards.sources.benchmarks.awa2 import read_awa2

    shares = {"val_fraction": val_fraction, "test_fraction": test_fraction}
    with output.unpacked(path) as root:
        output.write(read_awa2(root, continuous=concepts == "continuous", seed=output.seed, **shares))


@source_command
def chexpert(path: Download, protocol: ChexpertProtocol, output: ShardOutput) -> None:
    """CheXpert: No Finding from the 13 other observations, split by patient.

    Example: conceptry shard chexpert CheXpert-v1.0-small --frontal-only --out data/chexpert
    """
    from conceptry.shards.sources.benchmarks.chexpert import read_chexpert

    with output.unpacked(path) as root:
        output.write(read_chexpert(root, replace(protocol, seed=output.seed)))


@source_command
def nih(
    path: Download, output: ShardOutput, val_fraction: ValFraction = 0.1, test_fraction: DrawnTest = None
) -> None:
    """NIH's ChestX-ray14: finding or none, from 14 findings, split by patient.

    Example: conceptry shard nih CXR8/ --max-side 512 --out data/nih
    """
    from conceptry.shards.sources.benchmarks.nih import read_nih

    options = TableOptions(val_fraction=val_fraction, test_fraction=test_fraction, seed=output.seed)
    with output.unpacked(path) as root, ExitStack() as stack:
        output.write(read_nih(root, options, lambda archive: stack.enter_context(output.unpacked(archive))))


@source_command
def celeba(path: Download, protocol: CelebaProtocol, output: ShardOutput) -> None:
    """CelebA with CEM's task: 8 attributes make the label, and 6 of them are the concepts.

    Example: conceptry shard celeba CelebA --out data/celeba
    """
    from conceptry.shards.sources.benchmarks.celeba import read_celeba

    with output.unpacked(path) as root:
        output.write(read_celeba(root, replace(protocol, seed=output.seed)))


@source_command
def oai(
    path: Download,
    output: ShardOutput,
    concepts: Annotated[
        Literal["graded", "one-hot"], Option(help="Store 10 graded concepts, or 40 binary ones.")
    ] = "graded",
) -> None:
    """OAI knee radiographs, with ten graded concepts and ordered classes.

    PATH holds grade folders and the OAI's table of readings, kxr_sq_bu00.txt; or Pierson et al.'s arrays.

    Example: conceptry shard oai knees --out data/knees
    """
    from conceptry.shards.sources.benchmarks.oai import read_oai

    with output.unpacked(path) as root:
        output.write(read_oai(root, one_hot=concepts == "one-hot", seed=output.seed))


@source_command
def wbcatt(path: Download, output: ShardOutput) -> None:
    """WBCAtt's white blood cells, with 11 attributes. PATH holds its three tables and the PBC images.

    Example: conceptry shard wbcatt WBCAtt --out data/wbcatt
    """
    from conceptry.shards.sources.benchmarks.wbcatt import read_wbcatt

    with output.unpacked(path) as root:
        output.write(read_wbcatt(root))


@source_command
def folders(
    path: Download,
    output: ShardOutput,
    val_fraction: DrawnVal = None,
    test_fraction: DrawnTest = None,
    split: WholeSplit = None,
    split_names: SplitNames = None,
    subfolders: Subfolders = None,
    ordinal: Ordinal = False,
    class_order: ClassOrder = None,
) -> None:
    """Your own images as CLASS/ or SPLIT/CLASS/, with no concepts. `conceptry annotate` adds them.

    Example: conceptry shard folders photos --out data/photos
    """
    from conceptry.shards.sources.folders import read_folders

    options = TableOptions(
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        seed=output.seed,
        split=split,
        split_names=split_names,
        subfolders=subfolders,
        ordinal=ordinal,
        class_order=class_order,
    )
    with output.unpacked(path) as root:
        output.write(read_folders(root, options))


def _completed(options: TableOptions, output: ShardOutput) -> TableOptions:
    """With what --seed and --skip-bad mean for a table."""
    unlabelled = options.unlabelled or ("skip" if output.skip_bad else "keep")
    return replace(options, seed=output.seed, unlabelled=unlabelled)


@source_command
def table(
    paths: Tables,
    output: ShardOutput,
    options: TableOptions,
    images: Annotated[Path | None, Option(help="The images' folder or archive, if not beside FILE.")] = None,
    features: Annotated[
        list[Path] | None,
        Option(metavar="X.npy", help="Your own embeddings, a row for each row, and no images."),
    ] = None,
) -> None:
    """Your own images, with tables that have a row for each image or for each class folder.

    The columns are image (a path relative to FILE), label, and if present split, group and fold.
    Every other column is a concept. Several tables take their splits from their names.

    Example: conceptry shard table my-data/labels.csv --keep site --out data/mine
    """
    from conceptry.shards.sources.feature_table import read_own_features
    from conceptry.shards.sources.files.archives import is_archive
    from conceptry.shards.sources.image_table import read_own_images

    options = _completed(options, output)
    if features and (images or output.max_side or output.pixel_range):
        raise UserError(
            "--features takes the place of images. Leave out --images, --max-side and --pixel-range."
        )
    with ExitStack() as stack:
        paths = [stack.enter_context(output.unpacked(path)) if is_archive(path) else path for path in paths]
        folder = stack.enter_context(output.unpacked(images)) if images else None
        scratch = Path(stack.enter_context(output.scratch_folder())).absolute()
        if features:
            output.write(read_own_features(paths, features, options))
        else:
            output.write(read_own_images(paths, options, folder, scratch))


@source_command
def webdataset(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Tars, folders of tars, or patterns.")],
    output: ShardOutput,
    options: TableOptions,
    table: Annotated[Path | None, Option(help="Labels for each key, or concepts for each class.")] = None,
) -> None:
    """WebDataset tars that you already have.

    Example: conceptry shard webdataset tars --table labels.csv --out data/mine
    """
    from conceptry.shards.sources.webdataset import read_webdataset

    with output.scratch_folder() as scratch:
        output.write(read_webdataset(paths, _completed(options, output), Path(scratch), table))
