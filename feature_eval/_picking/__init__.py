"""Picking images to label: the choice, the files and their contact sheets."""
