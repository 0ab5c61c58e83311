"""Knowledge distillation: the frozen teacher, the projection of the student's feature maps, and the losses."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imtrain.config.options import Options
from imtrain.models.build import Architecture, place_model
from imtrain.models.inspect import FeatureTap, probe_images
from imtrain.models.libraries import has_pretrained_tag, pretrained_settings
from imtrain.models.weights import load_weights
from imtrain.results.checkpoint import Metadata, WeightsFile
from imtrain.system.errors import UserError
from imtrain.system.sizes import Size
from imtrain.tasks import Task

OTHER_CLASSES = (
    "Fine-tune the teacher on this data first, or distil only its features with --teacher_logit_weight 0 "
    "--teacher_feature_weight 1."
)


class TeacherOutput(NamedTuple):
    logits: Tensor
    features: list[Tensor]
    """One feature map for each stage, or none without --teacher_feature_weight."""


def resize(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize a batch of images or feature maps."""
    if maps.shape[2:] == size:
        return maps
    shrinks = size[0] < maps.shape[2] or size[1] < maps.shape[3]
    return F.interpolate(maps.float(), size, mode="bilinear", antialias=shrinks).to(maps.dtype)


def distillation_losses(
    logits: Tensor, features: list[Tensor], teacher: TeacherOutput, task: Task, opt: Options
) -> dict[str, Tensor]:
    """Return the unweighted loss terms that are turned on, each with one value per image."""
    losses = {}
    if opt.teacher_logit_weight:
        temperature = opt.teacher_temperature
        soft_targets = task.activation(teacher.logits / temperature)
        losses["logit_loss"] = task.loss(logits / temperature, soft_targets) * temperature**2
    if opt.teacher_feature_weight:
        stage_losses = []
        for feature, target in zip(features, teacher.features, strict=True):
            target = resize(target.float(), feature.shape[2:])
            if opt.ts_clip:
                target = target.clamp(-opt.ts_clip, opt.ts_clip)
            stage_losses.append(F.smooth_l1_loss(feature.float(), target, reduction="none").mean((1, 2, 3)))
        losses["feature_loss"] = torch.stack(stage_losses).sum(0)
    return losses


class Teacher(nn.Module):
    """A frozen model that sees the student's images, at its own size and with its own normalisation."""

    def __init__(
        self, opt: Options, file: WeightsFile | None, student: Metadata, sizes: list[Size], device: torch.device
    ) -> None:
        """`sizes` are the student's image sizes. The teacher uses them too, unless its own size is known."""
        super().__init__()
        self.size = Size.of(opt.teacher_input_image_size) if opt.teacher_input_image_size else None
        with teacher_errors():
            model = _load_teacher(opt, file, student)
            outputs = place_model(model, device, [self.size] if self.size else sizes, "teacher")
        _check_class_count(outputs, opt)
        self.model = model.eval().requires_grad_(False)
        self.arch = file.checkpoint.trusted_arch(opt.teacher_arch) if file and file.checkpoint else opt.teacher_arch
        self.file = file.weights.file if file else None
        self.tap: FeatureTap | None = None
        if opt.teacher_feature_weight:
            self.tap = FeatureTap(model, self.size or Size.of(opt.input_image_size), opt.target_downsample_ratio)

        def per_channel(values: list[float]) -> Tensor:
            return torch.tensor(values, device=device)[:, None, None]

        # A plain state dict does not record its normalisation, so it is assumed to be the student's.
        own = teacher_preprocessing(opt, file) or vars(opt)
        self.scale = per_channel(opt.std) / per_channel(own["std"])
        self.shift = (per_channel(opt.mean) - per_channel(own["mean"])) / per_channel(own["std"])

    def describe(self) -> str:
        size = f"{self.size} px" if self.size else "the student's size, because its weights do not record a size"
        return f"{self.arch} with {self.file or 'its pretrained weights'}, at {size}"

    @torch.no_grad()
    def forward(self, images: Tensor, student_size: Size) -> TeacherOutput:
        images = (resize(images, self.size or student_size) * self.scale + self.shift).to(images.dtype)
        features, logits = self.tap(images) if self.tap else ([], self.model(images))
        return TeacherOutput(logits.float(), features)


class ProjectedFeatures(nn.Module):
    """Runs the student, and maps its feature maps to the teacher's channel counts with trainable 1x1 convolutions."""

    def __init__(self, student: nn.Module, teacher: Teacher, opt: Options) -> None:
        super().__init__()
        size = Size.of(opt.input_image_size)
        self.tap = FeatureTap(student, size, opt.target_downsample_ratio)
        images = probe_images(student.eval(), size)
        with torch.no_grad():
            student_maps, teacher_maps = self.tap(images)[0], teacher(images, size).features
        if not student_maps or len(student_maps) != len(teacher_maps):
            ours, theirs = ([tuple(each.shape[1:]) for each in maps] for maps in (student_maps, teacher_maps))
            raise UserError(
                f"from stride {opt.target_downsample_ratio} on, the student has the feature maps {ours} and the "
                f"teacher has {theirs}. Change --target_downsample_ratio, or distil only the logits with "
                "--teacher_feature_weight 0."
            )
        self.projections = nn.ModuleList()
        for student_map, teacher_map in zip(student_maps, teacher_maps, strict=True):
            channels = teacher_map.shape[1]
            layers = nn.Sequential(nn.Conv2d(student_map.shape[1], channels, 1, bias=opt.ts_proj_no_bn))
            if not opt.ts_proj_no_bn:
                layers.append(nn.BatchNorm2d(channels))
            if not opt.ts_proj_no_relu:
                layers.append(nn.ReLU())
            self.projections.append(layers)
        self.to(images.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        maps, logits = self.tap(images)
        return logits, [project(each) for project, each in zip(self.projections, maps, strict=True)]


@contextlib.contextmanager
def teacher_errors() -> Iterator[None]:
    """Say that an error is about the teacher, which the code that loads and builds models cannot know."""
    try:
        yield
    except UserError as error:
        if str(error).startswith(("the teacher", "cannot use the teacher")):
            raise
        raise UserError(f"cannot use the teacher: {error}") from error


def teacher_preprocessing(opt: Options, file: WeightsFile | None) -> dict[str, Any] | None:
    """The preprocessing that the teacher was trained with, by flag name, or None if its weights do not record it."""
    if file and file.metadata:
        return dataclasses.asdict(file.metadata.preprocessing)
    arch = opt.teacher_arch
    with teacher_errors():
        return pretrained_settings(arch) if arch and (opt.teacher_pretrained or has_pretrained_tag(arch)) else None


def _load_teacher(opt: Options, file: WeightsFile | None, student: Metadata) -> nn.Module:
    if file and file.metadata and opt.teacher_logit_weight:
        _check_class_count(len(file.metadata.classes), opt)
        for theirs, ours in zip(file.metadata.classes, student.classes, strict=True):
            if theirs != ours:
                raise UserError(f"the teacher has the class {theirs!r} where the data has {ours!r}. {OTHER_CLASSES}")
        if file.metadata.task is not student.task:
            raise UserError(f"only one of the teacher and the student has --multi_label. {OTHER_CLASSES}")
    arch, num_classes = opt.teacher_arch, opt.num_classes
    if file and file.checkpoint:
        return file.checkpoint.build_model(arch, "--teacher_arch")
    if arch is None:
        raise UserError(f"{opt.teacher_load_parameters_from} does not record its architecture. Pass --teacher_arch.")
    architecture = Architecture(arch, num_classes, opt.teacher_input_image_size or opt.input_image_size)
    if file is None:
        _check_class_count(pretrained_settings(arch)["num_classes"], opt)
        return architecture.build(student.options, pretrained=True)
    model = architecture.build(student.options)
    _check_class_count(file.weights.classes_for(model) or num_classes, opt)
    load_weights(model, file.weights, num_classes, may_reset_head=not opt.teacher_logit_weight)
    return model


def _check_class_count(teacher_classes: int, opt: Options) -> None:
    if opt.teacher_logit_weight and teacher_classes != opt.num_classes:
        raise UserError(
            f"the teacher's logits have shape (N, {teacher_classes}) and the student's (N, {opt.num_classes}). "
            + OTHER_CLASSES
        )
