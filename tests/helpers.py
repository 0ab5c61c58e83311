"""Start real runs, alone or under real launchers, and read what they leave."""

import csv
import errno
import importlib
import importlib.util
import json
import multiprocessing
import os
import resource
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
OPEN_MPI_ON_LOOPBACK = (
    "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo".split()
)
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the real images in ../shared are absent")

# Forking from a server that has imported torch saves seconds for each run.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["train", "timm", "torchvision", "torch._dynamo", "matplotlib.figure", "helpers"])


def make_images(folder, per_class, seed=0, classes=COLOURS, size=(40, 32)):
    rng = np.random.default_rng(seed)
    for name, colour in classes.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            pixels = np.clip(rng.normal(colour, 60, (4, 5, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(folder / name / f"{number}.jpg")
    return folder


class Finished:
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
        with open(self.folder / "log.csv") as file:
            return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def _command(module, argv, env, log, prepare):
    from imtrain.system.errors import run_command

    os.setsid()
    os.environ.update(env)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    sys.argv[1:] = argv
    run_command(importlib.import_module(module).main)


class Started:
    def __init__(self, folder, *args, module="train", env=None, prepare=None):
        self.folder, self.log = folder, tempfile.NamedTemporaryFile("r", errors="replace")
        argv = [*map(str, args), *(["--save_dir", str(folder)] if folder else [])]
        self.process = SERVER.Process(target=_command, args=(module, argv, env or {}, self.log.name, prepare))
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
    return Started(folder, *args, **settings).finish(status)


def in_new_process(function, *args, **kwargs):
    """For a test that changes the state of its process, or looks at it."""
    with ProcessPoolExecutor(1, SERVER) as pool:
        return pool.submit(function, *args, **kwargs).result()


def tool(name, *args, status=0):
    return train(None, *args, module=f"imtrain.{name}", status=status)


def refusal(folder, *args, **settings):
    """The one line that a refused command prints about its error."""
    run = train(folder, *args, status=None, **settings)
    errors = [line for line in run.output.splitlines() if line.startswith("error: ")]
    assert run.status in (1, 2) and len(errors) == 1 and "Traceback" not in run.output, run.output
    return errors[0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def require(launcher):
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
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=280,
    )
    return Finished(folder, done.returncode, done.stdout).expect(status)


def start_by_hand(folders, *args, env=None, prepare=None):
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


def launch(launcher, ranks, folder, *args, status=0, env=None):
    require(launcher)
    if launcher == "alone":
        return train(folder, *args, status=status, env=env)
    if launcher == "hand":
        runs = [started.finish(status) for started in start_by_hand([folder] * ranks, *args, env=env)]
        return Finished(folder, min(abs(run.status) for run in runs), "".join(run.output for run in runs))
    python = [sys.executable]
    horovodrun = [*python, "-m", "horovod.runner.launch", "-np", ranks, "--network-interface", "lo"]
    start = {
        "torchrun": [*python, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-port", free_port()],
        "horovod-gloo": [*horovodrun, "--gloo", *python],
        "horovod-mpi": [*horovodrun, "--mpi", "--mpi-args=--oversubscribe", *python],
        "mpirun": ["mpirun", "-np", ranks, *OPEN_MPI_ON_LOOPBACK, "--bind-to", "none", *python],
    }[launcher]
    return execute([*start, ROOT / "train.py", *args, "--save_dir", folder], folder, status, env)


def events(*items):
    return {"TEST_EVENTS": " ".join(items)}


def difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name].double() - second[name].double()).abs().max().item() for name in first)


def inputs_seen(folder, *args, phase="train", **settings):
    """The run, and the batches that its model was given."""
    spy = Path(tempfile.mkdtemp(dir=folder.parent))
    run = train(folder, *args, env={"TEST_SPY": str(spy)}, **settings)
    return run, [torch.load(file) for file in sorted(spy.glob(f"{phase}-*"))]


MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


def torchvision_batch(folder, size=16, resized=18, interpolation=2, mean=MEAN, std=STD):
    view = [transforms.Resize(resized, interpolation), transforms.CenterCrop(size), transforms.ToTensor()]
    images, labels = zip(*torchvision.datasets.ImageFolder(folder, transforms.Compose(view)), strict=True)
    return (torch.stack(images) - mean) / std, torch.tensor(labels)


def curves(run):
    """Every point in the event files, less the times."""
    files = sorted((run.folder / "tensorboard").iterdir())
    found = [
        (v.tag, e.step, v.simple_value)
        for f in files
        for e in LegacyEventFileLoader(str(f)).Load()
        for v in e.summary.value
    ]
    return [(tag, step, 0 if tag.endswith(("time", "per_s", "wait")) else value) for tag, step, value in found]


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def log_generated_code():
    torch._logging.set_logs(output_code=True)


def hide_horovod():
    sys.modules["horovod"] = None


def have_no_locks():
    """As on a Lustre mount without its flock option."""

    def audit(event, arguments):
        if event in ("fcntl.lockf", "fcntl.flock"):
            raise OSError(errno.ENOSYS, "Function not implemented")

    sys.addaudithook(audit)


def hang_the_first_child():
    """As a lock would that another thread held during the fork."""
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
    """A copy of a data set, with each image's array converted."""
    for file in source.rglob("*.jpg"):
        (path := folder / file.relative_to(source).with_suffix(suffix)).parent.mkdir(parents=True, exist_ok=True)
        values = convert(np.asarray(Image.open(file).convert(mode)))
        if suffix == ".tif":
            tifffile.imwrite(path, values, photometric="rgb" if mode == "RGB" else None)
        else:
            imagecodecs.imwrite(path, values)
    return folder


def sides(folder):
    """split.csv, as the split of each path."""
    with open(folder / "split.csv") as file:
        return {row["path"]: row["split"] for row in csv.DictReader(file)}


def be_impatient():
    from imtrain.system import files as retrying

    retrying.OUTAGE_SECONDS = retrying.MISSING_FILE_SECONDS = 0.3


def fail_to_read_best_once():
    """As a network disk would."""
    failed = []

    def audit(event, arguments):
        if event == "open" and str(arguments[0]).endswith("/best.pth") and not failed:
            failed.append(print("failed once", flush=True))
            raise OSError(errno.EIO, "Input/output error")

    sys.addaudithook(audit)


def load(*args):
    """A new run's data, without starting a run."""
    return training_data(parse_cmd_options(list(map(str, args))), DataHistory())


def read_list(file, root, **flags):
    return lists.read_list(file, Tree(root), root, data_options(**flags), "train")["train"]


def contents(split):
    return dict(zip(map(split.name, range(len(split))), split.label_texts(), strict=True))


def put_images(root, *names):
    """Each of another noise."""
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
