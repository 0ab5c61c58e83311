"""The CIFAR ResNets of He et al. (2016, section 4.2), with their parameter-free shortcuts."""

import torch.nn.functional as F
from torch import Tensor, nn

BLOCKS_PER_STAGE = {"cifar_resnet20": 3, "cifar_resnet56": 9}


def _conv_bn(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.added_channels = out_channels - in_channels
        self.first = _conv_bn(in_channels, out_channels, stride=2 if self.added_channels else 1)
        self.second = _conv_bn(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        # Where the resolution halves, the shortcut subsamples its input and pads the new channels with zeros.
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added_channels)) if self.added_channels else x
        return F.relu(self.second(F.relu(self.first(x))) + shortcut)


class CifarResNet(nn.Module):
    """A ResNet with three stages of `blocks` basic blocks each, for 32 px images."""

    def __init__(self, blocks: int, num_classes: int, width: int = 16) -> None:
        super().__init__()
        widths = [width] + [width * factor for factor in (1, 2, 4) for _ in range(blocks)]
        self.stem = nn.Sequential(_conv_bn(3, width), nn.ReLU())
        self.blocks = nn.Sequential(*map(_Block, widths, widths[1:]))
        self.fc = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.blocks(self.stem(x)).mean((2, 3)))
