"""A search from start to end: checks, resume, the cluster, the trials and the results."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec

from conceptry.trainer.config.loading import config_keys
from conceptry.trainer.distributed.devices import usable_gpus
from conceptry.trainer.migrations.config import refuse_retired
from conceptry.trainer.network.registry import holding_code
from conceptry.tune import cluster
from conceptry.tune.display import Display
from conceptry.tune.features import SharedFeatures, check_data
from conceptry.tune.folder import SearchFolder
from conceptry.tune.idle import refuse_idle_settings
from conceptry.tune.results import claim_results, write_results
from conceptry.tune.space import Space
from conceptry.tune.spec import Spec, begun_record
from conceptry.utils.errors import Interrupted, UserError
from conceptry.utils.process import stop_on_signals

log = logging.getLogger(__name__)


def prepare(spec: Spec) -> SearchFolder:
    """Makes every check that needs neither Ray nor the search's folder."""
    for package in ("ray", "optuna"):
        if find_spec(package) is None:
            raise UserError(f"A search needs {package}. Install it with: pip install 'conceptry[search]'")
    space, resources = Space(spec), spec.options.resources
    if spec.options.address in (None, cluster.SLURM) and not keeps_to_cpus(space):
        usable_gpus()  # Ray would reserve GPUs that no trial can use
    if cluster.is_local(spec.options.address):
        nodes = [cluster.this_machine()]
        cluster.count_slots(nodes, resources.workers, resources.cpus, _gpus(space, nodes))
    fingerprints = check_data(space.probes, resources.workers)
    if begun_record(spec.options.dir) is None:
        # A key that one compared model has lost may still be another's.
        asked = {key for config in space.probes for key in config.request.retired}
        refuse_retired(asked.difference(*map(config_keys, space.models)))
    refuse_idle_settings(space)
    return SearchFolder(space, fingerprints)


@holding_code()
def search(spec: Spec, *, overwrite: bool = False) -> SearchFolder:
    """Starts, resumes or extends the search in `search.dir`.

    While trials run, SIGUSR1, SIGTERM and SIGINT make them save, and raise `Interrupted`.
    """
    folder = prepare(spec)
    features = SharedFeatures(folder.path / "features", "cpu" if spec.options.resources.gpus == 0 else "auto")
    with folder.opened():
        claim_results(folder, overwrite)
        _announce(folder)
        if folder.unfinished:
            with cluster.connected(spec.options.address):
                _run_trials(folder, features)
        folder.plan_retraining()
        write_results(folder, features)
    if folder.unfinished:
        raise Interrupted("Stopped by a signal, and the running trials saved. The same command resumes.")
    return folder


def _run_trials(folder: SearchFolder, features: SharedFeatures) -> None:
    from conceptry.tune.driver import Dispatcher

    nodes, display = cluster.live_nodes(), Display(folder)
    dispatcher = Dispatcher(folder, features, _gpus(folder.space, nodes), display)
    if not folder.groups:
        folder.grow()
    for group in folder.groups:
        features.substitute(folder.config(group, group.seeds[0]))
    write_results(folder, features)
    cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
    message = "Running up to %d trial(s) at a time on %d node(s), which have %d CPU(s) and %d GPU(s)."
    log.info(message, dispatcher.slots, len(nodes), cpus, gpus)
    with stop_on_signals() as stop, display.live():
        dispatcher.run(stop)


def keeps_to_cpus(space: Space) -> bool:
    all_on_cpus = all(config.train.device == "cpu" for config in space.probes)
    return all_on_cpus or space.spec.options.resources.gpus == 0


def _gpus(space: Space, nodes: Sequence[cluster.Node]) -> float:
    asked, devices = space.spec.options.resources.gpus, {config.train.device for config in space.probes}
    if asked == 0 and "cuda" in devices:
        raise UserError("train.device=cuda needs search.resources.gpus above 0.")
    if asked is not None:
        return asked
    return float("cuda" in devices or ("auto" in devices and any(node.get("GPU") for node in nodes)))


def _announce(folder: SearchFolder) -> None:
    options, proposer = folder.spec.options, folder.proposer
    settings = len(folder.groups) + folder.settings_left
    log.info(
        "Searching %d setting(s) with %d seed(s) each for %s, in %s.",
        *(settings, len(options.seeds), folder.spec.objective, folder.path),
    )
    beyond_budget = None if proposer.adaptive else proposer.propose(folder.groups)
    if beyond_budget is not None and beyond_budget.draw < len(proposer.cells):
        log.warning("search.trials=%d covers only the first part of the grid.", options.trials)
    if ended := sum(trial.ended for trial in folder.trials):
        log.info("Resuming: %d trial(s) have ended already.", ended)
