"""Restarts, stop signals, slow ranks, large messages, SLURM's variables, and file systems without locks."""

import os
import re
import socket
import subprocess
import time
from functools import partial

import psutil
import pytest
import torch
from helpers import (
    ROOT,
    SERVER,
    TORCHRUN,
    Finished,
    Started,
    difference,
    events,
    execute,
    forked_ranks,
    free_port,
    horovod_environments,
    launch,
    put_text,
    refusal,
    require,
    train,
    wait_until,
)

from global_utils import parse_cmd_options
from imtrain.distributed import comm
from imtrain.distributed.backends import init_distributed
from imtrain.distributed.launch import choose_backend, detect_launch, first_host
from imtrain.system import hardware, linux

SLURM_STEP = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}


def test_a_run_restarted_by_torchrun_equals_an_uninterrupted_run(base, tmp_path, out):
    flags = [*base, "--epochs", 2, "--save_minutes", 1e-9, "--auto_resume"]
    crashes = {"CRASH": '[ "$TORCHELASTIC_RESTART_COUNT" = 2 ] || kill -9 $PPID'} | events("train:3:shell=CRASH:1")
    torchrun = ["--nproc-per-node", 2, "--master-port", free_port(), "--max-restarts", 2]
    run = Started(out, *torchrun, ROOT / "train.py", *flags, module=TORCHRUN, env=crashes).finish(timeout=280)
    assert run.output.count("Resuming") == 2
    assert difference(run.weights, launch("hand", 2, tmp_path / "uninterrupted", *flags).weights) == 0


@pytest.mark.parametrize("launcher", ["hand", "horovod"])
def test_sync_bn_works_with_gradient_checkpointing(base, tmp_path, launcher):
    flags = [*base, "--arch", "timm:test_resnet", "--input_image_size", 64, "--grad_checkpointing"]
    flags += ["--exclude", "train/red/0.jpg", "--batch_size", 44]
    two = launch(launcher, 2, tmp_path / "two", *flags, "--sync_bn")
    one = train(tmp_path / "one", *flags)
    assert difference(two.weights, one.weights) < 1e-5


def offset_the_clock(seconds):
    """Add a shared value to this process's clock, so that the test can make time pass without waiting."""
    perf_counter = time.perf_counter
    time.perf_counter = lambda: perf_counter() + seconds.value


@pytest.mark.parametrize("launcher", ["hand", "horovod"])
def test_the_log_reports_waiting_time_and_names_a_slow_rank(base, tmp_path, out, pause, launcher):
    """For 500 simulated seconds, rank 1 is busy and rank 0 waits for it. That is half of the two ranks' time."""
    flags = [*base, *(["--sync_bn"] if launcher == "hand" else [])]
    env, seconds = pause.at(2, rank=1) | {"TEST_SPY": str(tmp_path)}, SERVER.RawValue("d")
    with forked_ranks(launcher, 2, out, *flags, env=env, prepare=partial(offset_the_clock, seconds)) as ranks:
        pause.wait()
        wait_until((tmp_path / "train-0-002.pt").exists)  # Rank 0 has started the same batch.
        first = psutil.Process(ranks[0].process.pid)
        for _ in range(500):
            wait_until(lambda: first.status() == psutil.STATUS_SLEEPING)
            seconds.value += 1
            time.sleep(0.001)
        pause.release()
        run, _ = (rank.finish() for rank in ranks)
    assert 0.3 < run.column("rank_wait")[0] < 0.7
    assert re.search(rf"\b[Rr]ank 1\b.*\b{re.escape(socket.gethostname())}\b", run.output)


def test_horovod_trains_with_one_rank(base, tmp_path, out):
    require("horovod")
    assert (
        difference(train(out, *base, "--dist_mode", "horovod").weights, train(tmp_path / "plain", *base).weights) == 0
    )


@pytest.mark.parametrize(("launcher", "ranks"), [("alone", 1), ("hand", 2), ("horovod", 2)])
def test_a_signal_during_the_backward_pass_stops_a_run_that_resumes_exactly(base, tmp_path, launcher, ranks):
    """Several ranks may have exchanged the stop flag for this update already, and then stop after the next one."""
    flags = [*base, "--auto_resume"]
    uninterrupted = launch(launcher, ranks, tmp_path / "uninterrupted", *flags)
    for update in 1, 3:
        folder, signal = tmp_path / str(update), events(f"train:{update}:stop_in_backward:{ranks - 1}")
        stopped = launch(launcher, ranks, folder, *flags, status=75, env=signal)
        assert stopped.checkpoint()["training"]["progress"]["updates"] in (update, update + (ranks > 1))
        resumed = launch(launcher, ranks, folder, *flags)
        assert difference(resumed.weights, uninterrupted.weights) == 0 and resumed.result == uninterrupted.result


def test_independent_ranks_do_not_wait_for_each_other(base, out, pause):
    with forked_ranks("hand", 2, out, *base, "--independent_training", env=pause.at(1, rank=1)) as ranks:
        pause.wait()
        wait_until((out / "rank0/train.done").exists)
        assert not (out / "rank1/latest.pth").exists()
        pause.release()
        for rank in ranks:
            rank.finish()


def large_value():
    maps = torch.arange(2e5).reshape(2, 10, 100, 100).to(memory_format=torch.channels_last)
    return {"maps": maps, "same": maps, "half": maps.bfloat16()[1], "small": torch.tensor(3), "text": "x" * 300_000}


def main(argv):
    """What each rank runs in the next test."""
    comm.CHUNK_BYTES = 100_000
    with init_distributed(parse_cmd_options(argv), True) as world:
        received = world.on_main(large_value)
        assert received["maps"] is received["same"] and received.pop("text") == "x" * 300_000
        assert all(torch.equal(tensor, large_value()[name]) for name, tensor in received.items())


def test_horovod_broadcasts_a_large_value_in_chunks():
    require("horovod")
    with horovod_environments(2) as environments:
        for rank in [Started(None, "--dist_timeout", 60, module=__name__, env=env) for env in environments]:
            rank.finish()


def test_mpich_inside_slurm_is_told_apart_from_srun_with_pmi():
    assert detect_launch(env=SLURM_STEP | {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4"}) == (
        "mpirun",
        5,
        8,
    )
    one_proxy = SLURM_STEP | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    assert detect_launch(env=one_proxy | {"PMI_RANK": "3", "PMI_SIZE": "4"}) == ("mpirun", 3, 4)
    assert detect_launch(env=SLURM_STEP | {"PMI_RANK": "1", "PMI_SIZE": "2"}) == ("srun", 1, 2)


def test_an_interactive_srun_shell_or_dist_mode_cpu_gives_one_process():
    first = SLURM_STEP | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8"}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as shell:
        assert detect_launch(env=first | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(shell.pid)}).size == 1
    assert detect_launch(env=first | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}).size == 8
    assert choose_backend("cpu", detect_launch(env=first)) == "single"


def test_srun_needs_no_scontrol(base, out):
    lists = {"a": "a", "gpu[007-012,3],cpu1": "gpu007", "r[1-2]n[3,5]-ib,x[1-2]": "r1n3-ib", "x,y[1-2]": "x"}
    assert {text: first_host(text) for text in lists} == lists
    step = SLURM_STEP | {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(free_port())}
    for started in [Started(out, *base, env=step | {"SLURM_PROCID": rank}) for rank in "01"]:
        started.finish()
    assert Finished(out, 0, "").options["ranks"] == 2


def test_missing_ranks_are_named(base, out):
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    error = refusal(out, *base, "--world-size", 3, "--rank", 0, "--dist_timeout", 1, env=address)
    assert "1, 2" in error and "MASTER_ADDR" in error


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        (
            "0::/slurm/job_7/step_0/task_0",
            {
                "slurm/job_7/memory.max": "4096",
                "slurm/job_7/memory.current": "1000",
                "slurm/job_7/memory.stat": "shmem 500\nactive_file 100\ninactive_file 200",
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/cpu.max": "150 100",
            },
        ),
        (
            "4:memory:/slurm/job_7/step_0\n2:cpu,cpuacct:/a/b",
            {
                "memory/slurm/job_7/memory.limit_in_bytes": "4096",
                "memory/slurm/job_7/memory.usage_in_bytes": "1000",
                "memory/slurm/job_7/memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 200",
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "cpu/a/cpu.cfs_quota_us": "150",
                "cpu/a/cpu.cfs_period_us": "100",
            },
        ),
        ("0::/docker/outside", {"memory.max": "4096", "memory.current": "700", "cpu.max": "150 100"}),
    ],
)
def test_limits_of_parent_cgroups_are_found(tmp_path, monkeypatch, cgroup, files):
    for name, text in files.items():
        put_text(tmp_path / name, text)
    monkeypatch.setattr(linux, "CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "PROC", put_text(tmp_path / "proc/self/cgroup", cgroup).parents[1])
    assert (hardware.memory_limits(), linux.cgroup_core_limits()) == ([(4096, 3396)], [1.5])
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "3")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert hardware.memory_limits() == [(4096, 3396), (6 * 2**20,) * 2]


@pytest.mark.parametrize(
    ("launcher", "arguments", "expected"),
    [
        ("mpirun", "-H a:4,b:4", "a: -np 8 --bind-to none -H a:4,b:4 python"),
        ("mpirun", "-f {hosts}", "x: -np 5 --bind-to none -f {hosts} python"),
        ("mpirun", "-hosts a,b,c", "a: -np 3 --bind-to none -hosts a,b,c -ppn 1 python"),
        ("mpirun", "-hosts a,b -ppn 2", "a: -np 4 --bind-to none -hosts a,b -ppn 2 python"),
        ("mpirun", "-H a,a", ": -np 2 --bind-to none -H a,a python"),
        ("mpirun", "-H localhost:2,b:2", f"{os.uname().nodename}: -np 4 "),
        ("mpirun", "", ": -np 6 --bind-to none -ppn 1 python"),
        ("horovodrun", "", ": -m horovod.runner.launch -np 1 "),
        ("horovodrun", "--hostfile={hosts}", ": -m horovod.runner.launch -np 5 "),
    ],
)
def test_scripts_count_the_ranks_of_all_hosts(tmp_path, launcher, arguments, expected):
    hosts = put_text(tmp_path / "hosts", "# ours", "x slots=2 max_slots=9", "", "y:3")
    print_arguments = 'if [ "$1" = -c ]; then echo 1; else echo "$MASTER_ADDR: $*"; fi'
    for name in "mpirun", "python":
        put_text(tmp_path / name, "#!/bin/sh", print_arguments).chmod(0o755)
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "LAUNCHER": launcher,
        "IMTRAIN_PYTHON": "python",
        "SLURM_JOB_NUM_NODES": "6",
    }
    run = execute(
        ["bash", ROOT / "launch/evaluate.sh", "x.pth"], env=env | {"LAUNCHER_ARGS": arguments.format(hosts=hosts)}
    )
    assert run.output.splitlines()[-1].startswith(expected.format(hosts=hosts))
