"""Records what a model's `predict` does with a correction, as steps that `assets/replay.js` repeats.

`predict` runs once for each sample. Whatever does not depend on the correction is kept as a constant, and
every operation that does becomes a step, so no model's formulas are written a second time.
"""

import base64
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from conceptry.trainer.internals.operations import Listening, Operation
from conceptry.trainer.network.network import Network
from conceptry.trainer.parts.contract import Encoding, Intervention

MOST_BYTES = 16 << 20  # of constants, which every browser must load
CHECKED_SHARES = (0.3, 1.0)  # of the concepts that are set, in the corrections by which a page checks itself

# fmt: off
ELEMENTWISE = {
    "abs", "add", "addcdiv", "bitwise_and", "bitwise_not", "bitwise_or", "clamp", "clamp_max", "clamp_min",
    "div", "eq", "exp", "floor", "ge", "gt", "le", "leaky_relu", "lerp", "log", "log1p", "logical_and",
    "logical_not", "logical_or", "lt", "masked_fill", "maximum", "minimum", "mul", "ne", "neg", "pow",
    "reciprocal", "relu", "round", "rsqrt", "rsub", "sigmoid", "silu", "softplus", "sqrt", "sub", "tanh",
    "where",
}
# Operations along dimensions, with the step that gives each of their results.
ALONG = {
    **{name: [name] for name in ("all", "amax", "amin", "any", "argmax", "argmin", "cumsum", "mean", "sum")},
    "_log_softmax": ["log_softmax"], "_softmax": ["softmax"], "logsumexp": ["logsumexp"],
    "max": ["amax", "argmax"], "min": ["amin", "argmin"], "topk": ["largest", "places_of_largest"],
}
_MOVING = {
    "cat", "expand", "flip", "permute", "repeat", "select", "slice", "split", "split_with_sizes", "stack",
    "t", "transpose", "unbind",
}
_IN_THE_SAME_ORDER = {"_to_copy", "_unsafe_view", "alias", "clone", "detach", "squeeze", "unsqueeze", "view"}
_READING_NO_VALUE = {
    "empty_like", "full_like", "new_empty", "new_full", "new_ones", "new_zeros", "ones_like", "zeros_like",
}
# fmt: on


class NotReplayable(Exception):
    """Its text completes "This model …"."""


class Step(NamedTuple):
    """Makes a tensor from the results of earlier steps, which `operands` gives by their places."""

    name: str
    operands: tuple[int, ...]
    shape: tuple[int, ...]
    kind: str = "float64"  # or float32, integer or bool
    size: int = 0  # of what the step takes at a time: a row, a block, or a product's inner dimension


class Recording:
    """The steps from some inputs to the results of `function`, which are the last steps."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> None:
        self.steps: list[Step] = []
        self.constants: list[bytes] = []  # one for each step named `constant`, in order
        self._places: dict[int, int] = {}  # by a tensor's id, if it depends on the inputs
        self._alive: list[Tensor] = []  # so that no id is used again
        for tensor in inputs:
            self._bind(tensor, self._add("input", [], tensor))
        with Listening(self._hear):
            results = function(*inputs)
        for result, place in [(result, self._place(result)) for result in results]:
            self._add("copy", [place], result)

    def _hear(self, operation: Operation) -> Any:
        name, arguments = operation.name.removesuffix("_"), operation.arguments
        first = next(iter(arguments.values()))
        if name in _READING_NO_VALUE or not any(id(tensor) in self._places for tensor in _tensors(arguments)):
            return operation.run_on(first)
        if name != operation.name:  # in place
            if first.untyped_storage().nbytes() > first.nbytes:
                raise NotReplayable("writes into a part of a tensor")
            self._bind(first, self._place(first))
        returned = operation.run_on(first)
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        for result, place in zip(results, self._translated(name, operation, results), strict=True):
            self._bind(result, place)
        return returned

    def _translated(self, name: str, operation: Operation, results: list[Tensor]) -> list[int]:
        arguments, result = operation.arguments, results[0]
        first, *others = arguments.values()
        if name in ELEMENTWISE and not {"rounding_mode", "decimals", "out"} & arguments.keys():
            return [self._add(name, list(map(self._place, arguments.values())), result)]
        if name in _IN_THE_SAME_ORDER:
            return [self._add("copy", [self._place(first)], result)]
        if name in _MOVING:
            return self._moved(first, operation.run_on, results)
        if name == "constant_pad_nd":
            pad, filling = others[0], first.new_full((1,), others[1])
            return self._moved([filling, first], lambda parts: functional.pad(parts[1], pad), results)
        if name in ALONG and arguments.get("largest", True) and "other" not in arguments:
            return [
                self._along(step, first, arguments.get("dim"), result)
                for step, result in zip(ALONG[name], results, strict=False)
            ]
        if name in ("mm", "bmm", "mv", "dot"):
            return [self._product(first, others[0], result)]
        if name == "addmm" and arguments["beta"] == 1:
            product = self._product(others[0], others[1], result)
            return [self._add("add", [self._place(first), product, self._place(arguments["alpha"])], result)]
        if name == "gather":
            return [self._looked_up(first, others[0], others[1], result)]
        if name == "index_select":
            return [self._indexed(first, others[0] % first.ndim, others[1], result)]
        if name == "index" and len(indices := list(_tensors(others))) == 1 and indices[0].dtype != torch.bool:
            dim = next(dim for dim, index in enumerate(others[0]) if index is not None)
            return [self._indexed(first, dim, indices[0], result)]
        raise NotReplayable(f"uses the operation {operation.name}, which the page lacks")

    def _moved(
        self, sources: Tensor | list[Tensor], move: Callable[[Any], Any], results: list[Tensor]
    ) -> list[int]:
        """The same operation on the elements' positions shows where each one goes."""
        parts = [sources] if isinstance(sources, Tensor) else sources
        sizes = [part.numel() for part in parts]
        positions = [
            numbers.view(part.shape)
            for numbers, part in zip(torch.arange(sum(sizes)).split(sizes), parts, strict=True)
        ]
        moved = _tensors([move(positions[0] if isinstance(sources, Tensor) else positions)])
        places = list(map(self._place, parts))
        return [
            self._add("pick", [self._place(taken), *places], result)
            for taken, result in zip(moved, results, strict=True)
        ]

    def _along(self, name: str, source: Tensor, dims: int | Sequence[int] | None, result: Tensor) -> int:
        """The page works on rows, so these dimensions go last, and come back if the result keeps them."""
        dims = [dims] if isinstance(dims, int) else list(dims or range(source.ndim))
        last, size = list(range(-len(dims), 0)), math.prod(source.shape[dim] for dim in dims)
        if [dim % source.ndim - source.ndim for dim in dims] == last:
            return self._add(name, [self._place(source)], result, size)
        rows = self._moved(source, lambda part: part.movedim(dims, last), [source.movedim(dims, last)])
        if result.numel() * size == source.numel():
            return self._add(name, rows, result, size)
        turned = result.movedim(dims, last).contiguous()
        self._bind(turned, self._add(name, rows, turned, size))
        return self._moved(turned, lambda part: part.movedim(last, dims), [result])[0]

    def _product(self, left: Tensor, right: Tensor, result: Tensor) -> int:
        return self._add("product", [self._place(left), self._place(right)], result, left.shape[-1])

    def _indexed(self, source: Tensor, dim: int, index: Tensor, result: Tensor) -> int:
        before, after = source.shape[:dim], source.shape[dim + 1 :]
        starts = _positions(source).select(dim, 0).reshape(*before, *[1] * index.ndim, *after)
        spread = index.reshape(*index.shape, *[1] * len(after))
        self._bind(spread, self._add("copy", [self._place(index)], spread))
        operands = [self._place(starts), self._place(spread), self._place(source)]
        return self._add("look_up", operands, result, math.prod(after))

    def _looked_up(self, source: Tensor, dim: int, index: Tensor, result: Tensor) -> int:
        starts = _positions(source).gather(dim, torch.zeros_like(index, device="cpu"))
        operands = [self._place(starts), self._place(index), self._place(source)]
        return self._add("look_up", operands, result, math.prod(source.shape[dim % source.ndim + 1 :]))

    def _place(self, value: Tensor | float | None) -> int:
        if isinstance(value, Tensor) and id(value) in self._places:
            return self._places[id(value)]
        numbers = value.numpy(force=True) if isinstance(value, Tensor) else np.array(value, np.float64)
        self.constants.append(_exact_bytes(numbers))
        self.steps.append(Step("constant", (), numbers.shape))
        return len(self.steps) - 1

    def _add(self, name: str, operands: list[int], result: Tensor, size: int = 0) -> int:
        kinds = {torch.float64: "float64", torch.bool: "bool"}
        kind = kinds.get(result.dtype, "float32" if result.is_floating_point() else "integer")
        self.steps.append(Step(name, tuple(operands), tuple(result.shape), kind, size))
        return len(self.steps) - 1

    def _bind(self, tensor: Tensor, place: int) -> None:
        self._places[id(tensor)] = place
        self._alive.append(tensor)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _positions(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel()).view(tensor.shape)


def _exact_bytes(numbers: np.ndarray) -> bytes:
    """Of float32 where that loses nothing, and else of float64."""
    with np.errstate(over="ignore"):
        short = numbers.astype("<f4")
    return (short if np.array_equal(short, numbers, equal_nan=True) else numbers.astype("<f8")).tobytes()


def packed(values: Tensor | bytes) -> str:
    """As `unpack` in `replay.js` reads it."""
    data = values if isinstance(values, bytes) else values.numpy(force=True).astype("<f4").tobytes()
    return base64.b64encode(data).decode()


def replay_of(network: Network, encoding: Encoding) -> dict[str, Any]:
    """The programs and constants that the samples share, and what each sample takes of them. A sample also
    has a few corrections with the model's answers: a page trusts its replay only if it finds the same."""
    programs: dict[tuple[Step, ...], int] = {}
    constants: dict[bytes, int] = {}
    checks = [_random_correction(network, encoding, share) for share in CHECKED_SHARES]
    answers = [network.predict(encoding, check).label_logits.softmax(1) for check in checks]
    samples = []
    for row in range(len(encoding.concept_logits)):
        recording = _recorded(network, encoding, checks[0], slice(row, row + 1))
        samples.append(
            {
                "program": programs.setdefault(tuple(recording.steps), len(programs)),
                "constants": [constants.setdefault(data, len(constants)) for data in recording.constants],
                "checks": [
                    [packed(part[row]) for part in (*check, answer)]
                    for check, answer in zip(checks, answers, strict=True)
                ],
            }
        )
        if sum(map(len, constants)) > MOST_BYTES:
            raise NotReplayable(f"would add more than {MOST_BYTES >> 20} MB to the page")
    uncorrected = network.predict(encoding).label_logits.softmax(1)
    return {
        "programs": list(programs),
        "constants": list(map(packed, constants)),
        "samples": samples,
        "ignores_concepts": all(answer.equal(uncorrected) for answer in answers),
    }


def _recorded(network: Network, encoding: Encoding, correction: Intervention, rows: slice) -> Recording:
    sample = Encoding(*(part[rows] for part in encoding))

    def predict(mask: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        logits, concepts = network.predict(sample, Intervention(mask, values))
        thresholds = network.thresholds(mask)
        thresholds = torch.empty(0) if thresholds is None else thresholds
        return logits.softmax(1), concepts, network.decide(logits, mask), thresholds

    return Recording(predict, *(part[rows].clone() for part in correction))


def _random_correction(network: Network, encoding: Encoding, share: float) -> Intervention:
    space, generator = network.model.concepts, torch.Generator().manual_seed(round(100 * share))
    chosen, draws = torch.rand(2, *encoding.concept_logits.shape, generator=generator).to(network.device)
    values = space.to_data(space.rounded(draws.where(space.binary, 3 * draws - 1.5)))
    return Intervention(space.shared(chosen) < share, values.where(space.continuous, values.round()))
