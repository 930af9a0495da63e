"""A run from start to end: checks, resume, the loop, and the final model with its metrics."""

import logging
import socket
import threading
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from typing import Any

import torch

from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.reader import ShardSet
from conceptry.trainer.backbones.backbone import precision_on
from conceptry.trainer.config.changes import differences, with_values
from conceptry.trainer.config.schema import Config
from conceptry.trainer.distributed.devices import device_name, versions
from conceptry.trainer.distributed.ranks import Ranks, join_ranks
from conceptry.trainer.evaluation.encoded import encode_split
from conceptry.trainer.evaluation.scores import score
from conceptry.trainer.network.network import Network
from conceptry.trainer.runs.checkpoints import (
    Checkpoint,
    checkpoint_paths,
    load_checkpoint,
    newest_whole_checkpoint,
)
from conceptry.trainer.runs.data import absolute_location
from conceptry.trainer.runs.folder import CheckpointWriter, RunFolder
from conceptry.trainer.runs.image_record import Images, record_trained
from conceptry.trainer.runs.migrations.images import overlap_is_ruled_out
from conceptry.trainer.runs.trained import Unseen, trained_by_config, unseen_samples
from conceptry.trainer.runs.weights import reload_model, save_model
from conceptry.trainer.training.engine import Engine, snapshot
from conceptry.trainer.training.extras import write_extras
from conceptry.trainer.training.logger import TrainingLogger
from conceptry.trainer.training.loop import Loop, Outputs, ValidationHook
from conceptry.trainer.training.setup import (
    RunSetup,
    build_engine,
    build_network,
    calibrate,
    fit_annotations,
    require_trained_head,
    set_up_run,
)
from conceptry.trainer.training.threshold import choose_threshold
from conceptry.utils.errors import Diverged, Interrupted, UserError
from conceptry.utils.files import naming_a_full_disk
from conceptry.utils.process import stop_on_signals

log = logging.getLogger(__name__)


def train(
    config: Config, *, on_validation: ValidationHook | None = None, stop: threading.Event | None = None
) -> RunFolder:
    """Starts, resumes or lengthens the run in `config.run.dir`; a finished one is left as it is.

    Setting `stop` saves and raises `Interrupted`. Without it, SIGUSR1, SIGTERM and SIGINT do.
    """
    data = config.data.model_copy(update={"path": absolute_location(config.data.path)})
    config = config.model_copy(update={"data": data})
    folder = RunFolder(config.run.dir)
    with naming_a_full_disk(folder.path), ExitStack() as stack:
        stop = stop or stack.enter_context(stop_on_signals())
        ranks = stack.enter_context(
            join_ranks(config.train.device, need_group=config.train.strategy != "ddp")
        )
        try:
            _train_on(ranks, config, folder, stack, stop, on_validation)
            return folder
        except (Interrupted, Diverged):
            stack.close()  # all ranks are here, so they can leave their process group in good order
            raise


def _train_on(
    ranks: Ranks,
    config: Config,
    folder: RunFolder,
    stack: ExitStack,
    stop: threading.Event,
    on_validation: ValidationHook | None,
) -> None:
    settled = ranks.broadcast(folder.settled_values(config) if ranks.is_main else {})
    setup = set_up_run(config := with_values(config, settled), ranks)
    finished = False
    if ranks.is_main:
        stack.enter_context(folder.locked())
        folder.check_resumable(config, setup.shards.manifest.fingerprint)
        finished = folder.finished and folder.model_file.exists() and not differences(folder.config(), config)
    if ranks.broadcast(finished):
        log.info("The run in %s has already finished.", folder.path)
        return
    loop = _start(setup, ranks, folder, stack)
    try:
        with closing(loop.validation):
            loop.run(stop, on_validation)
            weights, best_step = loop.chosen_weights()
        _finish(loop, folder, weights, best_step)
    except Diverged as error:
        if loop.outputs is not None:
            loop.outputs.checkpoints.wait()
        good = checkpoint_paths(folder.checkpoints)
        state = f"The last good checkpoint is {good[0]}." if good else "No checkpoint had been saved."
        raise Diverged(
            f"{error} {state} Try a lower learning rate or loss weight, or train.clip_norm."
        ) from None
    ranks.barrier()


def _start(setup: RunSetup, ranks: Ranks, folder: RunFolder, stack: ExitStack) -> Loop:
    """Builds the loop, from the newest checkpoint if there is one. `stack` closes what this opens."""
    checkpoint = _resume_point(folder, ranks, setup.last_step)
    trained = _training_images(setup, folder if checkpoint else None) if ranks.is_main else None
    setup = setup.scoring_only(ranks.broadcast(_unseen(setup.shards, trained) if ranks.is_main else {}))
    network = _starting_network(setup, ranks, checkpoint)
    kernel = network.model.prepare_kernels(ranks.device)
    engine = stack.enter_context(closing(build_engine(setup.config, ranks, network)))
    if not ranks.is_main:
        return Loop(setup, engine, None, checkpoint)
    step = checkpoint.state.step if checkpoint else 0
    start = _describe_start(engine, kernel, step)
    folder.begin(setup.config, setup.shards.manifest.fingerprint, setup.network_config.timm, start)
    if trained is not None:
        record_trained(folder, trained)
    _announce(setup, engine, kernel, step)
    return Loop(setup, engine, _open_outputs(setup, folder, step, stack), checkpoint)


def _resume_point(folder: RunFolder, ranks: Ranks, last_step: int) -> Checkpoint | None:
    """Rank 0 chooses, so that all agree even if a file is damaged."""
    found = newest_whole_checkpoint(folder.checkpoints) if ranks.is_main else None
    path = ranks.broadcast(found[0] if found else None)
    if path is None:
        if ranks.is_main and folder.finished and folder.model_file.exists():
            raise UserError(
                f"The run in {folder.path} has no whole checkpoint to go on from, and starting again would "
                "overwrite its model. Set run.dir to a new folder."
            )
        return None
    checkpoint = found[1] if found else load_checkpoint(path)
    if (step := checkpoint.state.step) > last_step:
        raise UserError(
            f"The run in {folder.path} is being lengthened, and has reached step {step}. Go beyond that."
        )
    return checkpoint


def _training_images(setup: RunSetup, resumed: RunFolder | None) -> Images | None:
    """All that the run will have seen by its end, or None if no other split can hold one of them."""
    if overlap_is_ruled_out(setup.config, setup.shards):
        return None
    return trained_by_config(setup.config, setup.shards, resumed)


def _unseen(shards: ShardSet, trained: Images | None) -> dict[str, Unseen]:
    """For each split but `train`, the samples that are not among the `trained` images."""
    scored = [name for name in shards.splits if name != "train"]
    if trained is None:
        return {name: Unseen.all_of(shards.split(name)) for name in scored}
    return unseen_samples(shards, scored, trained)


def _starting_network(setup: RunSetup, ranks: Ranks, checkpoint: Checkpoint | None) -> Network:
    network = build_network(setup.config, setup.network_config, ranks, checkpoint)
    require_trained_head(setup, network)
    if checkpoint is None:
        fit_annotations(network, setup, ranks)
    return network


def _open_outputs(setup: RunSetup, folder: RunFolder, step: int, stack: ExitStack) -> Outputs:
    logger = TrainingLogger(folder.tensorboard, range(step, setup.last_step), setup.steps_per_epoch)
    stack.enter_context(closing(logger))
    checkpoints = CheckpointWriter(folder, setup.network_config, setup.config.train.keep_checkpoints)
    stack.enter_context(closing(checkpoints))
    return Outputs(logger, checkpoints)


def _announce(setup: RunSetup, engine: Engine, kernel: str | None, step: int) -> None:
    network, ranks, task = engine.network, engine.ranks, setup.network_config.task
    inputs = network.backbone.config.name if network.backbone else "cached features"
    log.info(
        f"Training {network.config.model.name} on {inputs}: {len(task.attributes)} concepts, "
        f"{len(task.classes)} classes, {len(setup.shards.split('train'))} samples. {ranks.world} rank(s) "
        f"on {ranks.device.type} in {_precision(engine)}, {engine.config.strategy} ({engine.kind})"
        + (f", Langevin back end: {kernel}." if kernel else ".")
    )
    for name, unseen in setup.unseen.items():
        if count := int((setup.annotated.split(name).labels == UNLABELLED).sum()):
            log.info("%d sample(s) of the %s split have no label, and are not scored.", count, name)
        if count := unseen.left_out:
            log.info(
                "%d image(s) of the %s split are identical to training images, and are not scored.",
                count,
                name,
            )
    if step:
        log.info("Resuming from step %d.", step)


def _describe_start(engine: Engine, kernel: str | None, step: int) -> dict[str, Any]:
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "host": socket.gethostname(),
        "hardware": device_name(engine.ranks.device),
        "ranks": engine.ranks.world,
        "threads": torch.get_num_threads(),
        "strategy": engine.config.strategy,
        "engine": engine.kind,
        "precision": _precision(engine),
        "kernel_backend": kernel,
        "versions": versions(),
    }


def _precision(engine: Engine) -> str:
    backbone = engine.network.backbone
    return "fp32" if backbone is None else precision_on(engine.ranks.device, backbone.precision)


def _finish(loop: Loop, folder: RunFolder, weights: dict[str, torch.Tensor], best_step: int) -> None:
    """Stores the chosen weights, scores them, and only then marks the run as finished."""
    setup, ranks, outputs = loop.setup, loop.ranks, loop.outputs
    if outputs is not None:
        outputs.checkpoints.wait()
    network = _stored_and_reloaded(setup, ranks, folder, weights, best_step)
    if network.model.calibration_split is not None:
        calibrate(network, setup, ranks)
        ranks.barrier()  # every rank has read the file
        weights = {name: snapshot(value) for name, value in network.state_dict().items()}
        network = _stored_and_reloaded(setup, ranks, folder, weights, best_step)
    metrics: dict[str, Any] = {"steps": loop.state.step, "best_step": best_step}
    metrics |= {split: _final_scores(loop, network, split) for split in ("val", "test")}
    ranks.barrier()  # every rank has read the file
    if outputs is not None:
        if setup.threshold_rule:
            save_model(folder.next_model_file, network.config, weights, best_step)
        if metrics["test"] is not None:
            outputs.logger.scored(loop.state.step, "test", metrics["test"])
        outputs.logger.writer.flush()
        folder.finish(setup.config, metrics)


def _stored_and_reloaded(
    setup: RunSetup, ranks: Ranks, folder: RunFolder, weights: dict[str, torch.Tensor], step: int
) -> Network:
    """Scoring the stored file gives the figures that `conceptry evaluate` will. Rank 0's `weights` count."""
    if ranks.is_main:
        save_model(folder.next_model_file, setup.network_config, weights, step)
    ranks.barrier()
    return reload_model(folder.next_model_file, setup.config.model.name, ranks.device)


def _final_scores(loop: Loop, network: Network, split: str) -> dict[str, Any] | None:
    """None on the other ranks, and for a split that the data lacks. `val` settles the network's threshold,
    since calibration may have moved its probabilities."""
    setup, outputs = loop.setup, loop.outputs
    if split not in setup.shards.splits:
        return None
    encoded = encode_split(network, setup.shards, split, setup.loader_options, loop.ranks)
    if encoded is None:
        return None
    if split == "val" and setup.threshold_rule:
        choose_threshold(network, setup.threshold_rule, encoded)
    scores, unseen = score(network, encoded, setup.reference), setup.unseen[split]
    scores.left_out, scores.training_images_known = unseen.left_out, unseen.certain
    scores.chose_weights = split == "val" and setup.config.train.validation_chooses
    if split == "val" and setup.config.train.tensorboard_extras and outputs is not None:
        writer = outputs.logger.writer
        write_extras(writer, loop.state.step, network, setup.shards, split, encoded, setup.reference)
    return scores.model_dump()
