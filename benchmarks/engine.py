"""A stock ResNet-18 end to end: beside lightly at 32 px, and beside a matrix product at 96 px."""

import argparse
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import torch
import torchvision
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import runs
from benchmarks.measuring import default_device, in_new_process, median_seconds, scratch, show
from benchmarks.peer import BATCH, Peer
from benchmarks.samples import write_photos
from simclr.engine.devices import has_bf16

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


def beside_lightly(data: Path, precisions: list[str], seconds: float, rounds: int) -> None:
    rates, device = defaultdict(list), default_device()
    for _ in range(rounds):
        for workers in (0, 2) if find_spec("lightly") else ():
            train, weights = Peer(stock=True, workers=workers).train, data.parent / "weights"
            rate = in_new_process(train, data, 32, seconds, device, weights)
            rates[f"lightly, fp32, {workers} workers"].append(rate)
        for name in precisions:
            rates[f"ours, {name}"].append(our_rate(data, 32, name, seconds))
    best = max((median(each) for name, each in rates.items() if "lightly" in name), default=None)
    rows = [
        [name, summary(each), f"{median(each) / best:.1f}" if best else "no lightly"]
        for name, each in rates.items()
    ]
    show(["32 px", "views/s", "ratio"], rows)


def beside_a_product(data: Path, precisions: list[str], seconds: float, rounds: int) -> None:
    rows = []
    for name in precisions:
        rates, peaks = [], []
        for _ in range(rounds):
            rates.append(our_rate(data, 96, name, seconds))
            peaks.append(matrix_rate(name, default_device()) / 1e9)
        achieved = median(rates) * operations_a_view(96) / 1e9
        share = f"{achieved / median(peaks):.0%}"
        rows.append([f"ours, {name}", summary(rates), f"{achieved:,.0f}", summary(peaks), share])
    show(["96 px", "views/s", "GFLOP/s", "in a matrix product", "share"], rows)


def summary(rates: list[float]) -> str:
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="of a run; twice that at 96 px")
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns this often")
    given = parser.parse_args()
    precisions = ["fp32"] + ["bf16"] * has_bf16(torch.device(default_device()))
    with scratch() as folder:
        small, large = (write_photos(folder / str(side), 4000, side, side) for side in (32, 96))
        beside_lightly(small, precisions, given.seconds, given.rounds)
        beside_a_product(large, precisions, 2 * given.seconds, given.rounds)


if __name__ == "__main__":
    main()
