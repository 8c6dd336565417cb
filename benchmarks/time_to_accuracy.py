"""Accuracy against wall-clock time: lightly, tuned lightly, our default and `fast`."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter
from PIL import Image
from torchvision.datasets import ImageFolder

import simclr
from benchmarks import runs
from benchmarks.judge import Judge
from benchmarks.measuring import default_device, in_new_process, machine, scratch, show, timed
from benchmarks.peer import Peer
from benchmarks.samples import write_bundled
from simclr._data.preprocessing import IMAGENET_MEAN, IMAGENET_STD

PEERS = {
    "lightly-stock": Peer(stock=True),
    "lightly-tuned": Peer(stock=False),
    "lightly-tuned-more": Peer(stock=False, workers=2, least_crop=0.2, bf16=True),
}
OURS = {"default": [], "fast": ["--config", "fast"]}


class Result(NamedTuple):
    name: str
    minutes: float
    seconds: float  # on the wall clock, from the start of the process
    views_per_second: float
    top1: float


def contests(given: argparse.Namespace) -> Iterator[tuple[str, float, int]]:
    for name in given.rows:
        for seed in range(given.seeds if name == "fast" else 1):
            yield name, given.minutes, seed
    yield from (("fast", minutes, 0) for minutes in given.fast_minutes)


def contest(name: str, minutes: float, seed: int, data: Path, side: int, judge: Judge) -> Result:
    with scratch() as folder:
        if peer := PEERS.get(name):
            arguments = (
                data / "train",
                side,
                60 * minutes,
                default_device(),
                folder / "weights.pt",
            )
            seconds, rate = timed(lambda: in_new_process(peer.train, *arguments))
            backbone = peer.backbone()[0]
            backbone.load_state_dict(torch.load(folder / "weights.pt"))
            return Result(
                name, minutes, seconds, rate, judge(backbone, IMAGENET_MEAN, IMAGENET_STD)
            )
        settings = (
            f"max_minutes={minutes}",
            f"seed={seed}",
            f"dataset.input_shape={side},{side},3",
        )
        seconds = runs.pretrain(data, folder / "run", *OURS[name], *settings)
        encoder = simclr.load_encoder(folder / "run")
        top1 = judge(encoder, encoder.preprocessing.mean, encoder.preprocessing.std)
        return Result(name, minutes, seconds, runs.views_per_second(folder / "run"), top1)


def report(results: list[Result], out: Path) -> None:
    groups, rows, points = defaultdict(list), [], defaultdict(list)
    for result in results:
        groups[result.name, result.minutes].append(result)
    for (name, minutes), group in groups.items():
        seconds, rate, top1 = (mean(column) for column in list(zip(*group, strict=True))[2:])
        each = f" ({', '.join(f'{result.top1:.1f}' for result in group)})" * (len(group) > 1)
        rows.append([name, f"{minutes:g}", f"{seconds:.0f}", f"{rate:,.0f}", f"{top1:.1f}{each}"])
        points[name].append((seconds, top1))
    show(["", "minutes of training", "seconds in all", "views/s", "linear top-1"], rows)

    figure = Figure((7, 3.8))
    axes = figure.subplots()
    for name, line in reversed(points.items()):
        axes.plot(*zip(*sorted(line), strict=True), "s" if name in PEERS else "o-", label=name)
    axes.set(xscale="log", xlabel="seconds on the wall clock", ylabel="linear top-1, %")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(out / "time_to_accuracy.png", dpi=110, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="train/ and test/ class folders (default: bundled)"
    )
    parser.add_argument("--minutes", type=float, default=5, help="the budget of each row")
    parser.add_argument("--fast-minutes", type=float, nargs="*", default=[], help="more for `fast`")
    parser.add_argument("--seeds", type=int, default=1, help="runs of `fast` at --minutes")
    parser.add_argument("--rows", nargs="+", choices=[*PEERS, *OURS], default=[*PEERS, *OURS])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    given, results = parser.parse_args(), []
    given.out.mkdir(parents=True, exist_ok=True)
    with scratch() as folder:
        data = given.data or write_bundled(folder / "bundled")
        side = min(96, *Image.open(ImageFolder(data / "train").samples[0][0]).size)
        judge = Judge(data / "train", data / "test", side, default_device())
        for name, minutes, seed in contests(given):
            results.append(contest(name, minutes, seed, data, side, judge))
            content = {"machine": machine(), "results": [result._asdict() for result in results]}
            (given.out / "time_to_accuracy.json").write_text(json.dumps(content, indent=2))
    report(results, given.out)


if __name__ == "__main__":
    main()
