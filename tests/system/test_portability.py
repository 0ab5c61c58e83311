"""Training needs no Linux-only calls, and continues when an optimisation is unavailable."""

import contextlib
import os
import re
import resource
import shutil
import signal
import sys

import psutil
import pytest
from helpers import ROOT, difference, events, execute, free_port, have_no_locks, refusal, train, wait_until

OTHER_SYSTEMS = ROOT / "tests/other_systems.py"
# These are gVisor's errors for MADV_REMOVE and MADV_POPULATE_WRITE. A stricter sandbox may also reject memfd_create.
SANDBOX = """
#include <errno.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>
int madvise(void *start, size_t length, int advice) {
    if (advice != 9 && advice != 23) return syscall(SYS_madvise, start, length, advice);
    errno = advice == 9 ? ENOSYS : EINVAL;
    return -1;
}
#ifdef NO_MEMFD
int memfd_create(const char *name, unsigned flags) { errno = ENOSYS; return -1; }
#endif
"""


@pytest.fixture(scope="module")
def flags(base):
    return [*base, "--epochs", 4, "--crop", "pad", "--workers_per_gpu", 2, "--auto_resume"]


@pytest.fixture(scope="module")
def uncached(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("uncached"), *flags, "--cache", "off")


def train_on(system, folder, *args, **settings):
    return execute([sys.executable, OTHER_SYSTEMS, system, *args, "--save_dir", folder], folder, **settings)


def assert_cache_worked(run, uncached):
    """There are 66 images. Three of them also pad the last batch, and may be opened by two workers at once."""
    assert 66 <= run.output.count("A worker opens an image.") <= 69
    assert difference(run.weights, uncached.weights) == 0 and run.result == uncached.result


@pytest.mark.parametrize("system", ["conda", "macos"])
def test_the_cache_works_without_linux_only_calls(flags, uncached, out, system):
    assert_cache_worked(train_on(system, out, *flags), uncached)


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs a C compiler and LD_PRELOAD")
@pytest.mark.parametrize("defines", [[], ["-DNO_MEMFD"]])
def test_the_cache_works_in_a_sandbox(flags, uncached, tmp_path, out, defines):
    (tmp_path / "sandbox.c").write_text(SANDBOX)
    execute(["cc", "-shared", "-fPIC", *defines, "sandbox.c", "-o", "sandbox.so"], cwd=tmp_path)
    assert_cache_worked(train_on("linux", out, *flags, env={"LD_PRELOAD": str(tmp_path / "sandbox.so")}), uncached)


def test_without_linux_only_calls_workers_end_with_a_killed_run_and_it_resumes(flags, uncached, tmp_path, out):
    list_workers_and_die = f"ps -o pid= --ppid $PPID > {tmp_path}/workers; kill -9 $PPID"
    train_on(
        "macos", out, *flags, status=-signal.SIGKILL, env=events("train:10:shell=DIE:0") | {"DIE": list_workers_and_die}
    )
    workers = list(map(int, (tmp_path / "workers").read_text().split()))

    def is_running(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    assert len(workers) > 1
    wait_until(lambda: not any(map(is_running, workers)))
    assert difference(train_on("macos", out, *flags).weights, uncached.weights) == 0


def test_two_ranks_train_without_linux_only_calls(flags, uncached, out):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    run = execute([*torchrun, OTHER_SYSTEMS, "macos", *flags, "--sync_bn", "--save_dir", out], out)
    assert difference(run.weights, uncached.weights) < 1e-4


def test_a_system_without_any_memory_for_the_cache_trains_without_it(flags, uncached, tmp_path):
    run = train(tmp_path / "auto", *flags, prepare=have_no_locks)
    assert difference(run.weights, uncached.weights) == 0 and "no shared memory" in run.output
    assert "--cache on" in refusal(tmp_path / "on", *flags, "--cache", "on", prepare=have_no_locks)


def test_windows_gets_one_line_that_points_to_wsl2(flags, out):
    [line] = train_on("windows", out, *flags, status=1).output.splitlines()
    assert "WSL2" in line and not out.exists()


def test_only_one_module_names_linux_only_calls():
    linux_only = re.compile(
        r"""["']/(proc|sys)\b|memfd_|sched_\w+affinity|MADV_|madvise|prctl|mallopt|SEQPACKET|fdatasync"""
    )
    files = [
        file.name for file in [*ROOT.glob("*.py"), *ROOT.glob("imtrain/**/*.py")] if linux_only.search(file.read_text())
    ]
    assert files == ["linux.py"]


def simulate_335_threads_and_the_usual_ulimit():
    from imtrain.system import linux

    os.sched_getaffinity, linux.cgroup_core_limits = lambda pid: set(range(335)), list
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


@pytest.mark.parametrize(("worker_flags", "workers"), [([], 64), (["--workers_per_gpu", 335], 170)])
def test_a_large_machines_workers_stay_within_the_limit_on_open_files(data, out, worker_flags, workers):
    flags = ["--data_dir", data, "--input_image_size", 8, "--dataloader_testing", "--epochs", 1, *worker_flags]
    assert f" {workers} loader workers" in train(out, *flags, prepare=simulate_335_threads_and_the_usual_ulimit).output
