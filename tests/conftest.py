"""The environment of the tests, and the fixtures that they share."""

import compileall
import os
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# Set before torch is imported, here and in every process that the tests start.
os.environ.setdefault("TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
CACHE = tempfile.TemporaryDirectory(prefix="imtrain-tests-")
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    IMTRAIN_CACHE=CACHE.name,
    TORCHINDUCTOR_CACHE_DIR=f"{CACHE.name}/inductor",  # The default cache may hold kernels from other runs.
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(HERE.parent), str(HERE), os.environ.get("PYTHONPATH")])),
)

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import NET, ROOT, Pause, make_images, train  # noqa: E402
from nets import Net  # noqa: E402


def pytest_sessionstart():
    """Compile the source once. With PYTHONDONTWRITEBYTECODE set, every subprocess would compile it again."""
    compileall.compile_dir(ROOT, maxlevels=0, quiet=2)
    compileall.compile_dir(ROOT / "imtrain", quiet=2)


@pytest.fixture(scope="module", autouse=True)
def charts_only_where_needed(request):
    """Rendering the report's charts takes a third of a short run, so only test files that read a report pay for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("helpers.Started.renders_charts", "report.html" in request.path.read_text())
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Three classes that differ in colour: 45 training and 21 validation images."""
    root = tmp_path_factory.mktemp("data")
    make_images(root / "train", 15)
    make_images(root / "val", 7, seed=1)
    return root


@pytest.fixture(scope="session")
def base(data):
    """The flags for a run of four updates in fp32, with random crops and flips."""
    sizes = ["--input_image_size", 16, "--crop", "resized", "--batch_size", 12, "--epochs", 1]
    return [
        "--data_dir",
        data,
        "--arch",
        NET,
        *sizes,
        "--optimizer",
        "sgd",
        "--lr",
        0.05,
        "--precision",
        "fp32",
        "--workers_per_gpu",
        1,
    ]


@pytest.fixture(scope="session")
def trained(base, tmp_path_factory):
    """A finished run, for tests that only read it."""
    return train(tmp_path_factory.mktemp("trained"), *base, "--epochs", 4, "--ema", renders_charts=True)


@pytest.fixture
def out(tmp_path):
    """A run folder that does not exist yet."""
    return tmp_path / "run"


@pytest.fixture
def pause(tmp_path):
    """Holds a run at a chosen batch, at most until the test ends."""
    yield (pause := Pause(tmp_path / "paused"))
    pause.release()


@pytest.fixture
def start(tmp_path):
    """A model, and the flags that start a run from its weights with the defaults for training from scratch."""
    torch.manual_seed(1)
    model = Net(3)
    torch.save(model.state_dict(), tmp_path / "start.pth")
    return model, ["--load_parameters_from", tmp_path / "start.pth", "--recipe", "scratch"]
