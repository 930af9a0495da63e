"""The values of `train.threshold`, and the probability that each asks for on a validation split."""

import math
import re
from contextlib import suppress

import numpy as np

from conceptry.trainer.metrics.clinical import Cuts, has_both
from conceptry.trainer.metrics.statistics import Array

LEAST_GAP = 1e-5  # log-odds that are nearer than this could swap places on another machine
MOST_LOG_ODDS = 25.0  # beyond it a probability is too near 1 to be stored exactly


def checked_rule(rule: object) -> float | str | None:
    """In the one spelling that a config stores."""
    if rule is None or rule in ("auto", "balanced"):
        return rule
    found = re.fullmatch(r"(?:(sensitivity|specificity)\s*:)?(.+)", str(rule).strip())
    with suppress(ValueError):
        if found and found[1] and 0 < float(found[2]) <= 1:
            return f"{found[1]}:{float(found[2])}"
        if found and 0 < float(found[2]) < 1:
            return float(found[2])
    raise ValueError(
        "should be a probability between 0 and 1, `balanced`, a target such as `sensitivity:0.9` or "
        "`specificity:0.9`, `auto` or null"
    )


def chosen_threshold(rule: str, log_odds: Array, positive: Array) -> float:
    """It lies midway between two samples' log-odds, or at 0.5 if that divides the samples in the same way.

    `balanced` takes the highest balanced accuracy. A target is met, with the best value of the other score.
    """
    if not has_both(positive):
        return 0.5
    cuts = Cuts.of(log_odds.astype(np.float64).clip(-MOST_LOG_ODDS, MOST_LOG_ODDS), positive)
    # Entry i calls the samples at `above[i]` and higher positive. The first calls none, and the last all.
    above, below = np.append(math.inf, cuts.scores), np.append(cuts.scores, -math.inf)
    hits, rejections = np.append(0, cuts.positives), cuts.negatives[-1] - np.append(0, cuts.negatives)
    sensitivity, specificity = hits / hits[-1], rejections / rejections[0]
    holds_half = (below < 0) & (above > 0)
    score, _, target = rule.partition(":")
    if target:
        bound, other = (sensitivity, specificity) if score == "sensitivity" else (specificity, sensitivity)
        priorities = [bound >= float(target), other, bound]
    else:  # in whole numbers, so that a tie is one
        balance = hits * rejections[0] + rejections * hits[-1]
        priorities = [balance, holds_half, -np.abs(sensitivity - specificity)]
    best = np.lexsort([*reversed(priorities), above - below > LEAST_GAP])[-1]
    if holds_half[best]:
        return 0.5
    middle = (min(above[best], cuts.scores[0] + 2) + max(below[best], cuts.scores[-1] - 2)) / 2
    return 1 / (1 + math.exp(-middle))
