"""Reads a list of phrases, and drops those that would make poor concepts (after Oikarinen et al. 2023)."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from conceptry.shards.format.source import MOST_CONCEPTS
from conceptry.shards.tables.table import name_key
from conceptry.utils.errors import UserError
from conceptry.utils.text import decode_text, first_bytes, tidy

OPENAI_LEAST_SCORE = 0.25  # the paper's
# Another model's cosines have another scale, which these texts measure.
UNRELATED = (
    "a grand piano", "a spreadsheet", "a chess board", "sheet music", "a wedding cake", "a basketball game",
    "a stack of banknotes", "a chest x-ray", "an umbrella", "a pizza", "democracy",
)  # fmt: skip
BEST_IMAGES, CHUNK_ROWS = 5, 4096
_LIST_MARK = re.compile(r"^([-*•]|\d+[.)])\s+")  # as in a list that a language model wrote


class Phrase(NamedTuple):
    """A text that images are scored by."""

    name: str  # of its concept
    text: str


@dataclass(frozen=True)
class Cutoffs:
    """The limits past which a phrase is dropped."""

    similarity: float = 0.9  # of a repeat, both as a text and in its scores
    least_score: float | None = None  # the mean cosine of a phrase's best images; None is `UNRELATED`'s


def read_phrases(path: Path, encoding: str | None = None) -> list[Phrase]:
    """A line is `PHRASE` or `NAME = PHRASE`, or starts with `#`."""
    phrases, first_with = [], dict[str, tuple[int, str]]()
    lines = decode_text(first_bytes(path, -1), path, encoding).split("\n")
    for number, line in enumerate(lines, start=1):
        line = _LIST_MARK.sub("", " ".join(tidy(line).split()))
        if not line or line.startswith("#"):
            continue
        parts = [re.sub(r'^"(.*)",?$', r"\1", part.strip()).strip() for part in line.split("=", 1)]
        if not all(re.search(r"\w", part) for part in parts):
            raise UserError(f"{path}, line {number}: '{line[:60]}' is neither a phrase nor NAME = PHRASE.")
        phrases.append(phrase := Phrase(parts[0], parts[-1]))
        earlier, text = first_with.setdefault(name_key(phrase.name), (number, phrase.text))
        if _words(text) != _words(phrase.text):
            raise UserError(f"{path}, line {number}: '{phrase.name}' names another phrase on line {earlier}.")
    if not phrases:
        raise UserError(f"{path} holds no phrase. Write one on each line, such as: a striped tail")
    if len(phrases) > MOST_CONCEPTS:
        raise UserError(f"{path} has {len(phrases):,} phrases, past the limit of {MOST_CONCEPTS:,}.")
    return phrases


def class_text(name: str) -> str:
    """As a text tower should read `001.Black_footed_Albatross`."""
    return re.sub(r"^\d+[._-]+(?=[^\W\d])", "", name).replace("_", " ")


def _words(text: str) -> str:
    """Without case, punctuation, a leading article and a plural's s."""
    words = " ".join(re.findall(r"[^\W_]+", text.casefold()))
    return re.sub(r"(?<=\w{3})s$", "", re.sub(r"^(an?|the) ", "", words))


class Embedded(NamedTuple):
    """The embeddings by which phrases are judged, as rows of length 1."""

    images: Tensor  # of the training split
    labels: Tensor  # (N,) theirs
    phrases: Tensor
    classes: Tensor
    unrelated: Tensor


def reasons_to_drop(
    phrases: Sequence[Phrase],
    classes: Sequence[str],
    embedded: Embedded,
    cutoffs: Cutoffs,
    trusted: Collection[int] = (),
) -> dict[int, str]:
    """By a phrase's place. Of two that repeat each other the earlier stays. `trusted` ones always stay."""
    reasons, best = {}, _best_scores(embedded.images, embedded.phrases).tolist()
    least = cutoffs.least_score
    if least is None:
        least = float(_best_scores(embedded.images, embedded.unrelated).median())
    texts = torch.cat([embedded.classes, embedded.phrases])
    scores, offset = _score_directions(embedded, texts), len(classes)
    titles = [*(f"the class '{name}'" for name in classes), *(f"'{phrase.text}'" for phrase in phrases)]
    written = {_words(class_text(name)): row for row, name in enumerate(classes)}
    kept = torch.arange(len(texts)) < offset
    for place in trusted:
        kept[offset + place], written[_words(phrases[place].text)] = True, offset + place
    for rows in torch.arange(offset, len(texts)).split(CHUNK_ROWS // 16):
        # Texts alone would not do: "a red beak" and "a yellow beak" have a cosine of 0.91.
        alike = torch.minimum(texts[rows] @ texts.T, scores[rows] @ scores.T)
        for row, others in zip(rows.tolist(), alike, strict=True):
            if (place := row - offset) in trusted:
                continue
            similarity, nearest = others.where(kept, -1).max(0)
            if (words := _words(phrases[place].text)) in written:
                reasons[place] = f"repeats {titles[written[words]]}"
            elif cutoffs.similarity < 1 and similarity >= cutoffs.similarity:
                reasons[place] = f"repeats {titles[nearest]} (similarity {similarity:.2f})"
            elif best[place] <= least:
                score = best[place]
                reasons[place] = f"is shown by no image (its best score {score:.3f}, not above {least:.3f})"
            else:
                kept[row], written[words] = True, row
    return reasons


def _best_scores(images: Tensor, texts: Tensor) -> Tensor:
    best = torch.empty(len(texts), 0)
    for chunk in images.split(CHUNK_ROWS):
        best = torch.cat([best, texts @ chunk.T], 1)
        best = best.topk(min(BEST_IMAGES, best.shape[1]), 1).values
    return best.mean(1)


def _score_directions(embedded: Embedded, texts: Tensor) -> Tensor:
    """Rows whose products are the correlations of the texts' scores among images of one class."""
    images = embedded.images
    _, places, counts = embedded.labels.unique(return_inverse=True, return_counts=True)
    means = torch.zeros(len(counts), images.shape[1]).index_add_(0, places, images) / counts[:, None]
    centred = images - means[places]
    variances, axes = torch.linalg.eigh((centred.T @ centred).double())
    return functional.normalize(texts.double() @ axes * variances.clamp(min=0).sqrt()).float()
