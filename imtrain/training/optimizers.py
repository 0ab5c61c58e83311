"""Build the optimizer, and the operations on it: setting the learning rate, clipping, stepping and resuming."""

import contextlib
import fnmatch
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from imtrain.config.options import Options
from imtrain.models.inspect import is_norm_layer
from imtrain.system.errors import UserError, first_line, suggestion

INSTALL_APEX = "Build NVIDIA's apex with its CUDA extensions from github.com/NVIDIA/apex (PyPI's apex is unrelated)"


def get_optimizer(
    model: nn.Module,
    opt: Options,
    masters: dict[Tensor, Tensor] | None = None,
    lr_scale: Callable[[str], float] = lambda name: 1.0,
) -> Optimizer:
    """Build the optimizer over the model's trainable parameters, or over their fp32 `masters`.

    `lr_scale` maps a parameter's name to a factor on the learning rate.
    """
    if reserved := sorted({"lr", "weight_decay", "momentum", "nesterov"} & opt.opt_kwargs.keys()):
        raise UserError(f"--opt_kwargs cannot set {reserved[0]}. Use --{reserved[0]}.")
    groups = _parameter_groups(model, opt, masters or {}, lr_scale)
    try:
        return _create_optimizer(groups, opt)
    except (TypeError, ValueError, IndexError) as error:
        raise UserError(f"--optimizer {opt.optimizer} rejects its arguments: {error}. Check --opt_kwargs.") from error


def _without_weight_decay(model: nn.Module) -> set[Tensor]:
    """Biases, norm layers, and whatever a module's `no_weight_decay()` names, as timm's models do."""
    params = dict(model.named_parameters())
    exempt: set[Tensor] = {param for param in params.values() if param.ndim <= 1}
    for prefix, module in model.named_modules():
        if is_norm_layer(module):
            exempt.update(module.parameters(recurse=False))
        for pattern in getattr(module, "no_weight_decay", list)():
            exempt.update(params[name] for name in fnmatch.filter(params, f"{prefix}.{pattern}".lstrip(".")))
    return exempt


def _parameter_groups(
    model: nn.Module, opt: Options, masters: dict[Tensor, Tensor], lr_scale: Callable[[str], float]
) -> list[dict[str, Any]]:
    exempt = set() if opt.no_bn_wd_skip else _without_weight_decay(model)
    groups: dict[tuple[bool, float], list[Tensor]] = {}
    for name, param in model.named_parameters():
        if param.requires_grad:
            groups.setdefault((param in exempt, lr_scale(name)), []).append(masters.get(param, param))
    return [
        {"params": groups[is_exempt, scale], "weight_decay": 0.0 if is_exempt else opt.weight_decay, "lr_scale": scale}
        for is_exempt, scale in sorted(groups, key=lambda key: key[0])
    ]


def _create_optimizer(groups: list[dict[str, Any]], opt: Options) -> Optimizer:
    torch_optimizers: dict[str, tuple[Any, dict[str, Any]]] = {
        "sgd": (torch.optim.SGD, {"momentum": opt.momentum, "nesterov": opt.nesterov, "fused": True}),
        "adam": (torch.optim.Adam, {"fused": True}),
        "adamw": (torch.optim.AdamW, {"fused": True}),
        "adadelta": (torch.optim.Adadelta, {"rho": opt.adadelta_rho, "eps": opt.adadelta_eps}),
        "rmsprop": (torch.optim.RMSprop, {"momentum": opt.momentum}),
    }
    if opt.optimizer not in torch_optimizers:
        return _create_timm_optimizer(groups, opt)
    cls, kwargs = torch_optimizers[opt.optimizer]
    optimizer = cls(groups, **kwargs | opt.opt_kwargs)
    if opt.optimizer == "sgd" and opt.momentum:
        for param in optimized_parameters(optimizer):
            # Fused SGD leaves the buffer uninitialised if its first step is skipped.
            optimizer.state[param]["momentum_buffer"] = torch.zeros_like(param)
    return optimizer


def _create_timm_optimizer(groups: list[dict[str, Any]], opt: Options) -> Optimizer:
    import timm.optim

    name, known = opt.optimizer, timm.optim.list_optimizers()
    if name not in known:
        raise UserError(f"unknown --optimizer {name}.{suggestion(name, map(str, known))} timm's names work too.")
    info = timm.optim.get_optimizer_info(name)
    if info.second_order:
        raise UserError(f"--optimizer {name} needs second derivatives, which are not computed. Choose another.")
    # The parser cannot check this without importing timm. As in its rules, the later flag wins.
    given = [flag for flag in opt.given if flag in ("optimizer", "momentum")]
    if given[-1:] == ["momentum"] and not info.has_momentum:
        raise UserError(f"--momentum has no effect on --optimizer {name}. Remove the flag.")
    # timm silently ignores these two if the optimizer does not take them.
    for keyword, is_supported in ("betas", info.has_betas), ("eps", info.has_eps):
        if keyword in opt.opt_kwargs and not is_supported:
            raise TypeError(f"it has no {keyword}")
    kwargs = {"lr": opt.lr, "momentum": opt.momentum, **opt.opt_kwargs}
    try:
        return timm.optim.create_optimizer_v2(groups, name, **kwargs)  # type: ignore[arg-type]
    except (ImportError, AssertionError, RuntimeError) as error:
        remedy = INSTALL_APEX if name.startswith("fused") else f"Install what it needs ({first_line(error)})"
        raise UserError(f"--optimizer {name} is not available here. {remedy}, or choose another.") from error


def optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1)


def clip_gradients(optimizer: Optimizer, limit: float, mode: str, total_norm: Tensor) -> None:
    """Clip the gradients' total norm, or with the mode `value`, each of their elements."""
    if mode == "norm":
        nn.utils.clip_grads_with_norm_(optimized_parameters(optimizer), limit, total_norm)
    else:
        nn.utils.clip_grad_value_(optimized_parameters(optimizer), limit)


@contextlib.contextmanager
def _contiguous_views(optimizer: Optimizer) -> Iterator[None]:
    """On a CPU, a fused step copies each channels_last tensor to the contiguous layout and back. Views avoid that."""
    fused = [param for group in optimizer.param_groups if group.get("fused") for param in group["params"]]
    params = [param for param in fused if param.is_cpu and param.ndim == 4 and not param.is_contiguous()]

    def permute(*order: int) -> None:
        for param in params:
            for tensor in (param, param.grad, *optimizer.state[param].values()):
                if tensor is not None and tensor.ndim == 4:
                    tensor.data = tensor.data.permute(order)

    permute(0, 2, 3, 1)
    yield
    permute(0, 3, 1, 2)


def step_unless(skip: Tensor, optimizer: Optimizer) -> None:
    if skip.is_cuda and getattr(optimizer, "_step_supports_amp_scaling", False):
        # This is torch.amp.GradScaler's protocol. A fused kernel reads the flag itself, so the host does not wait.
        vars(optimizer).update(found_inf=skip.float(), grad_scale=None)
        optimizer.step()
    elif not skip:
        with _contiguous_views(optimizer):
            optimizer.step()


@torch.no_grad()
def load_optimizer_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Load the saved state, but keep this run's hyperparameters, such as the weight decay."""
    current = optimizer.state_dict()
    if [group["params"] for group in saved["param_groups"]] != [group["params"] for group in current["param_groups"]]:
        raise UserError(
            "a resumed run cannot change the optimizer's parameter groups. "
            "Use the original options, or a new --save_dir."
        )
    # Some optimizers, such as LAMB, keep their step count in the groups.
    groups = [old | new for old, new in zip(saved["param_groups"], current["param_groups"], strict=True)]
    optimizer.load_state_dict(saved | {"state": current["state"] | saved["state"], "param_groups": groups})
    for param, state in optimizer.state.items():
        for key, value in state.items():
            # Fused kernels ignore strides, so each state tensor must have its parameter's memory layout.
            if isinstance(value, Tensor) and value.ndim > 1 and value.shape == param.shape:
                state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)
