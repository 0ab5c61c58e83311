"""Inputs that are not square, and the views that published weights are scored with."""

import random

import numpy as np
import pytest
import timm
import torch
from helpers import MEAN, NET, STD, difference, inputs_seen, make_images, refusal, train
from PIL import Image

from imtrain.data.decode import ArrayPicture
from imtrain.data.formats import from_pillow
from imtrain.data.mixup import MixFlags, Normalizer, draw_mix, partner_shares
from imtrain.data.transforms import Augmentation, Preprocessing
from imtrain.models.libraries import timm_settings
from imtrain.system.sizes import Size

SCENE = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8))


def assert_timms_view(preprocessing, config, shapes):
    transform = timm.data.create_transform(**config, use_prefetcher=True)
    for image in map(SCENE.resize, shapes):
        ours = preprocessing.evaluation_view(ArrayPicture(from_pillow(image)), preprocessing.val_size)[..., :3]
        errors = np.abs(ours - np.asarray(transform(image), int).transpose(1, 2, 0))
        assert errors.max() <= 2 and errors.mean() < 0.3, config  # torch and Pillow round differently.


def test_each_distinct_published_configuration_gives_timms_view():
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
        assert_timms_view(preprocessing, config, [(333, 250), (201, 317)])


def test_any_size_mode_and_share_give_timms_view():
    rng = random.Random(0)
    for _ in range(200):
        size, share = [rng.randint(20, 50), rng.randint(20, 50)], rng.choice([0.8, 0.875, 1, 1.15])
        config = {
            "crop_mode": rng.choice(["center", "squash", "border"]),
            "interpolation": "bilinear",
            "mean": [0.1, 0.5, 0.9],
        }
        preprocessing = Preprocessing(size, size, share, "resized", std=[1] * 3, **config)
        shape = rng.randint(50, 75), rng.randint(50, 75)
        assert_timms_view(preprocessing, config | {"input_size": (3, *size), "crop_pct": share}, [shape])


def test_fit_keeps_the_whole_image_and_its_shape_wherever_it_puts_it():
    augmentation = Augmentation(Preprocessing(32, 32, 0.875, "fit", "bilinear", [0, 0, 0], [1] * 3), hflip=False)
    strip, tops = np.random.default_rng(0).integers(1, 256, (8, 32, 4), np.uint8), set()
    for seed in range(200):
        fitted = augmentation.preprocessing.fitted(ArrayPicture(strip), Size(32, 32))
        out = augmentation.placed_anywhere(fitted, Size(32, 32), random.Random(seed))
        tops.add(top := out[..., :3].any((1, 2)).argmax())
        assert np.array_equal(out[top : top + 8], strip) and np.count_nonzero(out[..., :3]) == 8 * 32 * 3
    assert tops == set(range(25))


def test_mixing_and_erasing_reach_all_of_a_long_image():
    rng, pixels, reached = random.Random(0), torch.full((1, 8, 40, 4), 255, dtype=torch.uint8), 0
    for _ in range(50):
        mix = draw_mix(rng, Size(8, 40), MixFlags(False, 1, True, 1, 2))
        reached += (shares := partner_shares(mix, pixels))
        assert shares.mean().item() == pytest.approx(mix.share)
    normalizer = Normalizer(
        Preprocessing(8, 8, 1, "pad", "bilinear", [0] * 3, [1] * 3), torch.device("cpu"), erases=True
    )
    erased = normalizer.augmented(pixels, torch.tensor([[2, 30, 3, 7]]), None)[0, 0] == 0
    assert reached.all() and erased[2:5, 30:37].all() and erased.sum() == 21


def test_a_long_size_goes_through_a_whole_run(base, trained, tmp_path, out):
    flags = [*base, "--input_image_size", "16x48", "--progressive_resize", 8, "--epochs", 2, "--cutmix", "--rotate", 9]
    flags += ["--teacher_arch", NET, "--teacher_load_parameters_from", trained.folder / "best.pth"]
    flags += ["--teacher_input_image_size", 24, "--teacher_feature_weight", 1, "--target_downsample_ratio", 2]
    run, batches = inputs_seen(out, *flags)
    assert [batch.shape[2:] for batch in batches] == [(8, 24)] * 4 + [(16, 48)] * 4
    assert run.checkpoint()["preprocessing"]["val_image_size"] == [16, 48]
    assert difference(train(tmp_path / "again", "--config", out / "options.yaml").weights, run.weights) == 0
    assert "HEIGHTxWIDTH" in refusal(tmp_path / "no", *base, "--input_image_size", "16x")


def test_long_images_are_fitted_unless_a_crop_is_asked_for(tmp_path):
    data = make_images(tmp_path / "data", 10, size=(288, 72))
    flags = ["--data_dir", data, "--arch", NET, "--epochs", 1, "--input_image_size", 72, "--precision", "fp32"]
    run, (batch, *_) = inputs_seen(tmp_path / "fit", *flags, phase="eval")
    assert run.options["crop"] == "fit" and "keep only 25%" in run.output
    pixels = batch * STD + MEAN
    assert (pixels[:, :, :27] - MEAN).abs().max() < 0.005 < (pixels[:, :, 27, [0, -1]] - MEAN[:, 0]).abs().mean()
    assert train(run.folder, *flags, "--crop", "auto", "--epochs", 2, "--auto_resume").options["crop"] == "fit"
    for number, more in enumerate([["--crop", "resized"], ["--input_image_size", "32x128"]]):
        assert train(tmp_path / str(number), *flags, *more).options["crop"] == "resized"
