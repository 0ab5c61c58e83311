"""Does a teacher help, and does fine-tuning? Final top-1 on a few thousand CIFAR-10 images, over several seeds."""

import argparse
import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import TRAIN, run


def subset(source: Path, out: Path, per_class: dict[str, int]) -> Path:
    for split, count in per_class.items():
        for folder in (source / split).iterdir():
            (out / split / folder.name).mkdir(parents=True)
            for name in sorted(os.listdir(folder))[:count]:
                (out / split / folder.name / name).symlink_to((folder / name).resolve())
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10 as train/ and test/ of JPEG class folders")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        data = subset(args.data, Path(work, "data"), {"train": 300, "test": 200})

        def top1(name: str, seed: int, flags: list[object]) -> float:
            out = Path(work, f"{name} {seed}")
            run([*TRAIN, "--data_dir", data, "--save_dir", out, "--seed", seed, "--batch_size", 64, *flags])
            return json.loads((out / "result.json").read_text())["top1"]

        large: list[object] = ["--arch", "timm:resnet18.a1_in1k", "--input_image_size", 64, "--epochs", 4]
        large += ["--optimizer", "adamw", "--lr", 2e-3, "--warmup", 0.5, "--recipe", "scratch"]
        student: list[object] = ["--arch", "cifar_resnet20", "--input_image_size", 32, "--epochs", 12]
        student += ["--lr", 0.05, "--warmup", 1, "--nesterov", "--wd", 5e-4]
        teacher = Path(work, "ResNet-18, fine-tuned 0/latest.pth")  # It has seen the same 3,000 images, and no more.
        distilled = [*student, "--teacher_load_parameters_from", teacher, "--teacher_input_image_size", 64]
        experiments = {
            "ResNet-18, fine-tuned": [*large, "--pretrained"],
            "ResNet-18 from scratch": large,
            "ResNet-20 alone": student,
            "ResNet-20 distilled from logits": [*distilled, "--teacher_temperature", 2],
        }
        with ThreadPoolExecutor(args.jobs) as pool:
            for name, flags in experiments.items():
                accuracies = [
                    run.result() for run in [pool.submit(top1, name, seed, flags) for seed in range(args.seeds)]
                ]
                print(f"{name:28} {statistics.mean(accuracies):.1f}  {accuracies}", flush=True)


if __name__ == "__main__":
    main()
