"""Small models for the tests. Environment variables inject faults into them, or make them save their inputs."""

import argparse
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import torch
from torch import nn

PROBE_BATCH_SIZE = 2  # imtrain inspects a model with batches of this size, which are not part of the run.


def current_rank():
    names = ("RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "TEST_RANK")
    return next((os.environ[name] for name in names if name in os.environ), "0")


def wait_until_deleted(file):
    file.touch()
    while file.exists():
        time.sleep(0.01)


class Net(nn.Module):
    """A two-layer CNN.

    TEST_EVENTS lists actions as PHASE:BATCH:ACTION:RANK, for example train:3:SIGTERM:1. Batches are counted from 1, and
    * means every batch. If TEST_SPY names a folder, each input batch is saved there.
    """

    def __init__(self, num_classes, width=8, batch_norm=True, dropout=0.0, unused=False):
        super().__init__()
        norm = nn.BatchNorm2d if batch_norm else nn.Identity
        self.first = nn.Sequential(nn.Conv2d(3, width, 3, 2, 1, bias=False), norm(width), nn.SiLU())
        self.second = nn.Sequential(nn.Conv2d(width, 2 * width, 3, 2, 1, bias=False), norm(2 * width), nn.SiLU())
        self.spare = nn.Linear(2, 2) if unused else None
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(2 * width, num_classes)
        self.batches = {"train": 0, "eval": 0}

    def init_parameters(self):
        self.head.weight.fill_(0.25)

    def actions(self, images):
        """Count this batch, and return the actions that TEST_EVENTS lists for it."""
        if len(images) == PROBE_BATCH_SIZE:
            return []
        phase = "train" if self.training else "eval"
        self.batches[phase] += 1
        if spy := os.environ.get("TEST_SPY"):
            torch.save(images.clone(), f"{spy}/{phase}-{current_rank()}-{self.batches[phase]:03d}.pt")
        events = [event.split(":") for event in os.environ.get("TEST_EVENTS", "").split()]
        now = [(phase, batch, current_rank()) for batch in ("*", str(self.batches[phase]))]
        return [action for when, batch, action, rank in events if (when, batch, rank) in now]

    def forward(self, images):
        actions = self.actions(images) if "TEST_EVENTS" in os.environ or "TEST_SPY" in os.environ else []
        for action in actions:
            if action.startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[action])
            elif action == "group":
                os.killpg(0, signal.SIGINT)
            elif action.startswith("shell="):
                subprocess.run(os.environ[action[6:]], shell=True, check=True)
            elif action == "raise":
                raise RuntimeError("the injected fault")
            elif action == "nan":
                images = images * torch.nan
            elif action == "pause":
                wait_until_deleted(Path(os.environ["TEST_PAUSE"]))
        logits = self.head(self.dropout(self.second(self.first(images)).mean((2, 3))))
        if "overflow" in actions:
            logits.register_hook(lambda gradient: gradient * torch.inf)
        if "stop_in_backward" in actions:
            logits.register_hook(lambda gradient: os.kill(os.getpid(), signal.SIGTERM))
        if "infinite" in actions:  # In the first class, so that a plain argmax would be right for some images.
            logits = logits + torch.tensor([torch.inf, 0, 0])
        is_trained = self.batches["train"] or not self.head.weight.requires_grad  # The EMA needs no gradients.
        is_worse = "worse" in actions or ("worse_if_trained" in actions and is_trained)
        return logits.flip(1) if is_worse else logits


def with_argv(num_classes, opt, argv):
    """A model function that parses a flag of its own."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--channels", type=int)
    return Net(num_classes, parser.parse_args(argv).channels + opt.epochs)


class Watcher(Net):
    """Records the state of its process at each training batch, for flags that leave no trace in the run folder."""

    def __init__(self, num_classes, opt, **settings):
        super().__init__(num_classes, **settings)
        self.checkpoint = Path(opt.save_dir, "latest.pth")
        self.grad_checkpointing = False

    def set_grad_checkpointing(self, enabled):
        self.grad_checkpointing = enabled

    def forward(self, images):
        logits = super().forward(images)
        if self.training and len(images) != PROBE_BATCH_SIZE:
            state = {
                "device": str(images.device),
                "dtype": str(logits.dtype),
                "deterministic": torch.are_deterministic_algorithms_enabled(),
                "workers": len(psutil.Process().children()),
                "has_cache": "imtrain-cache" in Path("/proc/self/maps").read_text(),
                "has_checkpoint": self.checkpoint.exists(),
                "grad_checkpointing": self.grad_checkpointing,
            }
            Path(os.environ["TEST_SPY"], f"state-{current_rank()}.json").write_text(json.dumps(state))
        return logits


class Memoriser(nn.Module):
    """A linear model on the pixels, which quickly memorises a few dozen noise images."""

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(3 * 16 * 16, num_classes)

    def forward(self, images):
        return self.head(images.flatten(1))


class Flat(nn.Module):
    """A model whose `view` call fails on channels_last tensors."""

    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 4, 4), nn.Linear(64, num_classes)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


class Hungry(Net):
    """Appears to save a twentieth of the free memory per image for the backward pass, without allocating it."""

    def forward(self, images):
        from imtrain.system.hardware import job_memory

        class SaveLargeTensor(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(torch.zeros(1, dtype=torch.uint8).expand(len(x), job_memory().free // 20))
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                return gradient

        return SaveLargeTensor.apply(super().forward(images))


class OwnStages(Net):
    """A model that provides its own feature maps for distillation."""

    def extract_stage_features_and_logit(self, images, target_downsample_ratio):
        return [self.first(images)[:, :target_downsample_ratio]], self(images)


class MixesDevices(Net):
    """Makes a common mistake in training: it creates a tensor on a fixed device instead of the images' device."""

    def __init__(self, num_classes, device):
        super().__init__(num_classes)
        self.device = device

    def forward(self, images):
        logits = super().forward(images)
        return logits + torch.zeros(logits.shape, device=self.device) if self.training else logits
