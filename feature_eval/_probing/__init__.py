"""Probes: simple models fitted on frozen features, all under one protocol."""
