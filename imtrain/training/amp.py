"""Mixed precision: autocast, fp16 models with fp32 master parameters, and the gradient scaler."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from imtrain.config.options import Options
from imtrain.models.inspect import is_norm_layer
from imtrain.system.devices import has_native_bf16
from imtrain.system.errors import UserError
from imtrain.training.optimizers import optimized_parameters, step_unless
from imtrain.training.state import BatchNormBuffers

APEX_LEVELS = {"O0": "fp32", "O1": "fp16", "O2": "O2", "O3": "O3"}
AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "O2": torch.float16}
FP16_PRECISIONS = ("fp16", "O2", "O3")
INITIAL_SCALE, MAX_SCALE, GROWTH_INTERVAL = 2.0**16, 2.0**24, 2000
MAX_FAILURES_IN_A_ROW = 10


def choose_precision(opt: Options, device: torch.device) -> str:
    """Reduce --precision, --fp16 and --apex to the name of one `Precision`."""
    if opt.apex:
        return APEX_LEVELS[opt.apex_opt_level]
    if opt.fp16:
        return "fp16"
    if opt.precision == "auto":
        return native_precision("bf16", device)
    # An evaluation inherits its precision from a run that may have had other hardware.
    return opt.precision if "precision" in opt.given else native_precision(opt.precision, device)


def native_precision(name: str, device: torch.device) -> str:
    """Replace bf16 by fp32 on hardware that would emulate it, which is many times slower."""
    return "fp32" if name == "bf16" and not has_native_bf16(device) else name


def ema_precision(name: str) -> str:
    """The nearest precision for a model whose parameters stay in fp32, as the EMA's do."""
    return "fp16" if name in FP16_PRECISIONS else name


def _o2_half_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that O2 stores in fp16: those outside norm layers, each once."""
    layers = itertools.filterfalse(is_norm_layer, model.modules())
    return list(dict.fromkeys(param for layer in layers for param in layer.parameters(recurse=False)))


class Precision:
    """One of fp32, bf16 or fp16 (autocast over fp32 parameters), O2 (fp16 except norm layers) and O3 (all fp16)."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.input_dtype = torch.float16 if name in ("O2", "O3") else torch.float32

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        if self.name not in AUTOCAST_TYPES:
            yield
            return
        with torch.autocast(self.device.type, AUTOCAST_TYPES[self.name]):
            yield
        torch.clear_autocast_cache()  # Inside a caller's autocast, torch would reuse this step's cast parameters.

    def convert(self, model: nn.Module) -> dict[Tensor, Tensor]:
        """Cast the model's parameters in place. Return the fp32 master copy of each one that needs it."""
        masters: dict[Tensor, Tensor] = {}
        if self.name == "O3":
            model.half()
        elif self.name == "O2":
            for param in _o2_half_parameters(model):
                if param.dtype == torch.float32:
                    if param.requires_grad:
                        masters[param] = param.detach().clone()
                    param.data = param.data.half()
        return masters

    def infer(self, model: nn.Module, images: Tensor) -> Tensor:
        """Return fp32 logits without gradients. A row with an infinity becomes all NaN, so it predicts no class."""
        with torch.no_grad(), self.autocast():
            logits = model(images.to(self.input_dtype)).float()
        return logits.where(logits.isfinite().all(1, keepdim=True), torch.nan)


class GradScaler:
    """Like torch.amp.GradScaler, which supports neither fp16 gradients nor a fixed scale.

    In every precision, it skips an update whose gradients are not finite, and undoes that update's changes to the
    batch-norm statistics. All its state is on the device, so the host never waits for the GPU.
    """

    def __init__(
        self,
        loss_scale: str,
        precision: Precision,
        model: nn.Module,
        masters: dict[Tensor, Tensor],
        bn_buffers: BatchNormBuffers,
    ) -> None:
        """`loss_scale` is `dynamic` or a number. `masters` is the result of `precision.convert(model)`."""
        self.is_dynamic = loss_scale == "dynamic" and precision.name in FP16_PRECISIONS
        if loss_scale == "dynamic":
            initial_scale = INITIAL_SCALE if self.is_dynamic else 1.0
        else:
            initial_scale = float(loss_scale)
        self.is_enabled = initial_scale != 1
        self.masters, self.bn_buffers = masters, bn_buffers
        self.o2_parameters = [param for param in _o2_half_parameters(model) if param.requires_grad]
        self.loss_scale = torch.tensor(initial_scale, device=precision.device)
        self.found_inf = torch.zeros((), dtype=torch.bool, device=precision.device)
        self.good_updates = torch.zeros((), dtype=torch.int64, device=precision.device)
        self.failures_in_a_row = torch.zeros_like(self.good_updates)
        self.skipped_updates = torch.zeros_like(self.good_updates)

    def scale(self, loss: Tensor) -> Tensor:
        """Return the loss times the loss scale."""
        # The term with 0 turns a non-finite loss into NaN gradients, so that after the all-reduce all ranks skip.
        return loss * (self.loss_scale + 0 * loss.detach())

    @torch.no_grad()
    def unscale_(self, optimizer: torch.optim.Optimizer) -> Tensor:
        """Divide the gradients by the loss scale, and return their total norm. Call it once, before `step`."""
        for param, master in self.masters.items():
            master.grad = None if param.grad is None else param.grad.float()
            param.grad = None
        grads = [param.grad for param in optimized_parameters(optimizer) if param.grad is not None]
        if self.is_enabled:
            torch._foreach_div_(grads, self.loss_scale)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(grads, 2, torch.float32)))
        self.found_inf = ~norm.isfinite()
        return norm

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Call `optimizer.step()`, unless a gradient is not finite."""
        step_unless(self.found_inf, optimizer)
        if self.masters:
            torch._foreach_copy_(list(self.masters), list(self.masters.values()))
        self.bn_buffers.rollback_if(self.found_inf)

    def update(self) -> None:
        """Count skipped updates, and adapt a dynamic loss scale."""
        is_failure = skipped = self.found_inf
        if self.is_dynamic:
            is_failure = skipped & (self.loss_scale <= 1)  # Overflows are expected while the scale can still fall.
            self.good_updates = (self.good_updates + 1) * ~skipped
            grows = (self.good_updates % GROWTH_INTERVAL == 0) & ~skipped
            factor = torch.where(skipped, 0.5, torch.where(grows, 2.0, 1.0))
            self.loss_scale = (self.loss_scale * factor).clamp_(1, MAX_SCALE)
        self.failures_in_a_row.add_(is_failure).mul_(skipped)
        self.skipped_updates.add_(skipped)

    def check_divergence(self, updates_per_epoch: int) -> None:
        """Raise an error if updates keep being skipped. This waits for the device, and all ranks decide alike."""
        in_a_row = int(self.failures_in_a_row)
        if in_a_row >= min(MAX_FAILURES_IN_A_ROW, max(2, updates_per_epoch)):
            raise UserError(
                f"the loss or a gradient was not finite in the last {in_a_row} updates, which were skipped. "
                "Lower the learning rate (--lr), or try --warmup, --grad_clip or --precision fp32."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "masters": list(self.masters.values()),
            "loss_scale": {"value": self.loss_scale, "good_updates": self.good_updates} if self.is_dynamic else {},
            "failures_in_a_row": self.failures_in_a_row,
            "skipped_updates": self.skipped_updates,
        }

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call this after loading the model."""
        # Saved masters are more precise than the saved fp16 parameters, so they are used in any precision.
        for param, value in zip(self.o2_parameters, state["masters"], strict=False):
            self.masters.get(param, param).copy_(value)
        if self.is_dynamic and state["loss_scale"]:
            self.loss_scale.copy_(state["loss_scale"]["value"])
            self.good_updates.copy_(state["loss_scale"]["good_updates"])
        self.failures_in_a_row.copy_(state["failures_in_a_row"])
        self.skipped_updates.copy_(state["skipped_updates"])
