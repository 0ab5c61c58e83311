"""Every launcher, back end and precision trains the same model. All ranks run on this machine."""

import os
import re

import pytest
import torch
from helpers import (
    Finished,
    difference,
    events,
    forked_ranks,
    hide_horovod,
    launch,
    make_images,
    refusal,
    train,
)

from imtrain.distributed.launch import choose_backend, detect_launch
from imtrain.system.errors import UserError

NO_BATCH_NORM = ["--model_kwargs", "batch_norm=False", "unused=True"]
# What each launcher sets for the second of two ranks.
TORCHRUN, HOROVODRUN = {"RANK": "1", "WORLD_SIZE": "2"}, {"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
SRUN = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture(scope="module")
def single_process(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), *base, "--dist_mode", "cpu")


@pytest.mark.parametrize(
    ("launcher", "ranks", "mode", "backend"),
    [
        ("torchrun", 2, "auto", "ddp"),
        ("horovod-gloo", 2, "auto", "horovod"),
        ("horovod-mpi", 2, "auto", "horovod"),
        ("mpirun", 2, "mpi", "mpi"),
        ("hand", 2, "ddp", "ddp"),
        ("hand", 3, "auto", "ddp"),
    ],
)
def test_ranks_with_sync_bn_equal_one_process(base, single_process, out, launcher, ranks, mode, backend):
    run = launch(launcher, ranks, out, *base, "--sync_bn", "--batch_size_per_gpu", 12 // ranks, "--dist_mode", mode)
    assert (run.options["backend"], run.options["ranks"]) == (backend, ranks)
    assert difference(run.weights, single_process.weights) < 1e-4
    assert run.result == pytest.approx(single_process.result, abs=1e-4) and run.result["count"] == 21
    assert run.column("train_loss") == pytest.approx(single_process.column("train_loss"), abs=1e-4)


def test_without_sync_bn_ranks_evaluate_the_saved_model(base, tmp_path):
    flags = [*base, "--epochs", 2, "--warmup", 1.5, "--warmup_from", "one_worker"]
    run = launch("hand", 2, tmp_path / "two", *flags)
    assert run.column("lr")[0] == pytest.approx(0.025 + 0.025 * 36 / 67.5)
    assert difference(run.weights, launch("hand", 2, tmp_path / "synced", *flags, "--sync_bn").weights) > 1e-3
    again = train(tmp_path / "again", *base, "--evaluate_only", "--resume", run.folder / "latest.pth")
    assert again.result["loss"] == pytest.approx(run.result["loss"], abs=1e-6)


@pytest.mark.parametrize(("launcher", "ranks"), [("alone", 1), ("hand", 2), ("horovod", 2)])
def test_gradient_accumulation_equals_one_large_batch(base, tmp_path, launcher, ranks):
    flags = [*base, *NO_BATCH_NORM, "--grad_clip", 0.15, "--lr", 0.5]  # 45 images are 18 + 18 + a short 9.
    large = train(tmp_path / "large", *flags, "--batch_size", 18)
    run = launch(
        launcher, ranks, tmp_path / "accumulated", *flags, "--batch_size", 6, "--batches_per_allreduce", 3, "--wd", 0
    )
    assert difference(run.weights, large.weights) < 1e-4


@pytest.mark.parametrize("launcher", ["hand", "horovod"])
def test_fp16_allreduce_rounds_the_gradients(base, tmp_path, launcher):
    flags = [*base, "--model_kwargs", "batch_norm=False", "--lr", 0.5]
    run = launch(launcher, 2, tmp_path / "two", *flags, "--fp16_allreduce")
    assert 2e-6 < difference(run.weights, train(tmp_path / "one", *flags).weights) < 1e-3


@pytest.fixture(scope="module")
def two_skipped(base, tmp_path_factory):
    """An fp32 run in which the first update of each epoch is skipped."""
    overflows = events("train:1:overflow:0", "train:5:overflow:0")
    return train(tmp_path_factory.mktemp("skipped"), *base, "--epochs", 2, "--grad_clip", 0.5, env=overflows)


@pytest.mark.parametrize(("launcher", "ranks"), [("alone", 1), ("hand", 2), ("horovod", 2)])
@pytest.mark.parametrize(("level", "scale"), [("O0", "dynamic"), ("O1", "dynamic"), ("O2", "dynamic"), ("O3", 128)])
def test_apex_levels_stay_near_fp32_and_all_ranks_skip_an_overflow(
    base, two_skipped, out, launcher, ranks, level, scale
):
    overflows = events(f"train:1:overflow:{ranks - 1}", "train:5:overflow:0")
    flags = [*base, "--precision", "auto", "--apex", "--apex_opt_level", level, "--apex_loss_scale", scale]
    run = launch(launcher, ranks, out, *flags, "--epochs", 2, "--grad_clip", 0.5, "--sync_bn", env=overflows)
    assert run.column("skipped_updates") == [1, 2] and run.weights["first.0.weight"].isfinite().all()
    assert difference(run.weights, two_skipped.weights) < (1e-4 if level == "O0" else 5e-3)
    is_fp16 = {"O2": [True, False], "O3": [True, True]}.get(level, [False, False])
    assert [run.weights[f"first.{layer}.weight"].dtype == torch.float16 for layer in (0, 1)] == is_fp16
    if level in ("O1", "O2"):
        assert run.checkpoint()["training"]["updater"]["loss_scale"]["value"] == 2**14


def test_a_skipped_update_changes_nothing(base, tmp_path):
    flags = [*base, "--precision", "auto", "--fp16", "--batch_size", 45]
    skipped = train(tmp_path / "skipped", *flags, env=events("train:1:overflow:0")).weights
    assert difference(skipped, train(tmp_path / "unchanged", *flags, "--lr", 0, "--bn_momentum", 0).weights) == 0


def test_fewer_images_than_ranks(base, tmp_path, out):
    make_images(tmp_path / "data/train", 1)
    make_images(tmp_path / "data/val", 1, classes={"red": (200, 0, 0)})
    assert launch("hand", 3, out, *base, "--data_dir", tmp_path / "data", "--sync_bn").result["count"] == 1


@pytest.mark.parametrize(
    ("launcher", "action"),
    [("hand", "raise"), ("hand", "SIGKILL"), ("torchrun", "raise"), ("horovod-gloo", "SIGKILL"), ("mpirun", "raise")],
)
def test_one_failing_rank_ends_them_all(base, out, launcher, action):
    """--dist_timeout is far longer than `launch` waits, so a rank that waited for it would fail this test."""
    run = launch(
        launcher, 2, out, *base, "--sync_bn", "--dist_timeout", 3600, status=None, env=events(f"train:2:{action}:1")
    )
    assert run.status != 0 and not (out / "train.done").exists()
    assert action != "raise" or "the injected fault" in run.output


def test_an_unresponsive_rank_times_out(base, out, pause):
    with forked_ranks("hand", 2, out, *base, "--dist_timeout", 5, env=pause.at(2, rank=1)) as (waiting, _):
        pause.wait()
        output = waiting.finish(1).output
    [error] = [line for line in output.splitlines() if line.startswith("error: ")]
    assert "--dist_timeout" in error and re.search(r"\b5\b", error) and "Traceback" not in output


@pytest.mark.parametrize(
    ("env", "modes"),
    [(TORCHRUN, "horovod mpi"), (HOROVODRUN, "ddp mpi"), (MPIRUN, ""), (SRUN, "horovod"), (SRUN | TORCHRUN, "mpi")],
)
def test_a_mode_that_contradicts_the_launcher_is_an_error(env, modes):
    for mode in "cpu", "single", *modes.split():
        with pytest.raises(UserError, match=f"--dist_mode {mode}"):
            choose_backend(mode, detect_launch(env=env))


def test_a_slurm_batch_script_is_one_process():
    assert detect_launch(env={"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}).size == 1


def test_launch_errors_come_before_any_file_is_written(base, out):
    error = refusal(out, *base, "--dist_mode", "horovod", env=TORCHRUN)
    assert "--dist_mode" in error and "torchrun" in error
    assert "--rank" in refusal(out, *base, "--world-size", 2) and not out.exists()


def test_missing_horovod_names_the_install_script(base, out):
    assert "launch/install_horovod.sh" in refusal(out, *base, "--dist_mode", "horovod", prepare=hide_horovod)


def test_independent_ranks_are_runs_with_seed_plus_rank(base, tmp_path, out):
    launch("hand", 2, out, *base, "--independent_training", "--seed", 4)
    for rank in 0, 1:
        expected = train(tmp_path / str(rank), *base, "--seed", 4 + rank).weights
        assert difference(Finished(out / f"rank{rank}", 0, "").weights, expected) == 0


def test_folds_can_be_divided_among_jobs_or_ranks(base, tmp_path, out):
    flags = [*base, "--num_cv_folds", 3]
    first = train(out, *flags, "--num_job_splits", 2, "--job_id", 0)
    assert sorted(os.listdir(out)) == ["fold0", "fold2"]
    train(out, *flags, "--num_job_splits", 2, "--job_id", 1)
    accuracies = torch.tensor([Finished(out / f"fold{fold}", 0, "").result["top1"] for fold in range(3)])
    assert (first.result["top1"], first.result["top1_std"]) == pytest.approx(
        (accuracies.mean().item(), accuracies.std().item()), abs=1e-4
    )
    assert train(tmp_path / "one", *flags, "--cv_id", 1).result == first.result["folds"][1]
    by_ranks = launch("hand", 2, tmp_path / "ranks", *flags, "--independent_training").result
    assert [fold["count"] for fold in by_ranks["folds"]] == [15] * 3
    assert by_ranks["folds"][2] == first.result["folds"][2]
