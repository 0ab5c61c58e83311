"""No command replaces or deletes a file that imtrain did not write, or one of its own inputs."""

import shutil

import pytest
import safetensors.torch
import torch
from helpers import NET, put_text, refusal, rows_of, tool, train

from imtrain.data.readers import holdout as separating
from imtrain.results.run_dir import check_run_files
from imtrain.system.files import write_columns

RUN_FILES = "options.yaml log.csv result.json report.html split.csv left_out.csv unreadable.txt train.done".split()
FOLDS = ["--num_cv_folds", 2]


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_refused_and_unchanged(folder, name, *args, **settings):
    before = snapshot(folder)
    assert name in refusal(*args, **settings) and snapshot(folder) == before


def predict_refused(folder, name, *args):
    assert_refused_and_unchanged(folder, name, None, *args, "--arch", NET, module="imtrain.predict")


def label_table(file, data, header="path,label,split,photographer", newline="\n"):
    rows = [f"{image},{image.parent.name},{image.parts[-3]},me" for image in sorted(data.glob("*/*/*.jpg"))]
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(
        "".join(",".join(row.split(",")[: header.count(",") + 1]) + newline for row in [header, *rows]).encode()
    )
    return file


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, []) for name in RUN_FILES),
        *((name, FOLDS) for name in ("result.json", "report.html", "out_of_fold.csv", "fold1/doubted.json")),
        *((name, ["--evaluate_only", "--pretrained"]) for name in ("result.json", "split.csv", "options.yaml")),
        ("batch.png", ["--dataloader_testing"]),
    ],
)
def test_a_users_file_with_the_name_of_a_runs_file_stays(base, out, name, more):
    put_text(out / name, "path,label,notes", "a week,of,work")
    assert_refused_and_unchanged(out, name, out, *base, *more)


def test_a_users_table_stays_although_it_looks_like_a_runs(base, data, out):
    table = label_table(out / "split.csv", data, "path,label,split", "\r\n")
    train(out, *base, "--dataloader_testing")  # It writes no split.csv, so its log does not make that one imtrain's.
    assert_refused_and_unchanged(out, "split.csv", out, *base)
    table.unlink()
    train(out, *base)
    label_table(out / "left_out.csv", data, "path,label,reason", "\r\n")
    assert_refused_and_unchanged(out, "left_out.csv", out, *base, "--epochs", 2, "--auto_resume")


def test_left_out_csv_is_known_with_each_reason_that_a_run_can_give(tmp_path):
    reasons = [value for name, value in vars(separating).items() if name.isupper() and isinstance(value, str)]
    assert len(reasons) >= 5
    for reason in reasons:
        write_columns(tmp_path / "left_out.csv", ["path", "label", "reason"], [["a, b.jpg"], ["cat"], [reason]])
        check_run_files([tmp_path / "left_out.csv"], {})


def test_the_checkpoint_that_is_resumed_is_not_pruned(base, out):
    flags = [*base, "--epochs", 3, "--save_freq", 1]
    train(out, *flags)
    train(out, *flags, "--resume", out / "checkpoint_0001.pth", "--keep_checkpoints", 1)
    assert sorted(file.name for file in out.glob("checkpoint_*")) == ["checkpoint_0001.pth", "checkpoint_0003.pth"]


@pytest.mark.parametrize("name", ["log.csv", "result.json", "split.csv", "left_out.csv", "checkpoint_0001.pth"])
def test_a_file_that_the_user_has_put_into_a_runs_folder_stays(base, trained, out, name):
    shutil.copytree(trained.folder, out)
    torch.save({"weight": torch.ones(3)}, out / name)
    assert_refused_and_unchanged(
        out, name, out, *base, "--ema", "--epochs", 5, "--auto_resume", "--keep_checkpoints", 0
    )


def test_the_label_table_in_the_save_dir_stays(base, data, out):
    table = label_table(out / "split.csv", data)
    assert_refused_and_unchanged(out, "--train_list", out, *base, "--train_list", table)


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("--train_list", "split.csv"),
        ("--load_parameters_from", "best.pth"),
        ("--teacher_load_parameters_from", "best.pth"),
    ],
)
def test_a_runs_own_file_stays_if_it_is_an_input(base, trained, tmp_path, out, flag, name):
    shutil.copytree(trained.folder, out)
    (tmp_path / "link").symlink_to(out / name)
    assert_refused_and_unchanged(
        out, flag, out, *base, "--ema", "--epochs", 5, "--auto_resume", flag, tmp_path / "link"
    )


def test_a_table_that_an_evaluation_inherits_stays(base, data, tmp_path, out):
    first = train(tmp_path / "first", *base)
    train(out, "--evaluate_only", "--load_parameters_from", first.folder / "best.pth", "--arch", NET)
    table = label_table(out / "split.csv", data, "path,label,split", "\r\n")
    second, before = train(tmp_path / "second", *base, "--train_list", table), table.read_bytes()
    message = refusal(out, "--evaluate_only", "--load_parameters_from", second.folder / "best.pth", "--arch", NET)
    assert "--train_list" in message and table.read_bytes() == before


def test_a_config_file_in_the_runs_folder_is_read_and_left_as_it_is(base, out):
    config = put_text(out / "options.yaml", "seed: 5  # The lucky one.")
    for epochs in 1, 2:
        run = train(out, *base, "--config", config, "--epochs", epochs, "--auto_resume")
    assert run.checkpoint()["options"]["seed"] == 5 and config.read_text() == "seed: 5  # The lucky one.\n"


def test_a_run_shares_a_folder_with_other_files_and_replaces_its_own(base, data, tmp_path, out):
    theirs = [
        put_text(out / name, "mine") for name in ("notes.csv", ".lock", ".download.partial", "tensorboard/events")
    ]
    copy = shutil.copytree(data, tmp_path / "data")
    shutil.copy(copy / "val/red/0.jpg", copy / "train/red/twin.jpg")
    put_text(copy / "train/red/broken.jpg", "no image")
    flags = [*base, "--data_dir", copy, "--auto_resume", "--save_freq", 1]
    for epochs in 1, 2:
        train(out, *flags, "--epochs", epochs)
        train(out, *flags, "--epochs", epochs, "--evaluate_only")
        train(out, *flags, "--epochs", epochs, "--dataloader_testing")
        train(tmp_path / "folds", *flags, "--epochs", epochs, *FOLDS)
        (out / "train.log").unlink()
    assert all((out / name).exists() for name in RUN_FILES) and all(file.read_text() == "mine\n" for file in theirs)


@pytest.mark.parametrize("form", [[], ["--per_class", "--ids"], ["--embeddings"], ["--like"]])
def test_predict_replaces_only_its_own_output(trained, data, tmp_path, form):
    sample = put_text(tmp_path / "sample.csv", "id,label", *(f"{number},red" for number in range(7)))
    flags = [trained.folder, data / "val/blue", *form, *[sample] * ("--like" in form), "--output"]
    for _ in range(2):
        tool("predict", *flags, tmp_path / "own.csv", "--arch", NET)
    assert len(rows_of(tmp_path / "own.csv")) == 7
    (tmp_path / "labels.csv").write_bytes(sample.read_bytes().replace(b"\n", b"\r\n"))
    predict_refused(tmp_path, "labels.csv", *flags, tmp_path / "labels.csv")
    if "--like" in form:
        predict_refused(tmp_path, "--like", *flags, sample)
        put_text(tmp_path / "own.csv", "id,label", "0,corrected by the user")
        predict_refused(tmp_path, "own.csv", *flags, tmp_path / "own.csv")


def test_predictions_from_another_machine_are_replaced(trained, data, tmp_path):
    flags = [trained.folder, data / "val", "--arch", NET, "--output"]
    tool("predict", *flags, tmp_path / "there.csv")
    tool("predict", *flags, shutil.copy(tmp_path / "there.csv", tmp_path / "here.csv"), "--topk", 2)
    assert "label_2" in rows_of(tmp_path / "here.csv")[0]
    reviewed = (tmp_path / "there.csv").read_bytes().replace(b"probability", b"probability,my notes")
    (tmp_path / "there.csv").write_bytes(reviewed)
    predict_refused(tmp_path, "there.csv", *flags, tmp_path / "there.csv")


def test_export_replaces_only_its_own_output(trained, tmp_path):
    for name in "best.pth", "latest.pth":
        tool("export", trained.folder / name, tmp_path / "own.safetensors")
    safetensors.torch.save_file({"weight": torch.ones(3)}, tmp_path / "model.safetensors")
    put_text(tmp_path / "model.onnx", "another tool's")
    for name in "model.safetensors", "model.onnx":
        assert_refused_and_unchanged(tmp_path, name, None, trained.folder, tmp_path / name, module="imtrain.export")
