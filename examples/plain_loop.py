"""SimCLR in a plain PyTorch loop: python examples/plain_loop.py FOLDER_OF_CLASS_FOLDERS EPOCHS"""

import sys

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import simclr

folder, epochs = sys.argv[1], int(sys.argv[2])
dataset = ImageFolder(folder, transform=simclr.PairedViews(32, mean=0.5, std=0.25))
loader = DataLoader(dataset, batch_size=64, shuffle=True, drop_last=True)
model = simclr.ResNetSimCLR("resnet_small", stem="small", width=32)
criterion = simclr.NTXentLoss(temperature=0.15)
optimizer = simclr.Muon(model.parameters(), lr=0.05, weight_decay=0.01)
steps = epochs * len(loader)
scheduler = simclr.WarmupCosine(optimizer, warmup_steps=steps // 20, total_steps=steps)

for epoch in range(1, epochs + 1):
    for (view_a, view_b), _ in loader:
        _, projections = model(torch.cat([view_a, view_b]))
        loss = criterion(*projections.chunk(2))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

torch.save(model.backbone.state_dict(), "backbone.pt")
