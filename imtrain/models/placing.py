"""Put a model on its device. The two changes that this may make to it leave its results and its state dict alone."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from imtrain.models.probing import TOO_LARGE, ModelInputError, output_classes, watching
from imtrain.system.devices import explaining_out_of_memory
from imtrain.system.errors import UserError, some_of
from imtrain.system.sizes import Size

log = logging.getLogger("imtrain")


def _gives_one_pixel(conv: nn.Conv2d, maps: Tensor) -> bool:
    return maps.ndim == 4 and max(maps.shape[2:]) <= min(2, *conv.stride)


class SmallMapConv2d(nn.Conv2d):
    """Where a 3x3 convolution gives a 1x1 map, most of its taps meet only padding, yet CPU kernels work through them.

    ImageNet networks end in such maps at 32 px. This leaves those taps out.
    """

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _gives_one_pixel(self, input):
            return super()._conv_forward(input, weight, bias)
        height, width = input.shape[2:]
        # Taken through the permuted view, the weight's gradient comes out in channels_last.
        taps = weight.permute(0, 2, 3, 1)[:, 1 : 1 + height, 1 : 1 + width]
        return nn.functional.linear(input.permute(0, 2, 3, 1).flatten(1), taps.flatten(1), bias)[:, :, None, None]


def _is_plain_3x3(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or layer.groups != 1:
        return False
    return layer.kernel_size == (3, 3) and layer.padding == (1, 1) and layer.dilation == (1, 1)


def _with_plain_layout(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].contiguous()


def _count_outputs(model: nn.Module, size: Size, role: str) -> int:
    try:
        return output_classes(model, size, role)
    except ModelInputError:
        # Code that calls .view on a feature map needs the plain layout, and then for its input too.
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        model.register_forward_pre_hook(_with_plain_layout)
        outputs = output_classes(model, size, role)
        log.info(
            "The %s fails in the channels_last layout, so it runs in the plain one, which is slower. "
            "The usual cause is .view on a feature map, where .reshape would do.",
            role,
        )
        return outputs


def place_model(model: nn.Module, device: torch.device, sizes: Iterable[Size], role: str = "model") -> int:
    """Move the model, in channels_last if it can take that, and try it at each size. Returns its number of outputs."""
    with explaining_out_of_memory(TOO_LARGE.format(role=role)):
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    names = {layer: name for name, layer in model.named_modules() if _is_plain_3x3(layer)}
    small: dict[str, nn.Module] = {}

    def note_if_small(conv: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if inputs and _gives_one_pixel(conv, inputs[0]):
            small[names[conv]] = conv

    with watching(names, note_if_small):
        counts = {str(size): _count_outputs(model, size, role) for size in sorted(set(sizes))}
    if len(set(counts.values())) > 1:
        raise UserError(f"the {role}'s outputs depend on the image size ({counts}). Make it pool its last map.")
    if small and device.type == "cpu":
        for conv in small.values():
            conv.__class__ = SmallMapConv2d
        log.info(
            "These convolutions of the %s give 1x1 maps, so they skip the taps that meet only padding, "
            "which is faster and gives the same result: %s",
            role,
            some_of(list(small)),
        )
    return counts.popitem()[1]
