"""The cache changes no pixel, spares the decoding, and leaves memory for others."""

import dataclasses
import io
import multiprocessing
import os
import random
import re
import resource
import shutil
import time
import types

import numpy as np
import psutil
import pytest
from helpers import difference, launch, make_images, put_text, refusal, start_by_hand, train
from PIL import Image

from imtrain.data.cache import SECONDS_BETWEEN_LOOKS, Footprint, ImageCache, may_grow, must_give_back, node_budget
from imtrain.data.dataset import ImageDataset
from imtrain.data.decode import encode_tiled
from imtrain.data.readers.split import Split
from imtrain.data.sampler import seeded_rngs
from imtrain.data.transforms import Augmentation, Preprocessing, random_crop_box
from imtrain.distributed.comm import ProcessGroup
from imtrain.system import linux
from imtrain.system.hardware import Memory, core_share
from imtrain.system.sizes import Size

SIZE, GB = Size(24, 24), 2**30


def picture(width, height, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def coded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def untidy_images():
    rng, turned = random.Random(0), Image.Exif()
    turned[274] = 6
    for number, longest in enumerate([3, 30, 60, 130, 300, 700] * 2):
        image = picture(rng.randint(longest // 3, longest), rng.randint(longest // 3, longest), number)
        yield from (coded(image, "JPEG"), coded(image, "JPEG", exif=turned), coded(image.convert("L"), "JPEG"))
        yield from (coded(image, "PNG"), coded(image.convert("P"), "PNG"), np.asarray(image))
        yield encode_tiled(np.asarray(image.convert("RGBX")), 90)
    yield b"no image"


def views_of(images, crop="resized", own_bytes=None, reads=None):
    def read(row):
        if reads is not None:
            reads.append(row)
        return images[row]

    preprocessing = Preprocessing(24, 24, 0.875, crop or "resized", "bilinear", [0.5] * 3, [1] * 3)
    split = Split.of("", list(map(str, range(len(images)))), ["a"] * len(images), read)
    cache = None if own_bytes is None else ImageCache(len(images), own_bytes, ProcessGroup())
    return ImageDataset(split, preprocessing, SIZE, crop and Augmentation(preprocessing), 0, cache)


def epoch_of(views, epoch, size=SIZE):
    order, out = np.arange(len(views.split)), np.empty((len(views.split), *size, 4), np.uint8)
    made = views.make(order, epoch, order, out)
    return out[..., :3].tobytes(), made.used.tolist(), made.failures


@pytest.mark.parametrize("own_bytes", [GB, 50_000, 0])
@pytest.mark.parametrize("crop", ["resized", "pad", "fit", None])
def test_no_pixel_depends_on_what_the_cache_holds(crop, own_bytes):
    images = list(untidy_images())
    plain, cached = views_of(images, crop), views_of(images, crop, own_bytes)
    for epoch, side in enumerate([8, 8, 16, 24, 24, 24, 24, 24]):
        if epoch == 6:
            cached.cache.give_back()
        assert epoch_of(cached, epoch, Size(side, side)) == epoch_of(plain, epoch, Size(side, side))


@pytest.mark.parametrize(
    ("kind", "sides", "crop", "kept_pixels"),
    [
        ("JPEG", (45, 33), "resized", 45 * 33),
        ("JPEG", (432, 320), "resized", 108 * 80 + 54 * 40),
        ("PNG", (432, 320), "resized", 108 * 80),
        ("JPEG", (432, 320), "pad", 24 * 24),
        ("JPEG", (432, 216), "fit", 24 * 12),
    ],
)
def test_images_are_decoded_once_and_kept_at_the_scale_that_they_need(kind, sides, crop, kept_pixels):
    reads, count = [], 200
    views = views_of([coded(picture(*sides), kind)] * count, crop, GB, reads)
    for epoch in range(4):
        epoch_of(views, epoch)
    assert len(reads) < 1.1 * count  # A few small crops need the file again.
    held = os.fstat(views.cache.file).st_blocks * 512
    assert 3 * kept_pixels <= held / count < 3 * kept_pixels + 200
    views.cache.give_back()
    assert os.fstat(views.cache.file).st_blocks * 512 < 200 * count


def test_a_turned_jpeg_is_cut_alike_from_a_few_pixels():
    (turned := Image.Exif())[274] = 6
    images = [coded(picture(73, 97), "JPEG", exif=turned)] * 50
    assert epoch_of(views_of(images, own_bytes=GB), 0, Size(6, 6)) == epoch_of(views_of(images), 0, Size(6, 6))


def test_the_cache_stops_growing_and_then_goes_as_memory_runs_short(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "PROC", put_text(tmp_path / "proc/self/cgroup", "0::/").parents[1])
    put_text(tmp_path / "memory.max", str(GB))
    images = [coded(picture(100, 100), "JPEG")] * 100
    plain, cached = views_of(images), views_of(images, own_bytes=GB)
    cache = cached.cache
    for epoch, (free, grows, is_empty) in enumerate([(GB, True, False), (2**23, False, False), (2**18, False, True)]):
        put_text(tmp_path / "memory.current", str(GB - free))
        time.sleep(SECONDS_BETWEEN_LOOKS)
        assert epoch_of(cached, epoch) == epoch_of(plain, epoch)
        assert (os.fstat(cache.file).st_blocks * 512 < 20_000) == is_empty and cache.has_room(0, 1) == grows


def test_memory_is_given_back_only_once_no_other_process_is_reading_it():
    views = views_of([coded(picture(100, 100), "JPEG")] * 100, own_bytes=GB)
    epoch_of(views, 0)
    cache, (here, there) = views.cache, multiprocessing.Pipe()

    def read_slowly():
        with cache.in_use():
            there.send("reading")
            there.recv()
            there.send(sum(int(kept.sum()) for form in range(4) if (kept := cache.get(99, form)) is not None))

    reader = multiprocessing.get_context("fork").Process(target=read_slowly)
    reader.start()
    here.recv()
    cache.give_back()
    held = os.fstat(cache.file).st_blocks
    here.send("go on")
    reader.join()
    assert reader.exitcode == 0 and here.recv() > 0 and os.fstat(cache.file).st_blocks < held / 10


def test_crops_of_a_large_png_are_cut_from_pillows_reduced_copy():
    image = picture(432, 320)
    views = views_of([coded(image, "PNG")] * 50)
    views.augmentation = dataclasses.replace(views.augmentation, hflip=False)
    made = np.frombuffer(epoch_of(views, 0)[0], np.uint8).reshape(50, *SIZE, 3)
    boxes = [random_crop_box(rng, 320, 432) for rng in seeded_rngs((0, 0), list(range(50)))]
    for own, box in zip(made, boxes, strict=True):
        shrink = 4 if min(box.height, box.width) >= 4 * 24 else 1
        crop = Image.fromarray(box.cut(np.asarray(image.reduce(shrink)), shrink))
        assert np.abs(own - np.asarray(crop.resize(SIZE, Image.Resampling.BILINEAR), int)).max() <= 1


def test_the_budget_is_half_the_memory_and_spares_files_that_fit():
    assert node_budget(Footprint(1 * GB, 7 * GB), 100 * GB, 0) == 50 * GB
    assert node_budget(Footprint(900 * GB, 999 * GB), 100 * GB, 0) == 50 * GB
    assert node_budget(Footprint(1 * GB, 7 * GB), 100 * GB, 128) == 40 * GB  # A quarter more for page tables.
    held = node_budget(Footprint(90 * GB, 600 * GB), 100 * GB, 0)
    assert held + 90 * GB * (1 - held / (600 * GB)) == pytest.approx(100 * GB)


@pytest.mark.parametrize("seed", range(20))
def test_any_number_of_runs_leave_memory_free(seed):
    rng, total = random.Random(seed), 1000
    held = [0] * rng.randint(1, 6)
    for step in range(20_000):
        run = rng.randrange(len(held)) if seed % 2 else step * len(held) // 20_000  # At once, or one after another.
        held[run] += may_grow(held[run], Memory(total, total - sum(held)))
    free = total - sum(held)
    assert sum(held) >= total / 2 and free > total / 8 and max(held) <= total / 2
    assert not must_give_back(max(held), Memory(total, free)) and must_give_back(max(held), Memory(total, 50))


@pytest.fixture(scope="module")
def too_large(base, tmp_path_factory):
    """4.9 MB when decoded."""
    data = make_images(tmp_path_factory.mktemp("large"), 40, size=(128, 128))
    return [*base, "--data_dir", data, "--input_image_size", 72, "--epochs", 3]


@pytest.mark.parametrize(("launcher", "ranks"), [("alone", 1), ("hand", 2)])
def test_a_job_with_little_memory_keeps_what_fits(too_large, tmp_path, launcher, ranks):
    partly = launch(launcher, ranks, tmp_path / "partly", *too_large, env={"SLURM_MEM_PER_NODE": "4"})
    whole = launch(launcher, ranks, tmp_path / "whole", *too_large)
    assert difference(partly.weights, whole.weights) == 0 and "the cache holds" not in whole.output
    assert re.findall(r"the cache holds (\d+)%", partly.output) == ["39"]


def have_a_temporary_file_on_a_disk_that_fills_up():
    linux._call_libc = lambda *arguments: -1
    free = 8 * 2**20 // (1 + int(os.environ["TEST_RANK"]))
    shutil.disk_usage = lambda folder: types.SimpleNamespace(free=free)


def test_ranks_that_see_different_room_on_the_disk_divide_the_cache_alike(too_large, tmp_path):
    started = start_by_hand(
        [tmp_path / "partly"] * 2, *too_large, prepare=have_a_temporary_file_on_a_disk_that_fills_up
    )
    partly, _ = (each.finish() for each in started)
    assert difference(partly.weights, launch("hand", 2, tmp_path / "whole", *too_large).weights) == 0
    assert "the cache holds" in partly.output


def test_cache_on_is_refused_unless_all_fits(too_large, out):
    assert "Drop the flag" in refusal(out, *too_large, "--cache", "on", env={"SLURM_MEM_PER_NODE": "4"})


def test_views_of_each_progressive_size_count(too_large, out):
    flags, little = (
        [*too_large, "--crop", "fit", "--epochs", 8, "--progressive_resize", 56],
        {"SLURM_MEM_PER_NODE": "6"},
    )
    assert "Drop the flag" in refusal(out, *flags, "--cache", "on", env=little)
    assert re.search(r"the cache holds 3\d%", train(out, *flags, env=little).output)  # Of the last size.


def limit_addresses():
    most = psutil.Process().memory_info().vms + GB
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


def limit_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


@pytest.mark.parametrize("ulimit", [limit_addresses, limit_files])
def test_the_cache_keeps_within_ulimits(base, trained, out, ulimit):
    assert difference(train(out, *base, "--epochs", 4, "--ema", prepare=ulimit).weights, trained.weights) == 0


def test_there_is_a_worker_for_each_core(data, out):
    run = train(out, "--data_dir", data, "--input_image_size", 8, "--dataloader_testing", "--epochs", 1)
    assert f" {min(core_share(), 64)} loader workers" in run.output
