"""Order, crops, erasing and mixing: seeded property tests, and agreement with torchvision and Pillow."""

import random

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared
from PIL import Image
from torchvision import transforms

from imtrain.data.decode import ArrayImage, open_bytes
from imtrain.data.mixup import Mixup, Normalizer, partners
from imtrain.data.sampler import TrainingSampler, evaluation_batches
from imtrain.data.transforms import Augmentation, Preprocessing, random_crop_box, resized_crop
from imtrain.system.sizes import Size

VIEW = Preprocessing(24, 24, 0.875, "resized", "bilinear", [0.4, 0.5, 0.6], [0.2, 0.3, 0.25])


def test_ranks_share_out_the_updates_of_one_process():
    rng = random.Random(0)
    for _ in range(200):
        total, batch, ranks, effective = rng.randint(1, 90), rng.randint(2, 9), rng.randint(1, 4), rng.randint(1, 50)
        labels, seed, start = np.arange(total) % 3, rng.randrange(99), rng.choice([0, rng.randrange(total)])
        order = TrainingSampler(labels, seed, batch, effective).order(5)
        assert sorted(order) == list(range(total))
        by_rank = [
            TrainingSampler(labels, seed, batch, effective, rank, ranks).batches(5, start) for rank in range(ranks)
        ]
        done, update = start, []
        for step in zip(*by_rank, strict=True):
            update += [index for each in step for index in each.indices[: each.unpadded_size]]
            assert {(len(each.indices), each.ends_update) for each in step} == {(batch, step[0].ends_update)}
            if step[0].ends_update:
                assert update == list(order[done:][:effective]) and step[0].update_samples == len(update)
                done, update = done + len(update), []
        assert done == total and not update


def test_evaluation_counts_each_image_once_in_equally_many_steps():
    rng = random.Random(0)
    for _ in range(200):
        total, batch, ranks = rng.randint(1, 60), rng.randint(1, 9), rng.randint(1, 5)
        plans = [evaluation_batches(total, batch, rank, ranks) for rank in range(ranks)]
        assert sorted(index for plan in plans for request in plan for index in request.indices) == list(range(total))
        assert len(set(map(len, plans))) == 1


def test_balanced_and_repeated_orders():
    labels = np.repeat([0, 2, 5], [80, 15, 4])
    sampler = TrainingSampler(labels, 0, 8, 8, class_balanced=True)
    assert np.bincount(labels[sampler.order(0)]).tolist() == [33, 0, 33, 0, 0, 33]
    assert len({index for epoch in range(30) for index in sampler.order(epoch)}) == 99
    repeated = TrainingSampler(labels, 0, 8, 8, repeats=3)
    assert np.unique(repeated.order(0), return_counts=True)[1].tolist() == [3] * 33
    assert set(repeated.order(0)) != set(repeated.order(1))


@pytest.mark.parametrize("shape", [(375, 500), (40, 600)])
@pytest.mark.parametrize("ranges", [((0.08, 1), (3 / 4, 4 / 3)), ((0.6, 0.9), (1, 3))])
def test_crops_have_torchvisions_distribution(shape, ranges):
    torch.manual_seed(0)
    rng, image = random.Random(0), torch.empty(1, *shape)
    ours = np.array([random_crop_box(rng, *shape, *ranges) for _ in range(3000)])
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, *ranges) for _ in range(3000)])
    for first, second in zip(np.sort(ours, 0).T, np.sort(theirs, 0).T, strict=True):
        gaps = np.searchsorted(first, first, "right") - np.searchsorted(second, first, "right")
        assert np.abs(gaps).max() / 3000 < 0.05  # Kolmogorov-Smirnov at p = 0.001.


@needs_shared
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_real_crops_stay_within_a_grey_level_of_pillow(interpolation):
    rng, errors = random.Random(0), []
    for file in sorted((SHARED / "data/imagenet-sample").rglob("*.JPEG")):
        picture = open_bytes(file.read_bytes())
        top, left, height, width = box = random_crop_box(rng, picture.height, picture.width)
        wanted = Image.open(file).convert("RGB").crop((left, top, left + width, top + height))
        wanted = np.asarray(wanted.resize((224, 224), Image.Resampling[interpolation.upper()]), float)
        errors.append(np.abs(resized_crop(picture, box, Size(224, 224), interpolation)[..., :3] - wanted).mean())
    assert len(errors) == 300 and np.mean(errors) < 1


@pytest.mark.parametrize("shape", [(50, 37), (31, 64), (9, 9)])
def test_the_evaluation_view_is_torchvisions(shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 4), dtype=np.uint8)
    wanted = transforms.CenterCrop(24)(transforms.Resize(27)(Image.fromarray(pixels[..., :3].copy())))
    assert np.abs(VIEW.eval_transform(ArrayImage(pixels), Size(24, 24))[..., :3] - np.asarray(wanted, int)).max() <= 1


def test_normalising_and_erasing_agree_with_torchvision():
    pixels, boxes = torch.randint(256, (50, 24, 24, 4), dtype=torch.uint8), np.zeros((50, 4), np.int64)
    Augmentation(VIEW, erase_probability=0.5).apply_after_crop(
        pixels.numpy(), list(map(random.Random, range(50))), boxes
    )
    found = Normalizer(VIEW, torch.device("cpu"))(pixels, torch.tensor(boxes))
    plain = transforms.Normalize(VIEW.mean, VIEW.std)(pixels[..., :3].permute(0, 3, 1, 2) / 255)
    wanted = [transforms.functional.erase(image, *box, 0) for image, box in zip(plain, boxes, strict=True)]
    torch.testing.assert_close(found, torch.stack(wanted))
    assert found.is_contiguous(memory_format=torch.channels_last) and 15 < (boxes[:, 2] > 0).sum() < 35


@pytest.mark.parametrize("count", [1, 2, 7])
def test_mixed_targets_are_the_shares_of_the_pixels(count):
    unit = Preprocessing(12, 12, 1, "resized", "bilinear", [0] * 3, [1] * 3)
    rng, mixup, is_uniform = random.Random(0), Mixup(0.8, 1.0, 3), set()
    labels = torch.arange(count) % 3
    pixels = (255 * torch.eye(4)[labels]).byte()[:, None, None].repeat(1, 12, 12, 1)  # Class c is pure channel c.
    for _ in range(60):
        images, targets = mixup(Normalizer(unit, torch.device("cpu"))(pixels), labels, rng)
        is_uniform.add(bool((images == images[..., :1, :1]).all()))
        torch.testing.assert_close(images.mean((2, 3)), targets)
        torch.testing.assert_close(targets.sum(1), torch.ones(count))
        assert images.is_contiguous(memory_format=torch.channels_last)
    assert is_uniform == {True, count == 1}  # Both mixup and CutMix occur. A single image is its own partner.


def test_repeats_of_an_image_are_not_mixed_with_each_other():
    batch = torch.from_numpy(TrainingSampler(np.zeros(99), 0, 8, 8, repeats=4).batches(0)[1].indices)
    assert (partners(batch) != batch).all()


def test_the_mixup_weight_has_the_beta_distribution():
    rng, mixup, reference = random.Random(0), Mixup(0.2, 0, 2), torch.distributions.Beta(0.2, 0.2)
    weights = [mixup(torch.zeros(2, 3, 1, 1), torch.arange(2), rng)[1][0, 1].item() for _ in range(4000)]
    assert (np.mean(weights), np.var(weights)) == pytest.approx(
        (reference.mean.item(), reference.variance.item()), abs=0.02
    )
