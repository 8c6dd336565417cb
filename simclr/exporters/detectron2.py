"""A ResNet under the names that detectron2 gives its weights, and the config that it needs."""

import json
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from simclr.models.inspection import State
from simclr.preprocessing import Preprocessing


def detectron2_name(key: str) -> str:
    """Renames a key of torchvision's ResNet."""
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    key = key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
    if stage := re.match(r"layer(\d)", key):
        return f"res{int(stage[1]) + 1}{key[stage.end() :]}"
    return f"stem.{key}"


def write_pickle(state: State, path: Path) -> State:
    """Writes the file, and returns its tensors read again, under their original names."""
    arrays = {detectron2_name(key): tensor.numpy() for key, tensor in state.items()}
    content = {"model": arrays, "__author__": "simclr", "matching_heuristics": True}
    path.write_bytes(pickle.dumps(content))
    written = pickle.loads(path.read_bytes())["model"]
    return {key: torch.from_numpy(written[detectron2_name(key)]) for key in state}


def config_lines(resnet: nn.Module, preprocessing: Preprocessing, path: Path) -> str:
    """The changes to a config of detectron2's, as YAML. `resnet` is torchvision's."""
    convolutions = [name for name, _ in resnet.named_modules() if re.search(r"conv\d$", name)]
    block: Any = resnet.get_submodule("layer1.0")
    groups, width = block.conv2.groups, block.conv2.out_channels
    mean, std = (
        [round(255 * x, 3) for x in each] for each in (preprocessing.mean, preprocessing.std)
    )
    return f"""\
MODEL:
  WEIGHTS: {json.dumps(str(path))}
  PIXEL_MEAN: {mean}
  PIXEL_STD: {std}
  RESNETS:
    DEPTH: {len(convolutions) + 1}
    RES2_OUT_CHANNELS: {256 if hasattr(block, "conv3") else 64}
    NUM_GROUPS: {groups}
    WIDTH_PER_GROUP: {width // groups}
    STRIDE_IN_1X1: False
INPUT:
  FORMAT: RGB"""
