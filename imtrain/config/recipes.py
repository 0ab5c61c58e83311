"""The options that fine-tuning chooses where the user has left them open. docs/fine-tuning.md has the reasons.

Some follow from the data, and are chosen with the plan. The others are chosen once the weights are loaded.
"""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from imtrain.config.options import Options
from imtrain.data.readers.load import DataSplits
from imtrain.models.build import Built
from imtrain.models.inspect import find_stages, head_gives_the_logits
from imtrain.results.checkpoint import Checkpoint
from imtrain.system.errors import UserError
from imtrain.system.sizes import Size

RECIPE_OPTIONS = (
    *("optimizer", "lr", "head_lr_scale", "weight_decay", "batch_size", "epochs", "warmup", "val_freq"),
    *("freeze", "zero_head", "crop_scale", "input_image_crop", "label_smoothing", "label_smoothing_eps"),
)
LOWEST_SGD_LR = 0.01  # AdamW would wreck most models at a learning rate from here on.
TUNED_BATCH, TUNED_IMAGES = 32, 1000
# By the number of training images: several updates in an epoch, and large batches only where they leave hundreds.
BATCHES = ((100, 8), (200, 16), (20_000, 32), (100_000, 64), (math.inf, 128))
MIN_BATCH_PER_RANK = 8  # For batch norm.
EPOCHS = 7
# AdamW's peak rate. Batch norm makes a layer indifferent to the scale of its weights, so there it is a share of them.
RATE_PER_WEIGHT, RATE_WITHOUT_BATCH_NORM, HEAD_RATE = 0.025, 2e-4, 8e-3
SGD_RATE, TAG_RATE = 0.005, 0.004


def fine_tunes(opt: Options, resumed: Checkpoint | None) -> bool:
    if opt.recipe != "auto" or opt.evaluate_only:
        return opt.recipe == "finetune" and not opt.evaluate_only
    if resumed and "recipe" in resumed.options:
        return resumed.options["recipe"] == "finetune"
    if resumed:  # Of format 1. If it began from weights, it keeps its values too.
        return bool(resumed.options["pretrained"] or resumed.options["load_parameters_from"])
    return bool(opt.pretrained or opt.load_parameters_from)


def _open(opt: Options, values: Mapping[str, Any]) -> dict[str, Any]:
    """Less what the user has given, in that way or in another."""
    other_ways = {"lr": ["lr_per_256"], "batch_size": ["batch_size_per_gpu", "auto_batch_size"]}
    taken = [name for name in values if name in opt.given or set(other_ways.get(name, ())) & set(opt.given)]
    return {name: value for name, value in values.items() if name not in taken}


def kept_from(resumed: Checkpoint, opt: Options) -> dict[str, Any]:
    """A resumed run keeps its values, whatever has become of the data and of these rules."""
    return _open(opt, {name: resumed.options[name] for name in RECIPE_OPTIONS if name in resumed.options})


def _adamw_unless_given(opt: Options) -> dict[str, Any]:
    """No other flag changes the optimizer. One that makes sense only for SGD is refused."""
    if "optimizer" in opt.given:
        return {"weight_decay": 0.01} if opt.optimizer == "adamw" else {}
    for_sgd = [
        f"--{name}" for name in ("momentum", "nesterov") if name in opt.given and getattr(opt, name) is not False
    ]
    for_sgd += ["--apex_opt_level O3"] if opt.apex and opt.apex_opt_level == "O3" else []
    if for_sgd:
        raise UserError(f"{for_sgd[0]} is for SGD, and this run would use AdamW. Add --optimizer sgd, or drop it.")
    for name in "lr", "lr_per_256":
        if name in opt.given and getattr(opt, name) >= LOWEST_SGD_LR:
            raise UserError(
                f"--{name} {getattr(opt, name):g} looks like a learning rate for SGD, and this run would use AdamW. "
                "Say which you mean: add --optimizer sgd or --optimizer adamw."
            )
    return {"optimizer": "adamw", "weight_decay": 0.01}


def check_optimizer(opt: Options, resumed: Checkpoint | None) -> None:
    """Before the data is read."""
    if not resumed and not opt.evaluate_only and (opt.recipe == "finetune" or opt.multi_label):
        _adamw_unless_given(opt)


def chosen_for_tags(opt: Options, resumed: Checkpoint | None) -> dict[str, Any]:
    """From scratch. The loss is a mean over the classes, whose small gradients leave SGD's default rate far too low."""
    if not opt.multi_label or opt.evaluate_only:
        return {}
    if resumed:
        return _open(opt, {name: resumed.options[name] for name in ("optimizer", "lr", "weight_decay")})
    adamw = _adamw_unless_given(opt)
    return _open(opt, adamw | {"lr": TAG_RATE}) if adamw else {}


def chosen_for_data(opt: Options, data: DataSplits, crop: str, ranks: int) -> dict[str, Any]:
    images, val_images, classes = len(data.train), len(data.val), len(data.classes)
    values = _adamw_unless_given(opt)
    batch = next(batch for most_images, batch in BATCHES if images < most_images)
    values["batch_size"] = max(batch, MIN_BATCH_PER_RANK * ranks)

    stages = [int(epoch) + 1 for epoch in (opt.lr_stage_list or "0").split(",")]
    wanted = EPOCHS if images >= 100 else 2 * EPOCHS
    values["epochs"] = max(wanted, math.ceil(2 * opt.warmup), opt.start_epoch + 1, *stages)
    epochs = opt.epochs if "epochs" in opt.given else values["epochs"]
    values["warmup"] = round(epochs / 10, 2)
    # Scoring an image costs about a third of training on one. This keeps it to about a fifteenth of the run.
    if not opt.early_stop:
        values["val_freq"] = min(epochs, math.ceil(15 * val_images / (3 * images)))

    if crop == "resized" and not opt.no_data_augment:
        values |= {"crop_scale": [0.7, 1.0], "input_image_crop": 1.0}
    if (
        not (opt.bce_loss or opt.multi_label) and "label_smoothing" not in opt.given
    ):  # As much as 0.1 is in torch and timm.
        values |= {"label_smoothing": True, "label_smoothing_eps": _rounded(0.1 * (classes - 1) / classes)}
    return _open(opt, values)


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) for layer in model.modules())


def chosen_for_layers(opt: Options, built: Built, images: int) -> dict[str, Any]:
    _, stages, head = find_stages(built.model, opt.num_classes)
    values: dict[str, Any] = {}
    if head and len(stages) >= 4:
        # With few images, more of a CNN is best left as it is. A transformer loses too much by that.
        freezes_half = _has_batch_norm(built.model) and images < TUNED_IMAGES / 2
        values["freeze"] = str(len(stages) // (2 if freezes_half else 4))
    if built.has_new_head and "weight_init" not in opt.given:
        values["zero_head"] = head_gives_the_logits(built.model, opt.num_classes, Size.of(opt.input_image_size))
    return _open(opt, values)


def chosen_for_rates(opt: Options, built: Built, images: int, batch: int) -> dict[str, Any]:
    """Once the layers are frozen and the batch is final. Other optimizers keep their own default rates."""
    if opt.optimizer not in ("sgd", "adam", "adamw"):
        return {}
    if opt.optimizer == "sgd":
        return _open(opt, {"lr": _rounded(SGD_RATE * batch / TUNED_BATCH)})
    _, stages, head = find_stages(built.model, opt.num_classes)
    weights = [built.model.get_parameter(name) for stage in stages for name in stage]
    matrices = [weight.detach().float() for weight in weights if weight.requires_grad and weight.ndim > 1]
    sizes = [matrix.square().mean().sqrt().item() for matrix in matrices]
    if stages and not sizes:  # Only the head trains.
        rate = HEAD_RATE
    elif sizes and _has_batch_norm(built.model):
        rate = min(RATE_PER_WEIGHT * statistics.median(sizes), HEAD_RATE)
    else:
        rate = RATE_WITHOUT_BATCH_NORM
    values = {"lr": _rounded(rate * math.sqrt(min(1, images / TUNED_IMAGES) * batch / TUNED_BATCH))}
    if head and built.has_new_head and rate < HEAD_RATE:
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
