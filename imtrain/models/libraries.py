"""Models from timm and torchvision, and the preprocessing of their pretrained weights."""

import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from imtrain.models.cifar import BLOCKS_PER_STAGE
from imtrain.models.inspect import TensorRef, last_weighted_layer
from imtrain.models.user_file import LOCAL_DIR, names_python_file
from imtrain.system.errors import UserError, first_line, suggestion
from imtrain.system.sizes import Size

# timm's models, by a name of its own or from a hub folder: `timm:hf-hub:OWNER/NAME` or `timm:local-dir:FOLDER`.


TIMM = "timm:"
HF_HUB = ("timm:hf-hub:", "timm:hf_hub:")
HUB_WEIGHTS = "model.safetensors"


class TimmModel(NamedTuple):
    name: str
    """In timm's registry."""
    config: dict[str, Any]
    """timm's `pretrained_cfg`."""
    arguments: dict[str, Any]


def is_from_hub(arch: str) -> bool:
    return arch.startswith((*HF_HUB, LOCAL_DIR))


def names_weights(arch: str) -> bool:
    """Whether the name says which published weights are meant, as `timm:resnet18.a1_in1k` does."""
    return is_from_hub(arch) or (arch.startswith(TIMM) and "." in arch)


def local_weights(arch: str | None) -> Path | None:
    file = Path(arch.removeprefix(LOCAL_DIR), HUB_WEIGHTS) if arch and arch.startswith(LOCAL_DIR) else None
    return file if file and file.exists() else None


@functools.cache
def _downloaded_config(repository: str) -> Any:
    from timm.models import load_model_config_from_hf

    return load_model_config_from_hf(repository)


def _from_hub(arch: str) -> TimmModel:
    from timm.models._hub import load_model_config_from_path

    place = arch.split(":", 2)[2]
    try:
        read = _downloaded_config if arch.startswith(HF_HUB) else load_model_config_from_path
        config, name, arguments = read(place)
    except KeyError as error:
        raise UserError(f"{place} is no model of timm: its config.json lacks {error}. Use a model file.") from error
    except Exception as error:  # The hub's client raises many kinds.
        raise UserError(f"cannot read the config.json of {place}: {first_line(error)}. Check the name.") from error
    return TimmModel(name, config, {key: value for key, value in arguments.items() if key != "img_size"})


def find_timm_model(arch: str) -> TimmModel:
    import timm

    name, config, arguments = _from_hub(arch) if is_from_hub(arch) else (arch.removeprefix(TIMM), {}, {})
    if not timm.is_model(name):
        raise UserError(f"timm has no architecture {name}.{suggestion(name, timm.list_models())}")
    try:
        registered = None if config else timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(name.split(".")[0] + ".*"))
        raise UserError(f"timm has no weights {name}. Choose from: {tags}.") from error
    return TimmModel(name, vars(registered or timm.models.PretrainedCfg()) | config, arguments)


def size_arguments(config: dict[str, Any], size: Size) -> dict[str, Any]:
    """Only some models, such as ViTs, must be told the size."""
    side = size.height if size.height == size.width else tuple(size)
    return {"img_size": side} if config["fixed_input_size"] else {}


def build_timm(arch: str, num_classes: int, size: Size, pretrained: bool, arguments: dict[str, Any]) -> nn.Module:
    import timm

    arguments = size_arguments(find_timm_model(arch).config, size) | arguments
    return timm.create_model(arch.removeprefix(TIMM), pretrained, num_classes=num_classes, **arguments)


def timm_settings(arch: str) -> dict[str, Any] | None:
    """By flag name. None for a model without published weights."""
    config = find_timm_model(arch).config
    if not (config["url"] or config["file"] or config["hf_hub_id"]):
        return None
    channels, height, width = config["input_size"]
    if channels != 3:
        raise UserError(f"{arch} takes images of {channels} channels, and imtrain gives three. Choose other weights.")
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
    names = find_timm_model(arch).config["label_names"] if is_from_hub(arch) else None
    return list(map(str, names)) if isinstance(names, list) else None


def adapted_by_timm(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """As timm loads a published file: with its authors' names translated, and position embeddings resampled."""
    module = sys.modules.get(type(model).__module__)
    adapt = getattr(module, "checkpoint_filter_fn", None) or getattr(module, "_checkpoint_filter_fn", None)
    if adapt is None or not type(model).__module__.startswith("timm."):
        return None
    try:
        adapted = adapt(dict(state), model)
    except (RuntimeError, LookupError, ValueError, AssertionError, AttributeError):  # They are not of this model.
        return None
    # timm would resample the patches too, and so take a ViT with other patches for this one.
    kernels = [name for name, value in state.items() if name.endswith("weight") and value.ndim == 4]
    return None if any(adapted.get(name, state[name]).shape != state[name].shape for name in kernels) else adapted


# torchvision's models, and what is known about published weights.


def torchvision_builder(arch: str) -> Any:
    import torchvision.models

    known = torchvision.models.list_models(torchvision.models)
    if arch not in known:
        raise UserError(
            f"unknown architecture {arch}.{suggestion(arch, [*known, *BLOCKS_PER_STAGE])} "
            "Give a torchvision name, timm:NAME, cifar_resnet20, cifar_resnet56 or file.py:Name."
        )
    return torchvision.models.get_model_builder(arch)


def build_torchvision(
    arch: str, num_classes: int, size: Size, pretrained: bool, arguments: dict[str, Any]
) -> nn.Module:
    build = torchvision_builder(arch)
    has_side_heads = arch in ("googlenet", "inception_v3")
    if has_side_heads:
        # Their pretrained weights switch these on, and a checkpoint must rebuild the same network without them.
        arguments = {"transform_input": True, "init_weights": not pretrained} | arguments
    if pretrained:
        model = build(weights="DEFAULT", **arguments)
        _resize_head(model, num_classes)
    else:
        if arch.startswith("vit_"):
            arguments = {"image_size": size.height} | arguments
        model = build(num_classes=num_classes, **arguments)
    if has_side_heads:
        model.aux_logits = False
        model.aux1 = model.aux2 = model.AuxLogits = None
    return model


def _resize_head(model: nn.Module, num_classes: int) -> None:
    name = last_weighted_layer(model)
    assert name is not None
    head, (parent, attribute) = model.get_submodule(name), TensorRef.of(model, name)
    if isinstance(head, nn.Linear) and head.out_features != num_classes:
        setattr(parent, attribute, nn.Linear(head.in_features, num_classes))
    elif isinstance(head, nn.Conv2d) and head.out_channels != num_classes:
        setattr(parent, attribute, nn.Conv2d(head.in_channels, num_classes, 1))


def published_settings(arch: str) -> dict[str, Any]:
    """The class count and preprocessing of an architecture's published weights, by flag name."""
    if arch.startswith(TIMM):
        if settings := timm_settings(arch):
            return settings
    elif arch not in BLOCKS_PER_STAGE and not names_python_file(arch):
        return _torchvision_settings(arch)
    raise UserError(f"{arch} has no published weights. Give a file of weights in place of the pretrained flag.")


def _torchvision_settings(arch: str) -> dict[str, Any]:
    import torchvision.models

    weights = torchvision.models.get_model_weights(torchvision_builder(arch)).DEFAULT
    view = weights.transforms()
    size, resized = view.crop_size[0], view.resize_size[0]
    return {
        "num_classes": len(weights.meta["categories"]),
        "input_image_size": size,
        # A hair less, so that rounding size / crop down gives the published side again.
        "input_image_crop": min(1, size / (resized + 1e-6)),
        "interpolation": getattr(view.interpolation, "value", view.interpolation),
        "mean": list(view.mean),
        "std": list(view.std),
    }
