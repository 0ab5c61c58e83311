"""The command-line options, the learning-rate schedule and small helpers. To keep --help quick, torch is not used."""

import contextlib
import logging
import math
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from imtrain.config import values
from imtrain.config.options import COLUMN_FLAGS, PATH_FLAGS, Options
from imtrain.config.parser import ArgumentGroup, Parser, add_source_flags, add_switch
from imtrain.config.rules import Conflict, Requirement, apply_rules, only_with, only_without
from imtrain.config.values import (
    fraction,
    non_negative,
    non_negative_int,
    number,
    path,
    positive,
    positive_fraction,
    positive_int,
)
from imtrain.models.user_file import is_model_file
from imtrain.models.user_file import load_py_module_from_path as load_py_module_from_path
from imtrain.system.errors import BAD_FLAGS, FlagError, UserError
from imtrain.system.files import load_pyobj as load_pyobj
from imtrain.system.files import save_pyobj as save_pyobj
from imtrain.system.sizes import RESIZE_STAGES, Size
from imtrain.system.sizes import smart_round as smart_round

DECAY_TO_TARGET_MODES, STEP_MODES = ("cosine", "linear", "poly"), ("step", "stagedecay")
LR_MODES = (*DECAY_TO_TARGET_MODES, "partial_cosine", *STEP_MODES)
BEST_METRICS = ("top1", "balanced_top1", "macro_f1", "auc", "loss", "map", "micro_f1")


# The flags read best as a table.
# fmt: off
def _run_flags(group: ArgumentGroup) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--save_dir", type=path, metavar="DIR", help="folder for checkpoints and logs (default: a new one in runs/)")
    add("--epochs", type=positive_int, default=90, help="total number of epochs, including those before --start_epoch")
    add("--start_epoch", type=non_negative_int, default=0, help="epoch at which a new run starts")
    switch("--evaluate_only", "evaluate the given weights on the validation split, without training")
    switch("--evaluate_train", "with --evaluate_only, evaluate on the training images instead")
    switch("--dataloader_testing", "run only the training data loader, print its throughput and save batch.png")
    add("--resume", type=path, metavar="FILE", help="resume from this checkpoint")
    switch("--auto_resume", "resume from latest.pth in --save_dir, if there is one")
    add("--save_freq", type=positive_int, default=10, help="epochs between numbered checkpoints")
    add("--print_freq", type=positive_int, default=100, help="optimizer updates between log lines")
    add("--checkpoint_format", default="checkpoint_{epoch:04d}.pth", help="file name of the numbered checkpoints")
    add("--keep_checkpoints", type=non_negative_int, metavar="N",
        help="keep only the last N numbered checkpoints (default: all)")
    add("--save_minutes", type=positive, default=15, help="minutes between saves of latest.pth within an epoch")
    add("--config", type=path, metavar="FILE", help="YAML file of options, which the command line overrides")
    add("--seed", type=number(int, 0, 2**32 - 1), default=0, help="seed for initialisation, order and augmentation")
    add("--val_freq", type=positive_int, default=1, metavar="N",
        help="validate every N epochs, always including the last one")
    add("--best_metric", choices=BEST_METRICS, default="top1",
        help="validation metric for best.pth and early stopping; with --multi_label, the default is map")
    add("--wandb", metavar="PROJECT", help="also log to this Weights & Biases project (pip install wandb)")
    add("--early_stop", type=positive_int, metavar="N", help="stop after N epochs without improvement")
    switch("--deterministic", "use deterministic GPU kernels, so that runs on a GPU repeat bit for bit")


def _distribution_flags(group: ArgumentGroup) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--dist_mode", choices=("auto", "cpu", "single", "ddp", "mpi", "horovod"), default="auto",
        help="auto detects the launcher; cpu and single run one process; ddp and mpi use torch.distributed")
    add("--world-size", "--world_size", type=positive_int, default=1,
        help="number of processes, for DDP without a launcher")
    add("--rank", type=number(int, -1), default=-1,
        help="rank of this process, for DDP without a launcher; -1 means not set")
    add("--gpu", type=non_negative_int, help="GPU for a single process (default: the one with the most free memory)")
    switch("--sync_bn", "compute batch-norm statistics over all ranks")
    switch("--fp16_allreduce", "send gradients between ranks as fp16")
    add("--batches_per_allreduce", type=positive_int, default=1,
        help="gradient accumulation: number of batches in each optimizer update")
    switch("--independent_training", "each rank trains its own model, with seed + rank, in the folder rank<N>/")
    add("--num_cv_folds", type=number(int, 2), help="number of stratified folds for cross-validation")
    add("--cv_id", type=non_negative_int, help="train only this fold (default: all, each in the folder fold<N>/)")
    add("--num_job_splits", type=positive_int, help="divide the folds between this many jobs")
    add("--job_id", type=non_negative_int, help="train the folds whose number modulo --num_job_splits is this")
    add("--dist_timeout", type=positive, default=1800, help="seconds to wait for a rank that does not respond")


def _precision_flags(group: ArgumentGroup) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto",
        help="autocast type; auto is bf16 if the hardware supports it natively, and otherwise fp32")
    switch("--fp16", "same as --precision fp16")
    switch("--apex", "train at --apex_opt_level; this is implemented with torch.amp, so apex is not needed")
    add("--apex_opt_level", choices=("O0", "O1", "O2", "O3"), default="O1",
        help="O0: fp32. O1: fp16 autocast. O2: fp16 model with fp32 norm layers and master weights. O3: pure fp16")
    add("--apex_loss_scale", type=values.loss_scale, default="dynamic", help="fp16 loss scale: dynamic, or a number")
    add("--compile", choices=("auto", "on", "off"), default="auto",
        help="use torch.compile; auto does so for long runs on one GPU")
    add("--cache", choices=("auto", "on", "off"), default="auto",
        help="keep decoded images in memory. auto: use up to half of the free memory. on: fail unless all images fit")


def _lr_flags(group: ArgumentGroup) -> None:
    add = group.add_argument
    add("--lr_per_256", type=non_negative, default=0.1,
        help="peak learning rate per 256 images of effective batch; adaptive optimizers have their own default")
    add("--target_lr_per_256", type=non_negative, default=0.0,
        help="final learning rate per 256 images of effective batch")
    add("--lr", type=non_negative, help="peak learning rate, not scaled by batch size; or use --lr_per_256")
    add("--target_lr", type=non_negative, help="final learning rate, not scaled; or use --target_lr_per_256")
    add("--warmup", type=non_negative, default=0.0, help="epochs of linear warm-up")
    add("--warmup_from", choices=("zero", "one_worker"), default="zero",
        help="initial learning rate of the warm-up; one_worker is the peak divided by the number of ranks")
    add("--lr_mode", choices=LR_MODES, default="cosine", help="learning-rate schedule after the warm-up")
    add("--lr_stage_list", type=values.epoch_list, metavar="30,60,80",
        help="epochs at which to decay; step decays at the start of each, and stagedecay at its end")
    add("--lr_stage_decay", type=positive_fraction, default=0.1, help="decay factor at each of those epochs")
    add("--epoch_offset", type=non_negative_int, default=0,
        help="lengthen the schedule by this many epochs, and skip that many at its start")
    add("--lr_power", type=positive, default=1.0, help="exponent of the poly schedule")
    add("--lr_cycles", type=positive, default=7 / 16, help="partial_cosine ends at peak * cos(pi * cycles)")


def _model_flags(group: ArgumentGroup) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--optimizer", type=str.lower, default="sgd", help="sgd, adam, adamw, adadelta, rmsprop, or one from timm")
    add("--momentum", type=fraction, default=0.9, help="momentum of sgd, rmsprop and the timm optimizers that have one")
    switch("--nesterov", "use Nesterov momentum with sgd")
    add("--adadelta_rho", type=fraction, default=0.9, help="averaging coefficient of adadelta")
    add("--adadelta_eps", type=positive, default=1e-9, help="epsilon of adadelta")
    add("--opt_kwargs", type=values.key_value, nargs="*", action="extend", metavar="K=V",
        help="more arguments for the optimizer, such as betas=0.9,0.95 eps=1e-6")
    add("--weight_decay", "--wd", type=non_negative, default=4e-5,
        help="weight decay, except on biases, norm layers and what the model's no_weight_decay() names")
    switch("--no_bn_wd_skip", "apply weight decay to all parameters")
    add("--grad_clip", type=positive, help="clip gradients to this, once per update, after all-reduce and unscaling")
    add("--grad_clip_mode", choices=("norm", "value"), default="norm", help="clip the total norm, or each element")
    add("--arch", type=values.architecture,
        help="a torchvision name, timm:NAME, cifar_resnet20, cifar_resnet56 or file.py:Name "
             "(default: that of the checkpoint, or resnet18)")
    add("--num_classes", type=number(int, 2), help="number of outputs (default: the number of classes in the data)")
    switch("--pretrained", "start from the architecture's pretrained weights, and use their preprocessing")
    add("--model_kwargs", type=values.key_value, nargs="*", action="extend", metavar="K=V",
        help="arguments for the model's constructor")
    add("--load_parameters_from", type=path, metavar="FILE",
        help="start from the weights in this torch or safetensors file")
    switch("--strict_load", "fail if the loaded head has another size, instead of resetting it")
    add("--weight_init", choices=("None", "xavier", "MSRAPrelu", "custom"), default="None",
        help="initialisation of weights that are not loaded; None keeps the model's, MSRAPrelu is Kaiming's, "
             "and custom calls the model's init_parameters()")
    add("--bn_momentum", type=fraction, help="momentum of all batch-norm layers (default: the model's)")
    add("--bn_eps", type=positive, help="epsilon of all batch-norm layers (default: the model's)")
    switch("--ema", "also keep and evaluate an exponential moving average (EMA) of the weights")
    add("--ema_decay", type=fraction, default=0.9999, help="EMA decay per update, reached after a warm-up")


def _fine_tuning_flags(group: ArgumentGroup) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--recipe", choices=("auto", "finetune", "scratch"), default="auto",
        help="set of defaults for the options that you do not give; auto is finetune if the run starts from weights")
    add("--freeze", type=values.stages, default="0", metavar="N",
        help="freeze the first layers and the first N stages, such as ResNet's layer1 to layerN; 0 freezes nothing, "
             "and backbone freezes everything except the head")
    add("--layer_decay", type=positive_fraction, metavar="D",
        help="layer-wise decay: each layer's learning rate is D times that of the next one")
    add("--head_lr_scale", type=positive, default=1.0, metavar="N", help="factor on the head's learning rate")
    switch("--zero_head", "initialise the head to zero, so that a random head does not disturb the other weights")
    switch("--class_weights", "weight the loss so that all classes count equally")
    switch("--grad_checkpointing", "save memory by recomputing activations, for models that support it")


def _data_flags(group: ArgumentGroup) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--data_dir", type=path, metavar="DIR",
        help="class folders, either directly or in train/ and val/; also a zip or tar of those, WebDataset or Parquet "
             "shards, or a folder made by python -m imtrain.pack")
    add("--dataset", choices=("folder", "imagenet", "cifar10", "cifar100", "fashion_mnist", "demo"), default="folder",
        help="imagenet maps WordNet folder names to the standard 1,000 indices; demo generates its images")
    add_source_flags(group)
    add("--val_fraction", type=positive_fraction, default=0.1,
        help="fraction of the images to hold out if there is no validation split")
    add("--batch_size", type=positive_int, default=256, help="batch size summed over all ranks")
    add("--batch_size_per_gpu", type=positive_int, help="batch size on each rank, instead of --batch_size")
    switch("--auto_batch_size",
           "with a given batch size, accumulate gradients over smaller batches that fit in memory; "
           "without one, choose the largest batch that fits")
    add("--workers_per_gpu", type=non_negative_int,
        help="loader processes per rank, limited to the rank's cores (default: one per core, up to 64)")
    add("--input_image_size", type=values.size, default=224, metavar="SIZE",
        help="side length, or HEIGHTxWIDTH; built-in data sets and loaded weights have their own default")
    add("--input_image_crop", type=number(float, 0, 2, strict=True), default=0.875,
        help="evaluation resizes to the image size divided by this, and then crops the centre")
    add("--crop", choices=("auto", "resized", "pad", "fit"), default="auto",
        help="resized: random resized crop. pad: pad by 4 pixels and crop, and evaluate on the whole image. "
             "fit: the whole image, keeping its aspect ratio. auto: pad if the input size is at most 64 px, "
             "fit for elongated images, and otherwise resized")
    add("--crop_mode", choices=("center", "squash", "border"), default="center",
        help="how evaluation resizes with --crop resized. center: cover the size, and crop. squash: stretch to it. "
             "border: fit inside it, and pad")
    add("--val_image_size", type=values.size, metavar="SIZE", help="size for evaluation (default: --input_image_size)")
    add("--interpolation", choices=("bilinear", "bicubic", "lanczos", "nearest"), default="bilinear",
        help="filter for resizing, rotating and shearing")
    add("--mean", type=non_negative, nargs="+", default=[0.485, 0.456, 0.406],
        help="mean for normalisation: one or three values from 0 to 1")
    add("--std", type=positive, nargs="+", default=[0.229, 0.224, 0.225],
        help="standard deviation for normalisation: one or three values")
    add("--pixel_range", type=values.finite, nargs=2, metavar=("LOW", "HIGH"),
        help="values of black and white in images with more than 8 bits (default: estimated from the data set)")
    add("--crop_scale", type=positive_fraction, nargs=2, default=[0.08, 1.0], metavar=("MIN", "MAX"),
        help="area of the random crop, as a fraction of the image")
    add("--crop_ratio", type=positive, nargs=2, default=[3 / 4, 4 / 3], metavar=("MIN", "MAX"),
        help="aspect ratio of the random crop, relative to that of the input size")
    switch("--no_hflip", "turn random horizontal flips off")
    switch("--vflip", "random vertical flips")
    add("--rotate", type=number(float, 0, 180), metavar="DEGREES", help="random rotation by up to this angle")
    add("--progressive_resize", type=values.size, metavar="SIZE",
        help="start at this size or short side, and grow to the full size in four stages")
    switch("--no_data_augment", "train with the evaluation transform")
    switch("--auto_augment", "AutoAugment with the ImageNet policy, or with the CIFAR policy up to 64 px")
    add("--rand_augment", metavar="M", help="RandAugment with magnitude M (0 to 10), or a timm policy string")
    switch("--trivial_augment", "TrivialAugment (wide)")
    add("--augment_fill", choices=("mean", "black"), default="mean",
        help="colour of the area that a rotation or a translation leaves empty")
    add("--color_jitter", type=non_negative, metavar="S", help="strength of brightness, contrast and saturation jitter")
    switch("--random_erase", "random erasing: fill a random box with the mean colour")
    add("--random_erase_prob", type=fraction, default=0.5, help="probability of random erasing for each image")
    add("--repeated_augment", type=positive_int, default=1, metavar="N",
        help="each epoch samples 1/N of the images, N times each")
    switch("--mixup", "mixup: blend pairs of images and their labels")
    add("--mixup_alpha", type=positive, default=0.2, help="alpha of mixup's beta distribution")
    switch("--cutmix", "CutMix: paste a box from another image; with --mixup, each batch gets one of the two")
    add("--cutmix_alpha", type=positive, default=1.0, help="alpha of CutMix's beta distribution")
    switch("--label_smoothing", "label smoothing: the true class gets 1 - eps, and the other classes share eps")
    add("--label_smoothing_eps", type=fraction, default=0.1, help="eps of label smoothing")
    switch("--bce_loss", "use binary cross entropy instead of softmax cross entropy")
    add("--bce_target_thresh", type=fraction, help="binarise the targets of binary cross entropy at this threshold")
    switch("--class_balanced", "sample all classes equally often")


def _distillation_flags(group: ArgumentGroup) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--teacher_arch", type=values.architecture, help="like --arch (default: that of the teacher's checkpoint)")
    switch("--teacher_pretrained", "use the pretrained weights of --teacher_arch")
    add("--teacher_load_parameters_from", type=path, metavar="FILE", help="file with the teacher's weights")
    add("--teacher_input_image_size", type=values.size, metavar="SIZE",
        help="the teacher's image size; images are loaded at the larger of the two sizes "
             "(default: the size that its weights record, or the student's)")
    add("--teacher_logit_weight", type=non_negative, default=1.0,
        help="weight of the cross entropy against the teacher's probabilities")
    add("--teacher_temperature", type=positive, default=1.0,
        help="temperature for the logits of both models; the loss is multiplied by its square")
    add("--teacher_feature_weight", type=non_negative, default=0.0,
        help="weight of the smooth L1 loss on feature maps, summed over stages")
    add("--target_downsample_ratio", type=positive_int, default=16,
        help="match feature maps at this stride, and at each doubling of it")
    switch("--ts_proj_no_bn", "no batch norm in the teacher-student projection of the feature maps")
    switch("--ts_proj_no_relu", "no ReLU in the teacher-student projection")
    add("--ts_clip", type=positive, help="clamp the teacher's features to plus or minus this")
# fmt: on


def build_parser() -> Parser:
    parser = Parser(
        prog="train.py",
        description="Train or evaluate an image classifier, alone or under torchrun, horovodrun, mpirun or srun.",
        epilog="A run that starts from weights has other defaults, which docs/fine-tuning.md lists. "
        "Of two flags that conflict, the later one wins. Every switch has an opposite, such as --no_mixup or "
        "--hflip, which undoes a setting from a config file or a script.",
    )
    _run_flags(parser.add_argument_group("Run"))
    _distribution_flags(parser.add_argument_group("Distribution"))
    _precision_flags(parser.add_argument_group("Precision and speed"))
    _lr_flags(parser.add_argument_group("Learning rate"))
    _model_flags(parser.add_argument_group("Optimizer and model"))
    _fine_tuning_flags(parser.add_argument_group("Fine-tuning"))
    _data_flags(parser.add_argument_group("Data"))
    _distillation_flags(parser.add_argument_group("Distillation"))
    return parser


def has_teacher(opt: Any) -> bool:
    return bool(opt.teacher_pretrained or opt.teacher_load_parameters_from)


# Of two flags that conflict, the later one wins.
CONFLICTS = [
    Conflict("batch_size", "batch_size_per_gpu"),
    Conflict("lr", "lr_per_256"),
    Conflict("target_lr", "target_lr_per_256"),
    Conflict("class_weights", "class_balanced", lambda opt: opt.class_weights and opt.class_balanced),
    Conflict("precision", "apex", lambda opt: opt.apex),
    Conflict("precision", "fp16", lambda opt: opt.fp16 and opt.precision != "fp16"),
    Conflict("fp16", "apex", lambda opt: opt.fp16 and opt.apex and opt.apex_opt_level == "O0"),
    Conflict("auto_augment", "rand_augment", lambda opt: opt.auto_augment),
    Conflict("trivial_augment", "rand_augment", lambda opt: opt.trivial_augment),
    Conflict("auto_augment", "trivial_augment", lambda opt: opt.auto_augment and opt.trivial_augment),
]

GEOMETRIC_FLAGS = ["rotate", "auto_augment", "rand_augment", "trivial_augment"]
# A flag whose requirement is not met is dropped if a later flag is the cause, and is otherwise an error.
# fmt: off
REQUIREMENTS = [
    only_with("save_dir", "auto_resume"),
    only_with("num_cv_folds", "cv_id", "num_job_splits"),
    only_with("num_job_splits", "job_id"),
    only_with("evaluate_only", "evaluate_train"),
    only_with("apex", "apex_opt_level"),
    only_with("warmup", "warmup_from"),
    only_with("grad_clip", "grad_clip_mode"),
    only_with("load_parameters_from", "strict_load"),
    only_with("ema", "ema_decay"),
    only_with("random_erase", "random_erase_prob"),
    only_with("mixup", "mixup_alpha"),
    only_with("cutmix", "cutmix_alpha"),
    only_with("label_smoothing", "label_smoothing_eps"),
    only_with("teacher_arch", "teacher_pretrained"),
    only_with("teacher_logit_weight", "teacher_temperature"),
    only_with("teacher_feature_weight", "target_downsample_ratio", "ts_proj_no_bn", "ts_proj_no_relu", "ts_clip"),
    only_without("num_cv_folds", "val_fraction", "val_list", "val_dir"),
    only_without("independent_training", "sync_bn", "fp16_allreduce"),
    only_without("no_data_augment", "auto_augment", "rand_augment", "trivial_augment", "color_jitter", "random_erase"),
    only_without("no_data_augment", "crop_scale", "crop_ratio", "vflip", "rotate"),
    Requirement(["augment_fill"], GEOMETRIC_FLAGS, lambda opt: any(getattr(opt, name) for name in GEOMETRIC_FLAGS),
                "--rotate, or a policy such as --trivial_augment"),
    Requirement(["crop_scale", "crop_ratio", "crop_mode"], ["crop"],
                lambda opt: opt.crop in ("auto", "resized"), "--crop resized"),
    Requirement(["bce_target_thresh"], ["bce_loss", "multi_label"],
                lambda opt: opt.bce_loss or opt.multi_label, "--bce_loss"),
    Requirement(["layer_decay"], ["freeze"], lambda opt: opt.freeze != "backbone", "a run without --freeze backbone"),
    Requirement(["num_job_splits"], ["job_id", "cv_id"],
                lambda opt: opt.job_id is not None and opt.cv_id is None, "--job_id, and no --cv_id"),
    Requirement(["gpu"], ["dist_mode"], lambda opt: opt.dist_mode != "cpu", "a --dist_mode other than cpu"),
    Requirement(["apex_loss_scale"], ["apex", "fp16", "precision"],
                lambda opt: opt.apex or opt.fp16 or opt.precision == "fp16", "--apex or --fp16"),
    Requirement(["lr_stage_list", "lr_stage_decay"], ["lr_mode"],
                lambda opt: opt.lr_mode in STEP_MODES, "--lr_mode step or stagedecay"),
    Requirement(["target_lr", "target_lr_per_256"], ["lr_mode"],
                lambda opt: opt.lr_mode in DECAY_TO_TARGET_MODES, "--lr_mode cosine, linear or poly"),
    Requirement(["lr_power"], ["lr_mode"], lambda opt: opt.lr_mode == "poly", "--lr_mode poly"),
    Requirement(["lr_cycles"], ["lr_mode"], lambda opt: opt.lr_mode == "partial_cosine", "--lr_mode partial_cosine"),
    Requirement(["momentum"], ["optimizer"],
                lambda opt: opt.optimizer not in ("adam", "adamw", "adadelta"),
                "an --optimizer other than adam, adamw and adadelta"),
    Requirement(["nesterov"], ["optimizer", "momentum"],
                lambda opt: opt.optimizer == "sgd" and opt.momentum, "--optimizer sgd with --momentum"),
    Requirement(["adadelta_rho", "adadelta_eps"], ["optimizer"],
                lambda opt: opt.optimizer == "adadelta", "--optimizer adadelta"),
    Requirement(["data_dir"], ["dataset"], lambda opt: opt.dataset != "demo", "a --dataset other than demo"),
    Requirement([*PATH_FLAGS, *COLUMN_FLAGS, "exclude"], ["dataset"],
                lambda opt: opt.dataset in ("folder", "imagenet"), "--dataset folder or imagenet"),
    Requirement(["input_image_crop"], ["crop"],
                lambda opt: opt.crop in ("auto", "resized") or opt.input_image_crop == 1,
                "--crop resized: pad and fit evaluate the whole image"),
    Requirement(["teacher_arch", "teacher_input_image_size", "teacher_logit_weight", "teacher_temperature",
                 "teacher_feature_weight"], ["teacher_pretrained", "teacher_load_parameters_from"],
                has_teacher, "a teacher's weights: --teacher_pretrained or --teacher_load_parameters_from"),
]


def _invalid_values(opt: Options) -> list[tuple[Any, str]]:
    """Return (is invalid, message) for each mistake that does not depend on the order of the flags."""
    has_weights = opt.pretrained or opt.load_parameters_from or opt.resume or opt.auto_resume
    may_have_weights = has_weights or is_model_file(opt.arch or "")  # A model file may load its own.
    has_several_runs = opt.independent_training or (opt.num_cv_folds and opt.cv_id is None)
    return [
        (opt.warmup >= opt.epochs + opt.epoch_offset, "--warmup is as long as the run. Shorten it, or raise --epochs."),
        (opt.start_epoch >= opt.epochs, "--start_epoch leaves nothing to train. Keep it below --epochs."),
        (opt.evaluate_only and opt.dataloader_testing, "pass --evaluate_only or --dataloader_testing, not both."),
        (opt.evaluate_only and not has_weights,
         "--evaluate_only needs weights: --load_parameters_from or --pretrained."),
        (opt.resume and has_several_runs and not opt.evaluate_only, "--resume is for one run. Use --auto_resume."),
        (opt.num_cv_folds and (opt.cv_id or 0) >= opt.num_cv_folds,
         "--cv_id counts from 0. It must be below --num_cv_folds."),
        (opt.num_job_splits and opt.job_id >= opt.num_job_splits, "--job_id must be below --num_job_splits."),
        (opt.num_job_splits and opt.num_job_splits > opt.num_cv_folds,
         "--num_job_splits cannot exceed --num_cv_folds."),
        (opt.apex and opt.apex_opt_level == "O3" and opt.optimizer != "sgd",
         "an adaptive optimizer's state underflows in O3's pure fp16. Use O2, or --optimizer sgd."),
        (opt.lr_mode in STEP_MODES and not opt.lr_stage_list, f"{opt.lr_mode} needs --lr_stage_list."),
        (opt.pixel_range and opt.pixel_range[0] >= opt.pixel_range[1], "--pixel_range needs LOW below HIGH."),
        (opt.crop_scale != sorted(opt.crop_scale) or opt.crop_ratio != sorted(opt.crop_ratio),
         "--crop_scale and --crop_ratio need MIN before MAX."),
        (not may_have_weights and (opt.recipe == "finetune" or opt.freeze != "0"),
         "--recipe finetune and --freeze need weights: --pretrained or --load_parameters_from."),
        (opt.val_fraction == 1, "--val_fraction 1 leaves nothing to train on. Lower it."),
        (len(opt.mean) != 3 or len(opt.std) != 3 or max(opt.mean) > 1,
         "--mean and --std need 1 or 3 values from 0 to 1."),
        ((opt.rand_augment or "").isdigit() and int(opt.rand_augment) > 10, "--rand_augment must be 0 to 10."),
        (has_teacher(opt) and not (opt.teacher_logit_weight or opt.teacher_feature_weight),
         "the teacher has no effect. Set --teacher_logit_weight or --teacher_feature_weight above 0."),
        (not _is_checkpoint_format(opt.checkpoint_format),
         "--checkpoint_format must be a file name with {epoch} in it."),
    ]
# fmt: on


def _is_checkpoint_format(pattern: str) -> bool:
    try:
        return pattern.format(epoch=1) != pattern.format(epoch=2) and "/" not in pattern.removeprefix("./")
    except (LookupError, ValueError, AttributeError, TypeError):
        return False


def _parse(parser: Parser, argv: list[str]) -> Options:
    opt = apply_rules(parser.parse(argv), vars(parser.parse([])), CONFLICTS, REQUIREMENTS)
    for is_invalid, message in _invalid_values(opt):
        if is_invalid:
            raise FlagError(message)
    return opt


def parse_cmd_options(argv: list[str]) -> Options:
    """Parse and check `argv`, which excludes the program's name. As usual with argparse, bad flags end the program."""
    parser = build_parser()
    try:
        return _parse(parser, list(argv))
    except FlagError as error:
        parser.exit(BAD_FLAGS, f"error: {error}\n")


def parse_keywords(keywords: Mapping[str, Any]) -> Options:
    """Parse and check the keywords of `imtrain.train()`. Bad ones raise UserError."""
    parser = build_parser()
    return _parse(parser, parser.as_argv(keywords, "the call"))


class LearningRateScheduler:
    """The learning rate as a pure function of the samples seen. docs/options.md has the formulas."""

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
            raise UserError(f"the final learning rate {target_lr:g} is above the peak {lr:g}. Lower --target_lr.")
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
        """Return the current learning rate, or the one after `n` samples."""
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
        """If the size of the data set has changed, keep the same position in the schedule."""
        self.samples = state["samples"] * self.epoch_size // state["epoch_size"]


def build_scheduler(opt: Options, images: int, ranks: int) -> LearningRateScheduler:
    """Build the scheduler for epochs of that many images, and advance it to --start_epoch."""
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


def training_size(opt: Options, epoch: int) -> Size:
    """Return the image size of an epoch. --progressive_resize uses few sizes, because each one is compiled."""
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
    """Return the size at which images are loaded, which is the teacher's if that is larger than `size`."""
    if not opt.teacher_input_image_size:
        return size
    # Keep the student's aspect ratio, so that it trains on crops like those that it is evaluated on.
    teacher_size = Size.of(opt.teacher_input_image_size)
    factor = max(1, teacher_size.height / size.height, teacher_size.width / size.width)
    return Size(round(factor * size.height), round(factor * size.width))


def largest_loaded_size(opt: Options) -> Size:
    """This is not always the last epoch's size, because rounding can change the aspect ratio of a middle stage."""
    last_of_each_stage = [(stage * opt.epochs - 1) // RESIZE_STAGES for stage in range(1, RESIZE_STAGES + 1)]
    sizes = [loaded_size(opt, training_size(opt, epoch)) for epoch in last_of_each_stage]
    return Size(max(size.height for size in sizes), max(size.width for size in sizes))


class _ConsoleHandler(logging.Handler):
    """Writes above the progress bar, to the current standard streams. A closed stream never ends a run."""

    def __init__(self, rank: int) -> None:
        super().__init__(logging.WARNING if rank else logging.INFO)
        self.setFormatter(logging.Formatter(f"[rank {rank}] %(message)s" if rank else "%(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        encoding = getattr(stream, "encoding", None) or "utf-8"  # A StringIO has none.
        text = self.format(record).encode(encoding, "backslashreplace").decode(encoding)
        with contextlib.suppress(OSError):
            tqdm.write(f"{text}\n", stream, end="")  # A single write keeps the lines of several ranks apart.
            stream.flush()


class _LogFileHandler(logging.FileHandler):
    def __init__(self, file: Path | str) -> None:
        super().__init__(file, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once by the next save, and not for every line."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


def create_logging(log_file: Path | str | None = None, rank: int = 0) -> logging.Logger:
    """Log to the console and to a file. Ranks other than 0 print only warnings and errors, marked with their rank."""
    logger = logging.getLogger("imtrain")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    for handler in logger.handlers[:]:
        logger.removeHandler(handler)
        handler.close()
    logger.addHandler(_ConsoleHandler(rank))
    if log_file:
        logger.addHandler(_LogFileHandler(log_file))
    return logger
