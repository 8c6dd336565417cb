"""A ResNet sized for a CPU."""

from collections.abc import Callable

from torch import Tensor, nn

DEFAULT_WIDTH = 32
_FEATURES = 1024


class SmallResNet(nn.Module):
    """Few layers on maps that stay fairly large, then a wide 1x1 layer and the mean.

    Pooling comes before the norm, which then has a quarter of the work.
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
        self.residual = layer(4 * width, 4 * width, 3, 1, pool=False)
        self.expansion = layer(4 * width, self.num_features, 1, 1, pool=False)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.layer2(self.layer1(self.stem(images)))
        maps = self.expansion(maps + self.residual(maps))
        features: Tensor = nn.functional.adaptive_avg_pool2d(maps, 1).flatten(1)
        return features
