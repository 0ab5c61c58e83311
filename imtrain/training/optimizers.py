"""Make the optimizer. Each of its groups has a weight decay, and a scale on the schedule's rate."""

import dataclasses
import fnmatch
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imtrain.models.inspect import is_norm_layer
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
    opt_kwargs: dict[str, Any]
    given: tuple[str, ...]
    """The flags that the user set, the latest last."""


class _GroupKey(NamedTuple):
    is_spared: bool
    lr_scale: float


def named_as_undecayed(model: nn.Module) -> set[str]:
    """The weights that a module's `no_weight_decay()` names, by their names or by patterns, as timm's models do."""
    patterns = [
        f"{prefix}.{pattern}".lstrip(".")
        for prefix, module in model.named_modules()
        if hasattr(module, "no_weight_decay")
        for pattern in module.no_weight_decay()  # type: ignore[operator]
    ]
    names = [name for name, _ in model.named_parameters()]
    return {name for pattern in patterns for name in fnmatch.filter(names, pattern)}


def _groups(
    model: nn.Module,
    flags: OptimizerFlags,
    masters: dict[Tensor, Tensor],
    lr_scale: Callable[[str], float] | None,
    undecayed: Collection[str],
) -> list[dict[str, Any]]:
    in_norm = {weight for layer in model.modules() if is_norm_layer(layer) for weight in layer.parameters(False)}
    members: dict[_GroupKey, list[Tensor]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_spared = not flags.no_bn_wd_skip and (weight.ndim <= 1 or weight in in_norm or name in undecayed)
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
    undecayed: Collection[str] | None = None,
) -> torch.optim.Optimizer:
    """Over the model's weights, or their fp32 masters. `lr_scale` gives a weight's share of the rate by its name.

    Biases and norm layers have no decay, nor has `undecayed`, which by default is what the model names.
    """
    undecayed = named_as_undecayed(model) if undecayed is None else undecayed
    groups = _groups(model, flags, masters or {}, lr_scale, undecayed)
    if own_flags := sorted({"lr", "weight_decay", "momentum", "nesterov"} & flags.opt_kwargs.keys()):
        raise UserError(f"--opt_kwargs cannot set {own_flags[0]}. Give --{own_flags[0]}.")
    try:
        return _optimizer(groups, flags)
    except (TypeError, ValueError, IndexError) as error:
        raise UserError(f"--optimizer {flags.optimizer} refuses its settings: {error}. Check --opt_kwargs.") from error


def _optimizer(groups: list[dict[str, Any]], flags: OptimizerFlags) -> torch.optim.Optimizer:
    torchs: dict[str, tuple[Any, dict[str, Any]]] = {
        "sgd": (torch.optim.SGD, {"momentum": flags.momentum, "nesterov": flags.nesterov, "fused": True}),
        "adam": (torch.optim.Adam, {"fused": True}),
        "adamw": (torch.optim.AdamW, {"fused": True}),
        "adadelta": (torch.optim.Adadelta, {"rho": flags.adadelta_rho, "eps": flags.adadelta_eps}),
        "rmsprop": (torch.optim.RMSprop, {"momentum": flags.momentum}),
    }
    if flags.optimizer not in torchs:
        return _timm_optimizer(groups, flags)
    kind, settings = torchs[flags.optimizer]
    optimizer = kind(groups, **settings | flags.opt_kwargs)
    if flags.optimizer == "sgd" and flags.momentum:
        for group in groups:
            for weight in group["params"]:
                # Fused SGD leaves these uninitialised if its first update is skipped.
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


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
    # timm drops these two in silence where the optimizer does not take them.
    for setting, is_taken in ("betas", about.has_betas), ("eps", about.has_eps):
        if setting in flags.opt_kwargs and not is_taken:
            raise TypeError(f"it has no {setting}")
    settings = {"lr": flags.lr, "momentum": flags.momentum, **flags.opt_kwargs}
    try:
        return timm.optim.create_optimizer_v2(groups, name, **settings)  # type: ignore[arg-type]
    except (ImportError, AssertionError, RuntimeError) as error:
        remedy = APEX_STEP if name.startswith("fused") else f"Install what it needs ({first_line(error)})"
        raise UserError(f"--optimizer {name} is not available here. {remedy}, or choose another.") from error
