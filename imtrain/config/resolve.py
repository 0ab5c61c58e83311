"""Resolve the options that the user left open, from the initial weights, the data and the machine.

Besides the flags, the resolved options have these values: `top_dir` and `run_seed` (see runs.py), `backend`, `ranks`,
`images` (the size of each split), `asked_batch`, and the three that `_resolve_batch` explains.
"""

import logging
import statistics
from typing import Any

import numpy as np

from imtrain.config import recipes
from imtrain.config.initial import InitialFiles, data_history, inherit_options
from imtrain.config.options import Options
from imtrain.config.values import options_yaml
from imtrain.data.dataset import sampled_sizes
from imtrain.data.formats import PixelRange
from imtrain.data.readers.load import (
    DataSplits,
    RunDataInfo,
    class_order_error,
    evaluation_data,
    pixel_range_of,
    training_data,
)
from imtrain.data.readers.split import Split
from imtrain.data.sampler import MIN_TRAINING_BATCH
from imtrain.data.transforms import SMALL_IMAGE, Preprocessing
from imtrain.distributed.comm import ProcessGroup
from imtrain.distributed.launch import is_under_torchrun
from imtrain.models.build import Architecture, check_arch
from imtrain.models.libraries import hub_classes
from imtrain.results.checkpoint import Checkpoint, Metadata
from imtrain.results.resume import check_resume
from imtrain.results.run_dir import OPTIONS, RunDir
from imtrain.system.errors import UserError
from imtrain.system.files import write_text
from imtrain.system.sizes import Size, ceil_div, smart_round
from imtrain.tasks import get_task
from imtrain.training.amp import choose_precision
from imtrain.training.dry_run import DryRun

log = logging.getLogger("imtrain")

RESIZED_CROP_FLAGS = ("input_image_crop", "crop_mode", "crop_scale", "crop_ratio")
SGD_FAMILY = ("sgd", "momentum", "nesterov", "lars", "larc")
ADAPTIVE_LRS = {"adadelta": 1.0, "adagrad": 1e-2, "lamb": 5e-3, "lion": 1e-4}
OTHER_ADAPTIVE_LR = 1e-3
MAX_AUTO_BATCH, MIN_UPDATES_PER_EPOCH = 1024, 8  # Beyond these, a batch that fits in memory no longer trains well.


def resolve_options(args: Options, initial: InitialFiles, comm: ProcessGroup) -> tuple[Options, DataSplits]:
    """Read the data, and return it with the resolved options. Every kind of run starts here."""
    resumed = initial.resumed
    opt = recipes.resolve_recipe(inherit_options(args, initial), resumed)
    if not opt.dataloader_testing:
        check_arch(opt.arch)
    crop = _choose_crop(opt)

    data = _read_data(opt, initial)
    opt = _resolve_task(opt, data, initial)
    pixel_range = _choose_pixel_range(opt, data, initial)
    data = data.with_pixel_range(pixel_range)
    if not (opt.evaluate_only or resumed) and crop == "resized" and _should_fit_long_images(opt, data.train):
        crop = "fit"
    opt = recipes.apply_data_defaults(opt, data, crop, comm.size, resumed)

    given, asked_batch = opt.given, [args.batch_size, args.batch_size_per_gpu]
    opt = opt.replaced(
        num_classes=len(data.classes),
        crop=crop,
        val_image_size=opt.val_image_size or opt.input_image_size,
        pixel_range=list(pixel_range) if pixel_range else None,
        precision=choose_precision(opt, comm.device),
        backend=comm.backend,
        ranks=comm.size,
        images=data.sizes,
    )
    if resumed and is_under_torchrun() and resumed.options.get("asked_batch") == asked_batch:
        # torchrun may have changed the number of ranks. Keep the batch, and the part of it that batch norm sees.
        opt = _resolve_batch(
            opt, resumed.options["batch_size"], None if opt.sync_bn else resumed.options["most_at_once"]
        )
    else:
        opt = _resolve_batch(opt, opt.batch_size_per_gpu * comm.size if opt.batch_size_per_gpu else opt.batch_size)
    opt = opt.replaced(asked_batch=asked_batch)
    if resumed:
        check_resume(resumed, opt, data.classes, given)
    return opt, data


def checkpoint_metadata(opt: Options, data: DataSplits) -> Metadata:
    return Metadata(
        classes=data.classes,
        architecture=opt.to_dataclass(Architecture).self_contained(),
        preprocessing=opt.to_dataclass(Preprocessing),
        precision=opt.precision,
        options=dict(vars(opt)),
        history=data.history,
    )


def write_options(opt: Options, run_dir: RunDir) -> None:
    if run_dir.is_options_file(opt.config_file):
        log.info("%s is this run's --config, so it is left unchanged.", run_dir / OPTIONS)
    else:
        write_text(run_dir / OPTIONS, options_yaml(vars(opt), opt.given))


# Data


def _read_data(opt: Options, initial: InitialFiles) -> DataSplits:
    history, checkpoint = data_history(initial, opt), initial.checkpoint
    if opt.evaluate_only and checkpoint:
        run = RunDataInfo(checkpoint.options["data_dir"], checkpoint.classes, checkpoint.options["cv_id"] or 0)
        data = evaluation_data(opt, history, run)
    elif opt.evaluate_only:
        classes = initial.export.classes if initial.export else None if opt.classes else hub_classes(opt.arch)
        data = evaluation_data(opt, history, RunDataInfo(None, classes, 0) if classes else None)
    else:
        data = training_data(opt, history)
        if initial.other_fold and history.assignment and not initial.is_resume:
            digests = np.concatenate([data.train.digests, data.val.digests])
            if np.isin(digests, history.assignment.digests).mean() < 0.5:
                raise UserError(
                    f"{initial.other_fold.file} is a fold of a different experiment, on other images. "
                    "Use a new --save_dir."
                )
    data = data.with_outputs(_count_outputs(opt, data.classes))
    has_unnamed_teacher_logits = initial.teacher and not initial.teacher.metadata and opt.teacher_logit_weight
    if (
        has_unnamed_teacher_logits
        and data.has_ambiguous_class_order
        and opt.dataset != "imagenet"
        and not initial.is_resume
    ):
        raise class_order_error(data.classes, "the teacher's")
    return data


def _count_outputs(opt: Options, classes: list[str]) -> int:
    outputs = opt.num_classes or len(classes)
    if outputs < len(classes):
        source = "--num_classes is" if "num_classes" in opt.given else "the weights are for"
        raise UserError(
            f"the data has {len(classes)} classes, but {source} {outputs}, so {classes[outputs]!r} "
            "would have no output. Remove --num_classes, or check --data_dir."
        )
    if outputs > len(classes) and opt.evaluate_only and "num_classes" not in opt.given:
        raise UserError(
            f"the weights are for {outputs} classes and the data has {len(classes)}. "
            "For ImageNet's WordNet folders, pass --dataset imagenet. For other classes, fine-tune first."
        )
    return outputs


def _resolve_task(opt: Options, data: DataSplits, initial: InitialFiles) -> Options:
    """Choose the task and --best_metric. A multi-label pack needs no --multi_label, because it records that."""
    opt = opt.replaced(multi_label=data.multi_label)
    task, metadata = get_task(vars(opt)), initial.checkpoint or initial.export
    if opt.evaluate_only and metadata and metadata.task is not task:
        raise UserError(f"the weights are from a {metadata.task.name} model, but the data is {task.name}.")
    opt = opt.with_defaults({"best_metric": task.main_metric})
    if opt.best_metric not in task.metrics:
        raise UserError(
            f"there is no --best_metric {opt.best_metric} for {task.name} data. Choose from {', '.join(task.metrics)}."
        )
    task.check_evaluable(data.splits, opt.best_metric)
    return opt


def _choose_pixel_range(opt: Options, data: DataSplits, initial: InitialFiles) -> PixelRange | None:
    if "pixel_range" in opt.given and all(split.has_only_8_bits() for split in data.splits.values()):
        raise UserError("--pixel_range has no effect, because no image has more than 8 bits. Remove the flag.")
    if opt.pixel_range:
        return PixelRange(*opt.pixel_range)
    same_model = initial.checkpoint if opt.evaluate_only else initial.resumed
    has_16_bit_scale = data.has_16_bit_scale or (same_model is not None and same_model.has_16_bit_scale)
    return pixel_range_of(list(data.splits.values()), has_16_bit_scale)


# Cropping


def _resized_crop_flags(opt: Options) -> list[str]:
    """The given flags that need --crop resized. `--input_image_crop 1` works with every crop."""
    given = [name for name in RESIZED_CROP_FLAGS if name in opt.given]
    return [name for name in given if name != "input_image_crop" or opt.input_image_crop != 1]


def _choose_crop(opt: Options) -> str:
    size, flags = Size.of(opt.input_image_size), _resized_crop_flags(opt)
    first_size = size.scaled_to(opt.progressive_resize or opt.input_image_size)
    if first_size.height > size.height or first_size.width > size.width:
        raise UserError(f"--progressive_resize is above the full size of {size} px. Lower it.")
    if opt.crop == "auto":
        return "pad" if max(size) <= SMALL_IMAGE and not flags else "resized"
    if opt.crop != "resized" and flags:
        raise UserError(f"--{flags[0]} needs --crop resized, but the weights use {opt.crop}. Add --crop resized.")
    return opt.crop


def _should_fit_long_images(opt: Options, images: Split) -> bool:
    """Whether a default crop would lose at least half of a typical image, because of its aspect ratio alone."""
    if _resized_crop_flags(opt) or ("crop" in opt.given and opt.crop != "auto"):
        return False
    ratios = [size.aspect / Size.of(opt.input_image_size).aspect for size in sampled_sizes(images)]
    kept = statistics.median([min(ratio, 1 / ratio) for ratio in ratios] or [1])
    if kept <= 0.5:
        log.info(
            "Chosen: --crop fit, because a crop to the input's shape would keep only %.0f%% of a typical image. "
            "To avoid padding, pass --input_image_size HEIGHTxWIDTH in the shape of the images.",
            100 * kept,
        )
    return kept <= 0.5


# Batch size and learning rate


def _resolve_batch(opt: Options, batch_size: int, max_micro_batch: int | None = None) -> Options:
    """Set the values that follow from `batch_size`, which is over all ranks.

    `micro_batch` is the images in one forward pass on one rank, and `most_at_once` the most that are known to fit in
    memory. `effective_batch` is the images in one optimizer update.
    """
    per_rank = ceil_div(batch_size, opt.ranks)
    micro_batch = min(per_rank, ceil_div(opt.images["val" if opt.evaluate_only else "train"], opt.ranks))
    if max_micro_batch:
        micro_batch = ceil_div(micro_batch, ceil_div(micro_batch, max_micro_batch))
    if not opt.evaluate_only:
        micro_batch = max(micro_batch, MIN_TRAINING_BATCH)
    effective_batch = batch_size * opt.batches_per_allreduce
    values: dict[str, Any] = {}
    if "lr" not in (*opt.given, *opt.chosen):
        values["lr"] = _default_lr(opt, effective_batch)
    if "target_lr" not in opt.given:
        values["target_lr"] = opt.target_lr_per_256 * effective_batch / 256
    return opt.replaced(
        **values,
        batch_size=batch_size,
        batch_size_per_gpu=per_rank,
        micro_batch=micro_batch,
        most_at_once=max_micro_batch or micro_batch,
        effective_batch=effective_batch,
    )


def _default_lr(opt: Options, effective_batch: int) -> float:
    if "lr_per_256" in opt.given or any(name in opt.optimizer for name in SGD_FAMILY):
        return opt.lr_per_256 * effective_batch / 256
    return next((lr for name, lr in ADAPTIVE_LRS.items() if name in opt.optimizer), OTHER_ADAPTIVE_LR)


def resolve_auto_batch_size(opt: Options, resumed: Checkpoint | None, dry_run: DryRun) -> Options:
    """Split a given batch size into micro-batches that fit in memory, or else choose the largest that fits."""
    # Free memory changes from day to day, but a resumed run's batches must not.
    max_micro_batch = resumed.options["micro_batch"] if resumed else dry_run.max_batch_size()
    if "batch_size" in opt.given or "batch_size_per_gpu" in opt.given:
        batch_size = opt.batch_size
    elif resumed:
        batch_size = resumed.options["batch_size"]
    else:
        wanted = min(max_micro_batch, MAX_AUTO_BATCH, opt.images["train"] // (MIN_UPDATES_PER_EPOCH * opt.ranks))
        batch_size = min(max_micro_batch, smart_round(wanted)) * opt.ranks
    return _resolve_batch(opt, batch_size, max_micro_batch)
