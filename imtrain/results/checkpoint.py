"""The checkpoint's schema: what a file holds, and how it is read. docs/checkpoints.md describes it for users."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from imtrain.data.readers.holdout import DataHistory
from imtrain.data.transforms import Preprocessing
from imtrain.models.build import Architecture
from imtrain.models.tensor_files import holds_code, read_tensor_file
from imtrain.models.user_file import names_python_file
from imtrain.models.weights import Weights, all_tensors, load_weights
from imtrain.results.columns import history_table
from imtrain.system.errors import UserError

FORMAT_VERSION = 2
HISTORY_KEY = "imtrain_history"  # In the metadata of a safetensors export.


@dataclasses.dataclass(frozen=True)
class Description:
    """The part of a checkpoint that stays the same while a run goes on."""

    classes: list[str]
    architecture: Architecture
    preprocessing: Preprocessing
    precision: str
    options: dict[str, Any]
    history: DataHistory | None
    """None in a file of format 1."""

    @property
    def multi_label(self) -> bool:
        return self.options.get("multi_label", False)


@dataclasses.dataclass(frozen=True)
class Checkpoint(Description):
    run_id: str
    epoch: int
    state_dict: dict[str, Tensor]
    training: dict[str, Any]
    """The state of each part of the training, by the part's name."""
    rank_statistics: list[list[Tensor]]
    live_state_dict: dict[str, Tensor] | None = None
    """The weights that were being trained, where `state_dict` holds their average."""
    file: str = ""
    """Where it was read from. This is not stored."""
    names_hash: str | None = None
    """In a file of format 1 that drew its validation images, the fingerprint of all the images' names."""

    def content(self) -> dict[str, Any]:
        """Plain data, which torch loads without running code."""
        content = {"format_version": FORMAT_VERSION, **vars(self)}
        content["architecture"] = dataclasses.asdict(self.architecture)
        content["preprocessing"] = dataclasses.asdict(self.preprocessing)
        content["history"] = self.history.content() if self.history else None
        del content["file"], content["names_hash"]
        if self.live_state_dict is None:
            del content["live_state_dict"]
        return content

    @classmethod
    def of(cls, content: dict[str, Any], file: Path | str = "") -> "Checkpoint":
        version = content["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{file} has format_version {version}, which is newer. Update imtrain.")
        if version == 1:
            content = _from_version_1(content)
        fields = {field.name: content[field.name] for field in dataclasses.fields(cls) if field.name in content}
        fields["architecture"] = Architecture(**content["architecture"])
        fields["preprocessing"] = Preprocessing(**content["preprocessing"])
        fields["history"] = DataHistory.of(content["history"]) if content["history"] else None
        return cls(**fields, file=str(file))

    def outline(self) -> "Checkpoint":
        """Without the weights and the optimizer's state, so that it is small enough to keep."""
        training = {"progress": self.training["progress"]}
        return dataclasses.replace(self, state_dict={}, live_state_dict=None, training=training, rank_statistics=[])

    @property
    def has_16_bit_scale(self) -> bool:
        """Runs of format 1 took 65535 for white in every image of deep integers."""
        return self.history is None

    @property
    def weights(self) -> Weights:
        """Those that earned its score."""
        return Weights(self.state_dict, self.file)

    @property
    def weights_to_resume(self) -> Weights:
        return Weights(self.live_state_dict or self.state_dict, self.file)

    def trusted_arch(self, given: str | None, flag: str = "--arch") -> str:
        """The architecture to build. A Python file is run only if the user names it."""
        stored = self.architecture.arch
        if given is None and names_python_file(stored):
            raise UserError(f"the checkpoint's model comes from a Python file. If you trust it, pass {flag} {stored}")
        return given or stored

    def build_model(self, arch: str | None, flag: str = "--arch") -> nn.Module:
        """With its weights, on the CPU, in evaluation mode."""
        model = dataclasses.replace(self.architecture, arch=self.trusted_arch(arch, flag)).build(self.options)
        load_weights(model, self.weights, self.architecture.num_classes, may_reset_head=False)
        return model.eval()


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    training = dict(content["training"])
    projections = training.pop("projections")
    training["objective"] = {f"distillation.projections.{name}": value for name, value in projections.items()}
    progress = training["progress"] = dict(training["progress"])
    best_top1 = progress.pop("best_top1")
    progress["best_scores"] = {"top1": best_top1} if best_top1 >= 0 else {}
    updater = training["updater"] = dict(training["updater"])
    updater["failures_in_a_row"], updater["skipped_updates"] = updater.pop("failures")
    training["logger"] = {"table": history_table(training["logger"]["rows"])}
    options = content["options"] | {"first_format": 1}
    training["unreadable"] = {}  # They are named again if they fail again.
    return content | {"training": training, "history": None, "options": options, "names_hash": content["held_out_of"]}


class Export(NamedTuple):
    """What the metadata of imtrain's own safetensors files says."""

    classes: list[str]
    preprocessing: Preprocessing
    multi_label: bool
    history: DataHistory | None

    @classmethod
    def of(cls, metadata: dict[str, str]) -> "Export | None":
        if not {"classes", "preprocessing", "architecture"} <= metadata.keys():
            return None
        return cls(
            json.loads(metadata["classes"]),
            Preprocessing(**json.loads(metadata["preprocessing"])),
            json.loads(metadata.get("multi_label", "false")),
            DataHistory.of_text(metadata[HISTORY_KEY]) if HISTORY_KEY in metadata else None,
        )


class WeightsFile(NamedTuple):
    weights: Weights
    checkpoint: Checkpoint | None = None
    """All the rest, if it is a checkpoint of imtrain."""
    export: Export | None = None


def read_weights(file: Path | str) -> WeightsFile:
    content, metadata, objects = read_tensor_file(file)
    if not isinstance(content.get("format_version"), int):
        return WeightsFile(Weights(dict(all_tensors(content)), str(file)), export=Export.of(metadata))
    if objects:  # A run would be resumed with stand-ins in their place.
        raise holds_code(file, objects[0])
    checkpoint = Checkpoint.of(content, file)
    return WeightsFile(checkpoint.weights, checkpoint)


def read_checkpoint(file: Path | str) -> Checkpoint:
    checkpoint = read_weights(file).checkpoint
    if checkpoint is None:
        raise UserError(f"{file} is not a checkpoint of imtrain. Give bare weights as --load_parameters_from.")
    return checkpoint
