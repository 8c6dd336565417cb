"""Time and memory of the loss beside lightly's, and of a ResNet-18 step at batch 4,096."""

import sys
from contextlib import redirect_stdout

import numpy as np
import torch

import simclr
from benchmarks.measuring import in_new_process, memory, scratch, show, timed

MICRO_BATCH = 64


def loss_cost(name: str, pairs: int) -> tuple[float, float]:
    """Seconds forward and backward, and the peak in GB above the process at rest."""
    from lightly.loss import NTXentLoss

    loss = simclr.NTXentLoss(0.5) if name == "ours" else NTXentLoss(0.5)
    z_a, z_b = (torch.randn(pairs, 128, requires_grad=True) for _ in range(2))
    loss(z_a[:64], z_b[:64]).backward()
    idle = memory("VmRSS")
    seconds = min(timed(lambda: loss(z_a, z_b).backward())[0] for _ in range(1 + (pairs < 10**4)))
    return seconds, memory("VmHWM") - idle


def step_cost(micro_batch: int) -> tuple[float, float]:
    """Of a whole run of one step, with its data, its optimizer and its checkpoint."""
    images = np.random.default_rng(0).integers(256, size=(4096, 32, 32, 3), dtype=np.uint8)
    model = {"base_model": "resnet18", "stem": "small"}
    settings = {
        "device": "cpu",
        "dataset.valid_size": 0,
        "monitor.enabled": False,
        "augment.view_scale": 1,
    }
    pretrain, idle = simclr.pretrain, memory("VmRSS")
    with scratch() as folder, redirect_stdout(sys.stderr):
        length = {"batch_size": 4096, "micro_batch_size": micro_batch, "max_steps": 1}
        seconds = timed(lambda: pretrain([settings, length], data=images, out=folder, model=model))[
            0
        ]
    return seconds, memory("VmHWM") - idle


def main() -> None:
    costs = {
        "lightly's loss, 8,192 pairs": in_new_process(loss_cost, "lightly", 8192),
        "our loss, 8,192 pairs": in_new_process(loss_cost, "ours", 8192),
        "our loss, 32,768 pairs": in_new_process(loss_cost, "ours", 32768),
        f"ResNet-18 step, micro_batch_size={MICRO_BATCH}": in_new_process(step_cost, MICRO_BATCH),
    }
    theirs, ours = list(costs.values())[:2]
    print(
        f"{theirs[0] / ours[0]:.1f} times as fast, in 1/{theirs[1] / ours[1]:.0f} of the memory\n"
    )
    rows = [[name, f"{seconds:.2f}", f"{peak:.2f}"] for name, (seconds, peak) in costs.items()]
    show(["", "seconds", "GB above idle"], rows)


if __name__ == "__main__":
    main()
