"""The CUDA branches, on simulated GPUs. Their arithmetic is the CPU's, so they must give the CPU's numbers."""

import csv
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import simulated_cuda
import torch
from helpers import MODELS, NET, difference, events, in_new_process, start_by_hand, train
from simulated_cuda import simulate

import imtrain


def use_gpus(count, **properties):
    """Other programs use GPU 0, so of two, imtrain takes GPU 1, which is not a new thread's current one."""
    simulate(count, **properties)
    simulated_cuda.machine.allocated[0] += 1000


@pytest.fixture(params=[1, 2], ids=["one GPU", "two GPUs"])
def gpus(request):
    return partial(use_gpus, request.param)


def assert_same_run(run, wanted):
    assert "Device: cuda" in run.output and difference(run.weights, wanted.weights) < 1e-5
    assert run.result == pytest.approx(wanted.result, abs=1e-4)


@pytest.mark.parametrize(
    "more",
    [
        "--mixup --cutmix --random_erase --ema --grad_clip 0.5 --label_smoothing --class_weights",
        "--multi_label --optimizer adamw --lr 0.001 --batches_per_allreduce 2 --zero_head --input_image_size 16x24",
        "--optimizer lamb --lr 0.01 --progressive_resize 8 --freeze 1 --load_parameters_from {best}",
    ],
    ids=["mixing", "multi-label", "fine-tuning"],
)
def test_training(base, trained, gpus, tmp_path, more):
    flags = [*base, "--epochs", 2, *more.format(best=trained.folder / "best.pth").split()]
    run = train(tmp_path / "gpu", *flags, prepare=gpus)
    assert_same_run(run, train(tmp_path / "cpu", *flags))
    assert f"Device: cuda:{gpus.args[0] - 1}" in run.output


@pytest.mark.parametrize("precision", ["--precision bf16", "--fp16", "--apex --apex_opt_level O2"])
def test_a_failed_update_is_skipped_in_each_precision(base, tmp_path, precision):
    flags = [*base, "--precision", "auto", *precision.split(), *["--apex_loss_scale", 128] * ("bf16" not in precision)]
    planted = events("train:1:overflow:0")
    run = train(tmp_path / "gpu", *flags, env=planted, prepare=partial(use_gpus, 2))
    assert run.column("skipped_updates") == [1]
    assert difference(run.weights, train(tmp_path / "cpu", *base, env=planted).weights) < 0.02


def test_a_resume_is_exact_and_may_change_the_device(base, gpus, tmp_path):
    flags = [*base, "--epochs", 2, "--ema", "--mixup", "--model_kwargs", "dropout=0.3", "--auto_resume"]
    whole = train(tmp_path / "whole", *flags, prepare=gpus)
    train(tmp_path / "parts", *flags, prepare=gpus, status=75, env=events("train:2:SIGTERM:0"))
    assert difference(train(tmp_path / "parts", *flags, prepare=gpus).weights, whole.weights) == 0
    assert train(tmp_path / "parts", *flags, "--epochs", 3).column("epoch") == [0, 1, 2]
    assert train(tmp_path / "parts", *flags, "--epochs", 4, prepare=gpus).column("epoch") == [0, 1, 2, 3]


def test_distillation(base, trained, gpus, tmp_path):
    flags = [*base, "--teacher_arch", NET, "--teacher_load_parameters_from", trained.folder / "best.pth"]
    flags += ["--teacher_feature_weight", 1, "--target_downsample_ratio", 2, "--input_image_size", 12]
    assert_same_run(train(tmp_path / "gpu", *flags, prepare=gpus), train(tmp_path / "cpu", *flags))


def test_evaluation(trained, gpus, out):
    run = train(
        out, "--evaluate_only", "--load_parameters_from", trained.folder / "latest.pth", "--arch", NET, prepare=gpus
    )
    assert "Device: cuda" in run.output and run.result["loss"] == pytest.approx(trained.result["loss"], abs=1e-6)


@pytest.mark.parametrize(
    ("capability", "more", "wanted"),
    [((8, 0), [], "bf16"), ((7, 0), [], "fp32"), ((7, 0), ["--precision", "bf16"], "bf16")],
)
def test_evaluation_inherits_bf16_only_where_the_hardware_has_it(trained, tmp_path, out, capability, more, wanted):
    torch.save(trained.checkpoint() | {"precision": "bf16"}, tmp_path / "bf16.pth")
    flags = ["--evaluate_only", "--load_parameters_from", tmp_path / "bf16.pth", "--arch", NET, *more]
    assert train(out, *flags, prepare=partial(simulate, 1, capability=capability)).options["precision"] == wanted


def test_two_ranks_take_a_gpu_each(base, tmp_path):
    flags = [*base, "--independent_training"]
    for started in start_by_hand([tmp_path / "gpus"] * 2, *flags, prepare=partial(simulate, 2)):
        started.finish()
    for rank in 0, 1:
        assert f"Device: cuda:{rank}" in (tmp_path / f"gpus/rank{rank}/train.log").read_text()


def test_auto_batch_size(base, gpus, out):
    options = train(out, *base, "--auto_batch_size", prepare=gpus).options
    assert options["micro_batch"] == options["effective_batch"] == 12


def test_memory_that_cannot_be_pinned_only_costs_speed(base, tmp_path):
    run = train(tmp_path / "gpu", *base, prepare=partial(simulate, 1, can_pin=False))
    assert_same_run(run, train(tmp_path / "cpu", *base))


def host_waits(**options):
    use_gpus(1)
    imtrain.train(**options)
    return simulated_cuda.machine.host_waits


def test_the_host_does_not_wait_for_the_gpu_inside_a_step(data, tmp_path):
    options = {"data_dir": data, "arch": NET, "input_image_size": 16, "epochs": 1, "fp16": True, "apex_loss_scale": 128}
    options |= {"mixup": True, "cutmix": True, "random_erase": True, "ema": True, "grad_clip": 1}
    few, many = (in_new_process(host_waits, **options, batch_size=n, save_dir=tmp_path / str(n)) for n in (15, 3))
    assert 0 < many == few


@pytest.fixture(scope="module")
def folds(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("folds"), *base, "--num_cv_folds", 3).folder


@pytest.mark.parametrize("kind", ["one model", "embeddings", "ensemble", "folds"])
def test_predict(trained, folds, data, gpus, kind):
    checkpoint = folds if kind == "folds" else trained.folder
    more = {"embeddings": ["--embeddings"], "ensemble": ["--per_class", "--mirror", "--ensemble", folds / "fold0"]}
    flags = [checkpoint, data / "val", "--arch", NET, *more.get(kind, ["--per_class"])]

    def numbers(**settings):
        _, *rows = csv.reader(train(None, *flags, module="imtrain.predict", **settings).output.splitlines())
        return [float(cell) for row in rows for cell in row[1:]]

    wanted = numbers()
    assert len(wanted) >= 63 and numbers(prepare=gpus) == pytest.approx(wanted, abs=1e-5)


def test_export(trained, gpus, tmp_path):
    train(None, trained.folder, tmp_path / "gpu.safetensors", module="imtrain.export", prepare=gpus)
    train(None, trained.folder, tmp_path / "gpu.onnx", "--arch", NET, module="imtrain.export", prepare=gpus)
    import onnxruntime
    import safetensors.torch

    model, images = imtrain.load(trained.folder, NET).module, torch.randn(3, 3, 16, 16, generator=torch.Generator())
    assert difference(safetensors.torch.load_file(tmp_path / "gpu.safetensors"), model.state_dict()) == 0
    [logits] = onnxruntime.InferenceSession(tmp_path / "gpu.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-4, rtol=0)


def predict_with_two_models(checkpoint, files):
    use_gpus(2)
    first, second = imtrain.load(checkpoint, NET), imtrain.load(checkpoint, NET)
    with ThreadPoolExecutor(1) as thread:
        answers = [first.predict(files), second.predict(files), thread.submit(first.predict, files).result()]
    return [str(first.device), str(second.device)], torch.cuda.current_device(), [each.tolist() for each in answers]


def test_models_on_two_gpus_predict_from_any_thread_and_leave_the_current_device(trained, data):
    files = sorted(data.glob("val/*/*"))
    devices, current, answers = in_new_process(predict_with_two_models, trained.folder, files)
    assert (devices, current) == (["cuda:1", "cuda:0"], 0)
    torch.testing.assert_close(
        torch.tensor(answers), imtrain.load(trained.folder, NET).predict(files).expand(3, -1, -1)
    )


def load_on_each_device(checkpoint, file):
    simulate(2)
    torch.cuda.set_device(1)
    models = [imtrain.load(checkpoint, NET, name) for name in ("cpu", "cuda", "cuda:0", 0, torch.device("cuda", 1))]
    assert all(model.predict(file).shape == (1, 3) for model in models)
    for name in "cuda:2", "gpu", "meta":
        with pytest.raises(imtrain.UserError):
            imtrain.load(checkpoint, NET, device=name)
    return [str(next(model.module.parameters()).device) for model in models], torch.cuda.current_device()


def test_load_takes_a_device_as_torch_does(trained, data):
    found = in_new_process(load_on_each_device, trained.folder, data / "val/red/0.jpg")
    assert found == (["cpu", "cuda:1", "cuda:0", "cuda:0", "cuda:1"], 1)


def current_device_after_training(**options):
    use_gpus(2)
    imtrain.train(**options)
    return torch.cuda.current_device()


def test_training_from_python_leaves_the_current_device(data, out):
    options = {"data_dir": data, "arch": NET, "input_image_size": 16, "epochs": 1, "save_dir": out}
    assert in_new_process(current_device_after_training, **options) == 0
    assert "Device: cuda:1" in (out / "train.log").read_text()


# The simulation can fail


@pytest.mark.parametrize(("count", "device"), [(1, "cpu"), (2, "cuda:0")])
def test_a_planted_mix_of_devices_is_found(base, out, count, device):
    flags = [*base, "--arch", f"{MODELS}:MixesDevices", "--model_kwargs", f"device={device}"]
    assert (
        "Expected all tensors to be on the same device"
        in train(out, *flags, prepare=partial(use_gpus, count), status=1).output
    )
    if device == "cpu":
        train(out, *flags)


def forget_to_wait_for_copies():
    use_gpus(1)
    simulated_cuda.Stream.wait_stream = lambda self, other: None


def test_a_planted_missing_wait_is_found(base, out):
    assert "before its copy has arrived" in train(out, *base, prepare=forget_to_wait_for_copies, status=1).output
