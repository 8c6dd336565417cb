"""A caller's own model, augmentation, loss and method, and the checks that they can be trained."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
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
from simclr.guided import GuidedSimCLR
from simclr.io.console import notice, some
from simclr.io.errors import UserError
from simclr.method import SimCLR
from simclr.model import ResNetSimCLR
from simclr.models.inspection import in_eval_mode
from simclr.randomness import NETWORK, seed_of, seeded
from simclr.training.guidance import Guidance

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
        losses = [self.pair_loss(z_a, z_b) for z_a, z_b in pairs]
        if not isinstance(losses[0], Tensor) or losses[0].numel() != 1:
            raise _not_a_scalar(losses[0])
        return torch.stack(losses).mean()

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
        return self.loss is None and issubclass(self._method_class, SimCLR)

    @property
    def _method_class(self) -> Any:
        return getattr(self.method, "func", self.method) or SimCLR  # it may be a partial

    def build_method(
        self, network: ResNetSimCLR, settings: PretrainSettings, guidance: Guidance | None = None
    ) -> Method:
        network.train()  # a copy that the method makes starts in this mode too
        if self.loss is not None:
            return _WithPairLoss(network, settings, self.loss)
        # Its own weights must not repeat the network's.
        with seeded(seed_of(settings.seed, NETWORK)):
            if terms := guidance and guidance.terms(settings, network):
                return GuidedSimCLR(network, settings, terms)
            method = (self.method or SimCLR)(network, settings)
        if getattr(method, "network", None) is not network:
            raise UserError("a method's __init__ must call super().__init__(network, settings).")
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
        if settings.has_terms and (self.method is not None or self.loss is not None):
            raise UserError(
                "teacher, loss.label_weight and loss.dense_weight add terms to SimCLR's own loss, "
                "so they do not combine with your own method or loss. Drop one or the other."
            )
        if settings.loss.dense_weight and self.augment is not None:
            raise UserError(
                "the dense loss must know where each view lies in its image, which your own "
                "augment does not tell. Drop it, or set loss.dense_weight=0."
            )
        kind = self._method_class
        if not (isinstance(kind, type) and issubclass(kind, Method)):
            raise UserError(
                "method must be a subclass of simclr.Method, and not an instance or a name. To "
                "give it options, use functools.partial(MyMethod, option=...)."
            )
        if inspect.isabstract(kind):
            raise UserError(
                f"{kind.__name__} must define forward and loss, or inherit from SimCLR."
            )
        for name, part in {"augment": self.augment, "loss": self.loss}.items():
            if isinstance(part, type):
                raise UserError(f"{name} is a class. Give an instance: {part.__name__}(...).")
            if isinstance(part, nn.Module) and any(w.requires_grad for w in part.parameters()):
                raise UserError(
                    f"{name} has weights, and only the model's are trained. Freeze them with "
                    "requires_grad_(False), or hold them in a simclr.Method."
                )

    def check_method(
        self, method: Method, views: Sequence[Tensor], batch_size: int, world: World
    ) -> None:
        """Tries the caller's method or loss on the views of one micro-batch."""
        if world.size > 1 and getattr(self.loss, "gather_distributed", False):
            raise UserError("loss gets the whole batch already. Set its gather_distributed=False.")
        # A loss module is copied, since it may remember what it has seen.
        trial = copy.deepcopy(method) if isinstance(self.loss, nn.Module) else method
        count = len(views[0])
        with seeded(0), in_eval_mode(trial):
            with torch.no_grad():
                outputs = trial(*(each.contiguous() for each in views))
            if not isinstance(outputs, Tensor) or outputs.shape[:1] != (count,):
                raise UserError(
                    f"forward gives {_shape_or_type(outputs)} for {count} images, but must give "
                    "one tensor with a row for each image. Join several with torch.stack."
                )
            rows = torch.arange(batch_size, device=world.device) % count
            labels = torch.full_like(rows, 0 if method.uses_labels else -1)
            batch = Batch(1, None, labels, slice(0, batch_size))
            loss = trial.loss(outputs[rows].float().requires_grad_(), batch)
            measures = trial.measure(outputs[rows].float(), batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise _not_a_scalar(loss)
        for name, value in measures.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise UserError(f"measure gives {list(value.shape)} as {name}. Give a scalar.")

    def note_replaced(self, edited: set[str]) -> None:
        """Says which of the user's settings have no effect, because a part replaces them."""
        for name in self.names:
            replaced = _REPLACED_SETTINGS[name]
            keys = [key for key in edited if {key, key.partition(".")[0]} & replaced]
            if keys := sorted(set(keys) - {"augment.views"}):
                notice(f"your own {name} takes the place of {some(keys)}")


def _not_a_scalar(loss: object) -> UserError:
    return UserError(
        f"loss gives {_shape_or_type(loss)}, but must give a scalar tensor that has a gradient. "
        "End it with .mean()."
    )


def _shape_or_type(value: object) -> object:
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__
