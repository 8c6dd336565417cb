"""Measures how good a ResNet-18 is for segmentation, with 60 annotated images.

The same small decoder is trained on each frozen backbone's four stages. The data sets are NEU-DET's
steel defects, whose boxes serve as masks, and mosaics of EuroSAT tiles. No backbone is pretrained
on a test image. Finished measurements in `--out` are kept.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet18
from torchvision.models.feature_extraction import create_feature_extractor

import simclr
from benchmarks.domains import images_in, kept, run
from benchmarks.measuring import in_new_process, show
from benchmarks.peer import Peer
from simclr.preprocessing import IMAGENET_MEAN, IMAGENET_STD

SIDE, ANNOTATED, TESTED, SEEDS, STEPS = 192, 60, 200, 3, 150
_TILE, _MOSAICS, _DECODER_WIDTH, _BATCH = 64, 1500, 48, 8


class Masks(NamedTuple):
    """Images [N, SIDE, SIDE, 3] in a random order, with the class of each pixel."""

    images: np.ndarray
    classes: np.ndarray


def steel(folder: Path) -> Masks:
    images, masks, numbers = [], [], dict[str, int]()
    for file in images_in(folder / "IMAGES"):
        picture = Image.open(file).convert("RGB")
        mask = np.zeros(picture.size[::-1], np.uint8)
        for box in ElementTree.parse(folder / "ANNOTATIONS" / f"{file.stem}.xml").iter("object"):
            left, top, right, bottom = (
                int(box.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax")
            )
            name = box.findtext("name", "")
            mask[top:bottom, left:right] = numbers.setdefault(name, len(numbers) + 1)
        images.append(np.asarray(picture)[:SIDE, :SIDE])
        masks.append(mask[:SIDE, :SIDE])
    return Masks(np.stack(images), np.stack(masks))


def mosaics(folder: Path) -> Masks:
    """Grids of 3 x 3 tiles, cut at a random offset. The first ones are made of the test tiles."""
    names, generator = (
        sorted(x.name for x in (folder / "train").iterdir()),
        np.random.default_rng(0),
    )
    images, masks, cells = [], [], SIDE // _TILE + 1
    for split, count in (("test", TESTED), ("train", _MOSAICS)):
        files = images_in(folder / split)
        tiles = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
        labels = np.array([names.index(file.parent.name) for file in files], np.uint8)
        for _ in range(count):
            chosen = generator.integers(len(files), size=(cells, cells))
            top, left = generator.integers(_TILE, size=2)
            window = slice(top, top + SIDE), slice(left, left + SIDE)
            whole = tiles[chosen].swapaxes(1, 2).reshape(cells * _TILE, cells * _TILE, 3)
            images.append(whole[window])
            masks.append(labels[chosen].repeat(_TILE, axis=0).repeat(_TILE, axis=1)[window])
    return Masks(np.stack(images), np.stack(masks))


class Decoder(nn.Module):
    """Sums a projection of each stage at the finest one's size, and classifies each cell."""

    def __init__(self, channels: list[int], classes: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(
            nn.Sequential(nn.Conv2d(count, _DECODER_WIDTH, 1), nn.BatchNorm2d(_DECODER_WIDTH))
            for count in channels
        )
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(_DECODER_WIDTH, _DECODER_WIDTH, 3, padding=1),
            nn.BatchNorm2d(_DECODER_WIDTH),
            nn.ReLU(),
            nn.Conv2d(_DECODER_WIDTH, classes, 1),
        )

    def forward(self, maps: list[Tensor]) -> Tensor:
        size = maps[0].shape[2:]
        projected = (layer(each) for layer, each in zip(self.lateral, maps, strict=True))
        return self.head(sum(F.interpolate(x, size, mode="bilinear") for x in projected))


@torch.no_grad()
def _stages(state: dict[str, Tensor], images: np.ndarray, is_untrained: bool) -> list[Tensor]:
    network = resnet18()
    network.load_state_dict(network.state_dict() | state)
    centre, spread = (torch.tensor(x).view(3, 1, 1) for x in (IMAGENET_MEAN, IMAGENET_STD))
    batches = ((torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - centre) / spread).split(20)
    if is_untrained:  # its BatchNorm would otherwise do nothing
        torch.optim.swa_utils.update_bn(batches[-ANNOTATED // 20 :], network)
    stages = create_feature_extractor(network.eval(), [f"layer{n}" for n in (1, 2, 3, 4)])
    return [torch.cat(each) for each in zip(*(stages(x).values() for x in batches), strict=True)]


def mean_ious(state: dict[str, Tensor], data: Masks) -> dict[str, Any]:
    """The test mean IoU for each seed, which draws the annotated images and the decoder."""
    count, classes, scores = TESTED + SEEDS * ANNOTATED, int(data.classes.max()) + 1, []
    torch.manual_seed(0)
    maps = _stages(state, data.images[:count], is_untrained=not state)
    truth = torch.from_numpy(data.classes[:count, 2::4, 2::4]).long()
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        decoder = Decoder([each.shape[1] for each in maps], classes)
        optimizer = torch.optim.AdamW(decoder.parameters(), 5e-3, weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, STEPS)
        for _ in range(STEPS):
            rows = TESTED + seed * ANNOTATED + torch.randperm(ANNOTATED)[:_BATCH]
            optimizer.zero_grad()
            F.cross_entropy(decoder([each[rows] for each in maps]), truth[rows]).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            found = decoder.eval()([each[:TESTED] for each in maps]).argmax(dim=1)
        pairs = (truth[:TESTED] * classes + found).ravel()
        confusion = pairs.bincount(minlength=classes**2).view(classes, classes)
        union = confusion.sum(dim=0) + confusion.sum(dim=1) - confusion.diag()
        scores.append(100 * float((confusion.diag() / union).mean()))
    return {"scores": scores}


def _ours(images: Path, folder: Path, minutes: float, *settings: str) -> dict[str, Tensor]:
    words = "--config", "backbone", "--data", images, "--out", folder / "run", "--resume"
    run(
        folder / "cache",
        "simclr",
        *words,
        f"max_minutes={minutes}",
        "dataset.labels=none",
        *settings,
    )
    return dict(simclr.load_encoder(folder / "run").backbone.state_dict())


def _lightly(images: Path, folder: Path, minutes: float) -> dict[str, Tensor]:
    folder.mkdir(parents=True, exist_ok=True)
    in_new_process(Peer(stock=True).train, images, SIDE // 2, 60 * minutes, "cpu", folder / "w.pt")
    network = resnet18()
    nn.Sequential(*list(network.children())[:-1]).load_state_dict(torch.load(folder / "w.pt"))
    return dict(network.state_dict())


def _imagenet(*_: object) -> dict[str, Tensor]:
    return dict(simclr.load_encoder("timm:resnet18.a1_in1k").backbone.state_dict())


BACKBONES: dict[str, Callable[[Path, Path, float], dict[str, Tensor]]] = {
    "imagenet": _imagenet,
    "ours-from-imagenet": _ours,
    "random": lambda *_: {},
    "ours-from-nothing": lambda *given: _ours(*given, "fine_tune_from=null"),
    "lightly": _lightly,
}


def unlabelled_folder(data: Masks, folder: Path) -> Path:
    """Writes all images but the test images."""
    if not folder.exists():
        (folder / "images").mkdir(parents=True)
        for number, pixels in enumerate(data.images[TESTED:]):
            Image.fromarray(pixels).save(folder / "images" / f"{number}.png")
    return folder


def _cell(name: str, data: Masks, folder: Path, minutes: float) -> dict[str, Any]:
    images = unlabelled_folder(data, folder.with_name("unlabelled"))
    return mean_ious(BACKBONES[name](images, folder, minutes), data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steel", type=Path, required=True, help="has IMAGES and ANNOTATIONS")
    parser.add_argument("--eurosat", type=Path, required=True, help="has train and test")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument("--minutes", type=float, default=10)
    given = parser.parse_args()
    sets, rows = {"steel": steel(given.steel), "mosaics": mosaics(given.eurosat)}, []
    for name in given.rows:
        rows.append([name])
        for title, data in sets.items():
            folder = given.out / title / name
            cell = partial(_cell, name, data, folder, given.minutes)
            scores = kept(folder / "scores.json", cell)["scores"]
            rows[-1].append(f"{mean(scores):.1f} ± {stdev(scores):.1f}")
    show(["mean IoU", *sets], rows)


if __name__ == "__main__":
    main()
