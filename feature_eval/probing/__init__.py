"""Probes of frozen features: the protocol, its baselines, and scoring a saved head."""
