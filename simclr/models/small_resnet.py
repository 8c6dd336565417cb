"""A ResNet sized for a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from simclr.models.architecture import UNMIRRORED

DEFAULT_WIDTH = 64
LAST_FEATURES = 1024
DEFAULT_READOUT = "root"
READOUTS = ("last", "layers", "mirrored", "root", "root_mirrored")
_EXTRA_GAIN = 0.3  # an extra layer starts as a small change to its input
_ROOT_EPSILON = 1e-4  # keeps the gradient finite at 0


class SmallResNet(nn.Module):
    """Three wide 3x3 convolutions, the last with a shortcut, then a 1x1 and average pooling.

    In a few minutes of training, width helps more than depth. Longer runs gain from `extra_layers`,
    which are residual layers before the 1x1. Max pooling comes before each norm, to save work.

    The `readout` chooses the features:

    - `last`: the average of the last layer. The projection head always takes this.
    - `layers`: also the mean, maximum and central mean of the earlier layers, which keep the colour
      and texture that the last layer learns to ignore.
    - `root`: also the last layer's central mean, and all under a square root, so that the maxima
      do not dominate a cosine similarity.
    - `mirrored`, `root_mirrored`: `layers` and `root`, averaged over a horizontal flip.
    """

    def __init__(
        self,
        channels: int,
        width: int,
        stem: str,
        norm: Callable[[int], nn.Module],
        readout: str,
        extra_layers: int = 0,
    ) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, size: int, stride: int, pool: bool) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
                nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
                norm(outputs),
                nn.ReLU(inplace=True),
            )

        size, stride = (3, 1) if stem == "small" else (7, 2)
        self.readout, self._is_root = readout, UNMIRRORED.get(readout, readout) == "root"
        early_features = 0 if readout == "last" else 20 * width
        self.num_features = LAST_FEATURES * (1 + self._is_root) + early_features
        self.stem = layer(channels, width, size, stride, pool=True)
        self.layer1 = layer(width, 2 * width, 3, 1, pool=True)
        self.layer2 = layer(2 * width, 4 * width, 3, 1, pool=False)
        # The shortcut's gain starts at zero, because an identity shortcut slows early learning.
        self.gate = nn.Parameter(torch.zeros(4 * width))
        self.layer3 = nn.ModuleList(
            layer(4 * width, 4 * width, 3, 1, pool=False) for _ in range(extra_layers)
        )
        for name, gain in self.layer3.named_parameters():
            if name.endswith("weight") and gain.ndim == 1:
                nn.init.constant_(gain, _EXTRA_GAIN)
        self.expansion = layer(4 * width, LAST_FEATURES, 1, 1, pool=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.readout == "last":
            return self.last_features(images)
        features = self._of_all_layers(images)
        if self.readout in UNMIRRORED and not self.training:
            features = (features + self._of_all_layers(images.flip(3))) / 2
        return (features.relu() + _ROOT_EPSILON).sqrt() if self._is_root else features

    def last_features(self, images: Tensor) -> Tensor:
        """The input of the projection head, whatever the readout."""
        return _mean(self._maps(images)[-1])

    def last_features_in(self, features: Tensor) -> Tensor:
        """Recovers `last_features` from the output of `forward`."""
        last = features[:, :LAST_FEATURES]
        return last.square() - _ROOT_EPSILON if self._is_root else last

    def _of_all_layers(self, images: Tensor) -> Tensor:
        *early, last = self._maps(images)
        pooled = [pool(maps) for maps in early for pool in (_mean, _maximum)]
        centres = [_mean(_centre(maps)) for maps in early[1:] + [last] * self._is_root]
        return torch.cat([_mean(last), *pooled, *centres], dim=1)

    def _maps(self, images: Tensor) -> list[Tensor]:
        first = self.stem(images)
        second = self.layer1(first)
        shortcut = torch.cat([second, second], dim=1) * self.gate.to(second.dtype)[:, None, None]
        deepest = third = self.layer2(second) + shortcut
        for extra in self.layer3:
            deepest = deepest + extra(deepest)
        return [first, second, third, self.expansion(deepest)]


def _mean(maps: Tensor) -> Tensor:
    """Average pooling over the channels-last layout, whose gradient then needs no copy."""
    return maps.permute(0, 2, 3, 1).sum(dim=(1, 2)) / (maps.shape[2] * maps.shape[3])


def _maximum(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).amax(dim=(1, 2))


def _centre(maps: Tensor) -> Tensor:
    height, width = maps.shape[2:]
    return maps[:, :, height // 4 : height - height // 4, width // 4 : width - width // 4]
