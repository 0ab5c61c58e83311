"""Detect the launcher, choose the back end, and carry out the rendezvous of torch.distributed."""

import contextlib
import ipaddress
import logging
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch.distributed as dist

from imtrain.system.errors import UserError, first_line, some_of

log = logging.getLogger("imtrain")


# Read from the environment who started this process, and decide which back end that calls for.


# The innermost launcher comes first: torchrun or mpirun may itself have been started by srun.
RANK_VARIABLES = (
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpirun", "PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI.
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # A batch script has SLURM_NTASKS too, but is one process.
)
JOB_VARIABLES = {"srun": ("SLURM_JOB_ID", "SLURM_STEP_ID"), "mpirun": ("SLURM_JOB_ID", "PMIX_NAMESPACE")}
# The first of each is what --dist_mode auto takes.
MODES_BY_LAUNCHER = {
    "torchrun": ("ddp",),
    "horovodrun": ("horovod",),
    "mpirun": ("mpi", "horovod", "ddp"),
    "srun": ("ddp", "mpi"),
    "--world-size": ("ddp",),
}


class Launch(NamedTuple):
    launcher: str | None
    rank: int = 0
    size: int = 1


def _is_sruns_own_pmi(env: Mapping[str, str]) -> bool:
    """`srun --mpi=pmi2` sets MPICH's variables too. Only MPICH's own launcher counts the ranks on the node."""
    slurms = env.get("SLURM_PROCID"), env.get("SLURM_STEP_NUM_TASKS")
    return "MPI_LOCALNRANKS" not in env and (env["PMI_RANK"], env["PMI_SIZE"]) == slurms


def _is_typed_in_sruns_shell(env: Mapping[str, str]) -> bool:
    """After `srun --pty bash`. An interactive shell gives each command a process group of its own."""
    if "SLURM_PTY_PORT" not in env:
        return False
    try:
        return os.getpgid(int(env["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, OSError):
        return True


def detect_launch(world_size: int = 1, rank: int = -1, env: Mapping[str, str] = os.environ) -> Launch:
    for launcher, rank_name, size_name in RANK_VARIABLES:
        if rank_name in env and size_name in env:
            launch = Launch(launcher, int(env[rank_name]), int(env[size_name]))
            if rank_name == "PMI_RANK" and _is_sruns_own_pmi(env):
                continue
            if launcher == "srun" and (launch.size == 1 or _is_typed_in_sruns_shell(env)):
                break  # The tasks only reserve the machines.
            if world_size not in (1, launch.size) or rank not in (-1, launch.rank):
                raise UserError(f"--world-size and --rank contradict {launcher}, which sets both. Drop them.")
            return launch
    if world_size == 1 and rank <= 0:
        return Launch(None)
    if not 0 <= rank < world_size:
        raise UserError(f"--world-size {world_size} needs --rank from 0 to {world_size - 1} in each process.")
    return Launch("--world-size", rank, world_size)


def choose_backend(mode: str, launch: Launch) -> str:
    """One of single, ddp, mpi and horovod."""
    # SLURM's variables outlive their job step in a shell or a terminal multiplexer, so there must be a way out.
    if mode in ("cpu", "single") and (launch.size == 1 or (launch.launcher == "srun" and launch.rank == 0)):
        return "single"
    if launch.launcher is None:
        return "horovod" if mode == "horovod" else "single"
    fitting = MODES_BY_LAUNCHER[launch.launcher]
    if mode == "auto":
        return "horovod" if launch.launcher == "mpirun" and _horovod_has_mpi() else fitting[0]
    if mode not in fitting:
        raise UserError(
            f"--dist_mode {mode} contradicts {launch.launcher} with {launch.size} processes. "
            f"Use --dist_mode {fitting[0]}, or drop the flag."
        )
    return mode


def _horovod_has_mpi() -> bool:
    try:
        import horovod.torch as hvd

        return "OMPI_COMM_WORLD_RANK" in os.environ and bool(hvd.mpi_built())
    except (ImportError, AttributeError):  # Horovod is left without its functions if its extension does not load.
        return False


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def may_be_restarted() -> bool:
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def first_host(node_list: str) -> str:
    """Of one of SLURM's, such as `gpu[07-09,12],cpu1`. A container has no scontrol to ask."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def set_master_address(launch: Launch) -> None:
    """Fill in MASTER_ADDR and MASTER_PORT, which only torchrun sets by itself."""
    env = os.environ
    local_size = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or env.get("MPI_LOCALNRANKS")
    if launch.launcher == "mpirun" and local_size == str(launch.size):
        env.setdefault("MASTER_ADDR", "127.0.0.1")
    if node_list := env.get(
        {"srun": "SLURM_STEP_NODELIST", "mpirun": "SLURM_JOB_NODELIST"}.get(str(launch.launcher), "")
    ):
        env.setdefault("MASTER_ADDR", first_host(node_list))
    if "MASTER_ADDR" not in env:
        raise UserError("the ranks have nowhere to meet. Set MASTER_ADDR to rank 0's host for all (Open MPI: -x).")
    # A port for each job, below the range that the system hands out, so that jobs can share a node.
    job = " ".join(env[name] for name in JOB_VARIABLES.get(str(launch.launcher), ()) if name in env)
    env.setdefault("MASTER_PORT", str(20000 + zlib.crc32(job.encode()) % 9000 if job else 29500))


# How the ranks of torch.distributed find each other, and the network interface on which they then talk.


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


def rendezvous(launch: Launch, timeout: float) -> dist.Store:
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
