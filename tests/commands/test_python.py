"""imtrain.train() and imtrain.load(), as a program or a notebook calls them."""

import contextlib
import csv
import io
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import matplotlib
import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from helpers import NET, Finished, difference, execute, free_port, in_new_process, tool, torchvision_batch, train
from nets import Net
from PIL import Image

import imtrain


@pytest.fixture
def keywords(data):
    sizes = {"input_image_size": 16, "crop": "resized", "batch_size": 12, "epochs": 1}
    return {
        "data_dir": data,
        "arch": NET,
        "optimizer": "sgd",
        "lr": 0.05,
        "precision": "fp32",
        "workers_per_gpu": 1,
        **sizes,
    }


def test_a_call_is_the_command_and_a_second_call_works(base, keywords, tmp_path):
    command = train(tmp_path / "command", *base, "--mixup")
    for name in "first", "second", "first":  # The last finds its run finished.
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            result = imtrain.train(**keywords, mixup=True, save_dir=tmp_path / name)
        run = Finished(tmp_path / name, 0, shown.getvalue())
        assert result == run.result == command.result and difference(run.weights, command.weights) == 0
    assert "already finished" in run.output and (tmp_path / "second/train.log").read_text().count("epoch 1/1 done") == 1


def test_evaluation_and_folds_return_their_result_files(keywords, trained, tmp_path):
    weights = {"evaluate_only": True, "load_parameters_from": trained.folder / "best.pth"}
    for name, more in ("scored", weights), ("folds", {"num_cv_folds": 2}):
        result = imtrain.train(**keywords, **more, save_dir=tmp_path / name)
        assert result == json.loads((tmp_path / name / "result.json").read_text())


def process_state():
    logger, process = logging.getLogger("imtrain"), psutil.Process()
    # matplotlib keeps the fonts that it has used open, for any program.
    open_files, fonts = sorted(file.path for file in process.open_files()), matplotlib.get_data_path()
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "generators": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "cudnn": torch.backends.cudnn.benchmark,
        "logging": (logger.handlers[:], logger.level, logger.propagate, logging.raiseExceptions),
        "pillow": Image.MAX_IMAGE_PIXELS,
        "variables": {name: value for name, value in os.environ.items() if not name.startswith("TORCHINDUCTOR")},
        "modules": [sys.modules.get(name) for name in ("train", "utils", "global_utils")],
        "left over": (process.children(), [path for path in open_files if not path.startswith(fonts)]),
        "threads": [thread.name for thread in threading.enumerate() if not thread.daemon],
    }


def check_that_the_process_is_left_as_it_was(keywords, out, fails):
    sys.modules["utils"] = types.ModuleType("the user's own")
    del os.environ["OMP_NUM_THREADS"]
    with torch.no_grad():
        before = process_state()
        with pytest.raises(imtrain.UserError) if fails else contextlib.nullcontext():
            imtrain.train(**keywords, save_dir=out)
            imtrain.load(out / "best.pth", NET).predict([Image.new("RGB", (9, 9))] * 40)
        changed = {name: (before[name], now) for name, now in process_state().items() if now != before[name]}
        assert not changed and before["pillow"], changed


@pytest.mark.parametrize("more", [{}, {"deterministic": True}, {"lr": 1e38, "wd": 1e9}])
def test_the_process_is_left_as_it_was(keywords, out, more):
    in_new_process(check_that_the_process_is_left_as_it_was, keywords | more, out, "lr" in more)


def train_and_predict(keywords, out):
    result = imtrain.train(**keywords, save_dir=out)
    model, files = imtrain.load(out, NET), sorted(keywords["data_dir"].glob("*/*/*"))
    return result, model.predict(files).tolist(), model.embed(files[0]).tolist()


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def modes():
    return (
        torch.is_autocast_enabled("cpu"),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_callers_modes_change_nothing_and_stay(keywords, tmp_path, precision):
    keywords |= {"precision": precision, "epochs": 2, "mixup": True, "ema": True}
    wanted = train_and_predict(keywords, tmp_path / "plain")
    callers = [torch.autocast("cpu"), torch.autocast("cpu", enabled=False), torch.inference_mode()]
    for number, mode in enumerate([*callers, default_dtype(torch.float64), torch.device("meta")]):
        with mode:
            before = modes()
            assert train_and_predict(keywords, tmp_path / str(number)) == wanted and modes() == before


class Calls(torch.utils.data.Dataset):
    def __init__(self, *arguments):
        self.arguments = arguments

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return train_and_predict(*self.arguments)


def call_in_workers(keywords, folder):
    """After this process has used OpenMP's threads, which a forked child then waits for in vain."""
    del os.environ["OMP_NUM_THREADS"]
    torch.set_num_threads(2)
    torch.ones(1000, 1000).exp().sum()
    fork = multiprocessing.get_context("fork")
    with fork.Pool(1) as pool:
        in_pool = pool.apply_async(train_and_predict, (keywords, folder / "pool")).get(100)
    calls = Calls(keywords, folder / "loader")
    [[in_loader]] = torch.utils.data.DataLoader(
        calls, num_workers=1, collate_fn=list, multiprocessing_context=fork, timeout=100
    )
    with ProcessPoolExecutor(1, fork) as executor:
        return in_pool, in_loader, executor.submit(train_and_predict, keywords, folder / "executor").result(100)


def test_calls_work_in_the_workers_of_a_pool_and_a_data_loader(keywords, tmp_path):
    keywords |= {"epochs": 2}
    wanted = train_and_predict(keywords, tmp_path / "plain")
    assert in_new_process(call_in_workers, keywords, tmp_path) == (wanted,) * 3


def test_a_second_run_in_another_thread_is_refused_and_the_first_is_unharmed(base, keywords, tmp_path, monkeypatch):
    os.mkfifo(gate := tmp_path / "gate")
    monkeypatch.setenv("TEST_EVENTS", "train:2:shell=WAIT:0")
    monkeypatch.setenv("WAIT", f"cat {gate}")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(imtrain.train, **keywords, save_dir=tmp_path / "first")
        with open(gate, "w"), pytest.raises(imtrain.UserError, match="already running"):
            imtrain.train(**keywords, save_dir=tmp_path / "second")
    assert first.result() == train(tmp_path / "alone", *base, env={"TEST_EVENTS": ""}).result
    assert not (tmp_path / "second").exists()


def test_threads_that_share_a_model_get_their_own_embeddings(trained, data):
    model, files = imtrain.load(trained.folder, NET), [data / "val/red/0.jpg", data / "val/blue/0.jpg"]
    wanted, both_are_in_the_model = [model.embed(file) for file in files], threading.Barrier(2, timeout=100)

    def wait_for_the_other_thread(*_):
        both_are_in_the_model.wait()

    model.module.register_forward_pre_hook(wait_for_the_other_thread)
    model.module.register_forward_hook(wait_for_the_other_thread)
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(model.embed, files), wanted))


@pytest.mark.parametrize(
    ("more", "message"),
    [({"epoch": 3}, "Did you mean epochs?"), ({"epochs": 0}, "at least 1"), ({"data_dir": "/none"}, "no folder")],
)
def test_bad_input_is_an_exception(keywords, out, more, message):
    with pytest.raises(imtrain.UserError, match=message):
        imtrain.train(**keywords | more, save_dir=out)
    assert not out.exists()


@pytest.mark.parametrize(("name", "raised"), [("SIGINT", KeyboardInterrupt), ("SIGTERM", imtrain.Stopped)])
def test_a_signal_saves_and_raises_and_the_next_call_continues(
    base, keywords, tmp_path, out, monkeypatch, name, raised
):
    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setenv("TEST_EVENTS", f"train:2:{name}:0")
        imtrain.train(**keywords, save_dir=out, auto_resume=True)
    assert torch.load(out / "latest.pth")["training"]["progress"]["position"] == 24
    assert imtrain.train(**keywords, save_dir=out, auto_resume=True) == train(tmp_path / "whole", *base).result


def test_a_call_from_a_thread(base, keywords, tmp_path, out):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(imtrain.train, **keywords, save_dir=out).result() == train(tmp_path / "whole", *base).result


def test_two_calls_under_torchrun(keywords, tmp_path):
    call = f"imtrain.train(**{keywords | {'data_dir': str(keywords['data_dir'])}}, save_dir=name)"
    (tmp_path / "twice.py").write_text(
        f"import imtrain\nfirst, second = [{call} for name in 'ab']\nassert first == second"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    assert execute([*torchrun, "twice.py"], tmp_path / "b", cwd=tmp_path).options["ranks"] == 2


@pytest.fixture(scope="module")
def model(trained):
    return imtrain.load(trained.folder / "latest.pth", NET)


def test_predict_and_embed_agree_with_plain_torch_and_the_command(model, trained, data, tmp_path):
    files, plain = sorted(data.glob("val/*/*")), Net(3).eval()
    plain.load_state_dict(trained.weights)
    images, labels = torchvision_batch(data / "val")
    probabilities = model.predict(files)
    assert model.classes == ["blue", "green", "red"] and not probabilities.requires_grad
    torch.testing.assert_close(probabilities, plain(images).softmax(1), atol=2e-3, rtol=0)
    torch.testing.assert_close(model.embed(files), plain.second(plain.first(images)).mean((2, 3)), atol=5e-3, rtol=0)
    assert F.nll_loss(probabilities.log(), labels).item() == pytest.approx(trained.result["loss"], abs=1e-6)
    output = tool("predict", trained.folder / "latest.pth", data / "val", "--arch", NET).output
    listed = [float(row["probability"]) for row in csv.DictReader(output.splitlines())]
    assert listed == pytest.approx(probabilities.amax(1).tolist(), abs=1e-6)


def test_every_form_of_an_image_gives_the_same_row(model, data, tmp_path):
    upright = Image.open(data / "val/red/0.jpg")
    exif = Image.Exif()
    exif[0x112] = 6
    upright.rotate(90, expand=True).save(file := tmp_path / "turned.png", exif=exif)
    array = np.array(upright)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    forms = [file, str(file), Image.open(file), upright.convert("RGBA"), array, array / 255, tensor, tensor / 255]
    wanted = model.predict(upright)
    assert wanted.shape == (1, 3) and all(torch.equal(model.predict(form), wanted) for form in forms)
    for several in forms * 5, np.stack([array] * 3), torch.stack([tensor] * 3):
        torch.testing.assert_close(model.predict(several), wanted.expand(len(several), 3))
    assert torch.equal(model.predict(array[:, :, 0]), model.predict(upright.getchannel(0)))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("gone.jpg", "gone.jpg"),
        (np.full((9, 9, 3), -1.5), "0 and 1"),
        (np.zeros((3, 9, 9)), "channels"),
        (3, "int"),
    ],
)
def test_an_image_that_cannot_be_read_is_an_exception(model, data, image, message):
    with pytest.raises(imtrain.UserError, match=message):
        model.predict([data / "val/red/0.jpg", image])


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "mobilenetv3_small_050"])
def test_embeddings_are_timms(data, out, name):
    train(
        out,
        "--data_dir",
        data,
        "--arch",
        f"timm:{name}",
        "--input_image_size",
        32,
        "--epochs",
        1,
        "--precision",
        "fp32",
    )
    model, images = imtrain.load(out / "latest.pth"), torch.randn(2, 3, 32, 32)
    wanted = model.module.forward_head(model.module.forward_features(images), pre_logits=True)
    torch.testing.assert_close(model.embeddings(images), wanted)


def test_predictions_follow_changes_to_the_module(data, out):
    train(out, "--data_dir", data, "--arch", "timm:test_vit", "--input_image_size", 32, "--epochs", 1, "--fp16")
    file, model = data / "val/red/0.jpg", imtrain.load(out)
    assert all(weight.dtype == torch.float32 for weight in model.module.parameters()) and model.predict(file).std() > 0
    for weight in model.module.get_classifier().parameters():
        weight.data.zero_()
    torch.testing.assert_close(model.predict(file), torch.full((1, 3), 1 / 3))
