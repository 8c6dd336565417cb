"""Measures what Winograd's convolutions gain on a CPU."""

import argparse
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import simclr
from benchmarks.measuring import scratch, show
from benchmarks.runs import views_per_second
from simclr.engine import step


def pretrain(recipes: list[str], **options: Any) -> Path:
    with redirect_stdout(sys.stderr):
        return simclr.pretrain(recipes, monitor={"enabled": False}, device="cpu", **options)


def winograd_row(recipes: list[str], data: Path | None, out: Path) -> list[str]:
    """Views a second in fp32, with our convolutions and with torch's own."""
    speeds = []
    for name, kernels in {"ours": step.CpuKernels, "torch": nullcontext}.items():
        with patch.object(step, "CpuKernels", kernels):
            length = {"max_steps": 40, "log_every_n_steps": 5}
            run = pretrain(recipes, data=data, out=out / name, precision="fp32", **length)
        speeds.append(views_per_second(run))
    title = f"{' '.join(recipes) or 'default'}, {data.name if data else 'bundled'}"
    return [title, *(f"{speed:,.0f}" for speed in speeds), f"{speeds[0] / speeds[1]:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="images for the fast recipe")
    data = parser.parse_args().data
    with scratch() as out:
        rows = [winograd_row([], None, out / "0"), winograd_row(["fast"], data, out / "1")]
        show(["recipe and data", "views/s", "with torch's convolutions", "ratio"], rows)


if __name__ == "__main__":
    main()
