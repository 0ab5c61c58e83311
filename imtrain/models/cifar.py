"""The CIFAR ResNets of He et al. (2016, section 4.2), with their parameter-free shortcuts."""

import torch.nn.functional as F
from torch import Tensor, nn

BLOCKS_PER_STAGE = {"cifar_resnet20": 3, "cifar_resnet56": 9}


def _conv_bn(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.new_channels = outputs - inputs
        self.first = _conv_bn(inputs, outputs, stride=2 if self.new_channels else 1)
        self.second = _conv_bn(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.new_channels)) if self.new_channels else x
        return F.relu(self.second(F.relu(self.first(x))) + shortcut)


class CifarResNet(nn.Module):
    def __init__(self, blocks: int, num_classes: int, width: int = 16) -> None:
        super().__init__()
        widths = [width] + [width * factor for factor in (1, 2, 4) for _ in range(blocks)]
        self.stem = nn.Sequential(_conv_bn(3, width), nn.ReLU())
        self.blocks = nn.Sequential(*map(_Block, widths, widths[1:]))
        self.fc = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.blocks(self.stem(x)).mean((2, 3)))
