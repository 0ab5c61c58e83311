"""Real launchers on two nodes, simulated by namespaces. As on Debian, each node's own name resolves to loopback."""

import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import psutil
import pytest
from helpers import ROOT, Finished, difference, execute, put_text, require, train, wait_until

NAMES, ADDRESSES = ("nodea", "nodeb"), ("10.99.0.1", "10.99.0.2")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOGIN_ENVIRONMENT = [
    f"PATH={Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
    f"MPLCONFIGDIR={matplotlib.get_cachedir()}",  # In a new home folder, matplotlib would scan the fonts again.
    # The nodes share their cores, so threads must not spin while they wait.
    "OMP_NUM_THREADS=1",
    "OMPI_MCA_mpi_yield_when_idle=1",
]


class Nodes:
    """Two nodes joined by a virtual link. Commands get a clean environment, and `ssh` enters a node's namespaces."""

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
        """Create a node's namespaces, and return the process that keeps them alive."""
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
        """The prefix that runs a command on a node."""
        nsenter = ["nsenter", f"--target={self.holders[node].pid}", "--net", "--uts", "--mount"]
        return [*nsenter, "env", "-i", f"HOME={self.home}", *LOGIN_ENVIRONMENT]

    def start(self, node, *args):
        with open(self.home / f"output-{node}", "a") as output:
            command = [*self.login(node), *map(str, args)]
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
        pytest.skip("network namespaces are not available")
    (tmp_path / "home").mkdir()
    yield (made := Nodes(tmp_path / "home"))
    made.close()


@pytest.fixture(scope="module")
def single_process(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), *base)


def assert_trained_as_one_process(out, single_process, backend):
    run = Finished(out, 0, "")
    assert (run.options["ranks"], run.options["backend"]) == (2, backend)
    assert difference(run.weights, single_process.weights) < 1e-4 and run.result == pytest.approx(
        single_process.result, abs=1e-4
    )


def test_torchrun(base, single_process, nodes, out):
    start = [*TORCHRUN, "--nnodes", 2, "--master-addr", "nodea", "--node-rank"]
    nodes.finish(*(nodes.start(n, *start, n, ROOT / "train.py", *base, "--sync_bn", "--save_dir", out) for n in (0, 1)))
    assert_trained_as_one_process(out, single_process, "ddp")


def test_world_size_and_rank_flags(base, single_process, nodes, out):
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
    assert_trained_as_one_process(out, single_process, "ddp")


@pytest.mark.parametrize(
    ("launcher", "command", "backend"),
    [
        ("horovod", "horovodrun --gloo -np 2 -H nodea:1,nodeb:1", "horovod"),
        ("horovod-mpi", "mpirun --allow-run-as-root -H nodea,nodeb", "horovod"),
        ("mpich", "mpiexec.mpich -hosts nodea,nodeb -genv MASTER_ADDR nodea", "mpi"),
    ],
)
def test_launchers_that_use_ssh(base, single_process, nodes, out, launcher, command, backend):
    require(launcher)
    script = [sys.executable, ROOT / "train.py", *base, "--sync_bn", "--save_dir", out]
    nodes.finish(nodes.start(0, *command.split(), *script))
    assert_trained_as_one_process(out, single_process, backend)


def test_a_script_under_open_mpi_starts_ranks_on_every_host(base, single_process, nodes, tmp_path, out):
    require("mpirun")
    script = put_text(tmp_path / "experiment.sh", f"source {ROOT}/launch/common.sh", 'train "$@"')
    settings = ["LAUNCHER=mpirun", "LAUNCHER_ARGS=-H nodea,nodeb", f"IMTRAIN_PYTHON={sys.executable}"]
    nodes.finish(nodes.start(0, *settings, "bash", script, *base, "--sync_bn", "--dist_mode", "mpi", "--save_dir", out))
    assert_trained_as_one_process(out, single_process, "mpi")


def test_an_elastic_run_loses_a_node_and_takes_it_back(base, nodes, tmp_path, out):
    """Without batch norm, the weights equal one process's only if every image was used once, in the same batches."""
    flags = [*base, "--model_kwargs", "batch_norm=False", "--epochs", 12]
    # After every start, rank 0 pauses at its third batch, until the file is deleted or torchrun stops the rank.
    paused = tmp_path / "paused"
    pause = f"trap 'exit 0' TERM; echo $WORLD_SIZE > {paused}; while [ -e {paused} ]; do sleep 0.05; done"
    command = ["TEST_EVENTS=train:3:shell=PAUSE:0", f"PAUSE={pause}", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]
    command += [*TORCHRUN, "--nnodes", "1:2", "--max-restarts", 3, "--rdzv-backend", "c10d"]
    command += ["--rdzv-endpoint", "nodea", "--rdzv-conf", "last_call_timeout=3,keep_alive_interval=1"]
    command += [ROOT / "train.py", *flags, "--batch_size_per_gpu", 6, "--save_minutes", 1e-9]
    command += ["--save_dir", out, "--auto_resume"]

    def wait_for_pause(ranks):
        def is_paused():
            assert first.poll() is None, nodes.output
            return paused.exists() and paused.read_text().strip() == str(ranks)

        wait_until(is_paused)
        options = Finished(out, 0, "").options
        assert (options["ranks"], options["effective_batch"], options["micro_batch"]) == (ranks, 12, 6)

    first, second = nodes.start(0, *command), nodes.start(1, *command)
    wait_for_pause(ranks=2)
    nodes.kill(second)
    paused.unlink()
    wait_for_pause(ranks=1)
    second = nodes.start(1, *command)
    wait_for_pause(ranks=2)
    paused.unlink()
    nodes.finish(first, second)
    run, expected = Finished(out, 0, ""), train(tmp_path / "single_process", *flags)
    assert difference(run.weights, expected.weights) < 1e-4 and run.column("epoch") == list(range(12))
    assert (out / "train.log").read_text().count("Resuming ") >= 2
