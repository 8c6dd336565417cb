"""Method: the base class of whatever the engine trains."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

Measures = Mapping[str, Tensor | float]


@dataclass(frozen=True)
class Batch:
    """One step's batch of N images, of which each process loads a slice."""

    step: int  # counted from 1
    images: Any  # this process's slice, before augmentation
    labels: Tensor  # [N], for the whole batch; -1 is no class
    own: slice  # where this process's slice lies in the whole batch
    progress: float = 0.0  # the fraction of the run that has passed
    rows: Tensor | None = None  # [N], each image's row in the data set


class Method(nn.Module, ABC):
    """A training method: a network, its loss, and any state of its own.

    Write `forward` and `loss`, and give the class to `pretrain(method=...)`. `measure` and
    `after_step` are optional. Parameters that you add are trained with the network. Parameters,
    buffers and submodules are saved in checkpoints, and plain attributes are not. Mixed precision,
    micro-batches and several processes need no code.

    Args:
        network: The `ResNetSimCLR` to train. Its backbone becomes the run's encoder.
        settings: The run's settings, such as `settings.loss.temperature`.

    Attributes:
        uses_labels: Set it to True to get the training images' classes in `batch.labels`. The
            encoder then remembers those images, so that no later score is computed on them.

    Example:
        >>> class Invariance(simclr.Method):
        ...     def forward(self, views):
        ...         return self.network.project(views)
        ...
        ...     def loss(self, z, batch):
        ...         return (z[:, 0] - z[:, 1]).square().mean() + (1 - z.std(dim=0)).relu().mean()
        >>> simclr.pretrain(data="my_images", method=Invariance)
    """

    uses_labels = False

    def __init__(self, network: nn.Module, settings: Any = None) -> None:
        super().__init__()
        self.network: Any = network
        self.settings = settings

    def view_transforms(self, views: Any) -> Sequence[Any]:
        """Chooses the augmentations. `forward` gets one tensor of views from each.

        Args:
            views: The `PairedViews` that the settings describe. By default it is the only one.
        """
        return [views]

    @abstractmethod
    def forward(self, *views: Any) -> Tensor:
        """Runs the networks on a part of a batch, under mixed precision.

        It may be called several times in a step, so it must not change the method's state.

        Args:
            views: Normalised views `[n, V, C, H, W]` of n images, from each of `view_transforms`.

        Returns:
            One tensor `[n, ...]`, with a row for each image.
        """

    @abstractmethod
    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Computes the loss in float32. Validation calls it too, so it must not change any state.

        Args:
            outputs: What `forward` gave for the whole batch, from all processes: `[N, ...]`.
            batch: It has `step`, `progress` (from 0 to 1), `labels` `[N]` (-1 is no class; see
                `uses_labels`), and `own`, the slice of rows that this process loaded.

        Returns:
            The loss of the whole batch. If that is a mean of one term for each row, you may take
            the mean over the rows `batch.own` alone, which divides the work between processes.
        """

    def measure(self, outputs: Tensor, batch: Batch) -> Measures:
        """Returns further scalars by name, for TensorBoard. It is called on logged steps."""
        return {}

    def after_step(self, outputs: Tensor, batch: Batch) -> None:
        """Updates state that has no gradient, such as a queue or a moving average.

        It is called after each optimizer step, without gradients, on the arguments of `loss`.
        """
