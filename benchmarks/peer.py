"""SimCLR with lightly's own loader, transform, head and loss."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torchvision
from torch import nn

BATCH = 128


@dataclass(frozen=True)
class Peer:
    stock: bool  # ResNet-18 with SGD, or else a small tuned net with AdamW
    workers: int = 0
    least_crop: float = 0.08
    bf16: bool = False  # and channels-last

    def backbone(self) -> tuple[nn.Module, int]:
        if self.stock:
            resnet = torchvision.models.resnet18()
            return nn.Sequential(*list(resnet.children())[:-1], nn.Flatten()), 512
        layers, inputs = nn.Sequential(), 3
        for outputs, size, stride in ((24, 3, 2), (48, 3, 2), (48, 3, 1), (96, 3, 2), (384, 1, 1)):
            layers.append(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False))
            layers.extend([nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
            inputs = outputs
        return layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()]), inputs

    def train(self, folder: Path, side: int, seconds: float, device: str, out: Path) -> float:
        """Saves the backbone's weights, and gives the views a second after the first step."""
        from lightly.data import LightlyDataset
        from lightly.loss import NTXentLoss
        from lightly.models.modules import SimCLRProjectionHead
        from lightly.transforms import SimCLRTransform

        torch.manual_seed(0)
        blur = 0.5 if side >= 96 else 0
        transform = SimCLRTransform(
            side, cj_strength=0.5, min_scale=self.least_crop, gaussian_blur=blur
        )
        loader = torch.utils.data.DataLoader(
            LightlyDataset(str(folder), transform=transform),
            BATCH,
            shuffle=True,
            drop_last=True,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
        )
        backbone, features = self.backbone()
        model = nn.Sequential(backbone, SimCLRProjectionHead(features, features, 128)).to(device)
        if self.bf16:
            model.to(memory_format=torch.channels_last)
        optimizer: torch.optim.Optimizer = torch.optim.AdamW(
            model.parameters(), 5e-3, weight_decay=0.05
        )
        if self.stock:
            optimizer = torch.optim.SGD(model.parameters(), 0.06, 0.9, weight_decay=5e-4)
        loss, group = NTXentLoss(0.5 if self.stock else 0.2), optimizer.param_groups[0]

        peak, ends = group["lr"], list[float]()
        for views, _, _ in (batch for _ in range(10**9) for batch in loader):
            progress = (ends[-1] - ends[0]) / seconds if ends else 0
            if progress >= 1:
                break
            group["lr"] = peak * min(progress / 0.05, (1 + math.cos(math.pi * progress)) / 2)
            with torch.autocast(device, torch.bfloat16, enabled=self.bf16):
                projections = [model(view.to(device)).float() for view in views]
            optimizer.zero_grad()
            loss(*projections).backward()
            optimizer.step()
            ends.append(time.monotonic())
        torch.save(backbone.cpu().state_dict(), out)
        return 2 * BATCH * (len(ends) - 1) / (ends[-1] - ends[0])
