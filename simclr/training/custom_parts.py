"""A user's own model, augmentation and loss, and the checks that they can be trained."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from simclr.io.console import notice, some
from simclr.io.errors import UserError

if TYPE_CHECKING:
    from torch import nn

    from simclr.augment.custom import Augment
    from simclr.config.schema import PretrainSettings
    from simclr.engine.distributed import World
    from simclr.method import PairLoss

# Recipes set these, so they are passed over with a notice instead of being refused.
_REPLACED = {
    "model": ("model.base_model", "model.width", "model.extra_layers", "model.stem"),
    "augment": ("augment.", "dataset.s"),
    "loss": ("loss.",),
}


@dataclass(frozen=True)
class CustomParts:
    model: "nn.Module | None" = None
    augment: "Augment | None" = None
    loss: "PairLoss | None" = None

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> "CustomParts":
        """Removes the callables from `keywords`. Anything else there is a setting."""
        names = [field.name for field in fields(cls) if callable(keywords.get(field.name))]
        return cls(**{name: keywords.pop(name) for name in names})

    @property
    def names(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    @contextmanager
    def unfrozen_afterwards(self) -> Iterator[None]:
        """Unfreezes, at the end, the weights that `model.train_blocks` froze."""
        is_module = hasattr(self.model, "parameters") and not isinstance(self.model, type)
        weights = list(self.model.parameters()) if self.model is not None and is_module else []
        trainable = [weight for weight in weights if weight.requires_grad]
        try:
            yield
        finally:
            for weight in trainable:
                weight.requires_grad_()

    def check(self, settings: "PretrainSettings") -> None:
        from torch import nn

        if absent := [name for name in settings.own_parts if name not in self.names]:
            raise UserError(
                f"this run has a {absent[0]} of your own, and no file holds code. Give it again, "
                f"as simclr.pretrain({absent[0]}=...)."
            )
        if self.model is not None and not isinstance(self.model, nn.Module):
            raise UserError("model must be an nn.Module, or a dict of settings. Make one first.")
        for name in ("augment", "loss"):
            part = getattr(self, name)
            if isinstance(part, type):
                raise UserError(f"{name} is a class. Give an instance: {part.__name__}(...).")
            if isinstance(part, nn.Module) and any(w.requires_grad for w in part.parameters()):
                raise UserError(
                    f"{name} has weights, and only the model's are trained. Freeze them with "
                    "requires_grad_(False)."
                )

    def check_loss(self, images: int, width: int, world: "World") -> None:
        import torch

        if self.loss is None:
            return
        if world.size > 1 and getattr(self.loss, "gather_distributed", False):
            raise UserError("loss gets the whole batch already. Set its gather_distributed=False.")
        generator = torch.Generator().manual_seed(0)
        z_a, z_b = (
            torch.randn(2, images, width, generator=generator).to(world.device).requires_grad_()
        )
        # A copy, since a loss may remember what it has seen.
        is_module = isinstance(self.loss, torch.nn.Module)
        value = (copy.deepcopy(self.loss) if is_module else self.loss)(z_a, z_b)
        if not isinstance(value, torch.Tensor) or value.numel() != 1 or not value.requires_grad:
            given = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise UserError(
                f"loss gives {given}, but must give a scalar tensor that has a gradient. End it "
                "with .mean()."
            )

    def note_replaced(self, edited: set[str]) -> None:
        for name in self.names:
            keys = [key for key in sorted(edited) if _is_replaced(key, name)]
            if keys:
                notice(f"your own {name} takes the place of {some(keys)}")


def _is_replaced(key: str, part: str) -> bool:
    section = key.partition(".")[0] + "."
    return key != "augment.views" and not {key, section}.isdisjoint(_REPLACED[part])
