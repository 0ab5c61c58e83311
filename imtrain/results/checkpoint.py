"""The checkpoint format, and reading and writing checkpoints. docs/checkpoints.md describes it for users."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imtrain.data.readers.holdout import DataHistory
from imtrain.data.transforms import Preprocessing
from imtrain.migrations import migrate_checkpoint
from imtrain.models.build import Architecture, place_model
from imtrain.models.tensor_files import read_tensor_file, unsafe_object_error
from imtrain.models.user_file import is_model_file
from imtrain.models.weights import Weights, all_tensors, load_weights
from imtrain.system.errors import UserError
from imtrain.system.files import atomic_write
from imtrain.system.settings import preserve_rng_state
from imtrain.system.sizes import Size
from imtrain.tasks import Task, get_task

FORMAT_VERSION = 2
HISTORY_KEY = "imtrain_history"  # In the metadata of a safetensors export.


@dataclasses.dataclass(frozen=True)
class Metadata:
    """The part of a checkpoint that stays the same throughout a run."""

    classes: list[str]
    architecture: Architecture
    preprocessing: Preprocessing
    precision: str
    options: dict[str, Any]
    """The resolved options."""
    history: DataHistory | None
    """Which images the weights have been trained on, or None if the file does not record that."""

    @property
    def task(self) -> Task:
        return get_task(self.options)


@dataclasses.dataclass(frozen=True)
class Checkpoint(Metadata):
    run_id: str
    epoch: int
    state_dict: dict[str, Tensor]
    training: dict[str, Any]
    """The state of each training component, such as the optimizer."""
    rank_statistics: list[list[Tensor]]
    """Each rank's batch-norm statistics."""
    live_state_dict: dict[str, Tensor] | None = None
    """The weights that were being trained, if `state_dict` holds their EMA."""

    # The remaining fields are not stored.
    file: str = ""
    names_hash: str | None = None
    """Set by a migration: the hash of the file names from which the validation images were held out."""
    has_16_bit_scale: bool = False
    """Set by a migration: whether the model was trained with 65535 as white in all deep integer images."""

    def to_dict(self) -> dict[str, Any]:
        """Return plain data, which torch.load can read with weights_only=True."""
        content = {"format_version": FORMAT_VERSION, **vars(self)}
        content["architecture"] = dataclasses.asdict(self.architecture)
        content["preprocessing"] = dataclasses.asdict(self.preprocessing)
        content["history"] = self.history.state_dict() if self.history else None
        del content["file"], content["names_hash"], content["has_16_bit_scale"]
        if self.live_state_dict is None:
            del content["live_state_dict"]
        return content

    @classmethod
    def from_dict(cls, content: dict[str, Any], file: Path | str = "") -> "Checkpoint":
        fields = {field.name: content[field.name] for field in dataclasses.fields(cls) if field.name in content}
        fields["architecture"] = Architecture(**content["architecture"])
        fields["preprocessing"] = Preprocessing(**content["preprocessing"])
        fields["history"] = DataHistory.from_state_dict(content["history"]) if content["history"] else None
        return cls(**fields, file=str(file))

    def without_tensors(self) -> "Checkpoint":
        """A copy without the weights and the optimizer's state, which is small enough to keep in memory."""
        training = {"progress": self.training["progress"]}
        return dataclasses.replace(self, state_dict={}, live_state_dict=None, training=training, rank_statistics=[])

    @property
    def weights(self) -> Weights:
        """The weights that were evaluated, which may be the EMA."""
        return Weights(self.state_dict, self.file, has_exact_names=True)

    @property
    def weights_to_resume(self) -> Weights:
        return Weights(self.live_state_dict or self.state_dict, self.file, has_exact_names=True)

    def trusted_arch(self, given: str | None, flag: str = "--arch") -> str:
        """Return the architecture to build. A Python file is run only if the user names it."""
        stored = self.architecture.arch
        if given is None and is_model_file(stored):
            raise UserError(f"the checkpoint's model comes from a Python file. If you trust it, pass {flag} {stored}")
        return given or stored

    def build_model(self, arch: str | None, flag: str = "--arch") -> nn.Module:
        """Build the model with its weights, on the CPU, in evaluation mode."""
        model = dataclasses.replace(self.architecture, arch=self.trusted_arch(arch, flag)).build(self.options)
        load_weights(model, self.weights, self.architecture.num_classes, may_reset_head=False)
        return model.eval()

    def build_model_on(self, device: torch.device, arch: str | None, size: Size) -> nn.Module:
        """The same on a device, and without using up the global random generators."""
        with preserve_rng_state():
            model = self.build_model(arch)
            place_model(model, device, [size], f"model of {Path(self.file).name}")
        return model


class ExportMetadata(NamedTuple):
    """What imtrain records in the safetensors files that it exports."""

    classes: list[str]
    preprocessing: Preprocessing
    task: Task
    history: DataHistory | None

    @classmethod
    def parse(cls, metadata: dict[str, str]) -> "ExportMetadata | None":
        if not {"classes", "preprocessing", "architecture"} <= metadata.keys():
            return None
        return cls(
            json.loads(metadata["classes"]),
            Preprocessing(**json.loads(metadata["preprocessing"])),
            get_task({"multi_label": json.loads(metadata.get("multi_label", "false"))}),
            DataHistory.from_json(metadata[HISTORY_KEY]) if HISTORY_KEY in metadata else None,
        )


class WeightsFile(NamedTuple):
    """Any file of weights: a checkpoint of imtrain, an export of imtrain, or another tool's file."""

    weights: Weights
    checkpoint: Checkpoint | None = None
    export: ExportMetadata | None = None

    @property
    def metadata(self) -> Checkpoint | ExportMetadata | None:
        return self.checkpoint or self.export


def read_weights(file: Path | str) -> WeightsFile:
    content, metadata, objects = read_tensor_file(file)
    version = content.get("format_version")
    if not isinstance(version, int):
        export = ExportMetadata.parse(metadata)
        weights = Weights(dict(all_tensors(content)), str(file), has_exact_names=export is not None)
        return WeightsFile(weights, export=export)
    if objects:  # These were not unpickled, so a run could not be resumed correctly.
        raise unsafe_object_error(file, objects[0])
    if version > FORMAT_VERSION:
        raise UserError(f"{file} has format_version {version}, which is newer than this release. Update imtrain.")
    checkpoint = Checkpoint.from_dict(migrate_checkpoint(content), file)
    return WeightsFile(checkpoint.weights, checkpoint)


def read_checkpoint(file: Path | str) -> Checkpoint:
    checkpoint = read_weights(file).checkpoint
    if checkpoint is None:
        raise UserError(f"{file} is not a checkpoint of imtrain. Pass a plain state dict as --load_parameters_from.")
    return checkpoint


def save_checkpoint(filename: Path | str, state: dict[str, Any], rank: int = 0) -> None:
    """Save on rank 0 only. An existing file is replaced atomically, once the new one is complete and synced."""
    if rank == 0:
        with atomic_write(Path(filename)) as file:
            torch.save(state, file)
