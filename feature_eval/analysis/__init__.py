"""Looks into data and classifiers: heat maps, suspect labels, and images worth labelling."""
