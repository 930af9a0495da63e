"""Writes a frozen backbone's features as shards with the same splits, sample ids and labels."""

import io
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import JsonValue
from torch import Tensor

from conceptry.shards.format.index import RECORD, Index, Names
from conceptry.shards.format.manifest import (
    FORMAT_VERSION,
    FeatureInfo,
    Manifest,
    ShardInfo,
    SplitInfo,
    fingerprint_of,
)
from conceptry.shards.format.migrations import migrated_records, recipe_preprocessing
from conceptry.shards.format.tars import Payload, ShardFile, index_name, label_members, shard_name
from conceptry.shards.images.encoding import array_bytes
from conceptry.shards.images.settings import Preprocessing
from conceptry.shards.loading.batch import Batch
from conceptry.shards.loading.loader import LoaderOptions, batches_in_order
from conceptry.shards.loading.store import LocalStore
from conceptry.shards.reader import ShardSet, Split
from conceptry.shards.writing.folder import RECIPE_NAME, OutputFolder, output_folder, store_file
from conceptry.utils.console import progress_bar
from conceptry.utils.errors import UserError

Value = TypeVar("Value")


class Team(Protocol):
    """Processes that see one folder, and share the work."""

    @property
    def rank(self) -> int: ...

    @property
    def world(self) -> int: ...

    def broadcast(self, value: Value) -> Value: ...

    def collect(self, items: Iterable[Value]) -> Iterator[Value]:
        """Every rank's items on rank 0, in rank order, and nothing on the others."""


class _Alone:
    rank, world = 0, 1

    def broadcast(self, value: Value) -> Value:
        return value

    def collect(self, items: Iterable[Value]) -> Iterator[Value]:
        return iter(items)


class _Piece(NamedTuple):
    """Consecutive batches of one of the source's shards."""

    split: str
    shard: int
    ids: range


@dataclass(frozen=True)
class _Done:
    """A finished shard. Saved beside it, this lets a later run keep it."""

    info: ShardInfo
    records: NDArray[np.void]
    mean: NDArray[np.float64]  # (d,)
    variance: NDArray[np.float64]  # (d,)

    def save(self, folder: Path) -> None:
        buffer = io.BytesIO()
        np.savez(
            buffer,
            info=self.info.model_dump_json(),
            records=self.records,
            mean=self.mean,
            variance=self.variance,
        )
        store_file(folder / f"{self.info.name}.npz", buffer.getvalue())

    @staticmethod
    def load(folder: Path, name: str) -> "_Done | None":
        if not (folder / name).exists() or not (folder / f"{name}.npz").exists():
            return None
        with np.load(folder / f"{name}.npz", allow_pickle=False) as saved:
            info = ShardInfo.model_validate_json(saved["info"].item())
            done = _Done(info, migrated_records(saved["records"], RECORD), saved["mean"], saved["variance"])
        return done if LocalStore(folder).is_intact(info) else None


def write_features(
    source: ShardSet,
    out: Path,
    encode: Callable[[Tensor], Tensor],
    *,
    extractor: dict[str, JsonValue],
    preprocessing: Preprocessing,
    batch_size: int = 64,
    workers: int = 0,
    progress: bool = True,
    team: Team | None = None,
) -> Manifest:
    """`encode` takes a batch's inputs to (B, d). Running it again after a kill keeps the finished shards.

    `extractor` must identify the backbone and its weights: the fingerprint covers it instead of the
    features' bits, which vary with the processor.
    """
    if source.manifest.features:
        raise UserError(f"{source.location} holds features already. Give the shards of the images.")
    recipe = _recipe(source.manifest.fingerprint, extractor, preprocessing)
    team, folder = team or _Alone(), OutputFolder(Path(out))
    with ExitStack() as stack:
        leads = team.rank == 0
        finished = (
            _claim(stack.enter_context(output_folder(folder.path)), recipe, source.manifest)
            if leads
            else None
        )
        if finished := team.broadcast(finished):
            return finished
        source.check()
        splits = {name: source.split(name) for name in source.manifest.splits}
        places = [(name, at) for name, split in splits.items() for at in range(len(split.shards))]
        done = {place: _Done.load(folder.partial, shard_name(*place)) for place in places if leads}
        missing = team.broadcast([place for place, shard in done.items() if not shard])
        options = LoaderOptions(preprocessing, batch_size, workers=workers)
        label = "Embedding" if team.world == 1 else f"Embedding rank 0's share, of {team.world}"
        whole = [_Piece(name, at, _sample_ids(splits[name], at)) for name, at in missing]
        share = _share(whole, batch_size, team)
        kept = sum(shard.info.count for shard in done.values() if shard) // team.world
        total = kept + sum(len(piece.ids) for piece in share)
        shared = []  # at most two pieces, of shards that other ranks work on too
        with (
            progress_bar(label, total, done=kept, shown=progress and leads) as advance,
            closing(_embedded(splits, share, encode, options, advance)) as embedded,
        ):
            for piece, vectors in embedded:
                if piece in whole:
                    _write_shard(splits[piece.split], piece.shard, vectors, folder.partial)
                else:
                    shared.append((piece, vectors))
        for (name, at), pieces in groupby(team.collect(shared), lambda item: item[0][:2]):
            _write_shard(splits[name], at, np.concatenate([part for _, part in pieces]), folder.partial)
        manifest = None
        if leads:
            shards: dict[str, list[_Done]] = {name: [] for name in splits}
            for place in places:
                if not (shard := done[place] or _Done.load(folder.partial, shard_name(*place))):
                    raise UserError(f"Rank 0 cannot read {shard_name(*place)}. All ranks must see {out}.")
                shards[place[0]].append(shard)
            manifest = _manifest(source, shards, folder.partial, extractor, preprocessing)
            folder.publish(manifest)
    return cast(Manifest, team.broadcast(manifest))


def _manifest(
    source: ShardSet,
    done: dict[str, list[_Done]],
    folder: Path,
    extractor: dict[str, JsonValue],
    preprocessing: Preprocessing,
) -> Manifest:
    mean, std = _moments(done.get("train") or [shard for shards in done.values() for shard in shards])
    features = FeatureInfo(
        width=len(mean),
        mean=mean.tolist(),
        std=std.tolist(),
        extractor=extractor,
        preprocessing=preprocessing,
        source_path=source.location,
        source_fingerprint=source.manifest.fingerprint,
    )
    infos = {name: _write_index(source.split(name), shards, folder) for name, shards in done.items()}
    fingerprint = fingerprint_of(_recipe(source.manifest.fingerprint, extractor, preprocessing))
    changes = {"splits": infos, "features": features, "fingerprint": fingerprint}
    return source.manifest.model_copy(update=changes | {"format_version": FORMAT_VERSION})


def recorded_recipe(out: Path) -> dict[str, Any] | None:
    """That of the features which `out` holds, whole or in part."""
    folder = OutputFolder(Path(out))
    if not folder.path.is_dir():
        return None
    if manifest := folder.finished():
        if (features := manifest.features) is None:
            return None
        return _recipe(features.source_fingerprint, features.extractor, features.preprocessing)
    return _begun_recipe(folder)


def _begun_recipe(folder: OutputFolder) -> dict[str, Any] | None:
    saved = folder.partial / RECIPE_NAME
    return (
        json.loads(saved.read_bytes()) if saved.exists() and any(folder.partial.glob("*.tar.npz")) else None
    )


def _recipe(source: str, extractor: dict[str, JsonValue], preprocessing: Preprocessing) -> dict[str, Any]:
    recipe = {"images": source, "extractor": extractor, "preprocessing": recipe_preprocessing(preprocessing)}
    return json.loads(json.dumps(recipe))  # as it will read back


def _claim(folder: OutputFolder, recipe: dict[str, Any], images: Manifest) -> Manifest | None:
    """Refuses a folder that was used for anything else. Gives its manifest if it is finished and whole."""
    manifest = folder.finished()
    if manifest:
        if not (features := manifest.features):
            raise UserError(f"{folder.path} holds shards of images. Give --out a new folder.")
        used = _recipe(features.source_fingerprint, features.extractor, features.preprocessing)
        if manifest.fingerprint != fingerprint_of(used):
            raise UserError(f"{folder.path} holds features with other labels. Give --out a new folder.")
    else:
        used = _begun_recipe(folder) or recipe
    if differences := [
        f"{key} {used.get(key)} instead of {recipe[key]}" for key in recipe if used.get(key) != recipe[key]
    ]:
        raise UserError(
            f"{folder.path} holds features made with {' and '.join(differences)}. "
            "Give --out a new folder, or delete that one."
        )
    if manifest and (manifest.ordinal, manifest.columns) != (images.ordinal, images.columns):
        manifest = None  # the images' shards were written again with these, which no fingerprint covers
    if manifest and LocalStore(folder.path).sizes(manifest.files()) == [
        file.size for file in manifest.files()
    ]:
        return manifest
    folder.partial.mkdir(exist_ok=True)
    store_file(folder.partial / RECIPE_NAME, json.dumps(recipe).encode())
    return None


def _sample_ids(split: Split, shard: int) -> range:
    start = sum(info.count for info in split.shards[:shard])
    return range(start, start + split.shards[shard].count)


def _share(shards: list[_Piece], batch_size: int, team: Team) -> list[_Piece]:
    """An equal part of the samples, however few or uneven the shards are. The batches are those of one
    process, so the number of ranks changes no feature."""
    total, before, share = sum(len(shard.ids) for shard in shards), 0, []
    for shard in shards:
        batches = [shard.ids[start : start + batch_size] for start in range(0, len(shard.ids), batch_size)]
        middles = [before + batch.start - shard.ids.start + len(batch) // 2 for batch in batches]
        ours = [
            batch for batch, at in zip(batches, middles, strict=True) if at * team.world // total == team.rank
        ]
        if ours:
            share.append(shard._replace(ids=range(ours[0].start, ours[-1].stop)))
        before += len(shard.ids)
    return share


def _embedded(
    splits: dict[str, Split],
    pieces: list[_Piece],
    encode: Callable[[Tensor], Tensor],
    options: LoaderOptions,
    advance: Callable[[int], None],
) -> Generator[tuple[_Piece, NDArray[np.float32]], None, None]:
    for name, split in splits.items():
        of_split = [piece for piece in pieces if piece.split == name]
        with closing(batches_in_order(split, options, [piece.ids for piece in of_split])) as batches:
            for piece in of_split:
                parts = []
                for batch in islice(batches, len(piece.ids[:: options.batch_size])):
                    parts.append(_encoded(split, batch, encode))
                    advance(len(batch.label))
                yield piece, np.concatenate(parts)


def _encoded(split: Split, batch: Batch, encode: Callable[[Tensor], Tensor]) -> NDArray[np.float32]:
    with torch.no_grad():
        vectors = encode(batch.inputs).to("cpu", torch.float32, copy=True).numpy()
    if vectors.ndim != 2 or len(vectors) != len(batch.label):
        raise UserError(
            f"The backbone gives the shape {vectors.shape} for {len(batch.label)} images, "
            "and not one vector for each. Choose another backbone."
        )
    if not (finite := np.isfinite(vectors).all(1)).all():
        name = split.names[int(batch.sample_id[finite.argmin()])]
        raise UserError(f"The backbone's features of '{name}' are not finite. Check its weights.")
    return vectors


def _concepts(split: Split, ids: slice) -> NDArray[np.float32]:
    return np.where(split.known[ids], split.concepts[ids], np.float32("nan"))


def _write_shard(split: Split, number: int, vectors: NDArray[np.float32], folder: Path) -> None:
    """One shard for each of the source's, so that both are read in the same order."""
    ids, path = _sample_ids(split, number), folder / shard_name(split.name, number)
    with closing(ShardFile(path)) as shard:
        for at, vector, concepts in zip(
            ids, vectors, _concepts(split, slice(ids.start, ids.stop)), strict=True
        ):
            labels = label_members(split.names[at], int(split.labels[at]), concepts)
            shard.add(
                at, Payload("npy", array_bytes(vector), digest=int(split.records["digest"][at])), labels
            )
        done = _Done(*shard.finish(), vectors.mean(0, np.float64), vectors.var(0, np.float64))
    done.save(folder)


def _write_index(split: Split, shards: list[_Done], folder: Path) -> SplitInfo:
    records = np.concatenate([shard.records for shard in shards])
    names, *columns = map(Names.pack, (split.names, *split.columns.values()))
    index = Index(records, split.labels, _concepts(split, slice(None)), names, columns)
    stored = store_file(folder / index_name(split.name), index.to_bytes())
    return SplitInfo(count=len(split), shards=tuple(shard.info for shard in shards), index=stored)


def _moments(shards: list[_Done]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    counts = [shard.info.count for shard in shards]
    mean = np.average([shard.mean for shard in shards], axis=0, weights=counts)
    spread = [shard.variance + (shard.mean - mean) ** 2 for shard in shards]
    return mean, np.sqrt(np.average(spread, axis=0, weights=counts))
