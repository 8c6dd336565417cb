"""Multi-layer features: a backbone's output, followed by pooled outputs of four of its blocks.

Early blocks keep the texture and fine shape that a public encoder's last layer has learnt to drop.
"""

import math
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simclr.models.blocks import blocks_in_order

_DEPTHS = 4


class _Pass(threading.local):
    """What one forward pass has pooled so far. Each thread has its own."""

    pooled: list[Tensor]


def add_multi_layer_readout(backbone: nn.Module, example: Tensor) -> None:
    """Adds hooks that append the pooled blocks to the output. Each part is L2-normalised."""
    blocks, this_pass = blocks_in_order(backbone, example), _Pass()
    # Read here: a hook that referred to the backbone would form a cycle, and delay freeing it.
    layout = getattr(backbone, "output_fmt", "")

    def begin(*_: Any) -> None:
        this_pass.pooled = []

    def pool(_: nn.Module, __: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        patches = _as_patches(output, layout).flatten(1, 2).float()
        patches = F.layer_norm(patches, patches.shape[-1:])
        this_pass.pooled += [patches.mean(dim=1), patches.amax(dim=1)]

    def join(_: nn.Module, __: Any, features: Tensor) -> Tensor:
        parts, this_pass.pooled = [features.float(), *this_pass.pooled], []
        return torch.cat([F.normalize(part, dim=1) for part in parts], dim=1)

    backbone.register_forward_pre_hook(begin)
    for depth in {math.ceil(len(blocks) * step / _DEPTHS) for step in range(1, _DEPTHS + 1)}:
        blocks[depth - 1].register_forward_hook(pool)
    backbone.register_forward_hook(join)


def _as_patches(output: Tensor, layout: str) -> Tensor:
    """A block's output as [N, H, W, C]. Tokens form one row, without the class token."""
    if output.ndim == 3:
        return output[:, None, min(1, output.shape[1] - 1) :]
    return output if layout == "NHWC" else output.permute(0, 2, 3, 1)
