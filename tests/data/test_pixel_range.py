"""Copies of a dataset with more than 8 bits per channel give the same pixels and metrics as the 8-bit original."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from helpers import NET, inputs_seen, refusal, saved_as, tool, train
from PIL import Image, ImageOps

import imtrain
from imtrain.data.decode import full_box, open_bytes
from imtrain.data.formats import PixelRange


def with_outlier(value):
    def convert(pixels):
        values = (pixels / 255).astype(np.float32)
        values[0, 0] = value  # The centre crop excludes this corner.
        return values

    return convert


COPIES = {
    "12 bits": (lambda x: np.rint(x * (4095 / 255)).astype(np.uint16), ".png", [0, 4095]),
    "16 bits": (lambda x: x.astype(np.uint16) * 257, ".png", [0, 65535]),
    "10 bits": (lambda x: np.rint(x * (1023 / 255)).astype(np.uint16), ".tif", [0, 1023]),
    "bytes in int32": (lambda x: x.astype(np.int32), ".tif", [0, 255]),
    "floats to 255": (lambda x: x.astype(np.float64), ".tif", [0, 255]),
    "floats from -1": (lambda x: (x / 127.5 - 1).astype(np.float32), ".tif", [-1, 1]),
    "one pixel of 1.01": (with_outlier(1.01), ".tif", [0, 1]),
    "one pixel of 1000": (with_outlier(1000), ".tif", [0, 1]),
    "one NaN": (with_outlier(np.nan), ".tif", [0, 1]),
}


@pytest.fixture(scope="module", params=["L", "RGB"])
def original(request, base, data, tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    flags = [
        *base,
        "--no_data_augment",
        "--data_dir",
        saved_as(data, root / "data", lambda x: x, ".png", request.param),
    ]
    return request.param, flags, *inputs_seen(root / "run", *flags)


@pytest.mark.parametrize("kind", COPIES)
def test_a_high_depth_copy_gives_the_same_inputs_and_results(original, data, tmp_path, out, kind):
    (mode, flags, expected, expected_inputs), (convert, suffix, pixel_range) = original, COPIES[kind]
    copy = saved_as(data, tmp_path / "data", convert, suffix, mode)
    run, inputs = inputs_seen(out, *flags, "--data_dir", copy)
    assert torch.equal(torch.cat(inputs), torch.cat(expected_inputs)) and run.result == expected.result
    assert (
        run.checkpoint()["preprocessing"]["pixel_range"] == pixel_range and f"{pixel_range[1]} is white" in run.output
    )


def test_prediction_uses_the_range_of_the_training_data(base, data, tmp_path, out):
    copy = saved_as(data, tmp_path / "data", COPIES["12 bits"][0], ".png")
    tool("pack", copy, tmp_path / "pack")
    run = train(out, *base, "--data_dir", tmp_path / "pack")
    dark = np.random.default_rng(0).integers(12, size=(20, 20), dtype=np.uint8)
    dark_12_bit = COPIES["12 bits"][0](dark)  # Its values are below 255, so by itself it would look like 8-bit data.
    imagecodecs.imwrite(tmp_path / "dark.png", dark_12_bit)
    model = imtrain.load(run.folder / "latest.pth", NET)
    assert torch.equal(model.predict([tmp_path / "dark.png", dark_12_bit]), model.predict([dark, dark]))


def test_an_explicit_range_clips_the_values_outside_it(base, data, tmp_path, out):
    copy = saved_as(data, tmp_path / "data", lambda x: x.astype(np.int16) * 4 - 1000)
    plain = saved_as(data, tmp_path / "plain", lambda x: np.clip(2 * x.astype(int) - 100, 0, 255).astype(np.uint8))
    run = train(out, *base, "--data_dir", copy, "--pixel_range", -800, -290)
    assert run.result == train(tmp_path / "expected", *base, "--data_dir", plain).result
    assert "no effect" in refusal(tmp_path / "rejected", *base, "--pixel_range", 0, 9)


def test_images_without_a_common_range_are_rejected(base, data, tmp_path, out):
    saved_as(data / "train", tmp_path / "data/train", lambda x: x.astype(np.uint16) * 257)
    saved_as(data / "val", tmp_path / "data/val", lambda x: (x / 255).astype(np.float32))
    assert "no common range" in refusal(out, *base, "--data_dir", tmp_path / "data")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_16_bit_tiffs_are_made_upright_and_blended_onto_white(orientation, planes):
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, 4), dtype=np.uint8)
    stored = pixels.astype(np.uint16) * 257
    tags = {"photometric": "rgb", "planarconfig": planes, "extrasamples": ["unassalpha"], "compression": "lzw"}
    stored = stored if planes == "contig" else stored.transpose(2, 0, 1)
    tifffile.imwrite(file := io.BytesIO(), stored, extratags=[(274, "H", 1, orientation)], **tags)
    image = Image.alpha_composite(Image.new("RGBA", (7, 5), "white"), Image.fromarray(pixels))
    image.getexif()[274] = orientation
    opened = open_bytes(file.getvalue(), PixelRange(0, 65535))
    expected = np.asarray(ImageOps.exif_transpose(image), int)[..., :3]
    assert np.abs(opened.region(full_box(opened))[..., :3] - expected).max() <= 1
