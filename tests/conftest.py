import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from support import TINY, write_classes

import simclr

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports onnxruntime

with suppress(ImportError):  # the GPU tests run without it
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=40, database=None
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_user(tmp_path_factory):
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"  # bit-for-bit comparisons need one count throughout
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "simclr"


@pytest.fixture(scope="session")
def shapes(tmp_path_factory, _apart_from_the_user):
    """Three classes in train/ (90 images) and test/ (33)."""
    root = tmp_path_factory.mktemp("shapes")
    write_classes(root / "train", 30, seed=0)
    write_classes(root / "test", 11, seed=1)
    return root


@pytest.fixture(scope="session")
def run(tmp_path_factory, shapes):
    """A finished run. Tests must not write in it."""
    out = tmp_path_factory.mktemp("runs") / "tiny"
    return simclr.pretrain(TINY, data=shapes, out=out, max_steps=20, log_every_n_steps=2)


@pytest.fixture(scope="session")
def photos():
    """Real pictures of 75 x 67 pixels that differ from each other."""
    tiles = [
        photo[y : y + 67, x : x + 75]
        for photo in load_sample_images().images
        for y in range(0, 360, 67)
        for x in range(0, 565, 75)
    ]
    return [Image.fromarray(tile) for tile in tiles if tile.std(axis=(0, 1)).mean() > 20][:36]


@pytest.fixture(scope="session")
def public(tmp_path_factory, _apart_from_the_user):
    """The folder of a tiny DINOv2 with random weights, for images of 32 px."""
    from models.tiny_models import save_model

    save_model("Dinov2Model", folder := tmp_path_factory.mktemp("public") / "dinov2")
    return folder
