"""Cuts whole-slide images and geospatial scenes into tiles, and draws maps of tile scores."""

from simclr.slides.maps import Maps
from simclr.slides.tile_folder import tile_side
