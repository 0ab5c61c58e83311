"""Models from timm and torchvision, and the preprocessing of their pretrained weights."""

import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from imtrain.models.cifar import BLOCKS_PER_STAGE
from imtrain.models.inspect import find_head
from imtrain.models.user_file import LOCAL_DIR, is_model_file
from imtrain.system.errors import UserError, first_line, suggestion
from imtrain.system.sizes import Size

TIMM = "timm:"
HF_HUB = ("timm:hf-hub:", "timm:hf_hub:")
HUB_WEIGHTS = "model.safetensors"


def pretrained_settings(arch: str) -> dict[str, Any]:
    """Return the number of classes and the preprocessing of an architecture's pretrained weights, by flag name."""
    if arch.startswith(TIMM):
        if settings := timm_settings(arch):
            return settings
    elif arch not in BLOCKS_PER_STAGE and not is_model_file(arch):
        return _torchvision_settings(arch)
    raise UserError(f"{arch} has no published weights. Pass a weights file instead of the pretrained flag.")


# timm: `timm:NAME`, or a model in hub format, `timm:hf-hub:OWNER/NAME` or `timm:local-dir:FOLDER`


class TimmModel(NamedTuple):
    """What is needed to create a timm model."""

    name: str
    """The name in timm's registry."""
    config: dict[str, Any]
    """timm's `pretrained_cfg`."""
    arguments: dict[str, Any]


def is_from_hub(arch: str) -> bool:
    return arch.startswith((*HF_HUB, LOCAL_DIR))


def has_pretrained_tag(arch: str) -> bool:
    """Return whether the name selects specific pretrained weights, as `timm:resnet18.a1_in1k` does."""
    return is_from_hub(arch) or (arch.startswith(TIMM) and "." in arch)


def local_weights(arch: str | None) -> Path | None:
    """Return the weights file of a `timm:local-dir:` model, if there is one."""
    file = Path(arch.removeprefix(LOCAL_DIR), HUB_WEIGHTS) if arch and arch.startswith(LOCAL_DIR) else None
    return file if file and file.exists() else None


@functools.cache
def _download_config(repository: str) -> Any:
    from timm.models import load_model_config_from_hf

    return load_model_config_from_hf(repository)


def _read_hub_config(arch: str) -> TimmModel:
    from timm.models._hub import load_model_config_from_path

    location = arch.split(":", 2)[2]
    try:
        read = _download_config if arch.startswith(HF_HUB) else load_model_config_from_path
        config, name, arguments = read(location)
    except KeyError as error:
        raise UserError(f"{location} is not a timm model: its config.json lacks {error}. Use a model file.") from error
    except Exception as error:  # The hub client raises many exception types.
        raise UserError(f"cannot read the config.json of {location}: {first_line(error)}. Check the name.") from error
    return TimmModel(name, config, {key: value for key, value in arguments.items() if key != "img_size"})


def find_timm_model(arch: str) -> TimmModel:
    """Look up an --arch value in timm's registry or on the hub."""
    import timm

    name, config, arguments = _read_hub_config(arch) if is_from_hub(arch) else (arch.removeprefix(TIMM), {}, {})
    if not timm.is_model(name):
        raise UserError(f"timm has no architecture {name}.{suggestion(name, timm.list_models())}")
    try:
        registered = None if config else timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        choices = ", ".join(timm.list_pretrained(name.split(".")[0] + ".*"))
        raise UserError(f"timm has no pretrained weights named {name}. Choose from: {choices}.") from error
    return TimmModel(name, vars(registered or timm.models.PretrainedCfg()) | config, arguments)


def size_arguments(config: dict[str, Any], size: Size) -> dict[str, Any]:
    """Return the `img_size` argument for models that need one, such as ViTs."""
    side = size.height if size.height == size.width else tuple(size)
    return {"img_size": side} if config["fixed_input_size"] else {}


def build_timm(arch: str, num_classes: int, size: Size, pretrained: bool, arguments: dict[str, Any]) -> nn.Module:
    import timm

    arguments = size_arguments(find_timm_model(arch).config, size) | arguments
    return timm.create_model(arch.removeprefix(TIMM), pretrained, num_classes=num_classes, **arguments)


def timm_settings(arch: str) -> dict[str, Any] | None:
    """Return the settings of a timm model's pretrained weights by flag name, or None if it has no such weights."""
    config = find_timm_model(arch).config
    if not (config["url"] or config["file"] or config["hf_hub_id"]):
        return None
    channels, height, width = config["input_size"]
    if channels != 3:
        raise UserError(f"{arch} expects {channels} channels, but imtrain loads images as RGB. Choose other weights.")
    settings = {
        "num_classes": config["num_classes"],
        "input_image_size": Size(height, width).plain,
        "input_image_crop": config["crop_pct"],
        "crop_mode": config["crop_mode"],
        "interpolation": config["interpolation"],
        "mean": list(config["mean"]),
        "std": list(config["std"]),
    }
    return settings | {"crop": "resized"} if is_from_hub(arch) else settings


def hub_classes(arch: str) -> list[str] | None:
    """Return the class names in a hub model's config.json, if it has them."""
    names = find_timm_model(arch).config["label_names"] if is_from_hub(arch) else None
    return list(map(str, names)) if isinstance(names, list) else None


def adapt_with_timm(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Apply timm's checkpoint filter, which renames keys and resizes position embeddings. Return None if it fails."""
    module = sys.modules.get(type(model).__module__)
    adapt = getattr(module, "checkpoint_filter_fn", None) or getattr(module, "_checkpoint_filter_fn", None)
    if adapt is None or not type(model).__module__.startswith("timm."):
        return None
    try:
        adapted = adapt(dict(state), model)
    except (RuntimeError, LookupError, ValueError, AssertionError, AttributeError):  # The state is for another model.
        return None
    # timm also resizes patch embeddings, which would let a ViT with another patch size pass for this model.
    kernels = [name for name, value in state.items() if name.endswith("weight") and value.ndim == 4]
    return None if any(adapted.get(name, state[name]).shape != state[name].shape for name in kernels) else adapted


# torchvision


def torchvision_builder(arch: str) -> Any:
    """Return torchvision's constructor for an architecture."""
    import torchvision.models

    known = torchvision.models.list_models(torchvision.models)
    if arch not in known:
        raise UserError(
            f"unknown architecture {arch}.{suggestion(arch, [*known, *BLOCKS_PER_STAGE])} "
            "Use a torchvision name, timm:NAME, cifar_resnet20, cifar_resnet56 or file.py:Name."
        )
    return torchvision.models.get_model_builder(arch)


def build_torchvision(
    arch: str, num_classes: int, size: Size, pretrained: bool, arguments: dict[str, Any]
) -> nn.Module:
    build = torchvision_builder(arch)
    has_aux_heads = arch in ("googlenet", "inception_v3")
    if has_aux_heads:
        # Pretrained weights turn transform_input on, and a checkpoint must rebuild the same network without them.
        arguments = {"transform_input": True, "init_weights": not pretrained} | arguments
    if pretrained:
        model = build(weights="DEFAULT", **arguments)
        _resize_head(model, num_classes)
    else:
        if arch.startswith("vit_"):
            arguments = {"image_size": size.height} | arguments
        model = build(num_classes=num_classes, **arguments)
    if has_aux_heads:
        model.aux_logits = False
        model.aux1 = model.aux2 = model.AuxLogits = None
    return model


def _resize_head(model: nn.Module, num_classes: int) -> None:
    name, head = find_head(model).popitem()
    if isinstance(head, nn.Linear) and head.out_features != num_classes:
        model.set_submodule(name, nn.Linear(head.in_features, num_classes))
    elif isinstance(head, nn.Conv2d) and head.out_channels != num_classes:
        model.set_submodule(name, nn.Conv2d(head.in_channels, num_classes, 1))


def _torchvision_settings(arch: str) -> dict[str, Any]:
    import torchvision.models

    weights = torchvision.models.get_model_weights(torchvision_builder(arch)).DEFAULT
    transform = weights.transforms()
    size, resized = transform.crop_size[0], transform.resize_size[0]
    return {
        "num_classes": len(weights.meta["categories"]),
        "input_image_size": size,
        # The epsilon makes floor(size / crop) equal torchvision's resize size despite rounding errors.
        "input_image_crop": min(1, size / (resized + 1e-6)),
        "interpolation": getattr(transform.interpolation, "value", transform.interpolation),
        "mean": list(transform.mean),
        "std": list(transform.std),
    }
