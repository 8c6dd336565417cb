"""Looks through images by their features: which to label, and which are alike."""
