"""Restarts, slow ranks, large messages, SLURM's variables, and file systems without locks."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest
from helpers import (
    ROOT,
    Finished,
    Started,
    difference,
    events,
    execute,
    free_port,
    have_no_locks,
    launch,
    put_text,
    refusal,
    require,
    start_by_hand,
    train,
    wait_until,
)

from imtrain.distributed.launch import choose_backend, detect_launch, first_host
from imtrain.system import hardware, linux, locks
from imtrain.system.errors import UserError
from imtrain.system.files import lock_folder


def test_torchrun_restarts_end_with_the_unbroken_runs_weights(base, tmp_path, out):
    flags = [*base, "--epochs", 2, "--save_minutes", 1e-9, "--auto_resume"]
    crashes = {"CRASH": '[ "$TORCHELASTIC_RESTART_COUNT" = 2 ] || kill -9 $PPID'} | events("train:3:shell=CRASH:1")
    start = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    run = execute([*start, "--max-restarts", 2, ROOT / "train.py", *flags, "--save_dir", out], out, env=crashes)
    assert run.output.count("Resuming") == 2
    assert difference(run.weights, launch("hand", 2, tmp_path / "unbroken", *flags).weights) == 0


@pytest.mark.parametrize("launcher", ["hand", "horovod-gloo"])
def test_sync_bn_holds_when_activations_are_recomputed(base, tmp_path, launcher):
    flags = [*base, "--arch", "timm:test_resnet", "--input_image_size", 64, "--grad_checkpointing"]
    flags += ["--exclude", "train/red/0.jpg", "--batch_size", 44]
    two = launch(launcher, 2, tmp_path / "two", *flags, "--sync_bn")
    one = train(tmp_path / "one", *flags)
    assert difference(two.weights, one.weights) < 1e-5


@pytest.mark.parametrize("launcher", ["hand", "horovod-gloo"])
def test_the_log_shows_waiting_and_names_a_slow_rank(base, tmp_path, launcher):
    flags = [*base, *(["--sync_bn"] if launcher == "hand" else [])]
    run = launch(launcher, 2, tmp_path / "slow", *flags, env=events("train:*:sleep0.8:1"))
    assert (
        "Rank 1 on" in run.output and "waiting for other ranks" in run.output and 0.3 < run.column("rank_wait")[0] < 0.7
    )


def test_horovod_trains_with_one_rank(base, tmp_path, out):
    require("horovod")
    assert (
        difference(train(out, *base, "--dist_mode", "horovod").weights, train(tmp_path / "plain", *base).weights) == 0
    )


def test_a_run_that_has_lost_its_folder_ends_and_leaves_it_alone(base, out):
    suspended = Started(out, *base, env=events("train:1:sleep100:0"))
    wait_until(lambda: "asleep" in suspended.output)
    put_text(out / "new", theirs := json.dumps(["other machine", 1, 1, 0, "beat"])).replace(out / ".lock.owner")
    assert "took" in suspended.finish(1).output and (out / ".lock.owner").read_text().strip() == theirs


@pytest.mark.parametrize("update", [1, 3])
def test_a_stop_does_not_wait_for_a_second_slow_update(base, out, update):
    planted = events("train:*:sleep0.4:0", f"train:{update}:stop_in_backward:1")
    assert (
        launch("hand", 2, out, *base, status=75, env=planted).checkpoint()["training"]["progress"]["updates"] == update
    )


def test_ranks_that_train_apart_do_not_wait_for_each_other(base, out):
    quick, slow = start_by_hand([out] * 2, *base, "--independent_training", env=events("train:1:sleep100:1"))
    wait_until((out / "rank0/train.done").exists)
    assert not (out / "rank1/latest.pth").exists()
    for started in quick, slow:
        started.process.kill()


SENDS = """
import torch
from imtrain.distributed import comm as sending
from global_utils import parse_cmd_options
from imtrain.distributed.backends import init_distributed

sending.CHUNK_BYTES = 100_000
def value():
    maps = torch.arange(2e5).reshape(2, 10, 100, 100).to(memory_format=torch.channels_last)
    return {"maps": maps, "same": maps, "half": maps.bfloat16()[1], "small": torch.tensor(3), "text": "x" * 300_000}
with init_distributed(parse_cmd_options(["--dist_timeout", "60"]), True) as world:
    got = world.on_main(value)
    assert got["maps"] is got["same"] and got.pop("text") == "x" * 300_000
    assert all(torch.equal(tensor, value()[name]) for name, tensor in got.items())
"""


def test_horovod_sends_a_value_in_pieces(tmp_path):
    require("horovod")
    start = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", 2, "--network-interface", "lo"]
    assert execute([*start, sys.executable, put_text(tmp_path / "sends.py", SENDS)]).status == 0


STEP = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}


def test_mpich_wins_inside_slurm_but_sruns_own_pmi_is_srun():
    assert detect_launch(env=STEP | {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4"}) == ("mpirun", 5, 8)
    one_proxy = STEP | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
    assert detect_launch(env=one_proxy | {"PMI_RANK": "3", "PMI_SIZE": "4"}) == ("mpirun", 3, 4)
    assert detect_launch(env=STEP | {"PMI_RANK": "1", "PMI_SIZE": "2"}) == ("srun", 1, 2)


def test_a_command_in_sruns_shell_trains_alone_and_a_flag_always_gets_out():
    first = STEP | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8"}
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as shell:
        assert detect_launch(env=first | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(shell.pid)}).size == 1
    assert detect_launch(env=first | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}).size == 8
    assert choose_backend("cpu", detect_launch(env=first)) == "single"


def test_srun_needs_no_scontrol(base, out):
    lists = {"a": "a", "gpu[007-012,3],cpu1": "gpu007", "r[1-2]n[3,5]-ib,x[1-2]": "r1n3-ib", "x,y[1-2]": "x"}
    assert {text: first_host(text) for text in lists} == lists
    step = STEP | {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(free_port())}
    for started in [Started(out, *base, env=step | {"SLURM_PROCID": rank}) for rank in "01"]:
        started.finish()
    assert Finished(out, 0, "").options["ranks"] == 2


def test_a_rank_that_never_comes_is_named(base, out):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    assert "rank 1, 2 did not come" in refusal(
        out, *base, "--world-size", 3, "--rank", 0, "--dist_timeout", 1, env=place
    )


@pytest.mark.parametrize(
    ("own", "files"),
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
def test_limits_are_found_above_the_processs_own_cgroup(tmp_path, monkeypatch, own, files):
    for name, text in files.items():
        put_text(tmp_path / name, text)
    monkeypatch.setattr(linux, "CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "PROC", put_text(tmp_path / "proc/self/cgroup", own).parents[1])
    assert (hardware.memory_limits(), linux.cgroup_core_limits()) == ([(4096, 3396)], [1.5])
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "3")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert hardware.memory_limits() == [(4096, 3396), (6 * 2**20,) * 2]


def test_without_locks_ranks_start_together_and_a_live_run_keeps_its_folder(base, tmp_path, out):
    flags, settings = [*base, "--auto_resume"], {"prepare": have_no_locks}
    fresh = {"IMTRAIN_CACHE": str(tmp_path / "cache")}
    for started in start_by_hand([tmp_path / "first"] * 4, *flags, env=fresh, **settings):
        started.finish()
    live = Started(out, *flags, env=events("train:1:sleep100:0"), **settings)
    wait_until(lambda: "asleep" in live.output)
    assert "in use by a live process" in refusal(out, *flags, **settings)
    live.process.kill()
    live.process.join()
    assert train(out, *flags, **settings).result["count"] == 21 and not list(out.glob("*.owner"))


def test_a_folder_that_another_machine_holds_is_free_once_that_falls_silent(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "SILENT_SECONDS", 1)
    lease, is_dead = tmp_path / ".lock.owner", threading.Event()

    def live_elsewhere():
        while not is_dead.wait(0.05):
            lease.write_text(json.dumps(["other machine", 1, os.getpid(), 0, str(time.time())]))

    (other := threading.Thread(target=live_elsewhere)).start()
    wait_until(lease.exists)
    with pytest.raises(UserError, match="in use"), lock_folder(tmp_path):
        pass
    is_dead.set()
    other.join()
    with lock_folder(tmp_path):
        own = lease.read_text()
        wait_until(lambda: lease.read_text() != own)
        assert "other machine" not in own


@pytest.mark.parametrize(
    ("launcher", "words", "wanted"),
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
def test_scripts_count_the_ranks_of_all_hosts(tmp_path, launcher, words, wanted):
    hosts = put_text(tmp_path / "hosts", "# ours", "x slots=2 max_slots=9", "", "y:3")
    for name in "mpirun", "python":
        put_text(tmp_path / name, "#!/bin/sh", 'if [ "$1" = -c ]; then echo 1; else echo "$MASTER_ADDR: $*"; fi').chmod(
            0o755
        )
    env = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "LAUNCHER": launcher,
        "IMTRAIN_PYTHON": "python",
        "SLURM_JOB_NUM_NODES": "6",
    }
    started = execute(
        ["bash", ROOT / "launch/evaluate.sh", "x.pth"], env=env | {"LAUNCHER_ARGS": words.format(hosts=hosts)}
    )
    assert started.output.splitlines()[-1].startswith(wanted.format(hosts=hosts))
