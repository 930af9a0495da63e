"""Measures what the cells that `review` asks about gain, with a split's annotations in place of an expert.

    python tests/tools/review_gain.py SPLIT RUN...

Each of the review's 200 cases gets one cell corrected: the first on its page that is annotated. Against that
stand 200 annotated cells drawn at random, as a mean of 100 draws, and all annotated cells.
"""

import sys

import torch

from conceptry.shards.loading.loader import LoaderOptions
from conceptry.trainer.distributed.ranks import Ranks
from conceptry.trainer.evaluation.encoded import encode_split
from conceptry.trainer.evaluation.evaluate import run_shards
from conceptry.trainer.parts.contract import Intervention
from conceptry.trainer.review.choice import choose
from conceptry.trainer.runs.folder import RunFolder

CELLS, DRAWS = 200, 100


@torch.no_grad()
def gains(run, split):
    folder = RunFolder(run)
    network = folder.network()
    options = LoaderOptions(network.config.preprocessing, 64)
    encoded = encode_split(network, run_shards(folder, split), split, options, Ranks(network.device))
    attributes = network.config.task.attributes
    attribute_of = torch.empty(encoded.known.shape[1], dtype=torch.long)
    for place, attribute in enumerate(attributes):
        attribute_of[attribute.columns] = place
    known = encoded.known[:, [attribute.columns[0] for attribute in attributes]]
    encoding = encoded.encoding(slice(None), slice(None), network.device)
    right = network.decide(network.predict(encoding).label_logits) == encoded.label

    def gain(samples, places):
        cells = torch.zeros_like(known).index_put_((samples, places), torch.tensor(True)) & known
        rows = samples.unique()
        correction = Intervention(cells[rows][:, attribute_of], encoded.concepts[rows])
        logits = network.predict(encoded.encoding(rows, rows, network.device), correction).label_logits
        return int(
            (network.decide(logits, correction.mask) == encoded.label[rows]).sum() - right[rows].sum()
        ) / len(right)

    samples, asked = choose(network, [encoding], CELLS)
    first = known[samples].gather(1, asked).int().argmax(1, keepdim=True)
    annotated, generator = known.nonzero(), torch.Generator().manual_seed(0)
    draws = (annotated[torch.randperm(len(annotated), generator=generator)[:CELLS]] for _ in range(DRAWS))
    at_random = torch.tensor([gain(*cells.T) for cells in draws])
    return (
        f"{len(right)} samples, accuracy {right.double().mean():.4f}; "
        f"review {gain(samples, asked.gather(1, first)[:, 0]):+.4f}; "
        f"random {at_random.mean():+.4f} (sd {at_random.std():.4f}); "
        f"all {len(annotated)} cells {gain(*annotated.T):+.4f}"
    )


if __name__ == "__main__":
    for run in sys.argv[2:]:
        print(f"{run}: {gains(run, sys.argv[1])}")
