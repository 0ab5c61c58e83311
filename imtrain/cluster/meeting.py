"""How the ranks of torch.distributed find each other, and the network interface on which they then talk."""

import contextlib
import ipaddress
import logging
import os
import secrets
import socket
import time
from datetime import timedelta

import psutil
import torch.distributed as dist

from imtrain.cluster.launchers import Launch
from imtrain.system.errors import UserError, first_line, some_of

log = logging.getLogger("imtrain")

POLL_SECONDS, PATIENCE_SECONDS, NAME_SECONDS = 0.01, 20, 300


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _route_to(host: str) -> tuple[str, str]:
    """The host's address and this machine's on the way there. Connecting a UDP socket sends nothing."""
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with socket.socket(family, kind) as probe:
            if probe.connect_ex(address) == 0:
                return str(address[0]), probe.getsockname()[0]
    raise OSError(f"there is no route to {host}")


def _wait_for_name(host: str, seconds: float) -> None:
    """Rank 0's container may not have its name yet. The store would wait for a mistyped one for the whole timeout."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(socket.gaierror):
            _route_to(host)
            return
        time.sleep(1)
    _route_to(host)


def _interface_to(host: str) -> str | None:
    _, own = _route_to(host)
    return next(
        (name for name, addresses in psutil.net_if_addrs().items() if own in [a.address for a in addresses]), None
    )


def _welcome_others(store: dist.Store, launch: Launch, timeout: float) -> str:
    """torchrun keeps its store when it restarts the ranks. So each rank says a new word, and waits for its echo."""
    attempt, started, has_warned = secrets.token_hex(8), time.monotonic(), False
    absent, addresses = set(range(1, launch.size)), [_route_to(os.environ["MASTER_ADDR"])[0]]
    while absent:
        for rank in sorted(absent):
            if store.check([f"{attempt}/here/{rank}"]):
                addresses.append(store.get(f"{attempt}/here/{rank}").decode())
                absent.remove(rank)
            elif store.check([f"hello/{rank}"]):
                store.set(f"echo/{store.get(f'hello/{rank}').decode()}", attempt)
        waited, missing = time.monotonic() - started, some_of(list(map(str, sorted(absent))))
        if absent and waited > timeout:
            raise TimeoutError(f"rank {missing} did not come.")
        if absent and waited > PATIENCE_SECONDS and not has_warned:
            alone = " If you meant to train alone, add --dist_mode cpu or single." if launch.launcher == "srun" else ""
            log.warning(
                "Waiting for rank %s of the %d that %s announces.%s", missing, launch.size, launch.launcher, alone
            )
            has_warned = True
        time.sleep(POLL_SECONDS)
    # On rank 0's machine, its own name may stand for loopback.
    store.set(f"{attempt}/address", next((each for each in addresses if not _is_loopback(each)), addresses[0]))
    return attempt


def _say_hello(store: dist.Store, rank: int) -> str:
    store.set(f"hello/{rank}", word := secrets.token_hex(8))
    attempt = store.get(f"echo/{word}").decode()
    store.set(f"{attempt}/here/{rank}", _route_to(os.environ["MASTER_ADDR"])[0])
    return attempt


def meet(launch: Launch, timeout: float) -> dist.Store:
    """A store that only the ranks of this attempt have used."""
    host, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        _wait_for_name(host, min(timeout, NAME_SECONDS))
        shared = dist.TCPStore(host, int(port), None, serves, timedelta(seconds=timeout), False, multi_tenant=True)
        store = dist.PrefixStore("imtrain", shared)
        attempt = _say_hello(store, launch.rank) if launch.rank else _welcome_others(store, launch, timeout)
        address, own_route = store.get(f"{attempt}/address").decode(), _route_to(host)[0]
        # Gloo would advertise the address of this host's name, which on Debian and Ubuntu is 127.0.1.1.
        if interface := _interface_to(address if _is_loopback(own_route) else own_route):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    except (dist.DistError, OSError, ValueError) as error:
        raise UserError(
            f"the ranks did not meet at {host}:{port}: {first_line(error).rstrip('.')}. "
            "Check MASTER_ADDR and MASTER_PORT, and that every rank has started."
        ) from error
    return dist.PrefixStore(attempt, store)
