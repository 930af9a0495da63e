"""Right and wrong examples for a report's gallery; and t-SNE maps."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from torch import Tensor

from conceptry.shards.loading.batch import Batch
from conceptry.shards.loading.loader import LoaderOptions, batches_in_order
from conceptry.shards.reader import ShardSet, Split
from conceptry.trainer.distributed.devices import choose_device
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.evaluation.encoded import EncodedSplit, encode_batches, evaluating
from conceptry.trainer.evaluation.evaluate import run_shards
from conceptry.trainer.evaluation.saliency import by_attention, likeliest
from conceptry.trainer.metrics.statistics import Array, seeded_rows
from conceptry.trainer.network.network import Network
from conceptry.trainer.report.cases import add_maps, described, picture
from conceptry.trainer.report.sources import Run
from conceptry.trainer.runs.data import image_split
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.utils.errors import UserError

GALLERY_DRAW, BATCH_SIZE = 400, 32
MAPPED_CLASSES, MAPPED_SAMPLES, LEAST_MAPPED, MAPPED_WIDTH = 10, 300, 10, 50
EXAMPLES = 6  # of right answers, and of wrong ones
IMAGE_SIDE = 512
MAPS_DRAWN, MAPS_BY_ATTENTION = 64, 8  # for each example; by attention, each costs a whole backward pass


@dataclass
class Examples:
    """What the page of examples shows for one run, with notes on whatever it cannot show."""

    gallery: dict[str, Any] | None = None
    maps: dict[str, Array] = field(default_factory=dict)  # a title, and (N, 2) points
    mapped_classes: list[str] = field(default_factory=list)  # (N,)
    notes: list[str] = field(default_factory=list)


def examples(run: Run) -> Examples:
    """Encodes only the few hundred samples that it shows or chooses from."""
    result, images = Examples(), None
    try:
        network, shards = run.folder.network(choose_device()), run_shards(run.folder, run.split)
        labels = torch.from_numpy(shards.split(run.split).labels)
        try:
            images = image_split(shards, run.split)
        except UserError as error:
            result.notes.append(f"{error} The gallery shows their concepts alone.")
        drawn, mapped = seeded_rows(len(labels), GALLERY_DRAW), _mapped_rows(labels)
        ids = torch.cat([drawn, mapped]).unique()
        with evaluating(network):
            encoded = _encode_rows(network, shards, run.split, ids)
            shown = encoded.take(torch.searchsorted(ids, drawn))
            result.gallery, rows = gallery(network, shown, drawn, images)
    except UserError as error:
        return Examples(notes=[f"There is no gallery or t-SNE. {error}"])
    if images is not None:
        try:
            whole = network if network.backbone else load_whole_network(run.folder.path).to(network.device)
            _add_maps(result.gallery["examples"], whole, images.select(drawn[rows].numpy()))
        except UserError as error:
            result.notes.append(f"The gallery has no maps. {error}")
    chosen = encoded.take(torch.searchsorted(ids, mapped))
    result.mapped_classes = [network.config.task.classes[label] for label in chosen.label.tolist()]
    for title, vectors in (("Concept logits", chosen.concept_logits), ("Side channel", chosen.side)):
        if len(vectors) >= LEAST_MAPPED and vectors.isfinite().all() and (vectors != vectors[0]).any():
            result.maps[title] = _tsne(vectors.double().numpy())
    return result


def _add_maps(examples: list[dict[str, Any]], network: Network, images: Split) -> None:
    options = LoaderOptions(network.config.preprocessing, len(images))
    choose = likeliest(network, MAPS_BY_ATTENTION if by_attention(network) else MAPS_DRAWN)
    with closing(batches_in_order(images, options, [range(len(images))])) as batches:
        add_maps(examples, network, next(batches).inputs, choose)


def _mapped_rows(labels: Tensor) -> Tensor:
    """Samples of the commonest classes: more than ten colours cannot be told apart."""
    commonest = labels.bincount().argsort(descending=True, stable=True)[:MAPPED_CLASSES]
    order = seeded_rows(len(labels), len(labels))
    return order[torch.isin(labels[order], commonest)][:MAPPED_SAMPLES]


def _encode_rows(network: Network, shards: ShardSet, split: str, ids: Tensor) -> EncodedSplit:
    ranges = [range(sample, sample + 1) for sample in ids.tolist()]
    singles = batches_in_order(shards.split(split), LoaderOptions(network.config.preprocessing, 1), ranges)
    groups = iter(lambda: list(islice(singles, BATCH_SIZE)), [])
    batches = (Batch(*map(torch.cat, zip(*group, strict=True))) for group in groups)
    encoded = encode_batches(network, shards, len(ids), batches, Ranks(network.device))
    assert encoded is not None
    return encoded


def _tsne(vectors: Array) -> Array:
    if vectors.shape[1] > MAPPED_WIDTH:
        vectors = PCA(min(MAPPED_WIDTH, len(vectors)), random_state=0).fit_transform(vectors)
    start = "pca" if vectors.shape[1] > 1 else "random"
    perplexity = min(30, (len(vectors) - 1) / 3)
    return TSNE(perplexity=perplexity, init=start, max_iter=500, random_state=0).fit_transform(vectors)


def gallery(
    network: Network, drawn: EncodedSplit, ids: Tensor, images: Split | None
) -> tuple[dict[str, Any], Tensor]:
    """Right and wrong samples of `drawn`, whose ids in their split are `ids`; and their rows."""
    everything = slice(None)
    logits = network.predict(drawn.encoding(everything, everything, network.device)).label_logits
    right = network.decide(logits).cpu() == drawn.label
    rows = _example_rows(network, drawn, right)
    samples = ids[rows].tolist()
    names = [f"sample {sample}" if images is None else images.names[sample] for sample in samples]
    shown = described(
        network, drawn.encoding(rows, rows, network.device), names, drawn.take(rows).annotations
    )
    for example, sample, is_right in zip(shown["examples"], samples, right[rows].tolist(), strict=True):
        example["right"] = is_right
        if images is not None:
            example |= picture(images.image(sample), IMAGE_SIDE, network.config.preprocessing)
    return shown, rows


def _example_rows(network: Network, drawn: EncodedSplit, right: Tensor) -> Tensor:
    """Half of the wrong answers are sure to have a mistaken concept, if so many do: one to correct."""
    values = network.model.concept_values(drawn.concept_logits.to(network.device)).cpu()
    mistaken = (drawn.known & ((values - drawn.concepts).abs() > 0.5)).any(1)
    correctable, wrong, good = (
        mask.nonzero().flatten().tolist() for mask in (~right & mistaken, ~right, right)
    )
    wrong = list(dict.fromkeys(correctable[: EXAMPLES // 2] + wrong))
    return torch.tensor(wrong[:EXAMPLES] + good[:EXAMPLES])
