"""launch/cifar10_resnet20.sh against a plain torch loop with the same recipe, on CIFAR-10 as class folders."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.common import ROOT, compare, run
from imtrain.models.cifar import CifarResNet
from imtrain.system.devices import choose_device
from imtrain.system.hardware import cores_per_rank

EPOCHS, STAGES, BATCH = 164, [82, 123], 128


def plain_loop(data: Path, epochs: int) -> float:
    """Returns the last top-1."""
    device = choose_device()
    plain = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    random = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]

    def loader(split: str, view: list[object]) -> DataLoader:
        images = ImageFolder(data / split, transforms.Compose(view))
        return DataLoader(images, BATCH, True, num_workers=cores_per_rank(), pin_memory=True, persistent_workers=True)

    train, test = loader("train", plain + random), loader("test", list(plain))
    torch.backends.cudnn.benchmark = True
    model = CifarResNet(3, 10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, STAGES)
    for _ in range(epochs):
        model.train()
        for images, labels in train:
            logits = model(images.to(device, non_blocking=True))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True)).backward()
            optimizer.step()
        schedule.step()
        model.eval()
        with torch.no_grad():
            hits = torch.cat([model(images.to(device)).argmax(1).cpu() == labels for images, labels in test])
    return 100 * hits.float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="train/ and test/ of JPEG class folders")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--only", choices=("imtrain", "plain loop"), help="where one command may not take long")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return print(plain_loop(args.data, args.epochs))

    def script() -> dict[str, float]:
        with tempfile.TemporaryDirectory() as out:
            flags = ["--dataset", "folder", "--data_dir", args.data, "--input_image_size", 32, "--epochs", args.epochs]
            command = ["bash", ROOT / "launch/cifar10_resnet20.sh", *flags, "--save_dir", out]
            seconds = run(command, env={"IMTRAIN_PYTHON": sys.executable}).seconds
            return {"seconds": seconds, "top-1": json.loads(Path(out, "result.json").read_text())["top1"]}

    def loop() -> dict[str, float]:
        done = run([sys.executable, "-m", "benchmarks.plain_loop", args.data, "--epochs", args.epochs, "--child"])
        return {"seconds": done.seconds, "top-1": float(done.output.split()[-1])}

    contenders = {"imtrain": script, "plain loop": loop}
    compare(
        f"ResNet-20, {args.epochs} epochs", {args.only: contenders[args.only]} if args.only else dict(contenders), 1
    )


if __name__ == "__main__":
    main()
