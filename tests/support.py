"""Small data sets, and ways to run the commands."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from feature_eval.train import pretraining as _pretraining
from simclr.augment.views import center_view
from simclr.config.dataset import DatasetSettings
from simclr.data.auto_preprocessing import open_for_training
from simclr.engine.step import Step
from simclr.ingest.dispatch import open_manifest, with_absolute_paths
from simclr.models.architecture import Architecture
from simclr.models.backbones import build_backbone
from simclr.models.weights import Weights

ROOT = Path(__file__).parent.parent
CLASSES = ["bars", "checks", "stripes"]
TINY = {
    "model.width": 8,
    "model.head_width": 64,
    "batch_size": 16,
    "precision": "fp32",
    "device": "cpu",
}


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def patterns(labels, seed=0, side=16, bands=3, noise=0.15):
    """Bytes [N, side, side, bands], with a pattern for each class in a random colour and phase."""
    generator = np.random.default_rng(seed)
    y, x = np.mgrid[:side, :side] * 16 / side
    images = []
    for label in labels:
        across, down = (
            np.sin(at * generator.uniform(0.7, 1.3) + generator.uniform(0, 6)) for at in (x, y)
        )
        wave = (across, across * down, down)[label % 3][:, :, None]
        image = generator.uniform(0.3, 0.7, bands) + wave * generator.uniform(0.15, 0.3, bands)
        images.append(image + noise * generator.normal(size=image.shape))
    return (255 * np.clip(images, 0, 1)).astype(np.uint8)


def save_image(path, pixels, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_classes(root, count, seed=0, classes=CLASSES):
    for label, name in enumerate(classes):
        for number, image in enumerate(patterns([label] * count, seed=10 * seed + label)):
            save_image(Path(root) / name / f"{number:03}.png", image)
    return Path(root)


def open_source(source, **dataset):
    is_path = isinstance(source, str | Path)
    settings = with_absolute_paths(
        DatasetSettings(source=source if is_path else None, **{"num_workers": 0} | dataset)
    )
    return open_for_training(
        open_manifest(settings, None if is_path else source), settings, 64, None
    )


def unit_pixels(images, rows=None):
    """[N, H, W, C] in [0, 1], as the encoder sees them before normalisation."""
    rows = np.arange(len(images.manifest.names)) if rows is None else np.asarray(rows)
    return center_view(images.pixels(rows), images.preprocessing).permute(0, 2, 3, 1).numpy()


def class_names(images):
    return [images.classes[label] if label >= 0 else None for label in images.labels]


def call(name, *arguments):
    """Runs a command in this process, and gives its exit status."""
    module = import_module("simclr.cli" if name == "simclr" else name)
    return (getattr(module, "main", None) or module._main)(list(map(str, arguments)))


def refusal(capsys, name, *arguments):
    """The one message with which a command turns down its input."""
    capsys.readouterr()
    assert call(name, *arguments) == 2
    error = capsys.readouterr().err
    assert error.count("error: ") == 1
    return error[error.index("error: ") :]


def start(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, text=True, **streams | options
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes, *arguments, port=None, options=()):
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return start(
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={processes}",
        *address,
        *options,
        *arguments,
    )


def saved(path):
    return torch.load(path, weights_only=True)


def weights_of(path):
    content = saved(path)
    return content["backbone"] | content["head"]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


def assert_similar_change(start, found, expected, tolerance):
    """Two runs have moved the weights of `start` alike. One that stood still is off by 1."""
    before, *after = (weights_of(run / "encoder.pt") for run in (start, found, expected))
    keys = [key for key in before if before[key].ndim > 1]
    ours, theirs = (torch.cat([(w[key] - before[key]).ravel() for key in keys]) for w in after)
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def metrics(run, name=None):
    lines = list(map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines()))
    return {line["step"]: line[name] for line in lines if name in line} if name else lines


def results(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def events(run):
    return EventAccumulator(str(run), {"images": 0}, purge_orphaned_data=False).Reload()


INTERRUPTED = ROOT / "tests" / "engine" / "interrupted.py"


def stop_after(monkeypatch, step, number=signal.SIGTERM):
    """Makes the next run in this process get a signal during `step`."""
    train = Step.__call__

    def signalling(self, batch, *arguments):
        if batch.step == step:
            monkeypatch.setattr(Step, "__call__", train)
            signal.raise_signal(number)
        return train(self, batch, *arguments)

    monkeypatch.setattr(Step, "__call__", signalling)


def write_encoder(preprocessing, name="encoder.pt"):
    """A tiny untrained encoder with this preprocessing."""
    architecture = Architecture("resnet_small", preprocessing.input_shape[2], width=8)
    state = build_backbone(architecture)[0].state_dict()
    torch.save(Weights(architecture, preprocessing, state).to_content(), name)
    return name


def linear_profile(space="rgb"):
    """An ICC profile with the primaries of sRGB and no gamma."""
    import imagecodecs

    primaries = {"primaries": (0.64, 0.33, 0.3, 0.6, 0.15, 0.06)} if space == "rgb" else {}
    return imagecodecs.cms_profile(space, whitepoint=(0.3127, 0.329), gamma=1.0, **primaries)


def srgb_of_linear(pixels):
    """From 0 to 255, by the formula of the standard."""
    light = pixels / np.iinfo(pixels.dtype).max
    return 255 * np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)


def briefly(monkeypatch, **more):
    """Each pretraining within another command takes three steps, whatever time it is given."""
    pretrain = _pretraining.pretrain_within

    def in_steps(host, configs, *rest):
        length = {"max_minutes": None, "max_steps": 3} | more
        return pretrain(host, [*configs, TINY | configs[-1], length], *rest)

    monkeypatch.setattr(_pretraining, "pretrain_within", in_steps)


def rows_in(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))
