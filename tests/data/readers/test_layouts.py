"""Folders as data sets are published: every image is used or reported, and ambiguous layouts are rejected."""

import pytest
import torch
from helpers import NET, contents, load, put_images, put_text, refusal, train

from imtrain.system.errors import UserError


def classes(folder, count=4, inner="", names=("boot", "coat")):
    return [f"{folder}/{name}/{inner}{n}.png".lstrip("/") for name in names for n in range(count)]


def loose(folder, count=3):
    return [f"{folder}/x{n}.png" for n in range(count)]


def sizes(found):
    counts = list(map(len, found.splits.values()))
    return [counts[0] + counts[1], *counts[2:]] if found.has_holdout else counts


@pytest.mark.parametrize(
    ("files", "wanted", "unused"),
    [
        (
            classes("seg_train/seg_train") + classes("seg_test/seg_test", 2) + loose("seg_pred/seg_pred"),
            [8, 4],
            "3 images in seg_pred/seg_pred/",
        ),
        (classes("Training Set") + classes("Testing", 1) + classes("eval", 2), [8, 4, 2], None),
        (
            classes("unzipped/set/train") + classes("unzipped/set/valid", 2) + ["cover.png"],
            [8, 4],
            "1 images in the data folder itself",
        ),
        (classes("wrapper"), [8], None),
        (classes("train") + loose("test1"), [8], "3 images in test1/"),
        (classes("train") + loose("test/unknown"), [8], "--test_list"),
        (classes("train") + classes("val", 2, names=["coat"]) + loose("train_masks"), [8, 2], "train_masks/"),
        (classes("train", inner="images/") + classes("val", 1) + ["train/stray.png"], [8, 2], "1 images in train/"),
        (
            classes("train") + classes("val", 1) + classes("b/train") + classes("b/val"),
            [8, 2],
            "16 images in b/train/boot/",
        ),
    ],
)
def test_unambiguous_layouts(tmp_path, files, wanted, unused):
    put_images(tmp_path, *files)
    found = load("--data_dir", tmp_path)
    assert found.classes == ["boot", "coat"] and sizes(found) == wanted
    assert unused in "".join(found.notes) if unused else not found.notes


@pytest.mark.parametrize("names", [("bullet_train", "steam_train"), ("bus", "test tube", "train"), ("mask", "no_mask")])
def test_classes_may_be_named_like_splits(tmp_path, names):
    put_images(tmp_path, *classes("", names=names))
    assert load("--data_dir", tmp_path).classes == list(names)


@pytest.mark.parametrize(
    ("files", "table", "remedy", "wanted"),
    [
        (classes("A") + classes("B", 2), [], "--train_dir A --val_dir B", [8, 4]),
        (classes("A") + classes("B", 2), [], "--val_dir B", [8, 4]),
        (classes("", inner="day/") + classes("", inner="night/"), [], "--train_dir {root}", [16]),
        (classes("train", inner="images/") + classes("train", inner="masks/"), [], "--exclude */masks/*", [8]),
        (classes("") + [name.replace(".", "_mask.") for name in classes("")], [], "--exclude *mask*.*", [8]),
        (classes("") + loose("test"), [], "--exclude test/*", [8]),
        (classes("images"), ["meta/test.txt", "boot/0", "coat/0"], "--test_list meta/test.txt", [6, 2]),
        (classes("") + classes("again"), [], "--exclude again", [8]),
        (classes("train") + classes("val", 1) + classes("extra", 2), [], "--test_dir extra", [8, 2, 4]),
        (classes("train") + classes("val", 1) + classes("eval", 2), [], "--val_dir eval", [8, 4]),
        (
            loose("train", 4) + loose("test"),
            ["train.csv", "x0,boot", "x1,boot", "x2,coat", "x3,coat"],
            "--train_list train.csv",
            [4],
        ),
        (
            loose("one", 2) + ["two/y0.png", "two/y1.png"],
            ["t.csv", "x0,boot", "y0,boot", "x1,coat", "y1,coat"],
            "--train_list t.csv",
            [4],
        ),
        (classes("train") + loose("test", 2), ["test.csv", "x0,boot", "x1,coat"], "--test_list test.csv", [8, 2]),
        (
            classes("train") + loose("val/images", 2),
            ["val/notes.txt", "x0,boot", "x1,coat"],
            "--val_list val/notes.txt",
            [8, 2],
        ),
    ],
)
def test_ambiguous_layouts_are_rejected_until_the_suggested_flag_is_passed(tmp_path, files, table, remedy, wanted):
    put_images(tmp_path, *files)
    if table:
        put_text(tmp_path / table[0], *table[1:])
    with pytest.raises(UserError, match=remedy.split()[0]):
        load("--data_dir", tmp_path)
    found = load("--data_dir", tmp_path, *remedy.format(root=tmp_path).split())
    assert found.classes == ["boot", "coat"] and sizes(found) == wanted


def test_tables_that_change_nothing_are_ignored(tmp_path):
    put_images(tmp_path, *classes("a"), *classes("b/train"), *loose("b/test"))
    put_text(tmp_path / "a/labels.csv", *(f"{name[2:]},{name[2:6].upper()}" for name in classes("a")))
    put_text(tmp_path / "a/README.txt", "Shoes and coats.", "See boot/0.png for one.", "Free to use.")
    put_text(tmp_path / "b/sample_submission.csv", "id,label", "x0,boot", "x1,boot")
    put_text(tmp_path / "b/test.csv", "id", "x0", "x1")
    assert sizes(load("--data_dir", tmp_path / "a")) == sizes(load("--data_dir", tmp_path / "b")) == [8]


def test_each_splits_own_metadata_labels_it(tmp_path):
    for split, labels in ("train", "aabb"), ("test", "ba"):
        put_images(tmp_path, *loose(split, len(labels)))
        put_text(tmp_path / split / "metadata.csv", "file_name,label", *(f"x{n}.png,{c}" for n, c in enumerate(labels)))
    found = load("--data_dir", tmp_path)
    assert sizes(found) == [4, 2] and contents(found.val) == {"x0.png": "b", "x1.png": "a"}


def test_splits_can_be_anywhere_and_flags_without_effect_are_rejected(tmp_path):
    put_images(tmp_path, *classes("here/x"), *classes("there", 1))
    (tmp_path / "here/x/hat").symlink_to("nowhere")
    assert sizes(load("--train_dir", tmp_path / "here/x", "--val_dir", tmp_path / "there")) == [8, 2]
    assert "hat, a broken link" in load("--data_dir", tmp_path / "here").notes[0]
    for flags, message in ("--exclude hats", "matches no image"), ("--label_column 2", "needs a table"):
        with pytest.raises(UserError, match=message):
            load("--data_dir", tmp_path / "here", *flags.split())


def test_labels_may_count_the_lines_of_classes_from_1(tmp_path):
    put_images(tmp_path / "d", *classes("", names=["1", "2"]))
    assert (
        contents(
            load("--data_dir", tmp_path / "d", "--classes", put_text(tmp_path / "names", "z", "a")).train
        ).popitem()[1]
        == "a"
    )
    with pytest.raises(UserError, match="from 1 to 2.*3 names"):
        load("--data_dir", tmp_path / "d", "--classes", put_text(tmp_path / "names", "z", "a", "b"))


def test_padded_numbers_are_one_class_and_a_file_can_name_and_order_them(tmp_path):
    put_images(tmp_path / "d", *classes("train", names=["00", "01"]), *classes("val", 1, names=["1"]))
    assert load("--data_dir", tmp_path / "d").val.label_texts() == ["01"]
    found = load("--data_dir", tmp_path / "d", "--classes", put_text(tmp_path / "names", "zebra", "ant", "", "bee"))
    assert found.classes == ["zebra", "ant", "bee"] and found.val.labels.tolist() == [1]
    assert load("--data_dir", tmp_path / "d", "--classes", put_text(tmp_path / "names", "1", "0")).val.labels == [0]


@pytest.mark.parametrize("names", [("1", "10", "2"), ("type1", "type10", "type2"), ("Red", "blue", "green")])
def test_weights_without_class_names_need_classes_where_libraries_order_folders_differently(
    data, trained, tmp_path, names
):
    for colour, name in zip(("blue", "green", "red"), names, strict=True):  # In torchvision's order.
        (tmp_path / "d").mkdir(exist_ok=True)
        (tmp_path / "d" / name).symlink_to(data / "val" / colour)
    torch.save(trained.weights, tmp_path / "bare")
    flags = ["--data_dir", tmp_path / "d", "--arch", NET, "--input_image_size", 16, "--crop", "resized"]
    teacher = ["--teacher_arch", NET, "--teacher_load_parameters_from", tmp_path / "bare"]
    assert "--classes" in refusal(tmp_path / "no", *flags, *teacher)
    flags += ["--evaluate_only", "--load_parameters_from", tmp_path / "bare"]
    assert "--classes" in refusal(tmp_path / "no", *flags)
    run = train(tmp_path / "run", *flags, "--classes", put_text(tmp_path / "names", *names))
    assert run.result["loss"] == pytest.approx(trained.result["loss"], abs=1e-5)


def test_a_file_in_several_class_folders_has_all_their_labels(tmp_path):
    put_images(tmp_path, *classes(""))
    (tmp_path / "coat/both.png").symlink_to(tmp_path / "boot/0.png")
    found = load("--data_dir", tmp_path, "--multi_label")
    labels = contents(found.train) | contents(found.val)
    assert (labels["boot/0.png"], labels["coat/both.png"], labels["coat/0.png"]) == ("boot|coat", "boot|coat", "coat")
