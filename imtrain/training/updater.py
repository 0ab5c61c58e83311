"""The update: from reduced gradients to new weights, unless one of the gradients is not finite."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from imtrain.system.errors import UserError
from imtrain.training.amp import LossScale, outside_norm_layers

MAX_FAILURES_IN_A_ROW = 10


@contextlib.contextmanager
def _in_memory_order(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """On a CPU, a fused step copies each channels_last tensor to the plain layout and back. Views spare it that."""
    fused = [weight for group in optimizer.param_groups if group.get("fused") for weight in group["params"]]
    weights = [weight for weight in fused if weight.is_cpu and weight.ndim == 4 and not weight.is_contiguous()]

    def permute(*order: int) -> None:
        for weight in weights:
            for tensor in (weight, weight.grad, *optimizer.state[weight].values()):
                if tensor is not None and tensor.ndim == 4:
                    tensor.data = tensor.data.permute(order)

    permute(0, 2, 3, 1)
    yield
    permute(0, 3, 1, 2)


class Updater:
    def __init__(
        self,
        objective: nn.Module,
        optimizer: torch.optim.Optimizer,
        masters: dict[Tensor, Tensor],
        scale: LossScale,
        clip: float | None,
        clip_mode: str,
    ) -> None:
        self.optimizer, self.masters, self.scale = optimizer, masters, scale
        self.clip, self.clip_mode = clip, clip_mode
        self.halved_by_o2 = [weight for weight in outside_norm_layers(objective) if weight.requires_grad]
        self.stepped = [weight for group in optimizer.param_groups for weight in group["params"]]
        # On the device, so that counting does not make the host wait.
        self.failures_in_a_row = torch.zeros((), dtype=torch.int64, device=scale.value.device)
        self.skipped_updates = torch.zeros_like(self.failures_in_a_row)

    def scaled(self, loss: Tensor) -> Tensor:
        """The loss to call backward on. If it is not finite, neither are its gradients, and so all ranks learn it."""
        return loss * (self.scale.value + 0 * loss.detach())

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Unscale, clip and update. Returns, on the device, whether the update was skipped."""
        for weight, master in self.masters.items():
            master.grad = None if weight.grad is None else weight.grad.float()
        gradients = [weight.grad for weight in self.stepped if weight.grad is not None]
        if self.scale.is_active:
            torch._foreach_div_(gradients, self.scale.value)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, 2, torch.float32)))
        failed = ~norm.isfinite()
        if self.clip and self.clip_mode == "norm":
            nn.utils.clip_grads_with_norm_(self.stepped, self.clip, norm)
        elif self.clip:
            nn.utils.clip_grad_value_(self.stepped, self.clip)

        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1)
        if failed.is_cuda and getattr(self.optimizer, "_step_supports_amp_scaling", False):
            # GradScaler's protocol: a fused optimizer skips by itself, so the host need not wait for the answer.
            vars(self.optimizer).update(found_inf=failed.float(), grad_scale=None)
            self.optimizer.step()
        elif not failed:
            with _in_memory_order(self.optimizer):
                self.optimizer.step()
        if self.masters:
            torch._foreach_copy_(list(self.masters), list(self.masters.values()))
        for weight in (*self.stepped, *self.masters):
            weight.grad = None
        is_hopeless = self.scale.update(failed)
        self.failures_in_a_row.add_(is_hopeless).mul_(failed)
        self.skipped_updates.add_(failed)
        return failed

    def check_health(self, updates_per_epoch: int) -> None:
        """Stop if updates keep failing. This waits for the device, and all ranks reach the same verdict."""
        in_a_row = int(self.failures_in_a_row)
        if in_a_row >= min(MAX_FAILURES_IN_A_ROW, max(2, updates_per_epoch)):
            raise UserError(
                f"the loss or a gradient was not finite in the last {in_a_row} updates, which were skipped. "
                "Lower the rate, or try --warmup, --grad_clip or --precision fp32."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "masters": list(self.masters.values()),
            "loss_scale": self.scale.state_dict(),
            "failures_in_a_row": self.failures_in_a_row,
            "skipped_updates": self.skipped_updates,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call this after the model has its weights. Settings such as the decay stay this run's own."""
        own, saved = self.optimizer.state_dict(), state["optimizer"]
        if [group["params"] for group in saved["param_groups"]] != [group["params"] for group in own["param_groups"]]:
            raise UserError("a resume cannot change the optimizer's groups. Put them back, or use a new --save_dir.")
        # Some optimizers, such as LAMB, count their steps in the groups.
        groups = [old | new for old, new in zip(saved["param_groups"], own["param_groups"], strict=True)]
        self.optimizer.load_state_dict(saved | {"state": own["state"] | saved["state"], "param_groups": groups})
        for weight, values in self.optimizer.state.items():
            for key, value in values.items():
                # Fused kernels walk the memory of a weight and its state side by side, whatever their strides.
                if isinstance(value, Tensor) and value.ndim > 1 and value.shape == weight.shape:
                    values[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
        # Saved masters hold the digits that the saved fp16 weights lack, whatever this run's precision is.
        for weight, value in zip(self.halved_by_o2, state["masters"], strict=False):
            self.masters.get(weight, weight).copy_(value)
        self.scale.load_state_dict(state["loss_scale"])
        self.failures_in_a_row.copy_(state["failures_in_a_row"])
        self.skipped_updates.copy_(state["skipped_updates"])
