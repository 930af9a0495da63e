"""Work in a forked process that a signal ends at a chosen call."""

import os
import signal
from unittest.mock import patch


def killed_at(number, owner, name, work, call=1):
    """Sends the signal just before that call of `owner.name`."""
    if (child := os.fork()) == 0:
        original, calls = getattr(owner, name), []

        def interrupted(*arguments, **options):
            calls.append(None)
            if len(calls) == call:
                signal.raise_signal(number)
            return original(*arguments, **options)

        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            with patch.object(owner, name, interrupted):
                work()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -number


def contents(folder):
    """With hidden files, and None for a folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
