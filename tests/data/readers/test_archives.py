"""Zips, tars, and the shards that `webdataset` and `datasets` write, compared with the folders they were made from."""

import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
from helpers import difference, events, launch, load, put_text, refusal, tool, train

from imtrain.data.decode import UnreadableImageError
from imtrain.system.errors import UserError

COLOURS = ["blue", "green", "red"]


def files(data, split):
    return sorted((data / split).glob("*/*"), key=str)


def write_webdataset(data, out, suffix=".tar", label=lambda name: {"cls": COLOURS.index(name)}):
    import webdataset

    out.mkdir()
    for split, name in ("train", "set-train"), ("val", "set-validation"):
        with webdataset.ShardWriter(f"{out}/{name}-%03d{suffix}", maxcount=20, verbose=0) as writer:
            for number, file in enumerate(files(data, split)):
                writer.write({"__key__": f"{number:04d}", "jpg": file.read_bytes(), **label(file.parent.name)})
    return out


def hugging_face_sets(data, names=COLOURS):
    import datasets

    def one(split):
        images = [{"bytes": file.read_bytes(), "path": file.name} for file in files(data, split)]
        labels = [names.index(file.parent.name) for file in files(data, split)]
        features = {"img": datasets.Image(), "colour": datasets.ClassLabel(names=names), "n": datasets.Value("int32")}
        return datasets.Dataset.from_dict(
            {"img": images, "colour": labels, "n": range(len(labels))}, datasets.Features(features)
        )

    return datasets.DatasetDict(train=one("train"), validation=one("val"))


def write_parquet(data, out, names=COLOURS):
    for split, images in hugging_face_sets(data, names).items():
        for number in range(2):
            images.shard(2, number, contiguous=True).to_parquet(out / f"data/{split}-{number:05d}-of-00002.parquet")
    return out


def write_arrow(data, out):
    hugging_face_sets(data).save_to_disk(out)
    return out


def write_one_for_each_split(data, out):
    for split in "train", "val":
        shutil.make_archive(out / split, "zip", data / split)
    return out


WRITERS = {
    "zip": lambda data, out: shutil.make_archive(out, "zip", data.parent, data.name),
    "zips": write_one_for_each_split,
    "tar": lambda data, out: shutil.make_archive(out, "tar", data),
    "tgz": lambda data, out: shutil.make_archive(out, "gztar", data),
    "webdataset": write_webdataset,
    "webdataset gz": lambda data, out: write_webdataset(data, out, ".tar.gz"),
    "webdataset json": lambda data, out: write_webdataset(
        data, out, label=lambda name: {"json": {"label": name, "url": "x"}}
    ),
    "parquet": write_parquet,
    "arrow": write_arrow,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_an_archive_gives_the_folders_bytes_and_labels_in_their_order(data, tmp_path, kind):
    archive, names = WRITERS[kind](data, tmp_path / "set"), put_text(tmp_path / "names", *COLOURS)
    before = sorted(tmp_path.rglob("*"))
    for _ in range(2):  # The second time from the index.
        found = load("--data_dir", archive, *(["--classes", names] if kind.startswith("webdataset") else []))
        assert found.classes == COLOURS and list(found.splits) == ["train", "val"] and not found.has_holdout
        for name, split in found.splits.items():
            wanted = [(file.read_bytes(), file.parent.name) for file in files(data, name)]
            assert list(zip(map(split.read, range(len(split))), split.label_texts(), strict=True)) == wanted
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("kind", ["zip", "webdataset", "parquet"])
def test_ranks_stop_inside_an_epoch_and_end_with_the_folders_weights(base, data, tmp_path, out, kind):
    wanted = launch("hand", 2, tmp_path / "folders", *base)
    flags = [*base, "--data_dir", WRITERS[kind](data, tmp_path / "set"), "--auto_resume"]
    launch("hand", 2, out, *flags, env=events("train:2:SIGTERM:1"), status=75)
    resumed = launch("hand", 2, out, *flags)
    assert difference(resumed.weights, wanted.weights) == 0 and resumed.result == wanted.result


def test_a_parquet_set_keeps_its_own_order_of_classes_and_is_converted_once(data, tmp_path, monkeypatch):
    monkeypatch.setenv("IMTRAIN_CACHE", str(cache := tmp_path / "cache"))
    archive = write_parquet(data, tmp_path / "set", ["red", "pink", "blue", "green"])
    unlabelled = hugging_face_sets(data)["validation"].map(lambda row: {"colour": -1})
    unlabelled.to_parquet(archive / "data/test-00000-of-00001.parquet")
    found = load("--data_dir", archive)
    assert found.classes == ["red", "pink", "blue", "green"] and found.val.labels[0] == 2 and found.test is None
    assert "test shards, which have no labels" in found.notes[-1]
    copies = {file: file.stat().st_mtime_ns for file in cache.glob("*.shard")}
    load("--data_dir", archive, "--group_column", "n")
    assert len(copies) == 5 and copies == {file: file.stat().st_mtime_ns for file in cache.glob("*.shard")}
    for file in copies:
        file.unlink()
    assert load("--data_dir", archive).val.read(0) == files(data, "val")[0].read_bytes()
    assert load("--data_dir", write_parquet(data, archive)).classes == COLOURS and len(list(cache.glob("*.shard"))) == 5


def test_a_conversion_that_would_not_fit_fails_at_once(base, data, tmp_path, out):
    with open(shutil.make_archive(tmp_path / "set", "gztar", data), "r+b") as file:
        file.truncate(2 * shutil.disk_usage(os.environ["IMTRAIN_CACHE"]).free)  # A sparse file, which takes no space.
    assert "Set IMTRAIN_CACHE" in refusal(out, *base, "--data_dir", file.name)


@pytest.mark.parametrize("kind", ["zip", "tar", "tgz", "webdataset", "parquet"])
def test_an_archive_that_is_truncated_is_named_in_the_error(data, tmp_path, kind):
    archive = Path(WRITERS[kind](data, tmp_path / "set"))
    file = archive if archive.is_file() else sorted(archive.rglob("*train*"))[1]
    whole = file.read_bytes()
    ends = [tarfile.open(file).getmembers()[4].offset] if file.suffix == ".tar" else []
    for end in len(whole) // 2, *ends:
        file.write_bytes(whole[:end])
        with pytest.raises(UserError, match=f"{file.name} is truncated"):
            load("--data_dir", archive)


def test_a_zip_follows_the_rules_of_folders_and_notices_damage(data, tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "set.zip", "w") as writer:
        for file in files(data, "train"):
            writer.write(file, f"café/{file.parent.name}_{file.name}")
            writer.writestr(f"__MACOSX/café/._{file.name}", "stray")
    with pytest.raises(UserError, match="--train_list"):
        load("--data_dir", archive)
    table = put_text(tmp_path / "t.csv", *(f"{f.parent.name}_{f.stem},{f.parent.name}" for f in files(data, "train")))
    found = load("--data_dir", archive, "--train_list", table, "--exclude", "*_0.jpg")
    assert len(found.train) + len(found.val) == 42 and "3 images in café/, because --exclude" in found.notes[1]
    content = archive.read_bytes()
    archive.write_bytes(content.replace(found.val.read(0), found.val.read(0)[::-1]))
    with pytest.raises(UnreadableImageError, match="damaged"):
        found.val.read(0)


def test_shards_can_be_packed_evaluated_and_selected_individually(base, data, trained, tmp_path):
    shards, names = write_webdataset(data, tmp_path / "set"), put_text(tmp_path / "names", *COLOURS)
    tool("pack", shards, tmp_path / "pack", "--classes", names)
    evaluate = [*base, "--evaluate_only", "--load_parameters_from", trained.folder / "latest.pth", "--data_dir"]
    for number, flags in enumerate([[tmp_path / "pack"], [shards, "--classes", names]]):
        assert train(tmp_path / str(number), *evaluate, *flags).result["loss"] == trained.result["loss"]
    found = load("--data_dir", shards, "--test_dir", "set-train-002.tar")
    assert list(map(len, found.splits.values())) == [40, 21, 5]
