"""Read from the environment who started this process, and decide which back end that calls for."""

import os
import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from imtrain.system.errors import UserError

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


def set_meeting_point(launch: Launch) -> None:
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
