"""Make the optimizer. Each of its groups has a weight decay, and a scale on the schedule's rate."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imtrain.models.layers import is_norm_layer
from imtrain.system.errors import UserError, first_line, suggestion

APEX_STEP = "Build NVIDIA's apex with its CUDA extensions from github.com/NVIDIA/apex (PyPI's apex is another project)"


@dataclasses.dataclass(frozen=True)
class OptimizerFlags:
    optimizer: str
    lr: float
    momentum: float
    nesterov: bool
    adadelta_rho: float
    adadelta_eps: float
    weight_decay: float
    no_bn_wd_skip: bool
    given: tuple[str, ...]
    """The flags that the user set, the latest last."""


class _GroupKey(NamedTuple):
    is_spared: bool
    lr_scale: float


def _groups(
    model: nn.Module, flags: OptimizerFlags, masters: dict[Tensor, Tensor], lr_scale: Callable[[str], float] | None
) -> list[dict[str, Any]]:
    in_norm = {weight for layer in model.modules() if is_norm_layer(layer) for weight in layer.parameters(False)}
    members: dict[_GroupKey, list[Tensor]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_spared = not flags.no_bn_wd_skip and (weight.ndim <= 1 or weight in in_norm)
            key = _GroupKey(is_spared, lr_scale(name) if lr_scale else 1.0)
            members.setdefault(key, []).append(masters.get(weight, weight))
    return [
        {"params": members[key], "weight_decay": 0.0 if key.is_spared else flags.weight_decay, "lr_scale": key.lr_scale}
        for key in sorted(members, key=lambda key: key.is_spared)
    ]


def get_optimizer(
    model: nn.Module,
    flags: OptimizerFlags,
    masters: dict[Tensor, Tensor] | None = None,
    lr_scale: Callable[[str], float] | None = None,
) -> torch.optim.Optimizer:
    """Over the model's weights, or their fp32 masters. `lr_scale` gives a weight's share of the rate by its name."""
    groups = _groups(model, flags, masters or {}, lr_scale)
    if flags.optimizer == "sgd":
        return _sgd(groups, flags)
    if flags.optimizer == "adam":
        return torch.optim.Adam(groups, fused=True)
    if flags.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    if flags.optimizer == "adadelta":
        return torch.optim.Adadelta(groups, rho=flags.adadelta_rho, eps=flags.adadelta_eps)
    if flags.optimizer == "rmsprop":
        return torch.optim.RMSprop(groups, momentum=flags.momentum)
    return _timm_optimizer(groups, flags)


def _sgd(groups: list[dict[str, Any]], flags: OptimizerFlags) -> torch.optim.Optimizer:
    sgd = torch.optim.SGD(groups, momentum=flags.momentum, nesterov=flags.nesterov, fused=True)
    if flags.momentum:
        for group in groups:
            for weight in group["params"]:
                # Fused SGD leaves these uninitialised if its first update is skipped.
                sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return sgd


def _timm_optimizer(groups: list[dict[str, Any]], flags: OptimizerFlags) -> torch.optim.Optimizer:
    import timm.optim

    name, known = flags.optimizer, timm.optim.list_optimizers()
    if name not in known:
        raise UserError(f"unknown --optimizer {name}.{suggestion(name, map(str, known))} timm's names work too.")
    about = timm.optim.get_optimizer_info(name)
    if about.second_order:
        raise UserError(f"--optimizer {name} needs second derivatives, which are not computed. Choose another.")
    # Only timm knows this, so it is not among the parser's rules. As there, the later flag wins.
    deciding = [flag for flag in flags.given if flag in ("optimizer", "momentum")]
    if deciding[-1:] == ["momentum"] and not about.has_momentum:
        raise UserError(f"--momentum has no effect on --optimizer {name}. Drop the flag.")
    try:
        return timm.optim.create_optimizer_v2(groups, name, lr=flags.lr, momentum=flags.momentum)  # type: ignore[arg-type]
    except (ImportError, AssertionError, RuntimeError) as error:
        remedy = APEX_STEP if name.startswith("fused") else f"Install what it needs ({first_line(error)})"
        raise UserError(f"--optimizer {name} is not available here. {remedy}, or choose another.") from error
