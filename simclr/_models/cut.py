"""Runs a backbone in two halves, so that what the first gives can be used more than once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from simclr._models.blocks import blocks_in_order
from simclr._models.network import in_eval_mode


class _Reached(Exception):
    """Ends a forward pass at the cut."""


@dataclass(frozen=True)
class Cut:
    """It works by hooks, so it needs to know nothing of a library's own forward pass."""

    backbone: nn.Module
    block: nn.Module  # the first of the second half
    blank: Tensor  # one image, which carries the forward pass up to the cut

    @classmethod
    def before_last(cls, count: int, backbone: nn.Module, example: Tensor) -> Self | None:
        """None if the second half takes more from the first than that block's input."""
        block = blocks_in_order(backbone, example)[-count]
        cut = cls(backbone, block, torch.zeros_like(example[:1]))
        return cut if cut.completes(cut, example) else None

    @torch.no_grad()
    def completes(self, first: "Cut", example: Tensor) -> bool:
        """Whether this second half, after the other's first, gives this backbone's features."""
        with (
            in_eval_mode(self.backbone),
            in_eval_mode(first.backbone),
            suppress(RuntimeError, IndexError),
        ):
            whole, halves = self.backbone(example), self.back(first.front(example))
            return halves.shape == whole.shape and halves.allclose(whole, rtol=1e-4, atol=1e-6)
        return False

    def front(self, images: Tensor) -> Tensor:
        taken: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Any, ...]) -> None:
            taken.append(inputs[0])
            raise _Reached

        with self.block.register_forward_pre_hook(stop), suppress(_Reached):
            self.backbone(images)
        return taken[0]

    def back(self, middle: Tensor) -> Tensor:
        with self.entering(middle):
            features: Tensor = self.backbone(self.blank)
        return features

    @contextmanager
    def entering(self, middle: Tensor) -> Iterator[None]:
        """Inside, a forward pass on `blank` goes on from `middle`."""
        with self.block.register_forward_pre_hook(lambda _, inputs: (middle, *inputs[1:])):
            yield

    @contextmanager
    def passing(self) -> Iterator[list[Tensor]]:
        """Inside, a forward pass leaves what it had at the cut in this list."""
        taken: list[Tensor] = []
        with self.block.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):
            yield taken
