"""Writes `review.html`: the chosen cases, on one page that works offline."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conceptry.trainer.distributed.devices import choose_device, torch_settings
from conceptry.trainer.evaluation.saliency import Choice, by_attention, likeliest
from conceptry.trainer.inference.inputs import Unreadable
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Encoding
from conceptry.trainer.report.cases import add_maps, described, picture
from conceptry.trainer.report.templates import environment
from conceptry.trainer.review.choice import choose
from conceptry.trainer.review.pools import Cases, NewImages, StoredSamples
from conceptry.utils.console import progress_bar
from conceptry.utils.errors import UserError
from conceptry.utils.outputs import Outputs, digest_of, is_unchanged, sealed

log = logging.getLogger(__name__)
PAGE_NAME = "review.html"
BATCH_SIZE = 16
MOST_CASES = 1000
LARGEST_SIDE, CASES_AT_LARGEST = 2048, 50  # more cases share the same number of pixels
MAPS_DRAWN, MAPS_BY_ATTENTION = 16, 1  # for each case; by attention, each costs a whole backward pass


class Review(NamedTuple):
    """A written review."""

    page: Path
    cases: int
    offered: int  # how many samples they were chosen from
    faults: list[Unreadable]


def write_review(
    run: Path,
    out: Path,
    *,
    images: Sequence[Path] = (),
    data: str | None = None,
    split: str | None = None,
    count: int = 50,
    overwrite: bool = False,
) -> Review:
    """Of `images`, or else of a split of `data`: by default the training split of the run's own shards."""
    if images and (data or split):
        raise UserError(f"Give either images or {'--data' if data else '--split'}, not both.")
    if not 1 <= count <= MOST_CASES:
        raise UserError(f"--count takes 1 to {MOST_CASES:,} cases, which one page can hold, not {count:,}.")
    outputs = Outputs(out, [PAGE_NAME], overwrite=overwrite, vouched=_vouched(out / PAGE_NAME))
    device = choose_device()
    pool = NewImages(run, images, device) if images else StoredSamples(run, data, split or "train", device)
    with torch_settings(device), torch.no_grad():
        chosen = choose(pool.network, _encodings(pool), count)
        review = _described(pool.take(chosen.samples, BATCH_SIZE), chosen.asked)
    if review["obstacle"]:
        log.warning(
            "The model %s. So the page records corrections, but its answers stay.", review["obstacle"]
        )
    elif review["replay"]["ignores_concepts"]:
        log.warning("The model's label ignores its concepts, so no case is more promising than another.")
    page = environment().get_template(PAGE_NAME).render(title=run.resolve().name, review=review)
    with outputs.writing():
        outputs.write(PAGE_NAME, sealed(page.encode(errors="replace")))
    return Review(out / PAGE_NAME, len(chosen.samples), len(pool) - len(pool.faults), pool.faults)


def _vouched(page: Path) -> dict[str, str]:
    with suppress(OSError):
        if is_unchanged(content := page.read_bytes()):
            return {PAGE_NAME: digest_of(content)}
    return {}


def _encodings(pool: NewImages | StoredSamples) -> Iterator[Encoding]:
    with progress_bar("Choosing cases", len(pool), shown=log.isEnabledFor(logging.INFO)) as advance:
        for inputs in pool.batches():
            yield pool.network.encode(inputs.to(pool.network.device))
            advance(len(inputs))


def _described(cases: Cases, asked: Tensor) -> dict[str, Any]:
    network, encodings = cases.network, []
    shown: list[dict[str, Any]] = [{"asked": order} for order in asked.tolist()]
    with_maps = network.backbone is not None
    with progress_bar("Drawing them", len(shown), shown=log.isEnabledFor(logging.INFO)) as advance:
        for number, inputs in enumerate(cases.inputs):
            encodings.append(network.encode(inputs.to(network.device)))
            rows = slice(number * BATCH_SIZE, (number + 1) * BATCH_SIZE)
            try:
                if with_maps:
                    add_maps(shown[rows], network, inputs, _first_asked(network, asked[rows]))
            except UserError as error:
                log.warning("The review has no maps. %s", error)
                with_maps = False
            advance(len(inputs))
    side = round(LARGEST_SIDE * math.sqrt(min(1, CASES_AT_LARGEST / len(shown))))
    for case, image in zip(shown, cases.pictures or (), strict=False):
        case |= picture(image, side, network.config.preprocessing)
    encoding = Encoding(*map(torch.cat, zip(*encodings, strict=True)))
    review = described(network, encoding, cases.names, cases.annotations)
    for example, case in zip(review["examples"], shown, strict=True):
        example |= case
    # A browser keeps work under this key, by the places of cases, concepts and classes.
    images = [[example["name"], example["image"]] for example in review["examples"]]
    return review | {"id": digest_of(json.dumps([images, review["concepts"], review["classes"]]).encode())}


def _first_asked(network: Network, asked: Tensor) -> Choice:
    first = asked[:, : MAPS_BY_ATTENTION if by_attention(network) else MAPS_DRAWN].to(network.device)
    return lambda values: likeliest(network, asked.shape[1])(values).gather(1, first)
