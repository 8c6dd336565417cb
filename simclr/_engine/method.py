"""What a step trains: a network, its loss, and any state of its own."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

Measures = dict[str, Tensor | float]


class Method(nn.Module, ABC):
    """A network with its loss. It knows nothing of processes, precision or clocks."""

    def __init__(self, network: nn.Module, is_custom: bool) -> None:
        """A user's module `is_custom`: it may rely on a layout, recompute or skip weights."""
        super().__init__()
        self.network, self.is_custom = network, is_custom

    @abstractmethod
    def forward(self, inputs: Tensor) -> Tensor:
        """Embeds some of a batch. The result has a row for each image."""

    @abstractmethod
    def loss(self, embeddings: Tensor, labels: Tensor, own: slice) -> Tensor:
        """The mean loss of the images `own`, given the whole batch's embeddings and labels."""

    @abstractmethod
    def measure(self, embeddings: Tensor, labels: Tensor) -> Measures:
        """What else to log about the whole batch."""
