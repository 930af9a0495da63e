"""`train.tensorboard_extras`: a finished model's intervention curves, examples and embeddings."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from conceptry.shards.reader import ShardSet
from conceptry.trainer.evaluation.corrections import Corrector
from conceptry.trainer.evaluation.encoded import EncodedSplit, evaluating
from conceptry.trainer.evaluation.reference import Reference
from conceptry.trainer.metrics.statistics import seeded_rows
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.data import image_split
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)
CURVE_SAMPLES, PROJECTED_SAMPLES, PROJECTED_WIDTH, SPRITE_SIDE = 1000, 300, 64, 32
EXAMPLES, CONCEPTS_SHOWN = 3, 5
# Twice the size at which TensorBoard shows them: it scales without smoothing.
CARD_SIDE, CARD_WIDTH, LINE, MARGIN, FONT_SIZE = 252, 800, 36, 12, 26
INK, WRONG, BAR = "#1c2330", "#c0392b", "#cfe0f5"


@dataclass(frozen=True)
class _Shown:
    """A seeded draw of a split, with the model's answers."""

    task: Task
    encoded: EncodedSplit
    predicted: Tensor
    values: Tensor
    ranking: Tensor
    images: list[Image.Image] | None


def write_extras(
    writer: SummaryWriter,
    step: int,
    network: Network,
    shards: ShardSet,
    split: str,
    encoded: EncodedSplit,
    reference: Reference,
) -> None:
    rows = seeded_rows(len(encoded), PROJECTED_SAMPLES)
    with evaluating(network):
        corrector = Corrector(network, encoded.take(seeded_rows(len(encoded), CURVE_SAMPLES)), reference)
        curves = corrector.curves({"uncertainty": corrector.uncertainty()})
        output = network.predict(encoding := encoded.encoding(rows, rows, network.device))
        ranking = network.model.concepts.comparable(network.model.marginal_logits(encoding.concept_logits))
    for unit, curve in (("singly", curves.singly), ("by_group", curves.by_group or {})):
        for policy in ("random", "uncertainty", "bayes_control") if curve else ():
            tag = f"{split}_accuracy_by_percent_corrected/{policy}_{unit}"
            for share, accuracy in zip(curve["shares"], curve[policy], strict=True):
                writer.add_scalar(tag, accuracy, round(100 * share))
    shown = _Shown(
        network.config.task,
        encoded.take(rows),
        network.decide(output.label_logits).cpu(),
        output.concepts.cpu(),
        ranking.cpu(),
        _images(shards, split, rows),
    )
    _write_examples(writer, step, split, shown)
    _write_embeddings(writer, step, split, shown)


def _images(shards: ShardSet, split: str, rows: Tensor) -> list[Image.Image] | None:
    if shards.manifest.features and shards.manifest.features.own:
        return None
    try:
        source = image_split(shards, split)
        return [_at_most(source.image(row), CARD_SIDE) for row in rows.tolist()]
    except UserError as error:
        log.warning("TensorBoard will show no images. %s", error)
        return None


def _at_most(image: Image.Image, side: int) -> Image.Image:
    image.thumbnail((side, side), Image.Resampling.BILINEAR)
    return image


def _square(image: Image.Image, side: int) -> Image.Image:
    """The whole image on white. A tiny one keeps its pixels sharp."""
    tiny = max(image.size) * 2 <= side
    method = Image.Resampling.NEAREST if tiny else Image.Resampling.BILINEAR
    return ImageOps.pad(image, (side, side), method, "white")


def _write_examples(writer: SummaryWriter, step: int, split: str, shown: _Shown) -> None:
    if shown.images is None:
        return
    # matplotlib's font covers more scripts than Pillow's own, and finding it needs no slow import.
    package = find_spec("matplotlib")
    assert package is not None
    font = ImageFont.truetype(
        Path(str(package.origin)).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", FONT_SIZE
    )
    right = shown.predicted == shown.encoded.label
    for name, chosen in (("right", right), ("wrong", ~right)):
        rows = chosen.nonzero().flatten()[:EXAMPLES].tolist()
        for number, row in enumerate(rows, start=1):
            card = np.asarray(_card(shown, row, shown.images[row], font))
            writer.add_image(f"{split}_examples/{name}_{number}", card, step, dataformats="HWC")


def _card(shown: _Shown, row: int, image: Image.Image, font: ImageFont.FreeTypeFont) -> Image.Image:
    """An image, its classes, and its mistaken concepts in red; then its likeliest."""
    card = Image.new("RGB", (CARD_WIDTH, CARD_SIDE + 2 * MARGIN), "white")
    card.paste(_square(image, CARD_SIDE), (MARGIN, MARGIN))
    draw, left, room = ImageDraw.Draw(card), CARD_SIDE + 2 * MARGIN, CARD_WIDTH - CARD_SIDE - 3 * MARGIN
    true, said = (
        _one_line(shown.task.classes[labels[row]]) for labels in (shown.encoded.label, shown.predicted)
    )
    draw.text((left, MARGIN), f"true: {true}", INK, font)
    draw.text((left, MARGIN + LINE), f"predicted: {said}", INK if said == true else WRONG, font)
    values, truth = shown.values[row], shown.encoded.concepts[row]
    measured = torch.tensor([concept.kind == "continuous" for concept in shown.task.concepts])
    mistakes = shown.encoded.known[row] & ~measured & ((values - truth).abs() > 0.5)
    for columns in shown.task.categorical_columns:  # only the value that it said
        said_value = columns[int(values[columns].argmax())]
        mistakes[columns] = False
        mistakes[said_value] = shown.encoded.known[row, said_value] & (
            truth[said_value] < truth[columns].max()
        )
    order = shown.ranking[row].argsort(descending=True).tolist()
    for line, index in enumerate(sorted(order, key=lambda at: not mistakes[at])[:CONCEPTS_SHOWN], start=2):
        concept, top = shown.task.concepts[index], MARGIN + line * LINE
        value, mistaken = float(values[index]), bool(mistakes[index])
        if concept.kind == "binary":
            draw.rectangle((left, top, left + room * value, top + LINE - 3), BAR)
        draw.text(
            (left + 2, top), f"{value:.2f}  {_one_line(concept.name)}", WRONG if mistaken else INK, font
        )
    return card


def _write_embeddings(writer: SummaryWriter, step: int, split: str, shown: _Shown) -> None:
    pairs = zip(shown.encoded.label.tolist(), shown.predicted.tolist(), strict=True)
    metadata = [[_one_line(shown.task.classes[label]) for label in pair] for pair in pairs]
    sprites = None
    if shown.images is not None:
        small = np.stack([np.asarray(_square(image, SPRITE_SIDE)) for image in shown.images])
        sprites = torch.from_numpy(small).permute(0, 3, 1, 2) / 255
    for name, vectors in (("concepts", shown.encoded.concept_logits), ("side_channel", shown.encoded.side)):
        if vectors.shape[1] < 2:  # the projector needs a plane
            continue
        tag = f"{split}_{name}"
        # The writer complains on standard output about what an earlier attempt left.
        earlier = Path(writer.get_logdir()) / f"{step:05d}" / tag
        with suppress(OSError):
            for file in ("tensors.tsv", "metadata.tsv", "sprite.png"):
                (earlier / file).unlink(missing_ok=True)
            earlier.rmdir()
        writer.add_embedding(_narrowed(vectors), metadata, sprites, step, tag, ["class", "predicted"])


def _narrowed(vectors: Tensor) -> Tensor:
    """The leading principal components of wide vectors, since the projector's files are text."""
    if vectors.shape[1] <= PROJECTED_WIDTH:
        return vectors
    centred = (vectors - vectors.mean(0)).double()
    variances, directions = torch.linalg.eigh(centred @ centred.T)
    return (directions * variances.clamp(min=0).sqrt()).flip(1)[:, :PROJECTED_WIDTH].float()


def _one_line(text: str) -> str:
    return " ".join(text.split())
