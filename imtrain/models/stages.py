"""Divide any model into its stem, its stages and its head, for freezing and for rates that fall with depth."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from imtrain.models.probing import probe_images, watching
from imtrain.system.errors import UserError
from imtrain.system.sizes import Size

HOLDS_THE_STAGES = 0.8  # A part with more than this share of the weight tensors is a container, and no stage.


class Stages(NamedTuple):
    """The names of the weights in each part."""

    stem: list[str]
    stages: list[list[str]]
    """A ResNet has four. Each block of a transformer is one."""
    head: list[str]


def head_layers(model: nn.Module, classes: int) -> list[str]:
    """The last layer with an output for each class, and its twin if it has one, as a distilled DeiT does."""
    weighted = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    heads = [(name, layer) for name, layer in weighted[-2:] if len(layer.weight) == classes]
    return [name for name, layer in heads if layer.weight.shape == heads[-1][1].weight.shape]


def _parts(names: list[str], total: int, depth: int = 0) -> list[list[str]]:
    """The weights by top-level module, with containers opened."""
    by_module: dict[str, list[str]] = {}
    for name in names:
        by_module.setdefault(name.split(".")[depth], []).append(name)
    parts = []
    for members in by_module.values():
        is_container = len(members) > HOLDS_THE_STAGES * total and members[-1].count(".") > depth + 1
        parts += _parts(members, total, depth + 1) if is_container else [members]
    return parts


def find_stages(model: nn.Module, classes: int) -> Stages:
    """In the order in which the model has made its layers."""
    heads, weights = head_layers(model, classes), dict(model.named_parameters())
    head = [name for name in weights if name.rpartition(".")[0] in heads]
    body = [name for name in weights if name not in head]
    layers = {name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)}
    groups: list[list[str]] = [[]]
    has_begun = False
    for part in _parts(body, len(body)):
        # Norm layers and embeddings go with the part before them.
        computes = any(name.rpartition(".")[0] in layers for name in part)
        if computes and has_begun:
            groups.append([])
        has_begun |= computes
        groups[-1] += part
    stem, *stages = groups
    return Stages(stem, stages, head)


def freeze(model: nn.Module, classes: int, setting: str) -> list[nn.Module]:
    """`backbone`, or the stem and that many stages. Returns the frozen layers that keep running statistics."""
    if setting == "0":
        return []
    _head_weights(model, classes, "--freeze")
    stem, stages, _ = find_stages(model, classes)
    if setting != "backbone" and int(setting) > len(stages):
        raise UserError(
            f"--freeze {setting} is more than the model's {len(stages)} stages. Lower it, or give backbone."
        )
    frozen = [*stem, *(name for stage in stages[: None if setting == "backbone" else int(setting)] for name in stage)]
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    # By order, since a batch norm may have no weights of its own.
    keeps_statistics: list[nn.Module] = []
    for layer in model.modules():
        if setting != "backbone" and any(weight.requires_grad for weight in layer.parameters(recurse=False)):
            break
        if isinstance(layer, nn.modules.batchnorm._NormBase):
            keeps_statistics.append(layer)
    return keeps_statistics


def _head_weights(model: nn.Module, classes: int, flag: str) -> list[str]:
    if head := find_stages(model, classes).head:
        return head
    raise UserError(f"{flag} finds no head: the model does not end in a layer with {classes} outputs. Drop the flag.")


def head_gives_the_logits(model: nn.Module, classes: int, size: Size) -> bool:
    """Only then can it start at zero. SqueezeNet's is followed by a ReLU, through which it would never learn."""
    outputs = []
    heads = map(model.get_submodule, head_layers(model, classes))
    with watching(heads, lambda layer, inputs, output: outputs.append(output)), torch.no_grad():
        logits = model.eval()(probe_images(model, size))
    return any(output is logits for output in outputs)


@torch.no_grad()
def zero_head(model: nn.Module, classes: int, shares: np.ndarray | None = None) -> None:
    """With several labels for an image, each class starts at its share of the images, and not at one half."""
    for name in _head_weights(model, classes, "--zero_head"):
        weight = model.get_parameter(name).zero_()
        if shares is not None and name.endswith("bias"):
            weight.copy_(torch.from_numpy(shares).logit(1e-4))


def rate_scales(model: nn.Module, classes: int, layer_decay: float | None, head_scale: float) -> dict[str, float]:
    """By the weights' names. A weight that is not named has the rate itself."""
    scales = _layer_scales(model, classes, layer_decay) if layer_decay else {}
    for name in _head_weights(model, classes, "--head_lr_scale") if head_scale != 1 else []:
        scales[name] = scales.get(name, 1) * head_scale
    return scales


def _layer_scales(model: nn.Module, classes: int, decay: float) -> dict[str, float]:
    """Each weight's share of the head's rate. A timm model is divided as timm does it."""
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        depths = group_parameters(model, model.group_matcher(coarse=False), reverse=True)  # type: ignore[operator]
    else:
        stem, stages, head = find_stages(model, classes)
        depths = {name: depth for depth, names in enumerate([stem, *stages, head]) for name in names}
    deepest = max(depths.values())
    return {name: decay ** (deepest - depths.get(name, deepest)) for name, _ in model.named_parameters()}


def recompute_activations(model: nn.Module) -> None:
    """By timm's method, or that of Hugging Face's transformers."""
    for module in model.modules():
        try:
            if hasattr(module, "set_grad_checkpointing"):
                return module.set_grad_checkpointing(True)  # type: ignore[operator]
            if hasattr(module, "gradient_checkpointing_enable"):
                return module.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
        except (AssertionError, NotImplementedError, ValueError):  # That is how they say no.
            break
    raise UserError("this model does not offer --grad_checkpointing. Most of timm's do. Drop the flag, or take one.")
