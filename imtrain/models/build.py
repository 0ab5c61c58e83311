"""Build a model from its name, initialise or load its weights, and move it to the device."""

import contextlib
import copy
import dataclasses
import inspect
import logging
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from imtrain.config.options import Options
from imtrain.distributed.comm import ProcessGroup
from imtrain.models.cifar import BLOCKS_PER_STAGE, CifarResNet
from imtrain.models.inspect import forward_hooks, probe_images
from imtrain.models.libraries import (
    TIMM,
    build_timm,
    build_torchvision,
    find_timm_model,
    is_from_hub,
    pretrained_settings,
    torchvision_builder,
)
from imtrain.models.user_file import is_model_file, load_py_module_from_path, local_imports, split_reference
from imtrain.models.weights import Weights, load_weights
from imtrain.system.devices import explain_out_of_memory
from imtrain.system.errors import UserError, first_line, join_first_few
from imtrain.system.files import cache_lock
from imtrain.system.sizes import PlainSize, Size

log = logging.getLogger("imtrain")

# torch raises a plain RuntimeError for these failures, so only the message identifies them.
DEVICE_ERROR = re.compile(r"CUDA error|cuDNN error|CUBLAS_STATUS|unable to find an engine")
CHANNELS_ERROR = re.compile(r"to have (\d+) channels, but got 3 channels")
OUT_OF_MEMORY_ADVICE = "Not even two images fit: stop other programs that use the memory, or choose a smaller {role}."


class ModelInputError(UserError):
    """The model's forward pass fails on the given images."""


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything that is needed to rebuild a model. The fields are named after their flags."""

    arch: str
    num_classes: int
    input_image_size: PlainSize
    model_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    model_argv: list[str] = dataclasses.field(default_factory=list)
    bn_eps: float | None = None

    def build(self, options: Mapping[str, Any], pretrained: bool = False) -> nn.Module:
        """Create the model, replacing a pretrained head that has another number of classes.

        `options` is passed to a model file whose constructor has an `opt` parameter.
        """
        if is_model_file(self.arch):
            model = self._from_file(options)
        elif self.model_argv:
            raise UserError(f"unknown flag {self.model_argv[0]}. Only a model file can take additional flags.")
        else:
            download_lock = cache_lock("download") if pretrained else contextlib.nullcontext()
            with self._explain_failures(), download_lock:
                model = self._from_library(pretrained)
        _configure_batch_norm(model, eps=self.bn_eps)
        return model

    def self_contained(self) -> "Architecture":
        """Replace a hub reference with timm's name and arguments, so that a checkpoint loads without the hub."""
        if not is_from_hub(self.arch):
            return self
        name, _, kwargs = find_timm_model(self.arch)
        return dataclasses.replace(self, arch=TIMM + name, model_kwargs=kwargs | self.model_kwargs)

    @contextlib.contextmanager
    def _explain_failures(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except TypeError as error:
            raise UserError(f"invalid arguments for {self.arch}: {error}. Check --model_kwargs.") from error
        except Exception as error:  # The download clients raise many exception types.
            remedy = "If its weights cannot be downloaded here, pass them as a file."
            raise UserError(f"cannot build {self.arch}: {first_line(error)}. {remedy}") from error

    def _from_library(self, pretrained: bool) -> nn.Module:
        if self.arch in BLOCKS_PER_STAGE:
            return CifarResNet(BLOCKS_PER_STAGE[self.arch], self.num_classes, **self.model_kwargs)
        build = build_timm if self.arch.startswith(TIMM) else build_torchvision
        return build(self.arch, self.num_classes, Size.of(self.input_image_size), pretrained, self.model_kwargs)

    def _from_file(self, options: Mapping[str, Any]) -> nn.Module:
        file, name = split_reference(self.arch)
        if not name:
            raise UserError(f"{self.arch} does not name a class or function. Write it as {file.name}:Name.")
        constructor = load_py_module_from_path(self.arch)
        signature = inspect.signature(constructor)
        if self.model_argv and "argv" not in signature.parameters:
            raise UserError(f"unknown flag {self.model_argv[0]}, and {name} has no `argv` parameter to receive it.")
        # The model file gets copies, so that it cannot change the run's options.
        optional = {"opt": Namespace(**copy.deepcopy(dict(options))), "argv": list(self.model_argv)}
        requested = {key: value for key, value in optional.items() if key in signature.parameters}
        kwargs = {"num_classes": self.num_classes} | requested | self.model_kwargs
        with self._explain_failures():
            signature.bind(**kwargs)
        with local_imports(file):
            model = constructor(**kwargs)
        if not isinstance(model, nn.Module):
            raise UserError(f"{self.arch} returned a {type(model).__name__}. Make it return a torch.nn.Module.")
        model.register_forward_hook(partial(_select_logits, classes=self.num_classes))
        return model


def _select_logits(model: nn.Module, inputs: Any, output: Any, classes: int) -> Any:
    """Reduce multiple outputs to the one named `logits`, or else to the first with one column per class."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        candidates = [output.get("logits"), *output.values()]
    else:
        candidates = [getattr(output, "logits", None), *(output if isinstance(output, tuple | list) else [])]
    return next((x for x in candidates if isinstance(x, Tensor) and x.shape[1:] == (classes,)), output)


def check_arch(arch: str) -> None:
    """Raise a UserError for an unknown architecture, without building the model."""
    if is_model_file(arch):
        file, _ = split_reference(arch)
        if not file.is_file():
            raise UserError(f"there is no model file {file}. Check the path.")
    elif arch.startswith(TIMM):
        find_timm_model(arch)
    elif arch not in BLOCKS_PER_STAGE:
        torchvision_builder(arch)


def build_model(
    opt: Options, weights: Weights | None, sizes: Iterable[Size], comm: ProcessGroup
) -> tuple[nn.Module, bool]:
    """Return the model that a run starts from, and whether its head is new and not from the loaded weights.

    The model is in fp32, on its device, and identical on all ranks. `weights` takes precedence over --pretrained.
    """
    architecture = opt.to_dataclass(Architecture)
    classes = architecture.num_classes
    pretrained = opt.pretrained and weights is None
    model = architecture.build(vars(opt), pretrained)
    if pretrained:
        pretrained_classes = pretrained_settings(architecture.arch)["num_classes"]
        has_new_head = pretrained_classes != classes
        if has_new_head:
            log.info("The pretrained head has %d classes, so it was reset for %d.", pretrained_classes, classes)
    else:
        _init_weights(model, opt.weight_init)
        may_reset_head = not (opt.strict_load or opt.evaluate_only)
        has_new_head = weights is None or load_weights(model, weights, classes, may_reset_head)
    _configure_batch_norm(model, momentum=opt.bn_momentum)
    if comm.size > 1:
        model.load_state_dict(comm.on_main(model.state_dict))
    if (outputs := place_model(model, comm.device, sizes)) != classes:
        raise UserError(f"the model has {outputs} outputs for {classes} classes. Make it use num_classes.")
    if opt.grad_checkpointing and not opt.evaluate_only:
        enable_grad_checkpointing(model)
    return model, has_new_head


def _init_weights(model: nn.Module, method: str) -> None:
    if method == "custom":
        init_parameters = getattr(model, "init_parameters", None)
        if init_parameters is None:
            raise UserError("--weight_init custom needs a model with init_parameters(). Add one, or remove the flag.")
        with torch.no_grad():
            init_parameters()
    elif method != "None":
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
                if method == "xavier":
                    nn.init.xavier_normal_(layer.weight)
                else:
                    nn.init.kaiming_normal_(layer.weight, a=0.25)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)


def _configure_batch_norm(model: nn.Module, momentum: float | None = None, eps: float | None = None) -> None:
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.momentum = layer.momentum if momentum is None else momentum
            layer.eps = layer.eps if eps is None else eps


def enable_grad_checkpointing(model: nn.Module) -> None:
    """Turn on gradient checkpointing in a model from timm or Hugging Face's transformers."""
    for module in model.modules():
        try:
            if hasattr(module, "set_grad_checkpointing"):
                return module.set_grad_checkpointing(True)  # type: ignore[operator]
            if hasattr(module, "gradient_checkpointing_enable"):
                return module.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
        except (AssertionError, NotImplementedError, ValueError):  # Models without support raise one of these.
            break
    raise UserError("this model does not support --grad_checkpointing. Remove the flag, or use a timm model that does.")


# Moving a model to its device. Neither channels_last nor SmallMapConv2d changes its outputs or its state dict.


def place_model(model: nn.Module, device: torch.device, sizes: Iterable[Size], role: str = "model") -> int:
    """Move the model to the device, in channels_last if possible, and run it once at each image size.

    Returns the number of outputs, and leaves the model in eval mode. `role` names the model in messages.
    """
    conv_names = {layer: name for name, layer in model.named_modules() if _is_plain_3x3(layer)}
    small_convs: dict[str, nn.Module] = {}

    def record_if_small(conv: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if inputs and _has_1x1_output(conv, inputs[0]):
            small_convs[conv_names[conv]] = conv

    with explain_out_of_memory(OUT_OF_MEMORY_ADVICE.format(role=role)):
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    with forward_hooks(conv_names, record_if_small):
        counts = {str(size): _count_outputs_in_any_format(model, size, role) for size in sorted(set(sizes))}
    if len(set(counts.values())) > 1:
        raise UserError(f"the {role}'s outputs depend on the image size ({counts}). Add global pooling to it.")
    if small_convs and device.type == "cpu":
        for conv in small_convs.values():
            conv.__class__ = SmallMapConv2d
        log.info(
            "These convolutions of the %s output 1x1 maps, so they skip the kernel elements that cover only padding, "
            "which is faster and gives the same result: %s",
            role,
            join_first_few(list(small_convs)),
        )
    return counts.popitem()[1]


def _count_outputs_in_any_format(model: nn.Module, size: Size, role: str) -> int:
    """Count the outputs, and switch to the contiguous memory format if the model fails in channels_last."""
    try:
        return _count_outputs(model, size, role)
    except ModelInputError:
        # A model that calls .view on a feature map needs contiguous weights and inputs.
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        model.register_forward_pre_hook(_make_input_contiguous)
        outputs = _count_outputs(model, size, role)
        log.info(
            "The %s fails in channels_last, so it runs in the contiguous memory format, which is slower. "
            "The usual cause is .view on a feature map: use .reshape instead.",
            role,
        )
        return outputs


def _make_input_contiguous(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].contiguous()


def _count_outputs(model: nn.Module, size: Size, role: str) -> int:
    try:
        with torch.no_grad(), explain_out_of_memory(OUT_OF_MEMORY_ADVICE.format(role=role)):
            logits = model.eval()(probe_images(model, size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise _forward_error(first_line(error).rstrip("."), size, role) from error
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise UserError(f"the {role}'s output is not one tensor of shape (images, classes). Make it return the logits.")
    return logits.shape[1]


def _forward_error(cause: str, size: Size, role: str) -> UserError:
    """Choose the message for a failed forward pass."""
    if DEVICE_ERROR.search(cause):
        remedy = "Check that torch's build matches the GPU and its driver, or use the CPU (--dist_mode cpu)."
        return UserError(f"the GPU fails to run the {role}: {cause}. {remedy}")
    if channels := CHANNELS_ERROR.search(cause):
        return UserError(
            f"the {role} expects images with {channels[1]} channels, but imtrain loads all images as RGB, even "
            "greyscale ones. Build its first layer for 3 channels."
        )
    remedy = "If it needs another size, set --input_image_size, or pass this size to it with --model_kwargs."
    if role == "teacher":
        remedy = "If it needs another size, set --teacher_input_image_size."
    return ModelInputError(f"the {role} fails on {size} px images: {cause}. {remedy}")


class SmallMapConv2d(nn.Conv2d):
    """A 3x3 convolution that is faster on CPUs when its output is 1x1, as at the end of an ImageNet model at 32 px.

    Most of the kernel then covers only padding. CPU kernels still multiply those elements, and this class skips them.
    """

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _has_1x1_output(self, input):
            return super()._conv_forward(input, weight, bias)
        height, width = input.shape[2:]
        # Slicing the permuted view keeps the weight's gradient in channels_last.
        kernel = weight.permute(0, 2, 3, 1)[:, 1 : 1 + height, 1 : 1 + width]
        return nn.functional.linear(input.permute(0, 2, 3, 1).flatten(1), kernel.flatten(1), bias)[:, :, None, None]


def _has_1x1_output(conv: nn.Conv2d, maps: Tensor) -> bool:
    return maps.ndim == 4 and max(maps.shape[2:]) <= min(2, *conv.stride)


def _is_plain_3x3(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or layer.groups != 1:
        return False
    return layer.kernel_size == (3, 3) and layer.padding == (1, 1) and layer.dilation == (1, 1)
