"""Proposes settings. A proposal follows from those before it, so resuming needs no sampler's state."""

import json
import logging
import math
import random
from collections.abc import Sequence
from typing import Any

from conceptry.tune.channel import Status
from conceptry.tune.objective import Objective
from conceptry.tune.space import Setting, Space
from conceptry.tune.spec import Axis
from conceptry.tune.trials import Group
from conceptry.utils.errors import UserError

log = logging.getLogger(__name__)
# A space of choices counts as exhausted after this many duplicates in a row for each setting found.
_PATIENCE = 20
_VARIANT = "variant"


class Proposer:
    """Walks the grid, again and again if some axes are drawn, and never gives the same training twice."""

    def __init__(self, space: Space) -> None:
        self.space, self.cells = space, list(space.cells())
        self.drawn = {key: axis for key, axis in space.axes.items() if axis.kind != "grid"}
        self.adaptive = space.spec.options.sampler == "optuna"
        options = space.spec.options
        per_variant = options.trials_per_variant
        self.limit: int | None = None  # of the settings of each variant
        if per_variant and options.trials == per_variant * len(space.spec.variants):
            self.limit = max(1, per_variant // len(options.seeds))
        self._seen: list[str] = []

    def propose(self, earlier: Sequence[Group]) -> Setting | None:
        """None if the space holds nothing new."""
        self._seen += [self._identity(group.setting) for group in earlier[len(self._seen) :]]
        start = earlier[-1].setting.draw + 1 if earlier else 0
        tries = len(self.cells) * (_PATIENCE if self.limit else 1) + _PATIENCE * (len(earlier) + 1)
        for draw in range(start, start + tries if self.drawn else len(self.cells)):
            variant, cell = self.cells[draw % len(self.cells)]
            if self.limit and sum(group.setting.variant == variant for group in earlier) >= self.limit:
                continue
            # Optuna keeps returning to its favourite choices, so after a lap of duplicates chance takes over.
            values = self._draw(draw, variant, cell, earlier if draw - start < len(self.cells) else ())
            setting = Setting(draw, variant, cell | values)
            try:
                if self._identity(setting) not in self._seen:
                    return setting
            except UserError as error:
                if not (self.adaptive and earlier):  # nothing is running yet
                    raise
                log.warning("Passing over %s: %s", setting.values, error)
        return None

    def _draw(
        self, draw: int, variant: str, cell: dict[str, Any], earlier: Sequence[Group]
    ) -> dict[str, Any]:
        if self.adaptive and earlier:
            return suggest(self.space, earlier, Setting(draw, variant, cell))
        return {key: axis.draw(random.Random(f"{draw} {key}")) for key, axis in self.drawn.items()}

    def _identity(self, setting: Setting) -> str:
        return json.dumps(self.space.acting_config(setting))


def suggest(space: Space, earlier: Sequence[Group], start: Setting) -> dict[str, Any]:
    """Values for the drawn axes, given `start`'s variant and grid values. Optuna's TPE is asked afresh each
    time, and told the seed means of all settings so far."""
    import optuna

    objective = space.spec.objective
    axes = space.axes | {_VARIANT: Axis("grid", tuple(space.spec.variants))}
    distributions = {key: _distribution(axis) for key, axis in axes.items()}

    def encoded(setting: Setting) -> dict[str, Any]:
        values = setting.values | {_VARIANT: setting.variant}
        return {
            key: value if axes[key].is_range else axes[key].values.index(value)
            for key, value in values.items()
        }

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        directions=["maximize"] * len(objective.goals),
        sampler=optuna.samplers.TPESampler(seed=start.draw, constant_liar=True),
    )
    study.add_trials(
        optuna.create_trial(
            params=encoded(group.setting), distributions=distributions, **_result(objective, group)
        )
        for group in earlier
    )
    study.enqueue_trial(encoded(start))
    params = study.ask(distributions).params
    return {
        key: params[key] if axis.is_range else axis.values[params[key]]
        for key, axis in axes.items()
        if axis.kind != "grid"
    }


def _distribution(axis: Axis) -> Any:
    """A listed value goes by its position, since it may be a list itself."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if not axis.is_range:
        return CategoricalDistribution(range(len(axis.values)))
    return (IntDistribution if axis.whole else FloatDistribution)(*axis.values, log=axis.kind == "loguniform")


def _result(objective: Objective, group: Group) -> dict[str, Any]:
    """TPE ranks a pruned trial below the completed ones, and so learns to avoid what diverges."""
    from optuna.trial import TrialState

    statuses, first = {trial.status for trial in group.trials}, group.seeds[0]
    if statuses <= {Status.PENDING, Status.RUNNING, Status.COMPLETED} and not group.completed:
        return {"state": TrialState.RUNNING}
    verdict = objective.judge(first.val if first.status is Status.STOPPED else group.mean("val"))
    if statuses & {Status.DIVERGED, Status.FAILED}:
        verdict = None
    gains, excess = verdict or ((), math.inf)
    constraints = {"excess": excess} if objective.constraints else None
    if verdict and group.completed:
        return {"values": gains, "constraints": constraints}
    return {"state": TrialState.PRUNED, "intermediate_values": dict(first.curve), "constraints": constraints}
