"""Build a model from its name, load its initial weights, and move it to the device."""

import contextlib
import copy
import dataclasses
import inspect
import logging
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imtrain.config.options import Options
from imtrain.distributed.comm import ProcessGroup
from imtrain.models import libraries
from imtrain.models.cifar import BLOCKS_PER_STAGE, CifarResNet
from imtrain.models.inspect import (
    TOO_LARGE,
    ModelInputError,
    initialise,
    output_classes,
    recompute_activations,
    set_batch_norm,
    watching,
)
from imtrain.models.libraries import TIMM, build_timm, find_timm_model, is_from_hub, published_settings
from imtrain.models.user_file import imports_beside, load_py_module_from_path, names_python_file, split_reference
from imtrain.models.weights import Weights, load_weights
from imtrain.system.devices import explaining_out_of_memory
from imtrain.system.errors import UserError, first_line, some_of
from imtrain.system.files import one_at_a_time
from imtrain.system.sizes import PlainSize, Size

log = logging.getLogger("imtrain")


# Build a model from its name: torchvision's, timm's, a built-in one, or the user's own file.


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that it takes to build the model again. The fields are named after their flags."""

    arch: str
    num_classes: int
    input_image_size: PlainSize
    model_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    model_argv: list[str] = dataclasses.field(default_factory=list)
    bn_eps: float | None = None

    def build(self, options: Mapping[str, Any], pretrained: bool = False) -> nn.Module:
        """`options` are for a model file that asks for `opt`. A published head for another class count is replaced."""
        if self.model_argv and not names_python_file(self.arch):
            raise UserError(f"unknown flag {self.model_argv[0]}. Only a model file takes flags of its own.")
        if names_python_file(self.arch):
            model = self._from_file(options)
        else:
            downloading = one_at_a_time("download") if pretrained else contextlib.nullcontext()
            with self._explaining_failures(), downloading:
                model = self._from_library(pretrained)
        set_batch_norm(model, eps=self.bn_eps)
        return model

    def self_contained(self) -> "Architecture":
        """For a checkpoint, which must open after a hub folder has gone."""
        if not is_from_hub(self.arch):
            return self
        name, _, arguments = find_timm_model(self.arch)
        return dataclasses.replace(self, arch=TIMM + name, model_kwargs=arguments | self.model_kwargs)

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except TypeError as error:
            raise UserError(f"{self.arch} refuses its arguments: {error}. Check --model_kwargs.") from error
        except Exception as error:  # The hubs' clients raise many kinds.
            remedy = "If its weights cannot be downloaded here, give them as a file."
            raise UserError(f"cannot build {self.arch}: {first_line(error)}. {remedy}") from error

    def _from_library(self, pretrained: bool) -> nn.Module:
        if self.arch in BLOCKS_PER_STAGE:
            return CifarResNet(BLOCKS_PER_STAGE[self.arch], self.num_classes, **self.model_kwargs)
        build = build_timm if self.arch.startswith(TIMM) else libraries.build_torchvision
        return build(self.arch, self.num_classes, Size.of(self.input_image_size), pretrained, self.model_kwargs)

    def _from_file(self, options: Mapping[str, Any]) -> nn.Module:
        file, name = split_reference(self.arch)
        if not name:
            raise UserError(f"{self.arch} does not say which model. Write it as {file.name}:Name.")
        build = load_py_module_from_path(self.arch)
        signature = inspect.signature(build)
        if self.model_argv and "argv" not in signature.parameters:
            raise UserError(f"unknown flag {self.model_argv[0]}, and {name} has no `argv` parameter to take it.")
        # Copies, so that nothing the file does to them reaches the run.
        offered = {"opt": Namespace(**copy.deepcopy(dict(options))), "argv": list(self.model_argv)}
        asked_for = {name: value for name, value in offered.items() if name in signature.parameters}
        arguments = {"num_classes": self.num_classes} | asked_for | self.model_kwargs
        with self._explaining_failures():
            signature.bind(**arguments)
        with imports_beside(file):
            model = build(**arguments)
        if not isinstance(model, nn.Module):
            raise UserError(f"{self.arch} gave a {type(model).__name__}. Make it return a torch.nn.Module.")
        model.register_forward_hook(partial(_only_logits, classes=self.num_classes))
        return model


def _only_logits(model: nn.Module, inputs: Any, output: Any, classes: int) -> Any:
    """Of several outputs, the one called `logits`, or else the first with a column for each class."""
    if isinstance(output, Tensor):
        return output
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else []
    return next((x for x in (named, *parts) if isinstance(x, Tensor) and x.shape[1:] == (classes,)), output)


def check_arch(arch: str) -> None:
    """Refuse a name that leads nowhere, without building anything."""
    if names_python_file(arch):
        if not (file := split_reference(arch)[0]).is_file():
            raise UserError(f"there is no model file {file}. Check the path.")
    elif arch.startswith(TIMM):
        find_timm_model(arch)
    elif arch not in BLOCKS_PER_STAGE:
        libraries.torchvision_builder(arch)


# Put a model on its device. The two changes that this may make to it leave its results and its state dict alone.


def _gives_one_pixel(conv: nn.Conv2d, maps: Tensor) -> bool:
    return maps.ndim == 4 and max(maps.shape[2:]) <= min(2, *conv.stride)


class SmallMapConv2d(nn.Conv2d):
    """Where a 3x3 convolution gives a 1x1 map, most of its taps meet only padding, yet CPU kernels work through them.

    ImageNet networks end in such maps at 32 px. This leaves those taps out.
    """

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _gives_one_pixel(self, input):
            return super()._conv_forward(input, weight, bias)
        height, width = input.shape[2:]
        # Taken through the permuted view, the weight's gradient comes out in channels_last.
        taps = weight.permute(0, 2, 3, 1)[:, 1 : 1 + height, 1 : 1 + width]
        return nn.functional.linear(input.permute(0, 2, 3, 1).flatten(1), taps.flatten(1), bias)[:, :, None, None]


def _is_plain_3x3(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or layer.groups != 1:
        return False
    return layer.kernel_size == (3, 3) and layer.padding == (1, 1) and layer.dilation == (1, 1)


def _with_plain_layout(model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].contiguous()


def _count_outputs(model: nn.Module, size: Size, role: str) -> int:
    try:
        return output_classes(model, size, role)
    except ModelInputError:
        # Code that calls .view on a feature map needs the plain layout, and then for its input too.
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        model.register_forward_pre_hook(_with_plain_layout)
        outputs = output_classes(model, size, role)
        log.info(
            "The %s fails in the channels_last layout, so it runs in the plain one, which is slower. "
            "The usual cause is .view on a feature map, where .reshape would do.",
            role,
        )
        return outputs


def place_model(model: nn.Module, device: torch.device, sizes: Iterable[Size], role: str = "model") -> int:
    """Move the model, in channels_last if it can take that, and try it at each size. Returns its number of outputs."""
    with explaining_out_of_memory(TOO_LARGE.format(role=role)):
        model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    names = {layer: name for name, layer in model.named_modules() if _is_plain_3x3(layer)}
    small: dict[str, nn.Module] = {}

    def note_if_small(conv: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if inputs and _gives_one_pixel(conv, inputs[0]):
            small[names[conv]] = conv

    with watching(names, note_if_small):
        counts = {str(size): _count_outputs(model, size, role) for size in sorted(set(sizes))}
    if len(set(counts.values())) > 1:
        raise UserError(f"the {role}'s outputs depend on the image size ({counts}). Make it pool its last map.")
    if small and device.type == "cpu":
        for conv in small.values():
            conv.__class__ = SmallMapConv2d
        log.info(
            "These convolutions of the %s give 1x1 maps, so they skip the taps that meet only padding, "
            "which is faster and gives the same result: %s",
            role,
            some_of(list(small)),
        )
    return counts.popitem()[1]


# The model that a run starts from: built, initialised or loaded, the same on all ranks, and on its device.


class Built(NamedTuple):
    model: nn.Module
    has_new_head: bool
    """Whether the head has not come from the weights."""


def build_model(
    architecture: Architecture,
    opt: Options,
    weights: Weights | None,
    sizes: Iterable[Size],
    comm: ProcessGroup,
    options: Mapping[str, Any],
) -> Built:
    """In fp32. `weights` take the place of published ones. `options` are for a model file that asks for `opt`."""
    classes, is_published = architecture.num_classes, opt.pretrained and weights is None
    model = architecture.build(options, pretrained=is_published)
    has_new_head = True
    if not is_published:
        initialise(model, opt.weight_init)
    elif has_new_head := (published := published_settings(architecture.arch)["num_classes"]) != classes:
        log.info("The published head is for %d classes, so it was reset for %d.", published, classes)
    if weights is not None:
        has_new_head = load_weights(model, weights, classes, may_reset_head=not (opt.strict_load or opt.evaluate_only))
    set_batch_norm(model, momentum=opt.bn_momentum)
    if comm.size > 1:
        model.load_state_dict(comm.on_main(model.state_dict))
    if (outputs := place_model(model, comm.device, sizes)) != classes:
        raise UserError(f"the model has {outputs} outputs for {classes} classes. Make it use num_classes.")
    if opt.grad_checkpointing and not opt.evaluate_only:
        recompute_activations(model)
    return Built(model, has_new_head)
