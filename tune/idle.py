"""Refuses a search with an axis, a variant's key or a fixed key that would do nothing."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain

from conceptry.trainer.config.changes import flat
from conceptry.trainer.config.schema import Config
from conceptry.trainer.parts.idle import Conditions, Idle
from conceptry.trainer.parts.task import Task
from conceptry.trainer.runs.data import make_network_config, open_shards
from conceptry.trainer.training.idle import idle_in_network, refusal, shown, states_what_is_so
from conceptry.tune.space import Setting, Space
from conceptry.tune.spec import begun_record
from conceptry.utils.errors import UserError

# Beside each listed value on its own, so many random points are tried before a key is called idle.
_DRAWS = 100


def refuse_idle_settings(space: Space) -> None:
    """An axis must act in each variant that does not set its key, and a variant's key in that variant.
    Any other key must act in some trial. A search that has begun goes on as it is."""
    spec = space.spec
    if begun_record(spec.options.dir) is not None:
        return
    trials, refusals = _Trials(space), []
    for variant, variant_keys in spec.variants.items():
        # A variant that sets a searched or a fixed key only takes itself out of that.
        for key in sorted(variant_keys.keys() - spec.axes.keys() - spec.fixed.keys()):
            if found := trials.idle_throughout(key, [variant]):
                refusals.append(refusal(f"search.variants.{variant}.{key}={found[0]}", found[1]))
        for key in sorted(spec.axes.keys() - variant_keys.keys()):
            if found := trials.idle_throughout(key, [variant]):
                setting, removal = f"search.space.{key}", f"Set search.space.{key}=null"
                if len(spec.variants) > 1:
                    setting += f", in the variant {variant},"
                    removal = f"Give search.variants.{variant}.{key} one value"
                refusals.append(refusal(setting, found[1], removal))
    of_bases = trials.typed - {*spec.axes, *chain(*spec.variants.values())}
    for key in sorted(of_bases | (spec.fixed.keys() - spec.axes.keys())):
        takers = [variant for variant, variant_keys in spec.variants.items() if key not in variant_keys]
        if found := trials.idle_throughout(key, takers):
            refusals.append(refusal(f"{key}={found[0]}", found[1]))
    if refusals:
        raise UserError("\n".join(refusals))


class _Trials:
    """The configs that a search may train, and the keys that are idle in them."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.typed = {key for config in space.firsts.values() for key in config.typed_keys}
        self._by_network: dict[tuple[object, ...], tuple[bool, Task, dict[str, Idle]]] = {}

    def idle_throughout(self, key: str, variants: Sequence[str]) -> tuple[str, Idle] | None:
        """A value that is refused and why, unless the key acts in a trial of one of these variants."""
        found = None
        for config in self._configs([name for name in variants if self._may_have(name, key)]):
            if key not in (values := flat(config)):
                continue
            if (idle := self._idle_keys(config).get(key)) is None:
                return None
            if found is None and not states_what_is_so(config, key, idle):
                found = shown(values[key]), idle
        return found

    def _may_have(self, variant: str, key: str) -> bool:
        """Where models are compared, a key may be another's."""
        return key in flat(self.space.firsts[variant]) or "model.name" in self.space.axes

    def _configs(self, variants: Sequence[str]) -> Iterator[Config]:
        space, generator = self.space, random.Random(0)
        yield from (space.firsts[variant] for variant in variants)
        for variant in variants:
            yield from space.probes_of[variant]
            for _ in range(_DRAWS if len(space.axes) > 1 else 0):
                point = {key: generator.choice(axis.values) for key, axis in space.axes.items()}
                yield space.config(Setting(0, variant, point))

    def _idle_keys(self, config: Config) -> dict[str, Idle]:
        data, train = config.data, config.train
        network = (data.path, config.backbone.name, config.model.name, train.init_from)
        if network not in self._by_network:
            shards = open_shards(data.path)
            network_config = make_network_config(config, shards)
            idle = idle_in_network(config, network_config, self.typed)
            self._by_network[network] = bool(shards.split("train").known.all()), network_config.task, idle
        all_known, task, idle = self._by_network[network]
        on_gpu = train.device != "cpu" and self.space.spec.options.resources.gpus != 0
        return config.idle_keys(Conditions(on_gpu, all_known and data.concept_share == 1, task)) | idle
