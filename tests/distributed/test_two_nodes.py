"""Real launchers on two machines, which are namespaces here. As on Debian, each one's own name resolves to loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, Finished, difference, execute, put_text, require, train, wait_until

NAMES, ADDRESSES = ("nodea", "nodeb"), ("10.99.0.1", "10.99.0.2")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


class Nodes:
    """Commands get the environment of a fresh login. `ssh` leads into the other node's namespaces."""

    def __init__(self, home):
        self.home, self.started = home, []
        self.holders = [self._boot(name) for name in NAMES]
        first, second = (holder.pid for holder in self.holders)
        execute(f"ip link add wire netns {first} type veth peer name wire netns {second}".split())
        logins = [
            f'  {name}) shift; while [ "$1" = -o ]; do shift 2; done; exec {" ".join(self.login(n))} sh -c "$*" ;;'
            for n, name in enumerate(NAMES)
        ]
        ssh = put_text(
            home / "ssh", "#!/bin/sh", 'while [ $# -gt 0 ]; do case "$1" in', *logins, "esac; shift; done; exit 255"
        )
        ssh.chmod(0o755)
        for number, address in enumerate(ADDRESSES):
            steps = (
                f"ip addr add {address}/24 dev wire && ip link set wire up && mount --bind {ssh} {shutil.which('ssh')}"
            )
            execute([*self.login(number), "sh", "-c", steps])

    def _boot(self, name):
        lines = [
            f"{'127.0.1.1' if other == name else address} {other}"
            for other, address in zip(NAMES, ADDRESSES, strict=True)
        ]
        hosts = put_text(self.home / f"hosts-{name}", "127.0.0.1 localhost", *lines)
        steps = f"hostname {name} && mount --bind {hosts} /etc/hosts && ip link set lo up && echo up && exec cat"
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", steps], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert holder.stdout.readline() == b"up\n"
        return holder

    def login(self, node):
        path = f"PATH={Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        return [
            "nsenter",
            f"--target={self.holders[node].pid}",
            "--net",
            "--uts",
            "--mount",
            "env",
            "-i",
            path,
            f"HOME={self.home}",
        ]

    def start(self, node, *words):
        with open(self.home / f"output-{node}", "a") as output:
            command = [*self.login(node), *map(str, words)]
            self.started.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output))
        return self.started[-1]

    @property
    def output(self):
        return "".join(file.read_text() for file in sorted(self.home.glob("output-*")))

    def finish(self, *processes):
        assert [process.wait(200) for process in processes] == [0] * len(processes), self.output

    def kill(self, process):
        if process.poll() is None:
            for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
                each.kill()
            process.wait()

    def close(self):
        for process in self.started + self.holders:
            self.kill(process)


@pytest.fixture
def nodes(tmp_path):
    tools = all(map(shutil.which, ["ip", "ssh", "unshare", "nsenter"]))
    if not tools or execute(["unshare", "--net", "--uts", "--mount", "true"], status=None).status:
        pytest.skip("may not make network namespaces")
    (tmp_path / "home").mkdir()
    yield (made := Nodes(tmp_path / "home"))
    made.close()


@pytest.fixture(scope="module")
def alone(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), *base)


def assert_trained_as_one_process(out, alone, backend):
    run = Finished(out, 0, "")
    assert (run.options["ranks"], run.options["backend"]) == (2, backend)
    assert difference(run.weights, alone.weights) < 1e-4 and run.result == pytest.approx(alone.result, abs=1e-4)


def test_torchrun(base, alone, nodes, out):
    start = [*TORCHRUN, "--nnodes", 2, "--master-addr", "nodea", "--node-rank"]
    nodes.finish(*(nodes.start(n, *start, n, ROOT / "train.py", *base, "--sync_bn", "--save_dir", out) for n in (0, 1)))
    assert_trained_as_one_process(out, alone, "ddp")


def test_by_hand(base, alone, nodes, out):
    command = [
        "MASTER_ADDR=nodea",
        "python",
        ROOT / "train.py",
        *base,
        "--sync_bn",
        "--save_dir",
        out,
        "--world-size",
        2,
    ]
    nodes.finish(*(nodes.start(rank, *command, "--rank", rank) for rank in (0, 1)))
    assert_trained_as_one_process(out, alone, "ddp")


@pytest.mark.parametrize(
    ("needs", "start", "flags", "backend"),
    [
        ("horovod", "horovodrun --gloo -np 2 -H nodea:1,nodeb:1", [], "horovod"),
        ("horovod-mpi", "mpirun --allow-run-as-root -H nodea,nodeb", [], "horovod"),
        ("mpich", "mpiexec.mpich -hosts nodea,nodeb -genv MASTER_ADDR nodea", [], "mpi"),
    ],
)
def test_launchers_that_log_in(base, alone, nodes, out, needs, start, flags, backend):
    require(needs)
    nodes.finish(
        nodes.start(0, *start.split(), sys.executable, ROOT / "train.py", *base, "--sync_bn", *flags, "--save_dir", out)
    )
    assert_trained_as_one_process(out, alone, backend)


def test_a_script_under_open_mpi_starts_ranks_on_every_host(base, alone, nodes, tmp_path, out):
    require("mpirun")
    script = put_text(tmp_path / "experiment.sh", f"source {ROOT}/launch/common.sh", 'train "$@"')
    settings = ["LAUNCHER=mpirun", "LAUNCHER_ARGS=-H nodea,nodeb", f"IMTRAIN_PYTHON={sys.executable}"]
    nodes.finish(nodes.start(0, *settings, "bash", script, *base, "--sync_bn", "--dist_mode", "mpi", "--save_dir", out))
    assert_trained_as_one_process(out, alone, "mpi")


def test_an_elastic_run_loses_a_node_and_takes_it_back(base, nodes, tmp_path, out):
    """Without batch norm, the weights are those of one process only if each image counted once, in the same batches."""
    flags = [*base, "--model_kwargs", "batch_norm=False", "--epochs", 12, "--print_freq", 1]
    (hold := tmp_path / "hold").touch()
    slowly = ["TEST_EVENTS=train:*:shell=WAIT:0", f"WAIT=[ ! -e {hold} ] || sleep 1"]
    start = [
        *slowly,
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
        *TORCHRUN,
        "--nnodes",
        "1:2",
        "--max-restarts",
        3,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "nodea",
    ]
    start += ["--rdzv-conf", "last_call_timeout=8,keep_alive_interval=1", ROOT / "train.py", *flags]
    start += ["--batch_size_per_gpu", 6, "--save_minutes", 1e-9, "--save_dir", out, "--auto_resume"]

    def wait_for_updates(starts, ranks):
        def has_trained():
            assert first.poll() is None, nodes.output
            parts = (out / "train.log").read_text().split("Back end: ddp, ") if (out / "train.log").exists() else []
            return len(parts) > starts and parts[-1].startswith(ranks) and parts[-1].count("img/s") >= 3

        wait_until(has_trained)

    first, second = nodes.start(0, *start), nodes.start(1, *start)
    wait_for_updates(1, "2 ranks")
    nodes.kill(second)
    wait_for_updates(2, "1 rank")
    second = nodes.start(1, *start)
    wait_for_updates(3, "2 ranks")
    os.unlink(hold)
    nodes.finish(first, second)
    run, wanted = Finished(out, 0, ""), train(tmp_path / "alone", *flags)
    assert difference(run.weights, wanted.weights) < 1e-4 and run.column("epoch") == list(range(12))
    assert (out / "train.log").read_text().count("effective batch 12 (6 at a time") >= 3
