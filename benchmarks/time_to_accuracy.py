"""Accuracy after some minutes: ours, lightly, an earlier version and a frozen ResNet-18."""

import argparse
import sys
from pathlib import Path

from PIL import Image
from torch import nn
from torchvision.datasets import ImageFolder

from benchmarks.contestants import Ours, cells, contest
from benchmarks.judge import Judge
from benchmarks.measuring import default_device, scratch, show
from benchmarks.peer import Peer
from benchmarks.samples import write_bundled
from simclr.preprocessing import IMAGENET_MEAN, IMAGENET_STD

FAST, RESNET = "--config fast", "resnet18.a1_in1k"
ROWS: dict[str, Ours | Peer] = {
    "lightly-stock": Peer(stock=True),
    "lightly-fair": Peer(),
    "default": Ours(),
    "no-learning": Ours("learning_rate=1e-9"),  # BatchNorm still gathers its statistics
    "fast": Ours(FAST),
    "satellite": Ours(f"{FAST} --config satellite"),
    "pathology": Ours(f"{FAST} --config pathology"),
}


def frozen_resnet(side: int) -> nn.Module:
    import timm

    network = timm.create_model(RESNET, pretrained=True, num_classes=0)
    return nn.Sequential(nn.Upsample(side, mode="bicubic"), network)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="train/ and test/ class folders (default: bundled)"
    )
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=["lightly-fair", "fast"])
    parser.add_argument("--minutes", type=float, default=5, help="the budget of each row")
    parser.add_argument("--fast-minutes", type=float, nargs="*", default=[], help="more for `fast`")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--release", type=Path, help="a checkout, which repeats our rows")
    parser.add_argument("--side", type=int, help="of the input (default: the images', up to 96)")
    parser.add_argument("--resnet", type=int, nargs="*", default=[], help=f"sides for {RESNET}")
    given, rows = parser.parse_args(), []
    entries = [(name, ROWS[name], given.minutes) for name in given.rows]
    entries += [("fast", ROWS["fast"], minutes) for minutes in given.fast_minutes]
    entries += [
        (f"the release's {name}", who._replace(checkout=given.release), minutes)
        for name, who, minutes in entries
        if given.release and isinstance(who, Ours)
    ]
    with scratch() as folder:
        data = given.data or write_bundled(folder / "bundled")
        side = given.side or min(96, *Image.open(ImageFolder(data / "train").samples[0][0]).size)
        judge = Judge(data / "train", data / "test", side, default_device())
        for name, who, minutes in entries:
            outcomes = [contest(who, data, minutes, seed, judge) for seed in range(given.seeds)]
            rows.append([name, f"{minutes:g}", *cells(outcomes)])
            print(rows[-1], file=sys.stderr)
    for side in given.resnet:
        top1 = judge(frozen_resnet(side), IMAGENET_MEAN, IMAGENET_STD)
        rows.append([f"ResNet-18, frozen, {side} px", "", "", "", f"{top1:.1f}"])
    show(["", "minutes of training", "seconds in all", "views/s", "linear top-1"], rows)


if __name__ == "__main__":
    main()
