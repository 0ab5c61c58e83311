"""Learn about a model by running it on noise."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from imtrain.system.devices import explaining_out_of_memory
from imtrain.system.errors import UserError, first_line
from imtrain.system.sizes import Size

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
