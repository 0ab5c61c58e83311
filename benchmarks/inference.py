"""Evaluation, imtrain.predict and load().predict on one image and on many, against timm's scripts and timm in Python.

Both sides have the same weights, size and precision. imtrain gets no speed flag.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image

import imtrain
from benchmarks.common import TRAIN, command_seconds, compare, linked_data_set, run
from benchmarks.training import timm_precision
from imtrain.system.devices import choose_device, has_native_bf16

CLASSES, TRAINING_BATCH, CALLS_FOR_ONE_IMAGE = 10, 32, 200
Figures = dict[str, float]


def commands(args: argparse.Namespace, data: Path, checkpoint: Path, weights: Path, count: int) -> None:
    theirs = ["--model", args.model, "--num-classes", CLASSES, "--checkpoint", weights, "--data-dir", data / "val"]
    theirs += ["--crop-pct", 0.875, "--interpolation", "bilinear", "--device", choose_device().type, "--channels-last"]
    theirs += [*timm_precision(), "-b", min(count, args.peer_batch)]
    theirs += ["-j", args.peer_workers if count > 1 else 1, *(args.peer_flags if count > 1 else [])]
    evaluate = [*TRAIN, "--data_dir", data, "--evaluate_only", "--load_parameters_from", checkpoint, "--save_dir"]
    predict = [sys.executable, "-m", "imtrain.predict", checkpoint, data / "val", "--output"]
    pairs = {
        "validate.py": ([*evaluate, "{out}"], []),
        "inference.py": ([*predict, "{out}/own.csv"], ["--results-dir", "{out}", "--no-console-results"]),
    }
    for script, (own, more) in pairs.items():
        peer = partial(command_seconds, sys.executable, args.timm / script, *theirs, *more)
        compare(f"{count:,} images", {script: peer, "imtrain": partial(command_seconds, *own)}, args.repeats)


def timm_predictor(args: argparse.Namespace, weights: Path) -> Callable[[list[Path]], torch.Tensor]:
    """As timm's documentation has it, with mixed precision, channels_last and workers."""
    device, view = choose_device(), timm.data.create_transform(224)
    in_bf16 = has_native_bf16(device)
    model = timm.create_model(args.model, num_classes=CLASSES, checkpoint_path=weights).eval()
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def load(files: list[Path]) -> torch.Tensor:
        images = torch.stack([view(Image.open(file).convert("RGB")) for file in files])
        return images.contiguous(memory_format=torch.channels_last)

    def predict(files: list[Path]) -> torch.Tensor:
        workers = args.peer_workers if len(files) > 1 else 0
        batches = torch.utils.data.DataLoader(files, args.peer_batch, num_workers=workers, collate_fn=load)  # type: ignore[arg-type,var-annotated]
        with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, in_bf16):
            return torch.cat([model(batch.to(device)).float().softmax(1).cpu() for batch in batches])

    return predict


def calls(args: argparse.Namespace, files: list[Path], checkpoint: Path, weights: Path) -> None:
    def milliseconds(predict: Callable[[list[Path]], torch.Tensor]) -> Figures:
        times = CALLS_FOR_ONE_IMAGE if len(files) == 1 else 1
        predict(files[:1])
        started = time.perf_counter()
        for _ in range(times):
            predict(files)
        return {"ms per call": 1000 * (time.perf_counter() - started) / times}

    predictors = {"timm": timm_predictor(args, weights), "load().predict": imtrain.load(checkpoint).predict}
    contenders = {name: partial(milliseconds, predict) for name, predict in predictors.items()}
    compare(f"{len(files):,} images, in Python", dict(contenders), args.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEG photographs, at any depth")
    parser.add_argument("--timm", type=Path, required=True, help="a checkout of timm")
    parser.add_argument("--model", default="resnet18", help="a name of timm's")
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 10_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer_batch", type=int, default=16, help="16 is best on two cores; on a GPU, give more")
    parser.add_argument("--peer_workers", type=int, default=2)
    parser.add_argument("--peer_flags", type=str.split, default=[], help="more for many images, such as --torchcompile")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        tiny, checkpoint = linked_data_set(args.images, work / "tiny", TRAINING_BATCH, CLASSES), work / "run/best.pth"
        run([*TRAIN, "--data_dir", tiny, "--arch", f"timm:{args.model}", "--epochs", 1, "--save_dir", work / "run"])
        torch.save(torch.load(checkpoint)["state_dict"], weights := work / "weights.pth")
        for count in args.counts:
            data = linked_data_set(args.images, work / str(count), 0, count)
            commands(args, data, checkpoint, weights, count)
            calls(args, sorted(data.glob("val/*/*")), checkpoint, weights)


if __name__ == "__main__":
    main()
