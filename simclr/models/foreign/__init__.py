"""Recognises weights that other tools saved, from their keys and shapes."""
