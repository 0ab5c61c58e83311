"""The policies against their libraries, called directly."""

import random

import numpy as np
import pytest
from PIL import Image
from timm.data import rand_augment_transform
from torchvision.transforms import v2

from global_utils import parse_cmd_options
from imtrain.data.transforms import Preprocessing, build_augmentation
from imtrain.system.settings import seed_libraries

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(72, 72, 3), dtype=np.uint8))
POLICIES = {
    "--auto_augment": lambda mode, fill: v2.AutoAugment(interpolation=mode, fill=fill),
    "--trivial_augment": lambda mode, fill: v2.TrivialAugmentWide(interpolation=mode, fill=fill),
    "--rand_augment 9": lambda mode, fill: rand_augment_transform(
        "rand-m9-mstd0.5-inc1", {"img_mean": fill, "interpolation": Image.Resampling[mode.name]}
    ),
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("interpolation", "fill_flag", "mode", "fill"),
    [
        ("bilinear", "mean", "BILINEAR", (51, 102, 153)),
        ("bicubic", "black", "BICUBIC", (0, 0, 0)),
        ("lanczos", "mean", "BICUBIC", (51, 102, 153)),
        ("nearest", "mean", "NEAREST", (51, 102, 153)),
    ],
)
def test_policies_follow_the_interpolation_and_the_fill(policy, interpolation, fill_flag, mode, fill):
    flags = parse_cmd_options(["--data_dir", ".", *policy.split(), "--augment_fill", fill_flag])
    preprocessing = Preprocessing(72, 72, 0.875, "resized", interpolation, [0.2, 0.4, 0.6], [1] * 3)
    [own] = build_augmentation(flags, preprocessing).policies
    theirs = POLICIES[policy](v2.InterpolationMode[mode], fill)
    for seed in range(40):
        seed_libraries(seed)
        wanted = theirs(IMAGE)
        seed_libraries(seed)
        assert own(IMAGE, random.Random(seed)).tobytes() == wanted.tobytes()
