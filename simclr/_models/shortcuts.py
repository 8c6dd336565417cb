"""On maps of 1x1 or 2x2, most taps of a 3x3 convolution fall on padding. This skips them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _SmallMapConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        count, _, height, width = input.shape
        if height > 2 or width > 2 or input.device.type != "cpu":
            return super().forward(input)
        pixels = input.permute(0, 2, 3, 1).reshape(count, -1)  # [N, H * W * C]
        kernel = self.weight.permute(0, 2, 3, 1)  # [O, 3, 3, C]
        rows, columns = range(0, height, self.stride[0]), range(0, width, self.stride[1])
        # For each output position, the taps that fall on the map.
        taps = [
            kernel[:, 1 - row : 1 - row + height, 1 - column : 1 - column + width]
            for row in rows
            for column in columns
        ]
        result = F.linear(pixels, torch.cat(taps).flatten(1))
        return result.view(count, len(rows), len(columns), -1).permute(0, 3, 1, 2)


def add_shortcuts(model: nn.Module) -> None:
    """Changes how the convolutions compute. Their weights and names stay as they are."""
    for part in model.modules():
        if (
            type(part) is nn.Conv2d
            and (part.kernel_size, part.padding, part.dilation) == ((3, 3), (1, 1), (1, 1))
            and (part.groups, part.padding_mode, part.bias) == (1, "zeros", None)
        ):
            part.__class__ = _SmallMapConv2d
