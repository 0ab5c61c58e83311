"""python -m imtrain.export CHECKPOINT OUT: the model as safetensors, ONNX or timm's hub folder."""

from imtrain.system.startup import collect_rarely

if __name__ == "__main__":
    collect_rarely()

import argparse
from pathlib import Path

from imtrain.results.checkpoint import read_checkpoint
from imtrain.results.exports import onnx_bytes, safetensors_bytes, write_hub_folder
from imtrain.results.run_dir import check_export, one_checkpoint
from imtrain.system.errors import UserError, run_command
from imtrain.system.files import atomic_write


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m imtrain.export", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", type=Path, help="such as best.pth, or a run's folder")
    add("out", metavar="OUT", help="a file that ends in .safetensors or .onnx, or a new folder for timm")
    add("--arch", help="for ONNX of a model from a Python file: file.py:Name")
    add("--uint8", action="store_true", help="the ONNX model takes uint8 images, channels last, and normalises them")
    add("--probabilities", action="store_true", help="the ONNX model gives probabilities, and not logits")
    args = parser.parse_args(argv)
    out = Path(args.out).absolute()
    kind = "" if args.out.endswith("/") else out.suffix.lower()
    if kind not in (".safetensors", ".onnx", ""):
        raise UserError(
            f"cannot tell the format of {out}. End its name with .safetensors or .onnx, or with / for timm."
        )
    if kind != ".onnx" and (args.uint8 or args.probabilities):
        raise UserError("--uint8 and --probabilities are for ONNX. End OUT with .onnx, or drop them.")
    source = one_checkpoint(args.checkpoint)
    if kind:
        check_export(out, {"CHECKPOINT": [source]})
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
