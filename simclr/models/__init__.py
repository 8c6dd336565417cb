"""Backbones, heads, and the files that hold them."""
