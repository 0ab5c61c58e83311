"""What each feature costs: in the step, in the loader, with several ranks, in saving, and in whole commands."""

import argparse
import importlib.util
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torchvision
import yaml

from benchmarks import loader
from benchmarks.common import ROOT, TRAIN, command_seconds, compare, last_logged_throughput, linked_data_set, run
from benchmarks.training import timm_fast
from imtrain.system.devices import choose_device
from imtrain.system.hardware import cores_per_rank
from imtrain.training.checkpointer import BackgroundWriter
from utils import save_checkpoint

Figures = dict[str, float]


def step_time(start: list[str], data: Path, batch: int, *flags: object, env: dict[str, str] | None = None) -> Figures:
    """Of the second epoch, with all images in memory."""
    with tempfile.TemporaryDirectory() as out:
        common = ["--data_dir", data, "--save_dir", out, "--epochs", 2, "--lr", 0.01]
        run([*start, *common, "--batch_size_per_gpu", batch, *flags], env=env)
        ranks = yaml.safe_load(Path(out, "options.yaml").read_text())["ranks"]
        return {"ms per step": 1000 * batch * ranks / last_logged_throughput(Path(out))}


def torchrun(ranks: int) -> list[str]:
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), str(ROOT / "train.py")]


def steps(args: argparse.Namespace, work: Path) -> None:
    data, teacher = linked_data_set(args.images, work / "steps", args.count, 10), work / "teacher.pth"
    torch.save(torchvision.models.resnet50(num_classes=10).state_dict(), teacher)
    torch.save(torchvision.models.resnet18(num_classes=10).state_dict(), weights := work / "weights.pth")
    distillation = [
        "--teacher_arch",
        "resnet50",
        "--teacher_load_parameters_from",
        teacher,
        "--teacher_feature_weight",
        1,
    ]
    variants: dict[str, list[object]] = {
        "plain": [],
        "EMA, mixing, erasing": ["--ema", "--mixup", "--cutmix", "--random_erase"],
        "multi-label": ["--multi_label", "--optimizer", "sgd"],
        "weights, layer decay": ["--class_weights", "--layer_decay", 0.7],
        "two frozen stages": ["--load_parameters_from", weights, "--recipe", "scratch", "--freeze", 2],
        "checkpointing": ["--arch", "timm:resnet18", "--grad_checkpointing"],
    }
    variants["ResNet-50 teacher"] = list(distillation)
    timed = partial(step_time, TRAIN, data, args.batch)
    compare(
        f"ResNet-18 at 224 px, batch {args.batch}", {n: partial(timed, *v) for n, v in variants.items()}, args.repeats
    )


def ranks(args: argparse.Namespace, work: Path) -> None:
    data = linked_data_set(args.images, work / "ranks", args.count, 10)
    starts = {"DDP": torchrun(2)}
    if importlib.util.find_spec("horovod"):
        starts["Horovod"] = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", "2", *TRAIN]
    flags = [data, args.batch, "--input_image_size", 112, "--no_data_augment"]
    contenders = {f"{name}, 2 ranks": partial(step_time, start, *flags) for name, start in starts.items()}  # type: ignore[arg-type]
    contenders |= {f"{name} with sync BN": partial(contenders[f"{name}, 2 ranks"], "--sync_bn") for name in starts}
    half_the_cores = {"OMP_NUM_THREADS": str(max(1, cores_per_rank() // 2))}
    contenders["1 rank"] = partial(step_time, TRAIN, *flags, env=half_the_cores)  # type: ignore[arg-type]
    compare(f"ResNet-18 at 112 px, batch {args.batch} and half the cores for each rank", dict(contenders), args.repeats)


def compiling(args: argparse.Namespace, work: Path) -> None:
    data = linked_data_set(args.images, work / "compiling", args.count, 10)
    for count in 1, 2:
        timed = partial(step_time, torchrun(count), data, args.batch, "--compile")
        compare(f"ResNet-18 under DDP, {count} ranks", {on: partial(timed, on) for on in ("off", "on")}, args.repeats)


def loading(args: argparse.Namespace, work: Path) -> None:
    photos = linked_data_set(args.images, work / "photos", args.count, 10)
    sets = {
        suffix: loader.converted(args.images, work / suffix, suffix, None, args.count) for suffix in ("heic", "webp")
    }
    throughput = partial(loader.throughput, sys.executable, "imtrain")
    variants = ["", "--crop fit", "--input_image_size 112x448", "--vflip --rotate 30", "--trivial_augment"]
    contenders = {flags or "JPEG": partial(throughput, photos, "crop and flip", *flags.split()) for flags in variants}
    contenders |= {suffix: partial(throughput, data, "crop and flip") for suffix, data in sets.items()}
    compare("Images per CPU-second", dict(contenders), args.repeats)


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
    tiny, data = (linked_data_set(args.images, work / f"{count}", 64, count) for count in (10, args.count))
    own = [*TRAIN, "--data_dir", tiny, "--arch", "timm:resnet18", "--batch_size", 64, "--epochs", 1, "--save_dir"]
    one_step = {"imtrain": partial(command_seconds, *own, "{out}")}
    if args.timm:
        theirs = ["--model", "resnet18", "--num-classes", 10, "--device", choose_device().type, "-j", cores_per_rank()]
        theirs += [*timm_fast(), "--data-dir", tiny, "-b", 64, "--epochs", 1, "--output", "{out}"]
        one_step["timm"] = partial(command_seconds, sys.executable, args.timm / "train.py", *theirs)
    compare("A whole run of one step", dict(one_step), args.repeats)

    run([*own, trained := work / "trained"])
    predict = partial(command_seconds, sys.executable, "-m", "imtrain.predict", trained, data / "val")
    variants = {flag or "plain": flag.split() for flag in ("", "--per_class", "--embeddings", "--mirror")}
    variants["three models"] = ["--ensemble", str(trained), str(trained)]
    compare(f"Predicting {args.count} images", {n: partial(predict, *v) for n, v in variants.items()}, args.repeats)
    export = partial(command_seconds, sys.executable, "-m", "imtrain.export", trained)
    compare(
        "Exporting", {to: partial(export, f"{{out}}/{to}") for to in ("m.safetensors", "hub", "m.onnx")}, args.repeats
    )


def main() -> None:
    parts = {part.__name__: part for part in (steps, loading, saving, ranks, compiling, commands)}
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
