"""What each feature costs: start-up, evaluation, EMA, a teacher, ranks, sync BN and saving."""

import argparse
import importlib.util
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torchvision

from benchmarks.common import ROOT, TRAIN, compare, last_logged_rate, linked_data_set, run
from imtrain.results.writer import BackgroundWriter
from imtrain.system.hardware import choose_device, core_share
from utils import save_checkpoint

Figures = dict[str, float]


def step_time(start: list[str], data: Path, batch: int, *flags: object, env: dict[str, str] | None = None) -> Figures:
    """Of the second epoch, with all images in memory."""
    with tempfile.TemporaryDirectory() as out:
        common = ["--data_dir", data, "--save_dir", out, "--epochs", 2, "--lr", 0.01, "--cache", "on"]
        run([*start, *common, "--batch_size_per_gpu", batch, "--workers_per_gpu", core_share(), *flags], env=env)
        ranks = 1 if start == TRAIN else 2
        return {"ms per step": 1000 * batch * ranks / last_logged_rate(Path(out))}


def steps(args: argparse.Namespace, work: Path) -> None:
    data, teacher = linked_data_set(args.images, work / "steps", args.count, 10), work / "teacher.pth"
    torch.save(torchvision.models.resnet50(num_classes=10).state_dict(), teacher)
    taught = ["--teacher_arch", "resnet50", "--teacher_load_parameters_from", teacher, "--teacher_feature_weight", 1]
    variants: dict[str, list[object]] = {
        "plain": [],
        "EMA, mixing, erasing": ["--ema", "--mixup", "--cutmix", "--random_erase"],
    }
    variants["ResNet-50 teacher"] = list(taught)
    timed = partial(step_time, TRAIN, data, args.batch)
    compare(
        f"ResNet-18 at 224 px, batch {args.batch}", {n: partial(timed, *v) for n, v in variants.items()}, args.repeats
    )


def ranks(args: argparse.Namespace, work: Path) -> None:
    data = linked_data_set(args.images, work / "ranks", args.count, 10)
    starts = {"DDP": [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", str(ROOT / "train.py")]}
    if importlib.util.find_spec("horovod"):
        starts["Horovod"] = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", "2", *TRAIN]
    flags = [data, args.batch, "--input_image_size", 112, "--no_data_augment"]
    contenders = {f"{name}, 2 ranks": partial(step_time, start, *flags) for name, start in starts.items()}  # type: ignore[arg-type]
    contenders |= {f"{name} with sync BN": partial(contenders[f"{name}, 2 ranks"], "--sync_bn") for name in starts}
    contenders["1 rank"] = partial(step_time, TRAIN, *flags, env={"OMP_NUM_THREADS": str(max(1, core_share() // 2))})  # type: ignore[arg-type]
    compare(f"ResNet-18 at 112 px, batch {args.batch} and half the cores for each rank", dict(contenders), args.repeats)


def saving(args: argparse.Namespace, work: Path) -> None:
    device, writer = choose_device(), BackgroundWriter()
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    state = {"state_dict": model.state_dict(), "momentum": [torch.randn_like(weight) for weight in model.parameters()]}

    def stall(in_background: bool) -> Figures:
        started = time.perf_counter()
        if in_background:
            writer.submit(state, partial(save_checkpoint, work / "ours.pth"))
        else:
            torch.save(state, work / "plain.pth")
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        writer.wait()
        return {"stall, ms": 1000 * seconds}

    contenders = {"imtrain": partial(stall, True), "torch.save": partial(stall, False)}
    compare("The first save of ResNet-50 with momentum", dict(contenders), 1)
    compare("Later saves", dict(contenders), 9)


def commands(args: argparse.Namespace, work: Path) -> None:
    def seconds(*command: object) -> Figures:
        with tempfile.TemporaryDirectory() as out:
            return {"seconds": run([str(word).replace("{out}", out) for word in command]).seconds}

    tiny, data = (
        linked_data_set(args.images, work / "tiny", 10, 10),
        linked_data_set(args.images, work / "val", 10, 1000),
    )
    torch.save(torchvision.models.resnet18(num_classes=10).state_dict(), weights := work / "weights.pth")
    own = [*TRAIN, "--save_dir", "{out}", "--arch", "timm:resnet18", "--batch_size", 50]
    theirs = ["--model", "resnet18", "--num-classes", 10, "--device", choose_device().type, "-j", core_share()]
    theirs += ["--amp", "--amp-dtype", "bfloat16", "--channels-last"]
    one_step = {"imtrain": partial(seconds, *own, "--data_dir", tiny, "--epochs", 1)}
    own += ["--evaluate_only", "--load_parameters_from", weights, "--precision", "bf16"]
    evaluation = {"imtrain": partial(seconds, *own, "--data_dir", data)}
    if args.timm:
        train, validate = ([sys.executable, args.timm / script, *theirs] for script in ("train.py", "validate.py"))
        one_step["timm"] = partial(seconds, *train, "--data-dir", tiny, "-b", 10, "--epochs", 1, "--output", "{out}")
        evaluation["timm"] = partial(seconds, *validate, "--data-dir", data, "-b", 50, "--checkpoint", weights)
    compare("A whole run of one step", dict(one_step), args.repeats)
    compare("Evaluating 1,000 images with ResNet-18", dict(evaluation), args.repeats)


def main() -> None:
    parts = {part.__name__: part for part in (steps, saving, ranks, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of JPEG photographs, at any depth")
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--count", type=int, default=256, help="images in an epoch")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--timm", type=Path, help="a checkout of timm, for the whole commands")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        for name in args.parts:
            parts[name](args, Path(work))


if __name__ == "__main__":
    main()
