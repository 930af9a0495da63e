"""Fair timing for every benchmark: variants take turns within one run, so that drift hits them all alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from conceptry.trainer.distributed.devices import device_name


@dataclass(frozen=True)
class Row:
    """The timing of one variant in one case. `p20` and `p80` are percentiles of its seconds."""

    case: str
    variant: str
    seconds: float  # the median
    p20: float
    p80: float
    repeats: int
    ratio: float  # to the baseline: the median over rounds of the ratio within a round
    details: dict[str, Any] = field(default_factory=dict)  # further columns, such as images a second

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        details = fields.pop("details")
        return fields | details


def measure(
    case: str,
    variants: Mapping[str, Callable[[], object]],
    *,
    repeats: int,
    warmup: int = 1,
    device: torch.device | None = None,
) -> list[Row]:
    """Time one call of each variant in each of `repeats` rounds. The first variant is the baseline."""
    names = list(variants)
    for name in names * warmup:
        variants[name]()
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_index in range(repeats):
        # Alternating the direction keeps a variant from always inheriting the same neighbour's caches.
        for name in reversed(names) if round_index % 2 else names:
            samples[name].append(_time_call(variants[name], device))
    return summarize(case, samples)


def summarize(case: str, samples: Mapping[str, list[float]]) -> list[Row]:
    """Rows from each variant's seconds, one figure a round. The first variant is the baseline."""
    seconds = torch.tensor(list(samples.values()), dtype=torch.float64)
    rows = []
    for name, rounds in zip(samples, seconds, strict=True):
        p20, median, p80 = rounds.quantile(rounds.new_tensor([0.2, 0.5, 0.8])).tolist()
        rows.append(
            Row(case, name, median, p20, p80, len(rounds), (rounds / seconds[0]).quantile(0.5).item())
        )
    return rows


def hardware(device: torch.device) -> dict[str, Any]:
    """What a figure was measured on."""
    return {
        "cpu": device_name(torch.device("cpu")),
        "isa": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": str(torch.__version__),
    }


def _time_call(call: Callable[[], object], device: torch.device | None) -> float:
    _wait_for(device)
    start = time.perf_counter()
    call()
    _wait_for(device)
    return time.perf_counter() - start


def _wait_for(device: torch.device | None) -> None:
    if device is not None and device.type == "cuda":
        torch.cuda.synchronize(device)
