"""A frozen model that sees the student's images, at its own size and in its own normalisation."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imtrain.models.build import Architecture, place_model
from imtrain.models.inspect import FeatureTap
from imtrain.models.libraries import names_weights, published_settings
from imtrain.models.weights import load_weights
from imtrain.results.checkpoint import Description, Export, WeightsFile
from imtrain.system.errors import UserError
from imtrain.system.sizes import PlainSize, Size

OTHER_CLASSES = (
    "Fine-tune the teacher on this data first, or teach by features: --teacher_logit_weight 0 "
    "--teacher_feature_weight 1."
)


@dataclasses.dataclass(frozen=True)
class TeacherFlags:
    teacher_arch: str | None
    teacher_pretrained: bool
    teacher_load_parameters_from: str | None
    teacher_input_image_size: PlainSize | None
    teacher_logit_weight: float


class _Loaded(NamedTuple):
    model: nn.Module
    mean: list[float]
    std: list[float]


@contextlib.contextmanager
def about_teacher() -> Iterator[None]:
    """The code that reads and builds models does not know whose they are."""
    try:
        yield
    except UserError as error:
        if str(error).startswith(("the teacher", "cannot use the teacher")):
            raise
        raise UserError(f"cannot use the teacher: {error}") from error


def teacher_preprocessing(arch: str | None, pretrained: bool, file: WeightsFile | None) -> dict[str, Any] | None:
    """What the teacher's weights were trained with, by flag name. None for bare weights, which do not tell."""
    if described := file and (file.checkpoint or file.export):
        return dataclasses.asdict(described.preprocessing)
    with about_teacher():
        return published_settings(arch) if arch and (pretrained or names_weights(arch)) else None


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    if maps.shape[2:] == size:
        return maps
    shrinks = size[0] < maps.shape[2] or size[1] < maps.shape[3]
    return F.interpolate(maps.float(), size, mode="bilinear", antialias=shrinks).to(maps.dtype)


class Teacher:
    """Not a module, so that it stays out of checkpoints, gradient reduction and `train()`."""

    def __init__(
        self,
        flags: TeacherFlags,
        file: WeightsFile | None,
        student: Description,
        sizes: list[Size],
        device: torch.device,
    ) -> None:
        """`sizes` are the student's. The teacher has them too, unless its own is known or given."""
        self.size = Size.of(flags.teacher_input_image_size) if flags.teacher_input_image_size else None
        with about_teacher():
            model, own_mean, own_std = _load(flags, file, student)
            outputs = place_model(model, device, [self.size] if self.size else sizes, "teacher")
        self.model = model.requires_grad_(False)
        self.name = file.checkpoint.trusted_arch(flags.teacher_arch) if file and file.checkpoint else flags.teacher_arch
        self.file = file.weights.file if file else None
        _check_class_count(outputs, flags, student)
        self.tap: FeatureTap | None = None

        def per_channel(values: list[float]) -> Tensor:
            return torch.tensor(values, device=device)[:, None, None]

        # Together these turn the student's normalisation into the teacher's.
        self.scale = per_channel(student.preprocessing.std) / per_channel(own_std)
        self.shift = (per_channel(student.preprocessing.mean) - per_channel(own_mean)) / per_channel(own_std)

    def describe(self) -> str:
        size = f"{self.size} px" if self.size else "the student's size, as its weights do not record their own"
        return f"{self.name} with {self.file or 'its published weights'}, at {size}"

    @torch.no_grad()
    def __call__(self, images: Tensor, student_size: Size) -> tuple[list[Tensor], Tensor]:
        """Its feature maps, if it is tapped, and its logits."""
        images = (resized(images, self.size or student_size) * self.scale + self.shift).to(images.dtype)
        return self.tap(images) if self.tap else ([], self.model(images))


def _load(flags: TeacherFlags, file: WeightsFile | None, student: Description) -> _Loaded:
    arch, classes = flags.teacher_arch, len(student.classes)
    # Bare weights do not tell their normalisation, so they are taken to have the student's.
    known = teacher_preprocessing(arch, flags.teacher_pretrained, file) or dataclasses.asdict(student.preprocessing)
    if described := file and (file.checkpoint or file.export):
        _check_classes(described, flags, student)
    if file and file.checkpoint:
        return _Loaded(file.checkpoint.build_model(arch, "--teacher_arch"), known["mean"], known["std"])
    if arch is None:
        raise UserError(
            f"{flags.teacher_load_parameters_from} does not say which architecture it is for. Give --teacher_arch."
        )
    architecture = Architecture(arch, classes, flags.teacher_input_image_size or student.architecture.input_image_size)
    if file is None:
        _check_class_count(known["num_classes"], flags, student)
        model = architecture.build(student.options, pretrained=True)
    else:
        model = architecture.build(student.options)
        _check_class_count(file.weights.classes_for(model) or classes, flags, student)
        load_weights(model, file.weights, classes, may_reset_head=not flags.teacher_logit_weight)
    return _Loaded(model, known["mean"], known["std"])


def _check_classes(teacher: Description | Export, flags: TeacherFlags, student: Description) -> None:
    if not flags.teacher_logit_weight:
        return
    _check_class_count(len(teacher.classes), flags, student)
    for theirs, ours in zip(teacher.classes, student.classes, strict=True):
        if theirs != ours:
            raise UserError(f"the teacher has the class {theirs!r} where the data has {ours!r}. {OTHER_CLASSES}")
    if teacher.multi_label != student.multi_label:
        raise UserError(f"only one of the teacher and the student has --multi_label. {OTHER_CLASSES}")


def _check_class_count(teachers: int, flags: TeacherFlags, student: Description) -> None:
    if flags.teacher_logit_weight and teachers != len(student.classes):
        raise UserError(
            f"the teacher's logits have shape (N, {teachers}) and the student's (N, {len(student.classes)}). "
            + OTHER_CLASSES
        )
