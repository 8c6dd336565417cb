"""The size at which a public encoder sees its images."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import torchvision

from simclr.config.dataset import DatasetSettings
from simclr.models.architecture import Architecture
from simclr.models.input_size import choose_input_size
from simclr.models.inspection import state_of
from simclr.models.weights import Kind, Weights
from simclr.preprocessing import Preprocessing


@cache
def resnet():
    state = state_of(torchvision.models.resnet18())
    state = {key: tensor for key, tensor in state.items() if not key.startswith("fc.")}
    preprocessing = Preprocessing((224, 224, 3), (0,) * 3, (1,) * 3, resize_like="timm")
    return Weights(Architecture("resnet18"), preprocessing, state, kind=Kind.PUBLIC)


def chosen(weights, image, device="cpu", **options):
    size = (image, image)
    return choose_input_size(
        weights, DatasetSettings(), lambda: size, torch.device(device), **options
    )


@pytest.mark.parametrize(
    ("image", "device", "threads", "images_to_score", "side"),
    [
        (64, "cpu", 2, None, 128),
        (32, "cpu", 2, None, 112),
        (500, "cpu", 2, None, 224),
        (500, "cpu", 1, None, 168),
        (500, "cuda", 1, None, 224),
        (32, "cpu", 2, 1000, 224),
        (32, "cpu", 2, 10**6, 112),
        (32, "cuda", 2, 10**6, 224),
    ],
)
def test_the_size_suits_the_images_and_the_machine(
    image, device, threads, images_to_score, side, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    weights = chosen(resnet(), image, device, images_to_score=images_to_score)
    assert weights.preprocessing.input_shape == (side, side, 3)
    assert any(f"at {side} px" in note.text for note in weights.notes) == (side != 224)


def test_a_saved_head_sets_the_size_for_good():
    weights = chosen(resnet(), 32, head_shape=(96, 96, 3))
    assert chosen(weights, 500).preprocessing.input_shape == (96, 96, 3)


def test_a_trained_encoder_keeps_its_size():
    weights = replace(resnet(), kind=Kind.ADAPTED)
    assert chosen(weights, 32, head_shape=(96, 96, 3)).preprocessing.input_shape == (224, 224, 3)
