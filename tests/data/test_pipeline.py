"""The data pipeline as a whole, from the files to the batches that the model receives in real runs."""

import numpy as np
import torch
from helpers import NET, difference, inputs_seen, make_images, refusal, train
from PIL import Image

from imtrain.system.hardware import cores_per_rank


def test_data_depends_on_the_seed_and_not_on_workers_or_the_cache(base, tmp_path):
    flags = [*base, "--epochs", 2, "--auto_augment", "--color_jitter", 0.3, "--random_erase", "--mixup"]
    variants = ["--cache off --workers_per_gpu 0", "--cache on --workers_per_gpu 2", "--seed 1"]
    first, same, other = (inputs_seen(tmp_path / str(n), *flags, *v.split())[1] for n, v in enumerate(variants))
    assert torch.equal(torch.cat(first), torch.cat(same)) and not torch.equal(first[0], other[0])
    assert len(torch.cat(first).flatten(1).unique(dim=0)) == 96


def test_sampling_flags_and_progressive_sizes(base, tmp_path, out):
    data = make_images(tmp_path / "data", 3, classes={"black": (10,) * 3})
    make_images(data, 31, classes={"white": (245,) * 3})
    flags = ["--data_dir", data, "--batch_size", 30, "--epochs", 4, "--class_balanced", "--repeated_augment", 3]
    batches = inputs_seen(out, *base, *flags, "--progressive_resize", 8, "--input_image_size", 32)[1]
    assert [batch.shape[-1] for batch in batches] == [8, 16, 24, 32]
    is_white = (batches[0].mean((1, 2, 3)) > 0).view(10, 3)
    assert is_white.sum() == 15 and (is_white == is_white[:, :1]).all()


def test_a_non_square_input_size_works_throughout_a_run(base, trained, tmp_path, out):
    flags = [*base, "--input_image_size", "16x48", "--progressive_resize", 8, "--epochs", 2, "--cutmix", "--rotate", 9]
    flags += ["--teacher_arch", NET, "--teacher_load_parameters_from", trained.folder / "best.pth"]
    flags += ["--teacher_input_image_size", 24, "--teacher_feature_weight", 1, "--target_downsample_ratio", 2]
    run, batches = inputs_seen(out, *flags)
    assert [batch.shape[2:] for batch in batches] == [(8, 24)] * 4 + [(16, 48)] * 4
    assert run.checkpoint()["preprocessing"]["val_image_size"] == [16, 48]
    assert difference(train(tmp_path / "again", "--config", out / "options.yaml").weights, run.weights) == 0
    assert "HEIGHTxWIDTH" in refusal(tmp_path / "no", *base, "--input_image_size", "16x")


def test_a_damaged_jpeg_is_unreadable_whatever_the_crop_cache_and_workers(base, tmp_path):
    data = make_images(tmp_path / "data", 9, size=(200, 300))
    for file in data.glob("*/0.jpg"):
        file.write_bytes(file.read_bytes()[:-300] + b"\xff\xd9")  # Most crops end above the damage.
    flags = [*base, "--data_dir", data, "--epochs", 3]
    first, second = (
        train(tmp_path / mode, *flags, "--cache", mode, "--workers_per_gpu", n) for n, mode in enumerate(("on", "off"))
    )
    assert difference(first.weights, second.weights) == 0 and first.output.count("truncated or damaged") == 3


def test_dataloader_testing_needs_no_model(base, out):
    run = train(out, *base, "--dataloader_testing", "--epochs", 2, "--arch", "none", "--cutmix")
    assert run.output.count("images/s") == 2 and not list(out.glob("*.pth"))
    assert np.asarray(Image.open(out / "batch.png")).shape == (36, 144, 3)


def test_there_is_a_worker_for_each_core(data, out):
    run = train(out, "--data_dir", data, "--input_image_size", 8, "--dataloader_testing", "--epochs", 1)
    assert f" {min(cores_per_rank(), 64)} loader workers" in run.output
