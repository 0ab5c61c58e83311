"""`Classifier`, the trained model that `imtrain.load` returns, and `Ensemble`, which averages several of them."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from imtrain.data.dataset import ImageDataset
from imtrain.data.formats import PixelRange
from imtrain.data.mixup import Normalizer
from imtrain.data.pixel_range import FULL_16_BIT_RANGE, describe_range
from imtrain.data.prefetch import Prefetcher
from imtrain.data.readers.load import pixel_range_of
from imtrain.data.readers.split import Split
from imtrain.data.readers.unlabelled import unlabelled_images
from imtrain.data.sampler import evaluation_batches
from imtrain.models.inspect import head_input, probe_images
from imtrain.models.user_file import is_model_file
from imtrain.results.checkpoint import Checkpoint, read_checkpoint
from imtrain.results.run_dir import find_checkpoints
from imtrain.system import devices
from imtrain.system.errors import UserError
from imtrain.system.hardware import cores_per_rank, is_forked_child, worker_count
from imtrain.system.settings import keep_freed_memory, torch_defaults
from imtrain.tasks import MULTI_LABEL
from imtrain.training.amp import Precision, native_precision

log = logging.getLogger("imtrain")

MAX_BATCH, MAX_WORKERS = 256, 16
IMAGES_PER_WORKER = 16  # With fewer images, starting a worker costs more time than it saves.
FREE_THE_GPU = "End the other programs that use the memory, or choose another GPU with CUDA_VISIBLE_DEVICES."

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor


class BatchOutputs(NamedTuple):
    indices: np.ndarray
    values: Tensor
    """Probabilities or embeddings on the CPU, with one row for each index."""
    failures: dict[str, str]
    """The path of each unreadable image, and the reason."""


def prediction_device(name: torch.device | str | int | None = None) -> torch.device:
    """Unlike training, prediction falls back to the CPU if torch cannot use the GPU, unless a GPU was asked for."""
    if name is not None:
        return devices.resolve_device(name)
    try:
        return devices.choose_device()
    except devices.UnusableGpuError as error:
        log.warning("Predicting on the CPU: %s", error)
        return devices.CPU


class Classifier:
    """`classes` names the outputs. `module` is the torch model, in evaluation mode, on `device`."""

    def __init__(self, checkpoint: Checkpoint, arch: str | None, device: torch.device) -> None:
        self.classes, self.task, self.preprocessing = checkpoint.classes, checkpoint.task, checkpoint.preprocessing
        self.multi_label = self.task is MULTI_LABEL
        self.has_16_bit_scale = checkpoint.has_16_bit_scale
        self.device = device
        # With the precision and batch size of training, predictions match the run's validation.
        self.precision = Precision(native_precision(checkpoint.precision, device), device)
        self.batch_size = min(checkpoint.options["micro_batch"], MAX_BATCH)
        with devices.on_device(device):
            self.module = checkpoint.build_model_on(device, arch, self.preprocessing.val_size)
            self.precision.convert(self.module)
        self.normalizer = Normalizer(self.preprocessing, device)

    def predict(self, images: ImageInput | Iterable[ImageInput]) -> Tensor:
        """Return probabilities, with a row for each image and a column for each of `classes`."""
        return self._run(images, self.probabilities)

    def embed(self, images: ImageInput | Iterable[ImageInput]) -> Tensor:
        """Return the input of the model's head, with a row for each image."""
        return self._run(images, self.embeddings)

    def probabilities(self, batch: Tensor) -> Tensor:
        """`batch` holds normalised images on the device."""
        return self.task.activation(self.precision.infer(self.module, batch))

    def embeddings(self, batch: Tensor) -> Tensor:
        with torch.no_grad(), self.precision.autocast():
            return head_input(self.module, batch.to(self.precision.input_dtype), len(self.classes))

    def embedding_width(self) -> int:
        return self.embeddings(probe_images(self.module, self.preprocessing.val_size)).shape[1]

    def _run(self, images: Any, compute: Callable[[Tensor], Tensor]) -> Tensor:
        if self.device.type == "cuda" and is_forked_child() and not torch.cuda.is_initialized():
            raise UserError("a forked process cannot use its parent's GPU. Load with device='cpu', or use 'spawn'.")
        with torch_defaults(), devices.on_device(self.device), devices.explain_out_of_memory(FREE_THE_GPU):
            split, result = unlabelled_images(images, self.preprocessing.pixel_range is not None), torch.zeros(0)
            with contextlib.closing(self.batches(split, compute, self.batch_size)) as batches:
                for indices, values, failures in batches:
                    for path, reason in failures.items():  # Skipping its row would shift all the others.
                        raise UserError(f"cannot read {path}: {reason}. Fix the file, or leave it out.")
                    if not len(result):
                        result = values.new_empty(len(split), values.shape[1])
                    result[indices] = values
            return result

    def batches(
        self, images: Split, compute: Callable[[Tensor], Tensor], batch_size: int
    ) -> Generator[BatchOutputs, None, None]:
        """Yield one batch of outputs at a time, so that memory does not grow with the number of images."""
        size, batch_size = self.preprocessing.val_size, min(batch_size, len(images))
        workers = worker_count(cores_per_rank(), min(MAX_WORKERS, len(images) // IMAGES_PER_WORKER))
        datasets = {"all": ImageDataset(self._with_pixel_range(images), self.preprocessing, size)}
        if any(layer.training for layer in self.module.modules()):
            self.module.eval()
        with contextlib.ExitStack() as stack:
            prefetcher = stack.enter_context(contextlib.closing(Prefetcher(datasets, batch_size, workers, self.device)))
            if len(images) > batch_size:
                stack.enter_context(keep_freed_memory(self.device))
            for batch in prefetcher.batches("all", evaluation_batches(len(images), batch_size), size):
                values = compute(self.normalizer(batch.pixels)).cpu() if len(batch.indices) else torch.zeros(0, 0)
                for index in batch.indices[~values.isfinite().all(1).numpy()]:
                    raise UserError(
                        f"the model's outputs for {images.path(index)} are not finite, so its training has diverged. "
                        "Use another checkpoint, or train again with a lower learning rate."
                    )
                yield BatchOutputs(batch.indices, values, {images.path(n): why for n, why in batch.failures.items()})

    def _with_pixel_range(self, images: Split) -> Split:
        """Images with more than 8 bits get the range of training or, if it had none, a range of their own."""
        if self.preprocessing.pixel_range:
            return dataclasses.replace(images, pixel_range=PixelRange(*self.preprocessing.pixel_range))
        pixel_range = pixel_range_of([images], self.has_16_bit_scale)
        if self.has_16_bit_scale:
            pixel_range = pixel_range or FULL_16_BIT_RANGE
        elif pixel_range:
            log.warning("The model was trained on 8-bit images. %s", describe_range(pixel_range))
        return dataclasses.replace(images, pixel_range=pixel_range)


class Ensemble:
    """Averages the outputs of one or more checkpoints."""

    def __init__(self, paths: Sequence[str], trusted_archs: Sequence[str]) -> None:
        """Each path is a checkpoint, a run's folder or a folder of folds."""
        files = [file for path in paths for file in find_checkpoints(Path(path).expanduser())]
        self.members: list[Classifier] = []
        self.device = prediction_device()  # All members get the same batches, so they share one device.
        for checkpoint in map(read_checkpoint, files):
            arch = trusted_archs[0] if len(files) == len(trusted_archs) == 1 else _match_arch(checkpoint, trusted_archs)
            member = Classifier(checkpoint, arch, self.device)
            first = self.members[0] if self.members else member
            if (member.classes, member.task) != (first.classes, first.task):
                raise UserError(f"{files[0]} and {checkpoint.file} have different classes. Leave one of them out.")
            self.members.append(member)
        self.classes, self.task = first.classes, first.task

    def batches(
        self, images: Split, compute: Callable[[Classifier, Tensor], Tensor], mirror: bool
    ) -> Iterator[BatchOutputs]:
        """Members with the same preprocessing share one pass over the images."""
        groups: dict[str, list[Classifier]] = {}
        for member in self.members:
            groups.setdefault(repr((member.preprocessing, member.has_16_bit_scale)), []).append(member)
        batch_size = min(member.batch_size for member in self.members)

        def contribution(members: list[Classifier], batch: Tensor) -> Tensor:
            inputs = [batch, batch.flip(3)] if mirror else [batch]
            outputs = [compute(member, each) for member in members for each in inputs]
            return sum(outputs[1:], outputs[0]) / (len(self.members) * len(inputs))

        with contextlib.ExitStack() as stack:
            passes = []
            for members in groups.values():
                batches = members[0].batches(images, functools.partial(contribution, members), batch_size)
                passes.append(stack.enter_context(contextlib.closing(batches)))
            for contributions in zip(*passes, strict=True):
                yield functools.reduce(_add_outputs, contributions)


def _match_arch(checkpoint: Checkpoint, trusted_archs: Sequence[str]) -> str | None:
    """Among the model files that the user named, find the one with this checkpoint's file name and class."""
    stored = checkpoint.architecture.arch
    if not is_model_file(stored):
        return None
    return next((arch for arch in trusted_archs if Path(arch).name == Path(stored).name), None)


def _add_outputs(first: BatchOutputs, second: BatchOutputs) -> BatchOutputs:
    indices, in_first, in_second = np.intersect1d(first.indices, second.indices, return_indices=True)
    values = first.values[in_first.tolist()] + second.values[in_second.tolist()] if len(indices) else first.values[:0]
    return BatchOutputs(indices, values, first.failures | second.failures)
