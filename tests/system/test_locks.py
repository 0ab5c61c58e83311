"""Folder and cache locks between real processes, including file systems with no locks or with node-local locks."""

import signal
import subprocess
import sys

import pytest
from helpers import Started, have_no_locks, refusal, start_by_hand, train, wait_until

# This process holds a folder until its standard input is closed. With the kind "cache", it instead waits for that
# moment and then increments a shared counter ten times.
HOLDER = """
import errno, fcntl, itertools, socket, sys
from pathlib import Path
from imtrain.system import errors, files

def unsupported(*args):
    raise OSError(errno.ENOSYS, "Function not implemented")

def fail_heartbeats(event, args, attempts=itertools.count()):
    if event == "os.utime" and (attempt := next(attempts)) < 20:  # That is twice as long as a short lease.
        if attempt == 19:
            print("the outage is over", flush=True)
        raise OSError(errno.EIO, "Input/output error")

def main(argv):
    kind, folder, file_system, host, lease_seconds = argv
    if file_system == "no-locks":
        fcntl.lockf = unsupported
    elif file_system == "node-local":  # Nodes do not see each other's locks, so every attempt succeeds.
        fcntl.lockf = lambda *args: None
    elif file_system == "outage":
        sys.addaudithook(fail_heartbeats)
    socket.gethostname = lambda: host
    files.LEASE_SECONDS = float(lease_seconds)
    files.HEARTBEAT_SECONDS = 0.05
    if kind == "folder":
        with files.lock_folder(Path(folder)):
            print("locked", flush=True)
            sys.stdin.read()
    else:
        files.cache_dir = lambda: Path(folder)
        print("started", flush=True)
        sys.stdin.read()
        for _ in range(10):
            with files.cache_lock("counter"):
                files.write_text(counter := Path(folder, "counter"), str(int(counter.read_text()) + 1))

errors.run_command(main)
"""
NEVER_EXPIRES, EXPIRES_SOON = 1000, 0.5


@pytest.fixture
def spawn(tmp_path):
    processes = []

    def start(file_system, host, lease=NEVER_EXPIRES, kind="folder"):
        command = [sys.executable, "-c", HOLDER, kind, tmp_path, file_system, host, str(lease)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        processes.append(subprocess.Popen(command, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def holding(process):
    assert process.stdout.readline() == "locked\n"
    return process


def finish(process):
    output, _ = process.communicate(timeout=100)
    return process.returncode, output


def kill(process):
    process.kill()
    process.wait()


@pytest.mark.parametrize("file_system", ["shared", "node-local", "no-locks"])
def test_a_folder_is_reserved_until_its_holder_finishes(spawn, tmp_path, file_system):
    holder = holding(spawn(file_system, "a"))
    status, output = finish(spawn(file_system, "b"))
    assert status == 1 and f"{tmp_path} is in use" in output
    assert finish(holder) == (0, "")
    assert finish(spawn(file_system, "b")) == (0, "locked\n")
    assert [file.name for file in tmp_path.iterdir()] == [".lock"]


@pytest.mark.parametrize(("host", "lease"), [("a", NEVER_EXPIRES), ("b", EXPIRES_SOON)])
def test_a_killed_holder_frees_the_folder_and_only_another_host_waits_for_that(spawn, host, lease):
    kill(holding(spawn("no-locks", "a", lease)))
    assert finish(spawn("no-locks", host, lease)) == (0, "locked\n")


@pytest.mark.parametrize("content", ["", '["a machine", 1, 1, 0, "written by release 0.2.0"]'])
def test_an_unreadable_lease_does_not_block_the_folder(spawn, tmp_path, content):
    (tmp_path / ".lock.owner").write_text(content)
    assert finish(spawn("shared", "a", EXPIRES_SOON)) == (0, "locked\n")


def test_a_suspended_holder_keeps_its_folder_where_locks_work(spawn):
    holding(spawn("shared", "a", EXPIRES_SOON)).send_signal(signal.SIGSTOP)
    assert "in use" in finish(spawn("shared", "b", EXPIRES_SOON))[1]


def test_a_suspended_holder_that_lost_its_folder_exits_and_leaves_the_lease_alone(spawn, tmp_path):
    suspended = holding(spawn("node-local", "a", EXPIRES_SOON))
    suspended.send_signal(signal.SIGSTOP)
    successor = holding(spawn("node-local", "b", EXPIRES_SOON))
    lease = (tmp_path / ".lock.owner").read_text()
    suspended.send_signal(signal.SIGCONT)
    assert suspended.wait(100) == 1 and "took over" in suspended.stdout.read()
    assert (tmp_path / ".lock.owner").read_text() == lease and finish(successor) == (0, "")


def test_a_holder_survives_an_outage_and_then_renews_its_lease(spawn, tmp_path):
    holder = holding(spawn("outage", "a", EXPIRES_SOON))
    assert holder.stdout.readline() == "the outage is over\n"
    lease = tmp_path / ".lock.owner"
    before = lease.stat().st_mtime_ns
    wait_until(lambda: lease.stat().st_mtime_ns != before)
    assert finish(holder) == (0, "") and not lease.exists()


@pytest.mark.parametrize("file_system", ["shared", "no-locks"])
def test_work_on_the_cache_is_done_by_one_process_at_a_time(spawn, tmp_path, file_system):
    (tmp_path / "counter").write_text("0")
    processes = [spawn(file_system, host, kind="cache") for host in "abc"]
    assert [process.stdout.readline() for process in processes] == ["started\n"] * 3
    for process in processes:
        process.stdin.close()
    assert [process.wait(100) for process in processes] == [0] * 3
    assert (tmp_path / "counter").read_text() == "30"


def test_without_locks_ranks_start_together_and_a_run_keeps_its_folder_until_it_is_killed(base, tmp_path, out, pause):
    flags, settings = [*base, "--auto_resume"], {"prepare": have_no_locks}
    empty_cache = {"IMTRAIN_CACHE": str(tmp_path / "cache")}
    for rank in start_by_hand([tmp_path / "first"] * 4, *flags, env=empty_cache, **settings):
        rank.finish()
    running = Started(out, *flags, env=pause.at(1), **settings)
    pause.wait()
    error = refusal(out, *flags, **settings)
    assert "in use" in error and str(out) in error
    running.process.kill()
    running.process.join()
    assert train(out, *flags, **settings).result["count"] == 21 and not list(out.glob("*.owner"))
