"""Recognises weights that other tools saved, from their keys and shapes."""

from simclr._models.foreign.reading import read_foreign
from simclr._models.foreign.recognising import POSITIONS

__all__ = ["POSITIONS", "read_foreign"]
