"""Right and wrong examples, with what a browser needs to correct them as the model would; and t-SNE maps."""

import base64
import io
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from torch import Tensor

from conceptry.shards.images.transform import Box, centre_box
from conceptry.shards.loading.batch import Batch
from conceptry.shards.loading.loader import LoaderOptions, batches_in_order
from conceptry.shards.reader import ShardSet, Split
from conceptry.trainer.distributed.devices import choose_device
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.evaluation.encoded import EncodedSplit, encode_batches, evaluating
from conceptry.trainer.evaluation.evaluate import run_shards
from conceptry.trainer.evaluation.saliency import by_attention, concept_maps, likeliest
from conceptry.trainer.metrics.statistics import Array, seeded_rows
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Encoding, Intervention
from conceptry.trainer.report.sources import Run
from conceptry.trainer.runs.data import image_split
from conceptry.trainer.runs.extractor import load_whole_network
from conceptry.utils.errors import UserError

GALLERY_DRAW, BATCH_SIZE = 400, 32
MAPPED_CLASSES, MAPPED_SAMPLES, LEAST_MAPPED, MAPPED_WIDTH = 10, 300, 10, 50
EXAMPLES = 6  # of right answers, and of wrong ones
IMAGE_SIDE = 384
MAPS_DRAWN, MAPS_BY_ATTENTION = 64, 8  # for each example; by attention, each costs a whole backward pass
MOST_REPLAYED = 500  # concepts; measuring their slopes takes work that grows with the square
TRIALS, TOLERANCE = 24, 1e-3  # random interventions, and the largest error in a logit that they may show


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
    """Each map is scaled to -100 .. 100. `box` is the part of the picture that the model sees, in shares."""
    preprocessing = network.config.preprocessing
    with closing(
        batches_in_order(images, LoaderOptions(preprocessing, len(images)), [range(len(images))])
    ) as batches:
        choose = likeliest(network, MAPS_BY_ATTENTION if by_attention(network) else MAPS_DRAWN)
        maps, columns, _ = concept_maps(network, next(batches).inputs.to(network.device), choose)
    scaled = (100 * maps / maps.abs().amax((2, 3), keepdim=True)).nan_to_num().round().int().tolist()
    sizes = images.records[["height", "width"]].tolist()
    for example, grids, places, (height, width) in zip(
        examples, scaled, columns.tolist(), sizes, strict=True
    ):
        box, side = centre_box(height, width, preprocessing), preprocessing.image_size
        if preprocessing.resize == "pad":
            box = Box((height - side) // 2, (width - side) // 2, side, side)
        example["box"] = [box.top / height, box.left / width, box.height / height, box.width / width]
        example["maps"] = dict(zip(map(str, places), grids, strict=True))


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


class AffineHead(NamedTuple):
    """Setting concept k to v adds slopes[k] · (v - anchors[k]) to the logits."""

    logits: Tensor  # (B, classes)
    slopes: Tensor  # (B, K, classes)
    anchors: Tensor  # (B, K) what the head now reads, which for a hard bottleneck is not the probability


def affine_head(network: Network, encoding: Encoding) -> AffineHead | None:
    """Measures the slopes through `predict`, and returns None unless they foretell other interventions."""
    space, device = network.model.concepts, network.device
    lows = space.offset.expand_as(encoding.concept_logits)  # 0 for a binary concept, whose scale is 1

    def logits(mask: Tensor, values: Tensor) -> Tensor:
        return network.predict(encoding, Intervention(mask.expand_as(lows), values)).label_logits.double()

    base = network.predict(encoding).label_logits.double()
    singles = torch.eye(space.count, dtype=torch.bool, device=device)
    at_low, at_high = (
        torch.stack([logits(single, ends) for single in singles], 1) for ends in (lows, lows + space.scale)
    )
    if space.has_categorical:  # a value is switched on as a whole, so its slope starts from the prediction
        at_low = torch.where(space.categorical[:, None], base[:, None], at_low)
        chosen_alone = torch.stack(
            [logits(space.touched(single), single.float().expand_as(lows)) for single in singles], 1
        )
        at_high = torch.where(space.categorical[:, None], chosen_alone, at_high)
    slopes = (at_high - at_low) / space.scale[:, None]
    anchors = lows + (((base[:, None] - at_low) * slopes).sum(2) / slopes.square().sum(2)).nan_to_num(0, 0, 0)
    generator = torch.Generator().manual_seed(0)
    for share in torch.linspace(1 / TRIALS, 1, TRIALS):
        chosen, draws = torch.rand(2, *lows.shape, generator=generator).to(device)
        mask = space.shared(chosen) < float(share)
        values = torch.where(space.binary, space.hardened(draws), lows + space.scale * (6 * draws - 3))
        foretold = base + (((values - anchors) * mask)[:, :, None] * slopes).sum(1)
        if not torch.allclose(foretold, logits(mask, values), rtol=1e-5, atol=TOLERANCE):
            return None
    return AffineHead(base, slopes, anchors)


def gallery(
    network: Network, drawn: EncodedSplit, ids: Tensor, images: Split | None
) -> tuple[dict[str, Any], Tensor]:
    """Right and wrong samples of `drawn`, whose ids in their split are `ids`; and their rows."""
    task, everything = network.config.task, slice(None)
    predicted = network.predict(drawn.encoding(everything, everything, network.device)).label_logits.argmax(1)
    right = predicted.cpu() == drawn.label
    rows = _example_rows(network, drawn, right)
    encoding = drawn.encoding(rows, rows, network.device)
    model, logits = network.model, network.predict(encoding).label_logits
    tables = head = None
    if model.concepts.count <= MOST_REPLAYED:
        tables = model.book_tables(encoding)
        head = None if tables else affine_head(network, encoding)
    values = network.model.concept_values(encoding.concept_logits)
    examples = [
        {
            "name": f"sample {sample}" if images is None else images.names[sample],
            "image": None if images is None else _data_url(images.image(sample)),
            "label": int(drawn.label[row]),
            "right": bool(right[row]),
            "logits": _packed(logits[place]),
            "values": _packed(values[place]),
            "truth": _packed(drawn.concepts[row].masked_fill(~drawn.known[row], torch.nan)),
        }
        for place, (row, sample) in enumerate(zip(rows.tolist(), ids[rows].tolist(), strict=True))
    ]
    for name, table in tables.of_samples.items() if tables else ():
        for example, row in zip(examples, table, strict=True):
            example[name] = _packed(row)
    slopes = []
    if head is not None:
        for example, anchors in zip(examples, head.anchors, strict=True):
            example["anchors"] = _packed(anchors)
        # A head without gates has the same slopes for every sample, and they are most of the page's size.
        spread = (head.slopes - head.slopes[0]) * network.model.concepts.scale[:, None]
        slopes = list(map(_packed, head.slopes.mean(0)[None] if spread.abs().max() < 1e-4 else head.slopes))
    return {
        "classes": task.classes,
        "concepts": [attribute._asdict() for attribute in task.attributes],
        "examples": examples,
        "slopes": slopes,  # none if the head is not affine, one for all, or one for each example
        "codebook": tables and {name: _packed(table) for name, table in tables.of_model.items()},
        "too_many": model.concepts.count > MOST_REPLAYED,
        "ignores_concepts": head is not None and not head.slopes.any(),
    }, rows


def _example_rows(network: Network, drawn: EncodedSplit, right: Tensor) -> Tensor:
    """Half of the wrong answers are sure to have a mistaken concept, if so many do: one to correct."""
    values = network.model.concept_values(drawn.concept_logits.to(network.device)).cpu()
    mistaken = (drawn.known & ((values - drawn.concepts).abs() > 0.5)).any(1)
    correctable, wrong, good = (
        mask.nonzero().flatten().tolist() for mask in (~right & mistaken, ~right, right)
    )
    wrong = list(dict.fromkeys(correctable[: EXAMPLES // 2] + wrong))
    return torch.tensor(wrong[:EXAMPLES] + good[:EXAMPLES])


def _packed(values: Tensor) -> str:
    return base64.b64encode(values.cpu().numpy().astype("<f4").tobytes()).decode()


def _data_url(image: Image.Image) -> str:
    image.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
    kind, data = "png" if max(image.size) <= 64 else "jpeg", io.BytesIO()
    image.save(data, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"
