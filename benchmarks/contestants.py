"""Trains ours or lightly for a time, in a new process with an empty cache, and has it judged."""

from pathlib import Path
from typing import NamedTuple

import torch

import simclr
from benchmarks import runs
from benchmarks.judge import Judge
from benchmarks.measuring import default_device, in_new_process, scratch, timed
from benchmarks.peer import Peer
from simclr.models.small_resnet import DEFAULT_READOUT
from simclr.preprocessing import IMAGENET_MEAN, IMAGENET_STD


class Ours(NamedTuple):
    arguments: str = ""
    checkout: Path | None = None  # of another version


class Outcome(NamedTuple):
    seconds: float  # on the wall clock, from the start of the process
    views_per_second: float
    top1: float


def contest(who: Ours | Peer, data: Path, minutes: float, seed: int, judge: Judge) -> Outcome:
    side = judge.side
    with scratch() as folder:
        out = folder / "out"
        if isinstance(who, Peer):
            arguments = data / "train", side, 60 * minutes, default_device(), out, seed
            seconds, rate = timed(lambda: in_new_process(who.train, *arguments))
            backbone = who.backbone(DEFAULT_READOUT)[0]
            backbone.load_state_dict(torch.load(out))
            return Outcome(seconds, rate, judge(backbone, IMAGENET_MEAN, IMAGENET_STD))
        words = f"{who.arguments} max_minutes={minutes} seed={seed}".split()
        words += [f"dataset.input_shape={side},{side},3", "dataset.test_size=0"]
        seconds = runs.pretrain(data / "train", out, *words, checkout=who.checkout)
        encoder = simclr.load_encoder(out)
        top1 = judge(encoder, encoder.preprocessing.mean, encoder.preprocessing.std)
        return Outcome(seconds, runs.views_per_second(out), top1)


def cells(outcomes: list[Outcome]) -> list[str]:
    """The means over the seeds, and each seed's accuracy."""
    seconds, rate, top1 = torch.tensor(outcomes).mean(dim=0)
    each = f" ({', '.join(f'{one.top1:.1f}' for one in outcomes)})" * (len(outcomes) > 1)
    return [f"{seconds:.0f}", f"{rate:,.0f}", f"{top1:.1f}{each}"]
