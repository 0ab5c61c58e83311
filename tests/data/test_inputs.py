"""What the model is given in real runs."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    difference,
    inputs_seen,
    make_images,
    torchvision_batch,
    train,
)
from PIL import Image
from torchvision.transforms.functional import InterpolationMode, rotate


def test_data_depends_on_the_seed_and_not_on_workers_or_the_cache(base, tmp_path):
    flags = [*base, "--epochs", 2, "--auto_augment", "--color_jitter", 0.3, "--random_erase", "--mixup"]
    variants = ["--cache off --workers_per_gpu 0", "--cache on --workers_per_gpu 2", "--seed 1"]
    first, same, other = (inputs_seen(tmp_path / str(n), *flags, *v.split())[1] for n, v in enumerate(variants))
    assert torch.equal(torch.cat(first), torch.cat(same)) and not torch.equal(first[0], other[0])
    assert len(torch.cat(first).flatten(1).unique(dim=0)) == 96


@pytest.fixture(scope="module")
def unaugmented(base, tmp_path_factory):
    return torch.cat(inputs_seen(tmp_path_factory.mktemp("plain") / "run", *base)[1])


@pytest.mark.parametrize(
    ("flags", "least", "most"),
    [
        ("--no_hflip", 12, 36),
        ("--vflip", 12, 36),
        ("--rotate 30", 44, 48),
        ("--auto_augment", 24, 48),
        ("--rand_augment 9", 24, 47),
        ("--rand_augment rand-m9-p0.1", 1, 18),
        ("--trivial_augment", 30, 48),
        ("--color_jitter 0.4", 48, 48),
        ("--random_erase --random_erase_prob 0.2", 3, 18),
        ("--mixup --mixup_alpha 5", 48, 48),
        ("--cutmix --cutmix_alpha 5", 48, 48),
    ],
)
def test_each_augmentation_changes_its_share_of_the_images(base, unaugmented, out, flags, least, most):
    seen = torch.cat(inputs_seen(out, *base, *flags.split())[1])
    assert least <= (seen != unaugmented).flatten(1).any(1).sum() <= most


def test_pad_crops_are_shifted_and_mirrored_copies(base, data, out):
    seen = torch.cat(inputs_seen(out, *base, "--crop", "auto", "--batch_size", 45)[1])
    whole = F.pad(torchvision_batch(data / "train", resized=(16, 16))[0], [4] * 4)
    views = whole.unfold(2, 16, 1).unfold(3, 16, 1).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    distance, nearest = torch.cdist(seen.flatten(1), torch.cat([views, views.flip(3)]).flatten(1), math.inf).min(1)
    assert distance.max() < 0.02 and len((nearest % 81).unique()) > 20 and len((nearest // len(views)).unique()) == 2


def test_sampling_flags_and_progressive_sizes(base, tmp_path, out):
    data = make_images(tmp_path / "data", 3, classes={"black": (10,) * 3})
    make_images(data, 31, classes={"white": (245,) * 3})
    flags = ["--data_dir", data, "--batch_size", 30, "--epochs", 4, "--class_balanced", "--repeated_augment", 3]
    batches = inputs_seen(out, *base, *flags, "--progressive_resize", 8, "--input_image_size", 32)[1]
    assert [batch.shape[-1] for batch in batches] == [8, 16, 24, 32]
    is_white = (batches[0].mean((1, 2, 3)) > 0).view(10, 3)
    assert is_white.sum() == 15 and (is_white == is_white[:, :1]).all()


def test_the_loader_test_needs_no_model(base, out):
    run = train(out, *base, "--dataloader_testing", "--epochs", 2, "--arch", "none", "--cutmix")
    assert run.output.count("images/s") == 2 and not list(out.glob("*.pth"))
    assert np.asarray(Image.open(out / "batch.png")).shape == (36, 144, 3)


def test_a_damaged_jpeg_is_unreadable_in_the_same_way_in_every_repeat(base, tmp_path):
    data = make_images(tmp_path / "data", 9, size=(200, 300))
    for file in data.glob("*/0.jpg"):
        file.write_bytes(file.read_bytes()[:-300] + b"\xff\xd9")  # Most crops end above the damage.
    flags = [*base, "--data_dir", data, "--epochs", 3]
    first, second = (
        train(tmp_path / mode, *flags, "--cache", mode, "--workers_per_gpu", n) for n, mode in enumerate(("on", "off"))
    )
    assert difference(first.weights, second.weights) == 0 and first.output.count("cut off or damaged") == 3


def test_flips_and_rotations_agree_with_torchvision(base, tmp_path):
    flags = [*base, "--input_image_size", 32]
    plain, flipped, rotated = (
        torch.cat(inputs_seen(tmp_path / str(n), *flags, *more)[1])
        for n, more in enumerate([[], ["--vflip"], ["--rotate", 20]])
    )
    assert ((flipped == plain).flatten(1).all(1) | (flipped == plain.flip(2)).flatten(1).all(1)).all()
    angles = torch.arange(-30, 31)
    turned = torch.stack([rotate(plain, int(angle), InterpolationMode.BILINEAR) for angle in angles])
    error, nearest = (turned - rotated)[..., 8:24, 8:24].abs().flatten(2).mean(2).min(0)
    assert error.max() < 0.03 and -20 <= angles[nearest].min() < -14 and 14 < angles[nearest].max() <= 20
