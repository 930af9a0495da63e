"""What relabelling changes in stored shards, and the changes that are more likely a slip than meant."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.attributes import attributes, value_groups
from conceptry.shards.format.source import UNLABELLED, Source
from conceptry.shards.reader import ShardSet
from conceptry.utils.errors import UserError


class Change(NamedTuple):
    """Of one column."""

    column: str
    changed: NDArray[np.bool_]  # for each sample that stays
    erased: NDArray[np.bool_]
    remark: str = ""


class Changes:
    """Between stored shards and the source that relabels them."""

    def __init__(self, shards: ShardSet, source: Source) -> None:
        stored, manifest = shards.everything(), shards.manifest
        place = {name: at for at, name in enumerate(stored.names)}
        ids = [place[sample.name] for sample in source.samples]
        self._manifest, self._source = manifest, source
        self._before = np.where(stored.known, stored.concepts, np.float32("nan"))[ids]
        self._after = np.array([sample.concepts for sample in source.samples]).reshape(
            len(ids), len(source.concepts)
        )
        classes = dict(enumerate(manifest.classes)) | {UNLABELLED: ""}
        splits = [name for name in shards.splits for _ in range(len(shards.split(name)))]
        labels = ["" if sample.label is None else source.classes[sample.label] for sample in source.samples]
        texts = {
            "label": ([classes[label] for label in stored.labels[ids].tolist()], labels),
            "split": ([splits[at] for at in ids], [sample.split for sample in source.samples]),
        }
        kept = [sample.columns or {} for sample in source.samples]
        for name in dict.fromkeys(name for columns in kept for name in columns):
            before = [stored.columns[name][at] if name in stored.columns else "" for at in ids]
            texts[name] = before, [columns.get(name, "") for columns in kept]
        self._moves = Counter((old, new) for old, new in zip(*texts["split"], strict=True) if old != new)
        self._columns = [_text_change(name, *cells) for name, cells in texts.items()]
        self._columns += self._concept_changes()

    def _concept_changes(self) -> Iterator[Change]:
        old, new = (
            {concept.name: concept.columns for concept in attributes(concepts, list(value_groups(concepts)))}
            for concepts in (self._manifest.concepts, self._source.concepts)
        )
        for name in dict.fromkeys([*new, *old]):
            before = {self._manifest.concepts[at].name: self._before[:, at] for at in old.get(name, ())}
            after = {self._source.concepts[at].name: self._after[:, at] for at in new.get(name, ())}
            changed, erased = np.zeros((2, len(self._after)), bool)
            for value in before.keys() | after.keys():
                was, now = (columns.get(value, np.zeros(len(changed))) for columns in (before, after))
                changed |= np.nan_to_num(was) != np.nan_to_num(now)
                if value in before and value in after:
                    erased |= np.isnan(now) & ~np.isnan(was)
                    changed |= np.isnan(now) != np.isnan(was)
            if not before or not after:
                changed[:] = ~np.isnan(list((before or after).values())).all(0)
            yield Change(name, changed, erased, "removed" if not after else "new" if not before else "")

    def refuse_erasure(self) -> None:
        for column, _, erased, _ in self._columns:
            if erased.any():
                sample = self._source.samples[int(erased.argmax())]
                raise UserError(
                    f"{sample.origin}: '{column}' is empty or unknown, which would erase what is stored for "
                    f"{int(erased.sum()):,} sample(s). To keep that, fill in those cells, or give each "
                    "column in a table of its own with only the rows that change, one relabel at a time. "
                    "To erase it, pass --blank unknown."
                )

    def refuse_probabilities(self, table: object) -> None:
        """Answers and grades that turn into fractions are a model's, if a label comes with them."""
        position = {concept.name: at for at, concept in enumerate(self._source.concepts)}
        for at, concept in enumerate(self._manifest.concepts):
            if concept.kind == "continuous" or concept.name not in position:
                continue
            before, after = self._before[:, at], self._after[:, position[concept.name]]
            # Halves may be two raters' disagreement.
            if not (before % 1 > 0).any() and (fractions := int((after % 0.5 > 0).sum())):
                raise UserError(
                    f"{table} gives labels, and turns {fractions:,} whole answer(s) for '{concept.name}' "
                    "into fractions, as a table that `conceptry predict --out` wrote does. A model's answers "
                    "would take the place of annotations. If these are your own soft labels, pass --drop "
                    "label, and change the labels in a second relabel."
                )

    def refuse_moves(self) -> None:
        """For splits that only the tables' names suggest."""
        for (old, new), count in self._moves.items():
            raise UserError(
                f"The tables' names would move {count:,} sample(s) from {old} to {new}. Pass --split-names "
                "use to move them, or --split-names ignore to keep the stored splits."
            )

    def lines(self) -> list[str]:
        lines = [f"Cells that change, in {len(self._after):,} samples:"]
        for column, changed, erased, remark in self._columns:
            remarks = [remark] if remark else [f"{int(erased.sum()):,} erased"] * bool(erased.any())
            if column == "split":
                remarks = [f"{count:,} from {old} to {new}" for (old, new), count in self._moves.items()]
            lines.append(f"  {column}: {int(changed.sum()):,}" + f" ({', '.join(remarks)})" * bool(remarks))
        return lines


def _text_change(column: str, before: list[str], after: list[str]) -> Change:
    was, now = np.array(before, object), np.array(after, object)
    return Change(column, was != now, (was != "") & (now == ""))
