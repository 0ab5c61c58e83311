"""Synchronised batch norm for every back end and device. torch's SyncBatchNorm does not accept CPU tensors.

It intercepts calls to `F.batch_norm` instead of replacing layers, so subclasses such as timm's BatchNormAct2d keep
their activation.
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

BATCH_NORM_SIGNATURE = inspect.signature(F.batch_norm)


def synced_batch_norm(comm: ProcessGroup, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which batch norm trains on the statistics of all ranks. Wrap forward and backward in it."""
    return _SyncedBatchNorm(comm) if enabled and comm.size > 1 else contextlib.nullcontext()


class _SyncedBatchNorm(TorchFunctionMode):
    def __init__(self, comm: ProcessGroup) -> None:
        super().__init__()
        self.comm = comm
        self.batch_norm = _uncompiled_batch_norm()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            call = BATCH_NORM_SIGNATURE.bind(*args, **(kwargs or {}))
            call.apply_defaults()
            if call.arguments.pop("training"):
                return self.batch_norm(self.comm, **call.arguments)
        if func is Tensor.backward:
            # torch disables a mode while the mode handles a call, but activation checkpointing reruns the layers
            # during backward. So the mode is entered again.
            with self:
                return _backward_from_edge(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _backward_from_edge(loss: Tensor, gradient: Tensor | None = None, **kwargs: Any) -> None:
    """Run backward from the loss's gradient edge. A call on the tensor itself would be sent to the mode again."""
    gradient = torch.ones_like(loss) if gradient is None else gradient
    torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [gradient], **kwargs)


@functools.cache
def _uncompiled_batch_norm() -> Callable[..., Tensor]:
    """Apply `torch.compiler.disable` on first use. As a decorator, it would cost every command a second and 300 MB."""
    return torch.compiler.disable(_batch_norm)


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
    """Compute `F.batch_norm` in training mode, with the mean and variance of all ranks' batches."""
    count = input.numel() // input.shape[1] * comm.size
    with torch.no_grad():
        ones = torch.ones(input.shape[1], device=input.device)
        # The two dummy buffers make the kernel return fp32 statistics for 16-bit input.
        mean, variance = torch.stack(torch.batch_norm_update_stats(input, ones.clone(), ones.clone(), 0)).double()
        # The sampler gives every rank the same batch size, so a plain average of the moments is exact.
        mean, mean_square = _mean_over_ranks(torch.stack([mean, variance + mean**2]), comm)
        stats = torch.stack([mean, (mean_square - mean**2).clamp_(min=0)]).float()
        if running_mean is not None and running_var is not None:
            mean, variance = stats
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * (count / (count - 1))).to(running_var.dtype), momentum)
    weight = ones if weight is None else weight.float()
    bias = torch.zeros_like(ones) if bias is None else bias.float()
    return _BatchNormFunction.apply(input, weight, bias, stats, eps, comm)


class _BatchNormFunction(torch.autograd.Function):
    """Normalises with the statistics of all ranks and backpropagates through them, using torch's native kernels."""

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
        # That call treats the statistics as constants. In each channel, the gradient through them is an affine
        # function of the normalised x, so the forward kernel can compute it.
        sums = _mean_over_ranks(torch.stack([grad_weight, grad_bias]), ctx.comm)
        slope, offset = sums * (weight * inverse_std / -(x.numel() // x.shape[1]))
        grad_x += torch.native_batch_norm(x, slope, offset, mean, variance, False, 0, ctx.eps)[0]
        return grad_x, grad_weight, grad_bias, None, None, None


def _mean_over_ranks(tensor: Tensor, comm: ProcessGroup) -> Tensor:
    with comm.waiting.timing(tensor.device):
        return reduce_tensor(tensor, comm, mean=True)
