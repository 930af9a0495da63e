"""How a section of the config says which keys would do nothing, given its values."""

from typing import NamedTuple

from pydantic import BaseModel

from conceptry.trainer.parts.task import Task


class Idle(NamedTuple):
    """Why a key would do nothing. Both texts are clauses, in lower case and with no full stop."""

    reason: str
    remedy: str = ""  # beside leaving the key out
    # The values that only state what is so anyway. None stands for the key's default, and all that mean off.
    accepted: tuple[object, ...] | None = None


class Conditions(NamedTuple):
    """What a run's machine and data decide. The defaults leave the fewest keys idle."""

    on_gpu: bool = True
    all_known: bool = False  # no concept is missing in training
    task: Task | None = None


NO_HEAD_RATE = Idle("this model trains no label head of its own", "set train.lr")
NO_HEAD_LAYER = Idle("a head of one layer has no hidden units", "set model.head_layers above 1")
NO_FITTED_HEAD = Idle("no head is fitted", "set model.fitted_head=true")
SPARSE_PENALTY = Idle("a sparse head has a penalty of its own")


def all_idle(prefix: str, section: type[BaseModel], idle: Idle) -> dict[str, Idle]:
    return {f"{prefix}.{name}": idle for name in section.model_fields}
