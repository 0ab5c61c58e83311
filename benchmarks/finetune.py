"""Fine-tuning with imtrain's defaults, against timm's train.py with flags that were tuned by hand.

Both report their last epoch's top-1, which no choice of a best epoch flatters, and the time of the whole command.
"""

import argparse
import csv
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import TRAIN, run
from benchmarks.training import timm_fast
from imtrain.data.readers.folders import Tree
from imtrain.system.devices import choose_device

PEERS_RECIPE = (
    "-b 32 --opt adamw --weight-decay 0.01 --warmup-epochs 1 --epochs 10 --sched-on-updates --scale 0.5 1 "
    "--crop-pct 1 --color-jitter 0"
)


class Figures(NamedTuple):
    top1: float
    seconds: float


def imtrain(args: argparse.Namespace, seed: int, out: Path) -> Figures:
    model = ["--arch", f"timm:{args.weights}", "--pretrained", "--input_image_size", args.size]
    done = run([*TRAIN, "--data_dir", args.data, *model, "--seed", seed, "--save_dir", out / "imtrain"])
    return Figures(json.loads((out / "imtrain/result.json").read_text())["top1"], done.seconds)


def timm(args: argparse.Namespace, seed: int, out: Path) -> Figures:
    device = choose_device()
    command: list[object] = [sys.executable, args.timm / "train.py", "--data-dir", args.data, "--val-split", "val"]
    command += [
        "--model",
        args.weights,
        "--pretrained",
        "--num-classes",
        len(Tree(args.data).subfolders(args.data / "train")),
    ]
    command += ["--img-size", args.size, *PEERS_RECIPE.split(), "--lr", args.peer_lr, "--seed", seed]
    command += timm_fast()
    command += ["--device", device.type, "-j", args.peer_workers, "--checkpoint-hist", 1]
    if "it_" in args.weights:  # A ViT or a DeiT must be told its size.
        command += ["--model-kwargs", f"img_size={args.size}"]
    done = run([*command, "--output", out, "--experiment", "timm"])
    rows = list(csv.DictReader((out / "timm/summary.csv").read_text().splitlines()))
    return Figures(float(rows[-1]["eval_top1"]), done.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="train/ and val/ of class folders, with no image in both")
    parser.add_argument("--timm", type=Path, required=True, help="a checkout of timm, for its train.py")
    parser.add_argument("--weights", default="resnet18.tv_in1k", help="a name of timm's, already downloaded")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--peer_lr", type=float, default=5e-4)
    parser.add_argument("--peer_workers", type=int, default=1, help="1 is best on two cores; on a GPU, give more")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    args = parser.parse_args()

    found: dict[str, list[Figures]] = {"imtrain": [], "timm": []}
    for seed in args.seeds:
        with tempfile.TemporaryDirectory() as out:
            for contender in (imtrain, timm):
                found[contender.__name__].append(contender(args, seed, Path(out)))
    print(f"{args.data.name}, {args.weights}, {args.size} px")
    for name, runs in found.items():
        each = ", ".join(f"{top1:.1f} in {seconds:.1f} s" for top1, seconds in runs)
        print(f"  {name:8} top-1 {statistics.mean(top1 for top1, _ in runs):.2f}   ({each})")
    ratios = [theirs.seconds / ours.seconds for ours, theirs in zip(*found.values(), strict=True)]
    print(f"  imtrain is {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
