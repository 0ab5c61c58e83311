"""python -m imtrain.export CHECKPOINT OUT: the model as safetensors or ONNX, with its classes and preprocessing."""

import argparse
from pathlib import Path

from imtrain.results.checkpoint import read_checkpoint
from imtrain.results.exports import onnx_bytes, safetensors_bytes
from imtrain.system.errors import UserError, run_command
from imtrain.system.files import atomic_write


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m imtrain.export", description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="such as a run's best.pth")
    parser.add_argument("out", metavar="OUT", type=Path, help="a file name that ends in .safetensors or .onnx")
    parser.add_argument("--arch", help="for ONNX of a model from a Python file: file.py:Name")
    args = parser.parse_args(argv)
    kind = args.out.suffix.lower()
    if kind not in (".safetensors", ".onnx"):
        raise UserError(f"cannot tell the format of {args.out}. End its name with .safetensors or .onnx.")
    checkpoint = read_checkpoint(args.checkpoint)
    with atomic_write(args.out) as file:
        if kind == ".onnx":
            file.write(onnx_bytes(checkpoint, checkpoint.build_model(args.arch)))
        else:
            file.write(safetensors_bytes(checkpoint))
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    run_command(main)
