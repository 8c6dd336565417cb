"""Low-rank adapters (LoRA; Hu et al., 2022): they train a frozen backbone, and merge into it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from simclr.models.blocks import blocks_in_order, in_running_order
from simclr.models.state_dict import State, state_of

Layer = nn.Linear | nn.Conv2d
_ADAPTED_SHARE = 0.75  # of the blocks. The backward pass ends before the others
_WINDOW = ("kernel_size", "stride", "padding", "dilation", "padding_mode")
USUAL_RANK = 8


class Adapters(nn.ModuleList):
    """An adapter beside each layer of a backbone's later blocks. The backbone itself is frozen."""

    def __init__(self, backbone: nn.Module, rank: int, example: Tensor) -> None:
        blocks, ran = blocks_in_order(backbone, example), set(in_running_order(backbone, example))
        later = {
            x for block in blocks[-round(_ADAPTED_SHARE * len(blocks)) :] for x in block.modules()
        }
        # A subclass may do more with its weight, so that no sum could be merged into it.
        self._names = [
            name
            for name, part in backbone.named_modules()
            if part in later & ran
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
        """The state of a plain backbone that gives what this one gives with its adapters."""
        merged = copy.deepcopy(backbone).float()
        for name, adapter in zip(self._names, self, strict=True):
            weight = merged.get_parameter(f"{name}.weight")
            up, down = (adapter.get_parameter(f"{x}.weight").flatten(1) for x in ("up", "down"))
            weight.add_((up.float() @ down.float()).view(weight.shape))
        return state_of(merged)


class _Adapter(nn.Module):
    """A layer's forward hook, which adds a low-rank map of its input. That map starts at zero."""

    down: Layer
    up: Layer

    def __init__(self, layer: Layer, rank: int) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape[:2]
        if isinstance(layer, nn.Linear):
            self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        else:
            window = {key: getattr(layer, key) for key in _WINDOW}
            self.down = nn.Conv2d(inputs, rank, bias=False, **window)
            self.up = nn.Conv2d(rank, outputs, 1, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, _: Layer, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + self.up(self.down(inputs[0]))
