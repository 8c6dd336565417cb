"""Tiny transformers models with random weights, and what the library makes of a picture."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import patterns

_BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_PATCHES = {"image_size": 32, "patch_size": 8}
_VIT = _BLOCKS | _PATCHES | {"intermediate_size": 24}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_SWIN = {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
_TOWERS = {"vision_config": _VIT, "text_config": _BLOCKS | {"intermediate_size": 8}}
_SQUARE = {"height": 32, "width": 32}
_SQUASH = ("ViT", {"size": _SQUARE})
_CROP = ("Bit", {"size": {"shortest_edge": 37}, "crop_size": _SQUARE})
_SHARE = ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875})
_BYTES = ("ViT", {"size": _SQUARE, "do_rescale": False, "image_mean": 120.0, "image_std": 60.0})
MODELS = {
    "Dinov2Model": (_BLOCKS | _PATCHES, _CROP),
    "Dinov2ForImageClassification": (_BLOCKS | _PATCHES | {"use_swiglu_ffn": True}, _CROP),
    "Dinov2WithRegistersModel": (_BLOCKS | _PATCHES, _CROP),
    "DINOv3ViTModel": (_VIT, ("DINOv3ViT", {"size": _SQUARE})),
    "DINOv3ConvNextModel": (_STAGES, _SQUASH),
    "ViTModel": (_VIT, _BYTES),
    "ViTForImageClassification": (_VIT, _SQUASH),
    "ViTMAEForPreTraining": (_VIT | {"decoder_num_hidden_layers": 1}, _SQUASH),
    "ViTMSNModel": (_VIT, _SQUASH),
    "DeiTForImageClassificationWithTeacher": (
        _VIT,
        ("DeiT", {"size": {"height": 40, "width": 40}, "crop_size": _SQUARE}),
    ),
    "IJepaModel": (_VIT, _SQUASH),
    "CLIPModel": (_TOWERS, ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": _SQUARE})),
    "SiglipModel": (_TOWERS, ("Siglip", {"size": _SQUARE})),
    "SwinForImageClassification": (_SWIN, _SQUASH),
    "Swinv2Model": (_SWIN, _SQUASH),
    "ResNetModel": (_STAGES | {"embedding_size": 8, "layer_type": "basic"}, _SHARE),
    "ResNetForImageClassification": (_STAGES | {"embedding_size": 8}, _SHARE),
    "RegNetModel": (_STAGES | {"groups_width": 8}, _SHARE),
    "BitModel": (_STAGES | {"embedding_size": 8, "num_groups": 2}, _CROP),
    "ConvNextForImageClassification": (_STAGES | {"num_stages": 2}, _SHARE),
    "ConvNextV2Model": (_STAGES | {"num_stages": 2}, _SHARE),
    "MobileNetV2Model": ({"depth_multiplier": 0.25}, ("MobileNetV2", _CROP[1])),
}
PICTURES = [
    Image.fromarray(np.ascontiguousarray(image[:height, :width]))
    for image, (height, width) in zip(patterns([0, 1], side=90), [(61, 90), (83, 50)], strict=True)
]


def save_model(name, folder="model"):
    transformers = pytest.importorskip("transformers")
    (config, (processor, options)), kind = MODELS[name], getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**config)).eval()
    for weight in model.parameters():  # many start at zero, which would hide their loss
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**options).save_pretrained(folder)
    return model


def library_pixels(folder):
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    return processor(PICTURES, return_tensors="pt")["pixel_values"]


@torch.no_grad()
def library_features(model, pixels, kind=None, **options):
    """`kind` names the class that the weights were first saved from."""
    kind = kind or type(model).__name__
    encoder = getattr(model, "vision_model", model.base_model if "For" in kind else model)
    if "MAE" in kind:
        encoder.config.mask_ratio = 0.0
    output = encoder(pixels, **options)
    if kind == "IJepaModel":
        return output.last_hidden_state.mean(dim=1)
    if kind.startswith(("ViTFor", "ViTM", "DeiT")) and kind != "ViTModel":
        return output.last_hidden_state[:, 0]
    return output.pooler_output.flatten(1)


def assert_same(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()
