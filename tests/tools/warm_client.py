"""`warm_client.py SOCKET ARGUMENTS...`: stands in for a Python, which warm_commands.py forks in its place."""

import json
import os
import signal
import socket
import sys

FORWARDED = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
NAMESPACES = ("net", "uts", "pid", "mnt")

if __name__ == "__main__":
    address, *arguments = sys.argv[1:]
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)  # until there is a process to take them
    server = socket.socket(socket.AF_UNIX)
    server.connect(address)
    namespaces = [os.open(f"/proc/self/ns/{name}", os.O_RDONLY) for name in NAMESPACES]
    socket.send_fds(server, [b"."], [0, 1, 2, *namespaces])
    server.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
    replies = server.makefile()
    fork = int(replies.readline())
    for number in FORWARDED:
        signal.signal(number, lambda received, _: os.kill(fork, received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
    status = int(replies.readline())
    os._exit(status if status >= 0 else 128 - status)
