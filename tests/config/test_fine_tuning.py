"""The options that a run from weights chooses for itself."""

import re
import shutil

import pytest
import timm
import torch
import torchvision
from helpers import NET, difference, events, launch, make_images, refusal, train


@pytest.fixture(scope="module")
def start(data, tmp_path_factory):
    """ResNet-18's stages in miniature, with weights for other classes."""
    file = tmp_path_factory.mktemp("weights") / "weights.pth"
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet", num_classes=7).state_dict(), file)
    flags = ["--data_dir", data, "--arch", "timm:test_resnet", "--load_parameters_from", file]
    return [*flags, "--input_image_size", 72, "--precision", "fp32", "--workers_per_gpu", 1]


def chosen(run):
    return re.search(r"Chosen for fine-tuning: (.*)", run.output)[1].split()


def test_the_printed_flags_give_the_same_run_without_the_recipe(start, tmp_path):
    run = train(tmp_path / "chosen", *start)
    assert run.result["top1"] > 90 and run.options["optimizer"] == "adamw" and "epoch 1/14 done" in run.output
    assert {"--lr", "--batch_size", "--epochs", "--warmup", "--crop_scale", "--freeze"} <= set(chosen(run))
    spelled_out = train(tmp_path / "spelled out", *start, "--recipe", "scratch", *chosen(run))
    assert difference(run.weights, spelled_out.weights) == 0 and "Chosen" not in spelled_out.output
    assert "already finished" in train(tmp_path / "chosen", *start, "--epochs", 14).output
    assert train(tmp_path / "chosen", *start, "--epochs", 15, "--auto_resume").column("epoch")[-1] == 14


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--optimizer sgd --lr 0.01", {"optimizer": "sgd", "lr": 0.01, "weight_decay": 4e-5, "head_lr_scale": 1}),
        (
            "--optimizer sgd --lr_per_256 0.32 --batch_size_per_gpu 16",
            {"optimizer": "sgd", "lr": 0.02, "batch_size": 16},
        ),
        ("--optimizer lamb --freeze 0 --no_label_smoothing", {"lr": 5e-3, "freeze": "0", "label_smoothing": False}),
        ("--optimizer adamw --lr 0.02 --wd 0.5", {"optimizer": "adamw", "lr": 0.02, "weight_decay": 0.5}),
        ("--input_image_crop 0.9 --early_stop 1", {"input_image_crop": 0.9, "val_freq": 1, "warmup": 0.1}),
        ("--recipe scratch", {"optimizer": "sgd", "lr": 0.1, "batch_size": 256, "crop_scale": [0.08, 1]}),
    ],
)
def test_a_given_flag_wins_and_keeps_its_meaning(start, out, flags, wanted):
    options = train(out, *start, "--epochs", 1, *flags.split()).options
    assert {name: options[name] for name in wanted} == wanted


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--lr 0.0017", {"lr": 0.0017}),
        ("--lr_per_256 0.0064", {"lr_per_256": 0.0064, "lr": 0.0002}),
        ("--optimizer adamw", {}),
        ("--wd 0.5", {"weight_decay": 0.5}),
    ],
)
def test_a_flag_changes_only_its_own_value(start, tmp_path, flags, changes):
    def options(name, *more):
        found = train(tmp_path / name, *start, "--epochs", 1, *more).checkpoint()["options"]
        return {name: value for name, value in found.items() if name not in ("save_dir", "top_dir")}

    without = options("without")
    assert options("with", *flags.split()) == without | changes and without["head_lr_scale"] > 1


@pytest.mark.parametrize(
    "flags", ["--lr 0.01", "--lr_per_256 0.1", "--momentum 0.8", "--nesterov", "--apex --apex_opt_level O3"]
)
def test_a_flag_that_is_plainly_for_sgd_asks_for_the_optimizer_before_the_data_is_read(start, out, flags):
    assert "--optimizer sgd" in refusal(out, *start, *flags.split(), "--data_dir", out.with_name("none"))


def test_a_run_that_began_with_sgd_resumes_with_it_and_its_other_folds_must_too(start, out):
    flags = [*start, "--lr", 0.005, "--auto_resume", "--epochs", 1]
    train(out / "one", *flags, "--optimizer", "sgd")
    assert train(out / "one", *flags, "--lr", 0.05, "--epochs", 2).options["optimizer"] == "sgd"
    flags += ["--num_cv_folds", 2, "--num_job_splits", 2]
    train(out / "folds", *flags, "--optimizer", "sgd", "--job_id", 0)
    assert "optimizer sgd -> adamw" in refusal(out / "folds", *flags, "--job_id", 1)


def test_the_learning_rate_follows_the_size_of_the_weights(start, tmp_path):
    weights = torch.load(start[5])
    torch.save({name: value / 4 if value.ndim == 4 else value for name, value in weights.items()}, tmp_path / "small")
    large, small = (
        train(tmp_path / f"{n}", *start, "--epochs", 1, "--load_parameters_from", file).options["lr"]
        for n, file in enumerate([start[5], tmp_path / "small"])
    )
    assert large / small == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(("launcher", "ranks"), [("alone", 1), ("hand", 2), ("horovod", 2)])
def test_a_stopped_run_resumes_exactly(data, trained, tmp_path, out, launcher, ranks):
    flags = ["--data_dir", data, "--arch", NET, "--load_parameters_from", trained.folder / "best.pth", "--epochs", 4]
    flags += ["--num_classes", 4, "--freeze", 1, "--precision", "fp32", "--auto_resume"]
    launch(launcher, ranks, out, *flags, status=None, env=events("train:8:SIGTERM:0"))
    assert not (out / "train.done").exists()
    run, whole = launch(launcher, ranks, out, *flags), launch(launcher, ranks, tmp_path / "whole", *flags)
    assert difference(run.weights, whole.weights) == 0 and run.result == whole.result and "Resuming" in run.output


def test_a_resumed_run_keeps_its_values_when_the_data_grows(start, data, tmp_path, out):
    copy = shutil.copytree(data, tmp_path / "data")
    first = train(out, *start, "--data_dir", copy, "--epochs", 1)
    names, before = [word[2:] for word in chosen(first) if word.startswith("--")], first.options
    make_images(copy / "train", 40, seed=5)
    after = train(out, *start, "--data_dir", copy, "--epochs", 2, "--auto_resume").options
    assert all(after[name] == before[name] for name in names) and after["images"]["train"] == 120
    assert (
        train(tmp_path / "new", *start, "--data_dir", copy, "--epochs", 1).options["batch_size"] != before["batch_size"]
    )
    assert "cannot change freeze" in refusal(out, *start, "--epochs", 3, "--auto_resume", "--freeze", 0)


def test_a_head_that_a_relu_follows_is_not_zeroed_and_learns(data, tmp_path, out):
    torch.manual_seed(0)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), tmp_path / "weights")
    flags = ["--arch", "squeezenet1_1", "--load_parameters_from", tmp_path / "weights", "--input_image_size", 40]
    run = train(out, "--data_dir", data, *flags, "--epochs", 4, "--precision", "fp32")
    assert "--no_zero_head" in chosen(run) and run.weights["classifier.1.bias"].any()  # It starts at zero.
