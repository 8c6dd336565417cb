"""What a step trains: a network, its loss, and any state of its own."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

Measures = dict[str, Tensor | float]


class Method(nn.Module, ABC):
    """A network with its loss. It knows nothing of processes, precision or clocks."""

    def __init__(self, network: nn.Module, is_custom: bool) -> None:
        """A user's module `is_custom`: it may rely on a layout, recompute or skip weights."""
        super().__init__()
        self.network, self.is_custom = network, is_custom

    def memory_format(self, device: torch.device) -> torch.memory_format:
        """The memory format to train in.

        Channels-last is faster, but BatchNorm's gradients in it are wrong on MPS in some torches.
        """
        is_plain = self.is_custom or device.type == "mps"
        return torch.contiguous_format if is_plain else torch.channels_last

    def takes_cpu_shortcuts(self, device: torch.device) -> bool:
        """Whether kernels may be swapped and outputs replayed, which needs a network of ours."""
        return device.type == "cpu" and not self.is_custom

    @abstractmethod
    def forward(self, inputs: Tensor) -> Tensor:
        """Embeds some of a batch. The result has a row for each image."""

    @abstractmethod
    def loss(self, embeddings: Tensor, labels: Tensor, own: slice) -> Tensor:
        """The mean loss of the images `own`, given the whole batch's embeddings and labels."""

    @abstractmethod
    def measure(self, embeddings: Tensor, labels: Tensor) -> Measures:
        """What else to log about the whole batch."""
