"""Encoders in the forms that other tools load."""
