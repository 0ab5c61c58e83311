"""Batch statistics over all ranks, on any back end and device.

No layer is replaced. The call to `F.batch_norm` is, so a subclass that adds an activation, as timm's do, keeps it.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from imtrain.distributed.comm import ProcessGroup, reduce_tensor

_BATCH_NORM = inspect.signature(F.batch_norm)


def _mean_of_ranks(tensor: Tensor, comm: ProcessGroup) -> Tensor:
    with comm.waiting.timing(tensor.device):
        return reduce_tensor(tensor, comm, mean=True)


class _Normalise(torch.autograd.Function):
    """Batch norm by statistics that all ranks' batches went into. It is made of torch's own batch-norm kernels."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, stats: Tensor, eps: float, comm: ProcessGroup
    ) -> Any:
        ctx.save_for_backward(x, weight, stats)
        ctx.eps, ctx.comm = eps, comm
        mean, variance = stats
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, (mean, variance) = ctx.saved_tensors
        inverse_std = (variance + ctx.eps).rsqrt()
        grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, variance, mean, inverse_std, False, ctx.eps, [True, True, True]
        )
        # That held the statistics fixed. The gradient through them is, for each channel, linear in the normalised x.
        sums = _mean_of_ranks(torch.stack([grad_weight, grad_bias]), ctx.comm)
        slope, offset = sums * (weight * inverse_std / -(x.numel() // x.shape[1]))
        grad_x += torch.native_batch_norm(x, slope, offset, mean, variance, False, 0, ctx.eps)[0]
        return grad_x, grad_weight, grad_bias, None, None, None


def _batch_norm(
    comm: ProcessGroup,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """The sampler gives all ranks batches of one size, so their moments weigh the same."""
    count = input.numel() // input.shape[1] * comm.size
    with torch.no_grad():
        ones = torch.ones(input.shape[1], device=input.device)
        # The two throw-away buffers make the kernel answer in fp32 for 16-bit input.
        mean, variance = torch.stack(torch.batch_norm_update_stats(input, ones.clone(), ones.clone(), 0)).double()
        mean, square = _mean_of_ranks(torch.stack([mean, variance + mean**2]), comm)
        stats = torch.stack([mean, (square - mean**2).clamp_(min=0)]).float()
        if running_mean is not None and running_var is not None:
            mean, variance = stats
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * (count / (count - 1))).to(running_var.dtype), momentum)
    weight = ones if weight is None else weight.float()
    bias = torch.zeros_like(ones) if bias is None else bias.float()
    return _Normalise.apply(input, weight, bias, stats, eps, comm)


@functools.cache
def _never_compiled() -> Callable[..., Tensor]:
    """Not a decorator, which would make every command import the compiler: a second, and 300 MB."""
    return torch.compiler.disable(_batch_norm)


def _backward_from_edge(loss: Tensor, gradient: Tensor | None = None, **settings: Any) -> None:
    gradient = torch.ones_like(loss) if gradient is None else gradient
    torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [gradient], **settings)


class _SyncedBatchNorm(TorchFunctionMode):
    def __init__(self, comm: ProcessGroup) -> None:
        super().__init__()
        self.comm = comm
        self.batch_norm = _never_compiled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            call = _BATCH_NORM.bind(*args, **(kwargs or {}))
            call.apply_defaults()
            if call.arguments.pop("training"):
                return self.batch_norm(self.comm, **call.arguments)
        if func is Tensor.backward:
            # torch takes a mode off for the call that it hands to it, and activation checkpointing runs the layers
            # again inside this one. Starting from the loss's edge, and not from a tensor, it is not handed over again.
            with self:
                return _backward_from_edge(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def synced_batch_norm(comm: ProcessGroup, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Around forward and backward. Inside, batch norm that is training takes its statistics from all ranks."""
    return _SyncedBatchNorm(comm) if enabled and comm.size > 1 else contextlib.nullcontext()
