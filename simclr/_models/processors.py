"""Translates between transformers' image processors and our preprocessing."""

import math
from typing import Any, cast

from PIL import Image

from simclr._data.preprocessing import CropMode, Interpolation, Preprocessing
from simclr._errors import UserError
from simclr._models.transformers_backbone import import_transformers

# These resize, crop, rescale and normalise, and do nothing else.
_PLAIN = ("Beit", "Bit", "CLIP", "ConvNext", "DINOv3ViT", "DeiT", "MobileNetV2", "Siglip", "ViT")
_CONVNEXT_SQUASHES_FROM = 384


def preprocessing_of(processor: Any, bands: int, origin: str) -> Preprocessing:
    kind = type(processor).__name__.partition("ImageProcessor")[0]
    is_plain = kind in _PLAIN and processor.do_resize and not getattr(processor, "do_pad", False)
    geometry = _geometry(processor, kind) if is_plain else None
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    # The library scales bytes, and we scale values in [0, 1].
    scale = round(255 * processor.rescale_factor, 6) if processor.do_rescale else 255
    mean, std = (
        tuple(x / scale for x in (each if isinstance(each, list | tuple) else [each] * bands))
        for each in (mean, std)
    )
    if geometry is None or (len(mean), len(std)) != (bands, bands):
        raise UserError(
            f"the {type(processor).__name__} of {origin} does not simply bring an image of {bands} "
            "bands to one size, so its features cannot be matched. Give a copy of the folder "
            "without its preprocessor_config.json, and set dataset.input_shape, "
            "dataset.center_crop, dataset.mean and dataset.std."
        )
    (height, width), share, crop_mode = geometry
    return Preprocessing(
        (height, width, bands),
        mean,
        std,
        center_crop=share,
        resize_like="transformers",
        crop_mode=crop_mode,
        interpolation=cast(Interpolation, Image.Resampling(processor.resample).name.lower()),
    )


def _geometry(processor: Any, kind: str) -> tuple[tuple[int, int], float, CropMode] | None:
    """The final size, its share of the size before the crop, and how that size is reached."""
    size, crop = processor.size, processor.crop_size if processor.do_center_crop else None
    if kind == "ConvNext" and (side := size.shortest_edge) and not crop:
        if side >= _CONVNEXT_SQUASHES_FROM:
            return (side, side), 1.0, "squash"
        return (side, side), side / int(side / processor.crop_pct), "center"
    if size.height and size.width:
        crop = crop or size
        if crop.height * size.width == crop.width * size.height:
            return (crop.height, crop.width), crop.height / size.height, "squash"
    elif size.shortest_edge and not size.longest_edge and crop and crop.height == crop.width:
        return (crop.height, crop.width), crop.height / size.shortest_edge, "center"
    return None


def processor_for(preprocessing: Preprocessing) -> Any:
    """The nearest that the library has. Its short side fits a square crop only."""
    height, width, bands = preprocessing.input_shape
    before = [math.floor(side / preprocessing.center_crop + 1e-6) for side in (height, width)]
    keeps_aspect = preprocessing.crop_mode == "center" and height == width
    return import_transformers().BitImageProcessor(
        size={"shortest_edge": before[0]}
        if keeps_aspect
        else {"height": before[0], "width": before[1]},
        crop_size={"height": height, "width": width},
        resample=Image.Resampling[preprocessing.interpolation.upper()],
        image_mean=list(preprocessing.mean),
        image_std=list(preprocessing.std),
        do_convert_rgb=bands == 3,
    )
