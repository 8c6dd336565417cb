"""Reads any backbone's feature maps: for dense tasks, the multi-layer readout and heat maps."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from simclr.io.errors import UserError
from simclr.models.architecture import Architecture
from simclr.models.backbones import size_step
from simclr.models.blocks import blocks_in_order
from simclr.models.inspection import example_for, in_eval_mode

Forward = Callable[[Tensor], Tensor]
_DEPTHS = 4  # the number of evenly spaced blocks that stand for a whole backbone
_MEASURING_SIDE = 128  # in pixels. On a smaller image, the last maps of a CNN all shrink to 1 x 1


class BlockCall(NamedTuple):
    block: nn.Module
    input: Tensor
    output: Tensor


class BlockRecorder(ExitStack):
    """Records each thread's calls of some modules. As a context, it then removes its hooks."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self._thread = thread = threading.local()

        def record(block: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            output = output[0] if isinstance(output, tuple) else output
            call = BlockCall(block, inputs[0] if inputs else output, output)
            vars(thread).setdefault("calls", []).append(call)

        for block in blocks:
            self.enter_context(block.register_forward_hook(record))

    def take(self) -> list[BlockCall]:
        """This thread's calls since the last `take`, in the order in which they returned."""
        return vars(self._thread).pop("calls", [])


class FeatureMaps:
    """A backbone's maps at each of its resolutions, or at four depths if it has only one."""

    def __init__(
        self, backbone: nn.Module, architecture: Architecture, size: Sequence[int]
    ) -> None:
        """`size` is a height and a width that the backbone takes."""
        self._backbone, self._architecture = backbone, architecture
        if size_step(architecture) == 1 and not architecture.is_custom:
            size = _MEASURING_SIDE, _MEASURING_SIDE
        example = example_for(backbone, architecture.bands, tuple(size))
        self._blocks = blocks_in_order(backbone, example)
        with torch.no_grad(), in_eval_mode(backbone):
            _, maps = self._run(backbone, example)
        if not maps:
            raise UserError(
                f"no layer of {architecture} gives a feature map [N, C, h, w] or a sequence of "
                "patches. Build it from submodules that do."
            )
        strides = {block: _stride_of(each, size) for block, each in maps.items()}
        last_at_stride = {stride: block for block, stride in strides.items()}
        self._blocks = [last_at_stride[stride] for stride in sorted(last_at_stride)]
        if len(self._blocks) == 1:
            self._blocks = evenly_spaced(list(maps))
        self.channels = [maps[block].shape[1] for block in self._blocks]
        self.strides = [strides[block] for block in self._blocks]

    def __call__(self, images: Tensor) -> list[Tensor]:
        """Gives the maps [N, C, h, w] of a normalised batch, the finest first."""
        return self.beside(self._backbone, images)[1]

    def beside(self, forward: Forward, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Gives what `forward` does, and the maps of the backbone's pass within it."""
        output, maps = self._run(forward, images)
        return output, [maps[block] for block in self._blocks]

    def _run(self, forward: Forward, images: Tensor) -> tuple[Tensor, dict[nn.Module, Tensor]]:
        with BlockRecorder(self._blocks) as recorder:
            result = forward(images)
        maps: dict[nn.Module, Tensor] = {}
        for block, _, output in recorder.take():
            # A mirrored readout calls each block again, on the flipped image.
            if block not in maps and isinstance(output, Tensor) and output.ndim in (3, 4):
                maps[block] = as_maps(output, self._backbone, self._architecture, images.shape[2:])
        return result, maps


def _stride_of(maps: Tensor, size: Sequence[int]) -> int:
    ratio = size[0] / maps.shape[2]
    # Patches divide a side exactly, and a convolution rounds.
    return int(ratio) if ratio.is_integer() else 2 ** round(math.log2(ratio))


def as_maps(
    values: Tensor, backbone: nn.Module, architecture: Architecture, size: Sequence[int]
) -> Tensor:
    """Reshapes a block's values to [N, C, h, w], without any class and register tokens."""
    if values.ndim == 4:
        return values.permute(0, 3, 1, 2) if _is_channels_last(backbone) else values
    patch = next(
        stride
        for stride in count(size_step(architecture) or 1)
        if (size[0] // stride) * (size[1] // stride) <= values.shape[1]
    )
    height, width = size[0] // patch, size[1] // patch
    return values[:, -height * width :].mT.unflatten(2, (height, width))


def evenly_spaced(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that end each quarter of a backbone."""
    depths = {math.ceil(len(blocks) * step / _DEPTHS) for step in range(1, _DEPTHS + 1)}
    return [blocks[depth - 1] for depth in sorted(depths)]


def add_multi_layer_readout(backbone: nn.Module, example: Tensor) -> None:
    """Makes a backbone append four blocks' pooled outputs to its features, each L2-normalised.

    Early blocks keep the texture and fine shape that a public encoder's last layer has dropped.
    """
    recorder = BlockRecorder(evenly_spaced(blocks_in_order(backbone, example)))

    def join(network: nn.Module, _: Any, features: Tensor) -> Tensor:
        parts = [features.float()]
        for *_, output in recorder.take():
            if output.ndim == 3:  # tokens, of which the first is the class token
                patches = output[:, min(1, output.shape[1] - 1) :]
            else:
                patches = output if _is_channels_last(network) else output.permute(0, 2, 3, 1)
            patches = F.layer_norm(patches.flatten(1, -2).float(), patches.shape[-1:])
            parts += [patches.mean(dim=1), patches.amax(dim=1)]
        return torch.cat([F.normalize(part, dim=1) for part in parts], dim=1)

    def forget(*_: Any) -> None:
        recorder.take()  # what a pass that failed has left

    backbone.register_forward_pre_hook(forget)
    backbone.register_forward_hook(join)


def _is_channels_last(backbone: nn.Module) -> bool:
    return bool(getattr(backbone, "output_fmt", "") == "NHWC")
