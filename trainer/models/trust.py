"""Whether a stored run may make this process import code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_trusting = ContextVar("trusting_code", default=False)


@contextmanager
def trusting_code(enabled: bool) -> Iterator[None]:
    """`--trust-code`: inside it, a stored run's model is imported though this user did not train with it."""
    token = _trusting.set(enabled)
    try:
        yield
    finally:
        _trusting.reset(token)


def code_is_trusted() -> bool:
    return _trusting.get()
