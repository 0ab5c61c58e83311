"""Meet the other ranks, by the back end that the launcher and `--dist_mode` call for, and part from them."""

import atexit
import contextlib
import dataclasses
import re
from collections.abc import Iterator

from imtrain.cluster.interface import Cluster
from imtrain.cluster.launchers import choose_backend, detect_launch
from imtrain.cluster.torch_backend import TorchCluster
from imtrain.system.devices import on_device
from imtrain.system.errors import DataFailure, Stopped, UserError

# Gloo has no class for this error. The first wait to run out gets the first text, and any other the second.
GLOO_TIMED_OUT = re.compile(r"Timed out waiting \d+ms for (send|recv)|Application timeout caused pair closure")


@dataclasses.dataclass(frozen=True)
class ClusterFlags:
    dist_mode: str
    world_size: int
    rank: int
    gpu: int | None
    dist_timeout: float
    sync_bn: bool


def _connect(flags: ClusterFlags) -> Cluster:
    launch = detect_launch(flags.world_size, flags.rank)
    backend = choose_backend(flags.dist_mode, launch)
    if flags.gpu is not None and launch.size > 1 and launch.launcher != "--world-size":
        raise UserError(f"--gpu is for one process. Under {launch.launcher}, choose GPUs with CUDA_VISIBLE_DEVICES.")
    cluster = Cluster()
    if backend == "horovod":
        from imtrain.cluster.horovod_backend import HorovodCluster

        cluster = HorovodCluster(launch, flags.dist_timeout, flags.sync_bn)
    elif backend != "single":
        cluster = TorchCluster(backend, launch, flags.dist_timeout)
    cluster.settle(flags.gpu, cpu_only=flags.dist_mode == "cpu")
    if flags.dist_mode == "single" and cluster.device.type != "cuda":
        raise UserError("--dist_mode single trains on one GPU, and torch sees none. Use --dist_mode cpu.")
    return cluster


@contextlib.contextmanager
def connected(flags: ClusterFlags, owns_process: bool) -> Iterator[Cluster]:
    """All the launcher's processes. In a user's program they stay connected until it ends, as MPI starts only once."""
    world = _connect(flags)

    def part() -> None:
        world.barrier()  # A launcher kills all ranks once one has left, so none leaves before the files are synced.
        if owns_process:
            world.close()
        elif world.backend != "single":
            atexit.register(world.close)

    try:
        with on_device(world.device):
            yield world
    except (Stopped, DataFailure):
        part()
        raise
    except RuntimeError as error:
        if world.size > 1 and GLOO_TIMED_OUT.search(str(error)):
            raise UserError(
                f"another rank has not answered rank {world.rank} for {flags.dist_timeout:g} s. "
                "Its output may say why. If it only needs longer, raise --dist_timeout."
            ) from error
        raise
    part()  # Not after any other error, which the other ranks may not have had.
