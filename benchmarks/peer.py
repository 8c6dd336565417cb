"""SimCLR with lightly's own loader, transform, head and loss."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
from torch import nn

from simclr.engine.devices import has_bf16
from simclr.models.small_resnet import LAST_FEATURES, SmallResNet

BATCH = 128


@dataclass(frozen=True)
class Peer:
    stock: bool = False  # ResNet-18 with SGD and lightly's views, or else our own network
    workers: int = 0
    width: int = 64
    rate: float = 1e-3
    view_scale: float = 0.625

    def backbone(self, readout: str) -> tuple[nn.Module, int]:
        if self.stock:
            resnet = torchvision.models.resnet18()
            return nn.Sequential(*list(resnet.children())[:-1], nn.Flatten()), 512
        return SmallResNet(3, self.width, "small", nn.BatchNorm2d, readout), LAST_FEATURES

    def train(
        self, folder: Path, side: int, seconds: float, device: str, out: Path, seed: int = 0
    ) -> float:
        """Saves the backbone's weights, and gives the views a second after the first step."""
        from lightly.data import LightlyDataset
        from lightly.loss import NTXentLoss
        from lightly.models.modules import SimCLRProjectionHead
        from lightly.transforms import SimCLRTransform

        torch.manual_seed(seed)
        view, least_crop = (side, 0.08) if self.stock else (round(side * self.view_scale), 0.3)
        blur = 0.5 if view >= 96 else 0
        transform = SimCLRTransform(view, cj_strength=0.5, min_scale=least_crop, gaussian_blur=blur)
        loader = torch.utils.data.DataLoader(
            LightlyDataset(str(folder), transform=transform),
            BATCH,
            shuffle=True,
            drop_last=True,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
        )
        backbone, features = self.backbone("last")
        model = nn.Sequential(backbone, SimCLRProjectionHead(features, features, 128)).to(device)
        optimizer: torch.optim.Optimizer
        if self.stock:
            optimizer = torch.optim.SGD(model.parameters(), 0.06, 0.9, weight_decay=5e-4)
        else:
            model.to(memory_format=torch.channels_last)
            optimizer = torch.optim.AdamW(model.parameters(), self.rate, weight_decay=0.05)
        is_bf16 = not self.stock and has_bf16(torch.device(device))
        loss, group = NTXentLoss(0.5 if self.stock else 0.2), optimizer.param_groups[0]

        peak, ends = group["lr"], list[float]()
        for views, _, _ in (batch for _ in range(10**9) for batch in loader):
            progress = (ends[-1] - ends[0]) / seconds if ends else 0
            if progress >= 1:
                break
            group["lr"] = peak * min(progress / 0.05, (1 + math.cos(math.pi * progress)) / 2)
            with torch.autocast(device, torch.bfloat16, enabled=is_bf16):
                projections = [model(view.to(device)).float() for view in views]
            optimizer.zero_grad()
            loss(*projections).backward()
            optimizer.step()
            ends.append(time.monotonic())
        torch.save(backbone.cpu().state_dict(), out)
        return 2 * BATCH * (len(ends) - 1) / (ends[-1] - ends[0])
