"""Settings of this process: its stop signals, its allocator, its environment and patches to libraries."""

import atexit
import ctypes
import gc
import os
import platform
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from conceptry.utils.errors import Interrupted

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_CLEAN_UPS: list[tuple[int, Callable[[], None]]] = []  # each with its process, since a fork inherits them


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Yields an event that a stop signal sets. A second Ctrl-C stops at once.

    Only the main thread may install handlers, so on any other the event is never set.
    """
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def raise_on_signals(message: str) -> None:
    """For work that is safe to leave at any point."""

    def handle(_number: int, _frame: object) -> None:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # `--nproc` repeats it
        raise Interrupted(message)

    for number in STOP_SIGNALS:
        signal.signal(number, handle)


@contextmanager
def before_termination(clean_up: Callable[[], None]) -> Iterator[None]:
    """Calls `clean_up` if a stop signal is about to kill the process, which skips every `finally`.

    A signal that has a handler is left to it.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    fatal = [
        number for number in STOP_SIGNALS if on_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    _CLEAN_UPS.append(entry := (os.getpid(), clean_up))
    for number in fatal:
        signal.signal(number, _clean_up_and_die)
    try:
        yield
    finally:
        _CLEAN_UPS.remove(entry)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _clean_up_and_die(number: int, _frame: object) -> None:
    try:
        for process, clean_up in reversed(_CLEAN_UPS):
            if process == os.getpid():
                clean_up()
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process outlives that


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds stop signals back until the end, for a few quick steps that belong together."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    held: list[int] = []
    previous = {
        number: signal.signal(number, lambda received, _frame: held.append(received))
        for number in STOP_SIGNALS
        if on_main_thread and signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for received in held:
            signal.raise_signal(received)


def keep_freed_memory() -> None:
    """glibc gives each large tensor back to the system and faults it in again in the next step, which
    takes up to a quarter of a ResNet's time on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def collect_garbage_less_often() -> None:
    """The collector's passes over torch's objects take a fifth of a command's start and end."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Sets variables, and removes those given as None. Afterwards the whole environment is as it was."""
    before = dict(os.environ)

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    apply(changes)
    try:
        yield
    finally:
        apply(dict.fromkeys(os.environ) | before)


@contextmanager
def patched(owner: object, **replacements: object) -> Iterator[None]:
    """Replaces attributes for a while. One that the library no longer has is an error."""
    originals = {name: getattr(owner, name) for name in replacements}
    try:
        for name, value in replacements.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)
