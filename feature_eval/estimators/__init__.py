"""Estimators: the ways to fit a head on frozen features."""
