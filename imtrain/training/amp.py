"""Number formats: autocast, fp16 models with master weights, and the loss scale."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from imtrain.models.inspect import is_norm_layer
from imtrain.system.devices import has_native_bf16

APEX_LEVELS = {"O0": "fp32", "O1": "fp16", "O2": "O2", "O3": "O3"}
AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "O2": torch.float16}
FP16_KINDS = ("fp16", "O2", "O3")
INITIAL_SCALE, MAX_SCALE, GROWTH_INTERVAL = 2.0**16, 2.0**24, 2000


def choose_precision(precision: str, fp16: bool, apex_level: str | None, device: torch.device) -> str:
    """The one name for what the three ways of asking come to."""
    if apex_level:
        return APEX_LEVELS[apex_level]
    if fp16:
        return "fp16"
    return without_emulation("bf16", device) if precision == "auto" else precision


def without_emulation(name: str, device: torch.device) -> str:
    """fp32 in place of bf16 on hardware that would have to emulate it, which takes many times as long."""
    return "fp32" if name == "bf16" and not has_native_bf16(device) else name


def over_fp32_weights(name: str) -> str:
    """The nearest precision for a model that stays in fp32, such as the EMA."""
    return "fp16" if name in FP16_KINDS else name


def outside_norm_layers(model: nn.Module) -> list[nn.Parameter]:
    """The weights that O2 keeps in fp16, each once."""
    layers = itertools.filterfalse(is_norm_layer, model.modules())
    return list(dict.fromkeys(weight for layer in layers for weight in layer.parameters(recurse=False)))


class Precision:
    """One of fp32, bf16, fp16 (autocast over fp32 weights), O2 (fp16 but for norm layers) and O3 (all fp16)."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.is_fp16 = name in FP16_KINDS
        self.input_type = torch.float16 if name in ("O2", "O3") else torch.float32

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        if self.name not in AUTOCAST_TYPES:
            yield
            return
        with torch.autocast(self.device.type, AUTOCAST_TYPES[self.name]):
            yield
        torch.clear_autocast_cache()  # Inside a caller's autocast, torch would keep this step's weights for the next.

    def convert(self, model: nn.Module) -> dict[Tensor, Tensor]:
        """Cast the model's weights in place. Returns the fp32 master of each trained weight that needs one."""
        masters: dict[Tensor, Tensor] = {}
        if self.name == "O3":
            model.half()
        elif self.name == "O2":
            for weight in outside_norm_layers(model):
                if weight.dtype == torch.float32:
                    if weight.requires_grad:
                        masters[weight] = weight.detach().clone()
                    weight.data = weight.data.half()
        return masters

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        """An evaluation forward pass, in fp32 at the end. A row with an infinity is all NaN, so it names no class."""
        with torch.no_grad(), self.autocast():
            logits = model(images.to(self.input_type)).float()
        return logits.where(logits.isfinite().all(1, keepdim=True), torch.nan)


class LossScale:
    """A fixed or dynamic factor, kept on the device. GradScaler takes neither fp16 gradients nor a fixed scale."""

    def __init__(self, setting: str, precision: Precision) -> None:
        self.is_dynamic = setting == "dynamic" and precision.is_fp16
        if setting == "dynamic":
            start = INITIAL_SCALE if precision.is_fp16 else 1.0
        else:
            start = float(setting)
        self.is_active = start != 1
        self.value = torch.tensor(start, device=precision.device)
        self.good_updates = torch.zeros((), dtype=torch.int64, device=precision.device)

    def update(self, failed: Tensor) -> Tensor:
        """Adapt to an update's outcome. Returns whether it failed in a way that a lower scale cannot mend."""
        if not self.is_dynamic:
            return failed
        hopeless = failed & (self.value <= 1)
        self.good_updates = (self.good_updates + 1) * ~failed
        grows = (self.good_updates % GROWTH_INTERVAL == 0) & ~failed
        factor = torch.where(failed, 0.5, torch.where(grows, 2.0, 1.0))
        self.value = (self.value * factor).clamp_(1, MAX_SCALE)
        return hopeless

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "good_updates": self.good_updates} if self.is_dynamic else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_dynamic and state:
            self.value.copy_(state["value"])
            self.good_updates.copy_(state["good_updates"])
