"""Scores drawn over the slides and scenes that tiles were cut from."""

from simclr._slides.maps import Maps
