"""The cache changes no pixel, avoids repeated decoding, and leaves memory free for other programs."""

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

from imtrain.data.cache import MEMORY_CHECK_SECONDS, Footprint, ImageCache, may_grow, must_release, node_budget
from imtrain.data.dataset import ImageDataset
from imtrain.data.decode import encode_tiled
from imtrain.data.readers.split import Split
from imtrain.data.sampler import seeded_rngs
from imtrain.data.transforms import Augmentation, Preprocessing, random_crop_box
from imtrain.distributed.comm import ProcessGroup
from imtrain.system import linux
from imtrain.system.hardware import Memory
from imtrain.system.sizes import Size

SIZE, GB = Size(24, 24), 2**30


def make_image(width, height, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def mixed_images():
    rng, rotated = random.Random(0), Image.Exif()
    rotated[274] = 6
    for number, longest in enumerate([3, 30, 60, 130, 300, 700] * 2):
        image = make_image(rng.randint(longest // 3, longest), rng.randint(longest // 3, longest), number)
        yield from (encoded(image, "JPEG"), encoded(image, "JPEG", exif=rotated), encoded(image.convert("L"), "JPEG"))
        yield from (encoded(image, "PNG"), encoded(image.convert("P"), "PNG"), np.asarray(image))
        yield encode_tiled(np.asarray(image.convert("RGBX")), 90)
    yield b"not an image"


def make_dataset(images, crop="resized", cache_bytes=None, reads=None):
    def read(row):
        if reads is not None:
            reads.append(row)
        return images[row]

    preprocessing = Preprocessing(24, 24, 0.875, crop or "resized", "bilinear", [0.5] * 3, [1] * 3)
    split = Split.of("", list(map(str, range(len(images)))), ["a"] * len(images), read)
    cache = None if cache_bytes is None else ImageCache(len(images), cache_bytes, ProcessGroup())
    return ImageDataset(split, preprocessing, SIZE, crop and Augmentation(preprocessing), 0, cache)


def load_epoch(dataset, epoch, size=SIZE):
    order, out = np.arange(len(dataset.split)), np.empty((len(dataset.split), *size, 4), np.uint8)
    result = dataset.load(order, epoch, order, out)
    return out[..., :3].tobytes(), result.indices.tolist(), result.failures


@pytest.mark.parametrize("cache_bytes", [GB, 50_000, 0])
@pytest.mark.parametrize("crop", ["resized", "pad", "fit", None])
def test_no_pixel_depends_on_what_the_cache_holds(crop, cache_bytes):
    images = list(mixed_images())
    uncached, cached = make_dataset(images, crop), make_dataset(images, crop, cache_bytes)
    for epoch, side in enumerate([8, 8, 16, 24, 24, 24, 24, 24]):
        if epoch == 6:
            cached.cache.release()
        assert load_epoch(cached, epoch, Size(side, side)) == load_epoch(uncached, epoch, Size(side, side))


@pytest.mark.parametrize(
    ("kind", "sides", "crop", "cached_pixels"),
    [
        ("JPEG", (45, 33), "resized", 45 * 33),
        ("JPEG", (432, 320), "resized", 108 * 80 + 54 * 40),
        ("PNG", (432, 320), "resized", 108 * 80),
        ("JPEG", (432, 320), "pad", 24 * 24),
        ("JPEG", (432, 216), "fit", 24 * 12),
    ],
)
def test_images_are_decoded_once_and_cached_at_the_scale_that_they_need(kind, sides, crop, cached_pixels):
    reads, count = [], 200
    dataset = make_dataset([encoded(make_image(*sides), kind)] * count, crop, GB, reads)
    for epoch in range(4):
        load_epoch(dataset, epoch)
    assert len(reads) < 1.1 * count  # A few small crops need the file again.
    used = os.fstat(dataset.cache.fd).st_blocks * 512
    assert 3 * cached_pixels <= used / count < 3 * cached_pixels + 200
    dataset.cache.release()
    assert os.fstat(dataset.cache.fd).st_blocks * 512 < 200 * count


def test_tiny_crops_of_a_rotated_jpeg_do_not_depend_on_the_cache():
    (rotated := Image.Exif())[274] = 6
    images = [encoded(make_image(73, 97), "JPEG", exif=rotated)] * 50
    assert load_epoch(make_dataset(images, cache_bytes=GB), 0, Size(6, 6)) == load_epoch(
        make_dataset(images), 0, Size(6, 6)
    )


def test_the_cache_stops_growing_and_is_then_released_as_memory_runs_low(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "CGROUPS", tmp_path)
    monkeypatch.setattr(linux, "PROC", put_text(tmp_path / "proc/self/cgroup", "0::/").parents[1])
    put_text(tmp_path / "memory.max", str(GB))
    images = [encoded(make_image(100, 100), "JPEG")] * 100
    uncached, cached = make_dataset(images), make_dataset(images, cache_bytes=GB)
    cache = cached.cache
    for epoch, (free, grows, is_empty) in enumerate([(GB, True, False), (2**23, False, False), (2**18, False, True)]):
        put_text(tmp_path / "memory.current", str(GB - free))
        time.sleep(MEMORY_CHECK_SECONDS)
        assert load_epoch(cached, epoch) == load_epoch(uncached, epoch)
        assert (os.fstat(cache.fd).st_blocks * 512 < 20_000) == is_empty and cache.has_room(0, 1) == grows


def test_memory_is_freed_only_when_no_other_process_is_reading_it():
    dataset = make_dataset([encoded(make_image(100, 100), "JPEG")] * 100, cache_bytes=GB)
    load_epoch(dataset, 0)
    cache, (parent_end, child_end) = dataset.cache, multiprocessing.Pipe()

    def read_slowly():
        with cache.access():
            child_end.send("reading")
            child_end.recv()
            child_end.send(
                sum(int(pixels.sum()) for variant in range(4) if (pixels := cache.get(99, variant)) is not None)
            )

    reader = multiprocessing.get_context("fork").Process(target=read_slowly)
    reader.start()
    parent_end.recv()
    cache.release()
    used = os.fstat(cache.fd).st_blocks
    parent_end.send("continue")
    reader.join()
    assert reader.exitcode == 0 and parent_end.recv() > 0 and os.fstat(cache.fd).st_blocks < used / 10


def test_crops_of_a_large_png_come_from_a_copy_reduced_by_pillow():
    image = make_image(432, 320)
    dataset = make_dataset([encoded(image, "PNG")] * 50)
    dataset.augmentation = dataclasses.replace(dataset.augmentation, hflip=False)
    samples = np.frombuffer(load_epoch(dataset, 0)[0], np.uint8).reshape(50, *SIZE, 3)
    boxes = [random_crop_box(rng, 320, 432) for rng in seeded_rngs((0, 0), list(range(50)))]
    for sample, box in zip(samples, boxes, strict=True):
        reduction = 4 if min(box.height, box.width) >= 4 * 24 else 1
        crop = Image.fromarray(box.crop(np.asarray(image.reduce(reduction)), reduction))
        assert np.abs(sample - np.asarray(crop.resize(SIZE, Image.Resampling.BILINEAR), int)).max() <= 1


def test_the_budget_is_half_the_free_memory_and_leaves_room_for_the_page_cache():
    assert node_budget(Footprint(1 * GB, 7 * GB), 100 * GB, 0) == 50 * GB
    assert node_budget(Footprint(900 * GB, 999 * GB), 100 * GB, 0) == 50 * GB
    assert node_budget(Footprint(1 * GB, 7 * GB), 100 * GB, 128) == 40 * GB  # A quarter more for page tables.
    used = node_budget(Footprint(90 * GB, 600 * GB), 100 * GB, 0)
    assert used + 90 * GB * (1 - used / (600 * GB)) == pytest.approx(100 * GB)


@pytest.mark.parametrize("seed", range(20))
def test_any_number_of_runs_leave_memory_free(seed):
    rng, total = random.Random(seed), 1000
    used = [0] * rng.randint(1, 6)
    for step in range(20_000):
        run = rng.randrange(len(used)) if seed % 2 else step * len(used) // 20_000  # At once, or one after another.
        used[run] += may_grow(used[run], Memory(total, total - sum(used)))
    free = total - sum(used)
    assert sum(used) >= total / 2 and free > total / 8 and max(used) <= total / 2
    assert not must_release(max(used), Memory(total, free)) and must_release(max(used), Memory(total, 50))


@pytest.fixture(scope="module")
def too_large(base, tmp_path_factory):
    """Flags for a dataset that takes 4.9 MB when decoded."""
    data = make_images(tmp_path_factory.mktemp("large"), 40, size=(128, 128))
    return [*base, "--data_dir", data, "--input_image_size", 72, "--epochs", 3]


@pytest.mark.parametrize(("launcher", "ranks"), [("alone", 1), ("hand", 2)])
def test_a_job_with_little_memory_caches_what_fits(too_large, tmp_path, launcher, ranks):
    partial = launch(launcher, ranks, tmp_path / "partial", *too_large, env={"SLURM_MEM_PER_NODE": "4"})
    complete = launch(launcher, ranks, tmp_path / "complete", *too_large)
    assert difference(partial.weights, complete.weights) == 0 and "the cache holds" not in complete.output
    assert re.findall(r"the cache holds (\d+)%", partial.output) == ["39"]


def fall_back_to_a_file_with_less_free_disk_on_rank_1():
    linux._call_libc = lambda *arguments: -1
    free = 8 * 2**20 // (1 + int(os.environ["TEST_RANK"]))
    shutil.disk_usage = lambda folder: types.SimpleNamespace(free=free)


def test_ranks_that_see_different_free_disk_space_agree_on_the_cache_layout(too_large, tmp_path):
    started = start_by_hand(
        [tmp_path / "partial"] * 2, *too_large, prepare=fall_back_to_a_file_with_less_free_disk_on_rank_1
    )
    partial, _ = (each.finish() for each in started)
    assert difference(partial.weights, launch("hand", 2, tmp_path / "complete", *too_large).weights) == 0
    assert "the cache holds" in partial.output


def test_cache_on_fails_unless_all_images_fit(too_large, out):
    assert "--cache on" in refusal(out, *too_large, "--cache", "on", env={"SLURM_MEM_PER_NODE": "4"})


def test_the_memory_estimate_includes_every_progressive_size(too_large, out):
    flags = [*too_large, "--crop", "fit", "--epochs", 8, "--progressive_resize", 56]
    low_memory = {"SLURM_MEM_PER_NODE": "6"}
    assert "--cache on" in refusal(out, *flags, "--cache", "on", env=low_memory)
    assert re.search(r"the cache holds 3\d%", train(out, *flags, env=low_memory).output)  # At the final image size.


def limit_address_space():
    limit = psutil.Process().memory_info().vms + GB
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))


@pytest.mark.parametrize("ulimit", [limit_address_space, limit_file_size])
def test_the_cache_keeps_within_ulimits(base, trained, out, ulimit):
    assert difference(train(out, *base, "--epochs", 4, "--ema", prepare=ulimit).weights, trained.weights) == 0
