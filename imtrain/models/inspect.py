"""Find the head, the stages and the feature maps of any model, for freezing, layer-wise decay and distillation."""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from imtrain.system.errors import UserError
from imtrain.system.sizes import Size

CONTAINER_FRACTION = 0.8  # A module with more than this fraction of the parameter tensors contains the stages.
FEATURES_METHOD = "extract_stage_features_and_logit"  # A model can define this to choose its feature maps.

ForwardHook = Callable[[nn.Module, tuple[Any, ...], Any], None]


def is_norm_layer(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)


def probe_images(model: nn.Module, size: Size, count: int = 2) -> Tensor:
    """Return a batch of noise for a trial forward pass, without advancing the global random generator."""
    parameter = next(model.parameters())
    noise = torch.randn(count, *size, 3, generator=torch.Generator().manual_seed(0))
    return noise.to(parameter.device, parameter.dtype).permute(0, 3, 1, 2)


@contextlib.contextmanager
def forward_hooks(layers: Iterable[nn.Module], hook: ForwardHook) -> Iterator[None]:
    """Register a forward hook on each layer for the duration of the block. It fires only in the current thread."""
    thread = threading.get_ident()

    def hook_in_this_thread(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if threading.get_ident() == thread:  # Other threads may be predicting with the same model.
            hook(layer, inputs, output)

    with contextlib.ExitStack() as handles:
        for layer in layers:
            handles.enter_context(layer.register_forward_hook(hook_in_this_thread))
        yield


# The head


def find_head(model: nn.Module, classes: int | None = None, anywhere: bool = False) -> dict[str, nn.Linear | nn.Conv2d]:
    """Return the classifier layers by name, or an empty dict if the model has none.

    The head is the last linear or convolution layer with one output per class, and must be one of the last two such
    layers. If both have the same shape, as in a distilled DeiT, both are returned. `classes` defaults to the outputs
    of the last layer. `anywhere` returns every layer with that many outputs, for a caller that watches which one runs.
    """
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    if classes is None and layers:
        classes = len(layers[-1][1].weight)
    if anywhere:
        return {name: layer for name, layer in layers if len(layer.weight) == classes}
    heads = [(name, layer) for name, layer in layers[-2:] if len(layer.weight) == classes]
    return {name: layer for name, layer in heads if layer.weight.shape == heads[-1][1].weight.shape}


def _require_head(model: nn.Module, classes: int, flag: str) -> list[str]:
    """Return the names of the head's parameters, or raise a UserError about the flag that needs them."""
    if head := find_stages(model, classes).head:
        return head
    raise UserError(f"{flag} finds no head: the model does not end in a layer with {classes} outputs. Remove the flag.")


def head_outputs_logits(model: nn.Module, classes: int, size: Size) -> bool:
    """Return whether the head's output is the model's output.

    Only such a head can be initialised to zero. SqueezeNet's is followed by a ReLU, which would block its gradient.
    """
    outputs = []
    heads = find_head(model, classes).values()
    with forward_hooks(heads, lambda layer, inputs, output: outputs.append(output)), torch.no_grad():
        logits = model.eval()(probe_images(model, size))
    return any(output is logits for output in outputs)


@torch.no_grad()
def zero_head(model: nn.Module, classes: int, priors: np.ndarray | None = None) -> None:
    """Initialise the head to zero.

    For multi-label data, `priors` is the fraction of images with each label. The bias then predicts these priors.
    """
    for name in _require_head(model, classes, "--zero_head"):
        parameter = model.get_parameter(name).zero_()
        if priors is not None and name.endswith("bias"):
            parameter.copy_(torch.from_numpy(priors).logit(1e-4))


def head_input(model: nn.Module, images: Tensor, classes: int) -> Tensor:
    """Return one embedding per image: the input of the last layer to run that has one output per class."""
    embeddings: list[Tensor] = []

    def record(head: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        # If the head is applied to each position or token, its inputs are averaged.
        features = inputs[0].movedim(1, -1) if isinstance(head, nn.Conv2d) else inputs[0]
        embeddings[:] = [features.reshape(len(images), -1, features.shape[-1]).float().mean(1)]

    with forward_hooks(find_head(model, classes, anywhere=True).values(), record):
        model(images)
    if not embeddings:
        raise UserError(f"the model has no linear or convolution layer with {classes} outputs. Use `module` directly.")
    return embeddings[0]


# Stages, for freezing and layer-wise learning rate decay


class Stages(NamedTuple):
    """The names of a model's parameters, grouped by depth."""

    stem: list[str]
    stages: list[list[str]]
    """A ResNet has four stages. In a transformer, each block is a stage."""
    head: list[str]


def find_stages(model: nn.Module, classes: int) -> Stages:
    """Split the parameters into stem, stages and head, in the order in which the model registered them."""
    head_layers, names = find_head(model, classes), [name for name, _ in model.named_parameters()]
    head = [name for name in names if name.rpartition(".")[0] in head_layers]
    backbone = [name for name in names if name not in head]
    layers = {name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)}
    groups: list[list[str]] = [[]]
    has_stem = False
    for members in _group_by_module(backbone, len(backbone)):
        # Only a linear or convolution layer starts a stage. Norm layers and embeddings join the previous group.
        if any(name.rpartition(".")[0] in layers for name in members):
            if has_stem:
                groups.append([])
            has_stem = True
        groups[-1] += members
    stem, *stages = groups
    return Stages(stem, stages, head)


def _group_by_module(names: list[str], total: int, depth: int = 0) -> list[list[str]]:
    """Group parameter names by top-level module, descending into a module that holds most of them."""
    by_module: dict[str, list[str]] = {}
    for name in names:
        by_module.setdefault(name.split(".")[depth], []).append(name)
    groups = []
    for members in by_module.values():
        is_container = len(members) > CONTAINER_FRACTION * total and members[-1].count(".") > depth + 1
        groups += _group_by_module(members, total, depth + 1) if is_container else [members]
    return groups


def freeze(model: nn.Module, classes: int, setting: str) -> list[nn.Module]:
    """Freeze all but the head ("backbone"), or the stem and the given number of stages.

    Returns the frozen batch-norm layers, which must stay in eval mode to keep their running statistics.
    """
    if setting == "0":
        return []
    _require_head(model, classes, "--freeze")
    stem, stages, _ = find_stages(model, classes)
    count = len(stages) if setting == "backbone" else int(setting)
    if count > len(stages):
        raise UserError(f"--freeze {count} is more than the model's {len(stages)} stages. Lower it, or use backbone.")
    for names in stem, *stages[:count]:
        for name in names:
            model.get_parameter(name).requires_grad_(False)
    # A batch-norm layer may have no parameters, so its position decides whether it is frozen.
    frozen_norms: list[nn.Module] = []
    for layer in model.modules():
        if setting != "backbone" and any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
            break
        if isinstance(layer, _NormBase):
            frozen_norms.append(layer)
    return frozen_norms


def lr_scales(model: nn.Module, classes: int, layer_decay: float | None, head_scale: float) -> dict[str, float]:
    """Return learning rate multipliers by parameter name. Parameters that are not listed have a multiplier of 1."""
    scales = _layer_decay_scales(model, classes, layer_decay) if layer_decay else {}
    if head_scale != 1:
        for name in _require_head(model, classes, "--head_lr_scale"):
            scales[name] = scales.get(name, 1) * head_scale
    return scales


def _layer_decay_scales(model: nn.Module, classes: int, decay: float) -> dict[str, float]:
    """Return each parameter's learning rate relative to the head's. timm models use timm's layer groups."""
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        depths = group_parameters(model, model.group_matcher(coarse=False), reverse=True)  # type: ignore[operator]
    else:
        stem, stages, head = find_stages(model, classes)
        depths = {name: depth for depth, names in enumerate([stem, *stages, head]) for name in names}
    deepest = max(depths.values())
    return {name: decay ** (deepest - depths.get(name, deepest)) for name, _ in model.named_parameters()}


# Feature maps, for distillation


class FeatureTap:
    """Runs a model and returns (feature maps, logits), with one map at `first_stride` and at each doubling of it."""

    def __init__(self, model: nn.Module, size: Size, first_stride: int) -> None:
        self.model, self.first_stride = model, first_stride
        self.maps: dict[int, Tensor] = {}
        if not hasattr(model, FEATURES_METHOD):
            for stage, name in enumerate(_find_stage_ends(model, size, first_stride)):
                model.get_submodule(name).register_forward_hook(self._recorder(stage))

    def _recorder(self, stage: int) -> ForwardHook:
        def record(layer: nn.Module, inputs: Any, output: Tensor) -> None:
            self.maps[stage] = output

        return record

    def __call__(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        if hasattr(self.model, FEATURES_METHOD):
            maps, logits = getattr(self.model, FEATURES_METHOD)(images, self.first_stride)
            return list(maps), logits
        self.maps = {}
        logits = self.model(images)
        maps, self.maps = list(self.maps.values()), {}
        return maps, logits


class _LayerCall(NamedTuple):
    name: str
    input_size: Size | None
    output_size: Size | None


def _map_size(value: Any) -> Size | None:
    return Size(*value.shape[2:]) if isinstance(value, Tensor) and value.ndim == 4 else None


def _trace(model: nn.Module, size: Size) -> list[_LayerCall]:
    """Run the model once, and list the calls of its layers in the order in which they return."""
    calls: list[_LayerCall] = []
    names = {layer: name for name, layer in model.named_modules()}

    def record(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls.append(_LayerCall(names[layer], _map_size(inputs[0]) if inputs else None, _map_size(output)))

    with forward_hooks(names, record), torch.no_grad():
        model.eval()(probe_images(model, size))
    return calls


def _find_stage_ends(model: nn.Module, size: Size, first_stride: int) -> list[str]:
    """Return the name of the last layer at `first_stride` and at each doubling of it."""
    calls = _trace(model, size)
    call_counts = Counter(call.name for call in calls)
    size_at_stride = {}
    for call in calls:
        layer = model.get_submodule(call.name)
        # Counting only spatial convolutions excludes pooled vectors and squeeze-and-excitation gates.
        if call.output_size and isinstance(layer, nn.Conv2d) and max(layer.kernel_size) > 1:
            size_at_stride[2 ** round(math.log2(max(size) / max(call.output_size)))] = call.output_size
    stage_ends = []
    stride = first_stride
    while stride in size_at_stride:
        map_size = size_at_stride[stride]
        # A downsampling block may first add channels at the old resolution. Those layers belong to the next stage.
        downsampling_blocks = tuple(
            f"{call.name}."
            for call in calls
            if call.input_size == map_size and max(call.output_size or map_size) < max(map_size)
        )
        at_size = [call.name for call in calls if call.output_size == map_size]
        preferred = [name for name in at_size if not name.startswith(downsampling_blocks) and call_counts[name] == 1]
        stage_ends.append((preferred or at_size)[-1])
        stride *= 2
    return stage_ends
