"""Read from the environment who started this process, and decide which back end that calls for."""

import os
import subprocess
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from imtrain.system.errors import UserError

# The innermost launcher comes first: torchrun or mpirun may itself have been started by srun.
RANK_VARIABLES = (
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # A batch script has SLURM_NTASKS too, but is one process.
    ("mpirun", "PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI.
)
JOB_VARIABLES = {"srun": ("SLURM_JOB_ID", "SLURM_STEP_ID"), "mpirun": ("PMIX_NAMESPACE",)}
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


def detect_launch(world_size: int = 1, rank: int = -1, env: Mapping[str, str] = os.environ) -> Launch:
    for launcher, rank_name, size_name in RANK_VARIABLES:
        if rank_name in env and size_name in env:
            launch = Launch(launcher, int(env[rank_name]), int(env[size_name]))
            if launch.size == 1 and launcher == "srun":
                break  # An interactive shell, or one task that only reserves the machine.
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
    if mode in ("cpu", "single") and launch.size == 1:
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


def set_meeting_point(launch: Launch) -> None:
    """Fill in MASTER_ADDR and MASTER_PORT, which only torchrun sets by itself."""
    env = os.environ
    if launch.launcher == "srun" and "MASTER_ADDR" not in env:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True)
        env["MASTER_ADDR"] = hosts.split()[0]
    local_size = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or env.get("MPI_LOCALNRANKS")
    if launch.launcher == "mpirun" and local_size == str(launch.size):
        env.setdefault("MASTER_ADDR", "127.0.0.1")
    if "MASTER_ADDR" not in env:
        raise UserError("the ranks have nowhere to meet. Set MASTER_ADDR to rank 0's host for all (mpirun: -x).")
    # A port for each job, below the range that the system hands out, so that jobs can share a node.
    job = " ".join(env[name] for name in JOB_VARIABLES.get(str(launch.launcher), ()) if name in env)
    env.setdefault("MASTER_PORT", str(20000 + zlib.crc32(job.encode()) % 9000 if job else 29500))
