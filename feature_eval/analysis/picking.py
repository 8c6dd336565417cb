"""Active learning: chooses images from the clusters without labels, and lays them out."""

import io
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

from feature_eval.core.claim import Output
from feature_eval.core.head import Head
from feature_eval.core.inputs import Inputs
from simclr.config.dataset import DatasetSettings
from simclr.data import ImageSet, in_batches, is_among, sample, split_units
from simclr.images import open_image
from simclr.ingest import manifest_of_files
from simclr.io.console import notice
from simclr.io.errors import UserError
from simclr.io.files import OUTPUT_MARKER, atomic, write_text
from simclr.manifest import file_of
from simclr.neighbours import nearest
from simclr.pca import principal_axes
from simclr.randomness import seeded
from simclr.training import DataSource, make_thumbnails

_PCA_DIMENSIONS, _BATCH_SIZE = 64, 4096
_TRIALS_PER_CENTRE, _KMEANS_ITERATIONS = 16, 10
_EPSILON = 1e-9  # keeps weights positive, so that any image can be drawn when no other is left
# What a path in a CSV list cannot contain: invalid UTF-8, a backslash or a line break.
_UNLISTABLE = re.compile(r"[\ud800-\udfff\\\r\n]")
_SUFFIXES = {b"\xff\xd8": ".jpg", b"\x89P": ".png", b"RI": ".webp", b"GI": ".gif", b"BM": ".bmp"}
_SIDE, _GAP, _CAPTION = 160, 8, 34  # pixels
_COLUMNS, _IMAGES_PER_SHEET = 10, 200
_FIRST_ROW = 2  # row 1 of the spreadsheet is its header
_MAX_NAME_LENGTH = 24


def candidate_pool(inputs: Inputs, is_classifier: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that may be trained on, without duplicates, and whether each is labelled."""
    images, (encoder,), sets = inputs.images, inputs.encoders, [inputs.images]
    if is_classifier and not inputs.source.is_own:
        # A classifier's file lists only its training images, so its data is read for the rest.
        machine = inputs.source.settings.model_dump(include={"cache", "cache_gb", "num_workers"})
        try:
            own = DataSource.choose(
                DatasetSettings(**machine), ["dataset.unlabeled"], None, encoder
            )
            sets.append(own.images(own.manifest(), encoder.weights.preprocessing))
        except UserError:
            notice(
                f"the data that {encoder.name} was fitted on cannot be read now, so its validation "
                "and test images may be among the picks"
            )
    held_out = np.concatenate([x.contents(np.union1d(x.splits.valid, x.splits.test)) for x in sets])
    digests, families = images.contents(), images.families
    has_label = (images.strata >= 0) | is_among(digests, inputs.history.fitted_on)
    if label_sets := images.manifest.label_sets:
        has_label |= (label_sets.marks >= 0).any(axis=1)
    rows = np.union1d(images.splits.train, images.splits.unlabeled)
    units = split_units(images.manifest, families)
    rows = rows[~np.isin(units[rows], units[is_among(digests, np.unique(held_out))])]
    rows = np.sort(rows[np.unique(families[rows], return_index=True)[1]])
    return rows, np.isin(families[rows], families[has_label])


def random_test_split(
    images: ImageSet, rows: np.ndarray, is_labelled: np.ndarray, count: int, seed: int
) -> tuple[list[int], np.ndarray]:
    """Draws up to `count` test rows, from at most a fifth of the groups that have no labels.

    Also returns a mask of the `rows` that share no group with them.
    """
    units, rng = split_units(images.manifest, images.families)[rows], np.random.default_rng(seed)
    free = rng.permutation(np.setdiff1d(units, units[is_labelled]))
    if len(set(units)) < len(units):
        free = free[: min(count, max(len(free) // 5, len(free) > 1))]
    test = rng.permutation(np.flatnonzero(np.isin(units, free)))[:count]
    return rows[test].tolist(), ~np.isin(units, units[test])


def pick_by_kmeans(
    features: Tensor, is_labelled: np.ndarray, head: Head | None, count: int, seed: int
) -> np.ndarray:
    """Returns the indices of the images to label, those of the most uncertain clusters first.

    This is spherical k-means, with each image weighted by the head's uncertainty. Labelled images
    are fixed centres, which scikit-learn's KMeans does not support.
    """
    unlabelled = np.flatnonzero(~is_labelled)
    with seeded(seed):
        points = _project(features, seed)
        points, labelled = points[unlabelled], points[np.flatnonzero(is_labelled)]
        uncertainty = _uncertainty(features, head)[unlabelled]
        covered = torch.full((len(points),), -1.0)  # the similarity to the nearest labelled image
        if len(labelled):
            covered = nearest(points, [labelled], 1)[0][:, 0]
        centres = _kmeans_plus_plus(points, uncertainty, covered, count)
    for _ in range(_KMEANS_ITERATIONS):
        similarities, cluster = (each[:, 0] for each in nearest(points, [centres], 1))
        weights = uncertainty * (similarities > covered)
        centres = F.normalize((_EPSILON * centres).index_add(0, cluster, points * weights[:, None]))
    totals, picks = torch.zeros(count).index_add(0, cluster, weights), list[int]()
    for centre in centres[totals.argsort(descending=True, stable=True)]:
        similarities = points @ centre
        similarities[picks] = -torch.inf
        picks.append(int(similarities.argmax()))
    return unlabelled[picks]


def _project(features: Tensor, seed: int) -> Tensor:
    """Standardises the features, reduces them by PCA, and scales them to unit length."""
    subset = features[sample(np.arange(len(features)), _BATCH_SIZE, seed)].float()
    std, mean = torch.std_mean(subset, dim=0, correction=0)
    std = std.clamp(min=1e-3 * float(std.mean()) or 1.0)
    axes, _ = principal_axes((subset - mean) / std, _PCA_DIMENSIONS)
    points = torch.cat([(batch - mean) / std @ axes for batch in features.split(_BATCH_SIZE)])
    # A majority class lies near the origin, where normalising would scatter it over the sphere.
    # A constant extra coordinate keeps it together.
    return F.normalize(F.pad(points, (0, 1), value=float(points.norm(dim=1).mean())))


def _uncertainty(features: Tensor, head: Head | None) -> Tensor:
    """Returns the variance of each predicted label, or ones if there are no classes to predict."""
    if not (head and head.task.classes):
        return torch.ones(len(features))
    probabilities = (head.task.activate(head(x)).float() for x in features.split(_BATCH_SIZE))
    return torch.cat([(p * (1 - p)).sum(dim=1) for p in probabilities]) + _EPSILON


def _kmeans_plus_plus(points: Tensor, weights: Tensor, covered: Tensor, count: int) -> Tensor:
    """Draws initial centres by greedy k-means++, which finds small clusters too."""
    centres = []
    for _ in range(count):
        odds = weights * (1 - covered).clamp(min=_EPSILON)
        trials = points[torch.multinomial(odds, _TRIALS_PER_CENTRE, replacement=True)]
        outcomes = (trials @ points.T).clamp_(min=covered)
        best = int((outcomes @ weights).argmax())
        centres.append(trials[best])
        covered = outcomes[best]
    return torch.stack(centres)


def as_files(images: ImageSet, rows: Sequence[int], folder: Path, output: Output) -> list[str]:
    """Returns an absolute path for each row. Images without one are copied into `folder`."""
    reader, files = images.manifest.reader, {}
    for row in sorted(rows):  # some archives are slow to read out of order
        file = file_of(reader, row)
        if file is None or _UNLISTABLE.search(Path(file).as_posix()):
            content = _encode(reader[row], images)
            stem = re.sub(r"\W+", "_", os.path.splitext(images.manifest.names[row])[0])[-50:]
            copy = folder / f"{row}_{stem}{_SUFFIXES.get(content[:2], '.tif')}"
            with atomic(output.add(copy)) as draft:
                draft.write_bytes(content)
            file = str(copy)
        files[row] = os.path.abspath(file)
    if folder.exists():
        notice(f"some images have no path that a list can hold, so they were copied to {folder}")
    return [files[row] for row in rows]


def _encode(raw: Any, images: ImageSet) -> bytes:
    """Encodes an image losslessly, so that the copy is recognised as the same image."""
    if isinstance(raw, bytes):
        return raw
    import tifffile

    with open_image(raw, images.preprocessing.band_axis, None) as opened:
        (block,), file = opened.blocks, io.BytesIO()
    if isinstance(block, np.ndarray) and block.shape[2] == 1:
        block = block[:, :, 0]
    if isinstance(block, Image.Image):
        block.save(file, "png")
    elif block.dtype == np.uint8 and block.shape[2:] in ((), (3,)):
        Image.fromarray(block).save(file, "png")
    else:
        layout = "contig" if block.ndim == 3 else None
        tifffile.imwrite(file, block, photometric="minisblack", planarconfig=layout)
    return file.getvalue()


def sheet_paths(out: Path, count: int) -> list[Path]:
    later = range(2, math.ceil(count / _IMAGES_PER_SHEET) + 1)
    return [out.with_suffix(".png"), *(out.with_name(f"{out.stem}-{n}.png") for n in later)]


def write_sheets(output: Output, files: list[str], images: ImageSet, source: DataSource) -> None:
    """Draws the files uncropped. They are decoded again, as the encoder may see only a crop."""
    whole = replace(
        images.preprocessing,
        input_shape=(_SIDE, _SIDE, images.preprocessing.input_shape[2]),
        stored_size=None,
        center_crop=1.0,
        resize_like="timm",
        crop_mode="border",
        interpolation="bicubic",
    )
    settings = source.unsplit().settings.updated(cache=False, num_workers=0)
    shown = DataSource(settings).images(manifest_of_files(Path(), files), whole)
    pages = in_batches(np.arange(len(files)), _IMAGES_PER_SHEET)
    for path, rows in zip(sheet_paths(output.path, len(files)), pages, strict=True):
        pictures = make_thumbnails(shown, rows, _SIDE).permute(0, 2, 3, 1).numpy()
        names = [Path(files[row]).name for row in rows]
        marker = path.with_name(f".{path.name}{OUTPUT_MARKER}")  # keeps the sheet out of data sets
        if not marker.exists():
            write_text(output.add(marker), "")
        with atomic(output.add(path)) as draft:
            _sheet(pictures, names, _FIRST_ROW + int(rows[0])).save(draft, "png")


def _sheet(pictures: np.ndarray, names: list[str], first_row: int) -> Image.Image:
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    across, down = min(len(names), _COLUMNS), math.ceil(len(names) / _COLUMNS)
    sheet = Image.new("RGB", (_GAP + across * width, _GAP + down * height), "white")
    draw, large, small = ImageDraw.Draw(sheet), *map(ImageFont.load_default, (15, 11))
    for index, (picture, name) in enumerate(zip(pictures, names, strict=True)):
        left, top = _GAP + index % _COLUMNS * width, _GAP + index // _COLUMNS * height
        sheet.paste(Image.fromarray(picture), (left, top))
        short = name if len(name) <= _MAX_NAME_LENGTH else f"...{name[3 - _MAX_NAME_LENGTH :]}"
        draw.text((left, top + _SIDE), f"row {first_row + index}", "black", large)
        draw.text((left, top + _SIDE + 18), short, "dimgray", small)
    return sheet
