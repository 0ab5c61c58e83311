"""Take features out of a model that was not written to give them: a map at each stride, or the head's input."""

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imtrain.models.probing import probe_images, watching
from imtrain.system.errors import UserError
from imtrain.system.sizes import Size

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
