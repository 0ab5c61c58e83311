"""Every flag has an effect: a real run with it ends otherwise than the same run without it.

What a run says about itself, in its log and options.yaml, does not count. Other tests check that the effects are right.
"""

import functools
import hashlib
import shutil

import pytest
import torch
from helpers import COLOURS, MODELS, NET, curves, events, launch, saved_as, train

from global_utils import build_parser

TEACHER = f"--teacher_arch {NET} --teacher_load_parameters_from {{trained}}/best.pth"
FEATURES = f"{TEACHER} --teacher_feature_weight 1 --target_downsample_ratio 2"
TWO_RANKS = "two-ranks"
# The flags that both runs have, and the flags to try with them, one at a time.
TRIALS = {
    "": "--epochs 2; --dataloader_testing; --save_freq 1; --print_freq 1; --save_minutes 1e-9; --seed 1; "
    "--config {files}/c.yaml; --deterministic; --dist_mode single; --world-size 2; --rank 1; --gpu 0; "
    "--batches_per_allreduce 2; "
    "--independent_training; --num_cv_folds 2; --precision bf16; --fp16; --apex; --cache on; --lr_per_256 1; "
    "--target_lr_per_256 0.1; --lr 0.1; --target_lr 0.01; --warmup 0.5; --lr_mode linear; --epoch_offset 1; "
    "--optimizer adam; --momentum 0.5; --nesterov; --weight_decay 0.1; --no_bn_wd_skip; --grad_clip 0.01; "
    "--arch cifar_resnet20; --num_classes 4; --pretrained; --model_kwargs width=4; --weight_init xavier; "
    "--load_parameters_from {trained}/best.pth; --bn_momentum 0.5; --bn_eps 0.1; --ema; --data_dir {data}/train; "
    "--dataset imagenet; --train_list {files}/train.csv; --val_list {files}/val.csv; --batch_size 9; "
    "--batch_size_per_gpu 9; --workers_per_gpu 0; --input_image_size 12; --input_image_crop 0.5; --crop pad; "
    "--val_image_size 12; --interpolation bicubic; --mean 0.1; --std 0.5; --no_hflip; --no_data_augment; "
    "--auto_augment; --rand_augment 9; --trivial_augment; --color_jitter 0.4; --random_erase; --repeated_augment 2; "
    "--mixup; --cutmix; --label_smoothing; --bce_loss; --class_balanced; --resume {trained}/latest.pth",
    "--evaluate_only --load_parameters_from {trained}/best.pth": "--evaluate_train",
    "--train_list {files}/train.csv --num_cv_folds 2 --cv_id 0": "--group_column 3",
    "--seed 0 --exclude 0.jpg": "--train_dir {files}/deep/train; --val_dir {files}/deep/val; "
    "--test_dir {files}/deep/val; --test_list {files}/val.csv; --exclude 1.jpg; --classes {files}/classes.txt; "
    "--multi_label; --crop_mode squash",
    "--train_list {files}/columns.csv": "--image_column other; --label_column odd; --split_column odd",
    "--data_dir {files}/deep": "--pixel_range 0 9000",
    "--seed 0": "--vflip; --rotate 20; --crop_scale 0.5 1; --crop_ratio 1 2; --layer_decay 0.5; --head_lr_scale 2; "
    "--zero_head; --freeze 1; --recipe finetune; --grad_checkpointing; --opt_kwargs dampening=0.5",
    "--train_list {files}/uneven.csv": "--class_weights",
    "--epochs 2": "--val_freq 2; --start_epoch 1; --progressive_resize 8; --cache off",
    "--epochs 3 --lr 0 --bn_momentum 0": "--early_stop 1",
    "--save_freq 1": "--checkpoint_format {{epoch}}.pt; --keep_checkpoints 0",
    "--load_parameters_from {trained}/best.pth": "--evaluate_only",
    "--load_parameters_from {trained}/best.pth --num_classes 4": "--strict_load",
    "--num_cv_folds 2": "--cv_id 1; --num_job_splits 2 --job_id 0",
    "--num_cv_folds 2 --num_job_splits 2 --job_id 0": "--job_id 1",
    "--apex": "--apex_opt_level O2; --apex_loss_scale 0.001",
    "--lr_mode step --lr_stage_list 0": "--lr_stage_list 5; --lr_stage_decay 0.5",
    "--lr_mode poly": "--lr_power 2",
    "--lr_mode partial_cosine": "--lr_cycles 0.1",
    "--optimizer adadelta": "--adadelta_rho 0.5; --adadelta_eps 0.1",
    "--grad_clip 0.01": "--grad_clip_mode value",
    "--ema": "--ema_decay 0.01",
    "--data_dir {data}/train": "--val_fraction 0.5",
    f"--arch {MODELS}:Hungry --batch_size 22": "--auto_batch_size",
    "--random_erase": "--random_erase_prob 1",
    "--rotate 20": "--augment_fill black",
    "--mixup": "--mixup_alpha 5",
    "--cutmix": "--cutmix_alpha 5",
    "--label_smoothing": "--label_smoothing_eps 0.3",
    "--bce_loss --label_smoothing": "--bce_target_thresh 0.2",
    "--teacher_load_parameters_from {trained}/best.pth": f"--teacher_arch {NET}",
    TEACHER: "--teacher_load_parameters_from {files}/other.pth; --teacher_input_image_size 24; "
    "--teacher_logit_weight 2; --teacher_temperature 2",
    f"{TEACHER} --teacher_load_parameters_from {{files}}/other.pth": "--teacher_pretrained",
    FEATURES: "--teacher_feature_weight 2; --target_downsample_ratio 4; --ts_proj_no_bn; --ts_proj_no_relu; "
    "--ts_clip 0.1",
    TWO_RANKS: "--sync_bn; --fp16_allreduce",
    f"{TWO_RANKS} --warmup 0.9": "--warmup_from one_worker",
}
PAIRS = [(shared, flag.strip()) for shared, flags in TRIALS.items() for flag in flags.split(";")]
# These take a stopped run, a silent rank, a compiler or chosen data, and have tests of their own.
TRIED_APART = {"--save_dir", "--auto_resume", "--dist_timeout", "--compile", "--wandb", "--best_metric"}


def digest(state):
    return hashlib.sha256(b"".join(value.double().numpy().tobytes() for value in state.values())).hexdigest()


def ending(run):
    """The status, the files, the weights, the curves, and what the model saw of the process."""
    facts = {
        "status": run.status,
        "files": sorted(str(f.relative_to(run.folder)) for f in run.folder.rglob("*.p[tn]*")),
    }
    if (run.folder / "latest.pth").exists():
        facts |= {"weights": digest(run.weights), "curves": curves(run)}
    return facts | {
        file.name: file.read_text() for file in [*run.folder.glob("facts.txt"), *run.folder.glob("result.json")]
    }


@pytest.fixture(scope="module")
def end_of(base, data, trained, tmp_path_factory):
    files = tmp_path_factory.mktemp("files")
    (files / "c.yaml").write_text("seed: 5")
    for split in "train", "val":
        rows = [
            f"{file.relative_to(data)},{file.parent.name},{file.stem}\n"
            for file in sorted((data / split).glob("*/[1-9].jpg"))
        ]
        (files / f"{split}.csv").write_text("image,label,number\n" + "".join(rows))
    (files / "uneven.csv").write_text("".join((files / "train.csv").read_text().splitlines(keepends=True)[:-5]))
    (files / "classes.txt").write_text("red\ngreen\nblue")
    rows = [f"train/{c}/{n}.jpg,train/{c}/{n + 1}.jpg,{c},{n % 2}\n" for c in COLOURS for n in range(1, 9)]
    (files / "columns.csv").write_text("image,other,label,odd\n" + "".join(rows))
    saved_as(data, files / "deep", lambda grey: grey.astype("uint16") * 16, ".png")
    torch.save(
        {name: value.flip(0) if value.ndim else value for name, value in trained.weights.items()}, files / "other.pth"
    )

    @functools.cache
    def run(flags):
        words = flags.replace(TWO_RANKS, "").format(data=data, trained=trained.folder, files=files).split()
        launcher = "hand" if TWO_RANKS in flags else "alone"
        arch = NET if "--resume" in flags else f"{MODELS}:Watcher"
        finished = launch(launcher, 2, tmp_path_factory.mktemp("run"), *base, "--arch", arch, *words, status=None)
        assert "Traceback" not in finished.output, finished.output
        return ending(finished)

    return run


def test_the_table_has_every_flag():
    listed = {action.option_strings[0] for action in build_parser()._actions if action.help != "==SUPPRESS=="}
    assert {flag.split()[0] for _, flag in PAIRS} | TRIED_APART == listed - {"-h"}


def test_a_flag_that_changes_nothing_is_found_out(end_of):
    assert end_of("")["status"] == 0 and end_of("--dist_mode cpu") == end_of("")


@pytest.mark.parametrize(("shared", "flag"), PAIRS)
def test_the_flag_changes_how_the_run_ends(end_of, shared, flag):
    without, with_it = end_of(shared), end_of(f"{shared} {flag}")
    assert 2 not in (without["status"], with_it["status"])  # Neither is refused by the parser.
    assert with_it != without


def test_auto_resume_and_save_dir(base, trained, out):
    shutil.copytree(trained.folder, out)
    assert train(out, *base, "--epochs", 5, "--ema", status=1).column("epoch") == [0, 1, 2, 3]
    assert train(out, *base, "--epochs", 5, "--ema", "--auto_resume").column("epoch") == [0, 1, 2, 3, 4]


def test_dist_timeout(base, tmp_path):
    slow = events("train:2:sleep4:1")
    assert launch("hand", 2, tmp_path / "patient", *base, env=slow).status == 0
    assert launch("hand", 2, tmp_path / "hasty", *base, "--dist_timeout", 2, status=None, env=slow).status != 0
