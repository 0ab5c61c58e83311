"""Work out how images are cropped, where the user and the weights have left that open."""

import dataclasses
import logging
import statistics

from imtrain.config.options import Options
from imtrain.data.dataset import sampled_sizes
from imtrain.data.readers.split import Split
from imtrain.data.transforms import SMALL_IMAGE, Preprocessing
from imtrain.system.errors import UserError
from imtrain.system.sizes import Size

log = logging.getLogger("imtrain")

RESIZED_CROP_FLAGS = ("input_image_crop", "crop_mode", "crop_scale", "crop_ratio")


def _flags_for_resized_crop(opt: Options) -> list[str]:
    """`--input_image_crop 1` goes with every crop."""
    given = [name for name in RESIZED_CROP_FLAGS if name in opt.given]
    return [name for name in given if name != "input_image_crop" or opt.input_image_crop != 1]


def plan_preprocessing(opt: Options) -> Preprocessing:
    crop, size, for_resized = opt.crop, Size.of(opt.input_image_size), _flags_for_resized_crop(opt)
    if crop == "auto":
        crop = "pad" if max(size) <= SMALL_IMAGE and not for_resized else "resized"
    elif crop != "resized" and for_resized:
        raise UserError(f"--{for_resized[0]} needs --crop resized, and the weights have {crop}. Add that flag.")
    first = size.scaled_to(opt.progressive_resize or opt.input_image_size)
    if first.height > size.height or first.width > size.width:
        raise UserError(f"--progressive_resize is above the full size of {size} px. Lower it.")
    val_image_size = opt.val_image_size or opt.input_image_size
    return dataclasses.replace(opt.to_dataclass(Preprocessing), crop=crop, val_image_size=val_image_size)


def fitted_if_long(preprocessing: Preprocessing, opt: Options, images: Split) -> Preprocessing:
    """With `fit` in place of a default crop whose shape alone would lose half of a typical image, or more."""
    if preprocessing.crop != "resized" or _flags_for_resized_crop(opt) or ("crop" in opt.given and opt.crop != "auto"):
        return preprocessing
    ratios = [size.aspect / preprocessing.size.aspect for size in sampled_sizes(images)]
    kept_share = statistics.median([min(ratio, 1 / ratio) for ratio in ratios] or [1])
    if kept_share > 0.5:
        return preprocessing
    log.info(
        "Chosen: --crop fit, as a crop to the input's shape would keep only %.0f%% of a typical image. "
        "--input_image_size HEIGHTxWIDTH in the images' shape spares the padding.",
        100 * kept_share,
    )
    return dataclasses.replace(preprocessing, crop="fit")
