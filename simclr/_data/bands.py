"""Picks the bands that `dataset.bands` names, as an image is opened."""

from collections.abc import Sequence

import numpy as np

from simclr._data.opened import Opened, planes


class BandError(ValueError):
    """An image whose bands are not those of the encoder. Its arguments are cause and remedy."""

    def __str__(self) -> str:
        return ". ".join(self.args)


def listed(bands: Sequence[int]) -> str:
    return ",".join(map(str, bands))


def with_bands(opened: Opened, chosen: tuple[int, ...] | None, count: int) -> Opened:
    """For an encoder of `count` bands. Grey and colour stand for each other."""
    if chosen and not (opened.bands == 1 and len(chosen) == 3 >= max(chosen) > 1):
        opened = _picked(opened, chosen)
    elif opened.has_alpha and opened.bands + 1 == count != 3:  # the caller counts it as data
        opened = opened._replace(bands=count, has_alpha=False)
    if opened.bands != count and {opened.bands, count} != {1, 3}:
        raise BandError(
            f"it has {opened.bands} bands where {count} are expected", _remedy(opened.bands, count)
        )
    return opened


def _remedy(present: int, count: int) -> str:
    if present < count:
        return f"Give images with all {count}, or use an encoder of {present} bands"
    if count != 3:
        return f"Name the {count} that the encoder takes as dataset.bands, counting from 1"
    rgb = (4, 3, 2) if present in (12, 13) else (1, 2, 3)  # as Sentinel-2 has them
    everything = (*rgb, *(band for band in range(1, present + 1) if band not in rgb))
    return (
        f"Name red, green and blue, as in dataset.bands={listed(rgb)}. To train RGB weights on "
        f"more, name those after them, as in dataset.bands={listed(everything)}"
    )


def _picked(opened: Opened, chosen: tuple[int, ...]) -> Opened:
    """As if the file held only those. Alpha stays transparency unless it is one of them."""
    present = opened.bands + opened.has_alpha
    if max(chosen) > present:
        raise BandError(
            f"it has {present} bands, and the encoder reads band {max(chosen)}",
            f"Change dataset.bands from {listed(chosen)} to where these images keep those bands",
        )
    has_alpha = opened.has_alpha and present not in chosen
    wanted = [*chosen, *[present] * has_alpha]
    every = (values for block in opened.blocks for values in planes(block))
    kept = {band: values for band, values in enumerate(every, 1) if band in wanted}
    block = np.dstack([kept[band] for band in wanted])
    return opened._replace(blocks=[block], bands=len(chosen), has_alpha=has_alpha)
