"""MoCo (He et al., 2020) as a method of your own: python examples/moco.py FOLDER STEPS

Shapes: N images, V views of each, P dimensions in a projection, and K keys in the queue.
"""

import copy
import sys

import torch
from torch.nn import functional as F

import simclr


class MoCo(simclr.Method):
    """Each query must find its own key, which comes from a moving average of the network."""

    def __init__(self, network, settings, queue_size=1024, momentum=0.99):
        super().__init__(network, settings)
        self.momentum = momentum
        # Submodules and buffers are saved in every checkpoint.
        self.key_network = copy.deepcopy(network).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(queue_size, settings.model.out_dim)))

    def forward(self, views):  # [N, V, C, H, W]
        queries = self.network.project(views[:, 0])  # [N, P]
        keys = self.key_network.project(views[:, 1])  # [N, P]
        return torch.stack([queries, keys], dim=1)  # [N, 2, P]

    def loss(self, outputs, batch):
        queries, keys = F.normalize(outputs, dim=2).unbind(dim=1)
        # The batch's other keys are negatives too, so BatchNorm's statistics give no answer away.
        logits = queries @ torch.cat([keys, self.queue]).T  # [N, N + K]
        targets = torch.arange(len(queries), device=queries.device)
        return F.cross_entropy(logits / self.settings.loss.temperature, targets)

    def after_step(self, outputs, batch):
        pairs = zip(self.key_network.parameters(), self.network.parameters(), strict=True)
        for average, weight in pairs:
            average.lerp_(weight.to(average.dtype), 1 - self.momentum)
        keys = F.normalize(outputs[:, 1])
        self.queue.copy_(torch.cat([keys, self.queue])[: len(self.queue)])


if __name__ == "__main__":
    simclr.pretrain(data=sys.argv[1], max_steps=int(sys.argv[2]), method=MoCo, out="runs/moco")
