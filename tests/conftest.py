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
    TORCHINDUCTOR_CACHE_DIR=f"{CACHE.name}/inductor",  # The usual one may hold kernels that another run has compiled.
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(HERE.parent), str(HERE), os.environ.get("PYTHONPATH")])),
)

import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import NET, make_images, train  # noqa: E402
from nets import Net  # noqa: E402


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Three classes that differ in colour: 45 training and 21 validation images."""
    root = tmp_path_factory.mktemp("data")
    make_images(root / "train", 15)
    make_images(root / "val", 7, seed=1)
    return root


@pytest.fixture(scope="session")
def base(data):
    """A run of a few updates in fp32, with random crops and flips."""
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
    return train(tmp_path_factory.mktemp("trained"), *base, "--epochs", 4, "--ema")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start(tmp_path):
    torch.manual_seed(1)
    model = Net(3)
    torch.save(model.state_dict(), tmp_path / "start.pth")
    return model, ["--load_parameters_from", tmp_path / "start.pth", "--recipe", "scratch"]
