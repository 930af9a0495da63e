"""What every command shows: messages, progress, figures, and one line for an expected failure."""

import errno
import json
import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from conceptry.utils.errors import (
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    EXIT_MISTAKE,
    Diverged,
    Interrupted,
    SharedMistake,
    UserError,
    WorkerError,
)
from conceptry.utils.launch import Launch
from conceptry.utils.urls import scrubbed

_LOG_SECONDS = 15
# A launcher ends the job when its first rank exits. Waiting this long lets the rank that knows most speak.
SECONDS_FOR_RANK_0, SECONDS_FOR_A_SLOW_START = 5, 40
_OUT_OF_MEMORY = "Lower the batch size, or raise train.accumulation."
# gloo raises a bare RuntimeError for a lost peer, also out of `backward`, so its words are the only sign.
_LOST_RANK = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


@contextmanager
def progress_bar(label: str, total: int, *, done: int = 0, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar. A log file gets a line now and then instead."""
    console = Console(stderr=True)
    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # No refresh thread: workers are forked while the bar is open.
    bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False, disable=not shown)
    task = bar.add_task(label, total=total, completed=done)
    drawn = time.monotonic()

    def advance(count: int) -> None:
        nonlocal drawn
        bar.advance(task, count)
        if shown and time.monotonic() - drawn > (0.1 if console.is_terminal else _LOG_SECONDS):
            drawn = time.monotonic()
            if console.is_terminal:
                bar.refresh()
            else:
                console.print(bar.get_renderable())

    if shown:
        with bar:
            yield advance
    else:
        yield advance


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def show_messages() -> None:
    """Rank 0 tells what it does; the others only warn."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("conceptry")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO if Launch.from_environment().rank == 0 else logging.WARNING)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def figure(value: float | None, style: str = ".3f") -> str:
    return "-" if value is None else format(value, style)


def figure_table(first: str, *headings: str, show_edge: bool = True) -> Table:
    """Names, then figures. A narrow terminal folds a name and cuts nothing, since users type names back."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=show_edge)
    table.add_column(Text(first), overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


@contextmanager
def alike_on_all_ranks() -> Iterator[None]:
    """Around the reading of a command's arguments, before its ranks have met."""
    try:
        yield
    except UserError as error:
        raise SharedMistake(str(error)) from error


@contextmanager
def reported_once() -> Iterator[None]:
    """Turns the expected failures into one message and an exit status, however many ranks meet them."""
    launch = Launch.from_environment()
    threading.excepthook = _unless_disk_is_full
    try:
        yield
    except Interrupted as stop:
        if launch.rank == 0:
            print(f"conceptry: {stop}", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
    except (UserError, Diverged, WorkerError) as error:
        if launch.rank:
            time.sleep(SECONDS_FOR_A_SLOW_START if isinstance(error, SharedMistake) else SECONDS_FOR_RANK_0)
        where = f"rank {launch.rank} on {socket.gethostname()}: " if launch.rank else ""
        print(scrubbed(f"conceptry: {where}{error}"), file=sys.stderr)
        sys.exit(EXIT_MISTAKE if isinstance(error, UserError) else EXIT_FAILED)
    except RuntimeError as error:
        torch = sys.modules.get("torch")  # this module must not import it
        if torch and isinstance(error, torch.OutOfMemoryError):
            print(f"conceptry: {str(error).partition('. GPU')[0]}. {_OUT_OF_MEMORY}", file=sys.stderr)
            sys.exit(EXIT_MISTAKE)
        if launch.world == 1 or not any(phrase in str(error) for phrase in _LOST_RANK):
            raise
        time.sleep(2 * SECONDS_FOR_RANK_0)
        print(f"conceptry: rank {launch.rank} lost contact with another rank: {error}", file=sys.stderr)
        sys.exit(EXIT_FAILED)


def _unless_disk_is_full(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's thread hands that error on to the loop, which reports it."""
    if getattr(failure.exc_value, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
        threading.__excepthook__(failure)
