"""Gives BatchNorm the statistics of whole images, which is what other tools will give it.

Those of training are of small, augmented views, in which more pixels border on padding.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from simclr.model import ResNetSimCLR
from simclr.models.backbones import size_step
from simclr.models.inspection import in_eval_mode
from simclr.training.data import PretrainingData

# The statistics are measured at the images' own size, up to this side, on about this many pixels.
_MAX_SIDE, _MIN_UPSCALING, _PIXELS = 512, 1.25, 2**24
_MIN_IMAGES, _BATCH_SIZE = 64, 32


@torch.no_grad()
def measure_batch_norm(network: ResNetSimCLR, data: PretrainingData, device: torch.device) -> None:
    """Replaces the running statistics of the backbone's BatchNorm layers, except frozen ones."""
    momenta = {
        layer: layer.momentum
        for layer in network.backbone.modules()
        if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm) and layer.training
    }
    if not momenta:
        return
    images = data.images
    height, width, channels = images.preprocessing.input_shape
    scale = min(images.typical_side, _MAX_SIDE) / min(height, width)
    if scale > _MIN_UPSCALING and size_step(network.architecture) == 1:
        height, width = (32 * round(scale * side / 32) for side in (height, width))
        shape = height, width, channels
        whole = replace(images.preprocessing, input_shape=shape, stored_size=None)
        images = images.seen_as(whole, data.settings.updated(cache=False))  # few are needed
    rows = images.shuffled(data.train)[: max(_MIN_IMAGES, _PIXELS // (height * width))]
    with in_eval_mode(network):
        for layer in momenta:
            layer.train().reset_running_stats()
            layer.momentum = None  # a plain average over the batches
        for batch in images.plain(np.array_split(rows, math.ceil(len(rows) / _BATCH_SIZE)), device):
            network.features(batch.to(next(network.parameters()).dtype))
    for layer, momentum in momenta.items():  # a caller's own module is trained in place
        layer.momentum = momentum
