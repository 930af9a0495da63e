"""Correction curves on images with salt and pepper. A side channel can stay corrupt after any correction."""

from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from conceptry.shards.loading.loader import LoaderOptions, batches_in_order
from conceptry.shards.reader import Split
from conceptry.trainer.evaluation.corrections import Corrector, sample_limit
from conceptry.trainer.evaluation.encoded import EncodedSplit, evaluating
from conceptry.trainer.evaluation.reference import Reference
from conceptry.trainer.evaluation.results import Curves
from conceptry.trainer.metrics.statistics import seeded_rows
from conceptry.trainer.network.network import Network

BATCH_SIZE = 64


def salt_and_pepper(pixels: Tensor, level: float, seed: int) -> Tensor:
    """Draws `level`/2 of an image's channel values to be white, and as many to be black, with replacement."""
    flat = pixels.flatten().clone()
    white, black = np.random.RandomState(seed).randint(len(flat), size=(2, round(level / 2 * len(flat))))
    flat[white], flat[black] = 1 if pixels.is_floating_point() else 255, 0
    return flat.view(pixels.shape)


def corrupted_curves(
    network: Network, images: Split, encoded: EncodedSplit, reference: Reference, level: float
) -> Curves:
    """On the samples of the plain curves. `network` takes images, and `encoded` gives their annotations."""
    rows = seeded_rows(len(encoded), sample_limit(encoded.concepts.shape[1]))
    options, encodings = LoaderOptions(network.config.preprocessing, BATCH_SIZE), []
    batches = batches_in_order(images.select(rows.numpy()), options, [range(len(rows))])
    with evaluating(network), closing(batches):
        for batch in batches:
            samples = zip(batch.inputs, rows[batch.sample_id].tolist(), strict=True)
            noisy = torch.stack([salt_and_pepper(pixels, level, seed) for pixels, seed in samples])
            encodings.append([part.cpu() for part in network.encode(noisy.to(network.device))])
        logits, side = map(torch.cat, zip(*encodings, strict=True))
        corrector = Corrector(network, EncodedSplit(logits, side, *encoded.annotations.take(rows)), reference)
        return corrector.curves({"uncertainty": corrector.uncertainty()})
