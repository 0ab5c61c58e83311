"""A run survives being stopped, killed or starved, and ends as if it had not been."""

import argparse
import os
import random
import shutil
import signal
import sys
import time

import psutil
import pytest
import torch
from helpers import (
    NET,
    ROOT,
    Started,
    curves,
    difference,
    events,
    execute,
    hang_the_first_child,
    launch,
    limit_file_size,
    make_images,
    refusal,
    start_by_hand,
    train,
    wait_until,
)


@pytest.fixture(scope="module")
def rich(base, trained):
    """Everything that has state or randomness. An epoch is four updates of two batches."""
    flags = [*base, "--epochs", 2, "--batch_size", 6, "--batches_per_allreduce", 2, "--auto_resume"]
    flags += ["--mixup", "--auto_augment", "--ema", "--model_kwargs", "dropout=0.3", "--print_freq", 1]
    flags += ["--teacher_arch", NET, "--teacher_load_parameters_from", trained.folder / "best.pth"]
    return [*flags, "--teacher_feature_weight", 1, "--target_downsample_ratio", 2]


@pytest.fixture(scope="module")
def unbroken(rich, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), *rich)


def assert_same_run(run, wanted):
    assert difference(run.weights, wanted.weights) == 0
    assert difference(*(each.checkpoint()["training"]["ema"]["state_dict"] for each in (run, wanted))) == 0
    assert difference(*(each.checkpoint("best.pth")["state_dict"] for each in (run, wanted))) == 0
    assert run.result == wanted.result and curves(run) == curves(wanted)
    assert all(run.column(name) == wanted.column(name) for name in ("epoch", "train_loss", "val_loss", "lr"))
    assert not list(run.folder.glob(".*.partial"))


def position(run):
    progress = run.checkpoint()["training"]["progress"]
    return progress["epoch"], progress["position"]


@pytest.mark.parametrize(("launcher", "ranks"), [("alone", 1), ("torchrun", 2), ("horovod-gloo", 2)])
def test_stops_at_the_first_a_middle_and_the_last_update(rich, tmp_path, out, launcher, ranks):
    for batch, name, wanted in (1, "SIGTERM", 12), (2, "SIGUSR1", 24), (3, "SIGINT", 45):
        run = launch(launcher, ranks, out, *rich, status=None, env=events(f"train:{batch}:{name}:{ranks - 1}"))
        assert run.status in ((75,) if ranks == 1 else (1, 75)) and position(run) == (0, wanted), run.output
        assert not (out / "train.done").exists()
    forked = {"torchrun": "hand", "horovod-gloo": "horovod"}.get(launcher, launcher)  # The same back end starts faster.
    assert_same_run(launch(launcher, ranks, out, *rich), launch(forked, ranks, tmp_path / "whole", *rich))


def test_three_ranks_stopped_in_training_and_validation(rich, tmp_path, out):
    flags = [*rich, "--batch_size", 9, "--optimizer", "lamb", "--lr", 0.01]
    assert position(launch("hand", 3, out, *flags, status=75, env=events("train:3:SIGTERM:2"))) == (0, 36)
    assert position(launch("hand", 3, out, *flags, status=75, env=events("eval:2:SIGTERM:1"))) == (0, 45)
    assert_same_run(launch("hand", 3, out, *flags), launch("hand", 3, tmp_path / "whole", *flags))


def test_master_weights_and_the_loss_scale_resume(rich, tmp_path, out):
    flags = [*rich, "--precision", "auto", "--apex", "--apex_opt_level", "O2", "--optimizer", "adamw"]
    train(out, *flags, status=75, env=events("train:1:overflow:0", "train:5:group:0"))
    assert_same_run(train(out, *flags), train(tmp_path / "whole", *flags, env=events("train:1:overflow:0")))


def test_independent_ranks_stop_together(base, out):
    """Each works at its own pace, so the other one saves wherever it has got to."""
    flags = [*base, "--independent_training", "--epochs", 100_000]
    launch("hand", 2, out, *flags, status=75, env=events("train:2:SIGTERM:1"))
    other, signalled = (torch.load(out / f"rank{rank}/latest.pth")["training"]["progress"] for rank in (0, 1))
    assert signalled["position"] == 24 and other["updates"] > 0


def test_kills_at_random_moments(rich, tmp_path, out):
    """Every second kill waits for a save to be under way."""
    flags, rng, during_saves = [*rich, "--epochs", 60, "--save_minutes", 1e-5, "--save_freq", 3], random.Random(0), 0
    for kill in range(20):
        started = Started(out, *flags)
        wait_until(lambda: "img/s" in started.output)  # noqa: B023
        time.sleep(rng.uniform(0, 0.03))
        wait_until(lambda: kill % 2 or any(out.glob(".*.pth.partial")))  # noqa: B023
        workers = psutil.Process(started.process.pid).children()
        started.process.kill()
        started.finish(-signal.SIGKILL)
        during_saves += any(out.glob(".*.pth.partial"))
        wait_until(lambda: not any(map(is_alive, workers)))  # noqa: B023
    assert during_saves
    assert_same_run(train(out, *flags), train(tmp_path / "whole", *flags, "--save_minutes", 15))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_killed_worker_is_replaced(rich, unbroken, out, pause):
    started = Started(out, *rich, env=pause.at(2))
    pause.wait()
    psutil.Process(started.process.pid).children()[0].kill()
    pause.release()
    assert_same_run(run := started.finish(), unbroken)
    assert "Restarting" in run.output


def test_a_worker_that_hangs_at_birth_is_replaced(rich, unbroken, out):
    assert_same_run(train(out, *rich, prepare=hang_the_first_child), unbroken)


def test_a_second_ctrl_c_exits_at_once(base, out, pause):
    started = Started(out, *base, env=pause.at(1) | events("train:1:SIGINT:0", "train:1:pause:0"))
    pause.wait()
    os.kill(started.process.pid, signal.SIGINT)
    started.finish(130, timeout=20)
    assert not (out / "latest.pth").exists()


def test_other_ranks_resume_a_file_that_only_rank_0_sees(base, tmp_path, out):
    flags = [*base, "--epochs", 2, "--sync_bn", "--auto_resume"]
    train(out, *flags, status=75, env=events("train:2:SIGTERM:0"))
    run, _ = (started.finish() for started in start_by_hand([out, tmp_path / "unshared"], *flags))
    whole = train(tmp_path / "whole", *flags)
    assert difference(run.weights, whole.weights) < 1e-4 and "ranks 1 -> 2" in run.output
    assert run.column("train_loss") == pytest.approx(whole.column("train_loss"), abs=1e-4)
    assert not (tmp_path / "unshared").exists()


@pytest.fixture
def finished(base, trained, out):
    shutil.copytree(trained.folder, out)
    return [*base, "--epochs", 4, "--ema"]


def test_a_finished_run_says_so_and_continues_only_when_asked(finished, out):
    before = (out / "latest.pth").read_bytes()
    assert "already finished" in train(out, *finished, "--workers_per_gpu", 2).output
    assert "earlier run" in refusal(out, *finished, "--epochs", 5)
    assert "other options (lr 0.05 -> 0.1)" in refusal(out, *finished, "--lr", 0.1, "--auto_resume")
    assert (out / "latest.pth").read_bytes() == before
    run = train(out, *finished, "--epochs", 5, "--batch_size", 9, "--auto_resume")
    assert (
        run.column("epoch") == [0, 1, 2, 3, 4]
        and "epochs 4 -> 5" in run.output
        and "effective_batch 12 -> 9" in run.output
    )


def test_a_worse_epoch_after_a_resume_leaves_best_pth(finished, tmp_path, out):
    best, worse = (out / "best.pth").read_bytes(), events("eval:*:worse_if_trained:0")
    for folder in tmp_path / "elsewhere", out:
        run = train(folder, *finished, "--epochs", 5, "--resume", out / "latest.pth", env=worse)
        assert run.result["top1"] < run.result["best_top1"] and (folder / "best.pth").read_bytes() == best


def test_a_changed_model_or_class_list_is_refused(finished, data, tmp_path, out):
    flags = [*finished, "--epochs", 5, "--auto_resume"]
    assert "cannot change arch" in refusal(out, *flags, "--arch", "resnet18")
    other = make_images(shutil.copytree(data, tmp_path / "data") / "train", 1, classes={"pink": (0, 0, 0)}).parent
    assert "pink" in refusal(out, *flags, "--data_dir", other)


@pytest.mark.parametrize("fault", ["truncated", "Python object", "newer"])
def test_a_file_that_cannot_be_resumed_is_refused_by_name(finished, out, fault):
    file = out / "latest.pth"
    torch.save(torch.load(file) | ({"format_version": 99} if fault == "newer" else {"x": argparse.Namespace()}), file)
    if fault == "truncated":
        os.truncate(file, 9000)
    before, error = file.read_bytes(), refusal(out, *finished, "--epochs", 5, "--auto_resume")
    assert str(file) in error and fault in error and file.read_bytes() == before


def test_two_live_runs_cannot_share_a_folder(base, out, pause):
    live = Started(out, *base, "--auto_resume", env=pause.at(1))
    pause.wait()
    assert "in use" in refusal(out, *base, "--auto_resume")
    live.process.kill()


def test_a_failed_write_is_reported_and_spoils_nothing(finished, out):
    before = (out / "latest.pth").read_bytes()
    error = refusal(out, *finished, "--epochs", 9, "--auto_resume", "--cache", "off", prepare=limit_file_size)
    assert ".pth: File too large" in error and (out / "latest.pth").read_bytes() == before
    assert not list(out.glob(".*.partial"))


def test_a_full_disk(finished, tmp_path, out):
    (disk := tmp_path / "disk").mkdir()
    room = 4096 * (sum(file.stat().st_size // 4096 + 1 for file in out.rglob("*.*") if file.is_file()) + 3)
    script = (
        f'mount -t tmpfs -o size={room} x {disk} && cp -r {out}/* {disk} || exit 9; "$@"; cp -r {disk} {tmp_path}/after'
    )
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    if not shutil.which("unshare") or execute([*inside[:3], "mount", "-t", "tmpfs", "x", disk], status=None).status:
        pytest.skip("may not mount a file system")
    output = execute(
        [*inside, sys.executable, ROOT / "train.py", *finished, "--epochs", 5, "--auto_resume", "--save_dir", disk]
    ).output
    assert f"cannot write {disk}/best.pth: No space left on device" in output and "Traceback" not in output
    assert (tmp_path / "after/best.pth").read_bytes() == (out / "best.pth").read_bytes()
    assert (tmp_path / "after/latest.pth").read_bytes() == (out / "latest.pth").read_bytes()
    assert not list((tmp_path / "after").glob(".*.partial"))


@pytest.mark.parametrize("flags", ["--precision bf16", "--optimizer rmsprop --lr 0.001"])
def test_nan_on_one_rank_reaches_nothing_that_is_saved(rich, out, flags):
    run = launch("hand", 2, out, *rich, *flags.split(), env=events("train:3:nan:1", "train:16:nan:0"))
    saved = run.checkpoint()
    tensors = [*saved["state_dict"].values(), *saved["training"]["ema"]["state_dict"].values()]
    assert all(tensor.isfinite().all() for tensor in tensors + saved["rank_statistics"][1])
    assert run.column("skipped_updates") == [1, 2] and all(loss < 10 for loss in run.column("train_loss"))


def test_lasting_nan_stops_all_ranks(base, out):
    run = launch("hand", 2, out, *base, "--epochs", 9, status=1, env=events("train:*:nan:1"))
    assert run.output.count("not finite in the last 4 updates") == 2 and not list(out.glob("*.pth"))


def test_weights_that_overflow_are_not_saved(base, out):
    assert "overflowed" in refusal(out, *base, "--batch_size", 45, "--lr", 1e38, "--wd", 1e9)
    assert not list(out.glob("*.pth"))


def test_a_version_1_checkpoint_still_resumes_whole(tmp_path, out):
    file, data = ROOT / "tests/fixtures/checkpoint_v1.pth", ROOT / "tests/fixtures/pack_v1"
    saved = torch.load(file, weights_only=True)
    flags = ["--data_dir", data, "--resume", file, "--batch_size", 3, "--epochs", 2, "--ema", "--precision", "fp32"]
    run = train(out, *flags, "--lr", 0, "--bn_momentum", 0)
    assert saved["format_version"] == 1 and "at epoch 2, image 3" in run.output and run.column("epoch") == [0, 1]
    assert all(torch.equal(value, run.weights[name]) for name, value in saved["state_dict"].items() if value.ndim)
    assert run.checkpoint()["training"]["ema"]["updates"] == 4
