"""The scripts in launch/, and the installed package."""

import shutil
import sys
import zipfile

import pytest
import timm
import torch
from helpers import NET, ROOT, execute, free_port, make_images, require

import imtrain


def script(name, folder, *args, root=ROOT, **env):
    command = ["bash", root / "launch" / name, *args, "--save_dir", folder]
    return execute(command, folder, env={"IMTRAIN_PYTHON": sys.executable} | env, cwd=folder.parent)


SCRIPTS = sorted(file.name for file in (ROOT / "launch").glob("*.sh") if '/common.sh"' in file.read_text())


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_experiment_script_trains_a_model_whose_checkpoint_reproduces_its_metrics(name, trained, tmp_path, out):
    data = make_images(tmp_path / "data/train", 5, classes={"n01443537": (0, 0, 0), "n01494475": (255, 0, 0)}).parent
    make_images(data / "val", 2, seed=1, classes={"n01443537": (0, 0, 0), "n01494475": (255, 0, 0)})
    flags = ["--data_dir", data, "--input_image_size", 32, "--val_image_size", 32, "--batch_size", 4, "--epochs", 1]
    flags += ["--warmup", 0.5, "--lr", 0.001]  # A recipe's own would diverge on four images.
    if name.startswith(("cifar", "demo")):
        flags = ["--dataset", "folder", *flags]
    if name.startswith("distill"):
        torch.save(timm.create_model("tf_efficientnet_b3").state_dict(), tmp_path / "weights")
        flags += ["--teacher_load_parameters_from", tmp_path / "weights", "--teacher_input_image_size", 64]
    elif name in ("finetune.sh", "cross_validate.sh"):
        torch.save(timm.create_model("resnet18").state_dict(), tmp_path / "weights")
        flags += ["--load_parameters_from", tmp_path / "weights"]
    if name == "evaluate.sh":
        run = script(name, out, trained.folder / "latest.pth", "--arch", NET)
        assert run.result["loss"] == trained.result["loss"]
        return
    run = script(name, out, *flags)
    if name == "cross_validate.sh":
        assert [fold["count"] for fold in run.result["folds"]] == [2] * 5
    else:
        model, files = imtrain.load(out / "latest.pth"), sorted(data.glob("val/*/*"))
        labels = torch.tensor([model.classes.index(file.parent.name) for file in files])
        assert 100 * (model.predict(files).argmax(1) == labels).double().mean() == run.result["top1"]
        assert run.checkpoint()["training"]["progress"]["updates"] == 3 and run.column("skipped_updates") == [0]
    shutil.rmtree(out)  # ResNet-50's checkpoints are large.


@pytest.mark.parametrize(("launcher", "backend"), [("torchrun", "ddp"), ("horovodrun", "horovod"), ("mpirun", "mpi")])
def test_a_script_runs_under_each_launcher_from_a_path_with_spaces(data, tmp_path, launcher, backend):
    require(launcher)
    (root := tmp_path / "my check out").symlink_to(ROOT)
    (tmp_path / "my data").symlink_to(data)
    flags = [
        "--dataset",
        "folder",
        "--data_dir",
        "my data",
        "--input_image_size",
        8,
        "--epochs",
        1,
        "--dist_mode",
        backend,
    ]
    env = {"LAUNCHER": launcher, "NPROC": "2", "LAUNCHER_ARGS": "--network-interface lo" * (backend == "horovod")}
    options = script("cifar10_resnet20.sh", tmp_path / "my run", *flags, root=root, **env).options
    assert (options["backend"], options["ranks"]) == (backend, 2)


def test_the_demo_learns_and_can_be_run_again(out):
    assert script("demo.sh", out, "--model_kwargs", "width=8").result["top1"] > 90
    assert "already finished" in script("demo.sh", out, "--model_kwargs", "width=8").output


def test_the_wheel_trains_from_anywhere(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    source, site = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored), tmp_path / "site"
    pip = [sys.executable, "-m", "pip"]
    execute([*pip, "wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", tmp_path, source])
    wheel = next(tmp_path.glob("*.whl"))
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"imtrain"}
    execute([*pip, "install", "--no-deps", "--no-index", "--target", site, wheel])
    (work := tmp_path / "work").mkdir()
    (work / "utils.py").write_text("raise SystemExit('the wrong utils')")
    flags = ["--dataset", "demo", "--arch", NET, "--epochs", 1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    for start in [site / "bin/imtrain"], [*torchrun, "-m", "imtrain"]:
        execute([*start, *flags], env={"PYTHONPATH": str(site)}, cwd=work)
    call = f"import imtrain; imtrain.train(dataset='demo', arch='{NET}', epochs=1, save_dir='runs/call'); "
    call += f"print(imtrain.__file__, imtrain.load('runs/call/best.pth', '{NET}').classes)"
    output = execute([sys.executable, "-c", call], env={"PYTHONPATH": str(site)}, cwd=work).output
    assert f"{site}/imtrain/__init__.py ['circle'" in output and len(list(work.glob("runs/*/train.done"))) == 3
