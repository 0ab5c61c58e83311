"""No metric counts a training image. The labels here are random, so only memorisation can beat chance."""

import shutil

import numpy as np
import pytest
from helpers import MODELS, ROOT, Finished, launch, refusal, sides, tool, train
from PIL import Image

ARCH = f"{MODELS}:Memoriser"
FLAGS = ["--arch", ARCH, "--input_image_size", 16, "--no_data_augment", "--batch_size", 40]
FLAGS += ["--optimizer", "sgd", "--lr", 0.05]
FLAGS += ["--precision", "fp32", "--workers_per_gpu", 0, "--epochs", 8, "--auto_resume"]
FOLD = ["--num_cv_folds", 4, "--cv_id", 1]


def add_noise(folder, count, seed):
    rng = np.random.default_rng(seed)
    for number in range(count):
        (path := folder / "abcd"[number % 4] / f"{seed}_{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
    return folder


def rename_all(folder):
    for number, file in enumerate(sorted(folder.rglob("*.png"), reverse=True)):
        file.rename(file.with_name(f"renamed {number}.png"))


def by_content(run_folder, data):
    return {(data / path).read_bytes(): side for path, side in sides(run_folder).items()}


def assert_chance(result, count):
    assert result["count"] in count and result["top1"] < 55  # Chance is 25, and memorisation gives 100.


def evaluate(folder, weights, data, *flags, status=0):
    given = ["--load_parameters_from", weights, "--arch", ARCH, "--data_dir", data, "--input_image_size", 16]
    return train(folder, "--evaluate_only", *given, *flags, status=status)


@pytest.fixture
def noise(tmp_path):
    return add_noise(tmp_path / "noise", 160, 0)


@pytest.fixture
def fold(noise, out):
    return train(out, *FLAGS, *FOLD, "--data_dir", noise)


def test_the_training_split_is_evaluated_only_when_asked_for_and_then_it_says_so(fold, noise, tmp_path):
    run = evaluate(tmp_path / "asked", fold.folder / "latest.pth", noise, "--evaluate_train")
    assert (run.result["top1"], run.result["count"], run.result["split"]) == (100, 120, "train")
    assert (
        "are the training images" in run.output
        and "are the training images" in (run.folder / "report.html").read_text()
    )
    assert_chance(fold.result, [40])


@pytest.mark.parametrize("split_flags", [FOLD, ["--val_fraction", 0.25]])
def test_adding_removing_and_renaming_move_no_other_image(noise, tmp_path, out, split_flags):
    flags = [*FLAGS, *split_flags, "--data_dir", noise]
    train(out, *flags)
    first = by_content(out, noise)
    (noise / "a/0_0.png").rename(tmp_path / "away.png")
    for epochs, change in enumerate([lambda: add_noise(noise, 9, 1), lambda: rename_all(noise)], 9):
        change()
        assert_chance(train(out, *flags, "--epochs", epochs).result, range(39, 45))
    (tmp_path / "away.png").rename(noise / "a/back.png")
    train(out, *flags, "--epochs", 11)
    assert first.items() <= by_content(out, noise).items() and len(sides(out)) == 169


def test_evaluating_renamed_copied_packed_or_exported(fold, noise, tmp_path):
    weights = fold.folder / "latest.pth"
    rename_all(noise)
    assert evaluate(tmp_path / "renamed", weights, noise).result["loss"] == pytest.approx(fold.result["loss"])
    copy = add_noise(shutil.copytree(noise, tmp_path / "copy"), 1, 1)
    assert_chance(evaluate(tmp_path / "copied", weights, copy).result, [41])
    tool("pack", copy, tmp_path / "pack")
    assert_chance(evaluate(tmp_path / "packed", weights, tmp_path / "pack").result, [41])
    tool("export", weights, tmp_path / "m.safetensors")
    assert_chance(evaluate(tmp_path / "exported", tmp_path / "m.safetensors", copy).result, [41])
    assert "unseen images" in evaluate(tmp_path / "other fold", weights, noise, *FOLD[:3], 2, status=1).output


@pytest.mark.parametrize("role", ["--load_parameters_from", "--teacher_load_parameters_from"])
def test_folds_from_weights_or_a_teacher_that_know_the_folder(fold, noise, tmp_path, role):
    known = [role, fold.folder / "latest.pth", *(["--teacher_arch", ARCH] if "teacher" in role else [])]
    run = train(tmp_path / "folds", *FLAGS, "--data_dir", noise, "--num_cv_folds", 2, *known)
    assert run.result["top1"] < 55 and [each["count"] for each in run.result["folds"]] == [20, 20]
    # A checkpoint inherits the training images of the weights that it started from.
    child = train(tmp_path / "child", *FLAGS, "--data_dir", add_noise(tmp_path / "other", 40, 5), *known)
    assert_chance(evaluate(tmp_path / "evaluated", child.folder / "latest.pth", noise).result, [40])


def test_it_is_an_error_if_no_unseen_images_are_left(noise, tmp_path, out):
    add_noise(tmp_path / "given/val", 20, 1)
    data = shutil.copytree(noise, tmp_path / "given/train").parent
    weights = train(out, *FLAGS, "--data_dir", data).folder / "latest.pth"
    assert "unseen images" in evaluate(tmp_path / "a", weights, noise, status=1).output
    folds = [*FLAGS, "--data_dir", noise, "--num_cv_folds", 2, "--load_parameters_from", weights]
    assert "unseen images" in refusal(tmp_path / "b", *folds)
    assert evaluate(tmp_path / "c", weights, data / "train").result["split"] == "train"


@pytest.mark.parametrize("split_flags", [FOLD, ["--val_fraction", 0.25]])
def test_copies_stay_on_one_side(noise, out, split_flags):
    for file in list(noise.glob("*/*")):
        shutil.copy(file, file.with_name(f"copy of {file.name}"))
    assert_chance(train(out, *FLAGS, *split_flags, "--data_dir", noise).result, [80])


def test_copies_of_validation_and_test_files_are_left_out_and_other_labels_are_named(tmp_path, out):
    data = add_noise(tmp_path / "data/train", 80, 0).parent
    for split, seed in ("val", 1), ("test", 2):
        shutil.copytree(add_noise(data / split, 32, seed), data / "train", dirs_exist_ok=True)
    shutil.copy(data / "train/a/0_0.png", data / "train/b/twin.png")
    run = launch("hand", 2, out, *FLAGS, "--data_dir", data)
    assert_chance(run.result, [32])
    assert "81 training and 32 validation" in run.output and "Left out: 64 training images" in run.output
    assert run.output.count(f"{data}/train/a/0_0.png (a) = {data}/train/b/twin.png (b)") == 1
    assert list(sides(out).values()) == ["train"] * 81 + ["val"] * 32 + ["test"] * 32
    assert (out / "split.csv").read_text().splitlines()[:2] == ["path,label,split", "train/a/0_0.png,a,train"]
    assert len((out / "left_out.csv").read_text().splitlines()) == 65


def test_validation_images_that_were_trained_on_do_not_count_after_a_resume(tmp_path, out):
    data = add_noise(tmp_path / "data/train", 80, 0).parent
    add_noise(data / "val", 32, 1)
    train(out, *FLAGS, "--data_dir", data)
    for file in list(data.glob("train/*/0_[1-4]?.png")):
        file.rename(data / "val" / file.parent.name / file.name)
    run = train(out, *FLAGS, "--data_dir", data, "--epochs", 9)
    assert_chance(run.result, [32])
    assert "Left out: 40 validation images" in run.output


def patients(noise, file, number_of=lambda path: int(path.stem.split("_")[1]) // 7):
    rows = [f"P{number_of(path)},{path.relative_to(noise)},{path.parent.name}\n" for path in noise.glob("*/*")]
    file.write_text("Patient ID,image,finding\n" + "".join(rows))
    return {str(path.relative_to(noise)): number_of(path) for path in noise.glob("*/*")}


@pytest.mark.parametrize(("split_flags", "column"), [(FOLD, "patient_id"), (["--val_fraction", 0.25], 1)])
def test_groups_stay_on_one_side_also_when_they_grow(noise, tmp_path, out, split_flags, column):
    flags = [*FLAGS, *split_flags, "--data_dir", noise, "--train_list", tmp_path / "list", "--group_column", column]
    for epochs in 1, 2:
        group = patients(noise, tmp_path / "list")
        run = train(out, *flags, "--epochs", epochs)
        assert len({(group[path], side) for path, side in sides(out).items()}) == 23
        assert abs(run.result["count"] - len(group) / 4) <= 7 * epochs and len(sides(out)) == len(group)
        add_noise(noise, 160, epochs)
    assert "It has Patient ID" in refusal(tmp_path / "other", *flags, "--group_column", "ward")


def test_a_group_with_a_given_validation_image_is_left_out_of_training(noise, tmp_path, out):
    patients(noise, tmp_path / "all")
    header, *rows = (tmp_path / "all").read_text().splitlines(keepends=True)
    (tmp_path / "val").write_text(header + "".join(row for row in rows if "0_0." in row or "0_9." in row))
    lists = ["--train_list", tmp_path / "all", "--val_list", tmp_path / "val", "--group_column", 1]
    train(out, *FLAGS, "--data_dir", noise, *lists, "--epochs", 1)
    assert list(sides(out).values()) == ["train"] * 146 + ["val"] * 2


def test_folds_stay_apart_when_the_data_changes_between_them(noise, out):
    flags = [*FLAGS, "--data_dir", noise, "--num_cv_folds", 4, "--num_job_splits", 2, "--epochs", 1]
    train(out, *flags, "--job_id", 0)
    add_noise(noise, 30, 1)
    run = train(out, *flags, "--job_id", 1)
    held_out = [path for n in range(4) for path, side in sides(out / f"fold{n}").items() if side == "val"]
    assert len(held_out) == len(set(held_out)) == sum(each["count"] for each in run.result["folds"]) > 160


def test_folds_of_different_experiments_get_no_summary(noise, tmp_path, out):
    flags = [*FLAGS, "--data_dir", noise, "--num_cv_folds", 2, "--num_job_splits", 2, "--epochs", 1]
    train(out, *flags, "--job_id", 0)
    assert "different experiments (lr 0.05 -> 0.1)" in refusal(out, *flags, "--job_id", 1, "--lr", 0.1)
    other = ["--data_dir", add_noise(tmp_path / "other", 160, 1)]
    assert "on other images" in refusal(out, *flags, "--job_id", 1, *other)
    for name, change, message in ("lr", ["--lr", 0.1], "different experiments"), ("data", other, "different images"):
        train(tmp_path / f"{name} run", *flags, "--job_id", 1, *change)  # As if the two jobs had run side by side.
        shutil.copytree(out / "fold0", tmp_path / f"{name} run/fold0")
        assert message in refusal(tmp_path / f"{name} run", *flags, "--job_id", 0)
    assert not list(tmp_path.glob("*/result.json"))


def test_nothing_overwrites_the_summary_of_folds(noise, out):
    summary = train(out, *FLAGS, "--data_dir", noise, "--num_cv_folds", 2, "--epochs", 1).result
    run = evaluate(out, out / "fold0/best.pth", noise)
    assert "another kind of run" in refusal(out, *FLAGS, "--data_dir", noise)
    assert run.result == summary and Finished(out / "evaluation", 0, "").result["count"] == 80


def test_best_pth_is_evaluated_again_when_the_validation_set_changes(base, trained, data, tmp_path, out):
    shutil.copytree(trained.folder, out)
    copy = shutil.copytree(data, tmp_path / "data")
    for file in list(copy.glob("val/red/*")):  # Now no model can classify more than two thirds.
        file.rename(copy / f"val/blue/was red {file.name}")
    flags = [*base, "--data_dir", copy, "--ema", "--auto_resume"]
    run = train(out, *flags, "--epochs", 5)
    again = train(tmp_path / "again", *flags, "--evaluate_only", "--resume", out / "best.pth")
    assert trained.result["best_top1"] > 90 and 60 < again.result["top1"] == run.result["best_top1"] < 70
    assert run.output.count("as they are now") == 1


OLD = ROOT / "tests/fixtures/hold_out_v1"
OLD_FLAGS = [
    "--batch_size",
    4,
    "--epochs",
    2,
    "--val_fraction",
    0.3,
    "--lr",
    0.01,
    "--momentum",
    0,
    "--precision",
    "fp32",
]
OLD_HOLD_OUT = ["a/1.png", "a/4.png", "a/5.png", "b/5.png", "b/7.png", "b/8.png"]


def test_a_stopped_run_of_format_1_resumes_on_its_own_hold_out(tmp_path, out):
    data = shutil.copytree(OLD / "images", tmp_path / "data")
    run = train(out, *OLD_FLAGS, "--data_dir", data, "--resume", OLD / "stopped.pth")
    assert [path for path, side in sides(out).items() if side == "val"] == OLD_HOLD_OUT
    # Release 0.1.0 itself reaches 0.6907677, as it does not lower the learning rate of a short last update.
    assert run.result["loss"] == pytest.approx(0.6908453, abs=1e-5)
    old = train(tmp_path / "old", "--evaluate_only", "--resume", OLD / "stopped.pth", "--data_dir", data)
    assert list(sides(old.folder)) == OLD_HOLD_OUT

    before = by_content(out, data)
    rename_all(data)
    assert "stopped.pth" in refusal(tmp_path / "lost", *OLD_FLAGS, "--data_dir", data, "--resume", OLD / "stopped.pth")
    train(out, *OLD_FLAGS, "--data_dir", data, "--epochs", 3, "--auto_resume")
    assert by_content(out, data) == before
