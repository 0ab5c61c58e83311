"""The loss terms that come from a teacher: on its logits, and on its feature maps."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from imtrain.models.inspect import FeatureTap, probe_images
from imtrain.system.errors import UserError
from imtrain.system.sizes import PlainSize, Size
from imtrain.training.teacher import Teacher, resized
from imtrain.training.terms import Term


@dataclasses.dataclass(frozen=True)
class DistillationFlags:
    teacher_logit_weight: float
    teacher_temperature: float
    teacher_feature_weight: float
    target_downsample_ratio: int
    ts_proj_no_bn: bool
    ts_proj_no_relu: bool
    ts_clip: float | None
    input_image_size: PlainSize
    multi_label: bool


class Distillation(nn.Module):
    """Its own weights are the projections from the student's maps to the teacher's."""

    def __init__(self, student: nn.Module, teacher: Teacher, flags: DistillationFlags) -> None:
        super().__init__()
        self.teacher, self.flags = teacher, flags
        self.projections = nn.ModuleList()
        self.tap: FeatureTap | None = None
        if flags.teacher_feature_weight:
            size, stride = Size.of(flags.input_image_size), flags.target_downsample_ratio
            self.tap = FeatureTap(student, size, stride)
            teacher.tap = FeatureTap(teacher.model, teacher.size or size, stride)
            self._add_projections(self.tap, probe_images(student.eval(), size))

    def _add_projections(self, tap: FeatureTap, images: Tensor) -> None:
        with torch.no_grad():
            student_maps, _ = tap(images)
            teacher_maps, _ = self.teacher(images, Size(*images.shape[2:]))
        if not student_maps or len(student_maps) != len(teacher_maps):
            ours, theirs = ([tuple(each.shape[1:]) for each in maps] for maps in (student_maps, teacher_maps))
            raise UserError(
                f"from stride {self.flags.target_downsample_ratio} on, the student has the maps {ours} and the teacher "
                f"{theirs}. Change --target_downsample_ratio, or teach by logits with --teacher_feature_weight 0."
            )
        for student_map, teacher_map in zip(student_maps, teacher_maps, strict=True):
            self.projections.append(self._projection(student_map.shape[1], teacher_map.shape[1]))
        self.projections.to(images.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _projection(self, inputs: int, outputs: int) -> nn.Sequential:
        layers = nn.Sequential(nn.Conv2d(inputs, outputs, 1, bias=self.flags.ts_proj_no_bn))
        if not self.flags.ts_proj_no_bn:
            layers.append(nn.BatchNorm2d(outputs))
        if not self.flags.ts_proj_no_relu:
            layers.append(nn.ReLU())
        return layers

    def forward(self, student: nn.Module, images: Tensor, size: Size) -> tuple[Tensor, dict[str, Term]]:
        """The student's logits, and the terms."""
        teacher_maps, teacher_logits = self.teacher(images, size)  # First, so that its memory is free for the student.
        images = resized(images, size)
        maps, logits = self.tap(images) if self.tap else ([], student(images))
        logits = logits.float()
        terms = {}
        if weight := self.flags.teacher_logit_weight:
            terms["logit_loss"] = Term(self._logit_loss(logits, teacher_logits.float()), weight)
        if weight := self.flags.teacher_feature_weight:
            stages = list(map(self._stage_loss, self.projections, maps, teacher_maps))
            terms["feature_loss"] = Term(torch.stack(stages).sum(0), weight)
        return logits, terms

    def _logit_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        temperature = self.flags.teacher_temperature
        if self.flags.multi_label:
            wanted = (teacher_logits / temperature).sigmoid()
            losses = F.binary_cross_entropy_with_logits(logits / temperature, wanted, reduction="none")
            return losses.mean(1) * temperature**2
        wanted = (teacher_logits / temperature).softmax(1)
        return F.cross_entropy(logits / temperature, wanted, reduction="none") * temperature**2

    def _stage_loss(self, projection: nn.Module, feature: Tensor, wanted: Tensor) -> Tensor:
        wanted = resized(wanted.float(), feature.shape[2:])
        if limit := self.flags.ts_clip:
            wanted = wanted.clamp(-limit, limit)
        return F.smooth_l1_loss(projection(feature).float(), wanted, reduction="none").mean((1, 2, 3))
