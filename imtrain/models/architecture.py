"""Build a model from its name: torchvision's, timm's, a built-in one, or the user's own file."""

import contextlib
import copy
import dataclasses
import inspect
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from imtrain.models import libraries, timm_models
from imtrain.models.cifar_resnet import BLOCKS_PER_STAGE, CifarResNet
from imtrain.models.layers import set_batch_norm
from imtrain.models.model_files import imports_beside, load_py_module_from_path, names_python_file, split_reference
from imtrain.system.errors import UserError, first_line
from imtrain.system.files import one_at_a_time
from imtrain.system.sizes import PlainSize, Size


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
        if not timm_models.is_from_hub(self.arch):
            return self
        name, _, arguments = timm_models.find_timm_model(self.arch)
        return dataclasses.replace(self, arch=timm_models.TIMM + name, model_kwargs=arguments | self.model_kwargs)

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
        build = timm_models.build_timm if self.arch.startswith(timm_models.TIMM) else libraries.build_torchvision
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
    elif arch.startswith(timm_models.TIMM):
        timm_models.find_timm_model(arch)
    elif arch not in BLOCKS_PER_STAGE:
        libraries.torchvision_builder(arch)
