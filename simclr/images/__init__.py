"""Decodes image files of any format, bit depth and number of channels into arrays."""

from simclr.images.decoding import open_image
from simclr.images.formats import HEAD_BYTES, file_content, is_image_file
