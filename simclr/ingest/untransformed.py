"""Reads Datasets without their transforms, so that a model sees what it will later see in files."""

import copy
import re
from operator import is_
from typing import Any

import numpy as np

from simclr.ingest.files import spread
from simclr.io.errors import UserError
from simclr.manifest import Manifest

_TRANSFORM = re.compile(r"(?!.*(target|label)).*(transform|tfm|augment|preprocess|normali[sz])")
_LIBRARIES = ("torchvision.transforms", "albumentations", "kornia", "monai.transforms")
_MOST_LEVELS = 256
_WIDEST = 2.8  # no usual mean and deviation take an RGB value further from 0


def is_torch(value: Any, class_name: str) -> bool:
    """Whether a value is an instance of the named torch class, without importing torch."""
    bases = type(value).__mro__
    return any(x.__name__ == class_name and x.__module__.startswith("torch") for x in bases)


def _unchanged(*values: Any, **named: Any) -> Any:
    return named or (values if len(values) > 1 else values[0])  # albumentations passes by name


def untransformed(data: Any) -> Any:
    """Returns a copy of a Dataset, and of those in it, whose transforms do nothing.

    A Dataset without transforms is returned itself.
    """
    changes: dict[str, Any] = {}
    for name, value in getattr(data, "__dict__", {}).items():
        is_stock = type(value).__module__.startswith(_LIBRARIES) and "target" not in name
        if callable(value) and (is_stock or _TRANSFORM.match(name)):
            changes[name] = _unchanged
        elif is_torch(value, "Dataset") and (inner := untransformed(value)) is not value:
            changes[name] = inner
    if is_torch(data, "ConcatDataset") or is_torch(data, "ChainDataset"):
        parts = list(map(untransformed, data.datasets))
        changes |= {} if all(map(is_, parts, data.datasets)) else {"datasets": parts}
    if changes:
        vars(data := copy.copy(data)).update(changes)
    return data


def refuse_normalised(manifest: Manifest) -> None:
    """Refuses float images that were 8-bit pictures until a mean was subtracted."""
    images = (manifest.reader[row] for row in spread(range(len(manifest)), 16))
    floats = [x for x in images if "float" in str(getattr(x, "dtype", ""))]
    arrays = [x.float().numpy(force=True) if is_torch(x, "Tensor") else x for x in floats]
    if not arrays or not -_MOST_LEVELS < (low := min(x.min() for x in arrays)) < -0.1:
        return
    is_rgb = arrays[0].ndim == 3 and 3 in arrays[0].shape[::2]
    values = np.concatenate([x.ravel()[: 2**16] for x in arrays])
    levels, high = len(np.unique(values)), values.max()
    was_bytes = 16 < levels <= min(_MOST_LEVELS * (3 if is_rgb else 1), len(values) / 4)
    is_standard = all(abs(x.mean()) < 1e-4 and abs(x.std() - 1) < 0.01 for x in arrays)
    if (was_bytes and (values % 1).any()) or is_standard or (is_rgb and max(-low, high) < _WIDEST):
        raise UserError(
            f"these images hold values from {low:.3g} to {high:.3g}, so they seem to be "
            "normalised, and a model of them would misread image files. Give them as they were "
            "before: as files, as 8-bit values or in [0, 1]. If all later images will be scaled "
            f"like these, set dataset.float_range={low:.3g},{high:.3g}."
        )
