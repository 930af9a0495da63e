"""`warm_commands.py COMMAND...`: runs COMMAND with a `python` and a `conceptry` whose imports are done.

Both come first on its PATH, and $CONCEPTRY_PYTHON names that Python. Each is a small client, which passes on
signals to a fork of this process. The fork has the client's arguments, variables, folder, streams and
namespaces, and dies with it. What the fork starts with `sys.executable`, such as Ray's workers, is warm too.
"""

import ctypes
import json
import multiprocessing
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch

import tests.tools.preload  # noqa: F401
from tests.tools import warm_client
from tests.warm import Forked


def write_commands(folder):
    python = shlex.quote(sys.executable)
    client = shlex.join([sys.executable, "-IS", warm_client.__file__, str(folder / "socket")])
    scripts = {
        "conceptry": f'exec {client} -m conceptry "$@"',
        # A fork can take no other option of Python's, and no script on standard input.
        "python": f'case $1 in -[mcP] | -Pm | [!-]*) exec {client} "$@";; *) exec {python} "$@";; esac',
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)


def enter(namespaces):
    differing = [
        descriptor
        for name, descriptor in zip(warm_client.NAMESPACES, namespaces, strict=True)
        if not os.path.samestat(os.fstat(descriptor), Path("/proc/self/ns", name).stat())
    ]
    for descriptor in differing:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
            raise OSError(ctypes.get_errno(), "cannot enter the client's namespace")


def serve(client, python):
    descriptors = socket.recv_fds(client, 1, 3 + len(warm_client.NAMESPACES))[1]
    arguments, environment, folder = json.loads(client.makefile().readline())
    enter(descriptors[3:])
    for stream, descriptor in enumerate(descriptors[:3]):
        os.dup2(descriptor, stream)
    for descriptor in descriptors:
        os.close(descriptor)

    def begin():
        os.setsid()
        sys.stdin = os.fdopen(0)
        torch.set_num_threads(int(environment.get("OMP_NUM_THREADS", os.cpu_count())))
        client.sendall(b"%d\n" % os.getpid())  # as its namespace counts

    sys.executable = python
    fork = Forked([python, *arguments], environment, begin, cwd=folder)
    ended = os.pidfd_open(fork.pid)
    if ended in wait([ended, client]):
        client.sendall(b"%d\n" % fork.wait())
    fork.kill()


def main(command):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        write_commands(Path(folder))
        listener.bind(f"{folder}/socket")
        listener.listen()
        os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
        os.environ.setdefault("CONCEPTRY_PYTHON", f"{folder}/python")
        process = subprocess.Popen(command)
        ended = os.pidfd_open(process.pid)
        while ended not in wait([ended, listener]):
            with listener.accept()[0] as client:
                multiprocessing.get_context("fork").Process(
                    target=serve, args=(client, f"{folder}/python")
                ).start()
        return process.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
