"""Detect the launcher from the environment, choose the back end, and run the rendezvous for torch.distributed."""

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

from imtrain.system.errors import UserError, first_line, join_first_few

log = logging.getLogger("imtrain")

# Each launcher's variables for rank and world size. The order matters, because srun may start torchrun or mpirun.
RANK_VARIABLES = (
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpirun", "PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI.
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # Not SLURM_NTASKS, which a single-process batch script has too.
)
JOB_ID_VARIABLES = {"srun": ("SLURM_JOB_ID", "SLURM_STEP_ID"), "mpirun": ("SLURM_JOB_ID", "PMIX_NAMESPACE")}
NODE_LIST_VARIABLES = {"srun": "SLURM_STEP_NODELIST", "mpirun": "SLURM_JOB_NODELIST"}
# The values of --dist_mode that each launcher supports. The first is its default.
MODES_BY_LAUNCHER = {
    "torchrun": ("ddp",),
    "horovodrun": ("horovod",),
    "mpirun": ("mpi", "horovod", "ddp"),
    "srun": ("ddp", "mpi"),
    "--world-size": ("ddp",),
}
POLL_SECONDS = 0.01
WARN_AFTER_SECONDS = 20
DNS_TIMEOUT_SECONDS = 300


# The launcher and the back end


class Launch(NamedTuple):
    """How this process was started. `launcher` is a key of MODES_BY_LAUNCHER, or None for a plain single process."""

    launcher: str | None
    rank: int = 0
    size: int = 1


def detect_launch(world_size: int = 1, rank: int = -1, env: Mapping[str, str] = os.environ) -> Launch:
    """Read the rank and world size from a launcher's variables, or else from the flags --world-size and --rank."""
    for launcher, rank_variable, size_variable in RANK_VARIABLES:
        if rank_variable in env and size_variable in env:
            launch = Launch(launcher, int(env[rank_variable]), int(env[size_variable]))
            if rank_variable == "PMI_RANK" and _pmi_is_from_srun(env):
                continue
            if launcher == "srun" and (launch.size == 1 or _is_in_interactive_srun(env)):
                break  # The tasks only reserve the resources, and are not ranks.
            if world_size not in (1, launch.size) or rank not in (-1, launch.rank):
                raise UserError(f"--world-size and --rank contradict {launcher}, which sets both. Remove these flags.")
            return launch
    if world_size == 1 and rank <= 0:
        return Launch(None)
    if not 0 <= rank < world_size:
        raise UserError(f"--world-size {world_size} needs --rank from 0 to {world_size - 1} in each process.")
    return Launch("--world-size", rank, world_size)


def _pmi_is_from_srun(env: Mapping[str, str]) -> bool:
    """Detect `srun --mpi=pmi2`, which sets MPICH's rank variables but not MPI_LOCALNRANKS."""
    slurm_values = env.get("SLURM_PROCID"), env.get("SLURM_STEP_NUM_TASKS")
    return "MPI_LOCALNRANKS" not in env and (env["PMI_RANK"], env["PMI_SIZE"]) == slurm_values


def _is_in_interactive_srun(env: Mapping[str, str]) -> bool:
    """Detect a command typed after `srun --pty bash`: an interactive shell starts it in a new Unix process group."""
    if "SLURM_PTY_PORT" not in env:
        return False
    try:
        return os.getpgid(int(env["SLURM_TASK_PID"])) != os.getpgrp()
    except (KeyError, OSError):
        return True


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def may_be_restarted() -> bool:
    """Return whether torchrun will restart the ranks after a failure."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def choose_backend(mode: str, launch: Launch) -> str:
    """Resolve --dist_mode to "single", "ddp", "mpi" or "horovod"."""
    # SLURM's variables can outlive their job step in a shell or in tmux, so the flag must be able to override them.
    if mode in ("cpu", "single") and (launch.size == 1 or (launch.launcher == "srun" and launch.rank == 0)):
        return "single"
    if launch.launcher is None:
        return "horovod" if mode == "horovod" else "single"
    supported = MODES_BY_LAUNCHER[launch.launcher]
    if mode == "auto":
        return "horovod" if launch.launcher == "mpirun" and _horovod_has_mpi() else supported[0]
    if mode not in supported:
        raise UserError(
            f"--dist_mode {mode} contradicts {launch.launcher} with {launch.size} processes. "
            f"Use --dist_mode {supported[0]}, or remove the flag."
        )
    return mode


def _horovod_has_mpi() -> bool:
    try:
        import horovod.torch as hvd

        return "OMPI_COMM_WORLD_RANK" in os.environ and bool(hvd.mpi_built())
    except (ImportError, AttributeError):  # If its extension fails to load, Horovod imports but has no functions.
        return False


# The rendezvous


def set_master_address(launch: Launch) -> None:
    """Set defaults for MASTER_ADDR and MASTER_PORT, which no launcher but torchrun provides."""
    env, launcher = os.environ, str(launch.launcher)
    local_size = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or env.get("MPI_LOCALNRANKS")
    if launcher == "mpirun" and local_size == str(launch.size):
        env.setdefault("MASTER_ADDR", "127.0.0.1")
    if launcher in NODE_LIST_VARIABLES and (node_list := env.get(NODE_LIST_VARIABLES[launcher])):
        env.setdefault("MASTER_ADDR", first_host(node_list))
    if "MASTER_ADDR" not in env:
        raise UserError("MASTER_ADDR is not set. Set it to rank 0's host in every process (Open MPI: -x MASTER_ADDR).")
    # Each job gets its own port, below the ephemeral range, so that several jobs can share a node.
    job_id = " ".join(env[name] for name in JOB_ID_VARIABLES.get(launcher, ()) if name in env)
    env.setdefault("MASTER_PORT", str(20000 + zlib.crc32(job_id.encode()) % 9000 if job_id else 29500))


def first_host(node_list: str) -> str:
    """Return the first host of a SLURM node list such as `gpu[07-09,12],cpu1`. Containers have no scontrol to do it."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def rendezvous(launch: Launch, timeout: float) -> dist.Store:
    """Wait for all ranks, choose Gloo's network interface, and return a store that no earlier attempt has used.

    torchrun keeps its store when it restarts the ranks, so the store may contain stale keys. Each rank therefore posts
    a random token, and rank 0 replies under that token with a random attempt id, which prefixes all later keys.
    """
    host, port = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    is_server = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        _wait_for_dns(host, min(timeout, DNS_TIMEOUT_SECONDS))
        tcp_store = dist.TCPStore(
            host, int(port), None, is_server, timedelta(seconds=timeout), False, multi_tenant=True
        )
        store = dist.PrefixStore("imtrain", tcp_store)
        resolved, _ = _route_to(host)
        if launch.rank == 0:
            attempt = _wait_for_ranks(store, launch, resolved, timeout)
        else:
            attempt = _join(store, launch.rank, resolved)
        master_address = store.get(f"{attempt}/address").decode()
        # By default Gloo advertises the address of this machine's host name, which is 127.0.1.1 on Debian and Ubuntu.
        if interface := _interface_to(master_address if _is_loopback(resolved) else resolved):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    except (dist.DistError, OSError, ValueError) as error:
        raise UserError(
            f"the rendezvous at {host}:{port} failed: {first_line(error).rstrip('.')}. "
            "Check MASTER_ADDR and MASTER_PORT, and that every rank has started."
        ) from error
    return dist.PrefixStore(attempt, store)


def _wait_for_ranks(store: dist.Store, launch: Launch, master_address: str, timeout: float) -> str:
    """Run rank 0's side of the rendezvous, and return the id of this attempt."""
    attempt, started, has_warned = secrets.token_hex(8), time.monotonic(), False
    missing, addresses = set(range(1, launch.size)), [master_address]
    while missing:
        for rank in sorted(missing):
            if store.check([f"{attempt}/joined/{rank}"]):
                addresses.append(store.get(f"{attempt}/joined/{rank}").decode())
                missing.remove(rank)
            elif store.check([f"token/{rank}"]):
                token = store.get(f"token/{rank}").decode()
                store.set(f"reply/{token}", attempt)
        waited, ranks = time.monotonic() - started, join_first_few(list(map(str, sorted(missing))))
        if missing and waited > timeout:
            raise TimeoutError(f"rank {ranks} did not join")
        if missing and waited > WARN_AFTER_SECONDS and not has_warned:
            hint = " To train in one process, add --dist_mode cpu or single." if launch.launcher == "srun" else ""
            log.warning("Waiting for rank %s (world size %d, from %s).%s", ranks, launch.size, launch.launcher, hint)
            has_warned = True
        time.sleep(POLL_SECONDS)
    # On rank 0's own machine, MASTER_ADDR may resolve to a loopback address. Prefer what another machine resolved.
    store.set(f"{attempt}/address", next((each for each in addresses if not _is_loopback(each)), addresses[0]))
    return attempt


def _join(store: dist.Store, rank: int, master_address: str) -> str:
    """Run the other ranks' side of the rendezvous, and return the id of this attempt."""
    token = secrets.token_hex(8)
    store.set(f"token/{rank}", token)
    attempt = store.get(f"reply/{token}").decode()
    store.set(f"{attempt}/joined/{rank}", master_address)
    return attempt


def _wait_for_dns(host: str, seconds: float) -> None:
    """Wait until the host name resolves, since rank 0's container may not be registered yet.

    TCPStore would retry too, but it would spend the whole distributed timeout on a mistyped name.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(socket.gaierror):
            _route_to(host)
            return
        time.sleep(1)
    _route_to(host)


def _route_to(host: str) -> tuple[str, str]:
    """Return the host's address, and the local address from which it is reached."""
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with socket.socket(family, kind) as probe:
            if probe.connect_ex(address) == 0:  # Connecting a UDP socket sends no packet.
                return str(address[0]), probe.getsockname()[0]
    raise OSError(f"there is no route to {host}")


def _interface_to(host: str) -> str | None:
    _, local_address = _route_to(host)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == local_address for each in addresses):
            return name
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
