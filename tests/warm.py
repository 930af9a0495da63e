"""Real processes that spare Python's imports, which take ten times as long as a short run.

Each is a fork of a server that has imported tests/tools/preload.py, and so are the ranks that it starts.
A test about imports, or one that needs a GPU, starts a new Python instead.
"""

import atexit
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace


@cache
def warm_context():
    """A context of `multiprocessing` whose server is running."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.tools.preload"])
    with chdir(Path(__file__).parents[1]):
        multiprocessing.forkserver.ensure_running()
    return context


class Forked:
    """As `subprocess.Popen`, for a Python that is given a script, `-m MODULE` or `-c CODE`."""

    def __init__(self, command, env=None, preexec_fn=None, *, cwd=".", outputs=(), context=None):
        assert command[0] == sys.executable
        words, self.outputs = list(map(str, command)), outputs
        self._process = (context or multiprocessing.get_context("fork")).Process(
            target=_run_python, args=(words, dict(env or os.environ), preexec_fn, cwd, outputs)
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)
    stdout = property(lambda self: self.outputs[0].read_text())
    stderr = property(lambda self: self.outputs[1].read_text())

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, f"the process still runs after {timeout} s"
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def started_python(*arguments, env=None, cwd="."):
    """Gives the running process, whose `stdout` and `stderr` are what it has printed so far."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        for path in outputs:
            path.touch()
        process = Forked([sys.executable, *arguments], env, cwd=cwd, outputs=outputs, context=warm_context())
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def python(*arguments, status=0, **options):
    """Runs to the end, checks the exit status, and gives what was printed."""
    with started_python(*arguments, **options) as process:
        assert process.wait() == status, f"{process.returncode}\n{process.stdout}{process.stderr}"
        return subprocess.CompletedProcess(arguments, status, process.stdout, process.stderr)


def python_on_ranks(count, *arguments):
    """Starts the ranks as `--nproc` does."""
    command = [sys.executable, *map(str, arguments)]
    launcher = "from conceptry.utils.launch import run_local_ranks as run"
    return python("-c", f"{launcher}\nraise SystemExit(run({command}, {count}))")


def with_warm_commands(*command, **options):
    """Runs any program, such as a shell in a namespace, whose `python` and `conceptry` are such forks."""
    return python("-m", "tests.tools.warm_commands", *command, **options)


def _run_python(command, environment, preexec_fn, cwd, outputs):
    import numpy as np
    import torch

    from conceptry.utils import launch

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    if preexec_fn:
        preexec_fn()
    # What a new Python would not share with its parent.
    atexit._clear()
    torch.seed()
    np.random.seed()
    multiprocessing.set_start_method(None, force=True)
    launch.subprocess = SimpleNamespace(Popen=Forked)

    sys.orig_argv = command
    words = ["-m" if word == "-Pm" else word for word in command[1:] if word != "-P"]
    sys.argv = words[words[0] == "-m" :]
    try:
        if words[0] == "-m":
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        elif words[0] == "-c":
            exec(sys.argv.pop(1), {"__name__": "__main__"})
        else:
            runpy.run_path(words[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
