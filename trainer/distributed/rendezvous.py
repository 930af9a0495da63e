"""Where a job's ranks meet, and by which network interface they then reach each other."""

import ipaddress
import os
import re
import socket
import subprocess
from collections.abc import Iterable

import psutil
import torch.distributed as dist

from conceptry.utils.launch import RENDEZVOUS_FILE, Launch


def meet(launch: Launch) -> dist.Store:
    if RENDEZVOUS_FILE in os.environ:
        return dist.FileStore(os.environ[RENDEZVOUS_FILE], launch.world)
    if "SLURM_STEP_NODELIST" in os.environ:
        if "MASTER_ADDR" not in os.environ:
            os.environ["MASTER_ADDR"] = slurm_addresses(os.environ["SLURM_STEP_NODELIST"])[0]
        # Below the ephemeral range, and different for neighbouring jobs and for a job's steps.
        offset = int(os.environ["SLURM_JOB_ID"]) * 17 + int(os.environ["SLURM_STEP_ID"])
        os.environ.setdefault("MASTER_PORT", str(20000 + offset % 12000))
    store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.world))
    _keep_gloo_off_loopback(store, launch)
    return store


def _keep_gloo_off_loopback(store: dist.Store, launch: Launch) -> None:
    """gloo listens where this host's name resolves to, which Debian makes 127.0.1.1.

    The first node may know itself only by that address, so each rank tells under which one it found it.
    """
    store.set(f"conceptry/master/{launch.rank}", routable_address([os.environ["MASTER_ADDR"]]) or "")
    if "GLOO_SOCKET_IFNAME" in os.environ or routable_address([socket.gethostname()]):
        return
    told = store.multi_get([f"conceptry/master/{rank}" for rank in range(launch.world)])
    if master := max(told).decode():  # else all ranks are on this node
        reachable = own_address_towards(master)
        for interface, addresses in psutil.net_if_addrs().items():
            if reachable in (address.address for address in addresses):
                os.environ["GLOO_SOCKET_IFNAME"] = interface


def slurm_addresses(nodes: str) -> list[str]:
    """The names or addresses by which SLURM itself reaches these nodes."""
    described = subprocess.check_output(["scontrol", "show", "node", nodes], text=True)
    return re.findall(r"\bNodeAddr=(\S+)", described)


def routable_address(hosts: Iterable[str]) -> str | None:
    """That of the first host whose name resolves, and not to loopback."""
    for host in hosts:
        try:
            addresses = sorted(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))  # IPv4 first
        except socket.gaierror:
            continue
        if not ipaddress.ip_address(address := str(addresses[0][4][0])).is_loopback:
            return address
    return None


def own_address_towards(peer: str) -> str:
    """This machine's address on the route to a peer's. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in peer else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))
        return probe.getsockname()[0]
