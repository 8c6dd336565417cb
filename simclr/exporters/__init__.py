"""Writes encoders in the formats that other tools load."""
