"""Small models for the tests. Environment variables make them misbehave, or show their input, at a chosen step."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from torch import nn


def own_rank():
    names = ("RANK", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "TEST_RANK")
    return next((os.environ[name] for name in names if name in os.environ), "0")


class Net(nn.Module):
    """TEST_EVENTS holds items such as train:3:SIGTERM:1, which is phase, batch (or *), action and rank."""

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
        if len(images) == 2:  # The program's own trial batches.
            return []
        phase = "train" if self.training else "eval"
        self.batches[phase] += 1
        if spy := os.environ.get("TEST_SPY"):
            torch.save(images.clone(), f"{spy}/{phase}-{own_rank()}-{self.batches[phase]:03d}.pt")
        events = [event.split(":") for event in os.environ.get("TEST_EVENTS", "").split()]
        return [a for p, n, a, r in events if p == phase and n in ("*", str(self.batches[phase])) and r == own_rank()]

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
                raise RuntimeError("the planted fault")
            elif action == "nan":
                images = images * torch.nan
            elif action.startswith("sleep"):
                print("asleep", file=sys.stderr, flush=True)
                time.sleep(float(action[5:]))
        logits = self.head(self.dropout(self.second(self.first(images)).mean((2, 3))))
        if "overflow" in actions:
            logits.register_hook(lambda gradient: gradient * torch.inf)
        if "stop_in_backward" in actions:
            logits.register_hook(lambda gradient: os.kill(os.getpid(), signal.SIGTERM))
        if "infinite" in actions:  # In the first class, so that a plain argmax would be right for some images.
            logits = logits + torch.tensor([torch.inf, 0, 0])
        is_trained = self.batches["train"] or not self.head.weight.requires_grad  # Or it is the average.
        is_worse = "worse" in actions or ("worse_if_trained" in actions and is_trained)
        return logits.flip(1) if is_worse else logits


def with_argv(num_classes, opt, argv):
    parser = argparse.ArgumentParser()
    parser.add_argument("--channels", type=int)
    return Net(num_classes, parser.parse_args(argv).channels + opt.epochs)


class Watcher(Net):
    """Writes down, in training, how the process is set up. Some flags change that and nothing else."""

    def __init__(self, num_classes, opt, **settings):
        super().__init__(num_classes, **settings)
        self.folder = Path(opt.save_dir)

    def forward(self, images):
        if self.training and len(images) != 2:
            has_cache = "imtrain-cache" in Path("/proc/self/maps").read_text()
            facts = [torch.are_deterministic_algorithms_enabled(), len(psutil.Process().children()), has_cache]
            if own_rank() == "0":
                time.sleep(0.02)  # A save that has begun gets to its end.
                (self.folder / "facts.txt").write_text(repr([*facts, (self.folder / "latest.pth").exists()]))
        return super().forward(images)


class Memoriser(nn.Module):
    """Linear in the pixels, so it soon knows a few dozen images of noise by heart."""

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(3 * 16 * 16, num_classes)

    def forward(self, images):
        return self.head(images.flatten(1))


class Flat(nn.Module):
    """Old-style code, whose `view` fails on channels_last."""

    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 4, 4), nn.Linear(64, num_classes)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


class Hungry(Net):
    """Seems to keep a twentieth of the machine's memory for each image, without taking any."""

    def forward(self, images):
        from imtrain.system.hardware import job_memory

        class Keep(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(torch.zeros(1, dtype=torch.uint8).expand(len(x), job_memory().free // 20))
                return x.clone()

            @staticmethod
            def backward(ctx, gradient):
                return gradient

        return Keep.apply(super().forward(images))


class OwnStages(Net):
    def extract_stage_features_and_logit(self, images, target_downsample_ratio):
        return [self.first(images)[:, :target_downsample_ratio]], self(images)


class MixesDevices(Net):
    """A usual mistake: in training, it makes a tensor without saying that it belongs on the images' device."""

    def __init__(self, num_classes, device):
        super().__init__(num_classes)
        self.device = device

    def forward(self, images):
        logits = super().forward(images)
        return logits + torch.zeros(logits.shape, device=self.device) if self.training else logits
