"""What a run is told: options, schedules and small helpers. Nothing here imports torch, so `--help` is quick."""

import ast
import logging
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from imtrain.config.options import COLUMN_FLAGS, PATH_FLAGS, Options
from imtrain.config.parser import (
    Group,
    Parser,
    add_source_flags,
    add_switch,
    amount,
    architecture,
    count,
    epoch_list,
    finite,
    index,
    key_value,
    loss_scale,
    number,
    path,
    positive,
    positive_share,
    share,
    size,
    stages,
)
from imtrain.config.rules import Clash, Need, apply_rules, needs_flag, needs_no_flag
from imtrain.models.user_file import load_py_module_from_path as load_py_module_from_path
from imtrain.models.user_file import names_python_file
from imtrain.system.errors import BAD_FLAGS, FlagError, UserError
from imtrain.system.files import write_text
from imtrain.system.log_handlers import ConsoleHandler, LogFileHandler
from imtrain.system.sizes import RESIZE_STAGES, Size

FALLING_MODES, STEP_MODES = ("cosine", "linear", "poly"), ("step", "stagedecay")
LR_MODES = (*FALLING_MODES, "partial_cosine", *STEP_MODES)
BEST_METRICS = ("top1", "balanced_top1", "macro_f1", "auc", "loss", "map", "micro_f1")


# The flags read best as a table, one to a line.
# fmt: off
def _run_flags(group: Group) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--save_dir", type=path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add("--epochs", type=count, default=90, help="how many epochs to train, counting those before --start_epoch")
    add("--start_epoch", type=index, default=0, help="the first epoch of a fresh run")
    switch("--evaluate_only", "score given weights on the validation split")
    switch("--evaluate_train", "with --evaluate_only, score the training images, which the weights have seen")
    switch("--dataloader_testing", "run only the training loader, print its rate and save batch.png")
    add("--resume", type=path, metavar="FILE", help="continue from this checkpoint")
    switch("--auto_resume", "continue from latest.pth in --save_dir, if there is one")
    add("--save_freq", type=count, default=10, help="epochs between numbered checkpoints")
    add("--print_freq", type=count, default=100, help="updates between log lines")
    add("--checkpoint_format", default="checkpoint_{epoch:04d}.pth", help="name of the numbered checkpoints")
    add("--keep_checkpoints", type=index, metavar="N", help="keep the last N numbered checkpoints (default: all)")
    add("--save_minutes", type=positive, default=15, help="minutes between saves of latest.pth inside an epoch")
    add("--config", type=path, metavar="FILE", help="YAML of defaults, which the command line overrides")
    add("--seed", type=number(int, 0, 2**32 - 1), default=0, help="decides initial weights, order and augmentation")
    add("--val_freq", type=count, default=1, metavar="N", help="validate after every Nth epoch, counted from the last")
    add("--best_metric", choices=BEST_METRICS, default="top1",
        help="what chooses best.pth and stops early; with --multi_label, map unless given")
    add("--wandb", metavar="PROJECT", help="log to this Weights & Biases project too (pip install wandb)")
    add("--early_stop", type=count, metavar="N", help="stop after N epochs without a better score")
    switch("--deterministic", "deterministic GPU kernels, for bit-exact repeats there too")


def _distribution_flags(group: Group) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--dist_mode", choices=("auto", "cpu", "single", "ddp", "mpi", "horovod"), default="auto",
        help="auto follows the launcher; cpu and single are one process; ddp and mpi are torch.distributed")
    add("--world-size", "--world_size", type=count, default=1, help="processes, for ddp started by hand")
    add("--rank", type=number(int, -1), default=-1, help="this process's number, for ddp started by hand")
    add("--gpu", type=index, help="the GPU of a single process (default: the one with most free memory)")
    switch("--sync_bn", "batch statistics over all ranks")
    switch("--fp16_allreduce", "gradients travel between ranks as fp16")
    add("--batches_per_allreduce", type=count, default=1, help="batches averaged into one update, with one reduction")
    switch("--independent_training", "each rank trains its own model, with seed + rank, in rank<N>/")
    add("--num_cv_folds", type=number(int, 2), help="cross-validate on stratified folds of the training split")
    add("--cv_id", type=index, help="the one fold to run (default: all, in fold<N>/)")
    add("--num_job_splits", type=count, help="share the folds out between this many jobs")
    add("--job_id", type=index, help="this job takes the folds whose number, modulo the splits, is its id")
    add("--dist_timeout", type=positive, default=1800, help="seconds to wait for a silent rank")


def _precision_flags(group: Group) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto",
        help="autocast type; auto is bf16 where the hardware has it natively, else fp32")
    switch("--fp16", "the same as --precision fp16")
    switch("--apex", "train at --apex_opt_level; this runs on torch.amp and needs no apex")
    add("--apex_opt_level", choices=("O0", "O1", "O2", "O3"), default="O1",
        help="O0: fp32. O1: fp16 autocast. O2: fp16 model, fp32 norm layers and master weights. O3: pure fp16")
    add("--apex_loss_scale", type=loss_scale, default="dynamic", help="dynamic, or a fixed number")
    add("--compile", choices=("auto", "on", "off"), default="auto", help="torch.compile; auto: long runs on one GPU")
    add("--cache", choices=("auto", "on", "off"), default="auto",
        help="keep decoded images in memory; auto: as many as fit in half of it; on: refuse unless all fit")


def _rate_flags(group: Group) -> None:
    add = group.add_argument
    add("--lr_per_256", type=amount, default=0.1,
        help="peak rate for each 256 of effective batch; unless a rate is given, adaptive optimizers use their own")
    add("--target_lr_per_256", type=amount, default=0.0, help="final rate for each 256 of effective batch")
    add("--lr", type=amount, help="the peak rate itself; of this and --lr_per_256, the later one wins")
    add("--target_lr", type=amount, help="the final rate itself; of this and --target_lr_per_256, the later one wins")
    add("--warmup", type=amount, default=0.0, help="epochs of linear warm-up")
    add("--warmup_from", choices=("zero", "one_worker"), default="zero", help="one_worker starts at peak / ranks")
    add("--lr_mode", choices=LR_MODES, default="cosine", help="the curve after the warm-up")
    add("--lr_stage_list", type=epoch_list, metavar="30,60,80",
        help="step decays when a listed epoch begins, stagedecay when it has ended")
    add("--lr_stage_decay", type=positive_share, default=0.1, help="the factor at each listed epoch")
    add("--epoch_offset", type=index, default=0, help="use the curve of epochs + offset epochs, starting at offset")
    add("--lr_power", type=positive, default=1.0, help="exponent of poly")
    add("--lr_cycles", type=positive, default=7 / 16, help="partial_cosine ends at peak * cos(pi * cycles)")


def _model_flags(group: Group) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--optimizer", type=str.lower, default="sgd", help="sgd, adam, adamw, adadelta, rmsprop, or a name of timm's")
    add("--momentum", type=share, default=0.9, help="of sgd, rmsprop and timm's optimizers that have one")
    switch("--nesterov", "Nesterov momentum for sgd")
    add("--adadelta_rho", type=share, default=0.9, help="adadelta's averaging factor")
    add("--adadelta_eps", type=positive, default=1e-9, help="adadelta's epsilon")
    add("--opt_kwargs", type=key_value, nargs="*", action="extend", metavar="K=V",
        help="for the optimizer, such as betas=0.9,0.95 eps=1e-6")
    add("--weight_decay", "--wd", type=amount, default=4e-5,
        help="weight decay, less biases, norm layers and what the model exempts")
    switch("--no_bn_wd_skip", "decay those too")
    add("--grad_clip", type=positive, help="clip the gradients once per update, after reduction and unscaling")
    add("--grad_clip_mode", choices=("norm", "value"), default="norm", help="clip the total norm, or each value")
    add("--arch", type=architecture,
        help="a torchvision name, timm:NAME, cifar_resnet20, cifar_resnet56 or file.py:Name "
             "(default: the checkpoint's, else resnet18)")
    add("--num_classes", type=number(int, 2), help="outputs of the model (default: the data's classes)")
    switch("--pretrained", "start from the published weights, with their preprocessing")
    add("--model_kwargs", type=key_value, nargs="*", action="extend", metavar="K=V", help="for the constructor")
    add("--load_parameters_from", type=path, metavar="FILE", help="weights only: a torch or safetensors file")
    switch("--strict_load", "refuse a head of another size, in place of resetting it")
    add("--weight_init", choices=("None", "xavier", "MSRAPrelu", "custom"), default="None",
        help="None: the model's own. custom: its init_parameters(). Loaded weights stay")
    add("--bn_momentum", type=share, help="for every batch-norm layer (default: the model's own)")
    add("--bn_eps", type=positive, help="for every batch-norm layer (default: the model's own)")
    switch("--ema", "keep and score averaged weights too")
    add("--ema_decay", type=share, default=0.9999, help="decay per update, reached after a warm-up")


def _fine_tuning_flags(group: Group) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--recipe", choices=("auto", "finetune", "scratch"), default="auto",
        help="the defaults for the options left open; auto: finetune where the run starts from weights")
    add("--freeze", type=stages, default="0", metavar="N",
        help="freeze the stem and the first N stages, or with backbone, all but the head")
    add("--layer_decay", type=positive_share, metavar="D", help="each layer's rate is this share of the next one's")
    add("--head_lr_scale", type=positive, default=1.0, metavar="N", help="the head learns at N times the rate")
    switch("--zero_head", "start the head at zero, so that its noise does not spoil the other weights")
    switch("--class_weights", "weigh the loss so that classes count equally")
    switch("--grad_checkpointing", "recompute activations to save memory, for models that offer it")


def _data_flags(group: Group) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--data_dir", type=path, metavar="DIR",
        help="class folders, alone or in train/ and val/; a zip or tar of those; shards; or a pack")
    add("--dataset", choices=("folder", "imagenet", "cifar10", "cifar100", "fashion_mnist", "demo"), default="folder",
        help="imagenet maps WordNet folder names to the standard 1,000 indices; demo is generated")
    add_source_flags(group)
    add("--val_fraction", type=positive_share, default=0.1, help="share held out where there is no validation split")
    add("--batch_size", type=count, default=256, help="over all ranks")
    add("--batch_size_per_gpu", type=count, help="for each rank; of the two batch flags, the later one wins")
    switch("--auto_batch_size", "split a given batch into parts that fit in memory, or choose the largest that fits")
    add("--workers_per_gpu", type=index,
        help="loader processes, at most one for each of a rank's cores (default: that many, up to 64)")
    add("--input_image_size", type=size, default=224, metavar="SIZE",
        help="a side, or HEIGHTxWIDTH; built-in sets and given weights bring their own")
    add("--input_image_crop", type=number(float, 0, 2, strict=True), default=0.875,
        help="evaluation resizes to size / crop, and takes the centre")
    add("--crop", choices=("auto", "resized", "pad", "fit"), default="auto",
        help="resized: random resized crop. pad: pad by 4 and crop, and evaluate the whole image. "
             "fit: the whole image with its shape kept. auto: pad up to 64 px, fit for long images, else resized")
    add("--crop_mode", choices=("center", "squash", "border"), default="center",
        help="with the resized crop, evaluation's resize covers the size, is squashed to it, or fits into it")
    add("--val_image_size", type=size, metavar="SIZE", help="size for evaluation (default: --input_image_size)")
    add("--interpolation", choices=("bilinear", "bicubic", "lanczos", "nearest"), default="bilinear",
        help="the filter for resizing, and for rotations and shears")
    add("--mean", type=amount, nargs="+", default=[0.485, 0.456, 0.406], help="one value or three, from 0 to 1")
    add("--std", type=positive, nargs="+", default=[0.229, 0.224, 0.225], help="one value or three")
    add("--pixel_range", type=finite, nargs=2, metavar=("LOW", "HIGH"),
        help="black and white in images deeper than 8 bits (default: found once for the data set)")
    add("--crop_scale", type=positive_share, nargs=2, default=[0.08, 1.0], metavar=("MIN", "MAX"),
        help="the random crop's share of the area")
    add("--crop_ratio", type=positive, nargs=2, default=[3 / 4, 4 / 3], metavar=("MIN", "MAX"),
        help="the random crop's aspect, as a multiple of the input's")
    switch("--no_hflip", "no random mirroring")
    switch("--vflip", "random upside-down flips")
    add("--rotate", type=number(float, 0, 180), metavar="DEGREES", help="random rotation by up to so many degrees")
    add("--progressive_resize", type=size, metavar="SIZE",
        help="start at this size or short side, and grow to the full size in four stages")
    switch("--no_data_augment", "train on the evaluation transform")
    switch("--auto_augment", "AutoAugment's ImageNet policy, or its CIFAR policy up to 64 px")
    add("--rand_augment", metavar="M", help="RandAugment at magnitude M (0 to 10), or timm's policy string")
    switch("--trivial_augment", "TrivialAugment (wide)")
    add("--augment_fill", choices=("mean", "black"), default="mean", help="for what a rotation or a shift leaves free")
    add("--color_jitter", type=amount, metavar="S", help="strength for brightness, contrast and saturation")
    switch("--random_erase", "fill a random box with the mean colour")
    add("--random_erase_prob", type=share, default=0.5, help="share of the images to erase in")
    add("--repeated_augment", type=count, default=1, metavar="N", help="draw 1/N of the images, N times each")
    switch("--mixup", "blend pairs of images and their labels")
    add("--mixup_alpha", type=positive, default=0.2, help="of mixup's beta distribution")
    switch("--cutmix", "paste a box from another image; with --mixup, each batch gets one of the two")
    add("--cutmix_alpha", type=positive, default=1.0, help="of CutMix's beta distribution")
    switch("--label_smoothing", "the true class keeps 1 - eps and the others share eps")
    add("--label_smoothing_eps", type=share, default=0.1, help="that eps")
    switch("--bce_loss", "binary cross entropy on the same targets")
    add("--bce_target_thresh", type=share, help="targets above this become 1, and the rest 0")
    switch("--class_balanced", "draw all classes equally often")


def _distillation_flags(group: Group) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--teacher_arch", type=architecture, help="as --arch (default: that of the teacher's checkpoint)")
    switch("--teacher_pretrained", "the teacher has its published weights")
    add("--teacher_load_parameters_from", type=path, metavar="FILE", help="the teacher's weights")
    add("--teacher_input_image_size", type=size, metavar="SIZE",
        help="images load at the larger size (default: the one that its weights record, else the student's)")
    add("--teacher_logit_weight", type=amount, default=1.0, help="of cross entropy against the teacher's softmax")
    add("--teacher_temperature", type=positive, default=1.0, help="softens both sides; the loss grows by its square")
    add("--teacher_feature_weight", type=amount, default=0.0, help="of smooth-L1 on features, summed over stages")
    add("--target_downsample_ratio", type=count, default=16, help="match a map at this stride and at each doubling")
    switch("--ts_proj_no_bn", "no batch norm in the projection of student features")
    switch("--ts_proj_no_relu", "no ReLU in that projection")
    add("--ts_clip", type=positive, help="clamp teacher features to plus or minus this")
# fmt: on


def build_parser() -> Parser:
    parser = Parser(
        prog="train.py",
        description="Train or evaluate an image classifier, alone or under torchrun, horovodrun, mpirun or srun.",
        epilog="Each switch has an opposite that undoes a config file's or a script's setting: --no_mixup, --hflip.",
    )
    _run_flags(parser.add_argument_group("Run"))
    _distribution_flags(parser.add_argument_group("Distribution"))
    _precision_flags(parser.add_argument_group("Precision and speed"))
    _rate_flags(parser.add_argument_group("Learning rate"))
    _model_flags(parser.add_argument_group("Optimizer and model"))
    _fine_tuning_flags(parser.add_argument_group("Fine-tuning"))
    _data_flags(parser.add_argument_group("Data"))
    _distillation_flags(parser.add_argument_group("Distillation"))
    return parser


def has_teacher(opt: Any) -> bool:
    return bool(opt.teacher_pretrained or opt.teacher_load_parameters_from)


# Of two flags that clash, the later one wins.
CLASHES = [
    Clash("batch_size", "batch_size_per_gpu"),
    Clash("lr", "lr_per_256"),
    Clash("target_lr", "target_lr_per_256"),
    Clash("class_weights", "class_balanced", lambda opt: opt.class_weights and opt.class_balanced),
    Clash("precision", "apex", lambda opt: opt.apex),
    Clash("precision", "fp16", lambda opt: opt.fp16 and opt.precision != "fp16"),
    Clash("fp16", "apex", lambda opt: opt.fp16 and opt.apex and opt.apex_opt_level == "O0"),
    Clash("auto_augment", "rand_augment", lambda opt: opt.auto_augment),
    Clash("trivial_augment", "rand_augment", lambda opt: opt.trivial_augment),
    Clash("auto_augment", "trivial_augment", lambda opt: opt.auto_augment and opt.trivial_augment),
]

TURNING_FLAGS = ["rotate", "auto_augment", "rand_augment", "trivial_augment"]
# A flag whose need is not met is dropped if a deciding flag came after it, and refused otherwise.
# fmt: off
NEEDS = [
    needs_flag("save_dir", "auto_resume"),
    needs_flag("num_cv_folds", "cv_id", "num_job_splits"),
    needs_flag("num_job_splits", "job_id"),
    needs_flag("evaluate_only", "evaluate_train"),
    needs_flag("apex", "apex_opt_level"),
    needs_flag("warmup", "warmup_from"),
    needs_flag("grad_clip", "grad_clip_mode"),
    needs_flag("load_parameters_from", "strict_load"),
    needs_flag("ema", "ema_decay"),
    needs_flag("random_erase", "random_erase_prob"),
    needs_flag("mixup", "mixup_alpha"),
    needs_flag("cutmix", "cutmix_alpha"),
    needs_flag("label_smoothing", "label_smoothing_eps"),
    needs_flag("teacher_arch", "teacher_pretrained"),
    needs_flag("teacher_logit_weight", "teacher_temperature"),
    needs_flag("teacher_feature_weight", "target_downsample_ratio", "ts_proj_no_bn", "ts_proj_no_relu", "ts_clip"),
    needs_no_flag("num_cv_folds", "val_fraction", "val_list", "val_dir"),
    needs_no_flag("independent_training", "sync_bn", "fp16_allreduce"),
    needs_no_flag("no_data_augment", "auto_augment", "rand_augment", "trivial_augment", "color_jitter", "random_erase"),
    needs_no_flag("no_data_augment", "crop_scale", "crop_ratio", "vflip", "rotate"),
    Need(["augment_fill"], TURNING_FLAGS, lambda opt: any(getattr(opt, name) for name in TURNING_FLAGS),
         "--rotate, or a policy such as --trivial_augment"),
    Need(["crop_scale", "crop_ratio", "crop_mode"], ["crop"],
         lambda opt: opt.crop in ("auto", "resized"), "--crop resized"),
    Need(["bce_target_thresh"], ["bce_loss", "multi_label"], lambda opt: opt.bce_loss or opt.multi_label, "--bce_loss"),
    Need(["layer_decay"], ["freeze"], lambda opt: opt.freeze != "backbone", "a run without --freeze backbone"),
    Need(["num_job_splits"], ["job_id", "cv_id"],
         lambda opt: opt.job_id is not None and opt.cv_id is None, "--job_id, and no --cv_id"),
    Need(["gpu"], ["dist_mode"], lambda opt: opt.dist_mode != "cpu", "a --dist_mode other than cpu"),
    Need(["apex_loss_scale"], ["apex", "fp16", "precision"],
         lambda opt: opt.apex or opt.fp16 or opt.precision == "fp16", "--apex or --fp16"),
    Need(["lr_stage_list", "lr_stage_decay"], ["lr_mode"],
         lambda opt: opt.lr_mode in STEP_MODES, "--lr_mode step or stagedecay"),
    Need(["target_lr", "target_lr_per_256"], ["lr_mode"],
         lambda opt: opt.lr_mode in FALLING_MODES, "--lr_mode cosine, linear or poly"),
    Need(["lr_power"], ["lr_mode"], lambda opt: opt.lr_mode == "poly", "--lr_mode poly"),
    Need(["lr_cycles"], ["lr_mode"], lambda opt: opt.lr_mode == "partial_cosine", "--lr_mode partial_cosine"),
    Need(["momentum"], ["optimizer"],
         lambda opt: opt.optimizer not in ("adam", "adamw", "adadelta"), "an --optimizer that has it"),
    Need(["nesterov"], ["optimizer", "momentum"],
         lambda opt: opt.optimizer == "sgd" and opt.momentum, "--optimizer sgd with --momentum"),
    Need(["adadelta_rho", "adadelta_eps"], ["optimizer"],
         lambda opt: opt.optimizer == "adadelta", "--optimizer adadelta"),
    Need(["data_dir"], ["dataset"], lambda opt: opt.dataset != "demo", "a --dataset other than demo"),
    Need([*PATH_FLAGS, *COLUMN_FLAGS, "exclude"], ["dataset"],
         lambda opt: opt.dataset in ("folder", "imagenet"), "--dataset folder or imagenet"),
    Need(["input_image_crop"], ["crop"], lambda opt: opt.crop in ("auto", "resized") or opt.input_image_crop == 1,
         "--crop resized: pad and fit evaluate the whole image"),
    Need(["teacher_arch", "teacher_input_image_size", "teacher_logit_weight", "teacher_temperature",
          "teacher_feature_weight"], ["teacher_pretrained", "teacher_load_parameters_from"],
         has_teacher, "a teacher's weights: --teacher_pretrained or --teacher_load_parameters_from"),
]


def _mistakes(opt: Options) -> list[tuple[Any, str]]:
    """Values that no order of the flags can mend: whether each is there, and what to say."""
    has_weights = opt.pretrained or opt.load_parameters_from or opt.resume or opt.auto_resume
    may_have_weights = has_weights or names_python_file(opt.arch or "")  # A model file may load its own.
    is_many_runs = opt.independent_training or (opt.num_cv_folds and opt.cv_id is None)
    return [
        (opt.warmup >= opt.epochs + opt.epoch_offset, "--warmup is as long as the run. Shorten it, or raise --epochs."),
        (opt.start_epoch >= opt.epochs, "--start_epoch leaves nothing to train. Keep it below --epochs."),
        (opt.evaluate_only and opt.dataloader_testing, "give --evaluate_only or --dataloader_testing, not both."),
        (opt.evaluate_only and not has_weights,
         "--evaluate_only needs weights: --load_parameters_from or --pretrained."),
        (opt.resume and is_many_runs and not opt.evaluate_only, "--resume is for one run. Use --auto_resume."),
        (opt.num_cv_folds and (opt.cv_id or 0) >= opt.num_cv_folds, "--cv_id counts from 0. Keep it below the folds."),
        (opt.num_job_splits and opt.job_id >= opt.num_job_splits, "keep --job_id below --num_job_splits."),
        (opt.num_job_splits and opt.num_job_splits > opt.num_cv_folds, "keep --num_job_splits within --num_cv_folds."),
        (opt.apex and opt.apex_opt_level == "O3" and opt.optimizer != "sgd",
         "an adaptive optimizer's state underflows in O3's pure fp16. Use O2, or --optimizer sgd."),
        (opt.lr_mode in STEP_MODES and not opt.lr_stage_list, f"{opt.lr_mode} needs --lr_stage_list."),
        (opt.pixel_range and opt.pixel_range[0] >= opt.pixel_range[1], "give --pixel_range with LOW below HIGH."),
        (opt.crop_scale != sorted(opt.crop_scale) or opt.crop_ratio != sorted(opt.crop_ratio),
         "give --crop_scale and --crop_ratio with MIN before MAX."),
        (not may_have_weights and (opt.recipe == "finetune" or opt.freeze != "0"),
         "--recipe finetune and --freeze need weights: --pretrained or --load_parameters_from."),
        (opt.val_fraction == 1, "--val_fraction 1 leaves nothing to train on. Lower it."),
        (len(opt.mean) != 3 or len(opt.std) != 3 or max(opt.mean) > 1,
         "give --mean and --std 1 or 3 values from 0 to 1."),
        ((opt.rand_augment or "").isdigit() and int(opt.rand_augment) > 10, "give --rand_augment from 0 to 10."),
        (has_teacher(opt) and not (opt.teacher_logit_weight or opt.teacher_feature_weight),
         "give a teacher loss some weight."),
        (not _numbers_checkpoints(opt.checkpoint_format), "give --checkpoint_format a file name with {epoch} in it."),
    ]
# fmt: on


def _numbers_checkpoints(pattern: str) -> bool:
    try:
        return pattern.format(epoch=1) != pattern.format(epoch=2) and "/" not in pattern.removeprefix("./")
    except (LookupError, ValueError, AttributeError, TypeError):
        return False


def _parse(parser: Parser, argv: list[str]) -> Options:
    opt = apply_rules(parser.parse(argv), vars(parser.parse([])), CLASHES, NEEDS)
    for is_there, message in _mistakes(opt):
        if is_there:
            raise FlagError(message)
    return opt


def parse_cmd_options(argv: list[str]) -> Options:
    """Parse and check the flags, without the program's name. Bad ones end the program, as in any argparse script."""
    parser = build_parser()
    try:
        return _parse(parser, list(argv))
    except FlagError as error:
        parser.exit(BAD_FLAGS, f"error: {error}\n")


def parse_keywords(keywords: Mapping[str, Any]) -> Options:
    """The same for `imtrain.train(**keywords)`, where bad ones raise an exception."""
    parser = build_parser()
    return _parse(parser, parser.as_argv(keywords, "the call"))


class LearningRateScheduler:
    """The rate as a pure function of the samples seen. docs/options.md has the formulas."""

    def __init__(
        self,
        mode: str,
        lr: float,
        target_lr: float | None = None,
        num_training_instances: int = 1,
        stop_epoch: float = 1,
        warmup_epoch: float | None = None,
        stage_list: str | None = None,
        stage_decay: float | None = None,
        *,
        power: float = 1,
        cycles: float = 7 / 16,
        warmup_start_lr: float = 0,
    ) -> None:
        if mode not in LR_MODES:
            raise UserError(f"unknown --lr_mode {mode}. Choose from {', '.join(LR_MODES)}.")
        if (target_lr or 0) > lr:
            raise UserError(f"the final rate {target_lr:g} is above the peak {lr:g}. Lower --target_lr.")
        self.mode = mode
        self.start, self.peak, self.target = warmup_start_lr, lr, target_lr or 0.0
        self.epoch_size = num_training_instances
        self.warmup_epoch, self.stop_epoch = warmup_epoch or 0, stop_epoch
        self.stages = [int(epoch) for epoch in (stage_list or "").split(",") if epoch.strip()]
        if mode == "stagedecay":  # It decays when a listed epoch has ended, which is when the next begins.
            self.stages = [epoch + 1 for epoch in self.stages]
        self.decay = 0.1 if stage_decay is None else stage_decay
        self.cycles = cycles
        self.power = power if mode == "poly" else 1
        self.samples = 0

    def update_lr(self, batch_size: int) -> None:
        self.samples += batch_size

    def get_lr(self, n: int | None = None) -> float:
        """The rate now, or after `n` samples."""
        epochs = (self.samples if n is None else n) / self.epoch_size
        if epochs < self.warmup_epoch:
            return self.start + (self.peak - self.start) * epochs / self.warmup_epoch
        if self.mode in STEP_MODES:
            return self.peak * self.decay ** sum(epochs >= stage for stage in self.stages)
        span = self.stop_epoch - self.warmup_epoch
        t = min(1, (epochs - self.warmup_epoch) / span) if span > 0 else 1
        if self.mode == "partial_cosine":
            return self.peak * max(0, math.cos(math.pi * self.cycles * t))
        height = (1 + math.cos(math.pi * t)) / 2 if self.mode == "cosine" else (1 - t) ** self.power
        return min(self.peak, self.target + (self.peak - self.target) * height)  # Rounding could pass the peak.

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, "epoch_size": self.epoch_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """If the data set has changed in size, the place on the curve stays."""
        self.samples = state["samples"] * self.epoch_size // state["epoch_size"]


def build_scheduler(opt: Options, images: int, ranks: int) -> LearningRateScheduler:
    """At the start of --start_epoch, for epochs of that many images."""
    scheduler = LearningRateScheduler(
        opt.lr_mode,
        opt.lr,
        opt.target_lr,
        num_training_instances=images,
        stop_epoch=opt.epochs + opt.epoch_offset,
        warmup_epoch=opt.warmup,
        stage_list=opt.lr_stage_list,
        stage_decay=opt.lr_stage_decay,
        power=opt.lr_power,
        cycles=opt.lr_cycles,
        warmup_start_lr=opt.lr / ranks if opt.warmup_from == "one_worker" else 0,
    )
    scheduler.update_lr((opt.epoch_offset + opt.start_epoch) * images)
    return scheduler


def smart_round(x: float, base: int | None = None) -> int:
    """The nearest multiple of 8 (16 above 128, 32 above 256), and at least one multiple."""
    if base is None:
        base = 32 if x > 256 else 16 if x > 128 else 8
    return max(base, round(x / base) * base)


def training_size(opt: Options, epoch: int) -> Size:
    """The image size in that epoch: one of few, so few shapes to compile, and the full one in the last epoch."""
    full = Size.of(opt.input_image_size)
    stages = min(RESIZE_STAGES, opt.epochs)
    stage = epoch * stages // opt.epochs
    if not opt.progressive_resize or stage >= stages - 1:
        return full
    first = full.scaled_to(opt.progressive_resize)
    if stage == 0:
        return first

    def between(low: int, high: int) -> int:
        return min(high, max(low, smart_round(low + (high - low) * stage / (stages - 1))))

    return Size(*map(between, first, full))


def loaded_size(opt: Options, size: Size) -> Size:
    """Images are loaded at the teacher's size where that is larger, and shrunk for the student."""
    if not opt.teacher_input_image_size:
        return size
    # In the student's shape, so that it is trained on the crops that it is evaluated on.
    teachers = Size.of(opt.teacher_input_image_size)
    factor = max(1, teachers.height / size.height, teachers.width / size.width)
    return Size(round(factor * size.height), round(factor * size.width))


def largest_loaded_size(opt: Options) -> Size:
    """Not always the last epoch's: rounding can make a middle stage of --progressive_resize longer in shape."""
    last_of_each_stage = [(stage * opt.epochs - 1) // RESIZE_STAGES for stage in range(1, RESIZE_STAGES + 1)]
    sizes = [loaded_size(opt, training_size(opt, epoch)) for epoch in last_of_each_stage]
    return Size(max(size.height for size in sizes), max(size.width for size in sizes))


def save_pyobj(filename: Path | str, data: Any) -> None:
    """Write plain data as a Python literal."""
    write_text(Path(filename), repr(data) + "\n")


class _NonFiniteFloats(ast.NodeTransformer):
    """`repr` writes inf and nan as bare names, which are no literals. In the tree they cannot be mixed up with text."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def load_pyobj(filename: Path | str) -> Any:
    try:
        return ast.literal_eval(_NonFiniteFloats().visit(ast.parse(Path(filename).read_bytes(), mode="eval")))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{filename} is damaged. Remove it, and run again with --auto_resume.") from error


def create_logging(log_file: Path | str | None = None, rank: int = 0) -> logging.Logger:
    """Console and file on rank 0. From the other ranks, the console shows warnings and errors, with the rank."""
    logger = logging.getLogger("imtrain")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    for handler in logger.handlers[:]:
        logger.removeHandler(handler)
        handler.close()
    logger.addHandler(ConsoleHandler(rank))
    if log_file:
        logger.addHandler(LogFileHandler(log_file))
    return logger
