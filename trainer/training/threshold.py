"""`train.threshold` in a run: whether the validation split can choose it, and choosing it there."""

import logging

import numpy as np
import torch

from conceptry.shards.reader import Split
from conceptry.trainer.evaluation.encoded import EncodedSplit, evaluating
from conceptry.trainer.metrics.threshold import chosen_threshold
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.task import Task
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)


def require_both_classes(rule: str, task: Task, validation: Split) -> None:
    """`auto` goes on with 0.5, since nobody asked for more."""
    counts = np.bincount(validation.labels, minlength=2)
    if counts.all():
        return
    lack = f"the validation split has no sample of the class '{task.classes[counts.argmin()]}'"
    remedy = "Give it some, or set train.threshold to a number."
    if rule != "auto":
        raise UserError(f"train.threshold={rule} cannot be chosen, because {lack}. {remedy}")
    log.warning("The threshold stays at 0.5, because %s. %s", lack, remedy)


def choose_threshold(network: Network, rule: str, validation: EncodedSplit) -> None:
    """Gives the network the threshold that `rule` asks of its present weights, with no concept corrected."""
    positive = network.config.task.positive
    assert positive is not None
    with evaluating(network):
        encodings = (validation.encoding(rows, rows, network.device) for rows in validation.chunks())
        logits = torch.cat([network.predict(encoding).label_logits.cpu() for encoding in encodings])
    log_odds = (logits[:, positive] - logits[:, 1 - positive]).nan_to_num()  # the scores report divergence
    threshold = chosen_threshold(rule, log_odds.numpy(), validation.label.numpy() == positive)
    network.config = network.config.with_threshold(threshold)
