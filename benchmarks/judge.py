"""One linear probe for every contestant. It shares no code with simclr or lightly."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.datasets import ImageFolder

DECAYS = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5)


class Judge:
    """Logistic regression on standardised features, its decay picked on training images."""

    def __init__(self, train: Path, test: Path, side: int, device: str) -> None:
        self.side, self._device = side, device
        self._splits = [_read(folder, side) for folder in (train, test)]

    def __call__(self, backbone: nn.Module, mean: Sequence[float], std: Sequence[float]) -> float:
        backbone = backbone.to(self._device).to(memory_format=torch.channels_last).eval()
        centre, spread = (torch.tensor(v, device=self._device).view(-1, 1, 1) for v in (mean, std))
        with torch.no_grad():
            train, test = (
                torch.cat(
                    [
                        backbone((b.to(self._device) / 255 - centre) / spread)
                        for b in pixels.split(32)
                    ]
                )
                for pixels, _ in self._splits
            )
        labels, test_labels = (labels.to(self._device) for _, labels in self._splits)
        average, scale = train.mean(dim=0), train.std(dim=0) + 1e-6
        train, test = (train - average) / scale, (test - average) / scale
        variances, axes = torch.linalg.eigh(train.T @ train / len(train))
        train, test, cut = train @ axes, test @ axes, len(train) * 9 // 10

        def accuracy(head: Tensor, x: Tensor, y: Tensor) -> float:
            return 100 * float(((x @ head[:-1] + head[-1]).argmax(dim=1) == y).float().mean())

        head, heads = train.new_zeros(len(axes) + 1, int(labels.max()) + 1), {}
        for decay in DECAYS:
            heads[decay] = head = _fit(train[:cut], labels[:cut], variances, decay, head)
        best = max(DECAYS, key=lambda decay: accuracy(heads[decay], train[cut:], labels[cut:]))
        return accuracy(_fit(train, labels, variances, best, heads[best]), test, test_labels)


def _fit(x: Tensor, y: Tensor, variances: Tensor, decay: float, start: Tensor) -> Tensor:
    """The last row is the bias. Scaling the unknowns only makes the search shorter."""
    scale = (0.05 * F.pad(variances.clamp(min=0), [0, 1], value=1) + decay).rsqrt()[:, None]
    unknowns = (start / scale).requires_grad_()
    optimizer = torch.optim.LBFGS(
        [unknowns], max_iter=100, tolerance_change=2e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        head = unknowns * scale
        loss = F.cross_entropy(x @ head[:-1] + head[-1], y) + decay / 2 * head[:-1].square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return unknowns.detach() * scale


def _read(folder: Path, side: int) -> tuple[Tensor, Tensor]:
    samples = ImageFolder(str(folder)).samples
    samples = [samples[at] for at in np.random.default_rng(0).permutation(len(samples))]
    pictures = [
        np.asarray(ImageOps.fit(Image.open(p).convert("RGB"), (side, side))) for p, _ in samples
    ]
    pixels = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)
    return pixels, torch.tensor([label for _, label in samples])
