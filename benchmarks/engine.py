"""A stock ResNet-18 end to end: beside lightly at 32 px, and beside a matrix product at 96 px."""

import argparse
from importlib.util import find_spec
from pathlib import Path

import torch
import torchvision
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import runs
from benchmarks.measuring import default_device, in_new_process, median_seconds, scratch, show
from benchmarks.peer import BATCH, Peer
from benchmarks.samples import write_photos
from simclr._engine.devices import has_bf16

STOCK = (
    "model.base_model=resnet18",
    "model.stem=imagenet",
    "augment.view_scale=1",
    f"batch_size={BATCH}",
)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def our_rate(data: Path, side: int, precision: str, seconds: float) -> float:
    with scratch() as folder:
        settings = (f"dataset.input_shape={side},{side},3", f"precision={precision}")
        runs.pretrain(data, folder / "run", *STOCK, *settings, f"max_minutes={seconds / 60}")
        return runs.views_per_second(folder / "run")


def operations_a_view(side: int) -> float:
    """Of the backbone alone, forward and backward, as torch counts them."""
    backbone = torch.nn.Sequential(*list(torchvision.models.resnet18().children())[:-1])
    with FlopCounterMode(display=False) as counter:
        backbone(torch.zeros(2, 3, side, side)).sum().backward()
    return float(counter.get_total_flops() / 2)


def matrix_rate(precision: str, device: str) -> float:
    side = 2048 if device == "cpu" else 8192
    matrix = torch.randn(side, side, device=device).to(DTYPES[precision])
    torch.set_float32_matmul_precision("highest" if device == "cpu" else "high")
    return 2 * side**3 / median_seconds(lambda: matrix @ matrix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of each run")
    seconds, device = parser.parse_args().seconds, default_device()
    precisions = ["fp32"] + ["bf16"] * has_bf16(torch.device(device))
    with scratch() as folder:
        small, large = (write_photos(folder / str(side), 4000, side, side) for side in (32, 96))
        rates = {
            f"lightly, fp32, {workers} workers": in_new_process(
                Peer(stock=True, workers=workers).train,
                small,
                32,
                seconds,
                device,
                folder / "weights",
            )
            for workers in (0, 2)
            if find_spec("lightly")
        }
        best = max(rates.values(), default=None)
        rates |= {f"ours, {name}": our_rate(small, 32, name, seconds) for name in precisions}
        rows = [
            [name, f"{rate:,.0f}", f"{rate / best:.1f}" if best else "no lightly"]
            for name, rate in rates.items()
        ]
        show(["32 px", "views/s", "ratio"], rows)

        rows = []
        for name in precisions:
            rate, peak = our_rate(large, 96, name, seconds), matrix_rate(name, device)
            achieved = rate * operations_a_view(96)
            rows.append(
                [
                    f"ours, {name}",
                    f"{rate:,.0f}",
                    f"{achieved / 1e9:,.0f}",
                    f"{peak / 1e9:,.0f}",
                    f"{achieved / peak:.0%}",
                ]
            )
        show(["96 px", "views/s", "GFLOP/s", "in a matrix product", "share"], rows)


if __name__ == "__main__":
    main()
