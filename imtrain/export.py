"""Export a checkpoint's model as safetensors, as ONNX, or as a folder that timm can load."""

from imtrain.system.startup import reduce_gc

if __name__ == "__main__":
    reduce_gc()

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from imtrain.data.mixup import Normalizer
from imtrain.models.inspect import probe_images
from imtrain.models.libraries import HUB_WEIGHTS, TIMM, find_timm_model, size_arguments
from imtrain.models.user_file import LOCAL_DIR, is_model_file
from imtrain.results.checkpoint import HISTORY_KEY, Checkpoint, read_checkpoint
from imtrain.results.run_dir import check_export_file, find_one_checkpoint
from imtrain.system.errors import UserError, first_line, run_command
from imtrain.system.files import atomic_write, new_folder, write_text
from imtrain.tasks import MULTI_LABEL

MAX_ONNX_BYTES = 2**31  # Protobuf's limit for one file.
KEPT_FROM_TIMM = ("fixed_input_size", "first_conv", "classifier", "license")


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    return {
        "classes": json.dumps(checkpoint.classes),
        "multi_label": json.dumps(checkpoint.task is MULTI_LABEL),
        "preprocessing": json.dumps(dataclasses.asdict(checkpoint.preprocessing)),
        "architecture": json.dumps(dataclasses.asdict(checkpoint.architecture)),
    }


def safetensors_bytes(checkpoint: Checkpoint) -> bytes:
    # safetensors accepts neither channels_last tensors nor tensors that share memory.
    plain = {name: x.clone(memory_format=torch.contiguous_format) for name, x in checkpoint.state_dict.items()}
    history = {HISTORY_KEY: checkpoint.history.to_json()} if checkpoint.history else {}
    return safetensors.torch.save(plain, _metadata(checkpoint) | history)


class _OnnxModel(nn.Module):
    """The model, optionally with normalisation before it and the activation after it."""

    def __init__(
        self, model: nn.Module, checkpoint: Checkpoint, takes_uint8: bool, returns_probabilities: bool
    ) -> None:
        super().__init__()
        self.model, self.task = model, checkpoint.task
        self.normalizer = Normalizer(checkpoint.preprocessing, torch.device("cpu")) if takes_uint8 else None
        self.returns_probabilities = returns_probabilities

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(self.normalizer(images).contiguous() if self.normalizer else images)
        return self.task.activation(logits) if self.returns_probabilities else logits


def onnx_bytes(checkpoint: Checkpoint, model: nn.Module, takes_uint8: bool, returns_probabilities: bool) -> bytes:
    try:
        import onnx
        import onnxscript  # noqa: F401  (torch's exporter needs it)
    except ImportError as error:
        raise UserError("ONNX export needs two more packages. Run: python -m pip install onnx onnxscript") from error
    if sum(weight.nbytes for weight in model.parameters()) >= MAX_ONNX_BYTES:
        raise UserError("an ONNX file holds at most 2 GiB of weights. Export to .safetensors.")
    size = checkpoint.preprocessing.val_size
    example = torch.zeros(2, *size, 3, dtype=torch.uint8) if takes_uint8 else probe_images(model, size).contiguous()
    try:
        program = torch.onnx.export(
            _OnnxModel(model, checkpoint, takes_uint8, returns_probabilities).eval(),
            (example,),
            input_names=["images"],
            output_names=["probabilities" if returns_probabilities else "logits"],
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


def _not_in_timm(arch: str, reason: str) -> UserError:
    return UserError(f"timm cannot rebuild {arch}: {reason}. Export to .safetensors or .onnx, or train a timm: model.")


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    import timm

    architecture, preprocessing = checkpoint.architecture, checkpoint.preprocessing
    name = architecture.arch.removeprefix(TIMM)
    if is_model_file(name) or not timm.is_model(name):  # timm has torchvision's ResNets, for example.
        raise _not_in_timm(architecture.arch, "it has no such model")
    registered = find_timm_model(TIMM + name).config
    arguments = size_arguments(registered, preprocessing.size) | architecture.model_kwargs
    return {
        "architecture": name.partition(".")[0],
        "num_classes": len(checkpoint.classes),
        "label_names": checkpoint.classes,
        "multi_label": checkpoint.task is MULTI_LABEL,
        "model_args": arguments | ({"bn_eps": architecture.bn_eps} if architecture.bn_eps else {}),
        "pretrained_cfg": {
            **{key: registered[key] for key in KEPT_FROM_TIMM},
            "num_classes": len(checkpoint.classes),
            "input_size": [3, *preprocessing.val_size],
            **preprocessing.eval_crop._asdict(),
            "interpolation": preprocessing.interpolation,
            "mean": preprocessing.mean,
            "std": preprocessing.std,
        },
    }


def _check_same_logits(folder: Path, model: nn.Module, checkpoint: Checkpoint) -> None:
    import timm

    arch, images = checkpoint.architecture.arch, probe_images(model, checkpoint.preprocessing.val_size)
    try:
        logits = timm.create_model(f"{LOCAL_DIR.removeprefix(TIMM)}{folder}", pretrained=True).eval()(images)
    except (RuntimeError, TypeError, ValueError, LookupError, AssertionError) as error:
        raise _not_in_timm(arch, first_line(error).rstrip(":.")) from error
    if not torch.allclose(logits, model(images), rtol=1e-3, atol=1e-3):
        raise _not_in_timm(arch, "its model of that name computes other logits")


@torch.no_grad()
def write_hub_folder(checkpoint: Checkpoint, out: Path) -> None:
    """The folder appears only after timm has loaded it and reproduced the checkpoint's logits."""
    config = _config(checkpoint)
    with new_folder(out) as folder:
        write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
        (folder / HUB_WEIGHTS).write_bytes(safetensors_bytes(checkpoint))
        _check_same_logits(folder, checkpoint.build_model(None), checkpoint)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m imtrain.export", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", type=Path, help="a checkpoint such as best.pth, or a run's folder")
    add("out", metavar="OUT", help="a file that ends in .safetensors or .onnx, or a new folder for timm")
    add("--arch", help="file.py:Name, to export a model from a Python file to ONNX")
    add("--uint8", action="store_true", help="make the ONNX model take uint8 images of shape (N, H, W, 3)")
    add("--probabilities", action="store_true", help="make the ONNX model return probabilities instead of logits")
    args = parser.parse_args(argv)
    out = Path(args.out).absolute()
    kind = "" if args.out.endswith("/") else out.suffix.lower()
    if kind not in (".safetensors", ".onnx", ""):
        raise UserError(
            f"cannot determine the format of {out}. End its name with .safetensors or .onnx, or with / for timm."
        )
    if kind != ".onnx" and (args.uint8 or args.probabilities):
        raise UserError("--uint8 and --probabilities are for ONNX. End OUT with .onnx, or remove those flags.")
    source = find_one_checkpoint(args.checkpoint)
    if kind:
        check_export_file(out, {"CHECKPOINT": [source]})
    checkpoint = read_checkpoint(source)
    if not kind:
        write_hub_folder(checkpoint, out)
    else:
        with atomic_write(out) as file:
            if kind == ".onnx":
                file.write(onnx_bytes(checkpoint, checkpoint.build_model(args.arch), args.uint8, args.probabilities))
            else:
                file.write(safetensors_bytes(checkpoint))
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    run_command(main)
