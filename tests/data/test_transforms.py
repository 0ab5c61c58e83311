"""The evaluation transform and the augmentations, compared with those of timm and torchvision."""

import math
import random

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import MEAN, NET, STD, inputs_seen, make_images, torchvision_batch, train
from PIL import Image
from timm.data import rand_augment_transform
from torchvision.transforms import v2
from torchvision.transforms.functional import InterpolationMode, rotate

from global_utils import parse_cmd_options
from imtrain.data.decode import ArrayImage
from imtrain.data.formats import from_pillow
from imtrain.data.mixup import Mixup, Normalizer
from imtrain.data.transforms import Augmentation, Preprocessing, build_augmentation
from imtrain.models.libraries import timm_settings
from imtrain.system.settings import seed_libraries
from imtrain.system.sizes import Size

SCENE = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8))
NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(72, 72, 3), dtype=np.uint8))
POLICIES = {
    "--auto_augment": lambda mode, fill: v2.AutoAugment(interpolation=mode, fill=fill),
    "--trivial_augment": lambda mode, fill: v2.TrivialAugmentWide(interpolation=mode, fill=fill),
    "--rand_augment 9": lambda mode, fill: rand_augment_transform(
        "rand-m9-mstd0.5-inc1", {"img_mean": fill, "interpolation": Image.Resampling[mode.name]}
    ),
}


def assert_matches_timm(preprocessing, config, shapes):
    transform = timm.data.create_transform(**config, use_prefetcher=True)
    for image in map(SCENE.resize, shapes):
        ours = preprocessing.eval_transform(ArrayImage(from_pillow(image)), preprocessing.val_size)[..., :3]
        errors = np.abs(ours - np.asarray(transform(image), int).transpose(1, 2, 0))
        assert errors.max() <= 2 and errors.mean() < 0.3, config  # torch and Pillow round differently.


def test_evaluation_matches_timm_for_every_pretrained_configuration():
    distinct = {}
    for name in timm.list_pretrained():
        config = timm.data.resolve_data_config(pretrained_cfg=vars(timm.models.get_pretrained_cfg(name)))
        distinct[repr(config)] = name, config
    assert {config["crop_mode"] for _, config in distinct.values()} == {"center", "squash", "border"}
    for name, config in distinct.values():
        settings = timm_settings(f"timm:{name}")
        del settings["num_classes"]
        preprocessing = Preprocessing(**settings, val_image_size=settings["input_image_size"], crop="resized")
        assert (tuple(preprocessing.mean), tuple(preprocessing.std)) == (tuple(config["mean"]), tuple(config["std"]))
        assert_matches_timm(preprocessing, config, [(333, 250), (201, 317)])


def test_evaluation_matches_timm_for_any_size_crop_mode_and_crop_pct():
    rng = random.Random(0)
    for _ in range(200):
        size, crop_pct = [rng.randint(20, 50), rng.randint(20, 50)], rng.choice([0.8, 0.875, 1, 1.15])
        config = {
            "crop_mode": rng.choice(["center", "squash", "border"]),
            "interpolation": "bilinear",
            "mean": [0.1, 0.5, 0.9],
        }
        preprocessing = Preprocessing(size, size, crop_pct, "resized", std=[1] * 3, **config)
        shape = rng.randint(50, 75), rng.randint(50, 75)
        assert_matches_timm(preprocessing, config | {"input_size": (3, *size), "crop_pct": crop_pct}, [shape])


def test_fit_keeps_the_whole_image_and_its_aspect_ratio_at_every_position():
    augmentation = Augmentation(Preprocessing(32, 32, 0.875, "fit", "bilinear", [0, 0, 0], [1] * 3), hflip=False)
    strip, tops = np.random.default_rng(0).integers(1, 256, (8, 32, 4), np.uint8), set()
    for seed in range(200):
        resized = augmentation.preprocessing.resize_to_fit(ArrayImage(strip), Size(32, 32))
        out = augmentation.random_pad(resized, Size(32, 32), random.Random(seed))
        tops.add(top := out[..., :3].any((1, 2)).argmax())
        assert np.array_equal(out[top : top + 8], strip) and np.count_nonzero(out[..., :3]) == 8 * 32 * 3
    assert tops == set(range(25))


def test_mixing_and_erasing_cover_all_of_a_non_square_image():
    rng, cutmix, reached = random.Random(0), Mixup(0, 1, 2), 0
    black_and_white = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 3, 8, 40)
    for _ in range(50):
        images, targets = cutmix(black_and_white, torch.arange(2), rng)
        reached += images[0]
        assert images[0].mean().item() == pytest.approx(targets[0, 1].item())
    normalizer = Normalizer(Preprocessing(8, 8, 1, "pad", "bilinear", [0] * 3, [1] * 3), torch.device("cpu"))
    erased = normalizer(torch.full((1, 8, 40, 4), 255, dtype=torch.uint8), torch.tensor([[2, 30, 3, 7]]))[0, 0] == 0
    assert reached.all() and erased[2:5, 30:37].all() and erased.sum() == 21


def test_elongated_images_default_to_crop_fit(tmp_path):
    data = make_images(tmp_path / "data", 10, size=(288, 72))
    flags = ["--data_dir", data, "--arch", NET, "--epochs", 1, "--input_image_size", 72, "--precision", "fp32"]
    run, (batch, *_) = inputs_seen(tmp_path / "fit", *flags, phase="eval")
    assert run.options["crop"] == "fit" and "keep only 25%" in run.output
    pixels = batch * STD + MEAN
    assert (pixels[:, :, :27] - MEAN).abs().max() < 0.005 < (pixels[:, :, 27, [0, -1]] - MEAN[:, 0]).abs().mean()
    assert train(run.folder, *flags, "--crop", "auto", "--epochs", 2, "--auto_resume").options["crop"] == "fit"
    for number, more in enumerate([["--crop", "resized"], ["--input_image_size", "32x128"]]):
        assert train(tmp_path / str(number), *flags, *more).options["crop"] == "resized"


@pytest.fixture(scope="module")
def unaugmented(base, tmp_path_factory):
    return torch.cat(inputs_seen(tmp_path_factory.mktemp("plain") / "run", *base)[1])


@pytest.mark.parametrize(
    ("flags", "minimum", "maximum"),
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
def test_each_augmentation_changes_the_expected_number_of_images(base, unaugmented, out, flags, minimum, maximum):
    seen = torch.cat(inputs_seen(out, *base, *flags.split())[1])
    assert minimum <= (seen != unaugmented).flatten(1).any(1).sum() <= maximum


def test_pad_crops_are_shifted_and_mirrored_copies(base, data, out):
    seen = torch.cat(inputs_seen(out, *base, "--crop", "auto", "--batch_size", 45)[1])
    padded = F.pad(torchvision_batch(data / "train", resized=(16, 16))[0], [4] * 4)
    crops = padded.unfold(2, 16, 1).unfold(3, 16, 1).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    distance, nearest = torch.cdist(seen.flatten(1), torch.cat([crops, crops.flip(3)]).flatten(1), math.inf).min(1)
    assert distance.max() < 0.02 and len((nearest % 81).unique()) > 20 and len((nearest // len(crops)).unique()) == 2


def test_flips_and_rotations_agree_with_torchvision(base, tmp_path):
    flags = [*base, "--input_image_size", 32]
    plain, flipped, rotated = (
        torch.cat(inputs_seen(tmp_path / str(n), *flags, *more)[1])
        for n, more in enumerate([[], ["--vflip"], ["--rotate", 20]])
    )
    assert ((flipped == plain).flatten(1).all(1) | (flipped == plain.flip(2)).flatten(1).all(1)).all()
    angles = torch.arange(-30, 31)
    candidates = torch.stack([rotate(plain, int(angle), InterpolationMode.BILINEAR) for angle in angles])
    error, nearest = (candidates - rotated)[..., 8:24, 8:24].abs().flatten(2).mean(2).min(0)
    assert error.max() < 0.03 and -20 <= angles[nearest].min() < -14 and 14 < angles[nearest].max() <= 20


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
def test_policies_match_their_libraries_for_each_interpolation_and_fill(policy, interpolation, fill_flag, mode, fill):
    flags = parse_cmd_options(["--data_dir", ".", *policy.split(), "--augment_fill", fill_flag])
    preprocessing = Preprocessing(72, 72, 0.875, "resized", interpolation, [0.2, 0.4, 0.6], [1] * 3)
    [ours] = build_augmentation(flags, preprocessing).policies
    theirs = POLICIES[policy](v2.InterpolationMode[mode], fill)
    for seed in range(40):
        seed_libraries(seed)
        expected = theirs(NOISE)
        seed_libraries(seed)
        assert ours(NOISE, random.Random(seed)).tobytes() == expected.tobytes()
