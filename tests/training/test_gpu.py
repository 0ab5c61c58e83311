"""What only a GPU can show. These skip without one."""

import os
import shutil
import sys

import pytest
from helpers import (
    ROOT,
    difference,
    events,
    execute,
    launch,
    make_images,
    train,
)

GPU = {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"], "NVIDIA_TF32_OVERRIDE": "0"}


@pytest.fixture(scope="session", autouse=True)
def gpu():
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    if not shutil.which("nvidia-smi") or execute(probe, status=None, env=GPU).status:
        pytest.skip("needs a GPU")


def on_gpu(folder, *args, status=0, env=None):
    return execute([sys.executable, ROOT / "train.py", *args, "--save_dir", folder], folder, status, GPU | (env or {}))


def test_the_gpu_trains_the_model_that_the_cpu_trains(base, tmp_path):
    flags = [*base, "--epochs", 3, "--mixup", "--cutmix", "--random_erase", "--ema", "--grad_clip", 0.5]
    run = on_gpu(tmp_path / "gpu", *flags, "--dist_mode", "single", "--gpu", 0, "--workers_per_gpu", 4)
    assert "Device: cuda:0" in run.output
    assert difference(run.weights, train(tmp_path / "cpu", *flags).weights) < 1e-4


@pytest.mark.parametrize("flags", ["--precision bf16", "--fp16", "--apex_opt_level O2", "--apex_opt_level O3"])
def test_a_failed_first_update_is_skipped_in_each_precision(base, tmp_path, flags):
    planted = events("train:1:overflow:0", "train:3:nan:0")
    flags = flags.split() + ["--apex"] * ("apex" in flags) + ["--apex_loss_scale", 128] * ("bf16" not in flags)
    run = on_gpu(tmp_path / "gpu", *base, "--precision", "auto", *flags, env=planted)
    assert run.column("skipped_updates") == [2]
    assert difference(run.weights, train(tmp_path / "cpu", *base, env=planted).weights) < 0.02


def test_a_deterministic_run_resumes_bit_for_bit(base, trained, tmp_path):
    teacher = ["--teacher_arch", trained.options["arch"], "--teacher_load_parameters_from", trained.folder / "best.pth"]
    teacher += ["--teacher_feature_weight", 1, "--target_downsample_ratio", 2, "--teacher_input_image_size", 24]
    flags = [*base, *teacher, "--precision", "bf16", "--deterministic", "--epochs", 2, "--mixup", "--ema"]
    flags += ["--model_kwargs", "dropout=0.3", "--auto_resume"]
    whole = on_gpu(tmp_path / "whole", *flags)
    on_gpu(tmp_path / "parts", *flags, status=75, env=events("train:2:SIGTERM:0"))
    assert difference(on_gpu(tmp_path / "parts", *flags).weights, whole.weights) == 0


def test_the_step_never_waits_for_the_gpu(base, tmp_path):
    """torch warns of each wait. Their number must not grow with the number of updates."""
    script = "import sys, torch, warnings, train; warnings.simplefilter('always'); "
    script += "torch.cuda.set_sync_debug_mode('warn'); train.main(sys.argv[1:])"
    waits = []
    for batch in (15, 3):
        flags = [*base, "--precision", "fp16", "--mixup", "--cutmix", "--random_erase", "--ema", "--grad_clip", 1]
        flags += ["--label_smoothing", "--batch_size", batch, "--save_dir", tmp_path / str(batch)]
        waits.append(execute([sys.executable, "-c", script, *flags], env=GPU).output.count("synchronizing CUDA"))
    assert 0 < waits[1] <= waits[0]


@pytest.mark.parametrize("more", ["--progressive_resize 8", "--batches_per_allreduce 2"])
def test_a_compiled_step_gives_the_eager_weights(base, trained, tmp_path, more):
    teacher = ["--teacher_arch", trained.options["arch"], "--teacher_load_parameters_from", trained.folder / "best.pth"]
    teacher += ["--teacher_feature_weight", 1, "--target_downsample_ratio", 2]
    flags = [*base, *teacher, "--epochs", 3, "--mixup", "--cutmix", "--random_erase", "--ema", *more.split()]
    compiled = on_gpu(tmp_path / "gpu", *flags, "--compile", "on")
    assert difference(compiled.weights, train(tmp_path / "cpu", *flags).weights) < 1e-3


@pytest.mark.parametrize("compiled", ["off", "on"])
def test_nccl_and_two_ranks_with_sync_bn(base, tmp_path, compiled):
    alone, flags = train(tmp_path / "cpu", *base), [*base, "--compile", compiled]
    nccl = launch("torchrun", 1, tmp_path / "nccl", *flags, env=GPU)
    assert difference(nccl.weights, alone.weights) < 1e-4
    two = launch("torchrun", 2, tmp_path / "two", *flags, "--sync_bn", env=GPU)
    assert "Device: cuda" in two.output and difference(two.weights, alone.weights) < 1e-4


def test_auto_batch_size_fits_a_batch_that_would_not(tmp_path):
    data = make_images(tmp_path / "data", 400)
    flags = ["--data_dir", data, "--arch", "resnet50", "--input_image_size", 384, "--batch_size", 1024, "--epochs", 1]
    options = on_gpu(tmp_path / "run", *flags, "--auto_batch_size", "--deterministic").options
    assert options["micro_batch"] < options["effective_batch"] == 1024


def test_best_pth_gives_its_metric_again(data, tmp_path):
    flags = ["--data_dir", data, "--arch", "cifar_resnet20", "--input_image_size", 32, "--epochs", 3]
    run = on_gpu(tmp_path / "run", *flags, "--batch_size", 8, "--optimizer", "lamb")
    again = on_gpu(tmp_path / "again", "--evaluate_only", "--load_parameters_from", run.folder / "best.pth")
    assert again.result["top1"] == run.result["best_top1"]
    command = [sys.executable, "-m", "imtrain.predict", run.folder / "best.pth", data / "val"]
    rows = [line.split(",") for line in execute(command, env=GPU).output.splitlines()[1:]]
    assert 100 * sum(f"/{label}/" in path for path, label, _ in rows) / 21 == pytest.approx(again.result["top1"])


def test_multi_label_and_a_long_size(base, tmp_path):
    flags = [*base, "--multi_label", "--input_image_size", "16x32", "--cutmix", "--random_erase", "--class_weights"]
    run, wanted = on_gpu(tmp_path / "gpu", *flags), train(tmp_path / "cpu", *flags)
    assert difference(run.weights, wanted.weights) < 1e-4 and run.result == pytest.approx(wanted.result, abs=1e-3)


@pytest.fixture(scope="module")
def two_gpus():
    if execute(
        [sys.executable, "-c", "import torch; assert torch.cuda.device_count() > 1"], status=None, env=GPU
    ).status:
        pytest.skip("needs two GPUs")


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [
        ("torchrun", "--model_kwargs batch_norm=False unused=True"),
        ("torchrun", "--sync_bn"),
        ("torchrun", "--sync_bn --compile on"),
        ("torchrun", "--model_kwargs batch_norm=False --compile on --batches_per_allreduce 2"),
        ("horovod-gloo", "--sync_bn"),
    ],
)
def test_two_gpus_train_the_model_of_one_process_over_nccl(base, two_gpus, tmp_path, launcher, flags):
    flags = [*base, "--epochs", 2, *flags.split()]
    run = launch(launcher, 2, tmp_path / "gpus", *flags, env=GPU | {"NCCL_DEBUG": "INFO"})
    assert "nranks 2" in run.output and "is slow" not in run.output and run.column("rank_wait")[0] > 0
    assert difference(run.weights, train(tmp_path / "cpu", *flags, "--compile", "off").weights) < 1e-3
