"""One holder at a time, where a file system has no locks or each node has its own.

A process announces itself with a file, and holds the lease if it then sees no other. It rewrites that file
every second. A file that stands still was left by a dead process; no two clocks are ever compared.
"""

import glob
import hashlib
import os
import random
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from conceptry.utils.errors import EXIT_FAILED
from conceptry.utils.process import before_termination

BEAT_SECONDS, EXPIRY_SECONDS = 1.0, 30.0


@contextmanager
def leased(path: Path, patience: float = -1) -> Iterator[None]:
    """Raises TimeoutError after `patience` seconds, once the holder has shown that it is alive."""
    lease = path.with_name(f"{path.name}.{_machine()}-{os.getpid()}-{secrets.token_hex(4)}.lease")
    ended = threading.Event()
    heart = threading.Thread(target=_keep_beating, args=(lease, ended), name="lease", daemon=True)

    def give_up() -> None:
        ended.set()
        with suppress(OSError):
            lease.unlink()

    with before_termination(give_up):
        try:
            _acquire(path, lease, patience)
            heart.start()
            yield
        finally:
            ended.set()
            if heart.is_alive():
                heart.join()
            give_up()


def _acquire(path: Path, lease: Path, patience: float) -> None:
    def rivals() -> set[Path]:
        return set(path.parent.glob(f"{glob.escape(path.name)}.*-*-*.lease")) - {lease}

    started, jitter = time.monotonic(), random.Random()
    watched: dict[Path, tuple[bytes, float]] = {}  # each one's last beat, and when that was first seen
    while True:
        if not rivals():
            lease.touch()
            _beat(lease, 0)
            if not rivals():
                return
            lease.unlink()  # two came at once
        for rival in rivals():
            with suppress(FileNotFoundError):
                beat, now = rival.read_bytes(), time.monotonic()
                last_beat, since = watched.setdefault(rival, (beat, now))
                if beat != last_beat:
                    watched[rival] = beat, now
                    if last_beat and 0 <= patience <= now - started:
                        raise TimeoutError(f"{path} is held by another process.")
                elif now - since > EXPIRY_SECONDS or _is_known_dead(rival):
                    rival.unlink()
        time.sleep(jitter.uniform(0, BEAT_SECONDS / 10))


def _beat(lease: Path, number: int) -> None:
    """In place, which needs no free space. Closing the file shows it to NFS's other clients."""
    descriptor = os.open(lease, os.O_WRONLY)
    try:
        os.write(descriptor, b"%20d %20d\n" % (os.fstat(descriptor).st_ino, number))
    finally:
        os.close(descriptor)


def _keep_beating(lease: Path, ended: threading.Event) -> None:
    for number in count(1):
        if ended.wait(BEAT_SECONDS):
            return
        try:
            _beat(lease, number)
        except OSError:
            with suppress(OSError):
                if lease not in lease.parent.iterdir() and not ended.is_set():
                    _stop_at_once(lease.parent)


def _stop_at_once(folder: Path) -> None:
    """An orderly end would save into a folder that is now another job's."""
    try:
        print(
            f"conceptry: this job has lost its hold on {folder}, and stops. Another job took the folder "
            "while this one stood still, or its .lease file was deleted.",
            file=sys.stderr,
            flush=True,
        )
    finally:
        os._exit(EXIT_FAILED)


def _machine() -> str:
    """The same for processes that see each other's ids."""
    identity = socket.gethostname()
    with suppress(OSError):
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
        identity += str(Path("/proc/self/ns/pid").readlink())
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _is_known_dead(lease: Path) -> bool:
    """On its own machine there is no need to wait: its process is gone, or the file came with a copy."""
    machine, process, _ = lease.stem.rpartition(".")[2].split("-", 2)
    if machine != _machine():
        return False
    with lease.open("rb") as file:  # once: a rival that withdraws and returns has a new file of this name
        beat, inode = file.read(), os.fstat(file.fileno()).st_ino
    if beat and beat.split()[0] != b"%d" % inode:
        return True
    with suppress(OSError):
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    try:
        os.kill(int(process), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
