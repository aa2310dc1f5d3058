"""The backbone of the Omniglot experiment: three convolutions, from 20 x 20 pixels to 256-d."""

from torch import nn


def small() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, side, stride in ((3, 16, 4, 2), (16, 32, 3, 2), (32, 64, 3, 1)):
        convolution = nn.Conv2d(before, after, side, stride, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten())
