"""What the user asked for, as opposed to what presets and defaults filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conceptry.trainer.network.plugins import PlugIn


@dataclass(frozen=True)
class Request:
    """How a config came about. Configs with the same values are equal, whatever their requests."""

    preset: str | None = field(default=None, compare=False)
    # Set on the command line or in the user's own YAML, so each must act.
    typed: frozenset[str] = field(default=frozenset(), compare=False)
    # Those, and the keys of a stored config that the user named: a resumed run must agree with each.
    given: frozenset[str] = field(default=frozenset(), compare=False)
    plug_in: PlugIn | None = field(default=None, compare=False, repr=False)  # the code of `model.name`
    # The keys asked for that only a run which has begun may have, with their values.
    retired: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def record(self) -> dict[str, Any]:
        return {"preset": self.preset, "given": sorted(self.given)}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Request":
        return cls(record["preset"], given=frozenset(record["given"]))
