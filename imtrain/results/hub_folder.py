"""A checkpoint as a folder that `timm.create_model("local-dir:FOLDER", pretrained=True)` opens."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from imtrain.models.model_files import LOCAL_DIR, names_python_file
from imtrain.models.probing import probe_images
from imtrain.models.timm_models import HUB_WEIGHTS, TIMM, find_timm_model, size_arguments
from imtrain.results.checkpoint import Checkpoint
from imtrain.results.exports import safetensors_bytes
from imtrain.system.errors import UserError, first_line
from imtrain.system.files import new_folder, write_text

KEPT_FROM_TIMM = ("fixed_input_size", "first_conv", "classifier", "license")


def _not_in_timm(arch: str, reason: str) -> UserError:
    return UserError(f"timm cannot rebuild {arch}: {reason}. Export to .safetensors or .onnx, or train a timm: model.")


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    import timm

    architecture, preprocessing = checkpoint.architecture, checkpoint.preprocessing
    name = architecture.arch.removeprefix(TIMM)
    if names_python_file(name) or not timm.is_model(name):  # timm has torchvision's ResNets, for example.
        raise _not_in_timm(architecture.arch, "it has no such model")
    registered = find_timm_model(TIMM + name).config
    arguments = size_arguments(registered, preprocessing.size) | architecture.model_kwargs
    return {
        "architecture": name.partition(".")[0],
        "num_classes": len(checkpoint.classes),
        "label_names": checkpoint.classes,
        "multi_label": checkpoint.multi_label,
        "model_args": arguments | ({"bn_eps": architecture.bn_eps} if architecture.bn_eps else {}),
        "pretrained_cfg": {
            **{key: registered[key] for key in KEPT_FROM_TIMM},
            "num_classes": len(checkpoint.classes),
            "input_size": [3, *preprocessing.val_size],
            **preprocessing.view_mode._asdict(),
            "interpolation": preprocessing.interpolation,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
        },
    }


def _check_same_logits(folder: Path, model: nn.Module, checkpoint: Checkpoint) -> None:
    import timm

    arch, images = checkpoint.architecture.arch, probe_images(model, checkpoint.preprocessing.val_size)
    try:
        logits = timm.create_model(f"{LOCAL_DIR.removeprefix(TIMM)}{folder}", pretrained=True).eval()(images)
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
        raise _not_in_timm(arch, first_line(error).rstrip(":.")) from error
    if not torch.allclose(logits, model(images), rtol=1e-3, atol=1e-3):
        raise _not_in_timm(arch, "its model of that name gives other logits")


@torch.no_grad()
def write_hub_folder(checkpoint: Checkpoint, out: Path) -> None:
    """It appears only once timm has opened it and given the checkpoint's logits."""
    config = _config(checkpoint)
    with new_folder(out) as folder:
        write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
        (folder / HUB_WEIGHTS).write_bytes(safetensors_bytes(checkpoint))
        _check_same_logits(folder, checkpoint.build_model(None), checkpoint)
