"""Every supported format decodes to the right RGB values, and damaged files are reported as unreadable."""

import contextlib
import io
import random
import struct

import numpy as np
import pytest
import simplejpeg
from helpers import ROOT, SHARED, needs_shared
from PIL import Image, ImageOps

from imtrain.data.decode import (
    TILED_HEADER,
    Box,
    PillowImage,
    UnreadableImageError,
    encode_tiled,
    full_box,
    jpeg_layout,
    open_bytes,
    open_image,
)
from imtrain.data.formats import PixelRange, from_pillow, parse_simple_png
from imtrain.data.transforms import Preprocessing, random_crop_box, resized_crop
from imtrain.system.sizes import Size

NOISE = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
SCENE = Image.fromarray(NOISE).resize((150, 101), Image.Resampling.BICUBIC)


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(data):
    opened = open_bytes(data, PixelRange(0, 65535))
    pixels = opened.region(full_box(opened))
    assert pixels.shape == (opened.height, opened.width, 4)
    return pixels[..., :3].astype(int)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *[("RGB", kind, {}) for kind in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM")],
        ("RGB", "JPEG", {"progressive": True}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {}),
        ("1", "PNG", {}),
    ],
)
def test_formats(mode, kind, options):
    image = SCENE.convert(mode)
    assert np.abs(decoded(encoded(image, kind, **options)) - np.asarray(image.convert("RGB"))).mean() < 5


def test_ycck():
    # YCCK files follow Adobe's convention of storing inverted CMYK values.
    data = simplejpeg.encode_jpeg(255 - np.asarray(SCENE.convert("CMYK")), 95, "CMYK")
    assert simplejpeg.decode_jpeg_header(data)[2] == "YCCK"
    assert np.abs(decoded(data) - np.asarray(SCENE)).mean() < 2


def test_alpha_is_blended_onto_white_and_16_bits_are_scaled():
    assert decoded(encoded(Image.new("RGBA", (1, 1), (0, 100, 255, 51)), "PNG")).tolist() == [[[204, 224, 255]]]
    assert decoded(encoded(Image.new("LA", (1, 1), (0, 0)), "PNG")).tolist() == [[[255] * 3]]
    assert decoded(encoded(Image.new("P", (1, 1)), "GIF", transparency=0)).tolist() == [[[255] * 3]]
    for kind in "PNG", "TIFF":
        image = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
        assert decoded(encoded(image, kind))[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientations(kind, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = encoded(SCENE.resize((152, 104)), kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == ((152, 104) if orientation < 5 else (104, 152))
    assert np.abs(decoded(data) - np.asarray(expected)).max() <= 1
    reduced = resized_crop(open_bytes(data), Box(8, 16, 80, 80), Size(20, 20), "bilinear")[..., :3]
    assert np.abs(reduced - np.asarray(expected.crop((16, 8, 96, 88)).resize((20, 20), 2), int)).mean() < 6


@needs_shared
def test_real_photos_in_all_exif_orientations_decode_to_the_same_scene():
    images = [decoded(file.read_bytes())[::8, ::8] for file in sorted((SHARED / "data/exif-orientation").glob("*.jpg"))]
    assert len(images) == 8 and all(np.abs(image - images[0]).mean() < 8 for image in images)


@needs_shared
def test_pngsuite_agrees_with_libpng():
    from torchvision.io import decode_png, read_file

    files = sorted((SHARED / "data/pngsuite").glob("*.png"))
    assert len(files) > 150
    for file in files:
        actual = decoded(file.read_bytes())
        # torchvision does not apply a transparent colour, so those files are checked by their white corner.
        if b"tRNS" in file.read_bytes():
            assert file.name.startswith("tm") or actual[0, 0].tolist() == [255] * 3, file.name
            continue
        has_alpha = file.stem[-3] == "a"
        raw = decode_png(read_file(str(file)), "RGBA" if has_alpha else "RGB").permute(1, 2, 0).numpy()
        expected = raw / np.iinfo(raw.dtype).max
        alpha = expected[..., 3:] if has_alpha else 1
        assert np.abs(actual - 255 * (expected[..., :3] * alpha + 1 - alpha)).max() < 2.5, file.name


@pytest.mark.parametrize(
    "options", [{"subsampling": n} for n in range(3)] + [{"progressive": True}, {"restart_marker_rows": 1}]
)
def test_stopping_at_the_crops_last_row_changes_no_pixel(options):
    """The first decode of an image is a full one, which verifies it. Later decodes stop early."""
    data, rng = encoded(SCENE, "JPEG", **options), random.Random(0)
    first, later = open_bytes(data), open_bytes(data, is_verified=True)
    for reduction in 1, 2, 4, 8:
        full = first.region(full_box(first), reduction)
        for _ in range(100):
            box = random_crop_box(rng, first.height, first.width)
            assert np.array_equal(later.region(box, reduction), box.crop(full, reduction))


@pytest.mark.parametrize("size", [(150, 101), (32, 16), (1, 1), (700, 3)])
def test_decoding_only_some_tiles_matches_a_full_decode(size):
    record, rng = encode_tiled(from_pillow(SCENE.resize(size)), 90), random.Random(0)
    for reduction in 1, 2:
        scale = {"min_width": -(-size[0] // 32) * 16, "min_height": -(-size[1] // 2)} if reduction == 2 else {}
        full = simplejpeg.decode_jpeg(record[TILED_HEADER.size :], "RGBX", fastupsample=True, **scale)
        for _ in range(50):
            box = random_crop_box(rng, size[1], size[0])
            assert np.array_equal(open_image(record).region(box, reduction), box.crop(full, reduction))


@pytest.mark.parametrize("size", [(1, 1), (1, 30000), (30000, 2)])
def test_extreme_shapes(size):
    opened = open_bytes(encoded(Image.new("RGB", size, (9, 99, 199)), "JPEG", quality=100))
    centre = Preprocessing(224, 224, 0.875, "resized", "bicubic", [], []).eval_transform(opened, Size(224, 224))
    crop = resized_crop(opened, random_crop_box(random.Random(0), *size[::-1]), Size(224, 224), "bilinear")
    assert (
        centre.shape == crop.shape == (224, 224, 4)
        and np.abs(np.stack([centre, crop])[..., :3] - [9, 99, 199]).max() < 3
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_truncated_file_is_unreadable_whatever_the_crop(kind):
    data = encoded(SCENE, kind)
    for broken in b"", b"not an image", data[:30], data[: len(data) * 9 // 10]:
        with pytest.raises(UnreadableImageError):
            open_bytes(broken).region(Box(0, 0, 4, 4))
    assert np.array_equal(decoded(data + b"a phone's trailer"), decoded(data))


def test_a_huge_image_is_rejected_by_its_header():
    data = bytearray(encoded(SCENE, "JPEG"))
    struct.pack_into(">HH", data, jpeg_layout(bytes(data)).frame_offset + 5, 60000, 60000)
    with pytest.raises(UnreadableImageError, match="500,000,000"):
        open_bytes(bytes(data))


TEXTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 60, 3), dtype=np.uint8)).resize((240, 200))
ROTATED = Image.Exif()
ROTATED[0x112] = 6


def with_harmless_faults(data):
    """Yield copies with the harmless faults that libjpeg warns about in files from ImageNet and from cameras."""
    scan = data.index(b"\xff\xda")
    yield data[:20] + b"stray" + data[20:]
    yield data[:11] + b"\x09" + data[12:]  # An unknown JFIF version.
    yield data[:-2] + b"stray bytes" * 9 + data[-2:]
    yield data[:-2] + bytes(500) + data[-2:]
    yield data + bytes(500)
    if b"\xff\xc0" in data[:scan]:
        yield data[: scan + 12] + b"\0" + data[scan + 13 :]  # The end of the spectral selection is zero.


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}, {"exif": ROTATED}])
def test_damage_below_the_crop_is_found_and_harmless_warnings_are_not_damage(options):
    intact, rng = encoded(TEXTURE, "JPEG", quality=90, **options), random.Random(0)
    for data in intact, *with_harmless_faults(intact):
        assert np.abs(decoded(data) - decoded(intact)).max() <= 1
        for _ in range(8):
            offset = int(len(intact) * rng.uniform(0.5, 0.9))
            for broken in data[:offset] + b"\xff\xd9", data[:offset] + bytes(512) + data[offset + 512 :]:
                with pytest.raises(UnreadableImageError):
                    open_bytes(broken).region(Box(0, 0, 4, 4))


def test_zero_runs_in_a_flat_image_are_not_damage():
    data = encoded(Image.new("L", (400, 400)), "JPEG", optimize=True)
    assert bytes(500) in data and decoded(data).max() == 0


@needs_shared
def test_real_jpegs_load_and_their_damaged_copies_do_not():
    files, rng, missed = sorted((SHARED / "data/imagenet-sample").rglob("*.JPEG")), random.Random(0), 0
    for data in (file.read_bytes() for file in files):
        open_bytes(data).region(Box(0, 0, 4, 4))
        offset = int(len(data) * rng.uniform(0.5, 0.8))
        for broken in data[:offset] + b"\xff\xd9", data[:offset] + bytes(512) + data[offset + 512 :]:
            with contextlib.suppress(UnreadableImageError):
                open_bytes(broken).region(Box(0, 0, 4, 4))
                missed += 1
    assert len(files) == 300 and missed <= 6  # Of 600. libjpeg-turbo's strict mode alone misses about 20.


@pytest.mark.parametrize("progressive", [False, True])
def test_a_tiny_file_that_claims_a_huge_size_is_not_decoded(progressive):
    data = bytearray(encoded(SCENE.resize((16, 16)), "JPEG", progressive=progressive))
    struct.pack_into(">HH", data, jpeg_layout(bytes(data)).frame_offset + 5, 22000, 22000)
    with pytest.raises(UnreadableImageError, match="cannot hold 22000x22000"):
        open_bytes(bytes(data)).region(Box(0, 0, 4, 4))


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_orientation_is_applied_exactly_once(orientation):
    """The files are SCENE, saved by pillow-heif at quality 95 with that EXIF orientation."""
    opened = open_bytes((ROOT / f"tests/fixtures/orientation_{orientation}.heic").read_bytes())
    expected = np.rot90(np.asarray(SCENE.convert("RGB"), int), -1 if orientation == 6 else 0)
    assert np.abs(opened.region(full_box(opened))[..., :3] - expected).mean() < 4


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_simple_pngs_and_their_damaged_copies_decode_as_in_pillow(mode):
    def pixels_or_none(open_file, data):
        try:
            opened = open_file(data)
            return opened.region(full_box(opened))[..., :3].tobytes()
        except UnreadableImageError:
            return None

    rng = np.random.default_rng(0)
    for _ in range(100):
        noise = rng.integers(256, size=(*rng.integers(1, 200, 2), 4), dtype=np.uint8)
        Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), "PNG", compress_level=int(rng.integers(10)))
        data = bytearray(file.getvalue())
        assert np.array_equal(
            parse_simple_png(bytes(data)).decode(), Image.open(file).convert(mode.replace("LA", "RGBA"))
        )
        data[rng.integers(rng.choice([41, len(data)]))] ^= int(rng.integers(256))
        for copy in file.getvalue(), bytes(data):
            # Pillow also checks the chunks after the pixel data. Damage there may be ignored.
            expected = pixels_or_none(lambda data: PillowImage(data, False), copy)
            assert pixels_or_none(open_bytes, copy) in (
                expected,
                expected or pixels_or_none(open_bytes, file.getvalue()),
            )
