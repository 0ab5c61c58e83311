"""Recipes: defaults for the options that the user did not give. docs/fine-tuning.md explains their values.

The fine-tuning recipe chooses in three steps: from the data, then from the model's layers, and last the learning rate.
"""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from imtrain.config.options import RECIPE_OPTIONS, Options
from imtrain.data.readers.load import DataSplits
from imtrain.models.inspect import find_stages, head_outputs_logits
from imtrain.results.checkpoint import Checkpoint
from imtrain.system.errors import UserError
from imtrain.system.sizes import Size
from imtrain.tasks import get_task

LOWEST_SGD_LR = 0.01  # AdamW would wreck most models with a learning rate this high.
TUNED_BATCH, TUNED_IMAGES = 32, 1000  # The learning rates below were tuned at this batch size and data set size.
# (Fewer than this many training images, batch size): small data sets still get several updates per epoch.
BATCH_SIZES = ((100, 8), (200, 16), (20_000, 32), (100_000, 64), (math.inf, 128))
MIN_BATCH_PER_RANK = 8  # For batch norm.
EPOCHS = 7
# A layer before batch norm is invariant to the scale of its weights, so its learning rate follows their RMS.
LR_PER_WEIGHT_RMS, LR_WITHOUT_BATCH_NORM, HEAD_LR = 0.025, 2e-4, 8e-3
SGD_LR = 0.005
EQUIVALENT_FLAGS = {"lr": ["lr_per_256"], "batch_size": ["batch_size_per_gpu", "auto_batch_size"]}


def _apply(opt: Options, values: Mapping[str, Any]) -> Options:
    """Use each value unless the user gave that flag or an equivalent one."""
    given = set(opt.given)
    return opt.with_recipe({n: x for n, x in values.items() if given.isdisjoint([n, *EQUIVALENT_FLAGS.get(n, ())])})


def _rounded(value: float) -> float:
    """Round to the digits that the log prints, so that the printed flags reproduce the run."""
    return float(f"{value:.2g}")


def resolve_recipe(opt: Options, resumed: Checkpoint | None) -> Options:
    """Turn --recipe into `finetune` or `scratch`."""
    if opt.evaluate_only:
        return opt.replaced(recipe="scratch")
    if opt.recipe == "auto":
        for_new_run = "finetune" if opt.pretrained or opt.load_parameters_from else "scratch"
        opt = opt.replaced(recipe=resumed.options["recipe"] if resumed else for_new_run)
    if not resumed and (opt.recipe == "finetune" or get_task(vars(opt)).scratch_lr):
        _adamw_defaults(opt)  # This rejects flags that are meant for SGD before the data is read.
    return opt


def _adamw_defaults(opt: Options) -> dict[str, Any]:
    """Only --optimizer changes the optimizer. A flag that makes sense only for SGD is an error."""
    if "optimizer" in opt.given:
        return {"weight_decay": 0.01} if opt.optimizer == "adamw" else {}
    for_sgd = [f"--{n}" for n in ("momentum", "nesterov") if n in opt.given and getattr(opt, n) is not False]
    for_sgd += ["--apex_opt_level O3"] if opt.apex and opt.apex_opt_level == "O3" else []
    if for_sgd:
        raise UserError(f"{for_sgd[0]} is for SGD, but this run would use AdamW. Add --optimizer sgd, or remove it.")
    for name in "lr", "lr_per_256":
        if name in opt.given and getattr(opt, name) >= LOWEST_SGD_LR:
            raise UserError(
                f"--{name} {getattr(opt, name):g} looks like a learning rate for SGD, but this run would use AdamW. "
                "Add --optimizer sgd or --optimizer adamw."
            )
    return {"optimizer": "adamw", "weight_decay": 0.01}


def apply_data_defaults(opt: Options, data: DataSplits, crop: str, ranks: int, resumed: Checkpoint | None) -> Options:
    """Choose the options that depend on the data. A resumed run keeps its own, even if the data has changed."""
    is_fine_tuning, scratch_lr = opt.recipe == "finetune", get_task(vars(opt)).scratch_lr
    if opt.evaluate_only or not (is_fine_tuning or scratch_lr):
        return opt
    if resumed:
        names = RECIPE_OPTIONS if is_fine_tuning else ("optimizer", "lr", "weight_decay")
        return _apply(opt, {name: resumed.options[name] for name in names if name in resumed.options})
    values = _adamw_defaults(opt)
    if not is_fine_tuning:
        return _apply(opt, values | {"lr": scratch_lr}) if values else opt

    images, val_images, classes = len(data.train), len(data.val), len(data.classes)
    batch_size = next(batch_size for limit, batch_size in BATCH_SIZES if images < limit)
    values["batch_size"] = max(batch_size, MIN_BATCH_PER_RANK * ranks)

    decay_epochs = [int(epoch) + 1 for epoch in (opt.lr_stage_list or "0").split(",")]
    wanted_epochs = EPOCHS if images >= 100 else 2 * EPOCHS
    values["epochs"] = max(wanted_epochs, math.ceil(2 * opt.warmup), opt.start_epoch + 1, *decay_epochs)
    epochs = opt.epochs if "epochs" in opt.given else values["epochs"]
    values["warmup"] = round(epochs / 10, 2)
    # Evaluating an image costs about a third of training on one. This keeps validation near a fifteenth of the run.
    if not opt.early_stop:
        values["val_freq"] = min(epochs, math.ceil(15 * val_images / (3 * images)))

    if crop == "resized" and not opt.no_data_augment:
        values |= {"crop_scale": [0.7, 1.0], "input_image_crop": 1.0}
    if not (opt.bce_loss or opt.multi_label) and "label_smoothing" not in opt.given:
        # This equals a smoothing of 0.1 in torch and timm, where the true class gets a part of it too.
        values |= {"label_smoothing": True, "label_smoothing_eps": _rounded(0.1 * (classes - 1) / classes)}
    return _apply(opt, values)


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) for layer in model.modules())


def apply_layer_defaults(opt: Options, model: nn.Module, has_new_head: bool) -> Options:
    """For fine-tuning, choose --freeze and --zero_head."""
    _, stages, head = find_stages(model, opt.num_classes)
    values: dict[str, Any] = {}
    if head and len(stages) >= 4:
        # With few images, a CNN does best with more stages frozen. A transformer loses too much by that.
        freezes_half = _has_batch_norm(model) and opt.images["train"] < TUNED_IMAGES / 2
        values["freeze"] = str(len(stages) // (2 if freezes_half else 4))
    if has_new_head and "weight_init" not in opt.given:
        values["zero_head"] = head_outputs_logits(model, opt.num_classes, Size.of(opt.input_image_size))
    return _apply(opt, values)


def apply_lr_defaults(opt: Options, model: nn.Module, has_new_head: bool) -> Options:
    """For fine-tuning, choose --lr and --head_lr_scale. Call this once layers are frozen and the batch is final."""
    if opt.optimizer not in ("sgd", "adam", "adamw"):
        return opt
    images = opt.images["train"]
    batch_size = min(images, opt.effective_batch)
    if opt.optimizer == "sgd":
        return _apply(opt, {"lr": _rounded(SGD_LR * batch_size / TUNED_BATCH)})
    _, stages, head = find_stages(model, opt.num_classes)
    params = [model.get_parameter(name) for stage in stages for name in stage]
    matrices = [param.detach().float() for param in params if param.requires_grad and param.ndim > 1]
    rms_values = [matrix.square().mean().sqrt().item() for matrix in matrices]
    if stages and not rms_values:  # Only the head is trained.
        lr = HEAD_LR
    elif rms_values and _has_batch_norm(model):
        lr = min(LR_PER_WEIGHT_RMS * statistics.median(rms_values), HEAD_LR)
    else:
        lr = LR_WITHOUT_BATCH_NORM
    values = {"lr": _rounded(lr * math.sqrt(min(1, images / TUNED_IMAGES) * batch_size / TUNED_BATCH))}
    if head and has_new_head and lr < HEAD_LR:
        values["head_lr_scale"] = _rounded(HEAD_LR / lr)
    return _apply(opt, values)
