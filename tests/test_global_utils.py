"""The schedule and the small helpers."""

import json
import math
import random

import pytest
import torch
from helpers import MODELS, SHARED, needs_shared

from global_utils import (
    LR_MODES,
    LearningRateScheduler,
    load_py_module_from_path,
    load_pyobj,
    parse_cmd_options,
    save_pyobj,
    smart_round,
    training_size,
)


def parse(text):
    return parse_cmd_options(text.split())


@needs_shared
def test_the_schedule_gives_the_reference_learning_rates():
    for case in json.loads((SHARED / "schedule_values.json").read_text()):
        scheduler = LearningRateScheduler(**case["arguments"])
        for samples, rate in case["lr_at"].items():
            scheduler.update_lr(int(samples) - scheduler.samples)
            assert scheduler.get_lr() == scheduler.get_lr(int(samples)) == pytest.approx(rate, abs=1e-6)


@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        ({"mode": "cosine", "target_lr": 0.1}, "CosineAnnealingLR", {"T_max": 20, "eta_min": 0.1}),
        ({"mode": "poly", "power": 2}, "PolynomialLR", {"total_iters": 20, "power": 2}),
        ({"mode": "linear"}, "PolynomialLR", {"total_iters": 20}),
        ({"mode": "step", "stage_list": "3,9"}, "MultiStepLR", {"milestones": [3, 9]}),
        ({"mode": "stagedecay", "stage_list": "3,9"}, "MultiStepLR", {"milestones": [4, 10]}),
    ],
)
def test_the_schedule_agrees_with_torch(ours, name, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    reference = getattr(torch.optim.lr_scheduler, name)(optimizer, **theirs)
    scheduler = LearningRateScheduler(lr=0.5, num_training_instances=7, stop_epoch=20, **ours)
    for epoch in range(21):
        assert scheduler.get_lr(7 * epoch) == pytest.approx(reference.get_last_lr()[0], abs=1e-9)
        optimizer.step()
        reference.step()


def test_random_schedules_stay_between_zero_and_the_peak():
    rng = random.Random(0)
    for _ in range(300):
        peak, size, epochs = rng.uniform(0.001, 5), rng.randint(1, 5000), rng.randint(1, 50)
        arguments = (rng.choice(LR_MODES), peak, peak * rng.random(), size, epochs, epochs * rng.random(), "2,5", 0.3)
        more = {"power": rng.uniform(0.1, 4), "cycles": rng.uniform(0.1, 2), "warmup_start_lr": peak * rng.random()}
        scheduler = LearningRateScheduler(*arguments, **more)
        assert all(0 <= scheduler.get_lr(rng.randint(0, 2 * size * epochs)) <= peak for _ in range(30))


def test_progressive_sizes_grow_to_the_full_size():
    for epochs in range(1, 30):
        opt = parse(f"--epochs {epochs} --progressive_resize 100 --input_image_size 250")
        sizes = [training_size(opt, epoch) for epoch in range(epochs)]
        assert sizes == sorted(sizes) and sizes[-1] == (250, 250) and len(set(sizes)) == min(4, epochs)
    for first in "32", "32x128":
        opt = parse(f"--epochs 4 --progressive_resize {first} --input_image_size 64x256")
        assert [training_size(opt, epoch) for epoch in range(4)] == [(32, 128), (40, 176), (56, 208), (64, 256)]


def test_smart_round():
    assert [smart_round(x) for x in (1, 13, 125, 140, 250, 270, 300)] == [8, 16, 128, 144, 256, 256, 288]
    assert smart_round(14, 5) == 15


def test_plain_data_survives_a_file(tmp_path):
    data = {"info": [math.inf, -math.inf, "inf", "nan é"], 3: (None, True, 1e-9)}
    save_pyobj(tmp_path / "f", data)
    assert load_pyobj(tmp_path / "f") == data


def test_a_python_file_gives_its_module_or_an_attribute():
    assert load_py_module_from_path(str(MODELS)).Net.__name__ == load_py_module_from_path(f"{MODELS}:Net").__name__
