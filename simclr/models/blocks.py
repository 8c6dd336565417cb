"""Finds a backbone's blocks, freezes the early ones, and splits the network between two."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from simclr.io.errors import UserError
from simclr.models.inspection import in_eval_mode

# Matches the class names of the repeated blocks in torchvision, timm and transformers.
_BLOCK = re.compile(r".*(Block|Bottleneck|Layer|Residual)(V\d)?")


def freeze_all_but(backbone: nn.Module, count: int, example: Tensor) -> list[str]:
    """Freezes everything before the last `count` blocks. Returns the frozen modules' names."""
    order, blocks = in_running_order(backbone, example), blocks_in_order(backbone, example)
    if count > len(blocks):
        raise UserError(
            f"model.train_blocks is {count}, and the backbone has {len(blocks)} blocks. Lower it, "
            "or set it to all."
        )
    later = order[order.index(blocks[-count]) :]
    trained = {inner for part in later for inner in part.modules()}
    frozen = {name: part for name, part in backbone.named_modules() if part not in trained}
    for part in frozen.values():
        for weight in part.parameters(recurse=False):
            weight.requires_grad_(False)
    return list(frozen)


def blocks_in_order(backbone: nn.Module, example: Tensor) -> list[nn.Module]:
    """A backbone's repeated blocks, in execution order."""
    candidates = set(_blocks(backbone)) or set(_layers(backbone))
    return [part for part in in_running_order(backbone, example) if part in candidates]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for part in filter(_has_weights, module.children()):
        yield from [part] if _BLOCK.fullmatch(type(part).__name__) else _blocks(part)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The child modules to treat as blocks, if no class name identifies any."""
    parts = list(filter(_has_weights, module.children()))
    for part in parts:
        is_wrapper = isinstance(part, nn.ModuleList) or (len(parts) == 1 and any(part.children()))
        yield from _layers(part) if is_wrapper else [part]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def in_running_order(backbone: nn.Module, example: Tensor) -> list[nn.Module]:
    """The modules that a forward pass calls, in order."""
    order: list[nn.Module] = []
    with ExitStack() as hooks, torch.no_grad(), in_eval_mode(backbone):
        for part in backbone.modules():
            hooks.enter_context(part.register_forward_pre_hook(lambda ran, _: order.append(ran)))
        backbone(example)
    return list(dict.fromkeys(order))


class _Reached(Exception):
    """Ends a forward pass at the cut."""


@dataclass(frozen=True)
class Cut:
    """A backbone split in two before one of its blocks. It uses hooks, so any model works."""

    backbone: nn.Module
    block: nn.Module  # the first block of the second half
    blank: Tensor  # a dummy image, which takes the forward pass up to the cut

    @classmethod
    @torch.no_grad()
    def before_last(cls, count: int, backbone: nn.Module, example: Tensor) -> Self | None:
        """Splits before the last `count` blocks. Returns None if a skip connection crosses."""
        block = blocks_in_order(backbone, example)[-count]
        cut = cls(backbone, block, torch.zeros_like(example[:1]))
        with in_eval_mode(backbone), suppress(RuntimeError, IndexError):
            whole, halves = backbone(example), cut.back(cut.front(example))
            if halves.shape == whole.shape and halves.allclose(whole, rtol=1e-4, atol=1e-6):
                return cut
        return None

    def front(self, images: Tensor) -> Tensor:
        """Runs the first half, and returns the input of the second."""
        taken: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            taken.append(inputs[0])
            raise _Reached

        with self.block.register_forward_pre_hook(stop), suppress(_Reached):
            self.backbone(images)
        return taken[0]

    def back(self, middle: Tensor) -> Tensor:
        """Runs the second half, and returns the features."""
        with self.entering(middle):
            features: Tensor = self.backbone(self.blank)
        return features

    def entering(self, middle: Tensor) -> RemovableHandle:
        """A context in which a forward pass on `blank` continues from `middle` at the cut."""
        return self.block.register_forward_pre_hook(lambda _, inputs: (middle, *inputs[1:]))
