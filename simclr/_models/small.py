"""A ResNet sized for a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

DEFAULT_WIDTH = 64
_FEATURES = 1024


class SmallResNet(nn.Module):
    """Three wide layers, the last with a shortcut, then a 1x1 layer and the mean.

    In minutes of training, width pays better than depth. Pooling comes before the norm, which
    then has a quarter of the work.
    """

    def __init__(self, bands: int, width: int, stem: str, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, size: int, stride: int, pool: bool) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
                nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
                norm(outputs),
                nn.ReLU(inplace=True),
            )

        size, stride = (3, 1) if stem == "small" else (7, 2)
        self.num_features = _FEATURES
        self.stem = layer(bands, width, size, stride, pool=True)
        self.layer1 = layer(width, 2 * width, 3, 1, pool=True)
        self.layer2 = layer(2 * width, 4 * width, 3, 1, pool=False)
        # The shortcut starts closed: open from the start, it slows early learning.
        self.gate = nn.Parameter(torch.zeros(4 * width))
        self.expansion = layer(4 * width, self.num_features, 1, 1, pool=False)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.layer1(self.stem(images))
        shortcut = torch.cat([maps, maps], dim=1) * self.gate.to(maps.dtype)[:, None, None]
        maps = self.expansion(self.layer2(maps) + shortcut)
        # A mean over the channels-last layout, whose gradient then needs no copy.
        features: Tensor = maps.permute(0, 2, 3, 1).sum(dim=(1, 2))
        return features / (maps.shape[2] * maps.shape[3])
