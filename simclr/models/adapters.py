"""Low-rank adapters (LoRA; Hu et al., 2022), which are merged into the backbone after training."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from simclr.models.blocks import blocks_in_order, in_running_order
from simclr.models.state_dict import State, state_of

Layer = nn.Linear | nn.Conv2d
_ADAPTED_FRACTION = 0.75  # of the blocks. The earlier ones then need no backward pass
_CONV_OPTIONS = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
USUAL_RANK = 8


class Adapters(nn.ModuleList):
    """Freezes a backbone, and adds an adapter to each layer of its later blocks."""

    def __init__(self, backbone: nn.Module, rank: int, example: Tensor) -> None:
        blocks, ran = blocks_in_order(backbone, example), set(in_running_order(backbone, example))
        adapted = blocks[-round(_ADAPTED_FRACTION * len(blocks)) :]
        later = ran & {part for block in adapted for part in block.modules()}
        # Subclasses are skipped: they may transform their weight, which would break the merge.
        self._names = [
            name
            for name, part in backbone.named_modules()
            if part in later
            and type(part) in (nn.Linear, nn.Conv2d)
            and getattr(part, "groups", 1) == 1
        ]
        layers: list[Any] = [backbone.get_submodule(name) for name in self._names]
        super().__init__(_Adapter(layer, rank) for layer in layers)
        backbone.requires_grad_(False)
        for layer, adapter in zip(layers, self, strict=True):
            layer.register_forward_hook(adapter)

    @torch.no_grad()
    def merged_into(self, backbone: nn.Module) -> State:
        """Returns the backbone's state dict with the adapters added to its weights."""
        merged = copy.deepcopy(backbone).float()
        for name, adapter in zip(self._names, self, strict=True):
            weight = merged.get_parameter(f"{name}.weight")
            up, down = (adapter.get_parameter(f"{x}.weight").flatten(1) for x in ("up", "down"))
            weight.add_((up.float() @ down.float()).view(weight.shape))
        return state_of(merged)


class _Adapter(nn.Module):
    """A forward hook that adds a low-rank function of the layer's input, initially zero."""

    down: Layer
    up: Layer

    def __init__(self, layer: Layer, rank: int) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape[:2]
        if isinstance(layer, nn.Linear):
            self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        else:
            window = {key: getattr(layer, key) for key in _CONV_OPTIONS}
            self.down = nn.Conv2d(inputs, rank, bias=False, **window)
            self.up = nn.Conv2d(rank, outputs, 1, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, _: Layer, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + self.up(self.down(inputs[0]))
