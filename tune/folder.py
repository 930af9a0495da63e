"""A search's folder: its record, its trials, and whether a command may resume it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from conceptry.trainer.config.changes import FREE_KEYS, flat, settled_values, unasked_values
from conceptry.trainer.config.documents import flatten
from conceptry.trainer.config.loading import config_keys
from conceptry.trainer.config.schema import Config
from conceptry.trainer.config.stored import SEARCH_VERSION
from conceptry.trainer.migrations.config import retired_keys
from conceptry.trainer.network.registry import plug_in_of, short_model_name
from conceptry.trainer.network.trust import remember
from conceptry.trainer.runs.data import open_shards
from conceptry.trainer.runs.folder import RunFolder
from conceptry.trainer.runs.migrations.origin import first_request
from conceptry.tune.migrations import migrated_search, settled_for_other_model
from conceptry.tune.objective import Goal
from conceptry.tune.proposals import Proposer
from conceptry.tune.space import Setting, Space
from conceptry.tune.spec import Spec, begun_record
from conceptry.tune.trials import Group, Trial, candidates
from conceptry.utils.errors import UserError
from conceptry.utils.files import read_json, write_json

log = logging.getLogger(__name__)
# All that a search may replace or delete. A folder that holds one of these and no search is not ours.
_WRITTEN = (
    "trials",
    "results.csv",
    "settings.csv",
    "winners.csv",
    "best.yaml",
    "hparams",
    ".ray",
    "run.json",
)


class SearchFolder:
    """A search's settings and trials, as far as they have been proposed."""

    def __init__(self, space: Space, fingerprints: Sequence[str]) -> None:
        self.space = space
        self.spec = space.spec = _with_default_goal(space)
        self.path = Path(self.spec.options.dir).expanduser().absolute()
        self.record_file = self.path / "search.json"
        self.groups: list[Group] = []
        self.proposer = Proposer(space)
        self.definition = _definition(space, fingerprints)
        self.origins = {variant: config.request.record() for variant, config in space.firsts.items()}
        self.winners: list[Group] | None = None  # once they are known, and only under `search.retrain`
        self._exhausted = False

    @property
    def trials(self) -> list[Trial]:
        return [trial for group in self.groups for trial in group.trials]

    @property
    def settings_left(self) -> int:
        """At most this many more will be proposed."""
        options = self.spec.options
        budget = options.trials // len(options.seeds) if options.trials else len(self.proposer.cells)
        return 0 if self._exhausted else max(0, budget - len(self.groups))

    @property
    def unfinished(self) -> bool:
        return self.settings_left > 0 or not all(trial.ended for trial in self.trials)

    @property
    def retraining_due(self) -> bool:
        return bool(self.spec.options.retrain) and self.winners is None

    def plan_retraining(self) -> None:
        """Adds each winner's further seeds, if every other trial has ended."""
        if not self.retraining_due or self.unfinished:
            return
        options, objective, self.winners = self.spec.options, self.spec.objective, []
        seeds = [seed for seed in dict.fromkeys(options.retrain) if seed not in options.seeds]
        for variant in self.spec.variants:
            groups = [group for group in self.groups if group.setting.variant == variant]
            if not (front := objective.front(candidates(groups))):
                log.warning("No setting of the variant %s completed within the constraints.", variant)
            for group in front[:1]:
                group.retrained = self._trials(group.name, seeds)
                self.winners.append(group)

    def front(self) -> list[Group]:
        """The Pareto front, with the chosen setting first."""
        return self.spec.objective.front(candidates(self.groups))

    def config(self, group: Group, trial: Trial) -> Config:
        config = self.space.config(group.setting, trial.seed, str(trial.run.path))
        if "train.tensorboard_extras" in config.request.given:
            return config
        plain = config.train.model_copy(update={"tensorboard_extras": False})  # to keep short trials short
        return config.model_copy(update={"train": plain})

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the folder, reads back what it holds, and plans all that does not depend on results."""
        with ExitStack() as stack:
            try:
                stack.enter_context(RunFolder(self.path).locked())
            except UserError as error:
                raise UserError(str(error).replace("run.dir", "search.dir")) from None
            for setting in self._stored_settings():
                self._add(setting)
            self._check_code()
            while not self.proposer.adaptive and self.grow():
                pass
            self.plan_retraining()
            yield

    def grow(self) -> bool:
        """Adds a setting, unless the budget or the space is used up."""
        setting = self.proposer.propose(self.groups) if self.settings_left else None
        if setting is None:
            self._exhausted = True
            return False
        self._add(setting)
        return True

    def save(self) -> None:
        objective = self.spec.objective
        front = [[trial.name for trial in group.trials] for group in self.front()]
        record = {
            "format_version": SEARCH_VERSION,
            "preset": self.spec.preset,
            "keys": self.space.keys,
            "objective": str(objective),
            "objectives": [asdict(goal) for goal in objective.goals],
            "constraints": [asdict(constraint) for constraint in objective.constraints],
            "best": front[0] if front else [],
            "pareto": [name for names in front for name in names],
            "winners": [trial.name for group in self.winners or () for trial in group.trials],
            "definition": self.definition,
            "origins": self.origins,
            "settings": [asdict(group.setting) for group in self.groups],
        }
        write_json(self.record_file, record)

    def _add(self, setting: Setting) -> None:
        name, values = _group_name(len(self.groups)), self.space.acting_values(setting)
        self.groups.append(Group(name, setting, values, self._trials(name, self.spec.options.seeds)))

    def _trials(self, group: str, seeds: Sequence[int]) -> list[Trial]:
        trials = [Trial(RunFolder(self.path / "trials" / f"{group}-seed{seed}"), seed) for seed in seeds]
        for trial in trials:
            trial.load()
        return trials

    def _check_code(self) -> None:
        """All trials of a model must run the same code."""
        plug_ins = {short_model_name(name): code for name in self.space.models if (code := plug_in_of(name))}
        for trial in self.trials if plug_ins else ():
            if trial.run.config_file.exists():
                name = short_model_name(trial.run.config().model.name)
                trial.run.check_code(plug_ins.get(name), "search.dir")
        for plug_in in plug_ins.values():  # the trials' nodes may have other home folders
            remember(plug_in)

    def _settle(self, record: dict[str, Any]) -> None:
        """All trials go on with the stored values of the keys that the user has not set."""
        self.origins, definition, space = record["origins"], record["definition"], self.space
        point = {key: axis.values[0] for key, axis in space.axes.items()}
        for variant, first in space.firsts.items():
            prefix, keys = _prefix(variant), config_keys(first.model.name)
            if prefix + "model.name" not in definition:
                continue
            # A key that is newer than the search has its default.
            stored = {key: info.default for key, info in keys.items() if prefix + key in self.definition}
            recorded = [key for key in (*keys, *retired_keys(first.model.name)) if prefix + key in definition]
            stored |= {key: definition[prefix + key] for key in recorded}
            definition |= _prefixed(stored, prefix)
            origin = self.origins.get(variant)
            began = first_request(origin, stored, first)
            settled = space.settled[variant, first.model.name] = settled_values(stored, began, first)
            if settled:  # one key's default may follow from another's value
                settled |= settled_values(stored, began, space.config(Setting(0, variant, point)))
            self.definition |= _prefixed(settled, prefix)
            for name in space.models - {first.model.name} if "model.name" in space.axes else ():
                other = space.config(Setting(0, variant, point | {"model.name": name}))
                shared = settled_for_other_model(origin, settled, stored, other)
                space.settled[variant, name] = shared | self._begun_model_values(record, variant, other)

    def _begun_model_values(self, record: Mapping[str, Any], variant: str, new: Config) -> dict[str, Any]:
        """The record holds only the first model's keys. Another's are those of a trial that has begun."""
        for index, setting in enumerate(record["settings"]):
            if (setting["variant"], setting["values"].get("model.name")) != (variant, new.model.name):
                continue
            for run in map(RunFolder, sorted(self.path.glob(f"trials/{_group_name(index)}-*"))):
                if run.record_file.exists() and run.config_file.exists():
                    unasked = unasked_values(flat(run.config()), new.request, new)
                    return {key: value for key, value in unasked.items() if key.startswith("model.")}
        return {}

    def _in_space(self, setting: Setting) -> Setting:
        """Its values count as the user's own, so they must be."""
        axes = self.space.axes
        for key, value in setting.values.items():
            if key not in axes or not (
                isinstance(value, int | float) if axes[key].is_range else value in axes[key].values
            ):
                raise UserError(
                    f"{self.record_file} holds a setting with {key}={value}, which is not in search.space. "
                    "Set search.dir to a new folder."
                )
        return setting

    def _stored_settings(self) -> list[Setting]:
        if not self.record_file.exists():
            for name in _WRITTEN:
                if (self.path / name).exists():
                    raise UserError(f"{self.path / name} is not a search's. Set search.dir to a new folder.")
            return []
        record = migrated_search(read_json(self.record_file, SEARCH_VERSION))
        if "definition" not in record:
            raise UserError(f"{self.record_file} is not a search's. Set search.dir to a new folder.")
        begun = any(self.path.glob("trials/*/run.json"))
        if begun:
            self._settle(record)
        before, after = record["definition"], self.definition
        changes = [
            f"{key}: {before.get(key)} -> {after.get(key)}"
            for key in before | after
            if before.get(key) != after.get(key)
        ]
        if not changes:
            return [self._in_space(Setting(**setting)) for setting in record["settings"]]
        if not begun:
            return []  # no trial has begun to train, so a change can spoil nothing
        raise UserError(
            f"{self.path} holds another search:\n  " + "\n  ".join(changes) + "\n"
            "Set search.dir to a new folder, or undo the change to resume."
        )


def _group_name(index: int) -> str:
    return f"{index:03d}"


def _with_default_goal(space: Space) -> Spec:
    """Under a chosen threshold, balanced accuracy replaces an accuracy that the user did not ask for, as it
    does in `train.monitor=auto`. A search that began with plain accuracy keeps it."""
    spec, plain, balanced = space.spec, Goal("task_accuracy", "max"), Goal("balanced_accuracy", "max")
    goals = tuple(balanced if goal == plain else goal for goal in spec.objective.goals)
    begun = begun_record(spec.options.dir)
    if spec.objective_given or (begun is not None and begun.get("objectives") != list(map(asdict, goals))):
        return spec
    paths = {config.data.path for config in space.probes if isinstance(config.train.threshold, str)}
    if any(len(open_shards(path).manifest.classes) == 2 for path in paths):
        return replace(spec, objective=replace(spec.objective, goals=goals))
    return spec


def _definition(space: Space, fingerprints: Sequence[str]) -> dict[str, Any]:
    """All that decides which trials there are and how they end, in the form that JSON gives back."""
    spec, options = space.spec, space.spec.options
    steered = spec.halving or options.sampler == "optuna"
    search: dict[str, Any] = {
        "seeds": list(options.seeds),
        "sampler": options.sampler,
        "asha": options.asha.model_dump() if spec.halving else None,
        "objective": str(spec.objective) if steered else None,
        "space": {
            key: f"{axis.kind} [{', '.join(map(str, axis.values))}]" for key, axis in space.axes.items()
        },
        "variants": list(spec.variants),
    }
    definition = flatten(search, "search.") | {
        "data fingerprint": sorted({digest[:12] for digest in fingerprints})
    }
    for variant, config in space.firsts.items():
        definition |= _prefixed(flat(config), _prefix(variant))
    return definition


def _prefix(variant: str) -> str:
    return f"{variant}: " if variant else ""


def _prefixed(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {
        prefix + key: short_model_name(value) if key == "model.name" else value
        for key, value in values.items()
        if key not in FREE_KEYS
    }
