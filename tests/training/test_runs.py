"""Whole runs in one process, checked against plain torch."""

import math
import os
import pty
import subprocess
import sys

import pytest
import timm.optim
import torch
import torch.nn.functional as F
from helpers import (
    MODELS,
    ROOT,
    difference,
    execute,
    inputs_seen,
    log_generated_code,
    make_images,
    torchvision_batch,
    train,
)
from nets import Net

from global_utils import load_pyobj


def test_a_run_learns_and_leaves_its_files(trained):
    files = {
        "latest.pth",
        "best.pth",
        "options.yaml",
        "train.log",
        "tensorboard",
        "log.csv",
        "result.json",
        "train.done",
    }
    assert {file.name for file in trained.folder.glob("[!.]*")} == files | {"report.html", "split.csv"}
    header = "epoch,lr,train_loss,train_top1,val_loss,val_top1,val_top5,train_time,val_time,images_per_s"
    assert (trained.folder / "log.csv").read_text().startswith(header) and trained.column("epoch") == [0, 1, 2, 3]
    assert trained.result["best_top1"] == load_pyobj(trained.folder / "train.done")["best_top1"] > 90
    assert trained.checkpoint()["epoch"] == 4 and trained.weights.keys() == Net(3).state_dict().keys()


def smoothed(logits, labels):
    return F.cross_entropy(logits, labels, label_smoothing=0.3)


def binary(logits, labels):
    return F.binary_cross_entropy_with_logits(logits, F.one_hot(labels).float())


@pytest.mark.parametrize(
    ("flags", "build", "more"),
    [
        ("--momentum 0.8 --nesterov", lambda g: torch.optim.SGD(g, momentum=0.8, nesterov=True), {}),
        ("--momentum 0 --no_bn_wd_skip --grad_clip 0.1", torch.optim.SGD, {"spared": 0.1, "norm": 0.1}),
        ("--grad_clip 0.01 --grad_clip_mode value", lambda g: torch.optim.SGD(g, momentum=0.9), {"value": 0.01}),
        ("--optimizer adam --label_smoothing --label_smoothing_eps 0.2", torch.optim.Adam, {"loss": smoothed}),
        ("--optimizer adamw --bce_loss --label_smoothing --bce_target_thresh 0.2", torch.optim.AdamW, {"loss": binary}),
        (
            "--optimizer adadelta --adadelta_rho 0.5 --adadelta_eps 1e-3",
            lambda g: torch.optim.Adadelta(g, 1, 0.5, 1e-3),
            {},
        ),
        (
            "--optimizer adamw --opt_kwargs betas=0.5,0.8 eps=0.01",
            lambda g: torch.optim.AdamW(g, 1, (0.5, 0.8), 0.01),
            {},
        ),
        ("--optimizer lamb --opt_kwargs betas=0.5,0.8", lambda g: timm.optim.Lamb(g, betas=(0.5, 0.8)), {}),
        ("--optimizer rmsprop", lambda g: torch.optim.RMSprop(g, momentum=0.9), {}),
        ("--optimizer lamb", timm.optim.Lamb, {}),
        ("--optimizer lars", lambda g: timm.optim.Lars(g, momentum=0.9), {}),
    ],
)
def test_three_updates_agree_with_a_plain_torch_loop(base, start, out, flags, build, more):
    model, load = start
    fixed = [
        "--no_data_augment",
        "--batch_size",
        64,
        "--epochs",
        3,
        "--lr",
        0.01,
        "--wd",
        0.1,
        "--ema",
        "--ema_decay",
        0.2,
    ]
    run, batches = inputs_seen(out, *base, *load, *fixed, *flags.split())
    images, labels = torchvision_batch(base[1] / "train")
    decayed, spared = ([w for w in model.parameters() if (w.ndim > 1) == is_matrix] for is_matrix in (True, False))
    optimizer = build(
        [{"params": decayed, "weight_decay": 0.1}, {"params": spared, "weight_decay": more.get("spared", 0)}]
    )
    average, losses = {name: value.clone() for name, value in model.state_dict().items()}, []
    for step, batch in enumerate(batches):
        order = torch.cdist(batch.flatten(1), images.flatten(1)).argmin(1)
        assert sorted(order.tolist()) == list(range(45)) and (batch - images[order]).abs().max() < 0.02
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (1 + math.cos(math.pi * step / 3)) / 2
        optimizer.zero_grad()
        losses.append(more.get("loss", F.cross_entropy)(model(batch), labels[order]))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), more.get("norm", 1e9))
        torch.nn.utils.clip_grad_value_(model.parameters(), more.get("value", 1e9))
        optimizer.step()
        decay = min(0.2, (1 + step) / (10 + step))
        average = {n: decay * average[n] + (1 - decay) * x if x.ndim else x for n, x in model.state_dict().items()}
    assert difference(run.weights, model.state_dict()) < 1e-4
    assert difference(run.checkpoint()["training"]["ema"]["state_dict"], average) < 1e-4
    assert run.column("train_loss") == pytest.approx([loss.item() for loss in losses], abs=1e-4)


@pytest.mark.parametrize(("classes", "per_class", "batch"), [(2, 2, 256), (4, 4, 5), (2, 3, 1)])
def test_tiny_data_sets_and_last_batches_train(tmp_path, out, classes, per_class, batch):
    data = make_images(tmp_path / "data", per_class + 1, classes={f"c{n}": (60 * n,) * 3 for n in range(classes)})
    flags = ["--arch", "shufflenet_v2_x0_5", "--input_image_size", 32, "--epochs", 1, "--batch_size", batch]
    run = train(out, "--data_dir", data, *flags)
    assert run.result["count"] == classes and math.isfinite(run.result["loss"]) and run.column("skipped_updates") == [0]


def test_numbered_checkpoints_log_lines_and_early_stop(base, out):
    flags = ["--save_freq", 2, "--checkpoint_format", "e{epoch}.pt", "--keep_checkpoints", 2, "--print_freq", 7]
    run = train(out, *base, *flags, "--epochs", 20, "--early_stop", 6, "--lr", 0, "--bn_momentum", 0)
    assert len(run.column("epoch")) == 7 and sorted(file.name for file in out.glob("*.pt")) == ["e4.pt", "e6.pt"]
    assert run.output.count("img/s  ") == 4 and not run.weights["first.1.running_mean"].any()


def test_a_compiled_step_gives_the_eager_weights(base, tmp_path):
    flags = [*base, "--arch", f"{MODELS}:Net", "--cutmix", "--random_erase", "--deterministic"]
    compiled = train(tmp_path / "on", *flags, "--compile", "on", prepare=log_generated_code)
    assert "cpp_fused" in compiled.output  # The name of a generated kernel.
    assert difference(compiled.weights, train(tmp_path / "off", *flags).weights) < 1e-4


def test_a_terminal_gets_a_bar_in_place_of_lines(base, out):
    ours, theirs = pty.openpty()
    command = list(map(str, [sys.executable, ROOT / "train.py", *base, "--print_freq", 1, "--save_dir", out]))
    subprocess.run(["stty", "cols", "120", "rows", "20"], stdin=theirs, check=True)
    subprocess.run(command, stdout=theirs, stderr=theirs, check=True, timeout=100)
    shown = os.read(ours, 2**16).decode()
    assert "100%|" in shown and " left" in shown and "[12/45]" not in shown
    assert "[12/45]" in (out / "train.log").read_text()


def test_a_short_last_update_takes_a_step_in_proportion(base, start, out):
    model, load = start
    flags = [
        "--no_data_augment",
        "--batch_size",
        44,
        "--momentum",
        0,
        "--wd",
        0,
        "--lr_mode",
        "step",
        "--lr_stage_list",
        9,
    ]
    run, batches = inputs_seen(out, *base, *load, *flags)
    images, labels = torchvision_batch(base[1] / "train")
    for batch, counted in zip(batches, (44, 1), strict=True):
        order = torch.cdist(batch.flatten(1), images.flatten(1)).argmin(1)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        optimizer.zero_grad()
        (F.cross_entropy(model(batch)[:counted], labels[order][:counted], reduction="sum") / 44).backward()
        optimizer.step()
    assert difference(run.weights, model.state_dict()) < 1e-5


def test_wandb_gets_the_options_and_the_curves_and_a_resume_keeps_its_run(base, out):
    pytest.importorskip("wandb")
    command = [sys.executable, ROOT / "train.py", *base, "--wandb", "trial", "--auto_resume", "--save_dir", out]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for epochs in 1, 2:
        run = execute([*command, "--epochs", epochs], out, env=offline)
    files = list(out.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{run.checkpoint()['run_id']}.wandb"] * 2
    logged = b"".join(file.read_bytes() for file in files)
    assert all(text.encode() in logged for text in ("epoch/val_top1", "input_image_size", str(run.result["loss"])))
