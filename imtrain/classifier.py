"""A trained model with its classes and preprocessing. This is what `imtrain.load` returns."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from imtrain.data.dataset import ImageDataset
from imtrain.data.formats import PixelRange
from imtrain.data.mixup import Normalizer
from imtrain.data.pixel_range import WHOLE_16_BITS, describe_range
from imtrain.data.prefetch import Prefetcher
from imtrain.data.readers.load import pixel_range_of
from imtrain.data.readers.split import Split
from imtrain.data.readers.unlabelled import unlabelled_images
from imtrain.data.sampler import evaluation_batches
from imtrain.models.cast_weights import CastWeights
from imtrain.models.inspect import head_input, probe_images
from imtrain.models.user_file import names_python_file
from imtrain.results.checkpoint import Checkpoint
from imtrain.results.validation import as_probabilities
from imtrain.system import devices
from imtrain.system.errors import UserError
from imtrain.system.hardware import core_share, is_forked_child, worker_count
from imtrain.system.settings import keeping_freed_memory, torch_defaults
from imtrain.training.amp import AUTOCAST_TYPES, Precision, without_emulation
from imtrain.training.saving import ready_to_score

log = logging.getLogger("imtrain")

MAX_BATCH, MAX_WORKERS = 256, 16
FEW_IMAGES = 8
IMAGES_PER_WORKER = 16  # For fewer, starting a worker costs more than it saves.
FREE_THE_GPU = "End the other programs that use the memory, or choose another GPU with CUDA_VISIBLE_DEVICES."

OneImage = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


class Answers(NamedTuple):
    """For one batch."""

    indices: np.ndarray
    rows: Tensor
    """One for each index, on the CPU."""
    failures: dict[str, str]
    """Why each image that has no row is unreadable, by its name."""


def prediction_device(name: torch.device | str | int | None = None) -> torch.device:
    """Unlike training, predicting goes on without a GPU that torch cannot use, unless that GPU was asked for."""
    if name is not None:
        return devices.named_device(name)
    try:
        return devices.choose_device()
    except devices.UnusableGpuError as error:
        log.warning("Predicting on the CPU: %s", error)
        return devices.CPU


class Classifier:
    """`classes` names the outputs. `module` is the torch model, in evaluation mode, on `device`."""

    def __init__(self, saved: Checkpoint, arch: str | None, device: torch.device) -> None:
        self.classes, self.multi_label, self.preprocessing = saved.classes, saved.multi_label, saved.preprocessing
        self.has_16_bit_scale = saved.has_16_bit_scale
        self.device = device
        # The run's own precision and batch size give the run's own answers.
        self.precision = Precision(without_emulation(saved.precision, device), device)
        with devices.on_device(device):
            self._module = ready_to_score(saved, arch, self.precision, self.preprocessing.val_size)
        self.batch_size = min(saved.options["micro_batch"], MAX_BATCH)
        self.normalizer = Normalizer(self.preprocessing, self.device)
        self._cast_weights: CastWeights | None = None
        self._weights_may_change = names_python_file(saved.architecture.arch)  # Its `forward` may do anything.

    @property
    def module(self) -> nn.Module:
        self._weights_may_change = True
        if self._cast_weights:
            self._cast_weights.remove()
        return self._module

    @module.setter
    def module(self, module: nn.Module) -> None:
        self._module, self._weights_may_change = module, True

    def predict(self, images: OneImage | Iterable[OneImage]) -> Tensor:
        """Probabilities, with a row for each image and a column for each of `classes`."""
        return self._for_all(images, self.probabilities)

    def embed(self, images: OneImage | Iterable[OneImage]) -> Tensor:
        """The head's input, with a row for each image."""
        return self._for_all(images, self.embeddings)

    def probabilities(self, batch: Tensor) -> Tensor:
        """Of normalised images on the device."""
        return as_probabilities(self.precision.logits(self._module, batch), self.multi_label)

    def embeddings(self, batch: Tensor) -> Tensor:
        with torch.no_grad(), self.precision.autocast():
            return head_input(self._module, batch.to(self.precision.input_type), len(self.classes))

    def embedding_width(self) -> int:
        return self.embeddings(probe_images(self._module, self.preprocessing.val_size)).shape[1]

    def _for_all(self, images: Any, compute: Callable[[Tensor], Tensor]) -> Tensor:
        if self.device.type == "cuda" and is_forked_child() and not torch.cuda.is_initialized():
            raise UserError("a forked process cannot use its parent's GPU. Load with device='cpu', or use 'spawn'.")
        with torch_defaults(), devices.on_device(self.device), devices.explaining_out_of_memory(FREE_THE_GPU):
            return self._table(images, compute)

    def _table(self, images: Any, compute: Callable[[Tensor], Tensor]) -> Tensor:
        split, table = unlabelled_images(images, self.preprocessing.pixel_range is not None), torch.zeros(0)
        is_worth_memory = len(split) <= FEW_IMAGES and self.precision.name in ("bf16", "fp16")
        if is_worth_memory and not (self._cast_weights or self._weights_may_change):
            self._cast_weights = CastWeights(self._module, AUTOCAST_TYPES[self.precision.name])
        with contextlib.closing(self.answers(split, compute, self.batch_size)) as batches:
            for indices, rows, failures in batches:
                for name, reason in failures.items():  # Leaving its row out would shift all the others.
                    raise UserError(f"cannot read {name}: {reason}. Mend it, or leave it out.")
                if not len(table):
                    table = rows.new_empty(len(split), rows.shape[1])
                table[indices] = rows
        return table

    def answers(
        self, images: Split, compute: Callable[[Tensor], Tensor], batch_size: int
    ) -> Generator[Answers, None, None]:
        """A batch at a time, so that memory does not grow with the number of images."""
        size, batch_size = self.preprocessing.val_size, min(batch_size, len(images))
        workers = worker_count(core_share(), min(MAX_WORKERS, len(images) // IMAGES_PER_WORKER))
        views = {"all": ImageDataset(self._with_range(images), self.preprocessing, size)}
        if any(layer.training for layer in self._module.modules()):
            self._module.eval()
        with contextlib.ExitStack() as held:
            loader = held.enter_context(contextlib.closing(Prefetcher(views, batch_size, workers, self.device)))
            if len(images) > batch_size:
                held.enter_context(keeping_freed_memory(self.device))
            for batch in loader.batches("all", evaluation_batches(len(images), batch_size), size):
                rows = compute(self.normalizer.plain(batch.pixels)).cpu() if len(batch.indices) else torch.zeros(0, 0)
                for index in batch.indices[~rows.isfinite().all(1).numpy()]:  # Any label would be made up.
                    raise UserError(
                        f"the model's outputs for {images.path(index)} are not finite, so its training has diverged. "
                        "Use another checkpoint, or train again with a lower learning rate."
                    )
                yield Answers(batch.indices, rows, {images.path(n): why for n, why in batch.failures.items()})

    def _with_range(self, images: Split) -> Split:
        """The run's range for deep images. A run that had none gets the range of those that it is given."""
        if self.preprocessing.pixel_range:
            return dataclasses.replace(images, pixel_range=PixelRange(*self.preprocessing.pixel_range))
        found = pixel_range_of([images], self.has_16_bit_scale)
        if self.has_16_bit_scale:
            found = found or WHOLE_16_BITS
        elif found:
            log.warning("The model was trained on images of 8 bits. %s", describe_range(found))
        return dataclasses.replace(images, pixel_range=found)
