"""Cuts whole-slide images and geospatial scenes into tiles, and draws maps of tile scores."""
