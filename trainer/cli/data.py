"""The `shard`, `relabel` and `inspect` commands. Readers are imported on use, to keep `--help` quick."""

import os
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, is_dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from conceptry.utils.console import print_json
from conceptry.utils.errors import UserError

if TYPE_CHECKING:
    from conceptry.shards.format.source import Source
    from conceptry.shards.sources.columns import TableOptions

shard = typer.Typer(help="Turn a data set, or your own images, into shards.", no_args_is_help=True)

Download = Annotated[Path, Argument(metavar="PATH", help="The data set's folder, or its tar or zip archive.")]
ValFraction = Annotated[float, Option(min=0, max=1, help="Share to hold out for validation.")]
TestFraction = Annotated[float, Option(min=0, max=1, help="Share to hold out for testing.")]
DrawnVal = Annotated[
    float | None, Option(min=0, max=1, help="Share to hold out for validation; 0.1 if the data has none.")
]
DrawnTest = Annotated[
    float | None, Option(min=0, max=1, help="Share to hold out for testing; 0.2 if the data has no splits.")
]
Names = list[str] | None
WholeSplit = Annotated[Literal["train", "val", "test"] | None, Option(help="The split of every sample.")]
SplitNames = Annotated[
    Literal["use", "ignore"] | None,
    Option(help="Follow train, val and test in paths, or ignore them and draw the splits anyway."),
]
Subfolders = Annotated[
    Literal["class", "group", "ignore"] | None,
    Option(help="What the inner folders are: classes, groups such as patients, or nothing."),
]


@dataclass
class Writing:
    """The options of every source."""

    out: Annotated[Path, Option(metavar="DIR", help="The folder to write the shards to.")]
    seed: Annotated[
        int, Option(min=0, max=2**32 - 1, help="Seeds the splits and the order in the shards.")
    ] = 0
    max_side: Annotated[
        int | None, Option(min=1, help="Shrink images whose longer side has more pixels.")
    ] = None
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out bad samples, and count them.")] = False
    pixel_range: Annotated[
        str | None, Option(metavar="BLACK:WHITE", help="For images of more than 8 bits, such as 0:4095.")
    ] = None

    @property
    def scratch(self) -> Path | None:
        """Beside the shards: the system's temporary folder is often too small for a data set."""
        beside = next((folder for folder in self.out.resolve().parents if folder.is_dir()), None)
        return beside if beside and os.access(beside, os.W_OK) else None

    def unpacked(self, path: Path) -> AbstractContextManager[Path]:
        from conceptry.shards.sources.files.archives import as_folder

        return as_folder(path, self.scratch)

    def scratch_folder(self) -> AbstractContextManager[str]:
        return tempfile.TemporaryDirectory(prefix=".conceptry-unpacked-", dir=self.scratch)

    def write(self, source: "Source") -> None:
        from conceptry.shards.format.attributes import attributes, exclusive_groups
        from conceptry.shards.reader import ShardSet
        from conceptry.shards.writing.writer import write_shards

        settings: dict[str, Any] = vars(self) | {"pixel_range": _parse_range(self.pixel_range)}
        manifest = write_shards(source, **settings)
        written = map(ShardSet(self.out).split, manifest.splits)
        concepts = attributes(manifest.concepts, exclusive_groups(manifest.concepts, written))
        splits = ", ".join(f"{split.count:,} {name}" for name, split in manifest.splits.items())
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(c.kind for c in concepts).items()) or "none"
        print(f"Wrote {self.out}. Samples: {splits}. Classes: {len(manifest.classes)}. Concepts: {kinds}.")
        if unlabelled := sum(sample.label is None for sample in source.samples):
            print(f"{unlabelled:,} samples have no label. They train the concepts alone, and are not scored.")
        if source.name in ("table", "webdataset", "folders"):
            if words := [concept.name for concept in concepts if concept.values]:
                print(f"Categorical: {', '.join(words[:20])}{', ...' * (len(words) > 20)}.")
            sizes = Counter(sample.label for sample in source.samples if sample.label is not None)
            if lone := [repr(source.classes[label]) for label, size in sizes.items() if size == 1][:10]:
                print(f"Classes with a single image, perhaps misspelt: {', '.join(lone)}.", file=sys.stderr)
        command = "inspect {}" if concepts else "annotate {} --concepts phrases.txt --out DIR"
        print(f"Next: conceptry {command.format(shlex.quote(str(self.out)))}")


def _parse_range(text: str | None) -> tuple[float, float] | None:
    try:
        black, white = map(float, (text or "0:0").split(":"))
    except ValueError:
        raise UserError(f"--pixel-range takes BLACK:WHITE, such as 0:4095, not '{text}'.") from None
    return (black, white) if text else None


@dataclass
class CubFlags:
    concepts: Annotated[
        Literal["vote", "class", "image", "soft"],
        Option(
            help="vote: each class's majority answer. class: the class-level file, cut at 50. "
            "image: each image's own answers. soft: those, weighted by certainty."
        ),
    ] = "vote"
    val_fraction: ValFraction = 0.2
    split_from: Annotated[
        Path | None,
        Option(help="The CBM paper's split: a list of validation ids, or the folder of its pickles."),
    ] = None


@dataclass
class TableFlags:
    rename: Annotated[Names, Option(metavar="OLD=NEW", help="Rename a column. May be repeated.")] = None
    drop: Annotated[Names, Option(metavar="COLUMN", help="Leave out a column. May be repeated.")] = None
    graded: Annotated[Names, Option(metavar="COLUMN", help="A concept in grades. May be repeated.")] = None
    continuous: Annotated[Names, Option(metavar="COLUMN", help="A measured concept. May be repeated.")] = None
    categorical: Annotated[
        Names, Option(metavar="COLUMN", help="A concept with exclusive values. May be repeated.")
    ] = None
    keep: Annotated[
        Names, Option(metavar="COLUMN", help="Store it, but not as a concept. May be repeated.")
    ] = None
    split: WholeSplit = None
    split_names: SplitNames = None
    subfolders: Subfolders = None
    guess_groups: Annotated[
        bool, Option(help="Keep rows in one split if they share an id in a kept or dropped column.")
    ] = True
    unlabelled: Annotated[
        Literal["keep", "skip"] | None,
        Option(help="Samples with no label. They stay, except with --skip-bad."),
    ] = None
    label_minus_one: Annotated[
        Literal["unlabelled", "class"] | None, Option(help="What the label -1 means.")
    ] = None
    letter_case: Annotated[
        Literal["ignore", "keep"] | None, Option(help="Whether A and a are one class.")
    ] = None
    missing: Annotated[
        Names, Option(metavar="WORD", help="A label or value that means missing. May be repeated.")
    ] = None
    not_missing: Annotated[
        Names, Option(metavar="WORD", help="A label or value, such as NA, that is a name. May be repeated.")
    ] = None
    minus_one: Annotated[Literal["absent", "unknown", "present"] | None, Option(help="What -1 means.")] = None
    blank: Annotated[Literal["absent", "unknown"] | None, Option(help="What an empty cell means.")] = None
    decimal: Annotated[Literal["point", "comma"] | None, Option(help="The decimal mark in 1,234.")] = None
    sheet: Annotated[str | None, Option(help="The sheet of an xlsx workbook.")] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of a text table, such as gbk or cp1252.")
    ] = None
    val_fraction: DrawnVal = None
    test_fraction: DrawnTest = None

    def options(self, to: Writing) -> "TableOptions":
        from conceptry.shards.sources.columns import TableOptions
        from conceptry.shards.tables.concepts import ConceptOptions

        renames = {}
        for pair in self.rename or []:
            old, _, new = (part.strip() for part in pair.rpartition("="))
            if not old or not new:
                raise UserError(f"--rename takes OLD=NEW, such as --rename filename=image, not '{pair}'.")
            renames[old] = new
        concepts = ConceptOptions(
            self.minus_one,
            self.blank,
            self.decimal,
            self.graded or (),
            self.continuous or (),
            self.categorical or (),
        )
        return TableOptions(
            renames,
            self.drop or (),
            self.sheet,
            concepts,
            self.val_fraction,
            self.test_fraction,
            to.seed,
            keep=self.keep or (),
            split=self.split,
            skip_unlabelled=self.unlabelled == "skip" if self.unlabelled else to.skip_bad,
            label_minus_one=self.label_minus_one,
            letter_case=self.letter_case,
            encoding=self.encoding,
            missing=self.missing or (),
            not_missing=self.not_missing or (),
            split_names=self.split_names,
            subfolders=self.subfolders,
            guess_groups=self.guess_groups,
        )


def source_command(function: Callable[..., None]) -> None:
    shard.command()(with_option_groups(function))


def with_option_groups(function: Callable[..., None]) -> Callable[..., None]:
    """A parameter that is a dataclass stands for an option for each of its fields."""
    own = signature(function).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in own.items() if is_dataclass(one.annotation)
    }

    @wraps(function)
    def command(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in signature(group).parameters})
        function(**values)

    options = [one for name, one in own.items() if name not in groups]
    options += [one for group in groups.values() for one in signature(group).parameters.values()]
    command.__signature__ = Signature([one.replace(kind=one.KEYWORD_ONLY) for one in options])  # type: ignore[attr-defined]
    command.__annotations__ = {one.name: one.annotation for one in options}
    return command


@source_command
def digits(to: Writing, val_fraction: ValFraction = 0.15, test_fraction: TestFraction = 0.2) -> None:
    """scikit-learn's 8x8 digits, with incomplete stroke concepts that this project defined."""
    from conceptry.shards.sources.benchmarks.digits import read_digits

    to.write(read_digits(to.seed, val_fraction=val_fraction, test_fraction=test_fraction))


@source_command
def cifar100(path: Download, to: Writing, val_fraction: ValFraction = 0.1) -> None:
    """CIFAR-100 in its binary or Python form, with the superclasses as concepts."""
    from conceptry.shards.sources.benchmarks.cifar100 import read_cifar100

    with to.unpacked(path) as root:
        to.write(read_cifar100(root, val_fraction=val_fraction, seed=to.seed))


@source_command
def cub(path: Download, to: Writing, flags: CubFlags) -> None:
    """CUB-200-2011, with the literature's 112 concepts."""
    from conceptry.shards.sources.benchmarks.cub import CubProtocol, read_cub

    with to.unpacked(path) as root:
        to.write(read_cub(root, CubProtocol(**vars(flags), seed=to.seed)))


@source_command
def travelingbirds(
    path: Download,
    to: Writing,
    flags: CubFlags,
    cub: Annotated[
        Path | None, Option(help="CUB's folder or archive, with the labels, if not in PATH.")
    ] = None,
) -> None:
    """CUB's birds on backgrounds that change between training and test."""
    from conceptry.shards.sources.benchmarks.cub import CubProtocol, read_travelingbirds

    with to.unpacked(path) as root, to.unpacked(cub or root) as labels:
        to.write(read_travelingbirds(root, labels, CubProtocol(**vars(flags), seed=to.seed)))


@source_command
def awa2(
    path: Download,
    to: Writing,
    concepts: Annotated[Literal["binary", "continuous"], Option(help="Which predicate matrix.")] = "binary",
    val_fraction: ValFraction = 0.1,
    test_fraction: TestFraction = 0.2,
) -> None:
    """Animals with Attributes 2, with each class's 85 predicates as concepts."""
    from conceptry.shards.sources.benchmarks.awa2 import read_awa2

    shares = {"val_fraction": val_fraction, "test_fraction": test_fraction}
    with to.unpacked(path) as root:
        to.write(read_awa2(root, continuous=concepts == "continuous", seed=to.seed, **shares))


@source_command
def chexpert(
    path: Download,
    to: Writing,
    uncertain: Annotated[Literal["absent", "unknown", "present"], Option(help="What -1 becomes.")] = "absent",
    blank: Annotated[Literal["absent", "unknown"], Option(help="What an empty cell becomes.")] = "absent",
    frontal_only: Annotated[bool, Option("--frontal-only", help="Leave out the lateral views.")] = False,
    train_table: Annotated[str, Option(help="The file name of the training table.")] = "train.csv",
    val_fraction: ValFraction = 0.1,
) -> None:
    """CheXpert: No Finding from the 13 other observations, split by patient."""
    from conceptry.shards.sources.benchmarks.chexpert import ChexpertProtocol, read_chexpert

    protocol = ChexpertProtocol(uncertain, blank, frontal_only, val_fraction, to.seed, train_table)
    with to.unpacked(path) as root:
        to.write(read_chexpert(root, protocol))


@source_command
def celeba(
    path: Download,
    to: Writing,
    target: Annotated[str | None, Option(help="Predict this attribute from the 39 others instead.")] = None,
    split: Annotated[
        Literal["random", "official"] | None, Option(help="By default random, or official with --target.")
    ] = None,
    one_in: Annotated[
        int | None,
        Option(min=1, help="Draw one image in this many; 12 for the default task and split, else 1."),
    ] = None,
) -> None:
    """CelebA with CEM's task: 8 attributes make the label, and 6 of them are the concepts."""
    from conceptry.shards.sources.benchmarks.celeba import CelebaProtocol, read_celeba

    with to.unpacked(path) as root:
        to.write(read_celeba(root, CelebaProtocol(target, split, one_in, to.seed)))


@source_command
def oai(
    path: Download,
    to: Writing,
    concepts: Annotated[Literal["graded", "one-hot"], Option(help="10 grades, or 40 binary.")] = "graded",
) -> None:
    """OAI knee radiographs, with ten graded concepts and float pixels."""
    from conceptry.shards.sources.benchmarks.oai import read_oai

    with to.unpacked(path) as root:
        to.write(read_oai(root, one_hot=concepts == "one-hot"))


@source_command
def wbcatt(path: Download, to: Writing) -> None:
    """WBCAtt's white blood cells, with 11 attributes. PATH holds its three tables and the PBC images."""
    from conceptry.shards.sources.table import read_wbcatt

    with to.unpacked(path) as root:
        to.write(read_wbcatt(root))


@source_command
def folders(
    path: Download,
    to: Writing,
    val_fraction: DrawnVal = None,
    test_fraction: DrawnTest = None,
    split: WholeSplit = None,
    split_names: SplitNames = None,
    subfolders: Subfolders = None,
) -> None:
    """Your own images as CLASS/ or SPLIT/CLASS/, with no concepts. `conceptry annotate` adds them."""
    from conceptry.shards.sources.columns import TableOptions
    from conceptry.shards.sources.folders import read_folders

    options = TableOptions(
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        seed=to.seed,
        split=split,
        split_names=split_names,
        subfolders=subfolders,
    )
    with to.unpacked(path) as root:
        to.write(read_folders(root, options))


Tables = Annotated[
    list[Path], Argument(metavar="FILE...", help="CSV, TSV, xlsx, Parquet or JSON Lines files.")
]


@source_command
def table(
    paths: Tables,
    to: Writing,
    flags: TableFlags,
    images: Annotated[Path | None, Option(help="The images' folder or archive, if not beside FILE.")] = None,
    features: Annotated[
        list[Path] | None,
        Option(metavar="X.npy", help="Your own embeddings, a row for each row, and no images."),
    ] = None,
) -> None:
    """Your own images, with tables that have a row for each image or for each class folder.

    The columns are image (a path relative to FILE), label, and if present split, group and fold.
    Every other column is a concept. Several tables take their splits from their names.
    """
    from conceptry.shards.sources.files.archives import is_archive
    from conceptry.shards.sources.table import read_own_features, read_own_images

    options = flags.options(to)
    if features and (images or to.max_side or to.pixel_range):
        raise UserError(
            "--features takes the place of images. Leave out --images, --max-side and --pixel-range."
        )
    with ExitStack() as stack:
        paths = [stack.enter_context(to.unpacked(path)) if is_archive(path) else path for path in paths]
        folder = stack.enter_context(to.unpacked(images)) if images else None
        scratch = Path(stack.enter_context(to.scratch_folder())).absolute()
        if features:
            to.write(read_own_features(paths, features, options))
        else:
            to.write(read_own_images(paths, options, folder, scratch))


@source_command
def webdataset(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Tars, folders of tars, or patterns.")],
    to: Writing,
    flags: TableFlags,
    table: Annotated[Path | None, Option(help="Labels for each key, or concepts for each class.")] = None,
) -> None:
    """WebDataset tars that you already have."""
    from conceptry.shards.sources.webdataset import read_webdataset

    with to.scratch_folder() as scratch:
        to.write(read_webdataset(paths, flags.options(to), Path(scratch), table))


@with_option_groups
def relabel(
    location: Annotated[str, Argument(metavar="SHARDS", help="Shards of images or features, or their URL.")],
    paths: Tables,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write the new shards to.")],
    flags: TableFlags,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out bad rows, and count them.")] = False,
) -> None:
    """Change concepts, labels or splits without decoding or embedding again.

    The column image names the samples. The other columns replace what is stored, and the rest stays.
    """
    from conceptry.shards.reader import ShardSet
    from conceptry.shards.sources.relabel import read_relabelled

    shards = ShardSet(location)
    to = Writing(out, shards.manifest.seed, skip_bad=skip_bad)
    flags.unlabelled = flags.unlabelled or "keep"
    to.write(read_relabelled(shards, paths, flags.options(to)))


def inspect(
    location: Annotated[str, Argument(metavar="DIR", help="A folder of shards, or its URL.")],
    verify: Annotated[bool, Option("--verify", help="Read every byte and test the checksums.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the splits, the class balance, and each concept's positive and unknown rates."""
    from conceptry.shards.reader import ShardSet
    from conceptry.shards.summary import print_summary, summarise

    shards = ShardSet(location)
    shards.verify() if verify else shards.check()
    summary = summarise(shards) | {"verified": verify}
    print_json(summary) if as_json else print_summary(summary)
