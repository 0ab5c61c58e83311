"""timm's models, by a name of its own or from a hub folder: `timm:hf-hub:OWNER/NAME` or `timm:local-dir:FOLDER`."""

import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from imtrain.models.model_files import LOCAL_DIR
from imtrain.system.errors import UserError, first_line, suggestion
from imtrain.system.sizes import Size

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
