"""Helpers that start real runs, in one process or under a launcher, and read their output files."""

import contextlib
import csv
import errno
import importlib
import importlib.util
import json
import multiprocessing
import os
import resource
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
import torchvision
import yaml
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torchvision import transforms

from global_utils import parse_cmd_options
from imtrain.config.options import data_options
from imtrain.data.readers import lists
from imtrain.data.readers.folders import Tree
from imtrain.data.readers.holdout import DataHistory
from imtrain.data.readers.load import training_data

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
MODELS = ROOT / "tests/nets.py"
NET = f"{MODELS}:Net"
COLOURS = {"blue": (60, 60, 190), "green": (60, 190, 60), "red": (190, 60, 60)}
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
TORCHRUN, HOROVODRUN = "torch.distributed.run", "horovod.runner.launch"
LAUNCHER_TIMEOUT = 280
OPEN_MPI_ON_LOOPBACK = (
    "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo".split()
)
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real images in ../shared are absent")

# Forking from a server that has imported torch saves seconds for each run.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    ["train", "timm", "torchvision", "torch._dynamo", "matplotlib.backends.backend_svg", "helpers"]
)


def make_images(folder, per_class, seed=0, classes=COLOURS, size=(40, 32)):
    """Write one folder of JPEG files per class. Each image is noise around the colour of its class."""
    rng = np.random.default_rng(seed)
    for name, colour in classes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            pixels = np.clip(rng.normal(colour, 60, (4, 5, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(folder / name / f"{number}.jpg")
    return folder


class Finished:
    """The exit status, console output and run folder of a command that has ended."""

    def __init__(self, folder, status, output):
        self.folder, self.status, self.output = folder and Path(folder), status, output

    def expect(self, status):
        assert status is None or self.status == status, f"status {self.status}:\n{self.output}"
        return self

    def checkpoint(self, name="latest.pth"):
        return torch.load(self.folder / name, weights_only=True)

    @property
    def weights(self):
        return self.checkpoint()["state_dict"]

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def options(self):
        return yaml.safe_load((self.folder / "options.yaml").read_text())

    def column(self, name):
        """The non-empty values in a column of log.csv."""
        with open(self.folder / "log.csv") as file:
            return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def _run_forked(module, argv, env, log, prepare, renders_charts):
    from imtrain.system.errors import run_command

    os.setsid()
    os.environ.update(env)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if not renders_charts:
        Figure.draw = lambda figure, renderer: None  # imtrain still builds the charts, but the SVG stays empty.
    if prepare:
        prepare()
    sys.argv[1:] = argv
    if module in (TORCHRUN, HOROVODRUN):
        runpy.run_module(module, run_name="__main__")
    else:
        run_command(importlib.import_module(module).main)


class Started:
    """A command running in a process forked from the server. `prepare` is called in that process first."""

    renders_charts = True  # conftest.py sets this for each test file.

    def __init__(self, folder, *args, module="train", env=None, prepare=None, renders_charts=False):
        self.folder, self.log = folder, tempfile.NamedTemporaryFile("r", errors="replace")
        argv = [*map(str, args), *(["--save_dir", str(folder)] if folder else [])]
        arguments = module, argv, env or {}, self.log.name, prepare, renders_charts or self.renders_charts
        self.process = SERVER.Process(target=_run_forked, args=arguments)
        self.process.start()

    @property
    def output(self):
        return Path(self.log.name).read_text(errors="replace")

    def finish(self, status=0, timeout=120):
        self.process.join(timeout)
        hung = self.process.exitcode is None
        self.process.kill()
        assert not hung, f"still running after {timeout} s:\n{self.output}"
        return Finished(self.folder, self.process.exitcode, self.output).expect(status)


def train(folder, *args, status=0, **settings):
    """Run train.py to its end, and check its exit status unless `status` is None."""
    return Started(folder, *args, **settings).finish(status)


def in_new_process(function, *args, **kwargs):
    """Call a function in a process of its own, for tests that change or inspect process-wide state."""
    with ProcessPoolExecutor(1, SERVER) as pool:
        return pool.submit(function, *args, **kwargs).result()


def tool(name, *args, status=0):
    """Run `python -m imtrain.NAME`."""
    return train(None, *args, module=f"imtrain.{name}", status=status)


def refusal(folder, *args, **settings):
    """Run a command that must fail without a traceback, and return its single error line."""
    run = train(folder, *args, status=None, **settings)
    errors = [line for line in run.output.splitlines() if line.startswith("error: ")]
    assert run.status in (1, 2) and len(errors) == 1 and "Traceback" not in run.output, run.output
    return errors[0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def require(launcher):
    """Skip the test if the launcher is not installed, or fail it if IMTRAIN_REQUIRE_LAUNCHERS is set."""
    missing = []
    if "horovod" in launcher and importlib.util.find_spec("horovod") is None:
        missing.append("Horovod (launch/install_horovod.sh)")
    if launcher == "mpich" and shutil.which("mpiexec.mpich") is None:
        missing.append("MPICH")
    if "mpi" in launcher and launcher != "mpich" and shutil.which("mpirun") is None:
        missing.append("Open MPI")
    if missing:
        (pytest.fail if os.environ.get("IMTRAIN_REQUIRE_LAUNCHERS") else pytest.skip)(f"needs {', '.join(missing)}")


def execute(command, folder=None, status=0, env=None, cwd=None):
    """Run any command in a subprocess. A new Python process takes seconds to import torch, so prefer `train`."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=LAUNCHER_TIMEOUT,
    )
    return Finished(folder, done.returncode, done.stdout).expect(status)


def start_by_hand(folders, *args, env=None, prepare=None):
    """Start one rank for each folder, with --world-size and --rank."""
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | (env or {})
    return [
        Started(
            folder,
            *args,
            "--world-size",
            len(folders),
            "--rank",
            rank,
            env=env | {"TEST_RANK": str(rank)},
            prepare=prepare,
        )
        for rank, folder in enumerate(folders)
    ]


@contextlib.contextmanager
def horovod_environments(ranks):
    """Run horovodrun's rendezvous server, and yield the environment that horovodrun would give to each rank."""
    from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
    from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
    from horovod.runner.http.http_server import RendezvousServer

    slots, server = get_host_assignments(parse_hosts(f"localhost:{ranks}"), ranks), RendezvousServer()
    common = create_run_env_vars("127.0.0.1", ["lo"], str(server.start()))
    try:
        server.init(slots)
        yield [common | create_slot_env_vars(slot) for slot in slots]
    finally:
        server.stop()


@contextlib.contextmanager
def forked_ranks(launcher, ranks, folder, *args, env=None, prepare=None):
    """Fork the ranks from the server, with the back end of torch.distributed ("hand") or of Horovod ("horovod")."""
    require(launcher)
    with contextlib.ExitStack() as stack:
        if launcher == "hand":
            started = start_by_hand([folder] * ranks, *args, env=env, prepare=prepare)
        else:
            environments = stack.enter_context(horovod_environments(ranks))
            started = [Started(folder, *args, env=each | (env or {}), prepare=prepare) for each in environments]
        for rank in started:
            stack.callback(rank.process.kill)
        yield started


def launch(launcher, ranks, folder, *args, status=0, env=None):
    """Run train.py with several ranks. "hand" and "horovod" use no launcher, and are many times faster."""
    require(launcher)
    if launcher == "alone":
        return train(folder, *args, status=status, env=env)
    if launcher in ("hand", "horovod"):
        with forked_ranks(launcher, ranks, folder, *args, env=env) as started:
            runs = [rank.finish(status) for rank in started]
        return Finished(folder, min(abs(run.status) for run in runs), "".join(run.output for run in runs))
    if launcher == "mpirun":
        mpirun = ["mpirun", "-np", ranks, *OPEN_MPI_ON_LOOPBACK, "--bind-to", "none", sys.executable]
        return execute([*mpirun, ROOT / "train.py", *args, "--save_dir", folder], folder, status, env)
    horovodrun = [HOROVODRUN, "-np", ranks, "--network-interface", "lo"]
    module, *flags = {
        "torchrun": [TORCHRUN, "--nproc-per-node", ranks, "--master-port", free_port()],
        "horovod-gloo": [*horovodrun, "--gloo", sys.executable],
        "horovod-mpi": [*horovodrun, "--mpi", "--mpi-args=--oversubscribe", sys.executable],
    }[launcher]
    # These launchers import torch too, so they are forked. The ranks that they start are new processes.
    started = Started(folder, *flags, ROOT / "train.py", *args, module=module, env=os.environ | (env or {}))
    return started.finish(status, LAUNCHER_TIMEOUT)


def events(*items):
    """The environment that makes `nets.Net` carry out these actions."""
    return {"TEST_EVENTS": " ".join(items)}


class Pause:
    """Holds a rank in the forward pass of a training batch. The rank creates a file and waits until it is deleted."""

    def __init__(self, file):
        self.file = file

    def at(self, batch, rank=0):
        """The environment for the run."""
        return events(f"train:{batch}:pause:{rank}") | {"TEST_PAUSE": str(self.file)}

    def wait(self):
        wait_until(self.file.exists)

    def release(self):
        self.file.unlink(missing_ok=True)


def difference(first, second):
    """The largest absolute difference between two state dicts."""
    assert first.keys() == second.keys()
    return max((first[name].double() - second[name].double()).abs().max().item() for name in first)


def inputs_seen(folder, *args, phase="train", **settings):
    """Train, and return the run and the batches that its model received."""
    spy = Path(tempfile.mkdtemp(dir=folder.parent))
    run = train(folder, *args, env={"TEST_SPY": str(spy)}, **settings)
    return run, [torch.load(file) for file in sorted(spy.glob(f"{phase}-*"))]


def torchvision_batch(folder, size=16, resized=18, interpolation=2, mean=MEAN, std=STD):
    """The images and labels of a folder, after torchvision's evaluation transform."""
    steps = [transforms.Resize(resized, interpolation), transforms.CenterCrop(size), transforms.ToTensor()]
    images, labels = zip(*torchvision.datasets.ImageFolder(folder, transforms.Compose(steps)), strict=True)
    return (torch.stack(images) - mean) / std, torch.tensor(labels)


def curves(run):
    """Every (tag, step, value) in the TensorBoard files, with timings set to zero."""
    files = sorted((run.folder / "tensorboard").iterdir())
    found = [
        (v.tag, e.step, v.simple_value)
        for f in files
        for e in LegacyEventFileLoader(str(f)).Load()
        for v in e.summary.value
    ]
    return [(tag, step, 0 if tag.endswith(("time", "per_s", "wait")) else value) for tag, step, value in found]


def wait_until(condition):
    """Poll until the condition is true. The deadline only keeps a broken test from hanging."""
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.0005)


def log_generated_code():
    torch._logging.set_logs(output_code=True)


def hide_horovod():
    sys.modules["horovod"] = None


def have_no_locks():
    """Make file locks fail, as on a Lustre mount without the flock option."""

    def audit(event, arguments):
        if event in ("fcntl.lockf", "fcntl.flock"):
            raise OSError(errno.ENOSYS, "Function not implemented")

    sys.addaudithook(audit)


def hang_the_first_child():
    """Make the first forked child hang, as it would on a lock that another thread held during the fork."""
    forks = []
    os.register_at_fork(before=lambda: forks.append(1), after_in_child=lambda: len(forks) == 1 and time.sleep(1000))


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))


class Copy:
    """A copy of the code, to edit and run as a user would."""

    def __init__(self, root):
        self.root = root
        shutil.copytree(ROOT / "imtrain", root / "imtrain")
        for script in ROOT.glob("*.py"):
            shutil.copy(script, root)

    def edit(self, file, old, new):
        text = (self.root / file).read_text()
        assert text.count(old) == 1, f"{file} has this {text.count(old)} times:\n{old}"
        (self.root / file).write_text(text.replace(old, new))

    def train(self, folder, *args, status=0, env=None):
        return execute([sys.executable, "train.py", *args, "--save_dir", folder], folder, status, env, self.root)


def saved_as(source, folder, convert, suffix=".tif", mode="L"):
    """Copy a data set to another image format, applying `convert` to each image's array."""
    for file in source.rglob("*.jpg"):
        (path := folder / file.relative_to(source).with_suffix(suffix)).parent.mkdir(parents=True, exist_ok=True)
        values = convert(np.asarray(Image.open(file).convert(mode)))
        if suffix == ".tif":
            tifffile.imwrite(path, values, photometric="rgb" if mode == "RGB" else None)
        else:
            imagecodecs.imwrite(path, values)
    return folder


def sides(folder):
    """Read split.csv into a dict from path to split."""
    with open(folder / "split.csv") as file:
        return {row["path"]: row["split"] for row in csv.DictReader(file)}


def be_impatient():
    """Shorten the time for which failed reads are retried."""
    from imtrain.system import files

    files.OUTAGE_SECONDS = files.MISSING_FILE_SECONDS = 0.3


def fail_to_read_best_once():
    """Make the first read of best.pth fail, as it might on a network disk."""
    failed = []

    def audit(event, arguments):
        if event == "open" and str(arguments[0]).endswith("/best.pth") and not failed:
            failed.append(print("failed once", flush=True))
            raise OSError(errno.EIO, "Input/output error")

    sys.addaudithook(audit)


def load(*args):
    """Load the data that a new run with these flags would use."""
    return training_data(parse_cmd_options(list(map(str, args))), DataHistory())


def read_list(file, root, **flags):
    return lists.read_list(file, Tree(root), root, data_options(**flags), "train")["train"]


def contents(split):
    return dict(zip(map(split.name, range(len(split))), split.label_texts(), strict=True))


def put_images(root, *names):
    """Write a different noise image under each name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(zlib.crc32(str(root / name).encode())).integers(256, size=(8, 8, 3))
        Image.fromarray(noise.astype(np.uint8)).save(root / name)


def put_text(file, *lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(lines) + "\n")
    return file


def rows_of(file):
    with open(file, newline="") as lines:
        return list(csv.DictReader(lines))
