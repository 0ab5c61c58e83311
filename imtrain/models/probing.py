"""Learn about a model by running it on noise."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from imtrain.system.errors import UserError, first_line
from imtrain.system.sizes import Size

Watcher = Callable[[nn.Module, tuple[Any, ...], Any], None]
"""It gets a layer, its inputs and its output."""


def probe_images(model: nn.Module, size: Size, count: int = 2) -> Tensor:
    """Noise from a generator of its own, so that probing changes no later initialisation."""
    weight = next(model.parameters())
    noise = torch.randn(count, *size, 3, generator=torch.Generator().manual_seed(0))
    return noise.to(weight.device, weight.dtype).permute(0, 3, 1, 2)


@contextlib.contextmanager
def watching(layers: Iterable[nn.Module], watcher: Watcher) -> Iterator[None]:
    """Inside the block, `watcher` hears of every call of these layers."""
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(watcher))
        yield


def output_classes(model: nn.Module, size: Size) -> int:
    """How many classes the model scores. This leaves it in evaluation mode."""
    try:
        with torch.no_grad():
            logits = model.eval()(probe_images(model, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        remedy = "Change the image size, or tell the model of it with --model_kwargs."
        raise UserError(f"the model fails on {size} px images: {first_line(error)} {remedy}") from error
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise UserError("the model's output is not one tensor of shape (images, classes). Make it return the logits.")
    return logits.shape[1]
