"""Typed settings, and the layers of files and arguments that fill them."""
