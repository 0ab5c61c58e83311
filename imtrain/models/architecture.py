"""Build a model from its name: torchvision's, timm's, a built-in one, or the user's own file."""

import contextlib
import copy
import dataclasses
import inspect
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from imtrain.models import libraries
from imtrain.models.cifar_resnet import BLOCKS_PER_STAGE, CifarResNet
from imtrain.models.layers import set_batch_norm
from imtrain.models.model_files import imports_beside, load_py_module_from_path, names_python_file, split_reference
from imtrain.system.errors import UserError, first_line
from imtrain.system.files import one_at_a_time


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that it takes to build the model again. The fields are named after their flags."""

    arch: str
    num_classes: int
    input_image_size: int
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
        build = libraries.build_timm if self.arch.startswith(libraries.TIMM) else libraries.build_torchvision
        return build(self.arch, self.num_classes, self.input_image_size, pretrained, self.model_kwargs)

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
        return model


def check_arch(arch: str) -> None:
    """Refuse a name that leads nowhere, without building anything."""
    if names_python_file(arch):
        if not (file := split_reference(arch)[0]).is_file():
            raise UserError(f"there is no model file {file}. Check the path.")
    elif arch.startswith(libraries.TIMM):
        libraries.timm_config(arch)
    elif arch not in BLOCKS_PER_STAGE:
        libraries.torchvision_builder(arch)
