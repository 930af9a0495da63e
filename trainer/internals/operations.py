"""Shows a listener each of torch's basic operations as it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils._python_dispatch import TorchDispatchMode


class Operation(NamedTuple):
    """One call of an ATen operator."""

    name: str  # such as `add_` or `_softmax`
    arguments: dict[str, Any]  # by name and in order, with the defaults
    run_on: Callable[[Any], Any]  # with this in place of the first argument


class Listening(TorchDispatchMode):
    """While it is active, `listener` is called in place of each operation that takes an argument, and
    returns its result."""

    def __init__(self, listener: Callable[[Operation], Any]) -> None:
        super().__init__()
        self.listener = listener

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports torch's compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not args:
            return op(**kwargs)
        defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        name = op.overloadpacket.__name__
        return self.listener(Operation(name, arguments, lambda first: op(first, *args[1:], **kwargs)))
