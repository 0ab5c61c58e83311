"""A checkpoint's model in other formats, with its classes and preprocessing as metadata."""

import dataclasses
import json

import safetensors.torch
import torch
from torch import Tensor, nn

from imtrain.data.pipeline.normalising import Normaliser
from imtrain.models.probing import probe_images
from imtrain.results.checkpoint import HISTORY_KEY, Checkpoint
from imtrain.results.validation import as_probabilities
from imtrain.system.errors import UserError, first_line

MAX_ONNX_BYTES = 2**31  # Protobuf's limit for one file.


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    return {
        "classes": json.dumps(checkpoint.classes),
        "multi_label": json.dumps(checkpoint.multi_label),
        "preprocessing": json.dumps(dataclasses.asdict(checkpoint.preprocessing)),
        "architecture": json.dumps(dataclasses.asdict(checkpoint.architecture)),
    }


def safetensors_bytes(checkpoint: Checkpoint) -> bytes:
    # Copies, as the format takes neither channels_last nor tensors that share memory.
    plain = {name: x.clone(memory_format=torch.contiguous_format) for name, x in checkpoint.state_dict.items()}
    history = {HISTORY_KEY: checkpoint.history.text()} if checkpoint.history else {}
    return safetensors.torch.save(plain, _metadata(checkpoint) | history)


class _WithEnds(nn.Module):
    def __init__(self, model: nn.Module, checkpoint: Checkpoint, takes_uint8: bool, gives_probabilities: bool) -> None:
        super().__init__()
        self.model, self.multi_label = model, checkpoint.multi_label
        self.normaliser = Normaliser(checkpoint.preprocessing, torch.device("cpu")) if takes_uint8 else None
        self.gives_probabilities = gives_probabilities

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(self.normaliser.plain(images).contiguous() if self.normaliser else images)
        return as_probabilities(logits, self.multi_label) if self.gives_probabilities else logits


def onnx_bytes(checkpoint: Checkpoint, model: nn.Module, takes_uint8: bool, gives_probabilities: bool) -> bytes:
    try:
        import onnx
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ImportError as error:
        raise UserError("ONNX export needs the onnx extra. Run: python -m pip install onnx onnxscript") from error
    if sum(weight.nbytes for weight in model.parameters()) >= MAX_ONNX_BYTES:
        raise UserError("an ONNX file holds at most 2 GiB of weights. Export to .safetensors.")
    size = checkpoint.preprocessing.val_size
    example = torch.zeros(2, *size, 3, dtype=torch.uint8) if takes_uint8 else probe_images(model, size).contiguous()
    try:
        program = torch.onnx.export(
            _WithEnds(model, checkpoint, takes_uint8, gives_probabilities).eval(),
            (example,),
            input_names=["images"],
            output_names=["probabilities" if gives_probabilities else "logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"torch cannot turn this model into ONNX: {cause} Export to .safetensors.") from error
    assert program is not None
    proto = program.model_proto
    onnx.helper.set_model_props(proto, _metadata(checkpoint))
    return proto.SerializeToString()
