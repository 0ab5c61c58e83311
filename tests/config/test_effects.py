"""Every flag does what it says in a real run, and the same run without the flag does not do it.

All runs must exit with status 0. The evidence is what the model received and what the run produced, never the log or
options.yaml, which only repeat the flags. Other files test each feature in depth.
"""

import functools
import json
import math
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import (
    COLOURS,
    MEAN,
    MODELS,
    NET,
    STD,
    Finished,
    curves,
    difference,
    forked_ranks,
    make_images,
    put_text,
    refusal,
    rows_of,
    saved_as,
    start_by_hand,
    torchvision_batch,
    train,
)
from nets import Net
from safetensors.torch import save_file
from simulated_cuda import simulate
from torch import nn

from global_utils import build_parser

# Markers among a trial's flags, which choose how the run is started.
TWO_RANKS, TWO_GPUS = "two-ranks", "two-gpus"
# With this, the weights do not change. The base flags give 4 updates on 45 images, in batches of 12.
FROZEN = "--lr 0 --bn_momentum 0"
FROM_FILE = "--load_parameters_from {files}/start.pth --recipe scratch"
EVALUATE = "--evaluate_only --load_parameters_from {trained}/best.pth"
TWO_JOBS = "--num_cv_folds 2 --num_job_splits 2 --job_id 0"
# Three updates on all the training images, at a constant learning rate. `reference_training` repeats them.
FULL_BATCH = f"{FROM_FILE} --no_data_augment --batch_size 45 --epochs 3 --lr_mode step --lr_stage_list 9"
UPDATES = f"{FULL_BATCH} --weight_decay 0"
ONE_UPDATE = f"{UPDATES} --epochs 1"
IMBALANCED = f"{ONE_UPDATE} --train_list {{files}}/imbalanced.csv --batch_size 31"
TEACHER = f"--teacher_arch {NET} --teacher_load_parameters_from {{files}}/teacher.pth"
FEATURES = f"{TEACHER} --teacher_feature_weight 1 --target_downsample_ratio 2"
LAYERS = {"first": "first.0.weight", "second": "second.0.weight", "head": "head.weight"}
HUB_MODEL = "timm:local-dir:{files}/hub"

# These flags need more than a pair of runs. Those on the first line have tests at the end of this file.
TESTED_SEPARATELY = {"--save_dir", "--auto_resume", "--strict_load", "--sync_bn", "--world-size", "--rank"}
TESTED_SEPARATELY |= {"--dist_timeout", "--compile", "--wandb", "--best_metric"}


class Run(Finished):
    """A finished run, with what its model recorded."""

    def __init__(self, finished, spy, files):
        super().__init__(finished.folder, finished.status, finished.output)
        self.spy, self.files = spy, files

    def batches(self, phase="train", rank=0):
        return [torch.load(file) for file in sorted(self.spy.glob(f"{phase}-{rank}-*"))]

    def images(self, phase="train"):
        return torch.cat(self.batches(phase))

    def pixels(self, phase="train"):
        """The images from 0 to 1, if the normalisation is the default."""
        return self.images(phase) * STD + MEAN


class Trial(NamedTuple):
    flag: str
    check: Callable[[Run, Run], Any]
    """Takes a run and the baseline run without the flag, and tells whether the first shows the flag's effect."""
    shared: str = ""
    """Flags that both runs have."""


# Measurements of one run


def gives(measure, expected):
    """A check that a measurement has the expected value."""
    return lambda run, baseline: measure(run) == expected


def state(name):
    """What `nets.Watcher` saw at the last training batch."""
    return lambda run: json.loads((run.spy / "state-0.json").read_text())[name]


def column(name):
    return lambda run: run.column(name)


def result(name):
    return lambda run: run.result.get(name)


def stored(*keys):
    return lambda run: functools.reduce(lambda value, key: value[key], keys, run.checkpoint())


def files_like(pattern):
    return lambda run: sorted(file.name for file in run.folder.glob(pattern))


def shape_of(name):
    return lambda run: name in run.weights and tuple(run.weights[name].shape)


def batch_sizes(run):
    return [len(batch) for batch in run.batches()]


def image_sizes(phase):
    return lambda run: sorted({batch.shape[-1] for batch in run.batches(phase)})


def logged_updates(run):
    return sorted({step for tag, step, _ in curves(run) if tag.startswith("update/")})


def paths_in(split):
    return lambda run: [row["path"] for row in rows_of(run.folder / "split.csv") if row["split"] == split]


def count_in(split):
    return lambda run: len(paths_in(split)(run))


def splits_a_group(run):
    """In train.csv, images with the same file name are one group."""
    train_names, val_names = ({path.split("/")[-1] for path in paths_in(split)(run)} for split in ("train", "val"))
    return bool(train_names & val_names)


def projection_layers(run):
    """The names of the tensors in the projections from the student's features to the teacher's."""
    return [name.split("projections.")[1] for name in run.checkpoint()["training"]["objective"]]


def count_projections(run):
    return len({name.split(".")[0] for name in projection_layers(run)})


def count_with_fill(colour):
    """How many training images have at least four pixels of this colour."""
    return lambda run: int((((run.pixels() - colour).abs() < 0.004).all(1).sum((1, 2)) >= 4).sum())


def count_distinct_images(run):
    return len(run.images().unique(dim=0))


def weight_change(run, layer):
    return run.weights[LAYERS[layer]] - torch.load(run.files / "start.pth")[LAYERS[layer]]


def trained_layers(run):
    return [layer for layer in LAYERS if weight_change(run, layer).any()]


# Checks that compare a run with the baseline


def close(first, second, tolerance=1e-5):
    return first.shape == second.shape and torch.allclose(first, second, atol=tolerance, rtol=0)


def last_lr_is(expected):
    """The last update starts after 36 of the 45 images, so it is 0.8 of the way through the schedule."""
    return gives(column("lr"), [pytest.approx(expected, rel=1e-5)])


def cosine(progress, peak=0.05, target=0.0):
    return target + (peak - target) * (1 + math.cos(math.pi * progress)) / 2


def changes_images(*phases):
    """The images keep their shape, and differ from the baseline's in exactly these phases."""

    def check(run, baseline):
        pairs = {phase: (run.images(phase), baseline.images(phase)) for phase in ("train", "eval")}
        changed = tuple(phase for phase, pair in pairs.items() if not close(*pair))
        return changed == phases and all(ours.shape == theirs.shape for ours, theirs in pairs.values())

    return check


def maps_images(function):
    return lambda run, baseline: all(close(run.images(p), function(baseline.pixels(p))) for p in ("train", "eval"))


def flips_some_images(dimension):
    def check(run, baseline):
        pairs = list(zip(run.images(), baseline.images(), strict=True))
        same = sum(close(ours, theirs) for ours, theirs in pairs)
        flipped = sum(close(ours, theirs.flip(dimension), 0.02) for ours, theirs in pairs)
        return same > 5 and flipped > 5 and same + flipped == len(pairs)

    return check


def evaluates_like_torchvision(**settings):
    def check(run, baseline):
        expected, _ = torchvision_batch(run.files / "data/val", **settings)
        return close(run.images("eval")[: len(expected)], expected, 0.02)

    return check


def trains_on_unaugmented_images(run, baseline):
    distances = torch.cdist(run.images().flatten(1), torchvision_batch(run.files / "data/train")[0].flatten(1))
    return distances.min(1).values.max() < 0.2


def blends_pairs(run, baseline):
    """In some batch, every image is the same weighted mean of itself and a partner."""
    for ours, plain in zip(run.batches(), baseline.batches(), strict=True):
        towards_partner = plain.roll(len(plain) // 2, 0) - plain
        fraction = ((ours - plain) * towards_partner).sum() / towards_partner.square().sum()
        if 0.05 < fraction < 0.95 and close(ours, plain + fraction * towards_partner, 0.02):
            return True
    return False


def halves_pairs(run, baseline):
    """Every image is close to the plain mean of a pair, so it is close to its partner."""
    return all(close(batch, batch.roll(len(batch) // 2, 0), 0.4) for batch in run.batches())


def pastes_from_partners(run, baseline):
    partners = torch.cat([batch.roll(len(batch) // 2, 0) for batch in baseline.batches()])
    is_kept, is_pasted = ((run.images() - source).abs() < 1e-5 for source in (baseline.images(), partners))
    return (is_kept | is_pasted).all() and not is_kept.all()


def scales_updates(**factors):
    """After one update, these layers have moved by these multiples of the baseline's step."""
    return lambda run, baseline: all(
        close(weight_change(run, layer), factor * weight_change(baseline, layer), 1e-6)
        for layer, factor in factors.items()
    )


def weights_differ(least, most):
    return lambda run, baseline: least < difference(run.weights, baseline.weights) < most


def has_weights_of(file, name):
    return lambda run, baseline: close(run.weights[name], torch.load(run.files / file)[name])


def ema_equals_model(run):
    return run.column("ema_loss") == pytest.approx(run.column("val_loss"), abs=1e-6)


def resumes_second_epoch(run, baseline):
    return len(run.batches()) == 4 and difference(run.weights, baseline.weights) == 0


def adds_to_the_loss(term, weight):
    """The training loss is the baseline's plus `weight` times this term. The weights must be frozen."""
    return lambda run, baseline: (
        run.column("train_loss")[0] - baseline.column("train_loss")[0]
        == pytest.approx(weight * baseline.column(term)[0], rel=1e-4)
    )


def changes_only_the_term(term):
    """Of the distillation losses, only this one differs. The weights must be frozen."""
    terms = "label_loss", "logit_loss", "feature_loss"
    return lambda run, baseline: [name for name in terms if run.column(name) != baseline.column(name)] == [term]


# A plain PyTorch loop, as the reference for the flags of the optimizer and the loss


def load_net(file):
    model = Net(3)
    model.load_state_dict(torch.load(file))
    return model


def sgd(groups, **settings):
    return torch.optim.SGD(groups, **{"lr": 0.05, "momentum": 0.9} | settings)


def adadelta(groups, **settings):
    return torch.optim.Adadelta(groups, **{"lr": 0.05, "rho": 0.9, "eps": 1e-9} | settings)


def reference_training(files, optimizer=sgd, weight_decay=0.0, decay_all=False, clip=None, batch_norm=None):
    """The weights after the updates of FULL_BATCH."""
    model, (images, labels) = load_net(files / "start.pth"), torchvision_batch(files / "data/train")
    for layer in model.first[1], model.second[1]:
        vars(layer).update(batch_norm or {})
    groups = [{"params": [p], "weight_decay": weight_decay * (decay_all or p.ndim > 1)} for p in model.parameters()]
    optimizer = optimizer(groups)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        if clip:
            clip(model.parameters())
        optimizer.step()
    return model.state_dict()


def trains_like(**settings):
    """The run is far closer to the reference than the baseline is. The pixels differ slightly, so it is not equal."""

    def check(run, baseline):
        expected = reference_training(run.files, **settings)
        return difference(run.weights, expected) < difference(baseline.weights, expected) / 20

    return check


def first_loss_is(loss, name="train_loss"):
    """`loss` takes the initial model's logits, the labels, the images and the folder of input files."""

    def check(run, baseline):
        images, labels = torchvision_batch(run.files / "data/train")
        expected = loss(load_net(run.files / "start.pth")(images), labels, images, run.files)
        return name in rows_of(run.folder / "log.csv")[0] and abs(run.column(name)[0] - expected.item()) < 2e-4

    return check


def smoothed(labels, eps):
    return torch.where(F.one_hot(labels).bool(), 1 - eps, eps / 2)


def cross_entropy(eps):
    return first_loss_is(lambda logits, labels, *_: F.cross_entropy(logits, smoothed(labels, eps)))


def binary_cross_entropy(eps):
    return first_loss_is(lambda logits, labels, *_: F.binary_cross_entropy_with_logits(logits, smoothed(labels, eps)))


def distils(file="teacher.pth", temperature=1, size=16):
    def loss(logits, labels, images, files):
        teacher = load_net(files / file).eval()
        images = F.interpolate(images, size, mode="bilinear", antialias=True)
        return F.cross_entropy(logits / temperature, (teacher(images) / temperature).softmax(1)) * temperature**2

    return first_loss_is(loss, "logit_loss")


def distils_the_hub_model(run, baseline):
    """That model's head ignores the image, and is certain of the first class."""
    check = first_loss_is(lambda logits, labels, *_: F.cross_entropy(logits, torch.zeros_like(labels)), "logit_loss")
    return check(run, baseline)


def weighs_classes_equally(run, baseline):
    """The first 31 images are 15 blue, 15 green and 1 red."""
    images, labels = (tensor[:31] for tensor in torchvision_batch(run.files / "data/train"))
    expected = F.cross_entropy(load_net(run.files / "start.pth")(images), labels, 1 / labels.bincount())
    return abs(run.column("train_loss")[0] - expected.item()) < 2e-3


def oversamples_the_red_image(run, baseline):
    """It is 1 of the 31 images, but its class should get about a third of the samples."""
    red = torchvision_batch(run.files / "data/train")[0][30]
    return sum(close(image, red, 0.02) for image in run.images()) >= 5


TRIALS = [
    # The run
    Trial("--epochs 2", gives(column("epoch"), [0, 1])),
    Trial("--start_epoch 1", gives(column("epoch"), [1]), "--epochs 2"),
    Trial("--val_freq 2", gives(lambda run: len(run.column("val_loss")), 1), "--epochs 2"),
    Trial("--early_stop 1", gives(column("epoch"), [0, 1]), f"--epochs 3 {FROZEN}"),
    Trial("--evaluate_only", gives(files_like("[lr]*[hn]"), ["result.json"]), FROM_FILE),
    Trial("--evaluate_train", gives(result("count"), 45), EVALUATE),
    Trial("--dataloader_testing", gives(files_like("*.p[nt][gh]"), ["batch.png"])),
    Trial("--resume {halfway}", resumes_second_epoch, "--epochs 2"),
    Trial("--save_freq 1", gives(files_like("checkpoint*"), ["checkpoint_0001.pth"])),
    Trial("--checkpoint_format {{epoch}}.pt", gives(files_like("*.pt"), ["1.pt"]), "--save_freq 1"),
    Trial(
        "--keep_checkpoints 1", gives(files_like("checkpoint*"), ["checkpoint_0002.pth"]), "--epochs 2 --save_freq 1"
    ),
    # Each save waits for the one before, so the first is on disk before the last batch.
    Trial("--save_minutes 1e-9", gives(state("has_checkpoint"), True), "--batch_size 9"),
    Trial("--print_freq 2", gives(logged_updates, [2, 4])),
    Trial("--config {files}/linear.yaml", last_lr_is(0.01)),
    Trial("--seed 1", changes_images("train")),
    Trial("--deterministic", gives(state("deterministic"), True)),
    # Distribution
    Trial("--dist_mode cpu", gives(state("device"), "cpu"), TWO_GPUS),
    Trial("--gpu 1", gives(state("device"), "cuda:1"), TWO_GPUS),
    Trial("--fp16_allreduce", weights_differ(0, 1e-3), TWO_RANKS),
    Trial("--batches_per_allreduce 2", gives(stored("training", "progress", "updates"), 2)),
    Trial("--independent_training", gives(files_like("rank*"), ["rank0", "rank1"]), TWO_RANKS),
    Trial("--num_cv_folds 2", gives(files_like("fold?"), ["fold0", "fold1"])),
    Trial("--cv_id 1", lambda run, baseline: run.result == baseline.result["folds"][1], "--num_cv_folds 2"),
    Trial("--num_job_splits 2 --job_id 0", gives(files_like("fold?"), ["fold0"]), "--num_cv_folds 2"),
    Trial("--job_id 1", gives(files_like("fold?"), ["fold1"]), TWO_JOBS),
    # Precision and speed
    Trial("--precision bf16", gives(state("dtype"), "torch.bfloat16")),
    Trial("--fp16", gives(state("dtype"), "torch.float16")),
    Trial("--apex", gives(state("dtype"), "torch.float16")),
    Trial("--apex_opt_level O2", gives(lambda run: run.weights["head.weight"].dtype, torch.float16), "--apex"),
    # At this scale, every fp16 gradient underflows to zero.
    Trial("--apex_loss_scale 1e-9", gives(trained_layers, []), f"{ONE_UPDATE} --apex --apex_loss_scale 128"),
    Trial("--cache on", gives(state("has_cache"), True)),
    Trial("--cache off", gives(state("has_cache"), False), "--epochs 2"),
    # The learning rate
    Trial("--lr 0.1", last_lr_is(cosine(0.8, peak=0.1))),
    Trial("--lr_per_256 1", last_lr_is(cosine(0.8, peak=12 / 256))),
    Trial("--target_lr 0.01", last_lr_is(cosine(0.8, target=0.01))),
    Trial("--target_lr_per_256 0.1", last_lr_is(cosine(0.8, target=0.1 * 12 / 256))),
    Trial("--warmup 0.9", last_lr_is(0.05 * 0.8 / 0.9)),
    Trial("--warmup_from one_worker", last_lr_is(0.025 + 0.025 * 0.8 / 0.9), f"{TWO_RANKS} --warmup 0.9"),
    Trial("--epoch_offset 1", last_lr_is(cosine(1.8 / 2))),
    Trial("--lr_mode linear", last_lr_is(0.05 * 0.2)),
    Trial("--lr_power 2", last_lr_is(0.05 * 0.2**2), "--lr_mode poly"),
    Trial("--lr_cycles 0.1", last_lr_is(0.05 * math.cos(math.pi * 0.1 * 0.8)), "--lr_mode partial_cosine"),
    Trial("--lr_stage_list 5", last_lr_is(0.05), "--lr_mode step --lr_stage_list 0"),
    Trial("--lr_stage_decay 0.5", last_lr_is(0.025), "--lr_mode step --lr_stage_list 0"),
    # The optimizer
    Trial("--optimizer adadelta", trains_like(optimizer=adadelta), UPDATES),
    Trial(
        "--adadelta_rho 0.1",
        trains_like(optimizer=partial(adadelta, rho=0.1, eps=1e-4)),
        f"{UPDATES} --optimizer adadelta --adadelta_eps 1e-4",
    ),
    Trial("--adadelta_eps 1e-4", trains_like(optimizer=partial(adadelta, eps=1e-4)), f"{UPDATES} --optimizer adadelta"),
    Trial("--momentum 0.5", trains_like(optimizer=partial(sgd, momentum=0.5)), UPDATES),
    Trial("--nesterov", trains_like(optimizer=partial(sgd, nesterov=True)), UPDATES),
    Trial("--opt_kwargs maximize=True", trains_like(optimizer=partial(sgd, maximize=True)), UPDATES),
    Trial("--weight_decay 0.5", trains_like(weight_decay=0.5), UPDATES),
    Trial("--no_bn_wd_skip", trains_like(weight_decay=0.5, decay_all=True), f"{UPDATES} --weight_decay 0.5"),
    Trial("--grad_clip 0.01", trains_like(clip=partial(nn.utils.clip_grad_norm_, max_norm=0.01)), UPDATES),
    Trial(
        "--grad_clip_mode value",
        trains_like(clip=partial(nn.utils.clip_grad_value_, clip_value=0.01)),
        f"{UPDATES} --grad_clip 0.01",
    ),
    # The model
    Trial("--arch cifar_resnet20", gives(shape_of("fc.weight"), (3, 64))),
    Trial("--num_classes 4", gives(shape_of("head.weight"), (4, 16))),
    Trial("--model_kwargs width=4", gives(shape_of("head.weight"), (3, 8))),
    Trial("--pretrained", has_weights_of("hub.pth", "conv1.0.weight"), f"--arch {HUB_MODEL} --recipe scratch {FROZEN}"),
    Trial("--load_parameters_from {files}/start.pth", has_weights_of("start.pth", "first.0.weight"), FROZEN),
    Trial("--weight_init custom", gives(lambda run: run.weights["head.weight"].unique().tolist(), [0.25]), FROZEN),
    Trial("--bn_momentum 0.5", trains_like(batch_norm={"momentum": 0.5}), UPDATES),
    Trial("--bn_eps 0.1", trains_like(batch_norm={"eps": 0.1}), UPDATES),
    Trial("--ema", gives(lambda run: "ema_loss" in rows_of(run.folder / "log.csv")[0], True)),
    Trial("--ema_decay 1e-9", gives(ema_equals_model, True), "--ema"),
    # Fine-tuning
    Trial("--recipe finetune", gives(lambda run: run.weights["head.weight"].any().item(), False), FROZEN),
    Trial("--zero_head", gives(lambda run: run.weights["head.weight"].any().item(), False), FROZEN),
    Trial("--freeze backbone", gives(trained_layers, ["head"]), ONE_UPDATE),
    Trial("--layer_decay 0.5", scales_updates(head=1, second=0.5, first=0.25), ONE_UPDATE),
    Trial("--head_lr_scale 2", scales_updates(head=2, second=1, first=1), ONE_UPDATE),
    Trial("--grad_checkpointing", gives(state("grad_checkpointing"), True)),
    # The data
    Trial("--data_dir {data}/train", gives(lambda run: count_in("train")(run) + count_in("val")(run), 45)),
    Trial("--dataset imagenet", gives(shape_of("head.weight"), (1000, 16)), "--data_dir {files}/wordnet"),
    Trial("--train_dir {files}/small/train", gives(count_in("train"), 12)),
    Trial("--val_dir {files}/small/val", gives(result("count"), 6)),
    Trial("--test_dir {files}/small/val", gives(result("test_count"), 6)),
    Trial("--train_list {files}/train.csv", gives(count_in("train"), 27)),
    Trial("--val_list {files}/val.csv", gives(result("count"), 18)),
    Trial("--test_list {files}/test.csv", gives(result("test_count"), 3), "--val_list {files}/val.csv"),
    Trial(
        "--image_column other",
        gives(lambda run: min(paths_in("train")(run)), "train/blue/2.jpg"),
        "--train_list {files}/columns.csv",
    ),
    Trial(
        "--label_column odd",
        gives(stored("classes"), ["0", "1"]),
        "--train_list {files}/columns.csv --val_list {files}/val_columns.csv",
    ),
    Trial("--split_column odd", gives(count_in("train"), 6), "--train_list {files}/columns.csv"),
    Trial(
        "--group_column 3", gives(splits_a_group, False), "--train_list {files}/train.csv --num_cv_folds 2 --cv_id 0"
    ),
    Trial("--exclude 0.jpg", gives(result("count"), 18)),
    Trial("--classes {files}/classes.txt", gives(stored("classes"), ["red", "green", "blue"])),
    Trial("--multi_label", gives(lambda run: "map" in run.result, True)),
    Trial("--val_fraction 0.4", gives(result("count"), 18), "--data_dir {data}/train"),
    Trial("--batch_size 9", gives(batch_sizes, [9] * 5)),
    Trial("--batch_size_per_gpu 12", gives(batch_sizes, [12] * 2), TWO_RANKS),
    Trial(
        "--auto_batch_size",
        gives(lambda run: batch_sizes(run)[-1] < 22, True),
        f"--arch {MODELS}:Hungry --batch_size 22",
    ),
    Trial("--workers_per_gpu 0", gives(state("workers"), 0)),
    # Preprocessing
    Trial("--input_image_size 12", gives(image_sizes("train"), [12])),
    Trial("--val_image_size 12", gives(lambda run: image_sizes("train")(run) + image_sizes("eval")(run), [16, 12])),
    Trial("--progressive_resize 8", gives(image_sizes("train"), [8, 16]), "--epochs 2"),
    Trial("--input_image_crop 0.5", evaluates_like_torchvision(resized=32)),
    Trial("--crop pad", evaluates_like_torchvision(resized=(16, 16))),
    Trial("--crop_mode squash", evaluates_like_torchvision(resized=(18, 18))),
    Trial("--interpolation bicubic", evaluates_like_torchvision(interpolation=3)),
    Trial("--mean 0.1", maps_images(lambda pixels: (pixels - 0.1) / STD)),
    Trial("--std 0.5", maps_images(lambda pixels: (pixels - MEAN) / 0.5)),
    Trial(
        "--pixel_range 0 8160",
        lambda run, baseline: close(run.pixels("eval"), baseline.pixels("eval") / 2, 0.01),
        "--data_dir {files}/deep --pixel_range 0 4080",
    ),
    # Augmentation
    Trial("--no_data_augment", trains_on_unaugmented_images),
    Trial("--no_hflip", flips_some_images(-1)),
    Trial("--vflip", flips_some_images(-2)),
    Trial("--crop_scale 0.5 1", changes_images("train")),
    Trial("--crop_ratio 1 2", changes_images("train")),
    Trial("--rotate 45", gives(lambda run: count_with_fill(MEAN)(run) > 12, True)),
    Trial("--augment_fill black", gives(lambda run: count_with_fill(0)(run) > 12, True), "--rotate 45"),
    Trial("--auto_augment", changes_images("train")),
    Trial("--rand_augment 9", changes_images("train")),
    Trial("--trivial_augment", changes_images("train")),
    Trial("--color_jitter 0.4", changes_images("train")),
    Trial("--random_erase", gives(lambda run: 12 < count_with_fill(MEAN)(run) < 36, True)),
    Trial("--random_erase_prob 1", gives(lambda run: count_with_fill(MEAN)(run) > 42, True), "--random_erase"),
    Trial("--repeated_augment 3", gives(count_distinct_images, 15), "--no_data_augment"),
    Trial("--mixup", blends_pairs),
    Trial("--mixup_alpha 1000", halves_pairs, "--mixup"),
    Trial("--cutmix", pastes_from_partners),
    Trial("--cutmix_alpha 5", changes_images("train"), "--cutmix"),
    Trial("--class_balanced", oversamples_the_red_image, IMBALANCED),
    # The loss
    Trial("--label_smoothing", cross_entropy(eps=0.1), ONE_UPDATE),
    Trial("--label_smoothing_eps 0.3", cross_entropy(eps=0.3), f"{ONE_UPDATE} --label_smoothing"),
    Trial("--bce_loss", binary_cross_entropy(eps=0.0), ONE_UPDATE),
    Trial("--bce_target_thresh 0.2", binary_cross_entropy(eps=0.0), f"{ONE_UPDATE} --bce_loss --label_smoothing"),
    Trial("--class_weights", weighs_classes_equally, IMBALANCED),
    # Distillation
    Trial(TEACHER, distils(), ONE_UPDATE),
    Trial("--teacher_load_parameters_from {files}/start.pth", distils("start.pth"), f"{ONE_UPDATE} {TEACHER}"),
    Trial(f"--teacher_pretrained --teacher_arch {HUB_MODEL}", distils_the_hub_model, ONE_UPDATE),
    Trial("--teacher_input_image_size 8", distils(size=8), f"{ONE_UPDATE} {TEACHER}"),
    Trial("--teacher_temperature 2", distils(temperature=2), f"{ONE_UPDATE} {TEACHER}"),
    Trial("--teacher_logit_weight 3", adds_to_the_loss("logit_loss", 2), f"{FEATURES} {FROZEN}"),
    Trial("--teacher_feature_weight 3", adds_to_the_loss("feature_loss", 2), f"{FEATURES} {FROZEN}"),
    Trial("--target_downsample_ratio 4", gives(count_projections, 1), f"{FEATURES} {FROZEN}"),
    Trial(
        "--ts_proj_no_bn",
        gives(lambda run: "0.1.running_mean" in projection_layers(run), False),
        f"{FEATURES} {FROZEN}",
    ),
    Trial("--ts_proj_no_relu", changes_only_the_term("feature_loss"), f"{FEATURES} {FROZEN}"),
    Trial("--ts_clip 0.1", changes_only_the_term("feature_loss"), f"{FEATURES} {FROZEN}"),
]


def write_tables(files, data):
    def rows(split, pattern):
        return [f"{f.relative_to(data)},{f.parent.name},{f.stem}" for f in sorted((data / split).glob(pattern))]

    tables = {
        "train": rows("train", "*/[1-9].jpg"),
        "val": rows("val", "*/[1-9].jpg"),
        "test": rows("val", "*/0.jpg"),
        "imbalanced": rows("train", "*/*.jpg")[:31],
    }
    for name, lines in tables.items():
        put_text(files / f"{name}.csv", "image,label,number", *lines)
    for split, name in ("train", "columns.csv"), ("val", "val_columns.csv"):
        lines = [f"{split}/{c}/{n}.jpg,{split}/{c}/{n + 1}.jpg,{c},{n % 2}" for c in COLOURS for n in range(1, 5)]
        put_text(files / name, "image,other,label,odd", *lines)


def write_hub_model(files):
    """A folder from which timm loads pretrained weights without a download."""
    model = timm.create_model("test_resnet", num_classes=3)
    model.fc.weight.data.zero_()
    model.fc.bias.data = torch.tensor([50.0, 0, 0])
    config = model.pretrained_cfg | {"num_classes": 3, "input_size": [3, 16, 16]}
    config = {"architecture": "test_resnet", "num_classes": 3, "pretrained_cfg": config}
    put_text(files / "hub/config.json", json.dumps(config))
    save_file(model.state_dict(), files / "hub/model.safetensors")
    torch.save(model.state_dict(), files / "hub.pth")


@pytest.fixture(scope="module")
def files(data, trained, tmp_path_factory):
    """The input files that the trials name."""
    files = tmp_path_factory.mktemp("files")
    (files / "data").symlink_to(data)
    put_text(files / "linear.yaml", "lr_mode: linear")
    put_text(files / "classes.txt", "red", "green", "blue")
    for seed, (split, count) in enumerate({"train": 4, "val": 2}.items(), 2):
        make_images(files / "small" / split, count, seed)
        make_images(files / "wordnet" / split, count, seed, {"n01443537": (0, 0, 0), "n01494475": (255, 0, 0)})
    saved_as(data, files / "deep", lambda grey: grey.astype("uint16") * 16, ".png")
    torch.manual_seed(1)
    torch.save(Net(3).state_dict(), files / "start.pth")
    torch.save(trained.weights, files / "teacher.pth")
    write_tables(files, data)
    write_hub_model(files)
    return files


@pytest.fixture(scope="module")
def run_with(base, data, trained, files, tmp_path_factory):
    """Train with more flags. Runs are cached, so trials share their baselines."""

    @functools.cache
    def run(flags):
        places = {"data": data, "trained": trained.folder, "files": files}
        if "{halfway}" in flags:
            places["halfway"] = run("--epochs 2 --save_freq 1").folder / "checkpoint_0001.pth"
        words = [word.format(**places) for word in flags.split() if word not in (TWO_RANKS, TWO_GPUS)]
        spy = tmp_path_factory.mktemp("trial")
        args = [spy / "run", *base, "--arch", f"{MODELS}:Watcher", *words]
        settings = {"env": {"TEST_SPY": str(spy)}, "prepare": partial(simulate, 2) if TWO_GPUS in flags else None}
        if TWO_RANKS not in flags:
            return Run(train(*args, **settings), spy, files)
        with forked_ranks("hand", 2, *args, **settings) as ranks:
            first, _ = (rank.finish() for rank in ranks)
        return Run(first, spy, files)

    return lambda *flags: run(" ".join(filter(None, flags)))


def test_every_flag_has_a_trial():
    flags = {action.option_strings[0] for action in build_parser()._actions if action.help != "==SUPPRESS=="}
    assert {trial.flag.split()[0] for trial in TRIALS} | TESTED_SEPARATELY == flags - {"-h"}


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.flag.split()[0])
def test_the_flag_has_its_effect(run_with, trial):
    baseline = run_with(trial.shared)
    assert trial.check(run_with(trial.shared, trial.flag), baseline)
    assert not trial.check(baseline, baseline), "the check passes without the flag"


def test_auto_resume_continues_the_run_in_save_dir(base, trained, out):
    shutil.copytree(trained.folder, out)
    assert "--auto_resume" in refusal(out, *base, "--epochs", 5, "--ema")
    assert Finished(out, 0, "").column("epoch") == [0, 1, 2, 3]
    assert train(out, *base, "--epochs", 5, "--ema", "--auto_resume").column("epoch") == [0, 1, 2, 3, 4]


def test_strict_load_rejects_only_a_head_of_another_size(base, start, tmp_path):
    model, load = start
    flags = [*base, *load, "--lr", 0]
    assert close(train(tmp_path / "same", *flags, "--strict_load").weights["head.weight"], model.head.weight)
    assert len(train(tmp_path / "reset", *flags, "--num_classes", 4).weights["head.weight"]) == 4
    assert "head.weight" in refusal(tmp_path / "strict", *flags, "--num_classes", 4, "--strict_load")


def test_sync_bn_makes_two_ranks_equal_one_process(run_with):
    assert difference(run_with(TWO_RANKS, "--sync_bn").weights, run_with().weights) < 1e-4
    assert difference(run_with(TWO_RANKS).weights, run_with().weights) > 1e-3


@pytest.mark.parametrize("world_size", [2, 3])
def test_world_size_splits_each_batch_and_rank_0_writes_the_results(base, run_with, tmp_path, world_size):
    folders = [tmp_path / str(rank) for rank in range(world_size)]
    for rank in start_by_hand(folders, *base, env={"TEST_SPY": str(tmp_path)}):
        rank.finish()
    parts = [torch.load(tmp_path / f"train-{rank}-001.pt") for rank in range(world_size)]
    assert [len(part) for part in parts] == [12 // world_size] * world_size
    assert torch.equal(torch.cat(parts).unique(dim=0), run_with().batches()[0].unique(dim=0))
    assert [folder for folder in folders if (folder / "latest.pth").exists()] == folders[:1]
