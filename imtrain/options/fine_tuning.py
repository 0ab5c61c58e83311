"""The options that fine-tuning chooses where the user has left them open. docs/fine-tuning.md has the reasons.

Some follow from the data, and are chosen with the plan. The others are chosen once the weights are loaded.
"""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from imtrain.data.sources.data import Data
from imtrain.models.stages import find_stages
from imtrain.options.parsed import Options
from imtrain.results.checkpoint import Checkpoint

RECIPE_OPTIONS = (
    *("optimizer", "lr", "head_lr_scale", "weight_decay", "batch_size", "epochs", "warmup", "val_freq"),
    *("freeze", "zero_head", "crop_scale", "input_image_crop", "label_smoothing", "label_smoothing_eps"),
)
SGD_FLAGS = ("lr", "lr_per_256", "momentum", "nesterov")  # Without --optimizer, these have always meant SGD.
TUNED_BATCH, TUNED_IMAGES = 32, 1000
# By the number of training images: several updates in an epoch, and large batches only where they leave hundreds.
BATCHES = ((100, 8), (200, 16), (20_000, 32), (100_000, 64), (math.inf, 128))
MIN_BATCH_PER_RANK = 8  # For batch norm.
EPOCHS = 8
# AdamW's peak rate. Batch norm makes a layer indifferent to the scale of its weights, so there it is a share of them.
RATE_PER_WEIGHT, RATE_WITHOUT_BATCH_NORM, HEAD_RATE = 0.025, 2e-4, 8e-3
SGD_RATE = 0.005


def fine_tunes(opt: Options, resumed: Checkpoint | None) -> bool:
    if opt.recipe != "auto" or opt.evaluate_only:
        return opt.recipe == "finetune" and not opt.evaluate_only
    if resumed:
        return resumed.options.get("recipe") == "finetune"
    return bool(opt.pretrained or opt.load_parameters_from)


def _open(opt: Options, values: Mapping[str, Any]) -> dict[str, Any]:
    """Less what the user has given, in that way or in another."""
    other_ways = {"lr": ["lr_per_256"], "batch_size": ["batch_size_per_gpu", "auto_batch_size"]}
    taken = [name for name in values if name in opt.given or set(other_ways.get(name, ())) & set(opt.given)]
    return {name: value for name, value in values.items() if name not in taken}


def kept_from(resumed: Checkpoint, opt: Options) -> dict[str, Any]:
    """A resumed run keeps its values, whatever has become of the data and of these rules."""
    return _open(opt, {name: resumed.options[name] for name in RECIPE_OPTIONS if name in resumed.options})


def chosen_for_data(opt: Options, data: Data, crop: str, ranks: int) -> dict[str, Any]:
    images, val_images, classes = len(data.train), len(data.val), len(data.classes)
    values: dict[str, Any] = {}
    if not set(SGD_FLAGS) & set(opt.given) and not (opt.apex and opt.apex_opt_level == "O3"):
        values["optimizer"] = "adamw"
    if "adamw" == (opt.optimizer if "optimizer" in opt.given else values.get("optimizer")):
        values["weight_decay"] = 0.01
    batch = next(batch for most_images, batch in BATCHES if images < most_images)
    values["batch_size"] = max(batch, MIN_BATCH_PER_RANK * ranks)

    stages = [int(epoch) + 1 for epoch in (opt.lr_stage_list or "0").split(",")]
    wanted = EPOCHS if images >= 100 else 2 * EPOCHS
    values["epochs"] = max(wanted, math.ceil(2 * opt.warmup), opt.start_epoch + 1, *stages)
    epochs = opt.epochs if "epochs" in opt.given else values["epochs"]
    values["warmup"] = round(epochs / 10, 2)
    # Scoring an image costs about a third of training on one. This keeps it to a tenth of the run.
    if not opt.early_stop:
        values["val_freq"] = min(epochs, math.ceil(10 * val_images / (3 * images)))

    if crop == "resized" and not opt.no_data_augment:
        values |= {"crop_scale": [0.7, 1.0], "input_image_crop": 1.0}
    if not opt.bce_loss and "label_smoothing" not in opt.given:  # As much as 0.1 is in torch and timm.
        values |= {"label_smoothing": True, "label_smoothing_eps": _rounded(0.1 * (classes - 1) / classes)}
    return _open(opt, values)


def chosen_for_model(opt: Options, model: nn.Module, has_new_head: bool, images: int, batch: int) -> dict[str, Any]:
    _, stages, head = find_stages(model, opt.num_classes)
    has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in model.modules())
    values: dict[str, Any] = {}
    if head and len(stages) >= 4:
        # With few images, more of a CNN is best left as it is. A transformer loses too much by that.
        freezes_half = has_batch_norm and images < TUNED_IMAGES / 2
        values["freeze"] = str(len(stages) // (2 if freezes_half else 4))
    if head and has_new_head and "weight_init" not in opt.given:
        values["zero_head"] = True

    size = min(1, math.sqrt(images / TUNED_IMAGES)) * math.sqrt(batch / TUNED_BATCH)
    frozen = opt.freeze if "freeze" in opt.given else values.get("freeze", "0")
    trained = [name for stage in stages[int(frozen) if frozen.isdigit() else 0 :] for name in stage]
    matrices = [weight for weight in map(model.get_parameter, trained) if weight.ndim > 1] or [*model.parameters()]
    typical_weight = statistics.median(weight.detach().square().mean().sqrt().item() for weight in matrices)
    rate = min(RATE_PER_WEIGHT * typical_weight, HEAD_RATE) if has_batch_norm else RATE_WITHOUT_BATCH_NORM
    if opt.freeze == "backbone":
        rate = HEAD_RATE
    if opt.optimizer == "sgd":
        values["lr"] = _rounded(SGD_RATE * batch / TUNED_BATCH)
    elif opt.optimizer in ("adam", "adamw"):
        values["lr"] = _rounded(rate * size)
        if head and has_new_head and rate < HEAD_RATE and _open(opt, {"lr": None}):
            values["head_lr_scale"] = _rounded(HEAD_RATE / rate)
    return _open(opt, values)


def _rounded(value: float) -> float:
    """To what the summary prints, so that the printed flags give the same run."""
    return float(f"{value:.2g}")


def as_flags(values: Mapping[str, Any]) -> str:
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no_{name}")
        else:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return " ".join(words)
