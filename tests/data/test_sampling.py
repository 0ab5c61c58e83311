"""Order, crops, erasing and mixing: seeded property tests, and agreement with torchvision and Pillow."""

import random

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared
from PIL import Image
from torchvision import transforms

from imtrain.data.decode import ArrayPicture, open_bytes
from imtrain.data.mixup import MixFlags, Normalizer, draw_mix, mix_targets, partners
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
        plans = [
            TrainingSampler(labels, seed, batch, effective, rank, ranks).updates(5, start) for rank in range(ranks)
        ]
        assert sum(update.samples for update in plans[0]) == total - start
        for number, updates in enumerate(zip(*plans, strict=True)):
            requests = [request for step in zip(*(u.batches for u in updates), strict=True) for request in step]
            counted = [index for request in requests for index in request.indices[: request.counted]]
            assert counted == list(order[start + number * effective :][:effective])
            assert {len(request.indices) for request in requests} == {batch}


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
    assert (
        np.abs(VIEW.evaluation_view(ArrayPicture(pixels), Size(24, 24))[..., :3] - np.asarray(wanted, int)).max() <= 1
    )


def test_normalising_and_erasing_agree_with_torchvision():
    pixels, boxes = torch.randint(256, (50, 24, 24, 4), dtype=torch.uint8), np.zeros((50, 4), np.int64)
    Augmentation(VIEW, erase_probability=0.5).finish(pixels.numpy(), list(map(random.Random, range(50))), boxes)
    found = Normalizer(VIEW, torch.device("cpu"), erases=True).augmented(pixels, torch.tensor(boxes), None)
    plain = transforms.Normalize(VIEW.mean, VIEW.std)(pixels[..., :3].permute(0, 3, 1, 2) / 255)
    wanted = [transforms.functional.erase(image, *box, 0) for image, box in zip(plain, boxes, strict=True)]
    torch.testing.assert_close(found, torch.stack(wanted))
    assert found.is_contiguous(memory_format=torch.channels_last) and 15 < (boxes[:, 2] > 0).sum() < 35


@pytest.mark.parametrize("count", [1, 2, 7])
def test_mixed_targets_are_the_shares_of_the_pixels(count):
    unit = Preprocessing(12, 12, 1, "resized", "bilinear", [0] * 3, [1] * 3)
    rng, prepare, kinds = random.Random(0), Normalizer(unit, torch.device("cpu")).augmented, set()
    labels = torch.arange(count) % 3
    pixels = (255 * torch.eye(4)[labels]).byte()[:, None, None].repeat(1, 12, 12, 1)  # Class c is pure channel c.
    for _ in range(60):
        mix = draw_mix(rng, Size(12, 12), MixFlags(True, 0.8, True, 1.0, 3))
        kinds.add(mix.box is None)
        targets = mix_targets(labels, mix, 3)
        torch.testing.assert_close(prepare(pixels, None, mix).mean((2, 3)), targets)
        torch.testing.assert_close(targets.sum(1), torch.ones(count))
    assert kinds == {True, False}


def test_repeats_of_an_image_are_not_mixed_with_each_other():
    batch = torch.from_numpy(TrainingSampler(np.zeros(99), 0, 8, 8, repeats=4).updates(0)[1].batches[0].indices)
    assert (partners(batch) != batch).all()


def test_the_mixup_share_has_the_beta_distribution():
    rng, reference = random.Random(0), torch.distributions.Beta(0.2, 0.2)
    shares = [draw_mix(rng, Size(8, 8), MixFlags(True, 0.2, False, 1.0, 3)).share for _ in range(4000)]
    assert (np.mean(shares), np.var(shares)) == pytest.approx(
        (reference.mean.item(), reference.variance.item()), abs=0.02
    )
