"""Runs a command in the test's own process, which spares it torch's import."""

import logging
import signal
import sys
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from conceptry.trainer.cli.main import main
from conceptry.utils.process import STOP_SIGNALS, patched


def run_in_process(words, status=0):
    with ExitStack() as stack:
        stack.enter_context(patch.object(sys, "argv", ["conceptry", *map(str, words)]))
        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.getsignal(number))
        logger = logging.getLogger("conceptry")
        stack.enter_context(patched(logger, handlers=[], propagate=True))
        stack.callback(logger.setLevel, logger.level)
        with pytest.raises(SystemExit) as stop:
            main()
    assert stop.value.code == status
