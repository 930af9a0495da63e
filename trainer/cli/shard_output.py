"""The flags that say where and how shards are written, and the writing itself."""

import os
import shlex
import sys
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from conceptry.utils.errors import UserError

if TYPE_CHECKING:
    from conceptry.shards.format.source import Source


@dataclass
class ShardOutput:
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
        from conceptry.shards.sources.files.archives import unpacking_folder

        return unpacking_folder(self.scratch)

    def write(self, source: "Source") -> None:
        from conceptry.shards.format.attributes import attributes, exclusive_groups
        from conceptry.shards.reader import ShardSet
        from conceptry.shards.writing.writer import write_shards

        settings: dict[str, Any] = vars(self) | {"pixel_range": _parse_range(self.pixel_range)}
        manifest = write_shards(source, **settings)
        written = map(ShardSet(self.out).split, manifest.splits)
        concepts = attributes(manifest.concepts, exclusive_groups(manifest.concepts, written))
        splits = ", ".join(f"{split.count:,} {name}" for name, split in manifest.splits.items())
        by_kind = Counter(concept.kind for concept in concepts)
        kinds = ", ".join(f"{count} {kind}" for kind, count in by_kind.items()) or "none"
        print(f"Wrote {self.out}. Samples: {splits}. Classes: {len(manifest.classes)}. Concepts: {kinds}.")
        if manifest.ordinal:
            print(f"The classes are ordered: {' < '.join(manifest.classes)}.")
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
