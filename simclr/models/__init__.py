"""Encoders: building, loading and running backbones, and the files that store them."""
