"""Scores, against torchvision, timm and the run that logged them."""

import pytest
import timm.utils
import torch
import torch.nn.functional as F
from helpers import (
    NET,
    SHARED,
    make_images,
    needs_shared,
    torchvision_batch,
    train,
)
from nets import Net


@pytest.mark.parametrize("batch", [1, 4, 256])
def test_evaluation_agrees_with_torchvision_and_timm_at_any_batch_size(tmp_path, out, batch):
    data = make_images(tmp_path / "data", 3, classes={f"c{n}": (25 * n, 200 - 20 * n, 99) for n in range(9)})
    torch.manual_seed(1)
    model = Net(9).eval()
    torch.save(model.state_dict(), tmp_path / "start.pth")
    flags = ["--input_image_size", 99, "--val_image_size", 20, "--input_image_crop", 0.8, "--interpolation", "bicubic"]
    flags += [
        "--mean",
        0.5,
        "--std",
        0.1,
        0.2,
        0.3,
        "--batch_size",
        batch,
        "--load_parameters_from",
        tmp_path / "start.pth",
    ]
    result = train(out, "--evaluate_only", "--data_dir", data, "--arch", NET, *flags).result
    images, labels = torchvision_batch(data, 20, 25, 3, 0.5, torch.tensor([0.1, 0.2, 0.3])[:, None, None])
    logits = model(images)
    top1, top5 = (score.item() for score in timm.utils.accuracy(logits, labels, (1, 5)))
    wanted = {"top1": top1, "top5": top5, "loss": F.cross_entropy(logits, labels).item(), "count": 27, "skipped": 0}
    assert 0 < top1 < top5 < 100 and result == pytest.approx(wanted, abs=1e-4)


@needs_shared
def test_the_reference_evaluation(out):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"), str):
        pytest.skip("timm:resnet18.a1_in1k has not been downloaded")
    flags = ["--dataset", "imagenet", "--data_dir", SHARED / "data/imagenet-sample", "--arch", "timm:resnet18.a1_in1k"]
    result = train(out, "--evaluate_only", "--pretrained", *flags, "--batch_size", 30).result
    assert result["count"] == 300 and abs(result["top1"] - 76.667) < 0.34 and abs(result["loss"] - 0.9008) < 0.01


@pytest.mark.parametrize("flags", ["--precision bf16 --ema", "--precision auto --apex --apex_opt_level O2"])
def test_best_pth_gives_its_score_again_and_the_run_is_left_alone(data, out, flags):
    model = ["--arch", "cifar_resnet20", "--model_kwargs", "width=4", "--bn_eps", 0.01, "--input_image_size", 12]
    run = train(out, "--data_dir", data, *model, "--batch_size", 9, "--epochs", 3, "--mean", 0.3, *flags.split())
    before = {file: file.read_bytes() for file in out.glob("*.*")}
    train(out, "--evaluate_only", "--load_parameters_from", out / "best.pth")
    assert before == {file: file.read_bytes() for file in out.glob("*.*")}
    epoch, whose = run.result["best_epoch"], "ema" if "live_state_dict" in run.checkpoint("best.pth") else "val"
    logged = run.result["best_top1"], run.column(f"{whose}_loss")[epoch]
    run.folder /= "evaluation"
    assert (run.result["top1"], run.result["loss"]) == pytest.approx(logged, abs=1e-6)
