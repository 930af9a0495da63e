"""The handwritten digits that ship with scikit-learn (Alpaydin and Kaynak, UCI), with stroke concepts."""

import numpy as np
from sklearn.datasets import load_digits

from conceptry.shards.format.source import Concept, Sample, Source
from conceptry.utils.splits import draw_splits, drawn_splits

# Incomplete on purpose: 0, 6 and 8 share one vector, as do 3 and 5, and 4 and 7. Six vectors for ten
# digits cap the accuracy of concepts alone at 0.6, which leaves a side channel something to carry.
STROKES = {
    "closed_loop": (0, 6, 8, 9),
    "open_curve": (2, 3, 5),
    "round_base": (0, 3, 5, 6, 8),
    "straight_stem": (1, 4, 7, 9),
    "diagonal_stroke": (2, 4, 7),
}
_INK_LEVELS = 16


def read_digits(seed: int = 0, *, val_fraction: float = 0.15, test_fraction: float = 0.2) -> Source:
    digits = load_digits()
    pixels = np.rint(digits.images * (255 / _INK_LEVELS)).astype(np.uint8)
    labels = digits.target.tolist()
    strokes = np.array([[digit in has for has in STROKES.values()] for digit in range(10)], dtype=np.float32)
    splits = draw_splits(labels, val=val_fraction, test=test_fraction, seed=seed)
    return Source(
        name="digits",
        concepts=[Concept(name=name, group=name) for name in STROKES],
        classes=[str(digit) for digit in range(10)],
        samples=[
            Sample(f"digit-{row:04d}", pixels[row], label, strokes[label], splits[row])
            for row, label in enumerate(labels)
        ],
        protocol={
            "concepts": "per class, defined by this project, model-labelled and deliberately incomplete",
            "val_fraction": val_fraction,
            "test_fraction": test_fraction,
            "seed": seed,
        },
        drawn_splits=drawn_splits(val_fraction, test_fraction),
    )
