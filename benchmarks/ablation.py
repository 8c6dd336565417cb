"""The `fast` recipe with one part changed at a time, scored on held-out training images."""

import argparse
from pathlib import Path

from torchvision.datasets import ImageFolder

import simclr
from benchmarks import runs
from benchmarks.judge import Judge
from benchmarks.measuring import default_device, scratch, show

CHANGES = {
    "fast": [],
    "another seed": ["seed=1"],
    "Adam for Muon": ["optimizer=adam", "learning_rate=auto"],
    "two views": ["augment.views=2"],
    "views at full size": ["augment.view_scale=1"],
    "the default's crops and jitter": ["augment.crop_scale=0.3,1", "dataset.s=0.5"],
    "temperature 0.5": ["loss.temperature=0.5"],
    "stock ResNet-18": ["model.base_model=resnet18", "model.stem=imagenet"],
    "no learning": ["learning_rate=1e-9"],  # BatchNorm still gathers its statistics
}


def link_split(data: Path, folder: Path) -> None:
    """Of every ten training images, four train and one validates. The test split is not read."""
    for number, (name, label) in enumerate(ImageFolder(data / "train").samples):
        if number % 10 < 5:
            link = folder / ("train" if number % 10 else "val") / str(label) / Path(name).name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(name).resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="with class folders in train/")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--side", type=int, default=32)
    given, rows = parser.parse_args(), []
    shape = f"dataset.input_shape={given.side},{given.side},3"
    with scratch() as folder:
        link_split(given.data, data := folder / "data")
        judge = Judge(data / "train", data / "val", given.side, default_device())
        for number, (name, change) in enumerate(CHANGES.items()):
            run, length = folder / str(number), f"max_minutes={given.minutes}"
            runs.pretrain(
                data / "train",
                run,
                "--config",
                "fast",
                length,
                shape,
                "dataset.labels=none",
                "monitor.enabled=false",
                *change,
            )
            encoder = simclr.load_encoder(run)
            top1 = judge(encoder, encoder.preprocessing.mean, encoder.preprocessing.std)
            rows.append([name, f"{runs.views_per_second(run):,.0f}", f"{top1:.1f}"])
    show(["", "views/s", "validation top-1"], rows)


if __name__ == "__main__":
    main()
