"""A caller's own model, augmentation, loss and method, and the checks that they can be trained."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from simclr.augment.custom import Augment
from simclr.config.schema import PretrainSettings
from simclr.engine.distributed import World
from simclr.engine.method import Batch, Measures, Method
from simclr.io.console import notice, some
from simclr.io.errors import UserError
from simclr.method import SimCLR
from simclr.model import ResNetSimCLR
from simclr.randomness import seeded

PairLoss = Callable[[Tensor, Tensor], Tensor]

# The settings, or whole sections, that each part replaces. Recipes set these, so they are ignored
# with a notice instead of being refused.
_REPLACED_SETTINGS = {
    "model": {"model.base_model", "model.width", "model.extra_layers", "model.stem"},
    "augment": {"augment", "dataset.s"},
    "loss": {"loss"},
    "method": set(),
}


class _WithPairLoss(SimCLR):
    """SimCLR with the caller's loss, averaged over all pairs of views."""

    def __init__(self, network: nn.Module, settings: Any, pair_loss: PairLoss) -> None:
        super().__init__(network, settings)
        self.pair_loss = pair_loss

    def loss(self, z: Tensor, batch: Batch) -> Tensor:
        pairs = combinations(z.unbind(dim=1), 2)
        return torch.stack([self.pair_loss(z_a, z_b) for z_a, z_b in pairs]).mean()

    def measure(self, z: Tensor, batch: Batch) -> Measures:
        return {k: v for k, v in super().measure(z, batch).items() if k != "chance_loss"}


@dataclass(frozen=True)
class CustomParts:
    """The objects that were given to `pretrain`. The command line gives none."""

    model: nn.Module | None = None
    augment: Augment | None = None
    loss: PairLoss | None = None
    method: Callable[..., Method] | None = None

    @property
    def names(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    @property
    def has_nt_xent(self) -> bool:
        """Whether the method is SimCLR or a subclass of it, without a loss of the caller's."""
        method = getattr(self.method, "func", self.method) or SimCLR  # it may be a partial
        return self.loss is None and isinstance(method, type) and issubclass(method, SimCLR)

    def build_method(self, network: ResNetSimCLR, settings: PretrainSettings) -> Method:
        if self.loss is not None:
            return _WithPairLoss(network, settings, self.loss)
        with seeded(settings.seed + 1):  # its own weights must not repeat the network's
            method = (self.method or SimCLR)(network, settings)
        if not isinstance(method, Method) or getattr(method, "network", None) is not network:
            raise UserError(
                "method must be a subclass of simclr.Method whose __init__ calls "
                "super().__init__(network, settings)."
            )
        return method

    @contextmanager
    def unfrozen_afterwards(self) -> Iterator[None]:
        """At the end, unfreezes the weights of `model` that `model.train_blocks` froze."""
        weights = self.model.parameters() if isinstance(self.model, nn.Module) else ()
        trainable = [weight for weight in weights if weight.requires_grad]
        try:
            yield
        finally:
            for weight in trainable:
                weight.requires_grad_()

    def check(self, settings: PretrainSettings) -> None:
        """Refuses parts of the wrong type, and a resume that lacks one."""
        if absent := [name for name in settings.own_parts if name not in self.names]:
            raise UserError(
                f"this run has a {absent[0]} of your own, and no file holds code. Give it again, "
                f"as simclr.pretrain({absent[0]}=...)."
            )
        if self.model is not None and not isinstance(self.model, nn.Module):
            raise UserError("model must be an nn.Module, or a dict of settings. Make one first.")
        if self.method is not None and self.loss is not None:
            raise UserError("a method has its own loss. Give either method or loss.")
        if self.method is not None and (
            isinstance(self.method, nn.Module) or not callable(self.method)
        ):
            raise UserError(
                "method must be a subclass of simclr.Method, and not an instance or a name. To "
                "give it options, use functools.partial(MyMethod, option=...)."
            )
        for name, part in {"augment": self.augment, "loss": self.loss}.items():
            if isinstance(part, type):
                raise UserError(f"{name} is a class. Give an instance: {part.__name__}(...).")
            if isinstance(part, nn.Module) and any(w.requires_grad for w in part.parameters()):
                raise UserError(
                    f"{name} has weights, and only the model's are trained. Freeze them with "
                    "requires_grad_(False), or hold them in a simclr.Method."
                )

    def check_loss(self, images: int, width: int, world: World) -> None:
        """Tries the caller's loss on random projections."""
        if self.loss is None:
            return
        if world.size > 1 and getattr(self.loss, "gather_distributed", False):
            raise UserError("loss gets the whole batch already. Set its gather_distributed=False.")
        z = torch.randn(2, images, width, generator=torch.Generator().manual_seed(0))
        # A module is copied, since it may remember what it has seen.
        loss = copy.deepcopy(self.loss) if isinstance(self.loss, nn.Module) else self.loss
        value = loss(*z.to(world.device).requires_grad_())
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            given = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise UserError(
                f"loss gives {given}, but must give a scalar tensor that has a gradient. End it "
                "with .mean()."
            )

    def note_replaced(self, edited: set[str]) -> None:
        """Says which of the user's settings have no effect, because a part replaces them."""
        for name in self.names:
            replaced = _REPLACED_SETTINGS[name]
            keys = [key for key in edited if {key, key.partition(".")[0]} & replaced]
            if keys := sorted(set(keys) - {"augment.views"}):
                notice(f"your own {name} takes the place of {some(keys)}")
