"""Find the parts of any model (norm layers, stages, head, feature maps), and freeze or initialise them."""

import contextlib
import math
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from imtrain.system.devices import explaining_out_of_memory
from imtrain.system.errors import UserError, first_line
from imtrain.system.sizes import Size

# What kind a layer is, told by its type and never by its name, and the settings that go by kind.


def is_norm_layer(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm)


def last_weighted_layer(model: nn.Module) -> str | None:
    """The name of the last linear or convolution layer."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return names[-1] if names else None


def set_batch_norm(model: nn.Module, momentum: float | None = None, eps: float | None = None) -> None:
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.momentum = layer.momentum if momentum is None else momentum
            layer.eps = layer.eps if eps is None else eps


def initialise(model: nn.Module, method: str) -> None:
    if method == "custom":
        init_parameters = getattr(model, "init_parameters", None)
        if init_parameters is None:
            raise UserError("--weight_init custom needs a model with init_parameters(). Add one, or drop the flag.")
        with torch.no_grad():
            init_parameters()
    elif method != "None":
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                if method == "xavier":
                    nn.init.xavier_normal_(layer.weight)
                else:
                    nn.init.kaiming_normal_(layer.weight, a=0.25)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


class TensorRef(NamedTuple):
    """Where a model keeps a tensor. A layer may replace its buffer with a new tensor at any step."""

    layer: nn.Module
    attribute: str

    @classmethod
    def of(cls, model: nn.Module, name: str) -> "TensorRef":
        layer, _, attribute = name.rpartition(".")
        return cls(model.get_submodule(layer), attribute)

    def tensor(self) -> torch.Tensor:
        return getattr(self.layer, self.attribute)


# Learn about a model by running it on noise.


# torch raises a plain RuntimeError for most of these, so only the text tells them apart.
DEVICE_ERROR = re.compile(r"CUDA error|cuDNN error|CUBLAS_STATUS|unable to find an engine")
FIRST_LAYER_CHANNELS = re.compile(r"to have (\d+) channels, but got 3 channels")
TOO_LARGE = "Not even two images fit: end the other programs that use the memory, or choose a smaller {role}."

Watcher = Callable[[nn.Module, tuple[Any, ...], Any], None]
"""It gets a layer, its inputs and its output."""


def probe_images(model: nn.Module, size: Size, count: int = 2) -> Tensor:
    """Noise from a generator of its own, so that probing changes no later initialisation."""
    weight = next(model.parameters())
    noise = torch.randn(count, *size, 3, generator=torch.Generator().manual_seed(0))
    return noise.to(weight.device, weight.dtype).permute(0, 3, 1, 2)


@contextlib.contextmanager
def watching(layers: Iterable[nn.Module], watcher: Watcher) -> Iterator[None]:
    """Inside the block, `watcher` hears of every call of these layers that this thread makes."""
    thread = threading.get_ident()

    def hook(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if threading.get_ident() == thread:  # Other threads may be predicting with the same model.
            watcher(layer, inputs, output)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield


class ModelInputError(UserError):
    """The model cannot compute on the images that it was given."""


def output_classes(model: nn.Module, size: Size, role: str = "model") -> int:
    """How many outputs the model has. This leaves it in evaluation mode."""
    try:
        with torch.no_grad(), explaining_out_of_memory(TOO_LARGE.format(role=role)):
            logits = model.eval()(probe_images(model, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = first_line(error).rstrip(".")
        if DEVICE_ERROR.search(cause):
            remedy = "Check that torch's build suits the GPU and its driver, or use the CPU (--dist_mode cpu)."
            raise UserError(f"the GPU fails to run the {role}: {cause}. {remedy}") from error
        if channels := FIRST_LAYER_CHANNELS.search(cause):
            raise UserError(
                f"the {role} takes images with {channels[1]} channels, and imtrain gives it 3 (RGB), also for grey "
                "files. Build its first layer for 3 channels."
            ) from error
        remedy = "If it needs another size, give --input_image_size, or tell it of this one with --model_kwargs."
        if role == "teacher":
            remedy = "If it needs another size, give --teacher_input_image_size."
        raise ModelInputError(f"the {role} fails on {size} px images: {cause}. {remedy}") from error
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise UserError(f"the {role}'s output is not one tensor of shape (images, classes). Make it return the logits.")
    return logits.shape[1]


# Divide any model into its stem, its stages and its head, for freezing and for rates that fall with depth.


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


def lr_scales(model: nn.Module, classes: int, layer_decay: float | None, head_scale: float) -> dict[str, float]:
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


# Take features out of a model that was not written to give them: a map at each stride, or the head's input.


OWN_METHOD = "extract_stage_features_and_logit"


class _Call(NamedTuple):
    name: str
    input_size: Size | None
    output_size: Size | None


def _map_size(value: Any) -> Size | None:
    return Size(*value.shape[2:]) if isinstance(value, Tensor) and value.ndim == 4 else None


def _trace(model: nn.Module, size: Size) -> list[_Call]:
    """Every call of a layer, in the order in which they end."""
    calls: list[_Call] = []
    names = {layer: name for name, layer in model.named_modules()}

    def record(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        calls.append(_Call(names[layer], _map_size(inputs[0]) if inputs else None, _map_size(output)))

    with watching(names, record), torch.no_grad():
        model.eval()(probe_images(model, size))
    return calls


def find_stage_ends(model: nn.Module, size: Size, first_stride: int) -> list[str]:
    """The names of the layers that end the stages at `first_stride` and at each doubling of it."""
    calls = _trace(model, size)
    times_called = Counter(call.name for call in calls)
    size_at_stride = {}
    for call in calls:
        layer = model.get_submodule(call.name)
        # Only spatial convolutions count, which leaves out pooled vectors and squeeze-and-excite gates.
        if call.output_size and isinstance(layer, nn.Conv2d) and max(layer.kernel_size) > 1:
            size_at_stride[2 ** round(math.log2(max(size) / max(call.output_size)))] = call.output_size
    stage_ends = []
    stride = first_stride
    while stride in size_at_stride:
        wanted = size_at_stride[stride]
        # A block that halves the map may first widen it at the old size. That belongs to the next stage.
        halving = tuple(
            f"{c.name}." for c in calls if c.input_size == wanted and max(c.output_size or wanted) < max(wanted)
        )
        at_size = [call.name for call in calls if call.output_size == wanted]
        outside = [name for name in at_size if not name.startswith(halving) and times_called[name] == 1]
        stage_ends.append((outside or at_size)[-1])
        stride *= 2
    return stage_ends


class FeatureTap:
    """Calling it runs the model and gives (feature maps, logits)."""

    def __init__(self, model: nn.Module, size: Size, first_stride: int) -> None:
        self.model, self.first_stride = model, first_stride
        self.maps: dict[int, Tensor] = {}
        if not hasattr(model, OWN_METHOD):
            for number, name in enumerate(find_stage_ends(model, size, first_stride)):
                model.get_submodule(name).register_forward_hook(self._keeper(number))

    def _keeper(self, number: int) -> Any:
        def keep(layer: nn.Module, inputs: Any, output: Tensor) -> None:
            self.maps[number] = output

        return keep

    def __call__(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        if hasattr(self.model, OWN_METHOD):
            maps, logits = getattr(self.model, OWN_METHOD)(images, self.first_stride)
            return list(maps), logits
        self.maps = {}
        logits = self.model(images)
        maps, self.maps = list(self.maps.values()), {}
        return maps, logits


def head_input(model: nn.Module, images: Tensor, classes: int) -> Tensor:
    """One vector for each image: what goes into the last layer that has an output for each class."""
    heads = [x for x in model.modules() if isinstance(x, nn.Linear | nn.Conv2d) and len(x.weight) == classes]
    vectors: list[Tensor] = []

    def keep(head: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        # A head that is applied to each place of a map, or to each token, gets their mean.
        channels_last = inputs[0].movedim(1, -1) if isinstance(head, nn.Conv2d) else inputs[0]
        vectors[:] = [channels_last.reshape(len(images), -1, channels_last.shape[-1]).float().mean(1)]

    with watching(heads, keep):
        model(images)
    if not vectors:
        raise UserError(f"the model has no linear or convolution layer with {classes} outputs. Use `module` yourself.")
    return vectors[0]
