"""`train.threshold` in a run: whether the validation split can choose it, and choosing it there."""

import logging

import numpy as np
import torch

from conceptry.shards.reader import Split
from conceptry.trainer.evaluation.encoded import EncodedSplit, evaluating
from conceptry.trainer.metrics.clinical import has_both
from conceptry.trainer.metrics.statistics import Array
from conceptry.trainer.metrics.threshold import chosen_threshold
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Intervention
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
    """Gives the network the thresholds that `rule` asks of its present weights: one for its own concepts,
    and one for the true ones, if samples of both classes have any."""
    positive = network.config.task.positive
    assert positive is not None
    is_positive, annotated = validation.label.numpy() == positive, validation.known.any(1).numpy()

    def log_odds(*, corrected: bool) -> Array:
        device, chunks = network.device, []
        with evaluating(network):
            for rows in validation.chunks():
                truth = Intervention(validation.known[rows].to(device), validation.concepts[rows].to(device))
                output = network.predict(
                    validation.encoding(rows, rows, device), truth if corrected else None
                )
                chunks.append(output.label_logits.cpu())
        logits = torch.cat(chunks)
        return (logits[:, positive] - logits[:, 1 - positive]).nan_to_num().numpy()  # `score` reports a NaN

    threshold, once_corrected = chosen_threshold(rule, log_odds(corrected=False), is_positive), None
    if has_both(is_positive[annotated]):
        once_corrected = chosen_threshold(rule, log_odds(corrected=True)[annotated], is_positive[annotated])
    network.config = network.config.with_threshold(threshold, once_corrected)
