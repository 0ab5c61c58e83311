"""An unusable GPU is always reported, and a model that fails to run gets an error that names the cause."""

import os
from functools import partial

import pytest
import torch
from helpers import MODELS, NET, put_text, refusal, train
from simulated_cuda import simulate

from imtrain.system import linux

V100, A100, RTX_5090 = ("Tesla V100-SXM2-32GB", 7.0), ("NVIDIA A100-SXM4-80GB", 8.0), ("NVIDIA GeForce RTX 5090", 12.0)


def with_nvidia_smi(folder, *lines):
    """Return an environment in which nvidia-smi is a shell script with these lines."""
    put_text(folder / "bin/nvidia-smi", "#!/bin/sh", *lines).chmod(0o755)
    return {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def with_gpu(folder, gpu, driver):
    name, capability = gpu
    answers = {"name": name, "driver_version": driver, "compute_cap": capability}
    return with_nvidia_smi(folder, "case $1 in", *(f"*={key}) echo {x};;" for key, x in answers.items()), "esac")


def simulate_torch_build(cuda, pci_devices=linux.PCI_DEVICES):
    """Simulate a build of torch that sees no GPU, although the user has not hidden any."""
    del os.environ["CUDA_VISIBLE_DEVICES"]
    torch.version.cuda, torch.cuda.is_available = cuda, lambda: False
    linux.PCI_DEVICES = pci_devices


@pytest.mark.parametrize(
    ("gpu", "driver", "cuda", "expected"),
    [
        (A100, "550.54.14", "13.0", ["needs driver 580", "has 550", "cu126"]),
        (A100, "470.256.02", "13.0", ["cu126", "driver 525 or newer"]),
        (A100, "580.65.06", None, ["without CUDA", "cu130"]),
        (V100, "580.65.06", None, ["without CUDA", "cu126"]),
        (RTX_5090, "570.86.16", "13.0", ["cu130", "driver 580 or newer"]),
        (A100, "580.65.06", "13.0", ["torch.cuda.init()"]),
    ],
)
def test_a_gpu_that_torch_does_not_see_is_reported_with_the_build_to_install(
    base, tmp_path, out, gpu, driver, cuda, expected
):
    message = refusal(out, *base, env=with_gpu(tmp_path, gpu, driver), prepare=partial(simulate_torch_build, cuda))
    assert all(words in message for words in [gpu[0], "--dist_mode cpu", *expected]) and not out.exists()


def test_a_gpu_without_kernels_is_reported_with_the_build_to_install(base, tmp_path, out):
    v100 = partial(simulate, 1, capability=(7, 0), has_kernels=False)
    message = refusal(out, *base, env=with_gpu(tmp_path, V100, "580.65.06"), prepare=v100)
    assert all(words in message for words in ("no kernels", "cu126", "--dist_mode cpu")) and "size" not in message


NO_DRIVER = "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver."


@pytest.mark.parametrize(
    ("smi_output", "pci_vendor", "outcome"),
    [
        ("Failed to initialize NVML: Driver/library version mismatch", "0x8086", "error"),
        ("Failed to initialize NVML: Unknown Error", "0x8086", "error"),
        (NO_DRIVER, "0x10de", "error"),
        ("", "0x10de", "warning"),
        (NO_DRIVER, "0x8086", "silent"),
        ("No devices were found", "0x10de", "silent"),
    ],
)
def test_a_driver_that_does_not_work_is_distinguished_from_a_machine_without_a_gpu(
    base, tmp_path, out, smi_output, pci_vendor, outcome
):
    put_text(tmp_path / "pci/0000:01:00.0/vendor", pci_vendor)
    put_text(tmp_path / "pci/0000:01:00.0/class", "0x030200")
    env = with_nvidia_smi(tmp_path, f"echo '{smi_output}'", "exit 9")
    run = train(
        out,
        *base,
        env=env,
        prepare=partial(simulate_torch_build, "13.0", tmp_path / "pci"),
        status=int(outcome == "error"),
    )
    assert ("NVIDIA" in run.output) == (outcome != "silent") and "Traceback" not in run.output


def test_the_cpu_can_be_requested(base, tmp_path):
    unusable = {
        "env": with_gpu(tmp_path / "gpu node", A100, "550.54"),
        "prepare": partial(simulate_torch_build, "13.0"),
    }
    runs = [
        train(tmp_path / "flag", *base, "--dist_mode", "cpu", **unusable),
        train(tmp_path / "hidden", *base, env=unusable["env"] | {"CUDA_VISIBLE_DEVICES": ""}),
    ]
    assert all("Device: cpu" in run.output for run in runs)


def test_predict_says_that_it_uses_the_cpu(trained, data, tmp_path):
    unusable = {"env": with_gpu(tmp_path, A100, "550.54"), "prepare": partial(simulate_torch_build, "13.0")}
    output = train(None, trained.folder, data / "val", "--arch", NET, module="imtrain.predict", **unusable).output
    assert "on the CPU" in output and "cu126" in output and output.count(".jpg") == 21


@pytest.mark.parametrize(
    ("memory", "more", "expected"),
    [(1000, [], "smaller model"), (20_000, ["--batch_size", 45], "--auto_batch_size")],
)
def test_running_out_of_memory_is_reported_as_such(base, out, memory, more, expected):
    message = refusal(out, *base, *more, prepare=partial(simulate, 1, memory=memory))
    assert "out of memory" in message and expected in message and "image_size" not in message


def test_only_a_model_that_may_need_another_size_is_told_to_change_it(base, out):
    message = refusal(out, *base, "--arch", "timm:test_resnet", "--model_kwargs", "in_chans=1")
    assert "1 channels" in message and "size" not in message
    assert "--input_image_size" in refusal(out, *base, "--arch", f"{MODELS}:Memoriser", "--input_image_size", 20)
