"""Folders, lists and packs as people really have them."""

import gzip
import json
import os
import pickle
import shutil
import struct
import sys
import time
import unicodedata

import numpy as np
import pytest
from helpers import COLOURS, ROOT, contents, difference, execute, launch, load, make_images, refusal, tool, train
from PIL import Image

from imtrain.data.decode import full_box
from imtrain.data.readers import folders, index
from imtrain.data.readers.folders import Tree
from imtrain.system.errors import UserError


def evaluate(folder, run, data, *args):
    return train(
        folder,
        "--evaluate_only",
        "--resume",
        run.folder / "best.pth",
        "--arch",
        run.options["arch"],
        "--data_dir",
        data,
        *args,
    )


@pytest.fixture
def copy(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


def test_a_messy_copy_gives_the_clean_copys_weights_and_metrics(base, data, copy, tmp_path):
    for split in copy / "train", copy / "val":
        for stray in ".ipynb_checkpoints/a.jpg", "__MACOSX/red/._0.jpg", "red/._0.jpg", "red/Thumbs.db", "notes.txt":
            (split / stray).parent.mkdir(parents=True, exist_ok=True)
            (split / stray).write_text("stray")
        (split / "red/1.jpg").rename(split / "red/1.JPEG")
        (split / "red/2.jpg").rename(split / "red/2 é 猫.jpg")
        Image.open(split / "red/3.jpg").save(split / "red/3.jpg", "PNG")
        (split / "red/4").mkdir()
        (split / "red/4.jpg").rename(split / "red/4/nested.jpg")
        (split / "red/4/loop").symlink_to(split)
        (split / "green").rename(tmp_path / f"{split.name} elsewhere")
        (split / "green").symlink_to(tmp_path / f"{split.name} elsewhere")
    (copy / "train/empty").mkdir()
    (copy / "val/blue").rename(copy / "val/Blue")
    (copy / "train").rename(copy / "Train")
    (copy / "val").rename(copy / "VALIDATION")
    clean, messy = train(tmp_path / "clean", *base), train(tmp_path / "messy", *base, "--data_dir", copy)
    assert difference(clean.weights, messy.weights) == 0 and clean.result == messy.result
    assert "45 training and 21 validation images; 3 classes (blue, green, red); 15 per class" in messy.output


def test_a_class_missing_from_validation_shifts_no_other(trained, copy, out):
    shutil.rmtree(copy / "val/blue")
    assert set(load("--data_dir", copy).val.labels) == {1, 2}
    shutil.rmtree(copy / "train")
    result = evaluate(out, trained, copy).result
    assert result["count"] == 14 and result["top1"] > 90


def test_what_is_wrong_with_a_folder_is_named(copy, tmp_path):
    make_images(copy / "val", 1, classes={"purple": (99, 0, 99)})
    with pytest.raises(UserError, match="'purple'"):
        load("--data_dir", copy)
    shutil.rmtree(copy / "val")
    shutil.copytree(copy / "train/red", copy / "val")
    with pytest.raises(UserError, match="no class folders.*--val_list"):
        load("--data_dir", copy)
    (copy / "val").rename(copy / "test")  # Unlabelled, as in a competition.
    assert load("--data_dir", copy).has_holdout


def test_a_class_may_be_called_train(tmp_path):
    make_images(tmp_path, 3, classes={"bus": (0, 0, 0), "train": (9, 9, 9)})
    assert load("--data_dir", tmp_path).classes == ["bus", "train"]


def test_hold_outs_and_folds_depend_only_on_contents(tmp_path):
    for place, form in ("a", "NFC"), ("b/c", "NFD"):
        make_images(tmp_path / place, 30, classes={unicodedata.normalize(form, "café"): (0, 0, 0)})
        make_images(tmp_path / place, 10, seed=1, classes={"tea": (0, 0, 0)})
    for file in list(tmp_path.glob("b/c/*/*")):
        file.rename(file.with_name(f"{99 - int(file.stem)} renamed.jpg"))
    first, second = (load("--data_dir", tmp_path / p, "--seed", len(p), "--val_fraction", 0.2) for p in ("a", "b/c"))
    assert first.val.counts().tolist() == [6, 2] and set(first.val.digests) == set(second.val.digests)
    assert contents(first.val).keys().isdisjoint(contents(first.train)) and "imbalance 3.0:1" in first.summary()
    folds = [load("--data_dir", tmp_path / "a", "--num_cv_folds", 5, "--cv_id", n).val for n in range(5)]
    assert sorted(row for fold in folds for row in fold.rows) == list(range(40))
    assert all(fold.counts().tolist() == [6, 2] for fold in folds)


def test_a_run_with_a_hold_out_is_evaluated_on_it_again_after_its_data_has_moved(base, data, tmp_path):
    run = train(tmp_path / "run", *base, "--data_dir", data / "train", "--val_fraction", 0.4)
    moved = evaluate(tmp_path / "moved", run, shutil.copytree(data / "train", tmp_path / "copy")).result
    assert (moved["count"], moved["loss"]) == (18, run.result["loss"])
    assert evaluate(tmp_path / "other", run, data / "val").result["count"] == 21


def test_lists_train_the_model_of_the_folders(base, data, tmp_path):
    listed = {
        split: [f"{f.relative_to(data)} {f.parent.name}\n" for f in (data / split).glob("*/*")]
        for split in ("train", "val")
    }
    (tmp_path / "train").write_text("".join(listed["train"] + listed["val"][:2]))  # Those two must not be trained on.
    (tmp_path / "val").write_text("".join(listed["val"]))
    run = train(tmp_path / "lists", *base, "--train_list", tmp_path / "train", "--val_list", tmp_path / "val")
    assert difference(run.weights, train(tmp_path / "folders", *base).weights) == 0


def test_kaggles_imagenet_maps_to_the_standard_indices(tmp_path):
    images = tmp_path / "ILSVRC/Data/CLS-LOC"
    make_images(images / "train", 2, classes={"n01443537": (0, 0, 0), "n15075141": (0, 0, 0)})
    make_images(images, 2, seed=1, classes={"val": (0, 0, 0), "test": (0, 0, 0)})
    (tmp_path / "LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\n0,n15075141 1 2 3 4 \n1,n01443537 5 6 7 8\n"
    )
    for root in tmp_path, images:
        found = load("--data_dir", root, "--dataset", "imagenet")
        assert (found.train.labels.tolist(), found.val.labels.tolist()) == ([1, 1, 999, 999], [999, 1])


@pytest.mark.parametrize(("name", "files"), [("cifar10", "cifar-10-batches-py"), ("cifar100", "cifar-100-python")])
def test_cifar_files(tmp_path, monkeypatch, name, files):
    monkeypatch.setattr(
        "torchvision.datasets.cifar.check_integrity", lambda *_: True
    )  # Only the real ones have the right checksums.
    pixels = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
    content = {"data": pixels, "labels": [1, 0], "label_names": ["a", "b"], "fine_label_names": ["a", "b"]}
    (tmp_path / files).mkdir()
    for file in "train", "test", "meta", "batches.meta", "test_batch", *(f"data_batch_{n}" for n in range(1, 6)):
        (tmp_path / files / file).write_bytes(pickle.dumps(content if "test" in file else content | {"data": ~pixels}))
    val = load("--dataset", name, "--data_dir", tmp_path).val
    assert val.labels.tolist() == [1, 0]
    assert np.array_equal(val.open(1).pixels[..., :3], pixels[1].reshape(3, 32, 32).transpose(1, 2, 0))


def test_fashion_mnist_from_its_four_archives(tmp_path, out):
    for split, first in ("train", 0), ("t10k", 20):
        images = struct.pack(">4I", 0x803, 20, 28, 28) + bytes(first + n // 784 for n in range(20 * 784))
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        labels = struct.pack(">2I", 0x801, 20) + bytes(range(10)) * 2
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    run = train(out, "--dataset", "fashion_mnist", "--data_dir", tmp_path, "--arch", "cifar_resnet56", "--epochs", 1)
    assert (run.options["input_image_size"], run.result["count"], run.checkpoint()["classes"][1]) == (28, 20, "Trouser")


def test_the_index_is_kept_outside_the_data_and_follows_changes(copy, monkeypatch):
    monkeypatch.setattr(index, "SETTLED_NS", 0)
    root, before = copy / "train", sorted(copy.rglob("*"))
    for change in (
        lambda: None,
        lambda: (root / "red/0.jpg").rename(root / "red/x.jpg"),
        lambda: (root / "red/x.jpg").rename(root / "red/0.jpg"),
        lambda: shutil.copytree(root / "blue", root / "red/deep"),
        lambda: (root / "red/deep/1.jpg").unlink(),
        lambda: shutil.rmtree(root / "red/deep"),
    ):
        change()
        time.sleep(0.02)
        wanted = {str(file.relative_to(root)): file.relative_to(root).parts[0] for file in root.rglob("*.jpg")}
        assert contents(folders.class_folders(Tree(root), root)) == wanted
        with monkeypatch.context() as patch:
            patch.setattr(folders, "walk_images", None)  # A second scan would fail.
            assert contents(folders.class_folders(Tree(root), root)) == wanted
    assert sorted(copy.rglob("*")) == before


def test_unreadable_files_are_named_once_replaced_and_left_out(base, copy, tmp_path):
    broken = [copy / "train/red/0.jpg", copy / "train/blue/3.jpg", copy / "val/red/1.jpg"]
    for file, content in zip(broken, (b"", b"text", broken[2].read_bytes()[:-40]), strict=True):
        file.write_bytes(content)
    flags = [*base, "--data_dir", copy, "--epochs", 2, "--sync_bn"]
    one, two = train(tmp_path / "one", *flags), launch("hand", 2, tmp_path / "two", *flags)
    assert difference(one.weights, two.weights) < 1e-4
    for run in one, two:
        assert (run.result["count"], run.result["skipped"]) == (20, 1) and "1 unreadable images skipped" in run.output
        assert all(
            run.output.count(str(f)) == (run.folder / "unreadable.txt").read_text().count(str(f)) == 1 for f in broken
        )


def test_too_many_unreadable_files_stop_all_ranks(base, copy, out):
    for number in range(6):
        (copy / f"train/red/{number}.jpg").write_bytes(b"")
    assert launch("hand", 2, out, *base, "--data_dir", copy, status=1).output.count("6 of the 45 train images") == 2


def test_a_tiny_dev_shm_does_no_harm(base, out):
    inside = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4k x /dev/shm && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or execute([*inside, "true"], status=None).status:
        pytest.skip("may not mount a file system")
    flags = [*base, "--input_image_size", 64, "--cache", "on", "--save_dir", out]
    assert execute([*inside, sys.executable, ROOT / "train.py", *flags], out).result["count"] == 21


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    root = tmp_path_factory.mktemp("pack")
    make_images(root / "data/train", 15, size=(300, 200))
    make_images(root / "data/val", 7, seed=1, size=(300, 200))
    tool("pack", root / "data", root / "pack", "--max_side", 150, "--quality", 95)
    return root


def test_a_pack_shrinks_training_images_and_keeps_the_metrics(packed, trained, tmp_path):
    source, pack = load("--data_dir", packed / "data"), load("--data_dir", packed / "pack")
    assert contents(pack.train) == contents(source.train)
    wanted = np.asarray(Image.open(source.train.path(20)).resize((150, 100)), int)
    assert np.abs(pack.train.open(20).region(full_box(pack.train.open(20)))[..., :3] - wanted).mean() < 3
    assert (
        evaluate(tmp_path / "a", trained, packed / "pack").result
        == evaluate(tmp_path / "b", trained, packed / "data").result
    )


def test_a_pack_without_a_split_keeps_the_hold_out_unchanged(packed, tmp_path):
    tool("pack", packed / "data/train", tmp_path / "pack", "--max_side", 150)
    source, pack = load("--data_dir", packed / "data/train").val, load("--data_dir", tmp_path / "pack").val
    assert [pack.open(n).data for n in range(6)] == [source.open(n).data for n in range(len(source))]


@pytest.mark.parametrize("launcher", ["hand", "horovod"])
def test_ranks_train_from_a_pack(packed, base, tmp_path, launcher):
    flags = [*base, "--data_dir", packed / "pack", "--sync_bn"]
    alone = train(tmp_path / "one", *flags, "--cache", "off")
    assert difference(launch(launcher, 2, tmp_path / "two", *flags).weights, alone.weights) < 1e-4


def test_a_pack_that_is_incomplete_is_rejected(packed, base, tmp_path, out):
    pack = shutil.copytree(packed / "pack", tmp_path / "pack")
    assert "exists" in refusal(None, packed / "data", pack, module="imtrain.pack")
    manifest = json.loads((pack / "pack.json").read_text())
    os.truncate(pack / "train-00000.shard", 1000)
    assert "train-00000.shard is truncated" in refusal(out, *base, "--data_dir", pack)
    (pack / "pack.json").write_text(json.dumps({"format_version": 99, "splits": manifest["splits"]}))
    assert "newer" in refusal(out, *base, "--data_dir", pack)
    (pack / "pack.json").unlink()
    assert "incomplete" in refusal(out, *base, "--data_dir", pack)


def test_a_failed_pack_leaves_nothing(copy, tmp_path):
    for number in range(6):
        (copy / f"val/red/{number}.jpg").write_bytes(b"")
    assert "cannot be read" in refusal(None, copy, tmp_path / "pack", module="imtrain.pack")
    assert os.listdir(tmp_path) == ["data"]


def test_a_version_1_pack_still_opens():
    found = load("--data_dir", ROOT / "tests/fixtures/pack_v1")
    for split, size in (found.train, (120, 150)), (found.val, (32, 40)):
        for number in range(len(split)):
            pixels = split.open(number).region(full_box(split.open(number)))[..., :3]
            assert pixels.shape[:2] == size
            assert np.abs(pixels.mean((0, 1)) - COLOURS[split.classes[split.labels[number]]]).max() < 40
