"""Seeded property tests of the fold assignment, and tests of the index."""

import dataclasses
import os
import shutil
import time

import numpy as np
import pytest
from helpers import make_images, read_list
from sklearn.model_selection import StratifiedGroupKFold

from imtrain.data.decode import UnreadableImageError
from imtrain.data.readers import folders, index
from imtrain.data.readers.folders import Tree
from imtrain.data.readers.holdout import DataHistory, assign_folds, connected_groups
from imtrain.data.readers.split import Contents, Split


def pool(digests, labels, groups=None):
    split = Split.of("", list(map(str, range(len(labels)))), list(map(str, labels)))
    return dataclasses.replace(split, contents=Contents(np.asarray(digests), None), stored_groups=groups)


def test_distinct_images_are_stratified_evenly():
    rng = np.random.default_rng(0)
    for _ in range(200):
        count, folds, fraction = rng.integers(6, 200), rng.integers(2, 6), rng.uniform(0.05, 0.9)
        images = pool(rng.permutation(10**4)[:count], rng.integers(rng.integers(1, 9), size=count))
        table = np.zeros((len(images.classes), folds), int)
        np.add.at(table, (images.labels, assign_folds(images, folds, 0, DataHistory()).fold_ids), 1)
        assert np.ptp(table, 1).max() <= 1 and np.ptp(table.sum(0)) <= 1
        held_out = images.subset(assign_folds(images, None, fraction, DataHistory()).fold_ids == 0).counts()
        assert held_out.tolist() == [min(max(1, round(n * fraction)), n - 1) for n in images.counts()]


@pytest.mark.parametrize("folds", [None, 3])
def test_groups_stay_together_seen_images_stay_in_training_and_old_images_keep_their_fold(folds):
    rng = np.random.default_rng(0)
    for _ in range(200):
        count = rng.integers(20, 120)
        digests, groups = (
            rng.integers(3 * count, size=count),
            rng.integers(count, size=count) * rng.integers(2, size=count),
        )
        images, seen = pool(digests, rng.integers(4, size=count), groups), np.unique(digests[: rng.integers(5)])
        fold_ids = assign_folds(images, folds, 0.3, DataHistory(seen)).fold_ids
        linked = (digests == digests[:, None]) | ((groups == groups[:, None]) & (groups != 0))
        assert (fold_ids == fold_ids[:, None])[linked].all() and (fold_ids[np.isin(digests, seen)] == -1).all()
        component = connected_groups(digests, groups)
        assert np.array_equal(component == component[:, None], np.linalg.matrix_power(linked, count))

        is_old = rng.random(count) < 0.7
        old = assign_folds(images.subset(is_old), folds, 0.3, DataHistory())
        order = rng.permutation(count)
        new = assign_folds(images.subset(order), folds, 0.3, DataHistory(assignment=old))
        assert np.array_equal(new.fold_ids[order.argsort()][is_old], old.fold_ids) and new.fold_ids.min() >= -1


def test_groups_of_mixed_classes_give_folds_as_even_as_scikit_learns():
    rng = np.random.default_rng(0)
    groups = 1 + rng.zipf(1.3, 3000) % 150
    labels = (groups + rng.integers(3, size=3000)) % 6
    theirs = np.zeros(3000, int)
    for fold, (_, held_out) in enumerate(StratifiedGroupKFold(4).split(labels, labels, groups)):
        theirs[held_out] = fold

    def unevenness(fold_ids):
        return np.histogram2d(labels, fold_ids, (6, 4))[0].std(1).mean()

    assert unevenness(
        assign_folds(pool(np.arange(3000), labels, groups), 4, 0, DataHistory()).fold_ids
    ) < 1.1 * unevenness(theirs)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "SETTLED_NS", 0)
    make_images(tmp_path / "data", 4)
    time.sleep(0.02)
    return tmp_path / "data"


def indexed(folder):
    time.sleep(0.02)
    return index.with_contents(folders.class_folders(Tree(folder), folder))


def test_a_second_start_reads_no_image_and_a_later_one_only_what_has_changed(folder, monkeypatch):
    first, read, examine = indexed(folder), [], index._examine_image
    monkeypatch.setattr(index, "_examine_image", lambda split, row: read.append(split.name(row)) or examine(split, row))
    assert np.array_equal(indexed(folder).digests, first.digests) and read == []
    shutil.copyfile(folder / "red/0.jpg", folder / "blue/0.jpg")  # In place, so no folder changes.
    digests = indexed(folder).digests
    assert read == ["blue/0.jpg"] and digests[0] == digests[8] == first.digests[8]


def test_a_change_that_the_start_has_missed_is_not_used_and_is_known_at_the_next(folder, monkeypatch):
    monkeypatch.setattr(index, "STAMPS_AT_START", 2)
    before = indexed(folder).digests
    shutil.copyfile(folder / "red/0.jpg", folder / "blue/1.jpg")
    os.utime(folder / "blue/2.jpg")
    stale = indexed(folder)
    assert np.array_equal(stale.digests, before) and stale.read(2) == (folder / "blue/2.jpg").read_bytes()
    with pytest.raises(UnreadableImageError, match="changed since"):
        stale.read(1)
    assert indexed(folder).digests[1] == before[8]


@pytest.mark.parametrize("link", ["pink", "red/more"])
def test_the_index_follows_a_link_whose_target_returns(folder, tmp_path, link):
    (folder / link).symlink_to(tmp_path / "disk/images")
    (tmp_path / "list").write_text(f"blue/0.jpg,a\n{link}/0,b\n".replace("/0,", "/0.JPG,"))
    assert len(indexed(folder)) == 12 and "0.JPG" in read_list(tmp_path / "list", folder).name(1)
    shutil.copytree(folder / "blue", tmp_path / "disk/images")
    assert len(indexed(folder)) == 16 and "0.jpg" in read_list(tmp_path / "list", folder).name(1)


def test_a_mount_that_keeps_no_change_times_is_listed_at_every_start(folder, monkeypatch):
    """The stamps are frozen here, as on a mount of an object store."""
    monkeypatch.setattr(index, "file_stamp", lambda path, status: 1)
    monkeypatch.setattr(index, "_file_system", lambda path: "fuse.s3fs")
    assert len(indexed(folder)) == 12
    (folder / "red/0.jpg").unlink()
    assert len(indexed(folder)) == 11
